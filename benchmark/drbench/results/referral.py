"""How often a run's ranges of grades hold the true one, and its QWK once the least certain images are referred."""

import numpy as np
from numpy.typing import NDArray

from drbench.core.conformal import conformal_limit, nonconformity, ranges
from drbench.metrics import qwk_of
from drbench.results.readings import Division
from drbench.results.summary import LEVEL, REFERRED, Referral


def refer(division: Division, num_grades: int) -> Referral | None:
    """Calibrate each split's ranges on its validation images, and measure them. None if a split has no such images."""
    test, validation = division.test, division.validation
    if validation is None or not np.isin(test.splits, validation.splits).all():
        return None
    has_probabilities = test.probabilities is not None and validation.probabilities is not None
    tested, held = (
        nonconformity(each.grades, each.scores, each.probabilities if has_probabilities else None, num_grades)
        for each in (test, validation)
    )
    limits = np.zeros(len(tested))
    for split in np.unique(test.splits):
        own = validation.splits == split
        limits[test.splits == split] = conformal_limit(held[own], validation.truth[own], LEVEL)
    lowest, highest = ranges(tested, limits[:, None])
    is_covered = (lowest <= test.truth) & (test.truth <= highest)
    # The least certain image is the one whose range would be the first to gain a second grade.
    certainty = np.where(np.arange(num_grades) == test.grades[:, None], np.inf, tested).min(axis=1)
    return Referral(
        _short(is_covered.mean()),
        {int(grade): _short(is_covered[test.truth == grade].mean()) for grade in np.unique(test.truth)},
        _short((highest - lowest + 1).mean()),
        [*map(_short, _qwk_of_kept(test.truth, test.grades, certainty, num_grades))],
    )


def _qwk_of_kept(
    truth: NDArray[np.integer], grades: NDArray[np.integer], certainty: NDArray[np.float64], num_grades: int
) -> NDArray[np.float64]:
    """Equally certain images are referred in equal parts, so that the order of the dataset decides nothing."""
    _, groups, sizes = np.unique(certainty, return_inverse=True, return_counts=True)
    referred = np.array(REFERRED)[:, None] / 100 * len(truth)
    kept, cells = ((sizes.cumsum() - referred) / sizes).clip(0, 1), truth.astype(np.intp) * num_grades + grades
    confusions = np.stack([np.bincount(cells, each[groups], num_grades**2) for each in kept])
    return qwk_of(confusions.reshape(-1, num_grades, num_grades))


def _short(value: float | np.floating) -> float:
    return round(float(value), 4)
