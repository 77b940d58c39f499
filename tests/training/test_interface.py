"""What a method can ask of the harness: views, an average, a hook and parameter groups. Also the shared optimiser."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from drbench import api
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.training.assembly import Assembly
from drbench.training.backbones import CachedFeatures
from drbench.training.device import Compute
from drbench.training.draws import draw_epoch
from drbench.training.grader import Grader
from drbench.training.neck import Neck, dropped
from drbench.training.optimiser import Optimiser, scheduled_lr
from drbench.training.worker import work
from drbench_methods import Features, Task
from drbench_methods.mse import Mse
from drbench_methods.registry import registry
from support import FROZEN, interrupt_after, plan, predictions, train_here

CPU = Compute.on("cpu", "float32")
PLUGIN = """
import copy
import torch
from drbench_methods import Prediction
from drbench_methods.mse import Mse

class Teacher(Mse):
    name = "teacher"
    training_views = 2
    averaging_decay = 0.5
    lr_multipliers = {"head.bias": 5}

    def __init__(self, task, config):
        super().__init__(task, config)
        self.slow = copy.deepcopy(self.head).requires_grad_(False)

    def loss(self, features, grades):
        first, second = features.views
        assert torch.equal(first.keys, second.keys) and len(first.pooled) == len(grades)
        self.log("progress", self.training_progress)
        self.log("apart", (first.averaged.pooled - second.averaged.pooled).abs().mean())
        self.log("frozen", float(self.task.frozen_backbone))
        gap = self.score(first) - self.averaged_method.score(second.averaged)
        return {**super().loss(features, grades), "agreement": self.training_progress * gap.square().mean()}

    def after_optimiser_step(self):
        self.slow.weight.lerp_(self.head.weight, 0.1)

    def predict(self, features):
        score = self.averaged_method.score(features.averaged) + self.slow(features.pooled).squeeze(1) / 10
        return Prediction.from_score(score, self.task.num_grades)
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "teacher.py").write_text(PLUGIN)
    return tmp_path / "teacher.py"


@pytest.mark.parametrize(
    "settings",
    [
        ("schedule=cosine", "warmup=0.2", "label_noise=0.2", "train_fraction=0.7", "min_epoch_steps=2"),
        ("trainable_blocks=1", "augment=dihedral", "optimiser=sgd"),
        (*FROZEN, "augment=strong"),
        FROZEN,
    ],
)
def test_a_method_that_uses_all_of_it_resumes_bit_for_bit_and_predicts_again(places, plugin, monkeypatch, settings):
    [whole] = train_here(places, "teacher", *settings, "epochs=3", plugins=[plugin])
    expected, weights, history = predictions(whole), load_file(whole.weights_files[0]), whole.history()
    logged = [epoch.logged for epoch in history]
    assert 0 <= logged[0]["progress"] < 1 / 3 <= logged[1]["progress"] < 2 / 3 <= logged[2]["progress"] < 1
    assert logged[0]["apart"] > 0 and logged[0]["frozen"] == (FROZEN[0] in settings)
    assert weights["method.slow.weight"].abs().sum() > 0
    trained = {name for name in weights if name.startswith(("backbone", "neck"))}
    assert trained and {f"average.{name}" for name in trained} <= weights.keys()

    images = [places.root.path / "images" / name for name in expected["image"]]
    graded = api.load_run(whole.spec.run_id, places.store.path, plugins=[plugin]).predict(images, crop=False)
    np.testing.assert_allclose(graded["score"], expected["score"][whole.chosen().epoch - 1], atol=1e-4)

    shutil.rmtree(whole.path)
    [run] = plan(places, "teacher", *settings, "epochs=3", plugins=[plugin])
    interrupt_after(2, run.folder, monkeypatch)
    assert work(run.folder, "cpu") == 0
    assert np.array_equal(predictions(run.folder)["score"], expected["score"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("lr_multipliers = {'haed': 5}", "haed"),
        ("without_weight_decay = 'head'", "list"),
        ("training_views = 0", "training_views"),
        ("averaging_decay = 1", "averaging_decay"),
    ],
)
def test_a_wrong_declaration_is_named(places, plugin, line, cause):
    plugin.write_text(f"{PLUGIN}\n    {line}\n")
    with pytest.raises(InputError, match=cause):
        plan(places, "teacher", plugins=[plugin])


@pytest.mark.parametrize(("augment", "distinct"), [("none", 1), ("flip", 2), ("dihedral", 4)])
def test_further_views_differ_and_leave_the_first_as_other_methods_see_it(augment, distinct):
    arguments = Recipe(augment=augment), 3, 2, np.arange(50), np.zeros(50, int)
    (images, one), (same, four) = draw_epoch(*arguments), draw_epoch(*arguments, 4)
    assert np.array_equal(images, same) and np.array_equal(one[:, 0], four[:, 0])
    assert {len(set(row)) for row in four} == {distinct}


def grader_of(**declared):
    method = type("Declared", (Mse,), declared)(Task(6, 5))
    return Grader(CachedFeatures(False), method, 0, CPU, Neck(4, 6, False))


def loss_of(grader):
    inputs = torch.arange(12.0).view(3, 4)
    return 10 * grader.loss(grader.features((inputs,), torch.arange(3)), torch.tensor([0, 4, 2]))["mse"]


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_steps_are_torchs_own_with_clipping_and_groups(name):
    ours = grader_of(lr_multipliers={"head": 3, "head.bias": 7}, without_weight_decay=["head"])
    theirs, recipe = copy.deepcopy(ours), Recipe(lr=0.01, weight_decay=0.5, optimiser=name, schedule="constant")
    groups = [
        {"params": [theirs.neck.linear.weight], "weight_decay": 0.5},
        {"params": [theirs.neck.linear.bias]},
        {"params": [theirs.method.head.weight], "lr": 0.03},
        {"params": [theirs.method.head.bias], "lr": 0.07},
    ]
    options = {"lr": 0.01, "weight_decay": 0}
    plain = (
        torch.optim.AdamW(groups, **options) if name == "adamw" else torch.optim.SGD(groups, momentum=0.9, **options)
    )
    optimiser = Optimiser(ours, recipe, 5, CPU)
    for _ in range(5):
        optimiser.step(loss_of(ours))
        plain.zero_grad()
        loss_of(theirs).backward()
        assert nn.utils.clip_grad_norm_(theirs.parameters(), 1) > 1
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_loss_scaling_takes_the_same_steps(name):
    plain = grader_of()
    scaled = copy.deepcopy(plain)
    for grader, dtype in ((plain, torch.float32), (scaled, torch.float16)):
        optimiser = Optimiser(grader, Recipe(lr=0.01, optimiser=name), 3, Compute(CPU.device, dtype))
        for _ in range(3):
            optimiser.step(loss_of(grader))
    torch.testing.assert_close(plain.state_dict(), scaled.state_dict())


def test_a_parameter_may_have_double_precision():
    grader = grader_of()
    grader.method.wide = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    Optimiser(grader, Recipe(lr=0.5), 1, CPU).step(loss_of(grader) + grader.method.wide.sum().float())
    assert grader.method.wide.item() == pytest.approx(-0.5, abs=1e-3)


def test_a_run_from_before_the_profile_changed_is_built_as_it_was(places):
    [run] = plan(places, "mse", *FROZEN)
    about = run.spec.description
    earlier = replace(about, settings={key: value for key, value in about.settings.items() if key != "start"})
    specs = run.spec, replace(run.spec, description=earlier)
    assert [Assembly.of(spec, Mse, {}).method().task.frozen_backbone for spec in specs] == [True, False]


def test_the_average_follows_every_trained_parameter():
    neck = Neck(4, 6, False)
    grader = Grader(CachedFeatures(False), type("Slow", (Mse,), {"averaging_decay": 0.75})(Task(6, 5)), 0, CPU, neck)
    grader.tied, grader.average.tied = grader.neck, grader.average.neck  # as the necks of features and of tokens are
    optimiser = Optimiser(grader, Recipe(lr=0.1), 4, CPU)
    expected = {name: each.detach().clone() for name, each in grader.named_parameters() if each.requires_grad}
    for _ in range(3):
        optimiser.step(loss_of(grader))
        grader.after_step(optimiser.progress)
        expected = {name: 0.75 * old + 0.25 * grader.get_parameter(name).detach() for name, old in expected.items()}
    torch.testing.assert_close(dict(grader.train().average.named_parameters()), expected)
    assert grader.method.training_progress == 0.75 and not grader.method.averaged_method.training


@pytest.mark.parametrize(
    ("schedule", "after"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464]), ("constant", [1, 1, 1, 1])],
)
def test_schedules(schedule, after):
    recipe = Recipe(lr=1, schedule=schedule, warmup=0.5)
    assert [scheduled_lr(recipe, step, 8) for step in range(8)] == pytest.approx([0.25, 0.5, 0.75, 1, *after], abs=1e-4)


def test_min_epoch_steps_repeats_the_training_images_within_each_epoch(places, monkeypatch):
    steps, step = [], Optimiser.step
    monkeypatch.setattr(Optimiser, "step", lambda self, loss: (steps.append(self.progress), step(self, loss)))
    [folder] = train_here(places, "mse", *FROZEN, "min_epoch_steps=12")  # 40 images make 5 batches
    assert len(folder.history()) == 2 and steps == pytest.approx(np.arange(30) / 30)


@pytest.mark.parametrize("name", ["mse", "dodr", "ce", "sord", "meanvar", "corn", "orcnn", "coral", "clm"])
def test_a_head_starts_at_the_training_grades(name):
    counts = (50, 10, 20, 15, 5)
    method = registry()[name].method(Task(6, 5, grade_counts=counts, start_at_grades=True))
    first = method.predict(Features(torch.randn(3, 6), torch.arange(3)))
    torch.testing.assert_close(first.score, torch.full((3,), 1.15))
    if first.probabilities is not None:
        torch.testing.assert_close(first.probabilities, torch.tensor(counts).expand(3, 5) / 100)


def test_remembered_dropout_is_torchs_own():
    def drawn(dropout):
        torch.manual_seed(5)
        return [dropout(torch.full((9, 7), 3.0), 0.3), torch.rand(2), dropout(torch.ones(9, 7), 0.3), torch.rand(2)]

    for _ in range(2):
        torch.testing.assert_close(drawn(dropped), drawn(F.dropout), rtol=0, atol=0)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="only such processors use it")
@pytest.mark.parametrize("rows", [1, 17])
def test_the_neck_computes_the_same_with_onednn(rows):
    neck, inputs, found = Neck(12, 5, True), torch.randn(rows, 12), []
    for neck.uses_onednn in (False, True):
        output = neck(inputs)
        found.append([output, *torch.autograd.grad(output.square().sum(), list(neck.parameters()))])
    torch.testing.assert_close(*found)
