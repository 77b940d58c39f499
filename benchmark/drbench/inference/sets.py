"""Ranges of grades for new photographs, calibrated on a run's stored validation predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from drbench.core.conformal import conformal_limit, nonconformity, ranges
from drbench.core.decoders import are_distributions
from drbench.core.fits import SELECT
from drbench.errors import InputError
from drbench.results.folder import RunFolder
from drbench_methods import Prediction

Ranges = NDArray[np.intp]
"""[lowest and highest grade, images]."""


@dataclass(frozen=True)
class Calibrated:
    """The conformal limit of each of a run's models."""

    limits: list[float]
    uses_probabilities: bool
    num_grades: int

    def ranges_of(self, predictions: Sequence[Prediction]) -> Ranges:
        """Give each model its range, from its own prediction, and let them vote."""
        found = []
        for each, limit in zip(predictions, self.limits, strict=True):
            given = each.probabilities if self.uses_probabilities else None
            probabilities = None if given is None else given.float().cpu().numpy()
            grades, scores = each.grade.cpu().numpy(), each.score.float().cpu().numpy()
            found.append(ranges(nonconformity(grades, scores, probabilities, self.num_grades), limit))
        return vote(found)


def calibrate(folder: RunFolder, level: float) -> Calibrated:
    """Calibrate each of a run's models on its own validation images, at the epoch of its weights."""
    if not 0 < level < 1:
        raise InputError(f"--sets takes a share between 0 and 1, such as 0.9, and not {level:g}.")
    stored, num_grades = folder.predictions() or {}, folder.spec.description.num_grades
    prefix = SELECT if f"{SELECT}truth" in stored else ""  # else the test images are the validation images too
    if not all(prefix + name in stored for name in ("truth", "grade", "score")):
        raise InputError(f"{folder.predictions_file} is missing or damaged. Restore it, or leave out --sets.")
    truth, epochs = stored[f"{prefix}truth"], np.array(folder.chosen().epochs)
    splits = stored.get(f"{prefix}split", np.zeros(len(truth), int))
    grades, scores, probabilities = (
        stored[prefix + name][epochs[splits] - 1, np.arange(len(truth))] if prefix + name in stored else None
        for name in ("grade", "score", "probabilities")
    )
    assert grades is not None and scores is not None
    if probabilities is not None and not are_distributions(probabilities):
        probabilities = None
    values, is_new = nonconformity(grades, scores, probabilities, num_grades), ~stored.get(f"{prefix}seen", np.False_)
    parts = [(splits == split) & is_new for split in range(len(epochs))]
    limits = [conformal_limit(values[own], truth[own], level) for own in parts]
    if math.inf in limits:
        fewest = min(own.sum() for own in parts)
        raise InputError(
            f"The run {folder.run_id} has a model with too few validation images ({fewest}) for --sets {level:g}: "
            f"every range would hold all grades. The most that they allow is {1000 * fewest // (fewest + 1) / 1000:g}."
        )
    return Calibrated(limits, probabilities is not None, num_grades)


def vote(found: Sequence[Ranges]) -> Ranges:
    """Take the median of each end, and the outer of two middle ones. The result holds the median of the grades."""
    lowest, highest = np.sort(np.stack(found, axis=1), axis=1)
    return np.stack([lowest[(len(found) - 1) // 2], highest[len(found) // 2]])


def least_coverage(level: float, models: Sequence[int]) -> float:
    """Return the coverage that survives the votes of runs with these numbers of models, however they err together.

    A vote misses only where most of its voters miss, and Markov's inequality bounds how often that is.
    """
    misses = sum((1 - level) * count / (count // 2 + 1) for count in models)
    return max(0.0, 1 - misses / (len(models) // 2 + 1))
