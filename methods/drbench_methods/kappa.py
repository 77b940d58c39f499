"""The weighted kappa loss. De la Torre, Puig and Valls, Pattern Recognition Letters 105, 2018."""

from torch import Tensor

from drbench_methods.parts import LinearMethod, full_precision, offsets_from_truth


@full_precision
def kappa_loss(logits: Tensor, grades: Tensor) -> Tensor:
    """[B, K], [B] → scalar. One minus the soft QWK. A batch of one grade gives 1, and no gradient."""
    probabilities = logits.softmax(dim=1)
    costs = (offsets_from_truth(logits, grades) / (logits.shape[1] - 1)) ** 2
    observed = (probabilities * costs).sum()
    by_chance = (probabilities * costs.mean(dim=0)).sum()
    return observed / (by_chance + 1e-10)


class Kappa(LinearMethod):
    """Trains on the batch's QWK, with probabilities in the place of grades."""

    name = "kappa"
    title = "Kappa loss"
    logit_loss = staticmethod(kappa_loss)
