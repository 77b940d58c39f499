import shutil
import subprocess
import sys

import pytest
from mlflow import MlflowClient

from drbench.results.store import Store
from drbench.tracking.tracker import Mirror, Tracker
from support import curve_of, made_up_spec, mirrored, store_run, train_here, wait_until

CURVE = [(0.80, 0.62), (0.90, 0.55), (0.81, 0.40)]


def test_runs_can_be_found_by_their_settings_and_show_the_chosen_epoch(store):
    for method in ("mse", "dodr"):
        for seed in (0, 1):
            store_run(store, made_up_spec(method, seed=seed), CURVE)
    _, [run] = mirrored(store, "params.method = 'dodr' and params.dataset = 'aptos' and params.seed = '1'")
    assert run.info.status == "FINISHED"
    assert run.data.metrics.items() >= {"qwk": 0.9, "f1": 0.55, "epoch": 2, "epoch_code": 1, "qwk_last": 0.81}.items()


def test_a_growing_run_is_mirrored_with_each_epoch_once(store):
    spec = made_up_spec()
    store_run(store, spec, CURVE[:2], done=False)
    client, [run] = mirrored(store)
    assert run.info.status == "KILLED" and "qwk" not in run.data.metrics
    client.delete_tag(run.info.run_id, "drbench.logged_epochs")  # as if that sync had died before its last write
    store_run(store, spec, CURVE)
    mirrored(store)
    _, [run] = mirrored(store)
    assert curve_of(client, run) == [(1, 0.8), (2, 0.9), (3, 0.81)]


def test_a_run_that_started_over_loses_its_old_curve(store):
    spec = made_up_spec()
    store_run(store, spec, CURVE, done=False)
    mirrored(store)
    store_run(store, spec, [(0.1, 0.1)] * 3, ended=2e9)
    client, [run] = mirrored(store)
    assert curve_of(client, run) == [(1, 0.1), (2, 0.1), (3, 0.1)]


def test_the_folders_are_the_truth(store):
    kept, deleted = (store_run(store, made_up_spec(seed=seed), CURVE) for seed in (0, 1))
    client, runs = mirrored(store)
    client.delete_run(next(run.info.run_id for run in runs if run.data.params["seed"] == "0"))
    shutil.rmtree(deleted.path)
    assert [run.data.tags["drbench.run_id"] for run in mirrored(store)[1]] == [kept.run_id]


@pytest.mark.parametrize("name", ["moved", "50% of? a #b é %41"])
def test_a_results_folder_can_move_anywhere(store, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    store_run(store, made_up_spec(), CURVE)
    mirrored(store)
    moved = Store(store.path.rename(tmp_path / name))
    store_run(moved, made_up_spec(seed=1), CURVE)
    assert [run.data.metrics["qwk"] for run in mirrored(moved)[1]] == [0.9, 0.9]
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_several_processes_can_create_one_database(tmp_path):
    store = Store(tmp_path)
    store_run(store, made_up_spec(), CURVE)
    code = (
        "import sys, pathlib; from drbench.tracking.tracker import *; Tracker(Store(pathlib.Path(sys.argv[1]))).sync()"
    )
    processes = [subprocess.Popen([sys.executable, "-P", "-c", code, tmp_path]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(mirrored(store)[1]) == 1


@pytest.mark.parametrize("kept", [0, 50, 20_000])
def test_a_truncated_database_is_rebuilt(store, kept):
    store_run(store, made_up_spec(), CURVE)
    database = store.path / "mlflow.db"
    database.write_bytes(database.read_bytes()[:kept])
    assert len(mirrored(store)[1]) == 1


def test_a_deleted_run_that_is_planned_again_is_not_reported_meanwhile(store):
    folder = store_run(store, made_up_spec(), CURVE)
    job = folder.job()
    mirrored(store)
    shutil.rmtree(folder.path)
    folder.enqueue(made_up_spec(), job)
    assert not mirrored(store)[1]


def test_a_database_whose_creator_was_killed_is_rebuilt(tmp_path):
    store = Store(tmp_path)
    store_run(store, made_up_spec(), CURVE)
    database = tmp_path / "mlflow.db"
    code = "import sys, pathlib; from drbench.tracking.tracker import *; Tracker(Store(pathlib.Path(sys.argv[1])))"
    with subprocess.Popen([sys.executable, "-P", "-c", code, tmp_path]) as process:
        wait_until(lambda: database.exists() and database.stat().st_size > 100_000, pause=0.002)
        process.kill()
    assert len(mirrored(store)[1]) == 1


def test_a_mirror_that_failed_catches_up_on_every_run(store):
    warnings = []
    mirror = Mirror(store, warnings.append)
    first, second = (store_run(store, made_up_spec(seed=seed), CURVE) for seed in (0, 1))
    (store.path / ".mlflow.lock").mkdir()
    for _ in range(2):
        mirror.sync([first])
    (store.path / ".mlflow.lock").rmdir()
    mirror.sync([second])
    assert len(warnings) == 1 and len(MlflowClient(Tracker(store).uri).search_runs(["1"])) == 2


def test_a_database_that_is_damaged_in_the_middle_is_set_aside_and_rebuilt(store):
    store_run(store, made_up_spec(), CURVE)
    with (store.path / "mlflow.db").open("r+b") as file:
        file.seek(file.seek(0, 2) // 2)
        file.write(bytes(60_000))
    assert len(mirrored(store)[1]) == 1 and (store.path / "mlflow.damaged.db").exists()


def test_curves_and_the_log_say_which_images_they_are_of(places, store, caplog):
    with caplog.at_level("INFO", "drbench"):
        [folder] = train_here(places, protocol="holdout")
    client, [run] = mirrored(store)
    for key, stored in {"test_qwk": "qwk", "validation_qwk": "select_qwk"}.items():
        points = sorted(client.get_metric_history(run.info.run_id, key), key=lambda point: point.step)
        assert [point.value for point in points] == [epoch.metrics[stored] for epoch in folder.history()]
        assert f"{key} {points[-1].value:.4f}" in caplog.text
    assert not any(key.startswith("val_") for key in run.data.metrics)
    assert run.info.run_name.startswith("mse · seed 0 · holdout") and run.info.run_name.endswith(folder.run_id)


def test_a_failed_run_shows_its_log_and_its_cause(store):
    folder = store_run(store, made_up_spec(overrides={"prior": "x" * 400}), [], done=False)
    for cause in ("the first cause", "the second cause"):
        folder.log_file.write_text(f"Traceback: {cause}")
        folder.fail(cause)
        _, [run] = mirrored(store)
        [log] = store.path.glob(f"artifacts/drbench/{run.info.run_id}/artifacts/log.txt")
        assert (run.info.status, run.data.tags["failure"], log.read_text()) == ("FAILED", cause, f"Traceback: {cause}")
    assert len(run.info.run_name) <= 250 and run.info.run_name.endswith(folder.run_id)
