"""What each release stored still opens whole. `write.py` made the examples, from synthetic images."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from drbench.api import load_results, load_run
from drbench.store import FORMAT, State, Store, chosen_epoch
from support import STORED, command, predictions, snapshot, unpack_stored


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_stored(request.param, tmp_path / "stored"))
    return Store(tmp_path / "stored/results")


def mlflow_ids(store):
    with closing(sqlite3.connect(store.path / "mlflow.db")) as connection:
        return connection.execute("SELECT run_uuid FROM runs WHERE lifecycle_stage = 'active' ORDER BY 1").fetchall()


def test_the_report_gives_the_stored_figures_from_the_stored_database(stored):
    before, expected = mlflow_ids(stored), pd.read_csv("runs.csv")
    command("report", "--no-umap")
    assert len(expected) == 6 and mlflow_ids(stored) == before
    for found in (pd.read_csv("reports/runs.csv"), load_results()):
        pd.testing.assert_frame_equal(found[expected.columns[:10]], expected.iloc[:, :10], check_dtype=False)
    assert list(pd.read_csv("reports/runs.csv").columns[: len(expected.columns)]) == list(expected.columns)
    assert set(load_results().query("protocol != 'cv'").reported_images) == {5}
    assert len(pd.read_csv("reports/comparisons.csv").query("method == 'corn'").p.dropna()) == 4
    assert "Tested on two" in (stored.path.parent / "reports/tables/transfer-smoke.md").read_text()


def test_the_stored_weights_grade_as_they_did(stored):
    [folder] = [each for each in stored.folders() if each.weights_file.exists()]
    reported, epoch = predictions(folder), chosen_epoch(folder.history()).epoch - 1
    graded = load_run(folder.run_id).predict((f"data/images/{name}" for name in reported["image"]), crop=False)
    np.testing.assert_allclose(graded.score, reported["score"][epoch], atol=1e-4)


def test_the_stored_folds_grade_as_they_did(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_stored(2, tmp_path / "stored"))
    [run] = load_results().query("protocol == 'cv'").itertuples()
    [scored] = json.loads(command("eval", run.run_id, "--datasets", "one", "--json"))
    assert (scored["images"], scored["qwk"]) == (25, pytest.approx(run.qwk))


def test_what_an_earlier_release_logged_elsewhere_is_reported_without_its_folders(tmp_path, monkeypatch):
    stored = unpack_stored(1, tmp_path / "stored")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{stored / 'results/mlflow.db'}")
    command("report", "--results", tmp_path / "none", "--out", tmp_path, "--no-umap")
    found, expected = (pd.read_csv(folder / "runs.csv").iloc[:, :10] for folder in (tmp_path, stored))
    pd.testing.assert_frame_equal(found, expected)
    assert "Tested on two" in (tmp_path / "tables/transfer-smoke.md").read_text()


def test_the_stored_pack_gives_the_stored_figures(tmp_path):
    command("unpack", STORED / "format-2/pack", "--results", tmp_path)
    expected = pd.read_csv(STORED / "format-2/runs.csv").iloc[:, :10]
    pd.testing.assert_frame_equal(load_results(tmp_path).iloc[:, :10], expected, check_dtype=False)


def test_the_same_commands_give_the_same_ids_and_resume_the_interrupted_run(stored):
    ids = {folder.run_id for folder in stored.folders()}
    [interrupted] = [folder for folder in stored.folders() if folder.state() is State.INTERRUPTED]
    epochs, fits = interrupted.history(), interrupted.fits()
    commands = json.loads((stored.path.parent / "commands.json").read_text())
    assert {run["run_id"] for each in commands for run in json.loads(command(*each, "--json"))} == ids
    assert interrupted.is_done() and (epochs or fits)
    assert interrupted.history()[: len(epochs)] == epochs and interrupted.fits()[: len(fits)] == fits


@pytest.mark.parametrize(
    "line",
    [
        "status",
        "report",
        "ui",
        "predict ID data/images",
        "eval ID --datasets two",
        "run --methods gol --datasets one --profile smoke --seeds 0",
    ],
)
def test_a_newer_format_is_refused_by_name_and_left_untouched(stored, line):
    folder = stored.folders()[0]
    folder.spec_file.write_text(json.dumps({"format": FORMAT + 1, "anything": "else"}))
    before = snapshot(stored.path)
    said = command(*line.replace("ID", folder.run_id).split(), status=2)
    assert f"{folder.run_id} has format {FORMAT + 1}, from a newer drbench" in said
    assert snapshot(stored.path) == before


def test_every_format_has_its_example():
    assert {path.name for path in STORED.glob("format-?")} == {f"format-{n}" for n in range(1, FORMAT + 1)}
