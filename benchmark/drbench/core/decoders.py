"""The rules that turn scores and probabilities into grades, for the trainer, the report and `bench predict` alike.

Those that take `Values` work on NumPy's arrays and on PyTorch's tensors, so an exported model has the same rule.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Decode = Literal["native", "argmax", "median", "mean", "rescaled", "thresholds"]
Array = NDArray[Any]
Values = Any

NEED_PROBABILITIES = ("argmax", "median", "mean")
FITTED = ("rescaled", "thresholds")
"""These cut a severity into grades, at places that are fitted on validation images."""

_FAR = np.finfo(np.float32).max


def are_distributions(probabilities: Array) -> bool:
    """Within the rounding of 16-bit arithmetic. A plugin may give anything."""
    totals = np.einsum("...k->...", probabilities)  # several times as fast as `sum` over so short an axis
    return bool(probabilities.min() >= -0.01 and np.abs(totals - 1).max() < 0.02)


def severity_for(decode: Decode, scores: Values, probabilities: Values | None) -> Values:
    """The number that a fitted decoder cuts. `rescaled` takes the expected grade wherever there is one."""
    return _expected_grade(probabilities) if decode == "rescaled" and probabilities is not None else scores


def grades_from(decode: Decode, probabilities: Values) -> Values:
    """[..., grades] → [...], by one of `NEED_PROBABILITIES`. The grades are whole, but their type may be a float."""
    if decode == "argmax":
        return probabilities.argmax(-1)
    if decode == "median":
        return (probabilities.cumsum(-1)[..., :-1] < 0.5).sum(-1)
    return _expected_grade(probabilities).round().clip(0, probabilities.shape[-1] - 1)


def grades_by(cuts: Values, severities: Values) -> Values:
    """[..., cuts], [..., images] → [..., images]: the number of cuts that each severity reaches."""
    return sum(severities >= cuts[..., index, None] for index in range(cuts.shape[-1]))


def fit_cuts(decode: Decode, severities: Array, truth: Array, num_grades: int) -> Array:
    """[..., images] → [..., cuts], by one of `FITTED`."""
    if decode == "rescaled":
        return _rescaling_cuts(severities, truth, num_grades)
    return np.apply_along_axis(best_cuts, -1, severities, truth, num_grades)


def _expected_grade(probabilities: Values) -> Values:
    return sum(grade * probabilities[..., grade] for grade in range(1, probabilities.shape[-1]))


def _rescaling_cuts(severities: Array, truth: Array, num_grades: int) -> Array:
    """Where the severities round to the next grade, once they have the true grades' mean and standard deviation."""
    offsets = np.arange(num_grades - 1) + 0.5 - truth.mean()
    mean, spread = severities.mean(-1, float, keepdims=True), severities.std(-1, float, keepdims=True)
    # Without a spread on either side, every image gets the mean grade.
    varies = (np.ptp(severities, -1, keepdims=True) > 0) & (truth.std() > 0)
    cuts = np.where(varies, mean + offsets * spread / (truth.std() or 1), np.where(offsets > 0, _FAR, -_FAR))
    return cuts.astype(np.float32)


def best_cuts(scores: Array, truth: Array, num_grades: int) -> Array:
    """The cuts with the highest QWK that any cuts have, each halfway between two of the float32 scores.

    1 − QWK is N/D, where N = Σ(y − p)² and D = Σ(y − ȳ)² + Σ(p − ȳ)² are both sums over images. For a given ratio r,
    N − rD is thus minimised by each cut alone, and repeating that with the new ratio ends at the least one
    (Dinkelbach, Management Science 1967).
    """
    values, positions = np.unique(scores, return_inverse=True)
    above = np.nextafter(values, np.inf, dtype=np.float32)
    places = np.concatenate([values[:1], np.maximum(values[:-1] / 2 + values[1:] / 2, above[:-1]), above[-1:]])
    # The number and the grades' sum of the images from each place upwards.
    counts, sums = (np.append(np.bincount(positions, each)[::-1].cumsum()[::-1], 0) for each in (None, truth))
    steps, mean = 2 * np.arange(1, num_grades)[:, None] - 1, truth.mean()

    def cuts_for(ratio: float) -> Array:
        return np.sort(places[(((1 - ratio) * steps + 2 * ratio * mean) * counts - 2 * sums).argmin(axis=1)])

    def ratio_of(cuts: Array) -> float:
        grades = grades_by(cuts, scores)
        spread = ((truth - mean) ** 2).sum() + ((grades - mean) ** 2).sum()
        return float(((truth - grades) ** 2).sum() / spread) if spread else 0.0

    cuts = cuts_for(0)
    while ratio_of(better := cuts_for(min(ratio_of(cuts), 1))) < ratio_of(cuts):
        cuts = better
    return cuts
