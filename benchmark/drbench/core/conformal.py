"""Ordinal split conformal sets: ranges of grades around the predicted one. docs/clinical.md has the definitions."""

import math

import numpy as np
from numpy.typing import NDArray


def nonconformity(
    grades: NDArray[np.integer],
    scores: NDArray[np.floating],
    probabilities: NDArray[np.floating] | None,
    num_grades: int,
) -> NDArray[np.float64]:
    """Say how unlikely each grade is for each image. It is −∞ at the predicted grade, and rises to either side.

    With probabilities, it is minus the probability of that grade and all beyond it. Without them, it is how far the
    score falls short of that grade.
    """
    scale = np.arange(num_grades)
    if probabilities is None:
        above = scale - scores[:, None].astype(np.float64)
        below = -above
    else:  # each tail is summed from its own end, where 1 − the other would round a small one to 0
        below = -probabilities.cumsum(axis=1, dtype=np.float64)
        above = -probabilities[:, ::-1].cumsum(axis=1, dtype=np.float64)[:, ::-1]
    return np.where(scale > grades[:, None], above, np.where(scale < grades[:, None], below, -np.inf))


def conformal_limit(nonconformities: NDArray[np.float64], truth: NDArray[np.integer], level: float) -> float:
    """Return the ⌈(n + 1) × level⌉-th smallest of the n true grades' values, or ∞ if there are too few."""
    rank = max(1, math.ceil(round((len(truth) + 1) * level, 9)))
    return float(np.sort(np.append(nonconformities[np.arange(len(truth)), truth], np.inf))[rank - 1])


def ranges(nonconformities: NDArray[np.float64], limit: float | NDArray[np.float64]) -> NDArray[np.intp]:
    """Return [lowest and highest, images]: the outermost grades that do not exceed the limit."""
    is_within = nonconformities <= limit
    return np.stack([is_within.argmax(axis=1), is_within.shape[1] - 1 - is_within[:, ::-1].argmax(axis=1)])
