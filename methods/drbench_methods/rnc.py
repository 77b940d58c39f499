"""Rank-N-Contrast. Zha, Cao, Son, Yang and Katabi, NeurIPS 2023."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from drbench_methods.base import Features, Method, Range, SearchSpace, Task
from drbench_methods.mse import Mse
from drbench_methods.parts import full_precision, masked_mean


@full_precision
def rnc_loss(features: Tensor, grades: Tensor, *, temperature: float = 2.0) -> Tensor:
    """[B, views, D], [B] → scalar. Each pair must lie closer than those with the same or a wider gap in grade."""
    points, grades = features.flatten(0, 1).double(), grades.repeat_interleave(features.shape[1])
    gram = points @ points.T  # it cancels digits between close points: hence float64
    squared = (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).to(features.dtype)
    similarities = -squared.where(squared > 0, 1).sqrt().where(squared > 0, 0) / temperature  # no root of 0 to derive
    others = ~torch.eye(len(grades), dtype=torch.bool, device=grades.device)
    # With each row in order of falling gap and the image itself last, a pair's rivals are the beginning of its row.
    closeness = (-(grades[:, None] - grades).abs()).where(others, 1)
    in_order, order = closeness.sort(dim=1, stable=True)
    last_rival = torch.searchsorted(in_order, closeness, right=True) - 1
    rivals = similarities.gather(1, order).logcumsumexp(dim=1).gather(1, last_rival)
    return masked_mean(rivals - similarities, others)


class Rnc(Mse):
    """Images with nearer grades are drawn nearer, and a linear score is fitted on top."""

    name = "rnc"
    title = "RnC"
    training_views = 2
    search_space: ClassVar[SearchSpace] = {"temperature": Range(0.5, 8, log=True)}

    @dataclass(frozen=True)
    class Config(Method.Config):
        temperature: float = 2.0

        def __post_init__(self) -> None:
            if self.temperature <= 0:
                raise ValueError(f"temperature must be above 0, not {self.temperature}")

    config: Config

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        if task.fixed_features:
            raise ValueError("its loss shapes the features, and nothing here can move them; use --set neck=256")

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        views = torch.stack([view.pooled for view in features.views], dim=1)
        errors = self.head(views.detach()).squeeze(2) - grades[:, None]
        return {"rnc": rnc_loss(views, grades, temperature=self.config.temperature), "l1": errors.abs().mean()}
