import json
import sys

import pytest

from drbench.errors import InputError
from drbench.schedule.devices import make_slots
from drbench.schedule.launcher import Launcher
from drbench.schedule.remaining import Remaining
from drbench.store import State, Store
from support import made_up_spec, store_run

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


@pytest.mark.parametrize("visible", [None, "4,5,6,7", "GPU-a,GPU-b,GPU-c,GPU-d"])
def test_four_gpus_take_four_runs_at_once_and_a_crash_stops_no_other(tmp_path, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv(
        "CUDA_VISIBLE_DEVICES", False
    )
    folders = [store_run(Store(tmp_path), made_up_spec(seed=seed), [], done=False) for seed in range(9)]
    (folders[5].path / "crash").touch()
    list(Launcher(make_slots("auto", 1, gpu_count=4), [sys.executable, "-c", MEETING]).run(folders))

    crashed = folders.pop(5)
    assert crashed.state() is State.FAILED and "signal 9" in crashed.failure()
    facts = [json.loads(folder.result_file.read_text()) for folder in folders]
    assert {(fact["gpu"], fact["device"]) for fact in facts[:4]} == {
        (g, "cuda") for g in (visible or "0,1,2,3").split(",")
    }
    assert max(fact["span"][0] for fact in facts[:4]) < min(fact["span"][1] for fact in facts[:4])
    spans = sorted((fact["gpu"], *fact["span"]) for fact in facts)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in zip(spans, spans[1:], strict=False))  # noqa: RUF007


def test_slots():
    assert [slot.name for slot in make_slots("auto", 1, gpu_count=0)] == ["CPU"]
    assert [slot.gpu for slot in make_slots("3,1", 2, gpu_count=4)] == [3, 1, 3, 1]
    assert make_slots("cpu", 1, gpu_count=4)[0].environment()["CUDA_VISIBLE_DEVICES"] == ""
    with pytest.raises(InputError, match="There is no GPU 2: the visible GPUs are numbered 0 to 1"):
        make_slots("0,2", 1, gpu_count=2)
    with pytest.raises(InputError, match="takes auto, cpu or GPU numbers"):
        make_slots("cuda", 1, gpu_count=2)


def test_the_time_left_follows_each_kinds_pace_and_ignores_resumed_work():
    remaining = Remaining({"a": ("fast", 100), "b": ("fast", 300), "c": ("slow", 100)}, slots=1)
    remaining.advance("a", 0.5)
    assert remaining.seconds is None
    remaining.spend("a", 10)
    remaining.advance("a", 1)
    assert remaining.seconds == pytest.approx(60 + 20)
    remaining.advance("c", 0)
    remaining.spend("c", 100)
    remaining.advance("c", 0.1)
    assert remaining.seconds == pytest.approx(60 + 900)
