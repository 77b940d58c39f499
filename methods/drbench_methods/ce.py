"""The classification baseline."""

from torch import Tensor
from torch.nn import functional as F

from drbench_methods.parts import LinearMethod, full_precision


@full_precision
def ce_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K], [B] → scalar. The negative logarithm of the true grade's probability."""
    return F.cross_entropy(logits, grades)


class CrossEntropy(LinearMethod):
    """Plain cross-entropy, which ignores the order of the grades."""

    name = "ce"
    title = "CE"
    logit_loss = staticmethod(ce_loss)
