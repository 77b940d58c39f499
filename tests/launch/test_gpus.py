"""GPUs that fail, with a stand-in for the worker or for the card."""

import itertools
import json
import os
import sys
import threading
import time
from collections import defaultdict
from unittest import mock

import pytest
import torch

from drbench.launch import costs, devices, launcher, runner
from drbench.launch.costs import default_slots
from drbench.launch.devices import Finding, Slot, make_slots
from drbench.launch.launcher import Launcher, Task, Workers
from drbench.results.store import Store
from drbench.training.worker import DEVICE_FAILED
from support import command, grid_of, made_up_spec, store_run

SECOND = 0.002  # of the mocked clock
T4 = Finding("", "T4", "float16", 15e9, 16e9)

OLD_DRIVER = """
import runpy, torch
def start():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update.")
torch.cuda._lazy_init, torch.version.cuda = start, "13.0"
runpy.run_module("drbench.training.device", run_name="__main__")
"""

V100 = """
import runpy, torch
def to(*_):
    raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
torch.Tensor.to, torch.version.cuda = to, "13.0"
torch.cuda.get_device_capability, torch.cuda.get_device_name = lambda _: (7, 0), lambda _: "Tesla V100"
runpy.run_module("drbench.training.device", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def nothing_hidden(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


class Cards:
    """Stands in for the workers and the tests of some GPUs, on a clock that runs 500 times as fast.

    `fault` says what is wrong with a GPU at the moment. Under a `hidden` fault, runs fail and the test passes.
    """

    def __init__(self, tmp_path, monkeypatch):
        self.fault, self.status, self.broken = lambda gpu: "", 1, ()
        self.tried, self.tests, self.finished_on, self.warnings = defaultdict(list), defaultdict(list), [], []
        self._store = Store(tmp_path)
        monkeypatch.setattr(Workers, "train", lambda workers, folder: self._train(workers.slot, folder))
        monkeypatch.setattr(launcher, "probe", self._probe)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
        for name in ("_FIRST_PAUSE", "_LONGEST_PAUSE", "_SECONDS_BETWEEN_LOOKS"):
            monkeypatch.setattr(launcher, name, getattr(launcher, name) * SECOND)

    def launch(self, count, slots=None, **options):
        """Gives the seeds of the runs that have failed."""
        folders = [store_run(self._store, made_up_spec(seed=seed), [], done=False) for seed in range(count)]
        grid = Launcher(slots or make_slots("auto"), warn=self.warnings.append, **options)
        assert len(list(grid.run([*map(Task, folders)]))) == count
        assert all(folder.is_done() != bool(folder.failure()) for folder in folders)
        return [folder.spec.seed for folder in folders if folder.failure()]

    def named(self):
        return {int(warning.split()[1]) for warning in self.warnings if warning.startswith("GPU ")}

    def _probe(self, slot):
        self.tests[slot.gpu].append(time.monotonic())
        return T4 if (fault := self.fault(slot.gpu)) in ("", "hidden") else Finding(fault)

    def _train(self, slot, folder):
        self.tried[folder.spec.seed].append(slot.gpu)
        if self.fault(slot.gpu):
            return self.status
        if folder.spec.seed in self.broken:
            return 1
        time.sleep(50 * SECOND)
        folder.result_file.write_text("{}")
        self.finished_on.append(slot)
        return 0


@pytest.fixture
def cards(tmp_path, monkeypatch):
    return Cards(tmp_path, monkeypatch)


@pytest.mark.parametrize(("fault", "status"), [("lost", DEVICE_FAILED), ("lost", 1), ("hidden", 1)])
def test_two_of_four_gpus_go_bad_and_one_is_busy_for_a_minute(cards, fault, status):
    since = {}

    def fault_of(gpu):
        if len(cards.tried) < 5 or gpu == 0:
            return ""
        if gpu > 1:
            return fault
        since.setdefault("finished", len(cards.finished_on))
        is_over = time.monotonic() > since.setdefault("time", time.monotonic()) + 60 * SECOND
        return "" if is_over and len(cards.tests[1]) > 1 else "busy"  # however slowly this test runs

    cards.fault, cards.status = fault_of, status
    assert cards.launch(30) == [] and len(cards.finished_on) == 30
    assert 1 in [slot.gpu for slot in cards.finished_on[since["finished"] :]]
    assert cards.named() == {1, 2, 3}


@pytest.mark.parametrize("broken", [range(12), range(0, 24, 2), range(24)], ids=["first", "between", "all"])
def test_a_method_that_fails_everywhere_pauses_no_gpu(cards, broken):
    cards.broken = broken
    assert cards.launch(24) == list(broken) and not cards.named()
    assert all(sorted(cards.tried[seed]) == [0, 1, 2, 3] for seed in broken)


def test_a_lone_gpu_tries_a_run_twice_and_a_cpu_once(cards):
    cards.broken, cards.fault = [1], lambda gpu: "hidden" if cards.tried == {0: [0]} else ""
    assert cards.launch(2, [Slot(0, 1)]) == [1] and cards.tried == {0: [0, 0], 1: [0, 0]}
    assert cards.launch(2, [Slot(None, 1)]) == [1] and cards.tried[1] == [0, 0, None]


def test_a_lone_busy_gpu_is_waited_for_with_growing_pauses(cards):
    cards.status, cards.fault = DEVICE_FAILED, lambda gpu: "busy" if len(cards.tests[0]) < 4 else ""
    started = time.monotonic()
    assert cards.launch(3, [Slot(0, 1)]) == []
    pauses = [after - before for before, after in zip([started, *cards.tests[0]], cards.tests[0], strict=False)]
    assert all(pause >= least * SECOND for pause, least in zip(pauses, (15, 30, 60, 120), strict=True))


def test_a_gpu_that_is_busy_at_the_start_joins_with_its_own_number_type(cards):
    assert cards.launch(12, [Slot(0, 1), Slot(1, 1, found=Finding("busy"))]) == []
    assert {(slot.gpu, slot.found.number_type) for slot in cards.finished_on} == {(0, "bfloat16"), (1, "float16")}


def test_a_gpu_that_admits_one_process_goes_on_with_one_slot(cards, monkeypatch):
    context, train = threading.Lock(), Workers.train

    def exclusively(workers, folder):
        if not context.acquire(blocking=False):
            return DEVICE_FAILED
        try:
            return train(workers, folder)
        finally:
            context.release()

    monkeypatch.setattr(Workers, "train", exclusively)
    assert cards.launch(6, make_slots("0", 3), patience=1) == []


def test_a_run_that_brings_the_gpu_down_lets_the_others_finish(cards, monkeypatch):
    cards.broken, findings = [0], itertools.cycle([Finding("being reset"), T4])
    monkeypatch.setattr(launcher, "probe", lambda slot: next(findings))
    assert cards.launch(3, [Slot(0, 1)], patience=3) == [0]


def test_a_run_that_brings_down_one_gpu_after_another_fails_in_the_end(cards, monkeypatch):
    monkeypatch.setattr(launcher, "_LONGEST_PAUSE", SECOND)
    cards.broken, findings = [0], [itertools.cycle([Finding("being reset"), T4]) for _ in range(2)]
    monkeypatch.setattr(launcher, "probe", lambda slot: next(findings[slot.gpu]))
    assert cards.launch(3, make_slots("0,1"), patience=100) == [0] and len(cards.tried[0]) < 20


@pytest.mark.parametrize(("fault", "status"), [("lost", 1), ("hidden", DEVICE_FAILED)])
def test_when_every_gpu_stays_bad_every_run_fails_in_the_end(cards, fault, status):
    cards.fault, cards.status = lambda gpu: fault, status
    assert cards.launch(8, patience=2) == list(range(8)) and cards.named() == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("options", "cores", "jobs"),
    [
        ({}, 32, [4, 2, 1]),
        ({}, 6, [2, 2, 1]),
        ({}, 2, [1, 1, 1]),
        ({"assignments": ["augment=strong"]}, 32, [1, 1, 1]),
        ({"assignments": ["trainable_blocks=none,2"]}, 32, [1, 1, 1]),
    ],
)
def test_light_runs_share_a_gpu_as_far_as_its_memory_and_the_cores_allow(monkeypatch, options, cores, jobs):
    monkeypatch.setattr(costs, "cpu_count", lambda: cores)
    runs = grid_of("mse,dodr,gol", "aptos", backbones="dinov2-s", profile="frozen", **options).runs
    one_each = [Slot(gpu, 1, found=Finding(free=free)) for gpu, free in enumerate([80e9, 8e9, 1e9])]
    slots = default_slots(one_each, runs, None)
    assert [sum(slot.gpu == gpu for slot in slots) for gpu in range(3)] == jobs
    assert [slot.gpu for slot in slots[:3]] == [0, 1, 2] and sum(slot.threads for slot in slots) <= max(cores, 3)


@pytest.mark.parametrize(("flags", "jobs"), [((), 4), (("--jobs-per-device", 1), 1)])
def test_the_command_shares_gpus_unless_it_is_told_a_number(places, monkeypatch, flags, jobs):
    given = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(costs, "cpu_count", lambda: 8)
    monkeypatch.setattr(devices, "probe", lambda slot: T4)
    monkeypatch.setattr(runner, "execute", lambda tasks, slots, *_: given.extend(slots))
    monkeypatch.setattr(runner.Runner, "_mirror", lambda _: mock.Mock())
    grid = ("--methods", "mse", "--datasets", "ddr", "--profile", "smoke", "--set", "trainable_blocks=none")
    command("run", *grid, *flags, "--data", places.root.path, "--results", places.store.path, status=1)
    assert [slot.gpu for slot in given] == [0] * jobs


def test_gpus_are_numbered_as_nvidia_smi_does_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    assert devices.first_slot("cpu", print).environment()["CUDA_DEVICE_ORDER"] == "FASTEST_FIRST"
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    assert Slot(2, 1).environment()["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    devices.first_slot("cpu", print)  # as predict, explain, eval, speed and --debug do, which compute in this process
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize(("card", "cause"), [(OLD_DRIVER, "580 or newer"), (V100, "no kernels for the Tesla V100")])
def test_a_gpu_that_this_torch_cannot_use_stops_the_grid_with_a_remedy(places, monkeypatch, card, cause):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_PROBE", (sys.executable, "-c", card))
    flags = ("--methods", "mse", "--profile", "smoke", "--data", places.root.path, "--results", places.store.path)
    said = command("run", *flags, status=2)
    assert cause in said and "TORCH_INDEX=https://download.pytorch.org/whl/cu126" in said
    assert not places.store.path.exists()


def test_a_dry_run_and_the_doctor_name_an_old_driver(places, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_PROBE", (sys.executable, "-c", OLD_DRIVER))
    said = command("run", "--methods", "mse", "--dry-run", "--data", places.root.path)
    assert "12 runs" in said and "too old" in said
    command("doctor", status=2)


def test_a_gpu_that_fails_its_trial_is_left_out_and_the_others_keep_their_number_type(monkeypatch):
    answer = json.dumps({"name": "T4", "number_type": "float16"})
    probe = f"import os; os.environ['CUDA_VISIBLE_DEVICES'] == '1' and os.abort(); print({answer!r})"
    monkeypatch.setattr(devices, "_PROBE", (sys.executable, "-c", probe))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    warnings = []
    slots = devices.usable(make_slots("auto", 2), warnings.append)
    assert [(slot.gpu, slot.dtype("mixed")) for slot in slots if not slot.found.problem] == [
        (0, torch.float16),
        (2, torch.float16),
    ] * 2
    assert len(warnings) == 1 and warnings[0].startswith("GPU 1 cannot be used")


def test_the_cpu_is_not_used_in_silence_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(devices, "driver_report", lambda: ["NVIDIA A100, driver 535.1"])
    warnings = []
    devices.first_slot("cpu", warnings.append)
    assert not warnings
    devices.first_slot("auto", warnings.append)
    assert "the CPU is used" in warnings[0] and "A100" in warnings[0]


def test_under_rocm_a_worker_sees_one_of_the_inherited_devices(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,6")
    assert Slot(1, 3).environment()["HIP_VISIBLE_DEVICES"] == "6"
    assert Slot(None, 3).environment()["HIP_VISIBLE_DEVICES"] == ""


def test_inductor_stays_within_the_slots_cores(monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    assert Slot(0, 3).environment()["TORCHINDUCTOR_COMPILE_THREADS"] == "3"
