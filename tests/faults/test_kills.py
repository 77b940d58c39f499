"""Real processes, killed at random moments."""

import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
import torch

from drbench.results.folder import State
from drbench.results.store import Store
from drbench.training.worker import work
from support import BENCH, FROZEN, SMALL, command, mirrored, plan, predictions, train_here, wait_until


@pytest.fixture
def start(monkeypatch):
    """Starts a worker for a folder at once, with its imports done."""
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["drbench.training.run", "drbench.training.worker", "torch._dynamo"])

    def start_worker(folder, preamble=""):
        code = f"import pathlib; from drbench.training.worker import RunFolder, work\n{preamble}\n"
        process = context.Process(
            target=exec, args=(f"{code}work(RunFolder(pathlib.Path({str(folder.path)!r})), 'cpu')", {})
        )
        process.start()
        return process

    return start_worker


def test_twenty_kills_lose_nothing(places, start):
    """The methods draw random numbers, and an epoch is so short that much of the time goes into writing."""
    grid = ("poes,aordr", "epochs=25", "dropout=0.2", "trainable_blocks=1")
    expected = []
    for run in plan(places, *grid):
        assert work(run.folder, "cpu") == 0
        expected.append((predictions(run.folder), run.folder.weights_file.read_bytes()))
    shutil.rmtree(places.store.path)
    shutil.rmtree(places.cache)

    chance, interrupted = random.Random(0), 0
    for run, (arrays, weights) in zip(plan(places, *grid), expected, strict=True):
        folder = run.folder
        for kill in range(10):
            before, process = folder.history(), start(folder)
            if kill >= 2:  # the first two fall while it starts and caches
                wait_until(lambda: len(folder.history()) > len(before) or not process.is_alive(), pause=0.002)  # noqa: B023
            time.sleep(chance.uniform(0, 0.03 if kill >= 2 else 0.5))
            process.kill()
            process.join()
            assert folder.history()[: len(before)] == before and not folder.failure()
            interrupted += not folder.is_done()
        start(folder).join()
        assert all(np.array_equal(array, arrays[name]) for name, array in predictions(folder).items())
        assert folder.weights_file.read_bytes() == weights
    assert interrupted >= 15


@pytest.mark.parametrize("saves_epochs", [False, True])
def test_a_tuned_cross_validation_ends_the_same_however_often_it_is_killed(places, start, saves_epochs):
    grid, flags = ("poes", *FROZEN, "epochs=6"), {"protocol": "cv", "tune": 2}
    [folder] = train_here(places, *grid, **flags)
    files = [folder.features_file, folder.chosen_file, *folder.weights_files]
    arrays, contents = predictions(folder), [file.read_bytes() for file in files]
    shutil.rmtree(places.store.path)
    shutil.rmtree(places.cache)
    plan(places, *grid, **flags)

    preamble = "from drbench.training import saving; saving._QUICK_FIT_SECONDS = 0" if saves_epochs else ""
    chance, kills = random.Random(0), 0
    while not folder.is_done():
        before, process = folder.fits(), start(folder, preamble)
        if kills >= 2 and len(before) < 10:  # the first two fall while it starts and caches, and the last as it ends
            wait_until(lambda: len(folder.fits()) > len(before) or not process.is_alive(), pause=0.002)  # noqa: B023
        process.join(chance.uniform(0, 0.1 if kills >= 2 and len(before) < 10 else 0.1 * (1 + kills)))
        process.kill()
        process.join()
        assert folder.fits()[: len(before)] == before and not folder.failure()
        kills += 1
    assert kills >= 5 and predictions(folder).keys() == arrays.keys()
    assert all(np.array_equal(array, arrays[name]) for name, array in predictions(folder).items())
    assert [file.read_bytes() for file in files] == contents


def test_a_killed_worker_fails_its_run_alone_and_the_next_command_resumes_it(generated, store):
    words = [
        "run",
        "--methods",
        "mse,corn",
        "--datasets",
        "ddr",
        *SMALL,
        "--set",
        "corn.epochs=30",
        "--set",
        "mse.epochs=2",
    ]
    words += ["--data", generated.path, "--results", store.path]
    with subprocess.Popen([BENCH, *words], stderr=subprocess.PIPE, text=True) as parent:
        [folder] = wait_until(lambda: [each for each in store.folders() if each.spec.method == "corn"])
        wait_until(folder.history)
        worker = psutil.Process(int(re.search(r"in process (\d+)", folder.log_file.read_text())[1]))
        assert worker in psutil.Process(parent.pid).children(recursive=True)
        os.kill(worker.pid, signal.SIGSEGV)
        said = parent.stderr.read()
    assert parent.returncode == 1 and "signal 11" in said and str(folder.log_file) in said
    assert [each.state() for each in store.folders()] == [State.FAILED, State.DONE]
    before = folder.history()
    command(*words)
    assert folder.state() is State.DONE and folder.history()[: len(before)] == before


def test_two_commands_on_one_folder_and_one_cache_train_each_run_once(generated, store, tmp_path, monkeypatch):
    monkeypatch.setenv("DRBENCH_CACHE", str(tmp_path / "cache"))
    command = [BENCH, "run", "--methods", "mse,corn", "--datasets", "aptos", *SMALL, "--set", "trainable_blocks=1"]
    command += ["--data", generated.path, "--results"]
    elsewhere = Store(tmp_path / "elsewhere")
    shutil.copytree(store.path, elsewhere.path)
    parents = [subprocess.Popen([*command, each.path]) for each in (store, store, elsewhere)]
    assert [parent.wait() for parent in parents] == [0, 0, 0]
    for folder, twin in zip(store.folders(), elsewhere.folders(), strict=True):
        assert folder.log_file.read_text().count("Epoch 1:") == 1
        assert np.array_equal(predictions(folder)["score"], predictions(twin)["score"])
    assert len(store.folders()) == len(mirrored(store)[1]) == 2
