"""Ordinal and clinical measures of one run's predictions."""

import itertools
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from drbench.metrics import confusion_matrix
from drbench.summary.retinopathy import REFERABLE_FROM
from drbench_datasets.cards import GRADE_FOLDERS


def measures(
    truth: NDArray[np.integer],
    grades: NDArray[np.integer],
    scores: NDArray[np.floating],
    num_grades: int,
    splits: NDArray[np.integer] | None = None,
    *,
    probabilities: NDArray[np.floating] | None = None,
    is_retinopathy: bool = True,
) -> dict[str, float]:
    """A measure that these images cannot give is left out. `splits` says which split's model gave each score."""
    confusion = confusion_matrix(truth, grades, num_grades)
    errors = np.abs(truth.astype(int) - grades)
    present = np.flatnonzero(confusion.sum(axis=1))
    found = {
        "accuracy": np.mean(errors == 0),
        "mae": errors.mean(),
        "macro_mae": np.mean([errors[truth == grade].mean() for grade in present]),
        "far_errors": np.mean(errors >= 2),
        "mse": np.mean((scores.astype(float) - truth) ** 2),
        **{f"recall_{grade}": confusion[grade, grade] / confusion[grade].sum() for grade in present},
    }
    # Different models' scores have different scales, so their AUCs are averaged and not pooled.
    parts = [np.full(len(truth), True)] if splits is None else [splits == split for split in np.unique(splits)]
    found |= _aucs_over_grades(truth, scores, probabilities, parts)
    referable, referred = truth >= REFERABLE_FROM, grades >= REFERABLE_FROM
    if is_retinopathy and num_grades == len(GRADE_FOLDERS) and 0 < referable.sum() < len(truth):
        found["sensitivity"] = referred[referable].mean()
        found["specificity"] = 1 - referred[~referable].mean()
        if aucs := [
            _auc(scores[own & referable], scores[own & ~referable])
            for own in parts
            if 0 < referable[own].sum() < own.sum()
        ]:
            found["auc"] = np.mean(aucs)
    return {name: float(value) for name, value in found.items()}


def _aucs_over_grades(
    truth: NDArray[np.integer],
    scores: NDArray[np.floating],
    probabilities: NDArray[np.floating] | None,
    parts: list[NDArray[np.bool]],
) -> dict[str, np.floating]:
    """Means over all pairs of grades. That of the probabilities is Hand and Till's, which GDRBench reports."""
    found: dict[str, dict[tuple[int, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    for own in parts:
        images = {grade: np.flatnonzero(own & (truth == grade)) for grade in np.unique(truth[own])}
        for low, high in itertools.combinations(images, 2):
            found["score_auc"][low, high].append(_auc(scores[images[high]], scores[images[low]]))
            if probabilities is not None:
                found["probability_auc"][low, high] += [
                    _auc(probabilities[images[grade], grade], probabilities[images[other], grade])
                    for grade, other in ((low, high), (high, low))
                ]
    return {name: np.mean([sum(aucs) / len(aucs) for aucs in pairs.values()]) for name, pairs in found.items()}


def _auc(positive: NDArray[np.floating], negative: NDArray[np.floating]) -> float:
    """The share of pairs in the right order, with ties as halves. Importing scikit-learn would be slower."""
    ordered = np.sort(negative)
    below = ordered.searchsorted(positive, "left") + ordered.searchsorted(positive, "right")
    return float(below.mean() / (2 * len(negative)))
