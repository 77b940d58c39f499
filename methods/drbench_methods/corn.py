"""CORN. Shi, Cao and Raschka, Pattern Analysis and Applications, 2023 (arXiv 2111.08851)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Prediction, Task
from drbench_methods.parts import LinearMethod, cumulative_decode, full_precision


@full_precision
def corn_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K − 1], [B] → scalar. Output k is trained on the images of grade k or more, to say if they exceed k."""
    thresholds = torch.arange(logits.shape[1], device=logits.device)
    exceeds = (grades[:, None] > thresholds).to(logits.dtype)
    reaches = (grades[:, None] >= thresholds).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, exceeds, weight=reaches / reaches.sum(), reduction="sum")


@full_precision
def corn_decode(logits: Tensor) -> Prediction:
    """The median grade, the expected grade and the distribution that the conditional logits imply."""
    return cumulative_decode(logits.sigmoid().cumprod(dim=1))


class Corn(LinearMethod):
    """A chain of conditional questions: given at least grade k, is it above k?"""

    name = "corn"
    title = "CORN"
    logit_loss = staticmethod(corn_loss)
    logit_decoder = staticmethod(corn_decode)

    def new_head(self, task: Task) -> nn.Linear:
        at_least = task.shares.flip(0).cumsum(dim=0).flip(0)
        return task.linear_head((at_least[1:] / at_least[:-1]).logit())
