"""D-ODR: "Directed Ordinal Diffusion Regularization for Progression-Aware Diabetic Retinopathy Grading"."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from drbench_methods.base import Features, Preset, Range, SearchSpace
from drbench_methods.mse import Mse
from drbench_methods.parts import Bounded, NonNegative, PositiveCount, full_precision

_EPSILON = 1e-8


@full_precision
def transition_matrix(features: Tensor, grades: Tensor, *, k: int = 25, directed: bool = True) -> Tensor:
    """[B, D], [B] → [B, B]. One step of a random walk over mutual neighbours that never moves to a lower grade."""
    itself = torch.eye(len(features), dtype=torch.bool, device=features.device)
    squared = _SquaredDistances.apply(features)
    nearest = _smallest(squared.detach().masked_fill(itself, -1), k)  # an image is nearest itself, even among copies
    neighbour = torch.zeros_like(itself).scatter(1, nearest, True)
    edges = neighbour & neighbour.T
    if directed:
        edges = edges & (grades[:, None] <= grades)
    scale = (squared.gather(1, nearest) + _EPSILON).sqrt().mean(dim=1)
    weights = torch.exp(squared / (-scale[:, None] * scale - _EPSILON)) * edges + itself
    return weights * weights.sum(dim=1, keepdim=True).reciprocal()


def _smallest(values: Tensor, k: int) -> Tensor:
    """The indices of each row's `k` smallest values. Ties go to the lower index, as in a stable sort, which is slow."""
    count = values.shape[1]
    # Positive floats are in the order of their bits, and in float64 the last bits are free for the index.
    keys = values.double().view(torch.int64) + torch.arange(count, device=values.device)
    return keys.topk(min(k, count), largest=False, sorted=False).indices


class _SquaredDistances(torch.autograd.Function):
    """[B, D] → [B, B]. Its gradient takes one product, where autograd would take two in float64."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        # A Gram matrix avoids a [B, B, D] tensor, but cancels digits between close points: hence float64.
        wide = features.double()
        gram = wide @ wide.T
        norms = gram.diagonal()
        return torch.add(norms[:, None] + norms, gram, alpha=-2).clamp_(min=0).to(features.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (features,), both = ctx.saved_tensors, (gradient + gradient.T).mul_(2).fill_diagonal_(0)
        return (both.sum(dim=1).diag() - both) @ (features - features.mean(dim=0))


@full_precision
def odr_loss(
    features: Tensor,
    scores: Tensor,
    grades: Tensor,
    *,
    k: int = 25,
    scales: Sequence[int] = (1, 2, 3),
    directed: bool = True,
    reverse_penalty: bool = False,
) -> Tensor:
    """[B, D], [B], [B] → scalar. How far the score falls along walks of each length in `scales`.

    This is the paper's equation 5 divided by B, as in the authors' code, which is the scale that λ = 1 belongs to.
    """
    step = transition_matrix(features, grades, k=k, directed=directed)
    fall = scores[:, None] - scores
    violation = F.relu(-fall if reverse_penalty else fall)
    powers = list(accumulate([step] * max(scales), torch.matmul))
    walks = reduce(torch.add, (powers[length - 1] * (1 / length) for length in scales))
    return (walks * violation).sum() / len(scores)


class Dodr(Mse):
    """MSE plus a penalty where the score falls along a walk from milder to worse neighbours."""

    name = "dodr"
    title = "D-ODR"
    presets = (
        Preset("dodr-no-dir", "w/o Dir.", "D-ODR on an undirected graph.", {"directed": False}),
        Preset("dodr-no-fc", "w/o FC", "D-ODR with the penalty reversed.", {"reverse_penalty": True}),
        Preset("dodr-no-msd", "w/o MSD", "D-ODR with walks of one step only.", {"hops": 1}),
    )
    search_space: ClassVar[SearchSpace] = {"lambda": Range(0.1, 10, log=True), "k": Range(10, 40)}

    @dataclass(frozen=True)
    class Config(Bounded):
        lambda_: NonNegative = 1.0
        k: PositiveCount = 25
        hops: PositiveCount = 3
        directed: bool = True
        reverse_penalty: bool = False

    config: Config

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        config, scores = self.config, self.score(features)
        odr = odr_loss(
            features.pooled,
            scores,
            grades,
            k=config.k,
            scales=range(1, config.hops + 1),
            directed=config.directed,
            reverse_penalty=config.reverse_penalty,
        )
        return {"mse": F.mse_loss(scores, grades.to(scores.dtype)), "odr": config.lambda_ * odr}
