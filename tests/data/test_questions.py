"""`data add` asks where it could build the wrong dataset, and each flag that it offers works."""

import re
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from drbench_datasets.dataset import load_dataset
from drbench_datasets.images import decode, save
from drbench_datasets.protocols import make_splits
from drbench_datasets.root import Root
from drbench_datasets.splitting import linked_groups
from support import command, photograph

ROOT = Root(Path("data"))
OFFER = re.compile(r"--(?:[a-z]+-column|patient-pattern|grades|ungradable) (?:'[^']*'|none|\d[\d,]*(?<!,))|--no-fundus")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(header, row, count=12, name="labels.csv"):
    """Writes a table and its photographs, and returns the flags that name it."""
    rows = [row(n) for n in range(count)]
    for n, cells in enumerate(rows):
        photograph(Path("img", f"{cells[0]}.png"), n + 100 * len(name))
    Path(name).write_text("\n".join([header, *(";".join(map(str, cells)) for cells in rows)]))
    return ["--labels", name]


def folders(place):
    for n in range(24):
        photograph(Path("img", f"{place(n)}.png"), n)
    return []


def add(*flags, status=0):
    words = ("data", "add", "x", "--images", "img", "--no-crop", "--replace", *flags)
    return command(*words, status=status, with_notes=True)


def grades():
    return Counter(entry.grade for entry in ROOT.entries("x")[0])


INPUTS = {
    "0 to 5": (2, 2, lambda: table("image;grade", lambda n: (n, n % 6))),
    "from 1": (2, 2, lambda: table("image;grade", lambda n: (n, 1 + n % 3))),
    "a code": (2, 1, lambda: table("image;grade", lambda n: (n, (0, 1, 9)[n % 3]))),
    "an error": (2, 1, lambda: table("image;grade", lambda n: (n, (0, 1, "#N/A")[n % 3]))),
    "two grades": (2, 0, lambda: table("image;grade;level", lambda n: (n, n % 2, n % 3))),
    "training lacks": (2, 1, lambda: table("image;grade;set", lambda n: (n, n // 4, "train" if n < 8 else "val"))),
    "one split": (2, 1, lambda: table("image;grade;set", lambda n: (n, n % 2, "train"))),
    "folds as splits": (2, 1, lambda: table("image;grade;split", lambda n: (n, n % 2, n % 3))),
    "folds": (0, 0, lambda: table("image;grade;kfold", lambda n: (n, n % 2, n % 3))),
    "exams": (2, 2, lambda: table("image;grade;exam id", lambda n: (n, n % 2, n // 2))),
    "some exams": (2, 1, lambda: table("image;grade;exam id", lambda n: (n, n % 2, n // 2 or ""))),
    "marks": (2, 2, lambda: table("image;grade;status", lambda n: (n, n % 2, "ok" if n else "reject"))),
    "remarks": (2, 1, lambda: table("image;grade;remark", lambda n: (n, n % 2, "dim" if n else "ungradable"))),
    "other files": (0, 0, lambda: table("image;grade;original", lambda n: (n, n % 2, f"far{n}.jpg"))),
    "families": (0, 1, lambda: table("image;grade", lambda n: (f"{n // 2}_{n % 2}", n // 6))),
    "parted families": (
        2,
        2,
        lambda: table("image;grade;set", lambda n: (f"{n // 2}_{n % 2}", n // 6, ("train", "val")[n % 2])),
    ),
    "parted patients": (
        0,
        1,
        lambda: table("image;grade;patient;set", lambda n: (n, n // 6, n // 2, ("train", "val")[n % 2])),
    ),
    "two levels": (2, 2, lambda: folders(lambda n: f"{n // 6}/Mayo {n % 3}/{n}")),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_flag_that_is_offered_works_on_the_input_that_caused_it(kind):
    status, offered, write = INPUTS[kind]
    flags = write()
    offers = set(OFFER.findall(add(*flags, status=status)))
    assert len(offers) == offered and ROOT.has("x") == (status == 0)
    for offer in offers:
        add(*flags, *shlex.split(offer))


@pytest.mark.parametrize(("count", "is_offered"), [(8, False), (10, True)])
def test_cross_validation_is_offered_if_it_can_run(count, is_offered):
    assert ("--protocol cv" in add(*table("image;grade", lambda n: (n, n % 2), count))) == is_offered
    if is_offered:
        assert len(make_splits(load_dataset(ROOT, "x", Path("cache")), "cv", 0)) == 5


def test_five_is_doubted_only_on_fundus_photographs():
    flags = table("image;grade", lambda n: (n, n % 6))
    add(*flags, "--ungradable", "5")
    assert grades() == dict.fromkeys(range(5), 2)
    add(*flags, "--no-fundus")
    assert grades() == dict.fromkeys(range(6), 2)


def test_a_test_table_on_another_scale_is_asked_about():
    flags = table("image;grade", lambda n: (n, n % 5), 20, "trainval.csv")
    flags += table("image;grade", lambda n: (n + 20, n % 2), 20, "test.csv")
    assert "--grades 0,1,2,3,4" in add(*flags, status=2)
    add(*flags, "--grades", "0,1,2,3,4")
    assert Counter(entry.split for entry in ROOT.entries("x")[0]) == {"train": 20, "crossval": 20}


def test_both_eyes_stay_on_one_side_unless_that_is_turned_off():
    flags = table("image;grade", lambda n: (f"{n // 2}_{('left', 'right')[n % 2]}", n // 2 % 2), 20)
    assert "0_left.png and 0_right.png" in add(*flags)
    assert len({(entry.name.split("_")[0], entry.patient, entry.split) for entry in ROOT.entries("x")[0]}) == 10
    add(*flags, "--patient-pattern", "none")
    assert not any(entry.patient for entry in ROOT.entries("x")[0])


def test_the_only_patient_with_a_grade_trains():
    flags = table("image;grade;patient", lambda n: (n, 2 if n == 0 else n % 2, n // 6), 24)
    for seed in range(3):
        add(*flags, "--seed", seed, "--validation-share", 0.6)
        assert {entry.grade for entry in ROOT.entries("x")[0] if entry.split == "train"} == {0, 1, 2}


@pytest.mark.parametrize(("count", "status"), [(2, 2), (4, 0)])
def test_pictures_that_are_all_alike_are_copies_unless_they_have_many_grades(count, status):
    flags = table("image;grade", lambda n: (n, n % count))
    first = decode(Path("img/0.png"))
    for n in range(12):
        save(first - np.minimum(first, n), Path(f"img/{n}.png"))
    add(*flags, status=status)
    assert ROOT.has("x") == (status == 0)
    assert status or len(linked_groups(load_dataset(ROOT, "x", Path("cache")).samples)) == 12


def test_grades_with_commas_are_quoted_as_in_csv():
    flags = table("image;grade", lambda n: (n, ("(0, 2)", "(4, 6)", "old", "(?, ?)")[n % 4]))
    assert """'"(0, 2)"'""" in add(*flags, "--grades", "(0, 2),(4, 6),old", status=2)
    add(*flags, "--grades", '"(0, 2)", "(4, 6)",old', "--ungradable", '"(?, ?)"')
    assert grades() == {0: 3, 1: 3, 2: 3}


def test_blank_pictures_are_left_out_and_counted():
    flags = table("image;grade", lambda n: (n, n % 2))
    for n, level in enumerate([0, 255]):
        save(np.full((40, 60, 3), level, np.uint8), Path(f"img/{n}.png"))
    assert "2 blank" in command("data", "add", "x", "--images", "img", *flags)
    assert grades() == {0: 5, 1: 5} and len(list(Path("data/images/x").iterdir())) == 10
    for n in range(2, 12, 2):
        save(np.zeros((40, 60, 3), np.uint8), Path(f"img/{n}.png"))
    assert "7 blank" in add(*flags, status=2) and grades() == {0: 5, 1: 5}
