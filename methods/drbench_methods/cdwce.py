"""Class distance weighted cross-entropy. Polat et al., MIUA 2022."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from drbench_methods.base import Range, SearchSpace
from drbench_methods.parts import Bounded, LinearMethod, NonNegative, full_precision, log_complement, offsets_from_truth


@full_precision
def cdwce_loss(logits: Tensor, grades: Tensor, *, distance_power: float = 2.0) -> Tensor:
    """[B, K], [B] → scalar. The sum of −log(1 − p) over the wrong grades, each weighted by its distance."""
    distances = offsets_from_truth(logits, grades).abs()
    weights = (distances**distance_power).where(distances > 0, 0)  # 0 to the power 0 would be 1
    return -(weights * log_complement(logits)).sum(dim=1).mean()


class CdwCe(LinearMethod):
    """Penalises the probability of each wrong grade, by a power of its distance from the true one."""

    name = "cdwce"
    title = "CDW-CE"
    logit_loss = staticmethod(cdwce_loss)
    search_space: ClassVar[SearchSpace] = {"distance_power": Range(1, 6)}

    @dataclass(frozen=True)
    class Config(Bounded):
        distance_power: NonNegative = 2.0
