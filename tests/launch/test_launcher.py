import json
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from drbench.cli import display
from drbench.core.system import CACHING_THREADS
from drbench.errors import InputError
from drbench.launch import devices
from drbench.launch.costs import Workload
from drbench.launch.devices import Finding, make_slots
from drbench.launch.launcher import Launcher, Task
from drbench.results.folder import TRAINING, State
from drbench.results.store import Store
from support import made_up_spec, plan, store_run, wait_until

# Stands in for training, which needs real GPUs. It can only finish once four workers have started.
MEETING = """
import json, os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
started = time.time()
(folder / "here").touch()
while len(list(folder.parent.glob("*/here"))) < 4 and time.time() < started + 60:
    time.sleep(0.01)
if (folder / "crash").exists():
    os.kill(os.getpid(), 9)
facts = {"gpu": os.environ["CUDA_VISIBLE_DEVICES"], "device": sys.argv[2], "span": [started, time.time()]}
(folder / "result.json").write_text(json.dumps(facts))
"""


@pytest.fixture
def gpus(monkeypatch):
    """Sets how many GPUs PyTorch sees."""
    return lambda count: monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


@pytest.mark.parametrize("visible", [None, "4,5,6,7", "GPU-a,GPU-b,GPU-c,GPU-d"])
def test_four_gpus_take_four_runs_at_once_and_a_crash_stops_no_other(tmp_path, monkeypatch, gpus, visible):
    gpus(4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    folders = [store_run(Store(tmp_path), made_up_spec(seed=seed), [], done=False) for seed in range(9)]
    (folders[5].path / "crash").touch()
    monkeypatch.setattr("drbench.launch.launcher.probe", lambda slot: Finding())
    list(Launcher(make_slots("auto", 1), [sys.executable, "-c", MEETING]).run([*map(Task, folders)]))

    crashed = folders.pop(5)
    assert crashed.state() is State.FAILED and "signal 9" in crashed.failure()
    facts = [json.loads(folder.result_file.read_text()) for folder in folders]
    assert {(fact["gpu"], fact["device"]) for fact in facts[:4]} == {
        (g, "cuda") for g in (visible or "0,1,2,3").split(",")
    }
    assert max(fact["span"][0] for fact in facts[:4]) < min(fact["span"][1] for fact in facts[:4])
    spans = sorted((fact["gpu"], *fact["span"]) for fact in facts)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in zip(spans, spans[1:], strict=False))  # noqa: RUF007


@pytest.mark.parametrize(("asked", "used"), [("auto", {"2", "GPU-f00"}), ("1", {"GPU-f00"}), ("cpu", {""})])
def test_workers_see_only_the_visible_devices(tmp_path, monkeypatch, gpus, asked, used):
    gpus(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-f00")
    folders = [store_run(Store(tmp_path), made_up_spec(seed=seed), [], done=False) for seed in range(4)]
    slots = make_slots(asked, 4 // len(used))
    list(Launcher(slots, [sys.executable, "-c", MEETING]).run([*map(Task, folders)]))
    assert {json.loads(folder.result_file.read_text())["gpu"] for folder in folders} == used


# Each run lasts until the test lets it go, so the order of events is the test's and no clock's.
HELD = """
import pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
while not (folder / "go").exists():
    time.sleep(0.01)
(folder / "result.json").write_text("{}")
"""


def test_no_slot_idles_while_a_run_could_start(tmp_path):
    """Runs 0 to 2 need one cache, and another `bench run` has run 3."""
    folders = [store_run(Store(tmp_path), made_up_spec(seed=seed), [], done=False) for seed in range(9)]
    cache = tmp_path / "cache"
    tasks = [Task(folder, lambda slot: set() if cache.exists() else {cache}) for folder in folders[:3]]
    launcher = Launcher(make_slots("cpu", 4), [sys.executable, "-c", HELD])

    def finish(*numbers, then):
        for number in numbers:
            (folders[number].path / "go").touch()
        wait_until(lambda: set(launcher.active()) == {folders[number] for number in then}, 30)

    other = FileLock(folders[3].lock.lock_file)
    other.acquire()
    outcomes = launcher.run([*tasks, *map(Task, folders[3:])])
    try:
        finish(then=[0, 4, 5, 6])
        finish(5, then=[0, 4, 6, 7])
        cache.touch()
        finish(6, then=[0, 1, 4, 7])
        finish(4, 7, then=[0, 1, 2, 8])
        finish(1, 2, 8, then=[0])
        other.release()
        finish(then=[0, 3])
        finish(0, 3, then=[])
        assert [outcome.failure for outcome in outcomes] == [None] * 9
    finally:
        launcher.stop()


def test_a_frozen_grid_caches_with_every_core_and_then_trains_a_run_on_each(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "cpu_count", lambda: 3)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    slots, cache = make_slots("cpu", frozen=True), tmp_path / "cache"
    assert [(slot.threads, slot.environment()[CACHING_THREADS]) for slot in slots] == [(1, "3")] * 3
    folders = [store_run(Store(tmp_path), made_up_spec(seed=seed), [], done=False) for seed in range(3)]
    launcher = Launcher(slots, [sys.executable, "-c", HELD])
    outcomes = launcher.run(
        [Task(folders[0], lambda slot: set() if cache.exists() else {cache}), *map(Task, folders[1:])]
    )
    try:
        wait_until(folders[0].log_file.exists)
        time.sleep(0.6)  # two of the launcher's looks
        assert list(launcher.active()) == folders[:1]
        cache.touch()
        wait_until(lambda: len(launcher.active()) == 3, 30)
        for folder in folders:
            (folder.path / "go").touch()
        assert len(list(outcomes)) == 3
    finally:
        launcher.stop()


def test_the_longest_runs_come_first_and_share_their_caches(places):
    runs = plan(places, "mse,ord2seq", "epochs=2,50", "trainable_blocks=1,2")
    workload = Workload(runs)
    order = [(run.spec.method, run.spec.recipe.epochs, run.spec.recipe.trainable_blocks) for run in workload.runs]
    assert order[0] == ("ord2seq", 50, 2) and order[-1] == ("mse", 2, 1)
    assert order.index(("mse", 50, 2)) < order.index(("mse", 50, 1))
    assert order.index(("ord2seq", 2, 1)) < order.index(("mse", 2, 1))
    missing = [task.missing_caches(make_slots("cpu", 1)[0]) for task in workload.tasks()]
    assert len(set.union(*missing)) == 3 and len(set.intersection(*missing)) == 1


def test_the_cost_of_a_run_knows_about_sampling(places):
    few, many = Workload(plan(places, "aordr", "sampling_steps=2,200")).costs.values()
    assert many > few


def test_slots(gpus):
    gpus(0)
    assert [slot.name for slot in make_slots("auto", 1)] == ["CPU"]
    gpus(4)
    assert [slot.gpu for slot in make_slots("3,1", 2)] == [3, 1, 3, 1]
    assert make_slots("cpu", 1)[0].environment()["CUDA_VISIBLE_DEVICES"] == ""
    gpus(2)
    with pytest.raises(InputError, match="There is no GPU 2: the visible GPUs are numbered 0 to 1"):
        make_slots("0,2", 1)
    with pytest.raises(InputError, match="takes auto, cpu or GPU numbers"):
        make_slots("cuda", 1)


def test_the_time_left_follows_each_kinds_pace_and_ignores_resumed_work():
    remaining = display.Remaining({"a": ("fast", 100), "b": ("fast", 300), "c": ("slow", 100)})
    remaining.advance("a", 0.5)
    assert remaining.seconds is None
    remaining.spend("a", 10)
    remaining.advance("a", 1)
    assert remaining.seconds == pytest.approx(60 + 20)
    remaining.advance("c", 0)
    remaining.spend("c", 100)
    remaining.advance("c", 0.1)
    assert remaining.seconds == pytest.approx(60 + 900)


def test_a_log_gets_a_line_with_each_runs_stage_and_time_left(tmp_path, monkeypatch, capsys):
    clock = iter(range(0, 1000, 40))
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    training, caching = (store_run(Store(tmp_path), made_up_spec(seed=seed), [], done=False) for seed in range(2))
    terminal = display.Terminal()
    with terminal.training({training: ("kind", 1), caching: ("kind", 1)}):
        for done in (2, 4):  # as a resumed run reports
            for folder, stage in {training: TRAINING, caching: "Caching"}.items():
                folder.activity_file.write_text(json.dumps({"stage": stage, "done": done, "total": 10}))
            terminal.show(dict.fromkeys([training, caching], make_slots("cpu")[0]))
    first, second = capsys.readouterr().err.splitlines()
    assert first.count("time left unknown") == 3
    assert second.split(" | ")[1:] == [f"CPU: {each}, 40%, 0:02:00 left" for each in (training.spec.label, "Caching")]
