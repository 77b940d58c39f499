"""CORAL. Cao, Mirjalili and Raschka, Pattern Recognition Letters 140, 2020 (arXiv 1901.07884)."""

from typing import Any

from torch import Tensor, nn

from drbench_methods.base import Features, Task
from drbench_methods.orcnn import orcnn_decode, orcnn_loss
from drbench_methods.parts import ThresholdMethod, starting_cuts


def coral_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K − 1], [B] → scalar. OR-CNN's loss: the two differ only in the layer that gives the logits."""
    return orcnn_loss(logits, grades)


class Coral(ThresholdMethod):
    """Is the image above each grade? The questions share one score, and differ in their bias."""

    name = "coral"
    title = "CORAL"
    logit_loss = staticmethod(coral_loss)
    logit_decoder = staticmethod(orcnn_decode)

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.bias = nn.Parameter(-starting_cuts(task))

    def logits(self, features: Features) -> Tensor:
        return self.head(features.pooled) + self.bias
