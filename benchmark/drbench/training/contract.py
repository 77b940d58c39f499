"""What the harness requires of every method. A plugin is checked before any real training."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.training.backbones import Backbone, Hidden
from drbench.training.device import Compute, generators_restored
from drbench.training.grader import Grader
from drbench.training.optimiser import Optimiser
from drbench.training.plugins import place_of
from drbench_methods import Estimator, Features, Method, Prediction, Task
from drbench_methods.registry import Registered

_INPUT_DIM = 8
_STEPS = 3


def check_contract(registered: Registered, task: Task, config: Any) -> None:
    """Try a method on made-up features. Raises `InputError` with the file, the line and the cause of a breach."""

    @contextmanager
    def checking(part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, _Breach) else f"{part} raised {type(error).__name__}: {error}"
            raise InputError(f"{place_of(registered, error, part)} breaks the method contract: {cause}.") from None

    def build() -> Grader:
        torch.manual_seed(0)
        method = registered.method(task, config)
        views = method.training_views
        _require(isinstance(views, int) and views >= 1, "training_views must be a whole number from 1")
        _require(0 <= method.averaging_decay < 1, "averaging_decay must be at least 0 and below 1")
        _require(not isinstance(method.without_weight_decay, str), "without_weight_decay must be a list of names")
        return Grader(_LinearBackbone(task), method, 0, Compute.on("cpu", "float32"))

    with generators_restored(), redirect_stdout(sys.stderr):
        with checking("__init__"):
            grader = build()
        # An estimator may need some images of each grade, for its neighbours or its own folds.
        grades = torch.arange(task.num_grades).repeat(20 if isinstance(grader.method, Estimator) else 3)
        inputs = torch.randn(len(grades), _INPUT_DIM) + grades[:, None]
        if not isinstance(grader.method, Estimator):
            with checking("loss"):
                _check_training(grader.train(), inputs, grades)
        with checking("predict"), torch.no_grad():
            _show_training_set(grader.eval(), inputs, grades)
            _check_predictions(grader, inputs, build)


@torch.no_grad()
def gives_probabilities(method: Method) -> bool:
    grader = Grader(_LinearBackbone(method.task), method, 0, Compute.on("cpu", "float32")).eval()
    grades = torch.arange(method.task.num_grades).repeat(20)
    inputs = torch.randn(len(grades), _INPUT_DIM)
    with redirect_stdout(sys.stderr):
        _show_training_set(grader, inputs, grades)
        return grader.predict(_features(grader, inputs, slice(1))).probabilities is not None


def _show_training_set(grader: Grader, inputs: Tensor, grades: Tensor) -> None:
    if isinstance(grader.method, Estimator):
        grader.method.fit(-1, _features(grader, inputs).pooled, grades)
    if grader.method.needs_training_features:
        grader.method.set_training_features(_features(grader, inputs).pooled, grades)


class _Breach(Exception):
    pass


class _LinearBackbone(Backbone):
    """Gives features of the task's shapes at almost no cost."""

    def __init__(self, task: Task) -> None:
        super().__init__(nn.Linear(_INPUT_DIM, task.dim), "all", task.num_tokens > 0)
        self._token_shape = (task.num_tokens, task.token_dim)
        self.tokens = nn.Linear(_INPUT_DIM, task.num_tokens * task.token_dim) if self.needs_tokens else None

    def forward(self, hidden: Hidden) -> tuple[Tensor, Tensor | None]:
        return self.model(hidden[0]), self.tokens(hidden[0]).unflatten(1, self._token_shape) if self.tokens else None


def _features(grader: Grader, inputs: Tensor, rows: slice = slice(None)) -> Features:
    return grader.features((inputs[rows],), torch.arange(len(inputs))[rows])


def _require(condition: object, breach: str) -> None:
    if not condition:
        raise _Breach(breach)


def _check_training(grader: Grader, inputs: Tensor, grades: Tensor) -> None:
    def loss_of(rows: slice, batch: str) -> Tensor:
        shown = torch.arange(len(inputs))[rows].repeat_interleave(grader.method.training_views)
        terms = grader.loss(grader.features_in_views((inputs[shown],), shown), grades[rows])
        scalars = (
            isinstance(terms, dict) and terms and all(isinstance(t, Tensor) and t.ndim == 0 for t in terms.values())
        )
        _require(scalars, "loss must return a dict of named scalar tensors")
        total = torch.stack([term.float() for term in terms.values()]).sum()
        _require(total.isfinite(), f"the loss is not finite for {batch}")
        _require(total.requires_grad, f"the loss has no gradient for {batch}")
        gradients = torch.autograd.grad(total, grader.trained_parameters(), retain_graph=True, allow_unused=True)
        _require(all(g.isfinite().all() for g in gradients if g is not None), f"a gradient is not finite for {batch}")
        return total

    grader.method.start_epoch(1)
    optimiser = Optimiser(grader, Recipe(lr=1e-3, weight_decay=0), 10 * _STEPS, grader.compute)
    before = [parameter.clone() for parameter in grader.backbone.parameters()]
    for _ in range(_STEPS):
        optimiser.step(loss_of(slice(None), "a batch of all grades"))
        grader.after_step(optimiser.progress)
    moved = not all(map(torch.equal, before, grader.backbone.parameters()))
    _require(moved, f"no gradient reaches the backbone within {_STEPS} steps")
    num_grades = grader.method.task.num_grades
    for grade in (0, num_grades - 1):
        loss_of(slice(grade, grade + 1), "a batch of one image")
        loss_of(slice(grade, None, num_grades), "a batch of one grade")


def _check_predictions(grader: Grader, inputs: Tensor, build: Callable[[], Grader]) -> None:
    num_grades = grader.method.task.num_grades

    def predict(model: Grader, batch: Tensor, rows: slice = slice(None)) -> Prediction:
        prediction = model.predict(_features(model, batch, rows))
        _require(isinstance(prediction, Prediction), "predict must return a Prediction")
        grade, score, count = prediction.grade, prediction.score, len(batch[rows])
        _require(grade.shape == score.shape == (count,), "grade and score must be vectors with one value per image")
        _require(not grade.is_floating_point(), "grades must be integers")
        _require(((grade >= 0) & (grade < num_grades)).all(), f"a predicted grade is outside 0 to {num_grades - 1}")
        _require(score.isfinite().all(), "a predicted score is not finite")
        if prediction.probabilities is not None:
            _require(prediction.probabilities.shape == (count, num_grades), "probabilities must be [images, grades]")
        return prediction

    def agree(first: Prediction, second: Prediction, rows: slice = slice(None)) -> bool:
        scores_agree = torch.allclose(first.score[rows], second.score, rtol=1e-3, atol=1e-4)
        return scores_agree and torch.equal(first.grade[rows], second.grade)

    predict(grader, 30 * torch.cat([inputs, -inputs]))  # far from the training images, where an unclipped grade strays
    together = predict(grader, inputs)
    _require(agree(together, predict(grader, inputs)), "predictions are random; seed any noise from features.keys")
    for rows in (slice(0, 1), slice(1, None, 2)):
        _require(agree(together, predict(grader, inputs, rows), rows), "a prediction depends on the rest of its batch")
    reloaded = build().eval()
    reloaded.load_trained_state(
        load(save({name: t.contiguous().clone() for name, t in grader.trained_state().items()}))
    )
    same = agree(together, predict(reloaded, inputs))
    _require(same, "predictions change after saving and loading; keep state in parameters or registered buffers")
