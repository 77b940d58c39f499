"""Names that share a patient or an original are found by one rule, and other names are left alone."""

import random
import uuid
from collections import defaultdict
from pathlib import Path

import pytest

from drbench_datasets.adding.patients import families_of
from support import REAL_DATA, needs_real_data


def grouped(keys):
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return sorted(groups.values())


@pytest.mark.parametrize("count", [12, 150])
@pytest.mark.parametrize(
    "forms",
    [
        ["{n}_left", "{n}_right"],
        ["900{n:04}L", "900{n:04}R"],
        ["P{n}OD1", "P{n}OD2", "P{n}OS1"],
        ["UC_patient_{n}_1", "UC_patient_{n}_2", "UC_patient_{n}_13"],
        ["e{n}_png.rf.{hash}"] * 3,
        ["{own}_png.rf.{hash}"] * 3,
        ["site{site}-{n}-macula", "site{site}-{n}-disc"],
        ["IMG_{n:04}", "IMG_{n:04} (1)"],
        ["{own}", "{own}_flipped"],
        ["OD_{n}", "OS_{n}"],
        ["scan{n}", "flipped_scan{n}"],
        ["aug1_IMG_{n}", "aug2_IMG_{n}"],
        ["left/{n}", "right/{n}"],
        ["{own}/{hash}"] * 3,
    ],
)
def test_families_are_found_exactly(forms, count):
    draw = random.Random(count)
    families = [(n, f"{draw.getrandbits(48):012x}", draw.randrange(5)) for n in range(count)]
    images = [
        (Path(form.format(n=n, own=own, site=n % 2, hash=f"{draw.getrandbits(128):x}") + ".png"), grade, n)
        for n, own, grade in families
        for form in forms
    ]
    paths, grades, truth = zip(*images, strict=True)
    assert families_of(paths, grades) == grouped(truth)


def test_serial_names_among_families_stay_single():
    names = [f"{n // 2}_{'ab'[n % 2]}" for n in range(100)] + [f"IDRiD_{n}" for n in range(500, 600)]
    families = families_of([Path(f"{name}.png") for name in names], [n // 2 % 5 for n in range(200)])
    assert families == grouped([*(n // 2 for n in range(100)), *range(100, 200)])


@pytest.mark.parametrize("count", [30, 600])
@pytest.mark.parametrize(
    "form",
    ["IMG_{n:04}", "{n}", "image ({n})", "{hash}", "{uuid}", "site{site}_{n}", "{grade}/{own}", "level{grade}_{own}"],
)
def test_serial_and_hashed_names_have_no_families(form, count):
    draw, paths, grades = random.Random(count), [], []
    for n in range(count):
        grades.append(grade := draw.randrange(5))
        parts = {"hash": f"{draw.getrandbits(48):012x}", "uuid": uuid.UUID(int=draw.getrandbits(128)), "site": n % 3}
        paths.append(Path(form.format(n=n, grade=grade, own=grades.count(grade), **parts) + ".png"))
    assert len(families_of(paths, grades)) == count


@needs_real_data
@pytest.mark.parametrize("name", ["APTOS", "DDR", "FGADR", "IDRID", "DEEPDR", "RLDR"])
def test_the_names_in_gdrbenchs_lists(name):
    lists = sorted((REAL_DATA / "gdrbench-splits").glob(f"{name}_*.txt"))
    rows = [(*line.split(), path.stem) for path in lists for line in path.read_text().splitlines()]
    paths = [Path(row[0]) for row in rows]
    patients = [path.stem.split("_")[0] for path in paths] if name in ("DEEPDR", "RLDR") else range(len(paths))
    assert families_of(paths, [row[1:] for row in rows]) == grouped(patients)
