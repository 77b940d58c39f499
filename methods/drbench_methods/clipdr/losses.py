"""CLIP-DR's losses on the matrix of similarities between images and grades."""

import torch
from torch import Tensor
from torch.nn import functional as F

from drbench_methods.numerics import full_precision, masked_mean

_TARGET_SHARPNESS = 10
_RANK_OFFSETS = 3


@full_precision
def clipdr_loss(similarities: Tensor, grades: Tensor) -> dict[str, Tensor]:
    """[B, K], [B] → the three terms."""
    is_true = grades[:, None] == torch.arange(similarities.shape[1], device=grades.device)
    log_target = (_TARGET_SHARPNESS * is_true.to(similarities.dtype)).log_softmax(dim=0)
    divergence = (log_target.exp() * (log_target - similarities.log_softmax(dim=0))).sum(dim=0)
    return {
        "cross_entropy": F.cross_entropy(similarities, grades),
        "kl": masked_mean(divergence, is_true.any(dim=0)),
        "rank": _rank_loss(similarities, grades),
    }


def _rank_loss(similarities: Tensor, grades: Tensor) -> Tensor:
    """Each grade near the true one must beat its outer neighbour, and the zeros that stand in for all other grades."""
    num_grades = similarities.shape[1]
    scale = torch.arange(num_grades, device=grades.device)
    padded = F.pad(similarities, (1, 1))
    others = similarities.new_zeros(*similarities.shape, num_grades - 2)
    total = similarities.new_zeros(())
    for direction, outer in ((1, padded[:, 2:]), (-1, padded[:, :-2])):
        terms = torch.cat([similarities[..., None], outer[..., None], others], dim=2).logsumexp(dim=2) - similarities
        offset = direction * (scale - grades[:, None])
        total = total + (terms * ((offset >= 0) & (offset < _RANK_OFFSETS))).sum()
    return total / len(grades)
