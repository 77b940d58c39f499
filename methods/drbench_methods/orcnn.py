"""OR-CNN. Niu, Zhou, Wang, Gao and Hua, CVPR 2016."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Prediction, Task
from drbench_methods.parts import LinearMethod, cumulative_decode, full_precision, starting_cuts


@full_precision
def orcnn_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K − 1], [B] → scalar. Output k is trained on all images, to say if they exceed grade k."""
    exceeds = (grades[:, None] > torch.arange(logits.shape[1], device=logits.device)).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, exceeds, reduction="none").sum(dim=1).mean()


@full_precision
def orcnn_decode(logits: Tensor) -> Prediction:
    """The number of outputs that say yes, the sum of their probabilities, and a distribution with that mean."""
    # The outputs may contradict each other. Sorting fixes that, and changes neither the count nor the sum.
    return cumulative_decode(logits.sigmoid().sort(dim=1, descending=True).values)


class OrCnn(LinearMethod):
    """An independent question for each grade: is the image above it?"""

    name = "orcnn"
    title = "OR-CNN"
    logit_loss = staticmethod(orcnn_loss)
    logit_decoder = staticmethod(orcnn_decode)

    def new_head(self, task: Task) -> nn.Linear:
        return task.linear_head(-starting_cuts(task))
