"""The mean-variance loss. Pan, Han, Shan and Chen, CVPR 2018."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from drbench_methods.base import Range, SearchSpace
from drbench_methods.parts import Bounded, LinearMethod, NonNegative, full_precision, mean_decode, offsets_from_truth


@full_precision
def meanvar_loss(logits: Tensor, grades: Tensor, *, mean_weight: float = 0.2, variance_weight: float = 0.05) -> Tensor:
    """[B, K], [B] → scalar. The mean's penalty is half its squared error."""
    probabilities, offsets = logits.softmax(dim=1), offsets_from_truth(logits, grades)
    error = (probabilities * offsets).sum(dim=1)
    variance = (probabilities * (offsets - error[:, None]) ** 2).sum(dim=1)
    return F.cross_entropy(logits, grades) + (mean_weight * error**2 / 2 + variance_weight * variance).mean()


class MeanVariance(LinearMethod):
    """Cross-entropy, plus penalties on the error of the distribution's mean and on its variance."""

    name = "meanvar"
    title = "Mean-variance"
    logit_loss = staticmethod(meanvar_loss)
    logit_decoder = staticmethod(mean_decode)
    search_space: ClassVar[SearchSpace] = {
        "mean_weight": Range(0.02, 2, log=True),
        "variance_weight": Range(0.005, 0.5, log=True),
    }

    @dataclass(frozen=True)
    class Config(Bounded):
        mean_weight: NonNegative = 0.2
        variance_weight: NonNegative = 0.05
