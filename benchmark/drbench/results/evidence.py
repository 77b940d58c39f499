"""Measures one reading of a run: its metrics, their resamples, and the clinical measures."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from cachetools import LRUCache, cached

from drbench.core.decoders import Array
from drbench.core.fits import DEFAULT, SELECT, Reading, has_selection_bias
from drbench.core.spec import RunSpec, grades_retinopathy
from drbench.metrics import agreement, confusion_matrix
from drbench.results import resampling
from drbench.results.measures import Cases, calibrate, measures, screen
from drbench.results.readings import Division, Graded, Reader
from drbench.results.referral import refer
from drbench.results.resampling import Floats, Integers, Weights
from drbench.results.summary import (
    DOMAIN_MEASURES,
    FRACTION_STEPS,
    SCREENED_GRADES,
    Evidence,
    Screening,
    has_validation,
    screening_key,
)
from drbench_datasets.protocols import protocol_of

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_KEPT_BYTES = 1 << 30  # of the resamples of several datasets, since a pack's runs come in any order

_Targets = tuple[tuple[str, int, int], ...]
"""Under `dg` and `esdg`: each target's name, and where its images start and stop."""


@dataclass(frozen=True)
class Draws:
    """The random choices of images that all runs on a dataset share, whichever images a run leaves out."""

    clusters: Integers
    weights: Weights
    """The images as they are, and then the bootstrap's resamples."""
    targets: dict[str, slice]


class Examiner:
    """Makes the evidence of one run's readings."""

    def __init__(self, stored: Mapping[str, Array], spec: RunSpec) -> None:
        self._stored, self._spec, self._num_grades = stored, spec, spec.description.num_grades
        self._reader, self._draws = Reader(stored, self._num_grades), _draws_for(stored)
        defaults = {name.removeprefix(DEFAULT): array for name, array in stored.items() if name.startswith(DEFAULT)}
        self._trial_0 = Reader({**stored, **defaults}, self._num_grades) if defaults else None
        self._measured: dict[object, Evidence] = {}

    def evidence(self, reading: Reading) -> Evidence | None:
        """None if the reading leaves no image. What holds counts or curves is of its first division."""
        if not reading.as_published and self._stored.get("seen", np.False_).all():
            return None
        divisions = self._reader.divisions(reading)
        must_cross_fit = reading.as_published and not has_validation(self._spec)
        tested = self._reader.divisions(reading, cross_fitted=True) if must_cross_fit else divisions
        decode = self._reader.decoder_for(reading.decode)
        choices = decode, reading.as_published, *(tuple(each.epochs) for each in (*divisions, *tested))
        if choices not in self._measured:  # the rules often choose the same epochs
            self._measured[choices] = self._measure(divisions, tested)
        metrics = {} if reading == reading.native.published else self._metrics(reading, divisions)
        return replace(self._measured[choices], optimism=self._optimism(reading), metrics=metrics, decode=decode)

    def _measure(self, divisions: list[Division], tested: list[Division]) -> Evidence:
        test, num_grades, is_retinopathy = divisions[0].test, self._num_grades, grades_retinopathy(self._spec)
        weights, grades = self._draws.weights[test.rows], np.stack([each.test.grades for each in tested])
        values, resampled = resampled_metrics(self._stored, test.rows, grades, num_grades)
        return Evidence(
            confusion_matrix(test.truth, test.grades, num_grades),
            _means(self._measures(each.test, slice(None), is_retinopathy) for each in divisions),
            {int(grade): _quantiles(test.scores[test.truth == grade]) for grade in np.unique(test.truth)},
            tested=tuple(values.tolist()),
            resampled=resampled,
            optimism=None,
            screening=self._screening(divisions[0]) if is_retinopathy else {},
            calibration=None if test.probabilities is None else calibrate(test.truth, test.probabilities, weights),
            targets=self._each_target(test),
            referral=refer(divisions[0], num_grades),
        )

    def _metrics(self, reading: Reading, divisions: list[Division]) -> dict[str, float]:
        parts = {"": [each.test for each in divisions]}
        if has_validation(self._spec) and divisions[0].validation:
            parts[SELECT] = [divisions[0].validation]
        if self._trial_0:
            parts[DEFAULT] = [each.test for each in self._trial_0.divisions(reading)]
        found: dict[str, float] = {"epoch": statistics.median_low(n for each in divisions for n in each.epochs)}
        for prefix, own in parts.items():
            means = _means(self._agreement(each, slice(None)) for each in own)
            found |= {prefix + name: value for name, value in means.items()}
        return found

    def _agreement(self, images: Graded, rows: slice) -> dict[str, float]:
        return agreement(images.truth[rows], images.grades[rows], self._num_grades)

    def _measures(self, images: Graded, rows: slice, is_retinopathy: bool) -> dict[str, float]:
        own = images.truth[rows], images.grades[rows], images.scores[rows], self._num_grades, images.models[rows]
        probabilities = None if images.probabilities is None else images.probabilities[rows]
        return measures(*own, probabilities=probabilities, is_retinopathy=is_retinopathy)

    def _each_target(self, test: Graded) -> dict[str, dict[str, float]]:
        found = {}
        for name, stored in self._draws.targets.items() if protocol_of(self._spec.protocol).pools_targets else ():
            rows = slice(*test.rows.searchsorted([stored.start, stored.stop]))
            if rows.start < rows.stop:
                own = self._measures(test, rows, is_retinopathy=False) | self._agreement(test, rows)
                found[name] = {key: own[key] for key in DOMAIN_MEASURES if key in own}
        return found

    def _optimism(self, reading: Reading) -> tuple[float, float] | None:
        is_biased = has_selection_bias(protocol_of(self._spec.protocol).has_validation, reading.rule)
        if not (is_biased and reading == reading.native.published and self._draws.clusters.any()):
            return None
        stored, halves = self._stored, resampling.halving_weights(self._draws.clusters)
        gains = resampling.selection_optimism(stored["truth"], stored["grade"], halves, self._num_grades, reading.rule)
        return float(gains[0]), float(gains[1])

    def _screening(self, division: Division) -> dict[str, Screening]:
        def cases(images: Graded, by_patient: bool) -> Cases:
            own = Cases(images.truth, images.scores, images.splits, images.models, images.rows)
            return own.worse_eyes(images.patients.tolist()) if by_patient else own

        found = {}
        for by_patient in (False, True) if any(division.test.patients) else (False,):
            test = cases(division.test, by_patient)
            validation = cases(division.validation, by_patient) if division.validation else None
            for grade in SCREENED_GRADES:
                if screening := screen(test, validation, grade, self._draws.weights, self._draws.clusters):
                    found[screening_key(grade, by_patient=by_patient)] = screening
        return found


def resampled_metrics(
    stored: Mapping[str, Array], rows: Integers, grades: Integers, size: int
) -> tuple[Floats, Floats]:
    """The tested metrics of these rows' grades [divisions, rows], on the images as they are and on each resample."""
    weights = _draws_for(stored).weights
    weights = weights if len(rows) == len(weights) else weights[rows]
    metrics = resampling.metrics_of(resampling.weighted_confusions(stored["truth"][rows], grades, weights, size))
    means = metrics.mean(axis=1)
    return means[:, 0], np.rint(means[:, 1:] * FRACTION_STEPS) / FRACTION_STEPS


def _draws_for(stored: Mapping[str, Array]) -> Draws:
    names, starts, sizes = np.unique(stored.get("dataset", []), return_index=True, return_counts=True)
    bounds = tuple(zip(names.tolist(), starts.tolist(), (starts + sizes).tolist(), strict=True))
    return draws_of(tuple(stored["group"].tolist()), bounds)


@cached(LRUCache(_KEPT_BYTES, lambda draws: min(draws.weights.nbytes, _KEPT_BYTES)))
def draws_of(numbers: tuple[int, ...], bounds: _Targets = ()) -> Draws:
    """`numbers` has each image's cluster."""
    clusters, targets = np.array(numbers), {name: slice(start, stop) for name, start, stop in bounds}
    drawn = resampling.target_weights(clusters, targets) if targets else resampling.bootstrap_weights(clusters)
    weights = np.column_stack([np.ones(len(clusters), np.float32), drawn])
    return Draws(clusters, resampling.narrowed(weights), targets)


def _means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each measure's mean, over the divisions that give it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: statistics.fmean(own) for name, own in values.items()}


def _quantiles(scores: Floats) -> tuple[float, float, float, float, float]:
    """np.quantile's values, without its overhead."""
    found = np.interp(_QUANTILES, np.linspace(0, 1, len(scores)), np.sort(scores))
    return tuple(float(f"{value:.4g}") for value in found)  # type: ignore[return-value]
