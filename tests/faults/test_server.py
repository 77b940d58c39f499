"""A real `mlflow server` on loopback."""

import os
import shutil
import socket
import sys
from dataclasses import replace

import pandas as pd
import psutil
import pytest
from mlflow.entities import ViewType

from drbench import api
from drbench.api import compare, load_results
from drbench.errors import InputError
from drbench.metrics import qwk
from drbench.results.store import Store
from drbench.tracking import tracker
from support import (
    command,
    curve_of,
    made_up_spec,
    mirrored,
    report_on,
    request,
    simulate_run,
    store_run,
    train_here,
    wait_until,
    workers_here,
)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def address(tmp_path_factory, blank_database):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    database = shutil.copy(blank_database, folder)
    options = [f"--artifacts-destination={folder}/artifacts", f"--backend-store-uri=sqlite:///{database}"]
    words = [sys.executable, "-P", "-m", "mlflow", "server", *options, f"--port={port}", "--workers=1"]
    with psutil.Popen(words, cwd=folder, env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            for each in [*process.children(recursive=True), process]:
                each.kill()


@pytest.fixture
def server(address, monkeypatch, tmp_path):
    """The server's client. Each test has an experiment of its own, which does not exist yet."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    monkeypatch.setattr(tracker, "EXPERIMENT", tmp_path.name)
    return tracker.MlflowClient(address)


def everything_on(server):
    experiments = server.search_experiments(ViewType.ALL)
    runs = server.search_runs([each.experiment_id for each in experiments], run_view_type=ViewType.ALL)
    return [each.to_proto() for each in (*experiments, *runs)]


def test_training_goes_on_without_the_server_and_is_mirrored_when_it_is_back(generated, server, tmp_path, caplog):
    grid = {"backbone": "tiny", "profile": "smoke", "seeds": 0, "devices": "cpu", "settings": {"epochs": 3}}
    grid |= {"data": generated.path, "results": (store := Store(tmp_path / "results")).path}
    with pytest.MonkeyPatch.context() as patch, workers_here():
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert len(api.run("mse", "ddr", **grid)) == 1 and "will catch up later" in caplog.text
        with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
            load_results(store.path)
    api.run("mse", "ddr", **grid)
    [run] = server.search_runs([server.get_experiment_by_name(tracker.EXPERIMENT).experiment_id])
    assert curve_of(server, run) == [(epoch.epoch, epoch.metrics["qwk"]) for epoch in store.folders()[0].history()]
    assert not (store.path / "mlflow.db").exists()


def test_reading_results_writes_nothing_to_the_server(server, tmp_path):
    def read(store):
        before = everything_on(server)
        for words in (["report", "--out", tmp_path / "report"], ["pack", "--out", tmp_path / "pack"], ["status"]):
            command(*words, "--results", store.path)
        compare(store.path)
        found = load_results(store.path)
        assert everything_on(server) == before
        return set(found.method)

    hers, his = Store(tmp_path / "hers"), Store(tmp_path / "his")
    simulate_run(hers, made_up_spec("mse"))
    simulate_run(his, made_up_spec("corn"))
    assert read(hers) == {"mse"}
    _, [run] = mirrored(his)
    assert read(hers) == {"mse", "corn"}
    server.delete_experiment(run.info.experiment_id)
    assert read(hers) == {"mse"}


def test_what_a_user_deleted_stays_deleted_until_it_is_asked_for_again(server, tmp_path):
    def on_server():
        return sorted(run.data.params["method"] for run in mirrored(hers)[1])

    hers, his = Store(tmp_path / "hers"), Store(tmp_path / "his")
    asked = [simulate_run(hers, made_up_spec(method)).run_id for method in ("mse", "gol")]
    simulate_run(his, made_up_spec("corn"))
    mirrored(his)
    _, [mistake] = mirrored(hers, "params.method = 'gol'")
    server.delete_run(mistake.info.run_id)
    assert on_server() == ["corn", "mse"]
    server.delete_experiment(mistake.info.experiment_id)
    simulate_run(hers, made_up_spec("poes"))
    assert on_server() == ["poes"]
    tracker.Tracker(hers).sync(asked=asked[:1])
    assert on_server() == ["mse", "poes"] and server.get_run(mistake.info.run_id).info.lifecycle_stage == "deleted"


def test_after_an_edit_is_undone_a_colleague_sees_the_authors_table(server, tmp_path):
    author = Store(tmp_path / "author")
    for version, kappa, ended in (("1+first", 0.687, 1e9), ("1+edited", 0.929, 1.1e9), ("1+first", 0.687, 1e9)):
        request(
            author, store_run(author, made_up_spec("mine", method_version=version), [(kappa, 0.5)], ended=ended).spec
        )
        mirrored(author)
    assert load_results(tmp_path / "colleague").query("not superseded").qwk.item() == 0.687


def test_two_users_runs_give_the_whole_report_from_the_server_alone(places, server, tmp_path):
    def report(store):
        warnings = report_on(store, out := tmp_path / f"report-{store.path.name}").warnings
        return {path.name: path.read_bytes() for path in (*out.glob("*.csv"), *out.glob("tables/*"))}, warnings

    hers, his, both, nobodys = (Store(tmp_path / name) for name in ("hers", "his", "both", "nobodys"))
    for store, seeds in ((hers, "0"), (his, "1,2")):
        for folder in train_here(replace(places, store=store), "mse,corn", seeds=seeds):
            folder.log_file.write_text("as the launcher would leave it")
        shutil.copytree(store.path / "runs", both.path / "runs", dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI")
        expected = report(both)
    client, [run, *_] = mirrored(hers, "params.method = 'corn'")
    mirrored(his)
    assert report(nobodys) == expected and not nobodys.path.exists() and compare(nobodys.path).p.notna().all()
    folder = hers.folder(run.data.tags["drbench.run_id"])
    assert folder.run_id in run.info.run_name and folder.run_id in run.data.tags["mlflow.note.content"]
    assert {each.path for each in client.list_artifacts(run.info.run_id)} == {
        "summary.json",
        "log.txt",
        "predictions.csv",
    }
    table = pd.read_csv(client.download_artifacts(run.info.run_id, "predictions.csv", tmp_path))
    assert qwk(table.truth, table.grade) == pytest.approx(run.data.metrics["qwk"]) and "p4" in table

    def kappa_on(store):
        return load_results(store.path, as_published=True).query("dataset == 'ddr'").qwk.item()

    def train_anew(store, noise, ended):
        spec = made_up_spec(dataset="ddr")
        shutil.rmtree(store.folder(spec.run_id).path, ignore_errors=True)
        folder = simulate_run(store, spec, noise=noise)
        folder.write_history([replace(epoch, ended=ended) for epoch in folder.history()])
        mirrored(store)
        assert kappa_on(store) == folder.chosen().metrics["qwk"]
        return kappa_on(store)

    assert train_anew(hers, 1.5, 1e9) < train_anew(hers, 0.3, 1.1e9) == kappa_on(nobodys) and not report(nobodys)[1]
    assert train_anew(his, 0.8, 1.2e9) == kappa_on(nobodys) != kappa_on(hers)
    assert all("with other numbers" in report(store)[1][0] for store in (hers, nobodys))
