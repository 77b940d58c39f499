"""What the methods share that have an output for each cut between two grades."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from drbench_methods.base import Method, Prediction, Task
from drbench_methods.numerics import require_at_least


def starting_cuts(task: Task) -> Tensor:
    """[K − 1]: the logit of the share of training images up to each grade, or of equal shares if they are unknown."""
    return task.shares.cumsum(dim=0)[:-1].logit().float()


def cumulative_decode(exceeds: Tensor) -> Prediction:
    """From [B, K − 1] probabilities of being above each grade, which must not rise."""
    probabilities = F.pad(exceeds, (1, 0), value=1) - F.pad(exceeds, (0, 1))
    return Prediction((exceeds > 0.5).sum(dim=1), exceeds.sum(dim=1), probabilities)


class ThresholdMethod(Method):
    """One score, and a learned threshold between each two grades. A subclass keeps those in the parameter `bias`."""

    # Adam moves a parameter by about lr a step. The score has hundreds of weights to move it, and a threshold has one.
    profiles: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        name: {"threshold_lr": 50.0} for name in ("laptop", "frozen", "smoke")
    }

    @dataclass(frozen=True)
    class Config(Method.Config):
        threshold_lr: float = 1.0

        def __post_init__(self) -> None:
            require_at_least(0, threshold_lr=self.threshold_lr)

    config: Config

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.head = task.linear_head(torch.zeros(1), bias=False)
        self.lr_multipliers = {"bias": self.config.threshold_lr}
