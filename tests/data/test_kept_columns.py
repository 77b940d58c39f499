import json

import pytest

from drbench_datasets.cards import CARDS, Entry
from drbench_datasets.dataset import load_dataset
from drbench_datasets.protocols import data_digest
from drbench_datasets.root import Root
from support import command, photograph


def table(path, *lines):
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path / "data")


@pytest.fixture
def add(tmp_path, root):
    rows = [f"{n},{n % 2},p{n // 2},{'no' if n == 11 else 'yes'},{['Canon', 'Topcon', ''][n % 3]}" for n in range(12)]
    labels = table(tmp_path / "labels.csv", "image,grade,patient,gradable,Camera", *rows)
    for n in range(12):
        photograph(tmp_path / f"photos/{n:02}.tif", n)
    flags = ("--images", tmp_path / "photos", "--labels", labels, "--data", root.path)
    return lambda *more, status=0: command("data", "add", "clinic", *flags, *more, status=status)


def keep(root, name, columns, *tables, status=0):
    labels = [word for each in tables for word in ("--labels", each)]
    return command("data", "columns", name, *labels, "--keep-columns", columns, "--data", root.path, status=status)


def test_keeping_columns_at_once_or_later_gives_the_same_card_and_changes_no_digest(add, root, tmp_path):
    def digest():
        return data_digest(load_dataset(root, "clinic", tmp_path / "cache"), "cv")

    add()
    plain = digest()
    assert "8 of 11 images" in keep(root, "clinic", "camera", tmp_path / "labels.csv")
    keep(root, "clinic", "gradable,3", tmp_path / "labels.csv")
    later = root.columns("clinic")
    assert later["camera"] == {f"clinic/{n:02}.tif.png": ["Canon", "Topcon"][n % 3] for n in range(11) if n % 3 < 2}
    assert digest() == plain
    add("--replace", "--keep-columns", "camera,gradable,patient")  # these two keep their roles as well
    assert root.columns("clinic") == later and digest() == plain
    add("--replace")
    assert root.columns("clinic") == {}


def test_a_faulty_table_changes_nothing(add, root, tmp_path):
    said = add("--keep-columns", "lens", status=2)
    assert "Camera" in said and "--keep-columns" in said and not root.names()
    add("--keep-columns", "camera")
    before = root.columns("clinic")
    for rows, cause in {
        "1,a\n01.tif,b": "line 3",
        "77,a": "--image-column",
        "1,a\n" * 9 + "2,a,b": "more cells",
    }.items():
        assert cause in keep(root, "clinic", "camera", table(tmp_path / "t.csv", "image,camera", rows), status=2)
    assert "--labels" in keep(root, "clinic", "camera", status=2)
    assert "clinic" in keep(root, "clinik", "camera", tmp_path / "labels.csv", status=2)
    assert root.columns("clinic") == before


def test_images_of_one_name_are_told_apart_or_refused(root, tmp_path):
    names = {"IDRID/nodr/IDRiD_001_train.jpg": "train", "IDRID/nodr/IDRiD_001.jpg": "crossval"}
    root.register(CARDS["idrid"], [Entry(name, 0, split) for name, split in names.items()])
    tables = [
        table(tmp_path / f"{n}.csv", "Image name,edema", f"IDRiD_001,{n}") for n in ("Training", "Testing", "all")
    ]
    keep(root, "idrid", "edema", *tables[:2])
    assert root.columns("idrid") == {"edema": dict(zip(names, ["Training", "Testing"], strict=True))}
    assert "could mean" in keep(root, "idrid", "edema", tables[2], status=2)


def test_columns_do_not_make_a_users_own_root_drbenchs_to_replace(add, root, tmp_path):
    add()
    (root.path / "cards/clinic.json").unlink()
    card = root.card("clinic")
    keep(root, "clinic", "camera", tmp_path / "labels.csv")
    assert root.card("clinic") == card and list(json.loads((root.path / "cards/clinic.json").read_text())) == [
        "columns"
    ]
    assert "not drbench's to replace" in add("--replace", status=2)


def test_prepare_keeps_columns_and_does_not_lose_them_when_repeated(root, tmp_path):
    for n, split in enumerate(["train", "crossval"]):
        photograph(tmp_path / f"raw/a{n}.png", n)
        table(tmp_path / f"APTOS_{split}.txt", f"APTOS/nodr/a{n}.png 0")
    flags = ("data", "prepare", "aptos", "--from", tmp_path / "raw", "--splits", tmp_path, "--data", root.path)
    command(*flags, "--labels", table(tmp_path / "t.csv", "id_code,site", "a1,x", "b,y"), "--keep-columns", "site")
    command(*flags)
    assert root.columns("aptos") == {"site": {"APTOS/nodr/a1.png": "x"}}
