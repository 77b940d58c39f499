import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from drbench.api import load_run
from drbench.core import backbones
from drbench.core.fits import chosen_epoch
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.inference.model import Reader, read_photograph
from drbench.training.assembly import build_backbone
from drbench_datasets.adding.add import AddOptions, add_dataset
from drbench_datasets.adding.labels import read_class_folders
from drbench_datasets.adding.tables import read_label_tables
from drbench_datasets.cards import CARDS
from drbench_datasets.crop import crop_file
from drbench_datasets.errors import DataError
from drbench_datasets.fundus import UNCHECKED
from drbench_datasets.images import decode, save
from drbench_datasets.prepare import prepare
from drbench_methods.registry import registry
from support import BENCH, bench, command, made_up_spec, photograph, plan, predictions, store_run, train_here


def assert_as_reported(folder, graded):
    stored, epoch = predictions(folder), chosen_epoch(folder.history()).epoch - 1
    assert graded.grade.tolist() == stored["grade"][epoch].tolist()
    np.testing.assert_allclose(graded.score, stored["score"][epoch], atol=1e-4)


def reported_files(folder, images):
    return [images / name for name in predictions(folder)["image"]]


@pytest.mark.parametrize("method", registry())
def test_every_method_grades_as_its_run_reported(places, method):
    [folder] = train_here(places, method, "trainable_blocks=1", backbones=None)
    model = load_run(folder.run_id[:5].upper(), places.store.path)
    assert_as_reported(folder, model.predict(reported_files(folder, places.root.images)))


@pytest.mark.parametrize("how", ["prepare", "add"])
def test_raw_photographs_get_the_runs_own_crop_and_losses(places, tmp_path, how):
    """AOR-DR seeds its noise from the prepared file's bytes, so even those must be the same."""
    raw = tmp_path / "raw"
    rows = [(photograph(raw / f"{n}.jpg", n, n % 5).name, n % 5, "train" if n < 10 else "crossval") for n in range(15)]
    if how == "add":
        (raw / "labels.csv").write_text("image,grade,split\n" + "".join(f"{n},{g},{s}\n" for n, g, s in rows))
        add_dataset("idrid2", read_label_tables([raw / "labels.csv"]), raw, places.root, AddOptions())
    else:
        for split in ("train", "crossval"):
            lines = [f"RLDR/nodr/{name} {grade}\n" for name, grade, own in rows if own == split]
            (raw / f"RLDR_{split}.txt").write_text("".join(lines))
        prepare(CARDS["rldr"], raw, raw, places.root)
    [folder] = train_here(places, "aordr", "preprocess=green-clahe", datasets="idrid2" if how == "add" else "rldr")
    shutil.rmtree(places.root.path)
    shutil.rmtree(places.cache)
    assert_as_reported(folder, load_run(folder.run_id, places.store.path).predict(raw / row[0] for row in rows[10:]))


def test_the_command_grades_what_it_can_and_names_the_rest_without_mlflow(places, tmp_path):
    [folder] = train_here(places)
    names = ["=1+1.png", 'new/a, "b".JPG', "new/deep/caf\udce9.png"]
    for seed, name in enumerate(names):
        photograph(tmp_path / name, seed)
    (tmp_path / "new/cut.jpg").write_bytes((tmp_path / names[1]).read_bytes()[:900])
    (tmp_path / "new/notes.txt").touch()
    (tmp_path / "empty").mkdir()
    command = [
        sys.executable,
        "-X",
        "importtime",
        BENCH,
        "predict",
        folder.run_id[:4],
        names[0],
        "new",
        "empty",
        "no.png",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="surrogateescape")
    graded = pd.read_csv(io.BytesIO(done.stdout.encode(errors="replace")))
    assert list(graded) == ["path", "grade", "score", "problem"] and graded.path.tolist()[:2] == [
        "./=1+1.png",
        names[1],
    ]
    assert done.returncode == 2 and len(graded) == 3 and names[2] in done.stdout
    assert all(cause in done.stderr for cause in ("cut.jpg cannot be decoded", "empty holds no image", "no.png is"))
    assert "| mlflow" not in done.stderr.replace("  ", "") and "Traceback" not in done.stderr
    assert "not for diagnosis" in " ".join(bench("predict", "--help").stdout.split())


def test_skipped_files_are_named(places, tmp_path):
    [folder], new = train_here(places), tmp_path / "new"
    for name in ("fine.png", ".hidden.png", "._fine.png"):
        photograph(new / name, 0)
    for name, content in {"a.dcm": b"", "b.HEIC": b"", "IM0001": bytes(128) + b"DICM", "notes.txt": b""}.items():
        (new / name).write_bytes(content)
    said = []
    graded = list(load_run(folder.run_id, places.store.path).stream([new], warn=said.append))
    assert [each.path.name for each in graded] == ["fine.png"]
    causes = {".hidden.png": "hidden", "a.dcm": "DICOM", "b.HEIC": "HEIC", "IM0001": "DICOM"}
    assert len(said) == len(causes)
    assert all(any(str(new / name) in each and cause in each for each in said) for name, cause in causes.items())


def joint(n):
    pixels = np.full((96, 96, 3), 90, np.uint8)
    pixels[:40, 15:80], pixels[50:, 15:80] = 190, 150 + 4 * n
    return pixels


def test_blank_pictures_and_radiographs_get_a_reason_and_no_grade(places, tmp_path):
    [folder], new = train_here(places, "corn"), tmp_path / "new"
    photograph(new / "1.png", 0)
    save(np.full((60, 90, 3), 255, np.uint8), new / "2.png")
    save(joint(0), new / "3.png")
    photograph(new / "4.png", 1)
    problems, model = ["", "blank", "no fundus photograph", ""], load_run(folder.run_id, places.store.path)
    with pytest.warns(UserWarning, match="2.png"):
        graded = model.predict(new, probabilities=True, sets=0.5)
    assert graded.problem.fillna("").tolist() == problems and graded.iloc[1:3, 1:-1].isna().all(axis=None)
    assert graded.score.dropna().tolist() == model.predict([new / "1.png", new / "4.png"]).score.tolist()
    for words in (["predict"], ["explain", "--out", tmp_path / "maps"]):
        words = [*words, folder.run_id, "--results", places.store.path]
        said = command(*words, new, status=2, with_notes=True)
        assert "2.png,,,blank" in said and "3.png,,,no fundus" in said and "--no-check-fundus" in said
        assert not (tmp_path / "maps/3.png").exists()
        command(*words, new / "3.png", "--no-check-fundus")
        command(*words, new / "2.png", "--no-check-fundus", status=2)


@pytest.mark.parametrize(("kind", "fundus"), [("grey", True), ("joint", True), ("joint", None)])
def test_a_model_grades_its_own_kind_of_picture(places, tmp_path, kind, fundus):
    raw = tmp_path / "raw"
    for n in range(15):
        path = photograph(raw / f"{'train' if n < 10 else 'val'}/{n % 5}/{n}.png", n, n % 5)
        save(decode(path)[..., [1, 1, 1]] if kind == "grey" else joint(n), path)
    add_dataset("own", read_class_folders(raw), raw, places.root, AddOptions(fundus=fundus))
    [folder] = train_here(places, datasets="own")
    model = load_run(folder.run_id, places.store.path)
    assert_as_reported(folder, model.predict(raw / "val"))
    save(joint(0), path)
    assert isinstance(next(model.stream([path])), DataError) == (kind == "grey")


@pytest.mark.parametrize("fundus", [True, False])
def test_a_model_of_data_from_the_first_crop_keeps_that_crop(places, tmp_path, fundus):
    raw, card = tmp_path / "raw", places.root.path / "cards/old.json"
    for n in range(15):
        path = photograph(raw / f"{'train' if n < 10 else 'val'}/{n % 5}/{n}.png", n, n % 5)
        save(decode(path).repeat(4, axis=0)[::5] if fundus else joint(n), path)
    add_dataset("old", read_class_folders(raw), raw, places.root, AddOptions(fundus=fundus))
    for path in raw.rglob("*.png"):
        stored = places.root.images / "old" / path.relative_to(raw)
        old = crop_file(path, enlarge=False, version=UNCHECKED).pixels
        assert not np.array_equal(old, decode(stored))
        save(old, stored)
    card.write_text(
        json.dumps({key: value for key, value in json.loads(card.read_text()).items() if key != "crop_version"})
    )
    [folder] = train_here(places, datasets="old")
    assert_as_reported(folder, load_run(folder.run_id, places.store.path).predict(raw / "val"))


@pytest.mark.parametrize("crop", [True, False])
def test_12_bit_photographs_are_scaled_as_the_training_images_were(places, tmp_path, crop):
    raw = tmp_path / "raw"
    for n in range(15):
        path = photograph(raw / f"{'train' if n < 10 else 'val'}/{n % 5}/{n}.png", n, n % 5)
        Image.fromarray(decode(path)[..., 0].astype(np.uint16) << 4).save(path)
    add_dataset("deep", read_class_folders(raw), raw, places.root, AddOptions(crop))
    [folder] = train_here(places, "aordr", datasets="deep")
    model = load_run(folder.run_id, places.store.path)
    assert_as_reported(folder, model.predict(raw / "val"))
    Image.fromarray((decode(path, bit_depth=12)[..., 0].astype(np.uint16)) << 8).save(deeper := tmp_path / "16.png")
    reader = Reader.of_photographs(folder, crop, check_fundus=True)
    assert np.array_equal(*(read_photograph(each, [reader]).pictures[reader].pixels for each in (path, deeper)))


def test_it_reads_no_further_than_the_batch_that_it_grades(places, tmp_path):
    [folder] = train_here(places)
    model, paths = load_run(folder.run_id, places.store.path), iter([photograph(tmp_path / "eye.png", 0)] * 1000)
    next(model.stream(paths))
    assert len(list(paths)) == 992
    with pytest.raises(DataError, match=r"absent\.png"):
        model.predict([tmp_path / "eye.png", tmp_path / "absent.png"])


def test_runs_that_cannot_predict_say_why(places):
    [bare] = train_here(places, keep_weights=False)
    [damaged] = train_here(places, "corn")
    damaged.weights_file.write_bytes(damaged.weights_file.read_bytes()[:500])
    [reshaped] = train_here(places, "ce")
    save_file(
        {key: each.new_zeros(3, 3) for key, each in load_file(reshaped.weights_file).items()}, reshaped.weights_file
    )
    [waiting] = plan(places, "dodr")
    ids = [store_run(places.store, made_up_spec(seed=seed), [(0, 0)]).run_id[0] for seed in range(17)]
    causes = {
        bare.run_id: "without --no-weights",
        damaged.run_id: "is damaged",
        reshaped.run_id: "cannot be rebuilt",
        waiting.folder.run_id: "is queued",
        max(ids, key=ids.count): "Give more of it",
        "*": "No run in",
        "": "No run in",
    }
    for prefix, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load_run(prefix, places.store.path)


@pytest.mark.parametrize("blocks", [1, "all"])
def test_pretrained_weights_are_found_by_their_content(places, tmp_path, monkeypatch, blocks):
    card = replace(backbones.BACKBONES["tiny"], name="ours", repository="nobody/ours")
    monkeypatch.setitem(backbones.BACKBONES, "ours", card)
    state = build_backbone(backbones.BACKBONES["tiny"], Recipe(image_size=32), None).model.state_dict()
    save_file({name: 0.9 * tensor for name, tensor in state.items()}, tmp_path / "own.safetensors")
    settings = ("image_size=32", f"trainable_blocks={blocks}", f"weights={tmp_path / 'own.safetensors'}")
    [folder] = train_here(places, "mse", *settings, "precision=float32", backbones="ours", profile="paper")
    moved = (tmp_path / "own.safetensors").rename(tmp_path / "moved.safetensors")
    save_file(state, tmp_path / "own.safetensors")
    if blocks == 1:
        with pytest.raises(InputError, match="Give it with --weights"):
            load_run(folder.run_id, places.store.path)
    model = load_run(folder.run_id, places.store.path, weights=[moved] if blocks == 1 else [])
    assert_as_reported(folder, model.predict(reported_files(folder, places.root.images)))


def test_a_plugins_code_is_run_only_when_it_is_given(places, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("from drbench_methods import mse\nclass Mine(mse.Mse):\n    name = 'mine'\n")
    [folder] = train_here(places, "mine", plugins=[plugin])
    with pytest.raises(InputError, match="Give that file with --plugin"):
        load_run(folder.run_id, places.store.path)
    model = load_run(folder.run_id, places.store.path, plugins=[plugin])
    assert_as_reported(folder, model.predict(reported_files(folder, places.root.images)))
