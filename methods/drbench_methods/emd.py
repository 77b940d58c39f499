"""The squared earth mover's distance. Hou, Yu and Samaras, 2016 (arXiv 1611.05916)."""

from torch import Tensor

from drbench_methods.parts import LinearMethod, full_precision, offsets_from_truth


@full_precision
def emd_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K], [B] → scalar. The ranked probability score, summed over the grades."""
    reached = (offsets_from_truth(logits, grades) >= 0).to(logits.dtype)
    return ((logits.softmax(dim=1).cumsum(dim=1) - reached) ** 2).sum(dim=1).mean()


class Emd(LinearMethod):
    """Trains on the squared distance between the predicted and the true cumulative distribution."""

    name = "emd"
    title = "EMD"
    logit_loss = staticmethod(emd_loss)
