"""The ordinal, screening and calibration measures of one run's predictions, as pure functions of arrays.

docs/clinical.md has the definitions.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from drbench.metrics import confusion_matrix
from drbench.results.resampling import TAIL, Floats, Integers, Weights, percentile_limits, weighted_totals
from drbench.results.summary import (
    FALSE_POSITIVE_RATES,
    REFERABLE_FROM,
    SPECIFICITIES,
    Calibration,
    Estimate,
    OperatingPoints,
    Screening,
)
from drbench_datasets.cards import GRADE_FOLDERS
from drbench_datasets.splitting import clusters_of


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
    """A measure that these images cannot give is left out. `splits` says which model gave each score."""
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
    if correlations := [each for own in parts if (each := _spearman(truth[own], scores[own])) is not None]:
        found["spearman"] = np.mean(correlations)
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


def _spearman(truth: Integers, scores: Floats) -> float | None:
    """The correlation of the ranks, with ties averaged. None if either side is constant."""
    if not (np.ptp(truth) and np.ptp(scores)):
        return None
    ranks = [np.add(*(np.sort(own).searchsorted(own, side) for side in ("left", "right"))) for own in (truth, scores)]
    return float(np.corrcoef(ranks)[0, 1])


BINS = 10


def calibrate(truth: Integers, probabilities: Floats, weights: Weights) -> Calibration:
    """`weights` has a row for each image: a 1, and then how often each resample draws it."""
    rows, everything = np.arange(len(truth)), np.zeros(len(truth), int)
    drawn = weighted_totals(everything, rows, 1, weights)[0]
    is_at_most = truth[:, None] <= np.arange(probabilities.shape[1] - 1)
    losses = ((probabilities.cumsum(axis=1)[:, :-1] - is_at_most) ** 2).mean(axis=1)
    scores = weighted_totals(everything, rows, 1, weights, losses)[0] / drawn

    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    bins = np.linspace(0, 1, BINS + 1)[1:-1].searchsorted(confidence)
    errors = np.abs(weighted_totals(bins, rows, BINS, weights, is_right - confidence)).sum(axis=0) / drawn
    # Noise raises the error, and resampling adds noise, so the percentiles are moved to lie around the estimate.
    error_limits = (percentile_limits(errors) + errors[0] - np.median(errors[1:])).clip(0, 1)
    sums = zip(*(np.bincount(bins, each, BINS) for each in (None, is_right, confidence)), strict=True)
    return Calibration(
        _estimate(scores[0], percentile_limits(scores)),
        _estimate(errors[0], error_limits),
        [(int(images), int(right), round(float(expected), 3)) for images, right, expected in sums],
    )


def _estimate(value: float, limits: Floats) -> Estimate:
    return float(value), round(float(limits[0]), 5), round(float(limits[1]), 5)


@dataclass(frozen=True)
class Cases:
    """Images, or patients."""

    truth: Integers
    scores: Floats
    splits: Integers
    """Whose validation images fix each one's threshold."""
    models: Integers
    """Which weights gave each score."""
    rows: Integers
    """Each one's row among the images."""

    def worse_eyes(self, patients: list[str]) -> "Cases":
        """Each patient's highest grade and highest score. An image without a patient stands for one."""
        # A patient may be among the validation images of several splits.
        keys = np.array(clusters_of(patients)) * (self.splits.max() + 1).item() + self.splits
        order = keys.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        truth, scores = (np.maximum.reduceat(each[order], starts) for each in (self.truth, self.scores))
        return Cases(truth, scores, *(each[order[starts]] for each in (self.splits, self.models, self.rows)))


def screen(
    test: Cases, validation: Cases | None, from_grade: int, weights: Weights, clusters: Integers
) -> Screening | None:
    """None unless a model has cases on both sides of the grade.

    `weights` has a row for each image: a 1, and then how often each resample draws it with its cluster.
    """
    positive = test.truth >= from_grade
    parts = {model: test.models == model for model in np.unique(test.models)}
    parts = {model: own for model, own in parts.items() if 0 < positive[own].sum() < own.sum()}
    if not parts:
        return None
    independent = [len(np.unique(clusters[test.rows[side]])) for side in (positive, ~positive)]
    thresholds = _thresholds(validation or test, from_grade, test.splits.max() + 1)
    passed = np.zeros(len(positive), int)
    if thresholds is not None:
        passed = (test.scores[:, None] > thresholds[test.splits]).sum(axis=1)
    steps = by_model = _steps(test, test.splits, positive, passed, weights)
    if not np.array_equal(test.models, test.splits):
        by_model = _steps(test, test.models, positive, np.zeros_like(passed), weights)

    # Different models' scores have different scales, so their curves are averaged and not pooled.
    ordered, pairs = np.stack([_ordered_pairs(by_model, model) for model in parts], axis=1)
    aucs = _ratio(_ratio(ordered, pairs, 0).sum(axis=0), (pairs > 0).sum(axis=0), np.nan)
    low, high = _limits(aucs, min(independent))
    roc = np.mean([_roc(test.scores[own & positive], test.scores[own & ~positive]) for own in parts.values()], 0)
    return Screening(
        int(positive.sum()),
        int((~positive).sum()),
        (float(aucs[0]), round(float(low), 5), round(float(high), 5)),
        roc,
        None if thresholds is None else _operating_points(steps, independent, is_optimistic=validation is None),
    )


@dataclass(frozen=True)
class _Steps:
    """The ROC curves' steps, by split and rising score. Each has negatives and then positives, or a tie of both.

    There are far fewer steps than cases, which is what makes a thousand resamples cheap.
    """

    splits: Integers
    passed: Integers
    """How many operating points refer its cases."""
    is_tie: NDArray[np.bool]
    positives: Floats
    negatives: Floats
    """[steps, weightings]."""


def _steps(cases: Cases, splits: Integers, positive: NDArray[np.bool], passed: Integers, weights: Weights) -> _Steps:
    order = np.lexsort((~positive, cases.scores, splits))
    splits, scores, positive, passed = splits[order], cases.scores[order], positive[order], passed[order]
    is_new_split = splits[1:] != splits[:-1]
    is_new_score = is_new_split | (scores[1:] != scores[:-1])
    falls = positive[:-1] & ~positive[1:]
    score_numbers = np.r_[0, is_new_score.cumsum()]
    is_tie = np.isin(score_numbers, score_numbers[1:][falls & ~is_new_score])
    begins = np.r_[True, is_new_score & (is_new_split | falls | is_tie[1:] | is_tie[:-1] | (passed[1:] != passed[:-1]))]
    count = int(begins.sum())
    totals = weighted_totals(begins.cumsum() - 1 + count * ~positive, cases.rows[order], 2 * count, weights)
    return _Steps(splits[begins], passed[begins], is_tie[begins], totals[:count], totals[count:])


def _ordered_pairs(steps: _Steps, split: int) -> Floats:
    """[2, weightings]: pairs of a positive and a negative: those in order, with ties as halves, and all."""
    own = slice(*steps.splits.searchsorted([split, split + 1]))
    positives, negatives, is_tie = steps.positives[own], steps.negatives[own], steps.is_tie[own]
    below = _running_totals(negatives)
    ties = np.einsum("ij,ij->j", positives[is_tie], negatives[is_tie])
    ordered = np.einsum("ij,ij->j", positives, below) - ties / 2
    return np.stack([ordered, positives.sum(axis=0) * below[-1]]).astype(float)


def _operating_points(steps: _Steps, independent: list[int], *, is_optimistic: bool) -> OperatingPoints:
    is_below = (steps.passed <= np.arange(len(SPECIFICITIES) + 1)[:, None]).astype(np.float32)  # the last row has all
    missed, cleared = is_below @ steps.positives, is_below @ steps.negatives
    correct, totals = (missed[-1] - missed[:-1], cleared[:-1]), (missed[-1], cleared[-1])
    limits = [_limits(_ratio(correct[n], totals[n], np.nan), independent[n]) for n in (0, 1)]
    return OperatingPoints(np.array([each[:, 0] for each in correct], int), np.array(limits), is_optimistic)


def _running_totals(rows: Floats) -> Floats:
    """Down the columns, where `cumsum` takes several times as long."""
    totals = rows.copy()
    for previous, row in itertools.pairwise(totals):
        row += previous
    return totals


def _roc(positive: Floats, negative: Floats) -> Floats:
    thresholds = np.unique(np.concatenate([positive, negative]))[::-1]
    false, true = (np.r_[0, 1 - np.sort(each).searchsorted(thresholds) / len(each)] for each in (negative, positive))
    return np.interp(FALSE_POSITIVE_RATES + 1e-12, false, true)  # on a vertical step, its top


def _thresholds(cases: Cases, from_grade: int, splits: int) -> Floats | None:
    """[splits, specificities]: the lowest score that this share of the split's negatives does not exceed."""
    negatives = [np.sort(cases.scores[(cases.splits == split) & (cases.truth < from_grade)]) for split in range(splits)]
    if not all(map(len, negatives)):
        return None
    return np.stack([each[(np.array(SPECIFICITIES) * len(each) - 1) // 100] for each in negatives])


def _limits(shares: Floats, independent: int) -> Floats:
    """All resamples agree on a share of 0 or 1. There Clopper and Pearson's limit says what so few cases allow."""
    low, high = percentile_limits(shares)
    exact = TAIL ** (1 / independent)
    return np.stack([np.where(shares[..., 0] == 1, exact, low), np.where(shares[..., 0] == 0, 1 - exact, high)])


def _ratio(parts: Floats, wholes: Floats | Integers, if_empty: float) -> Floats:
    return np.divide(parts, wholes, out=np.full_like(parts, if_empty), where=wholes > 0)
