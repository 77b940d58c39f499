"""Binomial soft labels. Liu et al., Neurocomputing 388, 2020."""

import torch
from torch import Tensor
from torch.nn import functional as F

from drbench_methods.parts import LinearMethod, full_precision


@full_precision
def binomial_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K], [B] → scalar. The label is a binomial of K − 1 trials, at a rate from 0.1 to 0.9 by grade."""
    trials = logits.shape[1] - 1
    successes = torch.arange(trials + 1, dtype=logits.dtype, device=logits.device)
    rate = 0.1 + 0.8 * grades[:, None].to(logits.dtype) / trials
    # The softmax supplies the factors that all grades share.
    log_labels = successes * rate.logit() - (successes + 1).lgamma() - (trials - successes + 1).lgamma()
    return F.cross_entropy(logits, log_labels.softmax(dim=1))


class Binomial(LinearMethod):
    """Cross-entropy against a binomial distribution around the true grade."""

    name = "binomial"
    title = "Binomial"
    logit_loss = staticmethod(binomial_loss)
