"""The installed command, with real worker processes and a real MLflow store."""

import json
import signal
import socket
import subprocess
import sys
import urllib.request

import pandas as pd
import psutil
import pytest
from mlflow import MlflowClient

from drbench import api
from drbench.results.folder import State
from drbench.results.store import Store
from drbench.tracking.tracker import Tracker
from support import BENCH, SMALL, bench, command, is_alive, made_up_spec, snapshot, store_run, wait_until


def test_a_grid_on_the_four_datasets_runs_reports_and_is_then_skipped(
    generated, tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRBENCH_CACHE", str(tmp_path_factory.mktemp("empty")))
    words = ("run", "--methods", "dodr,corn", "--datasets", "all", *SMALL, "--set", "epochs=2")
    words += ("--data", generated.path, "--jobs-per-device", 2)
    data_before = snapshot(generated.path)
    first = bench(*words, "--json")
    assert [run["state"] for run in json.loads(first.stdout)] == ["done"] * 8
    assert "Caching APTOS images at 32 px will take 169.0 kB" in first.stderr
    assert json.loads(bench("status", "--json").stdout)[0].keys() >= {"run_id", "method", "seed", "state"}

    tracker = Tracker(Store(tmp_path / "results"))
    [logged] = MlflowClient(tracker.uri).search_runs(["1"], "params.method = 'dodr' and params.dataset = 'ddr'")
    assert logged.data.params.items() >= {"lambda": "1", "epochs": "2", "seed": "0", "synthetic": "true"}.items()
    assert logged.data.metrics.keys() >= {"qwk", "f1", "epoch", "test_qwk", "test_f1", "train_loss", "train_loss_odr"}
    assert logged.data.tags.keys() >= {"git_commit", "version.torch", "version.timm", "device"}

    runs_before = snapshot(tmp_path / "results" / "runs")
    assert "8 finished earlier, nothing to train" in command(*words, with_notes=True)
    assert "DeepDR (synthetic)" in command("report")
    assert len(pd.read_csv(tmp_path / "reports" / "runs.csv")) == 8
    assert snapshot(tmp_path / "results" / "runs") == runs_before and snapshot(generated.path) == data_before
    assert {path.name for path in tmp_path.iterdir()} == {"results", "reports"}


def test_one_failed_run_stops_no_other(generated, store):
    where = ("--data", generated.path, "--results", store.path)
    said = command("run", "--methods", "mse", "--datasets", "ddr", *SMALL, *where, "--set", "lr=1e30,1e-3", status=1)
    assert "try a lower lr" in said and "log.txt" in said and "1 of 2 runs failed" in said
    assert sorted(folder.state() for folder in store.folders()) == [State.DONE, State.FAILED]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_grid_leaves_no_worker_and_resumes(generated, store, stop):
    words = ["run", "--methods", "mse", "--datasets", "ddr", *SMALL, "--set", "epochs=40"]
    words += ["--data", generated.path, "--results", store.path]
    with subprocess.Popen([BENCH, *words], stderr=subprocess.PIPE, text=True) as parent:
        [folder] = wait_until(store.folders)
        wait_until(lambda: len(folder.history()) >= 2)
        assert folder.state() is State.RUNNING
        workers = psutil.Process(parent.pid).children()
        parent.send_signal(stop)
        said = parent.stderr.read()
    wait_until(lambda: not any(map(is_alive, workers)))
    assert workers and folder.state() is State.INTERRUPTED
    assert stop == signal.SIGKILL or ("The same command resumes" in said and "Traceback" not in said)
    if stop == signal.SIGKILL:
        before = folder.history()
        command(*words)
        assert folder.history()[: len(before)] == before and len(folder.history()) == 40


def test_bad_input_is_named_together_and_touches_nothing(places, store, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    store_run(store, made_up_spec(), [(0.5, 0.5)])
    (places.root.images / "APTOS/nodr/train-00000.png").unlink()
    (places.root.images / "DDR/nodr/train-00000.png").write_bytes(b"\x89PNG")
    with (places.root.path / "splits/DDR_train.txt").open("a") as split:
        split.write("DDR/x.png 5\n")
    before = snapshot(store.path)
    said = bench("run", "--methods", "mse", "--datasets", "aptos,ddr,idrid", status=2, cwd=tmp_path).stderr
    for cause in ("is missing", "not an image", "outside the scale", "data prepare idrid", "--set vit-b16.weights="):
        assert cause in said
    assert snapshot(store.path) == before


def test_a_dry_run_needs_no_data_or_weights_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    planned = json.loads(command("run", "--methods", "dodr,corn", "--dry-run", "--json"))
    assert len(planned) == 24
    assert planned[0].items() >= {"method": "dodr", "backbone": "vit-b16", "dataset": "aptos", "seed": 0}.items()
    said = bench("run", "--methods", "dodr,corn", "--dry-run", cwd=tmp_path).stdout
    assert "24 runs. Disk: about 3.0 GB of caches" in said and "8.4 GB of results" in said
    assert not any(tmp_path.iterdir())


def test_list_shows_every_kind_of_choice(generated):
    said = command("list", "--data", generated.path)
    assert all(name in said for name in ("dodr-no-msd", "lambda=1", "vit-b16", "timm:NAME", "idrid", "laptop", "ready"))


@pytest.mark.parametrize("name", ["--help", "status", "report"])
def test_reading_results_imports_neither_torch_nor_mlflow(store, tmp_path, name):
    store_run(store, made_up_spec(), [(0.5, 0.5)])
    done = subprocess.run([sys.executable, "-X", "importtime", BENCH, name], cwd=tmp_path, capture_output=True)
    imported = {line.split(b"|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and b"typer" in imported and not imported & {b"torch", b"mlflow"}


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_run(Store(tmp_path / "~earlier"), made_up_spec(), [(0.5, 0.5)])
    assert "1 done" in command("status", "--results", "~earlier") and len(api.load_results("~earlier")) == 1


@pytest.mark.parametrize("device", ["cuda", "99"])
def test_a_wrong_device_is_refused_with_the_commands_own_flag(device):
    assert "--device " in command("speed", "--device", device, status=2)
    assert "--devices " in command("run", "--methods", "mse", "--debug", "--devices", device, status=2)


def test_a_folder_of_a_newer_format_is_refused_by_name(store):
    folder = store_run(store, made_up_spec(), [(0.5, 0.5)])
    folder.spec_file.write_text('{"format": 99}')
    assert f"{folder.path} has format 99" in bench("status", "--results", store.path, status=2).stderr


def test_the_ui_serves_the_runs_on_loopback_and_no_child_outlives_it(store):
    store_run(store, made_up_spec("corn"), [(0.5, 0.5)])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "another with --port" in command("ui", "--results", store.path, "--port", port, status=2)

    def search():
        url, body = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/search", b'{"experiment_ids": ["1"]}'
        try:
            return json.load(
                urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"}))
            )
        except OSError:
            return None

    with psutil.Popen([BENCH, "ui", "--results", store.path, "--port", str(port)], stdout=subprocess.PIPE) as server:
        try:
            assert (
                f"http://127.0.0.1:{port}/" in next(line for line in server.stdout if b"MLflow is at" in line).decode()
            )
            [run] = search()["runs"]
            address = f"http://127.0.0.1:{port}/get-artifact?path=summary.json&run_uuid={run['info']['run_id']}"
            assert json.load(urllib.request.urlopen(address))["metrics"]["qwk"] == 0.5
            sockets = [
                each
                for child in server.children(recursive=True)
                if child.status() != psutil.STATUS_ZOMBIE
                for each in child.net_connections()
            ]
        finally:
            children = server.children(recursive=True)
            server.kill()
    wait_until(lambda: not any(map(is_alive, children)), seconds=20)
    assert {"key": "method", "value": "corn"} in run["data"]["params"]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
