"""SORD. Díaz and Marathe, CVPR 2019."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from drbench_methods.base import Range, SearchSpace
from drbench_methods.parts import Bounded, LinearMethod, NonNegative, full_precision, offsets_from_truth


@full_precision
def sord_loss(logits: Tensor, grades: Tensor, *, label_sharpness: float = 1.0) -> Tensor:
    """[B, K], [B] → scalar. With each grade from the truth, the label's logarithm falls by `label_sharpness`."""
    labels = (-label_sharpness * offsets_from_truth(logits, grades).abs()).softmax(dim=1)
    return F.cross_entropy(logits, labels)


class Sord(LinearMethod):
    """Cross-entropy against soft labels that fall with the distance from the true grade."""

    name = "sord"
    title = "SORD"
    logit_loss = staticmethod(sord_loss)
    search_space: ClassVar[SearchSpace] = {"label_sharpness": Range(0.5, 4, log=True)}

    @dataclass(frozen=True)
    class Config(Bounded):
        label_sharpness: NonNegative = 1.0
