import json
import os
import subprocess
import sys

import psutil
import pytest

from drbench.tools.doctor import Examination, draw_images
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
    [device] = found["devices"]
    resumed = {check["method"] for check in device["checks"] if check["name"] == "saves and resumes"}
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
