"""Uncertainty, as pure functions of arrays. docs/report.md explains the choices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from drbench.results.resampling import Floats

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 100
UNSURE = "cannot tell"

_SMALLEST_P = 1e-12
_TINY = 1e-300
_BISECTIONS = 40


@dataclass(frozen=True)
class Difference:
    """An estimate, with the variances that seeds and the sampling of images add to it."""

    estimate: float
    seed_variance: float
    seed_freedom: float
    """Degrees of freedom. With one seed there are none, and so no interval. Those of a fixed model are infinite."""
    image_variance: float
    resampled: Floats = field(default_factory=lambda: np.zeros(1), compare=False, repr=False)
    """The estimate on each resample of the images, which shows how it moves together with other differences."""

    def half_width(self, alpha: float = ALPHA) -> float:
        """Each variance gets its own quantile (Banerjee's interval). Pooling them undercovers with three seeds."""
        return math.hypot(*self.half_widths(alpha))

    def half_widths(self, alpha: float = ALPHA) -> tuple[float, float]:
        """The half-widths from the seeds alone and from the images alone. Their squares add up to the whole's."""
        t, z = special.stdtrit(self.seed_freedom, alpha / 2), special.ndtri(alpha / 2)
        return float(abs(t) * math.sqrt(self.seed_variance)), float(abs(z) * math.sqrt(self.image_variance))

    @property
    def interval(self) -> tuple[float, float] | None:
        reach = self.half_width()
        return (self.estimate - reach, self.estimate + reach) if self.seed_freedom else None

    @property
    def covers_images_alone(self) -> bool:
        return math.isinf(self.seed_freedom)

    def detectable(self, alpha: float) -> float:
        """The smallest true difference that a test at this level finds with the probability `POWER`."""
        return self.half_width(alpha) + self.half_width(2 * (1 - POWER))

    def seeds_to_narrow(self, seeds: int, reach: float, alpha: float) -> int | None:
        """The fewest seeds, more than today's, that bring the half-width below `reach`. None if `MOST_SEEDS` do not."""
        room = max(reach, 0) ** 2 - special.ndtri(alpha / 2) ** 2 * self.image_variance
        if room <= 0 or seeds < 2:
            return None
        more = np.arange(seeds + 1, MOST_SEEDS + 1)
        freedoms = self.seed_freedom * (more - 1) / (seeds - 1)
        levels = 2 * special.stdtr(freedoms, -np.sqrt(room * more / (seeds * self.seed_variance + _TINY)))
        return min(more[levels < alpha].tolist(), default=None)


@dataclass(frozen=True)
class Judgement:
    """One difference, with its tests after the correction for its family. One seed gives no tests."""

    difference: Difference
    margin: float
    lower_is_better: bool = False
    p: float = math.nan
    p_equivalence: float = math.nan
    p_uncorrected: float = math.nan
    tests: int = 0
    """The size of its family."""
    level: float = math.nan
    """What an uncorrected p-value must fall below to give a verdict, whatever the family's other tests show."""

    @property
    def within_margin(self) -> bool:
        return self.p_equivalence < ALPHA

    @property
    def verdict(self) -> str:
        if self.is_real:
            return "better" if (self.difference.estimate > 0) != self.lower_is_better else "worse"
        return "equivalent" if self.within_margin else UNSURE

    @property
    def is_real(self) -> bool:
        return self.p < ALPHA

    @property
    def is_lost_to_correction(self) -> bool:
        """Whether the interval excludes zero although we cannot tell."""
        return self.verdict == UNSURE and self.p_uncorrected < ALPHA

    @property
    def detectable(self) -> float:
        return self.difference.detectable(self.level)

    def seeds_needed(self, seeds: int) -> int | None:
        """How many seeds would turn "cannot tell" into a verdict, if the estimate and the seeds' spread stayed."""
        if self.verdict != UNSURE or not self.tests:
            return None
        size = abs(self.difference.estimate)
        goals = (size, self.level), (self.margin - size, 2 * ALPHA / self.tests)
        return min(filter(None, (self.difference.seeds_to_narrow(seeds, *goal) for goal in goals)), default=None)


def judge_family(differences: Sequence[Difference], margin: float, *, lower_is_better: bool = False) -> list[Judgement]:
    """Test the differences that have an interval, with one correction for difference and another for equivalence."""
    judged = [Judgement(each, margin, lower_is_better) for each in differences]
    if testable := {n: each for n, each in enumerate(differences) if each.seed_freedom}:
        uncorrected, of_equivalence = p_values([*testable.values()], margin)
        corrected, level = westfall_young([*testable.values()], uncorrected)
        found = zip(testable, corrected.tolist(), holm(of_equivalence), uncorrected.tolist(), strict=True)
        for n, p, p_equivalence, raw in found:
            judged[n] = Judgement(testable[n], margin, lower_is_better, p, p_equivalence, raw, len(testable), level)
    return judged


def paired_difference(by_seed: Floats, resampled: Floats) -> Difference:
    """Combine each seed's difference on the real images with the seeds' mean difference on each resample of them."""
    seeds = len(by_seed)
    seed_variance = by_seed.var(ddof=1) / seeds if seeds > 1 else 0
    return Difference(float(by_seed.mean()), float(seed_variance), seeds - 1, float(resampled.var(ddof=1)), resampled)


def unpaired_difference(ours: Floats, theirs: Floats, resampled: Floats) -> Difference:
    """The same for two rows whose seeds have nothing to do with each other. The images are still paired."""
    sides = [paired_difference(each, resampled) for each in (ours, theirs)]
    return Difference(sides[0].estimate - sides[1].estimate, *_seeds_part(sides), sides[0].image_variance, resampled)


def difference_between(first: Sequence[Floats], second: Sequence[Floats], imported: Sequence[bool]) -> Difference:
    """Each side has an array for each seed. Imported files are paired with nobody's seeds, and one is a fixed model."""
    ours, theirs = np.array(first), np.array(second)
    if not any(imported):
        by_seed = ours - theirs
        return paired_difference(by_seed[:, 0], by_seed[:, 1:].mean(axis=0))
    found = unpaired_difference(ours[:, 0], theirs[:, 0], ours[:, 1:].mean(axis=0) - theirs[:, 1:].mean(axis=0))
    is_one_file = (imported[0] and len(ours) == 1) or (imported[1] and len(theirs) == 1)
    return replace(found, seed_variance=0, seed_freedom=math.inf) if is_one_file else found


def average(differences: Sequence[Difference], *, share_images: bool = False) -> Difference:
    """The mean over datasets. Where they share images, their luck does not cancel, so each resample is averaged."""
    count, (seed_variance, freedom) = len(differences), _seeds_part(differences)
    estimate = sum(each.estimate for each in differences) / count
    resampled = np.sum([each.resampled for each in differences], axis=0) / count
    image_variance = sum(each.image_variance for each in differences) / count**2
    found = Difference(estimate, seed_variance / count**2, freedom, image_variance, resampled)
    return replace(found, image_variance=float(resampled.var(ddof=1))) if share_images else found


def p_values(differences: Sequence[Difference], margin: float) -> tuple[Floats, Floats]:
    """The uncorrected p-values of a difference and of equivalence, for differences that have an interval.

    The first is the level at which the interval just reaches zero. The second is the larger p of two one-sided tests:
    that the difference lies above −margin, and below +margin.
    """
    sizes = np.abs([each.estimate for each in differences])
    of_zero, of_margin = _levels_reaching(differences, np.array([sizes, np.abs(margin - sizes)]))
    return of_zero, np.where(sizes < margin, of_margin / 2, 1 - of_margin / 2)


def westfall_young(differences: Sequence[Difference], uncorrected: Floats) -> tuple[Floats, float]:
    """Correct p-values by the step-down method of the largest statistic, and give the level that a first must reach.

    Holm multiplies a p-value by the number of tests that are left. Here that number is scaled by how the statistics
    cluster under the null: the resamples in which any exceeds the observed one, over all such excesses. Unlike a plain
    count of resamples, this is exact for one test and is not cut off at one in a thousand.
    """
    order, count = np.argsort(uncorrected, kind="stable"), len(differences)
    null = _null_statistics([differences[n] for n in order])
    largest = np.maximum.accumulate(null[::-1])[::-1]

    def tests_in_effect(step: int, p: float) -> float:
        bound = float(-special.ndtri(p / 2))
        excesses = np.count_nonzero(null[step:] > bound)
        return float((count - step) * (np.count_nonzero(largest[step] > bound) / excesses if excesses else 1))

    corrected = np.empty(count)
    corrected[order] = np.maximum.accumulate([p * tests_in_effect(n, p) for n, p in enumerate(uncorrected[order])])
    return corrected.clip(max=1), ALPHA / tests_in_effect(0, ALPHA / tests_in_effect(0, ALPHA / count))


def holm(uncorrected: Floats) -> list[float]:
    """Adjust a family of p-values by Holm's step-down method."""
    order = np.argsort(uncorrected, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(uncorrected)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()


def _seeds_part(differences: Sequence[Difference]) -> tuple[float, float]:
    """The sum of independent seed variances, and Satterthwaite's degrees of freedom for it."""
    variance, fewest = sum(each.seed_variance for each in differences), min(each.seed_freedom for each in differences)
    if not (fewest and variance):
        return variance, float(fewest)
    return variance, 1 / sum((each.seed_variance / variance) ** 2 / each.seed_freedom for each in differences)


def _levels_reaching(differences: Sequence[Difference], distances: Floats) -> Floats:
    """The levels at which the half-widths equal the distances.

    It bisects, for all at once, the seeds' share of the squared distance, until both parts have the same level.
    """
    parts = [(each.seed_freedom, each.seed_variance + _TINY, each.image_variance + _TINY) for each in differences]
    freedoms, seed_variances, image_variances = np.transpose(parts)

    def of_seeds(share: Floats) -> Floats:
        return np.asarray(2 * special.stdtr(freedoms, -distances * np.sqrt(share / seed_variances)))

    def of_images(share: Floats) -> Floats:
        return np.asarray(2 * special.ndtr(-distances * np.sqrt((1 - share) / image_variances)))

    low, width = np.zeros_like(distances), 1.0
    for _ in range(_BISECTIONS):
        width /= 2
        low += width * (of_seeds(low + width) > of_images(low + width))
    return np.maximum(of_seeds(low + width), of_images(low)).clip(_SMALLEST_P, 1)


def _null_statistics(differences: Sequence[Difference]) -> NDArray[np.float32]:
    """[differences, resamples]: the size of each standardised difference, if the true one were zero.

    A few seeds cannot show how the seed noise of two differences is related, so it is drawn independently, which is
    the strictest case. It weighs as much as it does in the interval.
    """
    images = np.array([each.resampled * math.copysign(1, each.estimate) for each in differences], np.float32)
    images -= images.mean(axis=1, keepdims=True)
    images /= images.std(axis=1, keepdims=True) + np.finfo(np.float32).tiny
    seeds = np.random.default_rng(0).standard_normal(images.shape, np.float32)
    angles = np.array([[math.atan2(*each.half_widths())] for each in differences], np.float32)
    return np.asarray(np.abs(np.sin(angles) * seeds + np.cos(angles) * images))
