"""The focal loss. Lin et al., ICCV 2017."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from drbench_methods.base import Range, SearchSpace
from drbench_methods.parts import Bounded, LinearMethod, NonNegative, full_precision, log_complement


@full_precision
def focal_loss(logits: Tensor, grades: Tensor, *, gamma: float = 2.0) -> Tensor:
    """[B, K], [B] → scalar. Each image's cross-entropy, times (1 − p) to the power `gamma`."""
    # Through the logarithm, since a power below 1 has no finite gradient at p = 1.
    weights = (gamma * log_complement(logits).gather(1, grades[:, None]).squeeze(1)).exp()
    return (weights * F.cross_entropy(logits, grades, reduction="none")).mean()


class Focal(LinearMethod):
    """Cross-entropy in which the images that are already graded well count for less."""

    name = "focal"
    title = "Focal"
    logit_loss = staticmethod(focal_loss)
    search_space: ClassVar[SearchSpace] = {"gamma": Range(0.5, 5, log=True)}

    @dataclass(frozen=True)
    class Config(Bounded):
        gamma: NonNegative = 2.0
