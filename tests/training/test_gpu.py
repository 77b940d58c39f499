import json
import shutil
import subprocess
import threading
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from drbench.core import backbones
from drbench.launch.devices import make_slots
from drbench.launch.launcher import Launcher, Task
from drbench.results.folder import RunFolder
from drbench.tools.doctor import examine
from drbench.training import caches, device, speedups
from drbench.training.caches import Rows
from drbench.training.saving import FitSaver
from drbench.training.trainer import Trainer
from drbench_methods import Estimator
from drbench_methods.registry import registry
from support import BENCH, plan, predictions, train_here

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("budget", [0, 10**9], ids=["prefetched", "resident"])
def test_rows_arrive_in_order(budget):
    values, order = np.arange(200, dtype=np.float32).reshape(50, 4), np.random.default_rng(0).permutation(50)
    rows = Rows([values], torch.device("cuda"), budget)
    assert bool(rows.resident) == bool(budget)
    assert np.array_equal(torch.cat([batch for (batch,) in rows.batches(order, 8)]).cpu(), values[order])


@pytest.mark.parametrize("blocks", ["none", 1, 2, "all"])
@pytest.mark.parametrize("resident", [True, False])
def test_a_gpu_run_follows_the_cpu_run(places, monkeypatch, blocks, resident):
    monkeypatch.setattr(caches, "_RESIDENT_SHARE", 0.4 * resident)
    scores = []
    for name in ("cpu", "cuda"):
        [folder] = train_here(places, "dodr", f"trainable_blocks={blocks}", device=name)
        scores.append(predictions(folder)["score"])
        shutil.rmtree(folder.path)
        shutil.rmtree(places.cache)
    np.testing.assert_allclose(*scores, atol=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_learns(places, monkeypatch, dtype):
    monkeypatch.setattr(device, "_mixed_dtype", lambda _: dtype)
    [folder] = train_here(
        places, "dodr", "precision=mixed", "epochs=30", "batch_size=8", "trainable_blocks=2", device="cuda"
    )
    assert folder.read(folder.environment_file)["number_type"] in str(dtype)
    assert max(epoch.metrics["qwk"] for epoch in folder.history()) > 0.7


def test_workers_train_on_the_gpu(places):
    folders = [
        run.folder
        for run in plan(places, "mse,corn,dodr", "trainable_blocks=1", "precision=mixed", protocol="cv", tune=2)
    ]
    list(Launcher(make_slots("auto", 3)).run([*map(Task, folders)]))
    assert all(folder.read(folder.result_file)["peak_gpu_memory"] > 0 for folder in folders)


@pytest.mark.parametrize("name", [name for name, each in registry().items() if not issubclass(each.method, Estimator)])
@pytest.mark.parametrize("blocks", ["none", 1, "all"])
def test_no_method_makes_the_host_wait_inside_an_epoch(places, monkeypatch, name, blocks):
    train_epoch = Trainer.train_epoch

    def strict_epoch(trainer, epoch, on_step):
        def after_step():  # from the first step's end to the last step's
            torch.cuda.set_sync_debug_mode("error" if trainer.optimiser.steps % trainer.steps_per_epoch else "default")

        try:
            return train_epoch(trainer, epoch, after_step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_epoch", strict_epoch)
    monkeypatch.setattr(FitSaver, "_start_saving", lambda _: None)  # its thread may wait, and the mode is global
    settings = ("precision=mixed", f"trainable_blocks={blocks}", "batch_size=13", "smoothing=true", "neck=32")
    [folder] = train_here(places, name, *settings, device="cuda")
    assert predictions(folder)["grade"].shape == (2, 15)


def test_a_compiled_run_follows_the_uncompiled_run(places, monkeypatch):
    scores = []
    for threshold in (float("inf"), 0):
        monkeypatch.setattr(speedups, "_WORTHWHILE_FLOPS", threshold)
        [folder] = train_here(places, "dodr", "batch_size=16", device="cuda")
        assert folder.read(folder.environment_file)["compiled"] == (threshold == 0)
        scores.append(predictions(folder)["score"])
        shutil.rmtree(folder.path)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    np.testing.assert_allclose(*scores, atol=0.01)


def test_the_doctor_finds_nothing_wrong():
    """It also shows that deterministic runs repeat bit for bit."""
    assert [(each.finding.problem, each.faults) for each in examine(make_slots("0", 1))] == [("", [])]


def test_a_run_that_overflows_the_gpu_finishes_with_checkpointing(places, monkeypatch):
    deep = replace(backbones.BACKBONES["tiny"], options={"embed_dim": 384, "depth": 12, "num_heads": 6}, patch_grid=32)
    monkeypatch.setattr(backbones, "_TINY", deep)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(4e9 / torch.cuda.mem_get_info()[1])
    try:
        [folder] = train_here(places, "dodr", "image_size=64", device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert folder.read(folder.environment_file)["activation_checkpointing"] and len(folder.history()) == 2


def test_a_last_batch_of_one_image_needs_no_compiler(places, monkeypatch, tmp_path):
    for name, value in {"CC": "/bin/false", "TRITON_CACHE_DIR": tmp_path / "triton"}.items():
        monkeypatch.setenv(name, str(value))
    [run] = plan(places, "dodr", "trainable_blocks=1", "batch_size=13")  # of 40 images
    list(Launcher(make_slots("0", 1)).run([Task(run.folder)]))
    assert run.folder.is_done(), run.folder.failure()


def test_a_save_does_not_wait_for_the_steps_queued_after_it(tmp_path, monkeypatch):
    (folder := RunFolder(tmp_path)).work.mkdir()
    grader = Mock(compute=device.Compute.on("cuda"), trained_state=lambda: {"w": torch.ones(1 << 20, device="cuda")})
    saver = FitSaver(folder, Mock(grader=grader, optimiser=Mock(state_dict=dict)), keep_weights=False, fit="one")
    monkeypatch.setattr(saver, "_needed", lambda _: [])
    write, queued, steps_done = FitSaver._write, threading.Event(), torch.cuda.Event()
    monkeypatch.setattr(FitSaver, "_write", lambda *arguments: queued.wait(60) and write(*arguments))
    with saver:
        saver._start_saving()
        torch.cuda._sleep(10**10)  # cycles, which last some seconds
        steps_done.record()
        queued.set()
    assert not steps_done.query()
    assert torch.load(saver._resume_file)["model"]["w"].all()


def test_the_largest_case_of_bench_speed_fits_a_card_of_16_gb():
    words = [BENCH, "speed", "--cases", "vit-b16", "--rounds", "1", "--json"]
    [result] = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    idle_side = 3 * 4 * result["trained_parameters"] + 1e9  # its weights, AdamW's moments, its context and images
    assert max(result["peak_memory"], result["plain_peak_memory"]) + idle_side < 15e9
