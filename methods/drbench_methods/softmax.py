"""The head and the decoder that the methods with one logit per grade share."""

from typing import Any

import torch
from torch import Tensor

from drbench_methods.base import Features, Method, Prediction, Task
from drbench_methods.numerics import expected_grade, full_precision


def offsets_from_truth(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K], [B] → [B, K]: each grade minus the true one, in the logits' dtype."""
    return (torch.arange(logits.shape[1], device=logits.device) - grades[:, None]).to(logits.dtype)


def log_complement(logits: Tensor) -> Tensor:
    """[B, K] → [B, K]: log(1 − p), summed over the other grades so that it stays finite where p rounds to 1."""
    itself = torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
    return logits.log_softmax(dim=1)[:, None].masked_fill(itself, -torch.inf).logsumexp(dim=2)


@full_precision
def softmax_decode(logits: Tensor) -> Prediction:
    """The likeliest grade, the expected grade and the distribution."""
    probabilities = logits.softmax(dim=1)
    return Prediction(logits.argmax(dim=1), expected_grade(probabilities), probabilities)


class SoftmaxMethod(Method):
    """One linear layer with a logit per grade. A subclass adds the loss."""

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.head = task.logit_head()

    def predict(self, features: Features) -> Prediction:
        return softmax_decode(self.head(features.pooled))
