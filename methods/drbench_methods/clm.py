"""The cumulative link model. McCullagh, 1980; Vargas, Gutiérrez and Hervás-Martínez, Neurocomputing 401, 2020."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Prediction, Task
from drbench_methods.parts import ThresholdMethod, full_precision, softmax_decode, starting_cuts

_SMALLEST_GAP = 1e-12  # two cuts that meet leave their grade no mass, and its logarithm must stay finite


def _log_masses(logits: Tensor) -> Tensor:
    # sigmoid(u) - sigmoid(l) = sigmoid(u) sigmoid(-l) (1 - exp(l - u)), and the product cancels no digits in the tails.
    gaps = (logits[:, 1:] - logits[:, :-1]).clamp(min=_SMALLEST_GAP)
    below, above = F.pad(F.logsigmoid(logits), (0, 1)), F.pad(F.logsigmoid(-logits), (1, 0))
    return below + above + F.pad((-(-gaps).expm1()).log(), (1, 1))


@full_precision
def clm_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K − 1], [B] → scalar. Logit k, cut k minus the score, says if the grade is at most k. They must not fall."""
    return F.nll_loss(_log_masses(logits), grades)


@full_precision
def clm_decode(logits: Tensor) -> Prediction:
    """The likeliest grade, the expected grade and the distribution."""
    return softmax_decode(_log_masses(logits))


class Clm(ThresholdMethod):
    """One score with logistic noise, and learned cuts between the grades."""

    name = "clm"
    title = "CLM"
    logit_loss = staticmethod(clm_loss)
    logit_decoder = staticmethod(clm_decode)

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        cuts = starting_cuts(task)
        # The first cut, then the root of each gap. As a bias, they are spared weight decay.
        self.bias = nn.Parameter(torch.cat([cuts[:1], cuts.diff().sqrt()]))

    def logits(self, features: Features) -> Tensor:
        cuts = torch.cat([self.bias[:1], self.bias[1:] ** 2]).cumsum(dim=0)
        return cuts - self.head(features.pooled)
