"""Measures of retinopathy appear only for fundus datasets."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from drbench.core.fits import Reading
from drbench.core.spec import grades_retinopathy
from drbench.results import packs
from drbench.results.store import Store
from drbench.results.summarising import note_corrections
from drbench_datasets.dataset import load_dataset
from drbench_datasets.prepare import generate
from support import made_up_spec, report_on, simulate_run, snapshot, store_run, summary_of, train_here


def spec_on(dataset, **about):
    spec = made_up_spec(dataset=dataset)
    return replace(spec, description=replace(spec.description, **about))


@pytest.mark.parametrize(
    ("dataset", "about", "expected"),
    [
        ("retinamnist", {"preparation": "uncropped"}, True),
        ("demo", {"preparation": "uncropped", "synthetic": True}, True),
        ("clinic", {"preparation": "unenlarged"}, True),
        ("clinic", {"preparation": "unenlarged", "num_grades": 3}, False),
        ("knees", {"preparation": "uncropped"}, False),
        ("knees", {"preparation": "unenlarged", "fundus": False}, False),
        ("clinic", {"preparation": "uncropped", "fundus": True}, True),
    ],
)
def test_which_stored_runs_are_of_retinopathy(store, dataset, about, expected):
    folder = store_run(store, spec_on(dataset, **{"fundus": None, **about}), [(0.5, 0.5)])
    folder.spec_file.write_text(folder.spec_file.read_text().replace('"format": 3', '"format": 2'))
    assert grades_retinopathy(store.folders()[0].spec) == expected


def test_a_corrected_card_reaches_a_finished_run_and_changes_none_of_its_files(places):
    generate(places.root, "knees", train=10, crossval=10)
    [folder] = train_here(places, datasets="knees")
    assert "sensitivity" in summary_of(folder).read(Reading()).measures
    before = snapshot(folder.path)
    places.root.register(replace(places.root.card("knees"), fundus=False), places.root.entries("knees")[0])
    datasets = {"knees": load_dataset(places.root, "knees", places.cache)}
    assert [note_corrections(places.store, datasets) for _ in range(2)] == [1, 0]
    assert "sensitivity" not in summary_of(folder).read(Reading()).measures and snapshot(folder.path) == before


def test_a_report_on_knees_has_no_word_of_retinopathy(store, tmp_path):
    folder = simulate_run(store, spec_on("knees", fundus=False))
    report_on(store, out := tmp_path / "out")
    text = " ".join(path.read_text() for path in (out / "index.html", *out.glob("tables/*"))).lower()
    assert "macro mae" in text and [word for word in ("referable", "retinopathy", "specificity") if word in text] == []
    assert "sensitivity" not in summary_of(folder).read(Reading()).measures


def test_knees_beside_a_fundus_dataset_get_dashes_even_from_an_older_summary(store, tmp_path):
    for dataset in ("aptos", "knees"):
        stored = json.loads(summary_of(simulate_run(store, spec_on(dataset, preparation="uncropped"))).to_text())
        del stored["spec"]["description"]["fundus"]
        (tmp_path / f"{dataset}.json").write_text(json.dumps({**stored, "summary_format": 1}))
    packs.unpack(tmp_path, other := Store(tmp_path / "other"))
    report_on(other, tmp_path)
    table = pd.read_csv(tmp_path / "tables/measures-paper.csv").set_index("section")
    assert table["Referable, percent AUC"].notna().to_dict() == {"APTOS": True, "knees": False}
    assert table["Percent Accuracy"].notna().all()
