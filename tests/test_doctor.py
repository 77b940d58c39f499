import json
import os
import subprocess
import sys
from contextlib import nullcontext

import psutil
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from drbench.tools.doctor import Examination, Fault, draw_images
from drbench.training import device, speedups
from drbench_methods.registry import registry
from support import BENCH, EXAMPLE, is_alive, wait_until

WITHOUT_MLFLOW = "import sys; sys.modules['mlflow'] = None; from drbench.cli import main; main()"

FORGETFUL = """
class Forgetful(Huber):
    name = "forgetful"
    steps = 0  # no part of what a run saves

    def loss(self, features, grades):
        self.steps += 1
        return super().loss(features, grades + self.steps % 3)


class Unsaved(Huber):
    name = "unsaved"
    shift = 0

    def start_epoch(self, epoch):
        self.shift = 1

    def predict(self, features):
        return Prediction.from_score(super().predict(features).score + self.shift, 5)


class Failing(Huber):
    name = "failing"

    def loss(self, features, grades):
        raise RuntimeError("an illegal instruction was encountered")
"""


def test_the_doctor_needs_no_data_network_or_mlflow_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = [sys.executable, "-c", WITHOUT_MLFLOW, "doctor", "--devices", "cpu", "--json"]
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    [cpu] = found["devices"]
    resumed = {check["method"] for check in cpu["checks"] if check["name"] == "saves and resumes"}
    assert resumed >= {each.method.name for each in registry().values()}
    assert found["datasets"] == {} and not found["weights"]["retfound"] and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("method", "failed"),
    [("mine", []), ("forgetful", ["saves and resumes"]), ("unsaved", ["agrees with the CPU"]), ("failing", ["trains"])],
)
def test_each_check_can_fail(tmp_path, method, failed):
    draw_images(tmp_path)
    (plugin := tmp_path / "mine.py").write_text(EXAMPLE + FORGETFUL)
    checks = Examination("cpu", tmp_path, tmp_path / "scratch", [plugin]).checks_of(method)
    assert [check.name for check in checks if check.fault] == failed


def test_no_child_outlives_a_killed_doctor(tmp_path):
    with psutil.Popen([BENCH, "doctor", "--devices", "cpu"], env={**os.environ, "TMPDIR": str(tmp_path)}) as doctor:
        try:
            children = wait_until(lambda: list(tmp_path.glob("drbench-doctor-*/CPU")) and doctor.children())
        finally:
            doctor.kill()
    wait_until(lambda: not any(map(is_alive, children)), seconds=5)


DRIFTING = """
class Drifting(Huber):
    name = "drifting"
    mixed_precision = True

    def loss(self, features, grades):
        [term] = super().loss(features, grades).values()
        return {"huber": FAULT if torch.is_autocast_enabled("cpu") else term}
"""


@pytest.mark.parametrize(
    ("fault", "named"),
    [("term", ""), ("term + 0.1 * term.detach()", "loss"), ("2 * term - term.detach()", "gradient")],
)
def test_mixed_precision_must_give_the_loss_and_the_gradient_of_float32(tmp_path, monkeypatch, fault, named):
    monkeypatch.setattr(device, "_mixed_dtype", lambda _: torch.bfloat16)
    draw_images(tmp_path)
    (plugin := tmp_path / "mine.py").write_text("import torch\n" + EXAMPLE + DRIFTING.replace("FAULT", fault))
    *_, mixed = Examination("cpu", tmp_path, tmp_path / "scratch", [plugin]).checks_of("drifting")
    assert mixed.name == "mixed precision" and named in mixed.fault and bool(named) == bool(mixed.fault)


@pytest.mark.parametrize("factor", [1, 2])
def test_compiled_blocks_must_give_the_gradient_of_eager_mode(tmp_path, monkeypatch, factor):
    def forward(graph, _):
        return make_boxed_func(graph.forward)

    def backward(graph, _):
        return make_boxed_func(lambda *inputs: [each if each is None else factor * each for each in graph(*inputs)])

    monkeypatch.setattr(speedups, "_BACKEND", aot_autograd(fw_compiler=forward, bw_compiler=backward))
    torch.compiler.reset()
    draw_images(tmp_path)
    with pytest.raises(Fault, match="gradient") if factor == 2 else nullcontext():
        Examination("cpu", tmp_path, tmp_path / "scratch")._compiles()
