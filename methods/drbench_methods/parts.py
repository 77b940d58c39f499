"""What the built-in methods share: bounded settings, numerical helpers, decoders and linear heads."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import wraps
from typing import Annotated, Any, ClassVar, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, Range, Task

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

NonNegative = Annotated[float, Range(0, math.inf)]
Count = Annotated[int, Range(0, math.inf)]
PositiveCount = Annotated[int, Range(1, math.inf)]


@dataclass(frozen=True)
class Bounded(Method.Config):
    """Refuses a value outside the `Range` with which its field's type is annotated."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, [bounds, *_] = getattr(self, field.name), getattr(field.type, "__metadata__", [None])
            if isinstance(bounds, Range) and not bounds.low <= value <= bounds.high:
                low, high = bounds.low, bounds.high
                wanted = f"between {low} and {high}" if high < math.inf else f"at least {low}"
                raise ValueError(f"{field.name.rstrip('_')} must be {wanted}, not {value}")


def full_precision(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function in float32 or wider, even under autocast."""

    def widen(value: Any) -> Any:
        is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_half else value

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        device = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)).device
        with torch.autocast(device.type, enabled=False):
            return function(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})

    return wrapper


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the chosen values, or 0 if there are none. Indexing would make the host wait for a GPU."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def expected_grade(probabilities: Tensor) -> Tensor:
    return (probabilities * torch.arange(probabilities.shape[1], device=probabilities.device)).sum(dim=1)


def offsets_from_truth(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K], [B] → [B, K]: each grade minus the true one, in the logits' dtype."""
    return (torch.arange(logits.shape[1], device=logits.device) - grades[:, None]).to(logits.dtype)


def log_complement(logits: Tensor) -> Tensor:
    """[B, K] → [B, K]: log(1 − p), summed over the other grades so that it stays finite where p rounds to 1."""
    itself = torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
    return logits.log_softmax(dim=1)[:, None].masked_fill(itself, -torch.inf).logsumexp(dim=2)


def starting_cuts(task: Task) -> Tensor:
    """[K − 1]: the logit of the share of training images up to each grade, or of equal shares if they are unknown."""
    return task.shares.cumsum(dim=0)[:-1].logit().float()


@full_precision
def softmax_decode(logits: Tensor) -> Prediction:
    """The likeliest grade, the expected grade and the distribution."""
    probabilities = logits.softmax(dim=1)
    return Prediction(logits.argmax(dim=1), expected_grade(probabilities), probabilities)


@full_precision
def mean_decode(logits: Tensor) -> Prediction:
    """The rounded expected grade, not the likeliest one."""
    probabilities = logits.softmax(dim=1)
    return Prediction.from_score(expected_grade(probabilities), logits.shape[1], probabilities)


def cumulative_decode(exceeds: Tensor) -> Prediction:
    """From [B, K − 1] probabilities of being above each grade, which must not rise."""
    probabilities = F.pad(exceeds, (1, 0), value=1) - F.pad(exceeds, (0, 1))
    return Prediction((exceeds > 0.5).sum(dim=1), exceeds.sum(dim=1), probabilities)


class LinearMethod(Method):
    """One linear layer, and two plain functions of its logits. By default it has a logit for each grade."""

    logit_loss: Callable[..., Tensor]
    """Takes the logits, the grades, and the settings that its keywords name."""
    logit_decoder: Callable[[Tensor], Prediction] = staticmethod(softmax_decode)

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.head = self.new_head(task)
        # A subclass that inherits the loss keeps the name of its term.
        owners = (each for each in type(self).__mro__ if issubclass(each, LinearMethod) and "logit_loss" in vars(each))
        self._term = next(owners).name
        keywords = inspect.signature(self.logit_loss).parameters
        self._loss_settings = {key: value for key, value in vars(self.config).items() if key in keywords}

    def new_head(self, task: Task) -> nn.Linear:
        return task.logit_head()

    def logits(self, features: Features) -> Tensor:
        return self.head(features.pooled)

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        return {self._term: self.logit_loss(self.logits(features), grades, **self._loss_settings)}

    def predict(self, features: Features) -> Prediction:
        return self.logit_decoder(self.logits(features))


class ThresholdMethod(LinearMethod):
    """One score, and a learned threshold between each two grades. A subclass keeps those in the parameter `bias`."""

    # Adam moves a parameter by about lr a step. The score has hundreds of weights to move it, and a threshold has one.
    profiles: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        name: {"threshold_lr": 50.0} for name in ("laptop", "frozen", "smoke")
    }

    @dataclass(frozen=True)
    class Config(Bounded):
        threshold_lr: NonNegative = 1.0

    config: Config

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.lr_multipliers = {"bias": self.config.threshold_lr}

    def new_head(self, task: Task) -> nn.Linear:
        return task.linear_head(torch.zeros(1), bias=False)
