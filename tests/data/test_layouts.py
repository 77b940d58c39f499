"""Class folders, paths, patients and pictures as people have them, and the manual's recipes for them."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from drbench_datasets.adding.add import AddOptions, add_dataset
from drbench_datasets.adding.labels import TableOptions, read_class_folders
from drbench_datasets.adding.tables import read_label_tables
from drbench_datasets.errors import DataError
from drbench_datasets.images import decode
from drbench_datasets.prepare import draw_fundus
from drbench_datasets.root import Root
from drbench_datasets.splitting import choose_groups
from support import REPOSITORY, command

RECIPES = re.findall(r"`bench (data add x .*?)` \|", (REPOSITORY / "docs/data.md").read_text())


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(name)
    else:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def pictures(*names):
    for name in names:
        write(name, np.random.default_rng(list(name.encode())).integers(256, size=(8, 8, 3), dtype=np.uint8))


def add(rows, header="image,grade", **options):
    write("labels.csv", "\n".join([header, *rows]))
    table = read_label_tables([Path("labels.csv")])
    return add_dataset(
        "x", table, Path("img"), Root(Path("data")), AddOptions(replace=True, **{"crop": False, **options})
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_of_the_manual(recipe):
    """Patient n has two images of the grade n % 3."""
    eyes = [(n, f"{n}_{side}.jpg", n % 3) for n in range(9) for side in ("left", "right")]
    for n, name, grade in eyes:
        split, word = "train" if n < 6 else "val", ("No_DR", "Mild", "Severe")[grade]
        folders = ("photos", f"eyes/Class {grade}", f"knees/{split}/{grade}", f"kaggle/{word}")
        pictures(*(f"{folder}/{name}" for folder in folders if folder.split("/")[0] in recipe))
    tables = {
        "train.txt": [f"{name} {grade}" for _, name, grade in eyes[:12]],
        "valid.txt": [f"{name} {grade}" for _, name, grade in eyes[12:]] + ["blurred.jpg 5"],
        "per-eye.csv": ["image,left_level,right_level"]
        + [f"{name},{grade}," if "left" in name else f"{name},,{grade}" for _, name, grade in eyes],
        "pairs.csv": ["ID,left,right,left_grade,right_grade"]
        + [f"{n},{n}_left.jpg,{n}_right.jpg,{n % 3},{n % 3}" for n in range(9)],
        "_classes.csv": ["filename, Mild, No_DR, Severe"]
        + [f"{name}, {grade == 1:d}, {grade == 0:d}, {grade == 2:d}" for _, name, grade in eyes],
        "notebook.csv": ["path,grade"] + [f"/kaggle/input/{name},{grade}" for _, name, grade in eyes],
        "trainLabels.csv": ["image,level"] + [f"{name[:-4]},{grade}" for _, name, grade in eyes],
    }
    for name, lines in tables.items():
        write(name, "\n".join(lines))
    command(*shlex.split(recipe))
    entries, _ = Root(Path("data")).entries("x")
    assert {(Path(entry.name).name, entry.grade) for entry in entries} == {(name, grade) for _, name, grade in eyes}
    assert len({(entry.patient, entry.split) for entry in entries}) == 9
    if re.search("knees|valid", recipe):
        assert Counter(entry.split for entry in entries) == {"train": 12, "crossval": 6}


@pytest.mark.parametrize(
    "names",
    [
        list(map(str, range(12))),
        ["0_no_dr", "1 - mild", "2.pdr"],
        ["grade0", "Grade 1", "KL2"],
        ["anormal", "bmilddr", "cmoderatedr"],
        ["nodr", "mild_npdr", "moderate_npdr"],
    ],
)
def test_class_folders_in_their_order(names):
    pictures(*(f"img/archive/{name}/visit/a.png" for name in [*names, "Ungradable"]))
    table = read_class_folders(Path("img"))
    assert {label.file.parts[2]: label.grade for label in table.labels} == {name: n for n, name in enumerate(names)}


@pytest.mark.parametrize(
    ("folders", "options", "message"),
    [
        (["Mild", "No_DR", "Severe"], {}, "Mild,No_DR,Severe, and their names do not give their order"),
        (["Mild", "No_DR", "Severe"], {"grades": ["No_DR", "Mild"]}, "--grades lacks Severe"),
        (["0", "1_mild", "1_severe"], {}, "do not give their order"),
        (["1", "2", "3"], {}, "may start at 1"),
        (["train/0", "train/1", "test/0", "auto_test/0"], {}, "one each for train, val and test"),
        (["0/Mayo 0", "1/Mayo 1", "2/Mayo 1"], {}, "--grade-column 1 .* or --grade-column 2"),
        (["0/Mild", "1/Severe", "2/Mild"], {}, "--grade-column 1 .* or --grade-column 2"),
        ([f"{n}/{('low', 'high')[n % 2]}" for n in range(8)], {}, "--grade-column 1 .* or --grade-column 2"),
        (["train", "test"], {}, "no class folders.*--labels"),
    ],
)
def test_class_folders_that_leave_a_doubt_are_refused(folders, options, message):
    pictures(*(f"img/{folder}/a.png" for folder in folders))
    with pytest.raises(DataError, match=message):
        read_class_folders(Path("img"), TableOptions(**options))


@pytest.mark.parametrize(
    ("place", "options"),
    [
        ("{patient}/Mayo {grade}", {"grades": ["Mayo 0", "Mayo 1", "Mayo 2"]}),
        ("{patient}/{grade}", {"grades": ["0", "1", "2"]}),
        ("{patient}/{grade}", {"columns": {"grade": "2"}}),
        ("90{patient}/Mayo {grade}", {}),
        ("patient {patient}/{grade}", {}),
        ("{grade}/p{patient}", {}),
        ("{eye}/{grade}", {}),
        ("{grade}/{eye}", {}),
        ("{grade}/{split}", {}),
        ("{split}/images/{grade}", {}),
    ],
)
def test_the_one_level_that_can_be_the_grade_is_found(place, options):
    expected = {}
    for n in range(24):
        eye, split = ("left", "right")[n % 2], "train_and_validation_sets" if n < 18 else "test_set"
        name = f"img/{place.format(patient=n // 3, grade=n % 3, eye=eye, split=split)}/{n}.png"
        expected[Path(name)] = (n % 3, ("train" if n < 18 else "crossval") if "split" in place else None)
    pictures(*map(str, expected))
    table = read_class_folders(Path("img"), TableOptions(**options))
    assert {label.file: (label.grade, label.split) for label in table.labels} == expected


def test_what_class_folders_leave_out_is_named():
    pictures("img/0/a.png", "img/1/a.png", "img/cover.png")
    write("img/0/b.JPG", "version https://git-lfs.github.com/spec/v1\n")
    write("img/1/c.heic", "")
    table = read_class_folders(Path("img"))
    assert len(table.labels) == 2
    assert all(cause in " ".join(table.warnings) for cause in ("b.JPG is a Git LFS pointer", "HEIC", "cover.png"))


def test_numbering_may_restart_in_each_splits_folder():
    pictures(*(f"img/{folder}/{n}.png" for folder in ("a. Training Set", "b. Testing Set") for n in (1, 2)))
    write("train.csv", "image,grade\n1,0\n2,1")
    write("test.csv", "image,grade\n1,1")
    table = read_label_tables([Path("train.csv"), Path("test.csv")])
    entries = add_dataset("x", table, Path("img"), Root(Path("data")), AddOptions()).entries
    assert [(entry.name[2:6], entry.grade) for entry in entries] == [("a. T", 0), ("a. T", 1), ("b. T", 1)]
    assert entries[-1].split == "crossval"


@pytest.mark.parametrize("start", ["../input/", "/home/x/", "C:\\Users\\x\\", "\\\\nas\\eyes\\", "gs://bucket/", "~/"])
def test_paths_of_another_machine_are_matched_by_their_ends(start):
    names = [f"{site}/{n}.png" for site in "ab" for n in range(2)]
    pictures(*(f"img/here/{name}" for name in names))
    entries = add([f"{start}{name},{int(name[0] == 'b')}" for name in names]).entries
    assert [(entry.name, entry.grade) for entry in entries] == [(f"x/here/{n}", int(n[0] == "b")) for n in names]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["/x/c/0.png,0"], "could mean"),
        (["/x/a/1.png,0"], "there is no image /x/a/1.png"),
        (["/x/c/1.png,0", "/x/d/1.png,0"], "both end like"),
        (["../outside.png,0"], "leaves the folder"),
        (["scan.dcm,0"], "scan.dcm .*DICOM.*PNG"),
        (["IM1,0"], "DICOM"),
        (["phone,0"], "HEIC"),
    ],
)
def test_a_name_without_one_readable_image_is_refused_with_its_cause(rows, message):
    pictures("img/a/0.png", "img/b/0.png", "img/b/1.png", "outside.png")
    for name in ("scan.dcm", "IM1", "phone.HEIC"):
        write(f"img/{name}", b"" if "." in name else bytes(128) + b"DICM")
    with pytest.raises(DataError, match=message):
        add([*rows, "a/0.png,1"])


@pytest.mark.parametrize("start", ["", "\\", "/kaggle/input/"])
def test_a_path_may_omit_folders_if_one_image_fits(start):
    names = [f"{site}/Images/{n}/eye.png" for site in "ab" for n in range(2)]
    pictures(*(f"img/{name}" for name in names))
    rows = [f"{start}{name.replace('Images/', '')},{int(name[0] == 'b')}" for name in names]
    assert [(each.name, each.grade) for each in add(rows).entries] == [(f"x/{n}", int(n[0] == "b")) for n in names]
    pictures("img/a/Masks/0/eye.png")
    with pytest.raises(DataError, match=r"line 2: .*could mean"):
        add(rows)


def test_a_table_may_name_files_as_they_were_before_conversion():
    pictures(*(f"img/{n}.png" for n in range(4)))
    assert len(add([f"{n}.dcm,{n % 2}" for n in range(4)]).entries) == 4


def test_an_accented_name_in_a_windows_table_names_the_encoding():
    pictures("img/Müller.png", *(f"img/{n}.png" for n in range(3)))
    write("labels.csv", "image;grade\nMüller.png;0\n0;0\n1;1\n2;1".encode("cp1252"))
    words = ["data", "add", "x", "--labels", "labels.csv", "--images", "img"]
    assert "--encoding cp1252" in command(*words, status=2)
    assert "2 training and 2 validation" in command(*words, "--encoding", "cp1252")


def test_a_faulty_pattern_and_patients_on_both_sides():
    pictures(*(f"img/{n}_{side}.png" for n in range(2) for side in "ab"))
    rows, header = ["0_a,0,train", "0_b,0,val", "1_a,1,train", "1_b,1,train"], "image,grade,split"
    assert "both sides of the given split: 1," in " ".join(add(rows, header, patient_pattern=r"\d+").notes)
    for pattern, message in {"(": "no regular expression", r"(\d)_a": r"finds no patient in img/0_b\.png"}.items():
        with pytest.raises(DataError, match=message):
            add(rows, header, patient_pattern=pattern)


@given(st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=6), min_size=15, max_size=15), st.integers(0, 9))
def test_fifteen_patients_can_always_be_split(patients, seed):
    grades, numbers = [grade for patient in patients for grade in patient], iter(range(100))
    groups = [[next(numbers) for _ in patient] for patient in patients]
    held = choose_groups(groups, grades, 0.2, seed)
    assert 0 < len(held) < len(grades) and all(len({index in held for index in group}) == 1 for group in groups)


@pytest.mark.parametrize("crop", [True, False])
@pytest.mark.parametrize("kind", ["fundus", "squashed fundus", "grey disc", "red card"])
def test_the_pictures_decide_whether_it_is_a_fundus_dataset(kind, crop):
    for n in range(4):
        disc = draw_fundus(1, np.random.default_rng(n))
        card = np.pad(np.full((40, 40, 3), (200, 80, n), np.uint8), ((9, 9), (9, 9), (0, 0)))
        write(f"img/{n}.png", {"fundus": disc, "squashed fundus": disc[::2], "grey disc": disc[..., 0]}.get(kind, card))
    add([f"{n},{n % 2}" for n in range(4)], crop=crop)
    assert Root(Path("data")).card("x").fundus == ("fundus" in kind)


def test_a_flag_overrules_the_pictures_and_a_card_that_does_not_say_goes_by_its_crop():
    pictures(*(f"img/{grade}/{n}.png" for grade in range(5) for n in range(2)))
    words, root = ["data", "add", "x", "--images", "img", "--no-crop", "--replace"], Root(Path("data"))
    assert "--fundus" in command(*words) and not root.card("x").fundus
    command(*words, "--fundus")
    assert root.card("x").fundus
    for preparation in ("uncropped", "unenlarged"):
        card = {"title": "x", "num_grades": 5, "synthetic": False, "preparation": preparation}
        write("data/cards/x.json", json.dumps(card))
        assert root.card("x").fundus == (preparation == "unenlarged")


def test_an_empty_folder_on_another_disk_takes_a_new_dataset():
    pictures(*(f"img/{n}.png" for n in range(4)))
    for folder in ("disk", "data/images"):
        Path(folder).mkdir(parents=True)
    Path("data/images/x").symlink_to(Path("disk").absolute())
    add([f"{n},{n % 2}" for n in range(4)])
    assert sorted(path.name for path in Path("disk").iterdir()) == [f"{n}.png" for n in range(4)]


def test_missing_images_point_to_another_column_of_file_names():
    pictures("img/a.png", "img/b.png")
    with pytest.raises(DataError, match=r"'Bild'.*--image-column 2"):
        add(["1,a.png,0", "2,b.png,1"], "id,Bild,grade")


def test_the_crop_keeps_a_radiograph_whole():
    joint = np.full((112, 112), 90, np.uint8)
    for n in range(4):
        joint[:50, 15:97], joint[58:, 15:97] = 190, 180 + n
        write(f"img/{n}.png", joint)
    add([f"{n},{n % 2}" for n in range(4)], crop=True)
    assert np.array_equal(decode(Path("data/images/x/3.png"))[..., 0], joint)


def test_16_bit_files_share_one_factor():
    ramp, rows = np.linspace(0, 1, 64).reshape(8, 8), [f"{n},{n % 2}" for n in range(4)]
    for n, peak in enumerate([4095, 2048, 1024]):
        write(f"img/{n}.tif", (peak * ramp).astype(np.uint16))
    write("img/3.png", (200 * ramp).astype(np.uint8))
    peaks = [decode(Path("data/images", entry.name)).max() for entry in add(rows).entries]
    assert peaks == [255, 128, 64, 200] and Root(Path("data")).card("x").bit_depth == 12
