"""Uncertainty, as pure functions of arrays. docs/report.md explains the choices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from drbench.metrics import macro_f1_of, qwk_of
from drbench.selection import Rule, choose_epoch
from drbench_datasets import splitting

Integers = NDArray[np.integer]
Floats = NDArray[np.floating]

ALPHA = 0.05
RESAMPLES = 1000
HALVINGS = 20
CROSS_FITTING_PARTS = 5
CROSS_FITTINGS = 4

_SMALLEST_P = 1e-12


@dataclass(frozen=True)
class Difference:
    """An estimate, with the variances that seeds and the sampling of images add to it."""

    estimate: float
    seed_variance: float
    seed_freedom: float
    """Degrees of freedom. With one seed there are none, and so no interval."""
    image_variance: float

    def half_width(self, alpha: float = ALPHA) -> float:
        """Each variance gets its own quantile (Banerjee's interval). Pooling them undercovers with three seeds."""
        return float(np.hypot(*self.half_widths(alpha)))

    def half_widths(self, alpha: float = ALPHA) -> tuple[float, float]:
        """What the seeds alone and the images alone would give. Their squares add up to that of the whole."""
        t, z = special.stdtrit(self.seed_freedom, alpha / 2), special.ndtri(alpha / 2)
        return float(abs(t) * np.sqrt(self.seed_variance)), float(abs(z) * np.sqrt(self.image_variance))

    @property
    def interval(self) -> tuple[float, float] | None:
        return (self.estimate - self.half_width(), self.estimate + self.half_width()) if self.seed_freedom else None

    @property
    def p_value(self) -> float:
        """The level at which the interval just reaches zero."""
        return self._level_reaching(abs(self.estimate))

    def equivalence_p(self, margin: float) -> float:
        """The larger p of two one-sided tests: that the difference lies above −margin, and below +margin."""
        room = margin - abs(self.estimate)
        one_sided = self._level_reaching(abs(room)) / 2
        return 1.0 if not self.seed_freedom else one_sided if room > 0 else 1 - one_sided

    def _level_reaching(self, distance: float) -> float:
        if not self.seed_freedom or self.half_width(1) >= distance:
            return 1.0
        if self.half_width(_SMALLEST_P) <= distance:
            return _SMALLEST_P
        return float(optimize.brentq(lambda alpha: self.half_width(alpha) - distance, _SMALLEST_P, 1))


def paired_difference(by_seed: Floats, resampled: Floats) -> Difference:
    """From each seed's difference on the real images, and the seeds' mean difference on each resample of them."""
    seeds = len(by_seed)
    seed_variance = by_seed.var(ddof=1) / seeds if seeds > 1 else 0
    return Difference(float(by_seed.mean()), float(seed_variance), seeds - 1, float(resampled.var(ddof=1)))


def average(differences: Sequence[Difference]) -> Difference:
    """The mean over independent datasets, with Satterthwaite's degrees of freedom for the seeds' part."""
    count = len(differences)
    variances = np.array([each.seed_variance for each in differences])
    freedoms = np.array([each.seed_freedom for each in differences])
    freedom = freedoms.min()
    if freedom and variances.any():
        freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    estimate = sum(each.estimate for each in differences) / count
    image_variance = sum(each.image_variance for each in differences) / count**2
    return Difference(estimate, float(variances.sum() / count**2), float(freedom), image_variance)


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def clusters_of(patients: Sequence[str]) -> Integers:
    return np.array(splitting.clusters_of(patients))


def bootstrap_weights(clusters: Integers, resamples: int = RESAMPLES, seed: int = 0) -> Floats:
    """[images, resamples]: how often each image is drawn when whole clusters are drawn with replacement."""
    rng, count = np.random.RandomState(seed), clusters.max() + 1
    weights = np.empty((len(clusters), resamples), np.float32)
    for column in range(resamples):
        weights[:, column] = np.bincount(rng.randint(count, size=count), minlength=count)[clusters]
    return weights


def halving_weights(clusters: Integers, halvings: int = HALVINGS, seed: int = 0) -> Floats:
    """[images, 2 · halvings]: random halves of the clusters, and then their complements."""
    rng, count = np.random.RandomState(seed), clusters.max() + 1
    first = np.stack([rng.permutation(count)[clusters] < count // 2 for _ in range(halvings)], axis=1)
    return np.concatenate([first, ~first], axis=1).astype(np.float32)


def cross_fitting_parts(clusters: Integers, repeats: int = CROSS_FITTINGS, seed: int = 0) -> Integers:
    """[repeats, images]: the part that each image falls into, when the clusters are dealt at random."""
    rng, count = np.random.RandomState(seed), clusters.max() + 1
    return np.stack([rng.permutation(count)[clusters] % CROSS_FITTING_PARTS for _ in range(repeats)])


def weighted_metrics(truth: Integers, predicted: Integers, weights: Floats, num_grades: int) -> Floats:
    """[images], [models, images], [images, weightings] → [QWK and F1, models, weightings]."""
    models, images = predicted.shape
    rows = (np.arange(models)[:, None] * num_grades + truth) * num_grades + predicted
    ones = np.ones(rows.size, np.float32)
    cells = sparse.csc_array((ones, rows.T.ravel(), np.arange(images + 1) * models), (models * num_grades**2, images))
    confusions = np.moveaxis((cells @ weights).reshape(models, num_grades, num_grades, -1), 3, 1)
    return np.stack([qwk_of(confusions), macro_f1_of(confusions)])


def cross_fitted_grades(truth: Integers, by_epoch: Integers, parts: Integers, num_grades: int, rule: Rule) -> Integers:
    """[repeats, images]: each image's grade at the epoch that the images of the other parts choose."""
    repeats, count = len(parts), parts.max() + 1
    if count == 1:  # one patient, and so nobody else to choose on
        return by_epoch[[-1] * repeats]
    others = (parts[:, None] != np.arange(count)[:, None]).reshape(repeats * count, -1).T.astype(np.float32)
    kappas, f1s = weighted_metrics(truth, by_epoch, others, num_grades)
    chosen = np.reshape(
        [choose_epoch(*curves, rule) - 1 for curves in zip(kappas.T, f1s.T, strict=True)], (repeats, -1)
    )
    return np.take_along_axis(by_epoch, np.take_along_axis(chosen, parts, axis=1), axis=0)


def selection_optimism(truth: Integers, by_epoch: Integers, halves: Floats, num_grades: int, rule: Rule) -> Floats:
    """How much better, in QWK and F1, the chosen epoch looks on the half that chose it than on the other half."""
    scores = weighted_metrics(truth, by_epoch, halves, num_grades)
    count = halves.shape[1]
    chosen = [choose_epoch(scores[0, :, half], scores[1, :, half], rule) - 1 for half in range(count)]
    own = np.arange(count)
    return (scores[:, chosen, own] - scores[:, chosen, (own + count // 2) % count]).mean(axis=1)
