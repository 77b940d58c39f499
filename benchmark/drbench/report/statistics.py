"""Uncertainty, as pure functions of arrays. docs/report.md explains the choices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from drbench.results.resampling import Floats

ALPHA = 0.05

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
        """The half-widths from the seeds alone and from the images alone. Their squares add up to the whole's."""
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
    """Combine each seed's difference on the real images with the seeds' mean difference on each resample of them."""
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


def average_on_shared_images(differences: Sequence[Difference], resampled: Sequence[Floats]) -> Difference:
    """Average differences on the same resamples. Their luck does not cancel, so each resample is averaged first."""
    return replace(average(differences), image_variance=float(np.mean(resampled, axis=0).var(ddof=1)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust a family of p-values by Holm's step-down method."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
