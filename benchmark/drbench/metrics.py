"""Agreement between true and predicted grades."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def qwk(grades: ArrayLike, predicted: ArrayLike, num_grades: int = 5) -> float:
    """Quadratic weighted kappa over the whole scale, whichever grades occur. It is 0 if all name one grade."""
    return float(qwk_of(confusion_matrix(grades, predicted, num_grades)))


def macro_f1(grades: ArrayLike, predicted: ArrayLike, num_grades: int = 5) -> float:
    """The mean F1 of the grades that occur in the truth or the prediction, as in the D-ODR authors' code."""
    return float(macro_f1_of(confusion_matrix(grades, predicted, num_grades)))


def agreement(grades: ArrayLike, predicted: ArrayLike, num_grades: int) -> dict[str, float]:
    """QWK and macro F1, by the names that results have for them."""
    confusion = confusion_matrix(grades, predicted, num_grades)
    return {"qwk": float(qwk_of(confusion)), "f1": float(macro_f1_of(confusion))}


def confusion_matrix(grades: ArrayLike, predicted: ArrayLike, num_grades: int = 5) -> NDArray[np.int64]:
    """Counts by [true, predicted] grade. Raises `ValueError` for anything that is not a grade of the scale."""
    truth, guess = np.asarray(grades), np.asarray(predicted)
    if truth.ndim != 1 or truth.shape != guess.shape or not truth.size:
        raise ValueError(f"expected two non-empty vectors of one length, not shapes {truth.shape} and {guess.shape}")
    for values in (truth, guess):
        if (stray := values[~np.isin(values, np.arange(num_grades))]).size:
            raise ValueError(f"{stray[0]} is not a grade from 0 to {num_grades - 1}")
    cells = truth.astype(np.int64) * num_grades + guess.astype(np.int64)
    return np.bincount(cells, minlength=num_grades**2).reshape(num_grades, num_grades)


def qwk_of(confusion: ArrayLike) -> NDArray[np.float64]:
    """QWK of each matrix in [..., K, K]."""
    counts = np.asarray(confusion, np.float64)
    scale = np.arange(counts.shape[-1])
    penalty = (scale[:, None] - scale) ** 2
    observed = (counts * penalty).sum((-2, -1)) * counts.sum((-2, -1))
    by_chance = ((counts.sum(-1) @ penalty) * counts.sum(-2)).sum(-1)
    return 1 - np.divide(observed, by_chance, out=np.ones_like(by_chance), where=by_chance > 0)


def macro_f1_of(confusion: ArrayLike) -> NDArray[np.float64]:
    """Macro F1 of each matrix in [..., K, K]."""
    counts = np.asarray(confusion, np.float64)
    mentions = counts.sum(-1) + counts.sum(-2)
    f1 = np.divide(2 * counts.diagonal(0, -2, -1), mentions, out=np.zeros_like(mentions), where=mentions > 0)
    return f1.sum(-1) / (mentions > 0).sum(-1)
