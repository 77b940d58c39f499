"""GOL. Lee, Shin and Kim, "Geometric Order Learning for Rank Estimation", NeurIPS 2022."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, Range, SearchSpace, Task
from drbench_methods.parts import Bounded, Count, NonNegative, PositiveCount, full_precision, masked_mean

LOGIT_SCALE = 20


def initial_references(num_grades: int, dim: int) -> Tensor:
    """Evenly spaced on half of a random great circle."""
    plane = torch.linalg.qr(torch.randn(dim, 2)).Q
    angles = torch.linspace(0, math.pi, num_grades)
    return torch.stack([angles.cos(), angles.sin()], dim=1) @ plane.T


def sample_pairs(grades: Tensor, *, tolerance: int = 1, per_group: int = 32) -> tuple[Tensor, Tensor]:
    """Pairs [P, 2] whose first grade is higher, lower or similar, and which of the rows are in use.

    The shapes depend on the batch's size alone, so a GPU never has to report back how many pairs there are.
    """
    pairs = torch.triu_indices(len(grades), len(grades), 1, device=grades.device).T
    pairs = torch.where(torch.rand(len(pairs), 1, device=grades.device) < 0.5, pairs, pairs.flip(1))
    gap = grades[pairs[:, 0]] - grades[pairs[:, 1]]
    groups = torch.stack([gap > tolerance, gap < -tolerance, gap.abs() <= tolerance])
    priority, chosen = (groups * (1 + torch.rand(len(pairs), device=grades.device))).topk(min(per_group, len(pairs)))
    return pairs[chosen.flatten()], priority.flatten() > 0


@full_precision
def gol_loss(
    features: Tensor,
    references: Tensor,
    grades: Tensor,
    pairs: Tensor,
    used: Tensor | None = None,
    *,
    tolerance: int = 1,
    margin: float = 0.25,
) -> dict[str, Tensor]:
    """[B, D], [K, D], [B], [P, 2] → the three terms. Features and references are normalised here."""
    points, references = F.normalize(features), F.normalize(references)
    distances = torch.linalg.vector_norm(points[:, None] - references, dim=2)
    a, b = pairs.unbind(dim=1)
    used = torch.ones_like(a, dtype=torch.bool) if used is None else used
    order = _order_terms(points[b] - points[a], references, grades[a], grades[b])
    metric = _metric_terms(distances[a] - distances[b], grades[a], grades[b], tolerance, margin)
    own = distances.gather(1, grades[:, None])
    return {
        "order": masked_mean(order, used & (grades[a] != grades[b])),
        "metric": masked_mean(metric, used),
        "centre": own.sum() / ((own > 0).sum().to(own.dtype) + 1e-7),
    }


def _order_terms(step: Tensor, references: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The step between two images should point from the first's grade to the second's, and not the other way."""
    sign = (end - start).sign()
    behind = start - sign
    has_behind = (behind >= 0) & (behind < len(references))
    forward = references[end] - references[start]
    backward = references[behind.where(has_behind, start)] - references[start.where(has_behind, start + sign)]
    return F.softplus(LOGIT_SCALE * (F.normalize(step) * (F.normalize(backward) - F.normalize(forward))).sum(dim=1))


def _metric_terms(farther: Tensor, first: Tensor, second: Tensor, tolerance: int, margin: float) -> Tensor:
    """`farther` is [P, K]: how much farther a pair's first image is from each reference than its second."""
    scale = torch.arange(farther.shape[1], device=farther.device)
    lower_is_farther = farther * (second - first).sign()[:, None]
    below, above = scale <= first.minimum(second)[:, None], scale >= first.maximum(second)[:, None]
    apart = F.relu(margin + lower_is_farther) * below + F.relu(margin - lower_is_farther) * above
    alike = F.relu(farther.abs() - (margin if tolerance else 0))
    return torch.where((first - second).abs() > tolerance, apart.sum(dim=1), alike.sum(dim=1))


def nearest_neighbours(queries: Tensor, bank: Tensor, count: int) -> Tensor:
    """Indices [B, count] into `bank` after normalising both, nearest first; ties go to the lower index."""
    # Computed wide and then rounded, so that identical images tie exactly.
    distances = torch.cdist(F.normalize(queries.double()), F.normalize(bank.double())).float()
    return distances.argsort(dim=1, stable=True)[:, :count]


class Gol(Method):
    """Direction on a sphere gives order and distance gives gap; graded by the nearest training images."""

    name = "gol"
    title = "GOL"
    needs_training_features = True
    search_space: ClassVar[SearchSpace] = {"neighbours": Range(4, 64, log=True), "metric_margin": Range(0.05, 0.45)}

    @dataclass(frozen=True)
    class Config(Bounded):
        neighbours: PositiveCount = 16
        tolerance: Count = 1
        metric_margin: NonNegative = 0.25
        pairs_per_group: PositiveCount = 32

    config: Config
    bank: Tensor
    bank_grades: Tensor

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.references = nn.Parameter(initial_references(task.num_grades, task.dim))
        # On a frozen backbone the embeddings could not move without a layer of their own.
        self.embed = nn.Linear(task.dim, task.dim) if task.fixed_features else nn.Identity()
        self.register_buffer("bank", torch.empty(0, task.dim))
        self.register_buffer("bank_grades", torch.empty(0, dtype=torch.long))
        self.register_load_state_dict_pre_hook(_fit_bank)

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        config = self.config
        pairs, used = sample_pairs(grades, tolerance=config.tolerance, per_group=config.pairs_per_group)
        points = self.embed(features.pooled)
        return gol_loss(
            points, self.references, grades, pairs, used, tolerance=config.tolerance, margin=config.metric_margin
        )

    def set_training_features(self, pooled: Tensor, grades: Tensor) -> None:
        self.bank, self.bank_grades = self.embed(pooled).detach(), grades

    def predict(self, features: Features) -> Prediction:
        nearest = nearest_neighbours(self.embed(features.pooled), self.bank, self.config.neighbours)
        return Prediction.from_score(self.bank_grades[nearest].float().mean(dim=1), self.task.num_grades)


def _fit_bank(method: Gol, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A saved bank has as many rows as its training set had images."""
    for name in ("bank", "bank_grades"):
        if prefix + name in state:
            setattr(method, name, getattr(method, name).new_empty(state[prefix + name].shape))
