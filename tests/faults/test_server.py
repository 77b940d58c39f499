"""A real `mlflow server` on loopback."""

import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import psutil

from drbench.api import load_results
from drbench.store import State, Store
from support import BENCH, SMALL, curve_of, mirrored, wait_until


@contextmanager
def mlflow_server(database, port):
    def is_up():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    options = [f"--backend-store-uri=sqlite:///{database}", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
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
