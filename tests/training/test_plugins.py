import json
import shutil

import pandas as pd
import pytest

from drbench.errors import InputError
from drbench.training.plugins import all_methods
from drbench.training.worker import work
from support import EXAMPLE, bench, plan, predictions

LOSS = 'return {"huber": nn.functional.huber_loss(scores, grades.float(), delta=self.config.delta)}'
SCORE = "self.head(features.pooled).squeeze(1), self.task"


@pytest.fixture
def planned(places, tmp_path):
    def plan_plugin(text):
        (tmp_path / "my method.py").write_bytes(text.encode())
        return plan(places, "mine", plugins=[tmp_path / "my method.py"])[0]

    return plan_plugin


def test_the_manuals_example_runs_through_to_the_report(generated, store, tmp_path):
    (tmp_path / "my_method.py").write_text(EXAMPLE + 'print("chatter")\n')
    command = ["run", "--plugin", "my_method.py", "--methods", "mine", "--datasets", "ddr", "--profile", "smoke"]
    [run] = json.loads(bench(*command, "--seeds", 0, "--data", generated.path, "--json", cwd=tmp_path).stdout)
    assert store.folder(run["run_id"]).source_file.read_text().startswith(EXAMPLE)
    assert "Huber loss" in bench("list", "--plugin", "my_method.py", cwd=tmp_path).stdout
    (tmp_path / "my_method.py").unlink()
    assert "mine†" in bench("report", cwd=tmp_path).stdout
    assert pd.read_csv(tmp_path / "reports/runs.csv").method.tolist() == ["mine"]


def test_an_installed_package_needs_no_flag(places, tmp_path, monkeypatch):
    (tmp_path / "site/mine-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "site/mine-1.0.dist-info/METADATA").write_text("Name: mine\nVersion: 1.0\n")
    entry_points = "[drbench.methods]\nmine = installed_method:Huber\nagain = installed_method\n"
    (tmp_path / "site/mine-1.0.dist-info/entry_points.txt").write_text(entry_points)
    (tmp_path / "site/installed_method.py").write_text(EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "mine" in all_methods() and work(plan(places, "mine")[0].folder, "cpu") == 0


def test_an_edit_reruns_it_but_a_comment_or_an_editors_habits_do_not(planned):
    original = planned(EXAMPLE).spec.run_id
    assert (
        planned("\ufeff# a note\n\n" + EXAMPLE.replace("  # --set", " # see").replace("\n", "\r\n")).spec.run_id
        == original
    )
    assert planned(EXAMPLE.replace("1.0", "2.0")).spec.run_id != original
    assert planned(EXAMPLE + 'A = "#1"').spec.run_id != planned(EXAMPLE + 'A = "#2"').spec.run_id


def test_a_worker_refuses_a_file_that_changed_after_planning(planned, tmp_path):
    folder = planned(EXAMPLE).folder
    (tmp_path / "my method.py").write_text(EXAMPLE.replace("1.0", "2.0"))
    assert work(folder, "cpu") == 1 and "my method.py has changed" in folder.failure()


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("from torch import nn", "import absent", 3, "does not import: ModuleNotFoundError"),
        ("from torch import nn", "raise SystemExit(3)", 3, "does not import: SystemExit"),
        ("class Config:", "class Config", 14, "does not import: SyntaxError"),
        ('"mine"', '"DODR"', 8, "that name is taken"),
        ('"mine"', '"a,b"', 8, "without commas"),
        ("    @dataclass(frozen=True)\n", "", 13, "it is no dataclass"),
        ("delta: float = 1.0", "delta: float", 13, "no plain default"),
        ("delta: float = 1.0", "delta: tuple = (1,)", 13, "bool, int, float or str"),
        ("delta: float = 1.0", "lr: float = 1.0", 13, "lr is a setting of the harness"),
        ('"mine"', '"mine"; profiles = {"smoke": {"detla": 2}}', 8, "Did you mean 'delta'"),
        ("task.dim", "task.dims", 19, "AttributeError"),
        ("task.dim", "7", 22, "loss raised RuntimeError"),
        (LOSS, "return scores.mean()", 21, "dict of named scalar tensors"),
        (LOSS, 'return {"a": scores.std()}', 21, "not finite for a batch of one image"),
        (LOSS, 'return {"a": scores[grades > 0].mean()}', 21, "not finite for a batch of one image"),
        (LOSS, 'return {"a": scores.sum() / (grades.max() - grades.min() + (len(grades) == 1))}', 21, "of one grade"),
        (LOSS, 'return {"a": (0 * scores).sqrt().sum()}', 21, "a gradient is not finite"),
        (
            "scores = self.head(features.pooled)",
            "scores = self.head(features.pooled.detach())",
            21,
            "reaches the backbone",
        ),
        ("self.task.num_grades)", "99)", 25, "outside 0 to 4"),
        (SCORE, "self.head(features.pooled), self.task", 25, "one value per image"),
        (SCORE, "self.head(features.pooled - features.pooled.mean(0))[:, 0], self.task", 25, "rest of its batch"),
        (SCORE, "self.head(nn.functional.dropout(features.pooled))[:, 0], self.task", 25, "are random"),
        (LOSS, f"self.head.forward = lambda x, f=self.head.forward: f(x) + 0.1; {LOSS}", 25, "saving and loading"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.filterwarnings("ignore:std")
def test_a_faulty_plugin_is_refused_with_its_file_line_and_cause(planned, places, old, new, line, cause):
    assert old in EXAMPLE
    with pytest.raises(InputError, match=rf"my method\.py, line {line}: .*{cause}"):
        planned(EXAMPLE.replace(old, new))
    assert not places.store.path.exists()


def test_a_file_without_a_method_is_refused(planned):
    with pytest.raises(InputError, match="defines no method"):
        planned("from drbench_methods.mse import Mse")


def test_a_plugin_that_draws_from_numpy_or_python_is_repeatable(planned):
    text = "import random, numpy\n" + EXAMPLE.replace(
        "grades.float()", "grades + numpy.random.rand() + random.random()"
    )
    scores = []
    for _ in range(2):
        folder = planned(text).folder
        assert work(folder, "cpu") == 0
        scores.append(predictions(folder)["score"].tolist())
        shutil.rmtree(folder.path)
    assert scores[0] == scores[1]
