"""POEs. Li, Huang, Lu, Feng and Zhou, CVPR 2021 (arXiv 2103.13629)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, Range, SearchSpace, Task
from drbench_methods.parts import Bounded, NonNegative, PositiveCount, full_precision, masked_mean, mean_decode


def mine_triplets(grades: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each image: the next in the batch, the hardest third with a defined order, and whether there is one."""
    index = torch.arange(len(grades), device=grades.device)
    second = index.roll(-1)
    gaps = ((grades[:, None] - grades).abs() - (grades - grades[second]).abs()[:, None]).abs()
    usable = (gaps > 0) & (index[:, None] != index)
    third = gaps.masked_fill(~usable, torch.iinfo(gaps.dtype).max).argmin(dim=1)
    return second, third, usable.any(dim=1)


@full_precision
def gaussian_distance(mean: Tensor, log_variance: Tensor, other: Tensor) -> Tensor:
    """The sum of both KL divergences between each Gaussian and the one that `other` indexes."""
    ratio = log_variance - log_variance[other]
    precisions = (-log_variance).exp() + (-log_variance[other]).exp()
    return 0.5 * (ratio.exp() + (-ratio).exp() - 2 + (mean - mean[other]) ** 2 * precisions).sum(dim=1)


@full_precision
def poes_loss(
    logits: Tensor, mean: Tensor, log_variance: Tensor, grades: Tensor, *, margin: float = 5.0
) -> dict[str, Tensor]:
    """[draws, B, K], [B, E], [B, E], [B] → the unweighted terms."""
    second, third, valid = mine_triplets(grades)
    sign = ((grades - grades[second]).abs() - (grades - grades[third]).abs()).sign()
    closer = gaussian_distance(mean, log_variance, third) - gaussian_distance(mean, log_variance, second)
    hinge = sign * closer + margin
    return {
        "cross_entropy": F.cross_entropy(logits.flatten(0, 1), grades.repeat(len(logits))),
        "kl": 0.5 * (mean**2 + log_variance.exp() - log_variance - 1).sum(dim=1).mean(),
        "ordinal": masked_mean(hinge, valid & (hinge > 0)),
    }


class Poes(Method):
    """Each image is a Gaussian, and Gaussians of nearby grades lie closer."""

    name = "poes"
    title = "POEs"
    search_space: ClassVar[SearchSpace] = {
        "kl_weight": Range(1e-6, 1e-2, log=True),
        "ordinal_weight": Range(1e-6, 1e-2, log=True),
    }

    @dataclass(frozen=True)
    class Config(Bounded):
        draws: PositiveCount = 50
        triplet_margin: NonNegative = 5.0
        kl_weight: NonNegative = 1e-4
        ordinal_weight: NonNegative = 1e-4
        draw_dropout: NonNegative = 0.5

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.draw_dropout >= 1:
                raise ValueError(f"draw_dropout must be below 1, not {self.draw_dropout}")

    config: Config

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.mean = nn.Linear(task.dim, task.dim)
        self.log_variance = nn.Linear(task.dim, task.dim)
        self.norm = nn.BatchNorm1d(task.dim, eps=1e-3, affine=False)
        self.classifier = task.logit_head()
        if task.start_at_grades:  # the means keep the features' scale, or the noise of the draws would drown them
            nn.init.kaiming_normal_(self.mean.weight)
        else:
            for layer in (self.mean, self.log_variance, self.classifier):
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.zeros_(layer.bias)

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        config, mean = self.config, F.relu(self.mean(features.pooled))
        self.norm.train(self.training and len(grades) > 1)  # one image has no batch statistics
        log_variance = self.norm(self.log_variance(features.pooled))
        draws = mean + (log_variance / 2).exp() * torch.randn_like(mean.expand(config.draws, -1, -1))
        logits = self.classifier(F.dropout(draws, config.draw_dropout, self.training))
        terms = poes_loss(logits, mean, log_variance, grades, margin=config.triplet_margin)
        return {**terms, "kl": config.kl_weight * terms["kl"], "ordinal": config.ordinal_weight * terms["ordinal"]}

    def predict(self, features: Features) -> Prediction:
        return mean_decode(self.classifier(F.relu(self.mean(features.pooled))))
