"""Measures of retinopathy appear only for fundus datasets."""

from dataclasses import replace

import pandas as pd
import pytest

from drbench.report.build import write_report
from drbench.schedule.corrections import refresh_fundus
from drbench.selection import Rule
from drbench.summary.loading import load_summary
from drbench.summary.retinopathy import grades_retinopathy
from support import made_up_spec, simulate_run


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
def test_which_datasets_are_of_retinopathy(dataset, about, expected):
    assert grades_retinopathy(spec_on(dataset, **about)) == expected


def test_a_corrected_card_reaches_a_finished_run_and_keeps_its_id(store):
    folder = simulate_run(store, spec_on("knees", preparation="unenlarged", fundus=True))
    assert "sensitivity" in load_summary(folder).evidence[Rule.PAPER].measures
    refresh_fundus(folder, False)
    [reopened] = store.folders()
    assert "sensitivity" not in load_summary(reopened).evidence[Rule.PAPER].measures


def test_a_report_on_knees_has_no_word_of_retinopathy(store, tmp_path):
    folder = simulate_run(store, spec_on("knees", preparation="uncropped"))
    write_report(store, out := tmp_path / "out", umap=False)
    text = " ".join(path.read_text() for path in (out / "index.html", *out.glob("tables/*"))).lower()
    assert "macro mae" in text and [word for word in ("referable", "retinopathy", "specificity") if word in text] == []
    assert "sensitivity" not in load_summary(folder).evidence[Rule.PAPER].measures


def test_knees_beside_a_fundus_dataset_get_dashes_even_from_an_older_summary(store, tmp_path, monkeypatch):
    monkeypatch.setattr("drbench.summary.making.grades_retinopathy", lambda spec: True)
    for dataset in ("aptos", "knees"):
        simulate_run(store, spec_on(dataset, preparation="uncropped"))
    write_report(store, tmp_path, umap=False)
    table = pd.read_csv(tmp_path / "tables/measures-paper.csv").set_index("section")
    assert table["Referable, percent AUC"].notna().to_dict() == {"APTOS": True, "knees": False}
    assert table["Percent Accuracy"].notna().all()
