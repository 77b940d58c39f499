"""GPUs that fail, with a stand-in for the worker or for the card."""

import json
import sys
from collections import Counter

import pytest
import torch

from drbench.launch import devices
from drbench.launch.devices import Slot, make_slots
from drbench.launch.launcher import Launcher, Task
from drbench.results.store import Store
from drbench.training.worker import DEVICE_FAILED
from support import command, made_up_spec, store_run

WORKER = """
import os, pathlib, sys, time
folder, gpu = pathlib.Path(sys.argv[1]), os.environ["CUDA_VISIBLE_DEVICES"]
with (folder / "tried").open("a") as tried:
    tried.write(gpu)
if gpu in "{bad}":
    sys.exit({status})
if (folder / "broken").exists():
    sys.exit(1)
time.sleep(0.05)
(folder / "result.json").write_text("{{}}")
"""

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


def launch(tmp_path, count, *, bad="", status=1, broken=()):
    folders = [store_run(Store(tmp_path), made_up_spec(seed=seed), [], done=False) for seed in range(count)]
    for number in broken:
        (folders[number].path / "broken").touch()
    warnings, worker = [], [sys.executable, "-S", "-c", WORKER.format(bad=bad, status=status)]
    outcomes = list(Launcher(make_slots("auto", 1, 4), worker, warn=warnings.append).run([*map(Task, folders)]))
    assert len(outcomes) == count
    return folders, [warning for warning in warnings if "no more runs" in warning]


@pytest.mark.parametrize("status", [DEVICE_FAILED, 1], ids=["at its first computation", "for an unknown reason"])
def test_a_failing_gpu_is_named_and_the_others_take_its_runs(tmp_path, status):
    folders, [retirement] = launch(tmp_path, 40, bad="2", status=status)
    assert all(folder.is_done() for folder in folders) and retirement.startswith("GPU 2 ")


@pytest.mark.parametrize("broken", [range(12), range(0, 24, 2), range(24)], ids=["first", "between", "all"])
def test_a_method_that_fails_everywhere_retires_no_gpu(tmp_path, broken):
    folders, retirements = launch(tmp_path, 24, broken=broken)
    assert not retirements
    assert [number for number, folder in enumerate(folders) if folder.failure()] == list(broken)
    assert all(max(Counter((folder.path / "tried").read_text()).values()) == 1 for folder in folders)


def test_when_every_gpu_fails_every_run_says_so(tmp_path):
    folders, retirements = launch(tmp_path, 8, bad="0123", status=DEVICE_FAILED)
    assert len(retirements) == 4 and all(folder.failure() for folder in folders)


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
    warnings = []
    assert devices.slot_to_plan_for("0,1,2,3", warnings.append).gpu == 0 and "too old" in warnings[0]
    assert "12 runs" in command("run", "--methods", "mse", "--dry-run", "--data", places.root.path)
    command("doctor", status=2)


def test_a_gpu_that_fails_its_trial_is_left_out_and_the_others_keep_their_number_type(monkeypatch):
    answer = json.dumps({"name": "T4", "number_type": "float16"})
    probe = f"import os; os.environ['CUDA_VISIBLE_DEVICES'] == '1' and os.abort(); print({answer!r})"
    monkeypatch.setattr(devices, "_PROBE", (sys.executable, "-c", probe))
    warnings = []
    slots = devices.usable(make_slots("auto", 2, 3), warnings.append)
    assert [(slot.gpu, slot.dtype("mixed")) for slot in slots] == [(0, torch.float16), (2, torch.float16)] * 2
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
