import hashlib
import json
import shutil
import sys

import pandas as pd
import pytest

from drbench.api import load_run
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.plan.study import read_study
from drbench.report.verdicts import judge
from drbench.results import packs
from drbench.results.reading import read_results
from drbench.results.store import Store
from drbench.training.plugins import all_methods
from drbench.training.worker import work
from support import (
    EXAMPLE,
    bench,
    command,
    grid_of,
    interrupt_after,
    made_up_spec,
    plan,
    predictions,
    store_run,
    train_here,
)

LOSS = 'return {"huber": nn.functional.huber_loss(scores, grades.float(), delta=self.config.delta)}'
SCORE = "self.head(features.pooled).squeeze(1), self.task"


@pytest.fixture
def planned(places, tmp_path):
    def plan_plugin(text):
        (tmp_path / "my method.py").write_bytes(text.encode())
        return plan(places, "mine", plugins=[tmp_path / "my method.py"])[0]

    return plan_plugin


def test_the_manuals_example_runs_through_to_the_report(generated, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_method.py").write_text(EXAMPLE + 'print("chatter")\n')
    words = ["run", "--plugin", "my_method.py", "--methods", "mine", "--datasets", "ddr", "--profile", "smoke"]
    [run] = json.loads(bench(*words, "--seeds", 0, "--set", "epochs=1", "--data", generated.path, "--json").stdout)
    assert store.folder(run["run_id"]).source_file.read_text().startswith(EXAMPLE)
    assert "Huber loss" in command("list", "--plugin", "my_method.py")
    (tmp_path / "my_method.py").unlink()
    assert "mine†" in command("report")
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
        ('"mine"', '"All"', 8, "that name is taken"),
        ('"mine"', '"a,b"', 8, "without commas"),
        ("    @dataclass(frozen=True)\n", "", 13, "it is no dataclass"),
        ("delta: float = 1.0", "delta: float", 13, "no plain default"),
        ("delta: float = 1.0", "delta: tuple = (1,)", 13, "bool, int, float or str"),
        ("delta: float = 1.0", "weights: float = 1.0", 13, "weights names the backbone"),
        ('"mine"', '"mine"; profiles = {"smoke": {"detla": 2}}', 8, "Did you mean 'delta'"),
        ("task.score_head", "task.scores_head", 19, "AttributeError"),
        ("task.score_head()", "nn.Linear(7, 1)", 22, "loss raised RuntimeError"),
        (LOSS, "return scores.mean()", 21, "dict of named scalar tensors"),
        (LOSS, 'return {"a": (scores - grades).std()}', 21, "not finite for a batch of one image"),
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


@pytest.fixture
def namesake(tmp_path):
    """Writes the manual's plugin under the name of a built-in method, with a field that `focal` has too."""

    def write(name="focal", file="old.py"):
        text = EXAMPLE.replace('"mine"', f'"{name}"\n    title = "Huber"')
        (tmp_path / file).write_text(text.replace("delta:", "gamma:").replace("config.delta", "config.gamma"))
        return tmp_path / file

    return write


@pytest.mark.parametrize("name", ["focal", "CORAL", "mse", "dodr"])
def test_a_plugin_keeps_the_name_of_a_built_in_method_with_a_note(places, namesake, name):
    plugin = namesake(name)
    grid = grid_of("all", plugins=[plugin], assignments=[f"{name}.gamma=-3"], root=places.root)
    [variant] = {run.variant for run in grid.runs if run.variant.name.lower() == name.lower()}
    assert variant.method.source.path == plugin and variant.config.gamma == -3
    note = f"{name} means the method in {plugin}, not the built-in one."
    assert any(note in warning for warning in grid.warnings) and note in command("list", "--plugin", plugin)
    assert not grid_of("corn", plugins=[plugin], root=places.root).warnings
    with pytest.raises(InputError, match="that name is taken"):
        all_methods([plugin, namesake(name, "other.py")])


def test_runs_of_a_plugin_and_of_its_built_in_namesake_each_resume_and_predict_as_themselves(
    places, namesake, monkeypatch
):
    plugin = namesake()
    own = plan(places, "focal", plugins=[plugin])[0].folder
    interrupt_after(1, own, monkeypatch)
    [built_in] = train_here(places, "focal")
    assert work(own, "cpu") == 0 and [list(epoch.losses) for epoch in own.history()] == [["huber"]] * 2
    for folder, kind in ((own, "Huber"), (built_in, "Focal")):
        model, stored = load_run(folder.run_id, places.store.path, plugins=[plugin]), predictions(folder)
        graded = model.predict(places.root.images / image for image in stored["image"])
        assert type(model.grader.method).__name__ == kind
        assert graded.score.tolist() == pytest.approx(stored["score"][folder.chosen().epoch - 1], abs=1e-4)
    with pytest.raises(InputError, match="Give that file with --plugin"):
        load_run(own.run_id, places.store.path)


@pytest.mark.parametrize("name", ["focal", "FOCAL"])
@pytest.mark.parametrize("plugin_is_later", [False, True])
def test_a_report_keeps_a_plugin_and_its_built_in_namesake_apart(store, namesake, tmp_path, name, plugin_is_later):
    def rows(study=None):
        [verdicts] = judge(read_study(study, results=store.path))[1]
        table = verdicts.comparison
        assert not table.superseded
        runs = {
            key: [run for cell in table.cells.values() if cell.row == key for run in cell.runs] for key in table.rows
        }
        return {table.label(key).replace("†", ""): {run.run_id for run in own} for key, own in runs.items()}

    plugin = namesake(name)
    version = all_methods([plugin])["focal"].version
    own = [made_up_spec(name, dataset, method_version=version, title="Huber") for dataset in ("aptos", "ddr")]
    built_in = [made_up_spec("focal", dataset, title="Focal") for dataset in ("aptos", "idrid")]
    for spec in own + built_in:
        store_run(store, spec, [(0.5, 0.5)], ended=2e9 if spec.is_plugin == plugin_is_later else 1e9)
    labels = [f"Huber (other version, plugin {version[:9]})", "Focal"]
    if plugin_is_later:
        labels = ["Huber", "Focal (other version, built in)"]
    ids = [{spec.run_id for spec in specs} for specs in (own, built_in)]
    assert rows() == dict(zip(labels, ids, strict=True))
    study = tmp_path / "study.toml"
    study.write_text(f'methods = "focal"\ndatasets = "aptos,ddr,idrid"\nplugins = "{plugin.name}"')
    assert rows(study) == {"Huber": ids[0]}


def test_a_plugins_own_setting_or_name_wins_over_any_of_ours(places, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(
        EXAMPLE.replace("delta:", "lr:").replace("config.delta", "config.lr").replace('"mine"', '"tiny"')
    )
    flags = {"backbones": "tiny", "seeds": 0, "protocol": "cv", "tune": 2, "plugins": [plugin]}
    grid = grid_of("tiny,mse", "aptos", assignments=["lr=7", "tiny.epochs=3"], **flags)
    own, other = (run.variant for run in grid.runs)
    assert (own.config.lr, own.recipe.lr, own.recipe.epochs) == (7, 1e-4, 3) and other.recipe == Recipe()
    assert [axis.key for axis in own.search_space] == ["weight_decay", "dropout"]
    assert all(any(note in each for each in grid.warnings) for note in ("own setting lr", "name of a backbone"))


@pytest.mark.parametrize(
    "imports",
    [
        "from tools.losses import SCALE",
        "import pathlib, sys; sys.path.append(str(pathlib.Path(__file__).parent / 'tools')); from scale import SCALE",
        "import sys; sys.path.insert(0, __file__[:-7] + 'tools'); from scale import SCALE; sys.path.pop(0)",
        "def scale():\n    import tools.losses\n    return tools.losses.SCALE\nSCALE = scale()",
    ],
    ids=["beside", "on a path of its own", "on a passing path", "in a function"],
)
def test_the_local_files_that_a_plugin_imports_are_part_of_its_id(places, tmp_path, monkeypatch, imports):
    def loss_with(scale, remark=""):
        (tmp_path / "code/tools/scale.py").write_text(f"SCALE = {scale}{remark}\n")
        [folder] = train_here(places, "mine", "epochs=1", "batch_size=64", plugins=[plugin])
        return folder.run_id, folder.history()[0].losses["huber"]

    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "code/tools").mkdir(parents=True)
    (tmp_path / "code/tools/losses.py").write_text("from .scale import SCALE\n")
    (plugin := tmp_path / "code/mine.py").write_text(
        f"{imports}\n" + EXAMPLE.replace('{"huber": ', '{"huber": SCALE * ')
    )
    (first, once), (second, twice) = loss_with(1), loss_with(2)
    assert first != second and twice == pytest.approx(2 * once) and loss_with(1, "  # again")[0] == first
    assert "SCALE = 2" in "".join(file.read_text() for file in places.store.folder(second).path.glob("helper-*"))

    study = tmp_path / "study.toml"
    study.write_text(
        'methods="mine"\nplugins="code/mine.py"\nbackbone="tiny"\nprofile="smoke"\nset={epochs=1,batch_size=64}'
    )
    runs = read_results(read_study(study, results=places.store.path))
    assert runs.standing.superseded == {places.store.folder(second).spec.cell_id} and not runs.standing.other_version
    packs.pack(read_study(study, results=places.store.path), tmp_path / "pack")
    packs.unpack(tmp_path / "pack", Store(tmp_path / "recipient"))
    assert read_results(read_study(study, results=tmp_path / "recipient")).standing == runs.standing


def test_a_plugin_that_imports_no_local_file_has_the_digest_of_its_text(tmp_path):
    (tmp_path / "unused.py").write_text("")
    (plugin := tmp_path / "mine.py").write_text("import json\nimport numpy\nfrom drbench import metrics\n" + EXAMPLE)
    lines = (line.partition("  #")[0] for line in plugin.read_text().splitlines() if line.strip())
    assert all_methods([plugin])["mine"].version == "1+" + hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
