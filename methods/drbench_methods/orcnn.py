"""OR-CNN. Niu, Zhou, Wang, Gao and Hua, CVPR 2016."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, Task
from drbench_methods.cumulative import cumulative_decode, starting_cuts
from drbench_methods.numerics import full_precision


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


class OrCnn(Method):
    """An independent question for each grade: is the image above it?"""

    name = "orcnn"
    title = "OR-CNN"

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.head = task.linear_head(-starting_cuts(task))

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        return {"orcnn": orcnn_loss(self.head(features.pooled), grades)}

    def predict(self, features: Features) -> Prediction:
        return orcnn_decode(self.head(features.pooled))
