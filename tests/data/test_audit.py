import json
import shutil

import numpy as np
from PIL import Image

from drbench_datasets.images import save
from support import SMALL, command, snapshot


def test_the_audit_finds_each_fault_and_changes_nothing(places, store):
    def image(name):
        return next((places.root.images / "APTOS").glob(f"*/{name}.png"))

    def names(found):
        return [names(each) if isinstance(each, list) else each.split("/")[-1].removesuffix(".png") for each in found]

    shutil.copy(image("train-00000"), image("train-00005"))
    Image.open(image("train-00001")).save(image("crossval-00002"), compress_level=9)  # other bytes, the same pixels
    save(np.random.default_rng(0).integers(3, size=(64, 64, 3), dtype=np.uint8), image("train-00003"))
    where = ("--data", places.root.path, "--results", store.path)
    said = command(
        "run", "--methods", "mse", "--datasets", "aptos", *SMALL, "--set", "epochs=1", *where, with_notes=True
    )
    assert "across the split: 1" in said and "bench data audit" in said

    image("train-00004").unlink()
    image("train-00006").write_bytes(b"")
    before = snapshot(places.root.path)
    found = json.loads(command("data", "audit", "APTOS", "--data", places.root.path, "--json"))
    assert names(found["duplicate_groups"]) == [["train-00000", "train-00005"], ["train-00001", "crossval-00002"]]
    assert (
        names(found["conflicting_groups"]) == names(found["cross_split_groups"]) == [["train-00001", "crossval-00002"]]
    )
    assert names([found[kind] for kind in ("missing", "unreadable", "blank")]) == [
        ["train-00004"],
        ["train-00006"],
        ["train-00003"],
    ]
    assert {"split": "crossval", "grade": 4, "images": 3} in found["rare_grades"]
    assert "Groups of copies: 2" in command("data", "audit", "aptos", "--data", places.root.path)
    assert "1 image missing" in command("list", "--data", places.root.path)
    assert snapshot(places.root.path) == before
