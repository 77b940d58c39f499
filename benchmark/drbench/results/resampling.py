"""Metrics on resampled images, as pure functions of arrays. docs/report.md explains the choices."""

import zlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from drbench.core.fits import Rule, choose_epoch
from drbench.metrics import macro_f1_of, qwk_of
from drbench.results.summary import RESAMPLES

Integers = NDArray[np.integer]
Floats = NDArray[np.floating]
Weights = Floats | Integers

HALVINGS = 20
CROSS_FITTING_PARTS = 5
CROSS_FITTINGS = 4
TAIL = 0.025
"""What a 95% interval leaves out on each side."""


def bootstrap_weights(clusters: Integers, resamples: int = RESAMPLES, seed: int = 0) -> Floats:
    """[images, resamples]: how often each image is drawn when whole clusters are drawn with replacement."""
    rng, count = np.random.RandomState(seed), clusters.max() + 1
    weights = np.empty((len(clusters), resamples), np.float32)
    for column in range(resamples):
        weights[:, column] = np.bincount(rng.randint(count, size=count), minlength=count)[clusters]
    return weights


def target_weights(clusters: Integers, targets: Mapping[str, slice], resamples: int = RESAMPLES) -> Floats:
    """Each target is resampled by itself and seeded by its name, so it has the same resamples in every pooled set."""
    weights = np.empty((len(clusters), resamples), np.float32)
    for name, rows in targets.items():
        weights[rows] = bootstrap_weights(clusters[rows] - clusters[rows].min(), resamples, zlib.crc32(name.encode()))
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


def narrowed(weights: Floats) -> Weights:
    """As 16-bit counts where no sum of them overflows, since those add up several times as fast."""
    return weights.astype(np.int16) if weights.sum(axis=0).max() <= np.iinfo(np.int16).max else weights


def weighted_confusions(truth: Integers, predicted: Integers, weights: Weights, num_grades: int) -> Weights:
    """[images], [models, images], [images, weightings] → [models, weightings, true grade, predicted grade]."""
    models, images = predicted.shape
    # A damaged pack may hold any number, and scipy would write outside its array.
    if any(((each < 0) | (each >= num_grades)).any() for each in (truth, predicted)):
        raise ValueError(f"a grade is outside 0 to {num_grades - 1}")
    rows = (np.arange(models)[:, None] * num_grades + truth) * num_grades + predicted
    ones = np.ones(rows.size, weights.dtype)
    cells = sparse.csc_array((ones, rows.T.ravel(), np.arange(images + 1) * models), (models * num_grades**2, images))
    return np.moveaxis((cells @ weights).reshape(models, num_grades, num_grades, -1), 3, 1)


def weighted_metrics(truth: Integers, predicted: Integers, weights: Weights, num_grades: int) -> Floats:
    """[QWK and F1, models, weightings], for the arguments of `weighted_confusions`."""
    return metrics_of(weighted_confusions(truth, predicted, weights, num_grades))[:2]


def metrics_of(confusions: Weights) -> Floats:
    """[..., K, K] → [`RESAMPLED_METRICS`, ...]. MAE is a share of the largest possible error."""
    counts, scale = confusions.astype(float), np.arange(confusions.shape[-1])
    counts[counts.sum((-2, -1)) == 0] = 1  # a resample of a few images may draw only those that are left out
    errors, total = np.abs(scale[:, None] - scale) / scale[-1], counts.sum((-2, -1))
    mae, accuracy = (np.einsum("...ij,ij", counts, each) / total for each in (errors, errors == 0))
    return np.stack([qwk_of(counts), macro_f1_of(counts), mae, accuracy])


def weighted_totals(
    bins: Integers, rows: Integers, count: int, weights: Weights, values: Floats | None = None
) -> Floats:
    """[count, weightings]: for each bin, the sum of its `rows` of the weights, each times its value."""
    order = bins.argsort(kind="stable")
    factors = np.ones(len(bins), weights.dtype) if values is None else values[order].astype(np.float32)
    starts = bins[order].searchsorted(np.arange(count + 1))
    return (sparse.csr_array((factors, rows[order], starts), (count, len(weights))) @ weights).astype(np.float32)


def percentile_limits(values: Floats) -> Floats:
    """[..., 1 + resamples] → [low and high, ...]. A resample that lacks the cases to give a value has NaN."""
    ordered = np.sort(values[..., 1:])
    count = int((~np.isnan(ordered)).sum(axis=-1).min())
    outside = int(TAIL * count)
    return np.stack([ordered[..., outside], ordered[..., count - 1 - outside]])


def selection_optimism(truth: Integers, by_epoch: Integers, halves: Floats, num_grades: int, rule: Rule) -> Floats:
    """How much better, in QWK and F1, the chosen epoch looks on the half that chose it than on the other half."""
    scores = weighted_metrics(truth, by_epoch, narrowed(halves), num_grades)
    own = np.arange(halves.shape[1])
    at = np.array([choose_epoch(scores[0, :, half], scores[1, :, half], rule) - 1 for half in own])
    return (scores[:, at, own] - scores[:, at, np.roll(own, len(own) // 2)]).mean(axis=1)
