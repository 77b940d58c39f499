import json
import shutil
from collections import Counter

import openpyxl
import pandas as pd
import pytest

from drbench_datasets.adding.add import AddOptions, add_dataset
from drbench_datasets.adding.tables import read_label_tables
from drbench_datasets.dataset import load_dataset
from drbench_datasets.errors import DataError
from drbench_datasets.root import Root
from support import command, photograph, snapshot

ROWS = [f"{index:03},{index % 3},p{index // 2}" for index in range(30)]


@pytest.fixture
def add(tmp_path):
    for index in range(30):
        photograph(
            tmp_path / f"photos/visit {index % 2}/{index:03}.{'PNG' if index % 3 else 'tif'}", index, 2 * (index % 3)
        )

    def add_rows(rows=ROWS, name="Clinic", **options):
        (tmp_path / "labels.csv").write_text("\n".join(["image,grade,patient", *rows]))
        root, table = Root(tmp_path / "data"), read_label_tables([tmp_path / "labels.csv"])
        notes = add_dataset(name, table, tmp_path / "photos", root, AddOptions(**options)).notes
        return load_dataset(root, name.lower(), tmp_path / "cache"), " ".join(notes)

    return add_rows


def test_the_split_is_seeded_stratified_and_keeps_patients_and_twins_together(add, tmp_path):
    shutil.copy(tmp_path / "photos/visit 1/001.PNG", tmp_path / "photos/visit 0/028.PNG")
    datasets = [add(name=f"s{seed}", seed=seed)[0] for seed in range(6)]
    for dataset in datasets:
        side = {sample.path.name[:3]: sample.split for sample in dataset.samples}
        assert side["000"] == side["001"] == side["028"] == side["029"]
        assert len({(sample.patient, sample.split) for sample in dataset.samples}) == 15
        held = Counter(sample.grade for sample in dataset.samples if sample.split == "crossval")
        assert all(1 <= held[grade] <= 3 for grade in range(3))
    assert len({dataset.digest for dataset in datasets}) > 3
    assert add(ROWS[::-1])[0].digest == datasets[0].digest and datasets[0].card.num_grades == 3


def test_names_as_people_write_them_and_what_is_left_out_is_said(add, tmp_path):
    clean = add(ROWS[:29], "clean")[0]
    spelt = ["0,0,p0", "001.png,1,p0", r"VISIT 0\002.jpg,2,p1", f"{tmp_path}/photos/visit 1/003.tif,0,p1"]
    dataset, notes = add([*spelt, *ROWS[4:29], ROWS[5], "029,,p14"])
    assert dataset.digest == clean.digest
    assert all(note in notes for note in ("1 ungradable", "1 rows repeat", "1 images under"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("absent,1,p", "there is no image absent"),
        ("visit 1/002,2,p1", "there is no image visit 1/002"),
        ("004.png,2,p2", "has grade 2 here and grade 1 in .*line 6"),
        ("../labels.csv,1,p", "leaves the folder"),
        ("cut,1,p", "cut.png cannot be decoded"),
    ],
)
def test_a_faulty_row_is_refused_by_line_and_the_dataset_it_would_replace_stays(add, tmp_path, row, message):
    (tmp_path / "photos/cut.png").write_bytes((tmp_path / "photos/visit 1/001.PNG").read_bytes()[:900])
    add()
    before = {path: time for path, time in snapshot(tmp_path / "data").items() if path.is_file()}
    with pytest.raises(DataError, match=f"labels.csv, line 32: .*{message}"):
        add([*ROWS, row], replace=True)
    assert {path: time for path, time in snapshot(tmp_path / "data").items() if path.is_file()} == before


def test_a_dataset_is_replaced_only_on_request_and_only_if_it_is_ours(add, tmp_path):
    add()
    with pytest.raises(DataError, match="give --replace"):
        add()
    assert len(add(ROWS[:20], replace=True)[0].samples) == len(list((tmp_path / "data/images").rglob("*.*"))) == 20
    (tmp_path / "data/images/theirs").mkdir()
    for name, message in {
        "theirs": "not drbench's",
        "APTOS": "public dataset",
        "../x": "cannot name",
        "a,b": "cannot name",
    }.items():
        with pytest.raises(DataError, match=message):
            add(name=name, replace=True)


def test_a_three_grade_spreadsheet_runs_through_to_the_report(add, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, book = "my_set & 50% <b>", openpyxl.Workbook()
    for row in [
        ["Our clinic"],
        ["File", "Severity"],
        *([index, ("none", "Mild", "bad")[index % 3]] for index in range(30)),
    ]:
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    said = command("data", "add", name, "--labels", "labels.xlsx", "--images", "photos", "--grades", "none,mild,bad")
    assert "24 training and 6 validation images, with 3 grades" in said
    assert json.loads(command("data", "audit", name, "--json"))["cross_split_groups"] == []
    command("run", "--methods", "corn", "--datasets", name, "--profile", "smoke", "--seeds", 0, "--protocol", "holdout")
    assert name in command("report")
    assert "chosen on separate validation images" in (tmp_path / "reports/tables/table1-smoke-holdout.tex").read_text()
    assert pd.read_csv(tmp_path / "reports/runs.csv")[["dataset", "protocol"]].values.tolist() == [[name, "holdout"]]


def test_a_namesake_at_another_site_is_not_taken(add, tmp_path):
    photograph(tmp_path / "photos/b/left/x.png", 99)
    with pytest.raises(DataError, match=r"there is no image a/left/x\.png"):
        add([*ROWS, "a/left/x.png,1,p"])
