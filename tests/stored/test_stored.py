"""What each release stored still opens whole. `write.py` made the examples, from synthetic images.

`format-2` was written before summaries had all of their measures, and `format-2-7c89499` by that release.
"""

import errno
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from drbench.api import load_results, load_run
from drbench.core.fits import chosen_epoch
from drbench.results.folder import State
from drbench.results.migrate import FORMAT
from drbench.results.store import Store
from support import STORED, command, curve_of, mirrored, predictions, snapshot, summary_of, unpack_stored

WITH_PACKS = sorted(path.parent.name.removeprefix("format-") for path in STORED.glob("format-*/pack"))


@pytest.fixture(params=sorted(path.name.removeprefix("format-") for path in STORED.glob("format-*")))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_stored(request.param, tmp_path / "stored"))
    return Store(tmp_path / "stored/results")


def mlflow_ids(store):
    with closing(sqlite3.connect(store.path / "mlflow.db")) as connection:
        return connection.execute("SELECT run_uuid FROM runs WHERE lifecycle_stage = 'active' ORDER BY 1").fetchall()


def assert_stored_figures(found, file="runs.csv", but=()):
    expected = pd.read_csv(file)
    if "metric" in expected:  # later releases test further metrics
        found = found[found.metric.isin(expected.metric)].reset_index(drop=True)
    assert list(found.columns[: len(expected.columns)]) == list(expected.columns) and len(expected) >= 4
    numbers = [*expected.columns[:10], *expected.select_dtypes("float").dropna(axis=1, how="all").columns]
    numbers = [name for name in numbers if name not in but]
    pd.testing.assert_frame_equal(found[numbers], expected[numbers], check_dtype=False)


@pytest.mark.parametrize("is_read_only", [False, True])
def test_the_report_gives_the_stored_figures_and_changes_no_file(stored, monkeypatch, is_read_only):
    def refuse(path, *_, usual=Path.mkdir, **options):  # every write starts so, and root ignores permissions
        if path.absolute().is_relative_to(stored.path):
            raise OSError(errno.EROFS, "Read-only file system")
        usual(path, **options)

    before = {path: time for path, time in snapshot(stored.path).items() if path.is_file()}
    if is_read_only:
        monkeypatch.setattr(Path, "mkdir", refuse)
    command("report", "--no-umap", "--as-published")
    assert "interrupted" in command("status") and "left alone" not in command("pack", "--out", "again")
    assert before.items() <= snapshot(stored.path).items()
    assert_stored_figures(pd.read_csv("reports/runs.csv"))
    assert_stored_figures(load_results(as_published=True))
    trained = [folder.run_id for folder in stored.folders() if folder.is_done() and not folder.is_unpacked()]
    assert set(load_results(decode="thresholds").set_index("run_id").decode[trained]) == {"thresholds"}
    if Path("comparisons.csv").exists():
        tested = pd.read_csv("reports/comparisons.csv")
        assert_stored_figures(tested, "comparisons.csv", but=["p"])  # whose correction has changed
    assert len(pd.read_csv("reports/comparisons.csv").query("method == 'corn'").p.dropna()) == 8
    assert "Tested on two" in Path("reports/tables/transfer-smoke.md").read_text()


def test_the_stored_database_keeps_its_runs_and_gains_todays_curves(stored):
    before = mlflow_ids(stored)
    client, runs = mirrored(stored, "attributes.status = 'FINISHED'")
    assert set(before) <= set(mlflow_ids(stored)) and len(runs) == len(load_results())
    for run in runs:
        curve = summary_of(stored.folder(run.data.tags["drbench.run_id"])).curves["test_qwk"]
        assert [value for _, value in curve_of(client, run)] == pytest.approx(curve, abs=1e-4)
        assert len(client.get_metric_history(run.info.run_id, "train_loss")) == len(curve)


def test_the_stored_weights_grade_as_they_did(stored):
    [folder] = [each for each in stored.folders() if each.weights_file.exists()]
    reported, epoch = predictions(folder), chosen_epoch(folder.history()).epoch - 1
    graded = load_run(folder.run_id).predict((f"data/images/{name}" for name in reported["image"]), crop=False)
    np.testing.assert_allclose(graded.score, reported["score"][epoch], atol=1e-4)


@pytest.mark.parametrize("version", WITH_PACKS)
def test_the_stored_folds_grade_as_they_did(tmp_path, monkeypatch, version):
    monkeypatch.chdir(unpack_stored(version, tmp_path / "stored"))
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


@pytest.mark.parametrize("version", WITH_PACKS)
def test_the_stored_pack_gives_the_stored_figures(tmp_path, version):
    command("unpack", STORED / f"format-{version}/pack", "--results", tmp_path)
    assert_stored_figures(load_results(tmp_path, as_published=True), STORED / f"format-{version}/runs.csv")


def test_the_same_commands_give_the_same_ids_and_resume_the_interrupted_run(stored):
    ids = {folder.run_id for folder in stored.folders()}
    [interrupted] = [folder for folder in stored.folders() if folder.state() is State.INTERRUPTED]
    epochs, fits = interrupted.history(), interrupted.fits()
    files = (path for folder in stored.folders() if folder.is_done() for path in folder.path.iterdir())
    finished = {path: path.stat().st_mtime_ns for path in files}
    commands = json.loads((stored.path.parent / "commands.json").read_text())
    flags = "--json", "--set", "start=random"  # the profile has changed, and this is the changelog's step
    assert {run["run_id"] for each in commands for run in json.loads(command(*each, *flags))} == ids
    assert finished.items() <= snapshot(stored.path).items()
    assert (stored.path / "requests.json").exists() and interrupted.is_done() and (epochs or fits)
    assert load_results().query("method != 'ce'").left_out_images.notna().all()  # that one is unpacked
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
@pytest.mark.parametrize("stored", [FORMAT], indirect=True)
def test_a_newer_format_is_refused_by_name_and_left_untouched(stored, line):
    folder = stored.folders()[0]
    folder.spec_file.write_text(json.dumps({"format": FORMAT + 1, "anything": "else"}))
    before = snapshot(stored.path)
    said = command(*line.replace("ID", folder.run_id).split(), status=2)
    assert f"{folder.run_id} has format {FORMAT + 1}, from a newer drbench" in said
    assert snapshot(stored.path) == before


def test_every_format_has_its_example():
    assert {path.name for path in STORED.glob("format-?")} == {f"format-{n}" for n in range(1, FORMAT + 1)}
