"""A real `mlflow server` on loopback."""

import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace

import pandas as pd
import psutil
import pytest

from drbench.api import compare, load_results
from drbench.metrics import qwk
from drbench.report.build import write_report
from drbench.store import State, Store
from support import BENCH, SMALL, curve_of, made_up_spec, mirrored, simulate_run, train_here, wait_until


@contextmanager
def mlflow_server(database, port):
    def is_up():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    options = [
        f"--artifacts-destination={database.parent / 'artifacts'}",
        f"--backend-store-uri=sqlite:///{database}",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
    ]
    with psutil.Popen([sys.executable, "-P", "-m", "mlflow", "server", *options], cwd=database.parent) as server:
        try:
            wait_until(is_up)
            yield
        finally:
            for process in [*server.children(recursive=True), server]:
                process.kill()


def test_training_outlives_the_server_and_is_mirrored_when_it_is_back(generated, blank_database, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    database, store = tmp_path / "server.db", Store(tmp_path / "results")
    shutil.copy(blank_database, database)
    command = [BENCH, "run", "--methods", "mse,corn", "--datasets", "ddr", *SMALL, "--set", "epochs=40"]
    command += ["--data", generated.path, "--results", store.path]

    with mlflow_server(database, port):
        parent = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
        first = wait_until(lambda: [folder for folder in store.folders() if folder.history()])[0]
        assert len(mirrored(store)[1]) == 1
    with parent:
        said = parent.stderr.read()
    assert parent.returncode == 0 and "will catch up later" in said
    assert [folder.state() for folder in store.folders()] == [State.DONE] * 2

    with mlflow_server(database, port):
        assert len(load_results(store.path)) == 2
        client, [run] = mirrored(store, f"params.method = '{first.spec.method}'")
        assert curve_of(client, run) == [(epoch.epoch, epoch.metrics["qwk"]) for epoch in first.history()]
    assert not (store.path / "mlflow.db").exists()


def test_two_users_runs_give_the_whole_report_from_the_server_alone(places, blank_database, tmp_path, monkeypatch):
    def report(store):
        warnings = write_report(store, out := tmp_path / f"report-{store.path.name}", umap=False).warnings
        return {path.name: path.read_bytes() for path in (*out.glob("*.csv"), *out.glob("tables/*"))}, warnings

    hers, his, both, nobodys = (Store(tmp_path / name) for name in ("hers", "his", "both", "nobodys"))
    for store, seeds in ((hers, "0"), (his, "1,2")):
        for folder in train_here(replace(places, store=store), "mse,corn", seeds=seeds):
            folder.log_file.write_text("as the launcher would leave it")
        shutil.copytree(store.path / "runs", both.path / "runs", dirs_exist_ok=True)
    expected = report(both)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    shutil.copy(blank_database, tmp_path / "server.db")
    with mlflow_server(tmp_path / "server.db", port):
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
            return load_results(store.path).query("dataset == 'ddr'").qwk.item()

        def train_anew(store, noise, ended):
            spec = made_up_spec(dataset="ddr")
            shutil.rmtree(store.folder(spec.run_id).path, ignore_errors=True)
            folder = simulate_run(store, spec, noise=noise)
            folder.write_history([replace(epoch, ended=ended) for epoch in folder.history()])
            assert kappa_on(store) == folder.chosen().metrics["qwk"]
            return kappa_on(store)

        assert train_anew(hers, 1.5, 1e9) < train_anew(hers, 0.3, 1.1e9) == kappa_on(nobodys) and not report(nobodys)[1]
        assert train_anew(his, 0.8, 1.2e9) == kappa_on(nobodys) != kappa_on(hers)
        assert all("with other numbers" in report(store)[1][0] for store in (hers, nobodys))
