"""Do the verdicts hold up? With DRBENCH_TEST_REPETITIONS=500 and -s, this prints the numbers in docs/report.md."""

import itertools
import os

import numpy as np
import pytest

from drbench.core.fits import Reading, choose_epoch
from drbench.report.statistics import average, judge_family, paired_difference
from drbench.results.readings import read
from drbench.results.resampling import bootstrap_weights, weighted_metrics
from drbench_datasets.protocols import make_splits
from support import dataset_of

REPETITIONS = int(os.environ.get("DRBENCH_TEST_REPETITIONS", "120"))
SHARES = [0.4, 0.15, 0.25, 0.1, 0.1]


def weights_for(clusters):
    return np.column_stack([np.ones(len(clusters), np.float32), bootstrap_weights(clusters, 100)])


def differences_of(ours, theirs):
    """From [seeds, QWK and F1, weightings] for each method."""
    return [
        paired_difference(each[:, 0], each[:, 1:].mean(axis=0)) for each in np.subtract(ours, theirs).swapaxes(0, 1)
    ]


def guessers(rng, truth):
    """[methods, seeds, epochs, images]: one guesses anew in each epoch, and the other once."""
    return rng.integers(5, size=(3, 30, len(truth))), rng.integers(5, size=(3, 1, len(truth))).repeat(30, axis=1)


def noisy_and_steady(rng, truth):
    """Equally accurate: 20% and 2% of the error variance change from epoch to epoch."""
    shared = rng.normal(size=len(truth))
    for share in (0.2, 0.02):
        lasting = np.sqrt(0.8) * shared + np.sqrt(0.2) * rng.normal(size=(3, 1, len(truth)))
        errors = np.sqrt(1 - share) * lasting + np.sqrt(share) * rng.standard_normal((3, 100, len(truth)), np.float32)
        yield (truth + 0.8 * errors).round().clip(0, 4).astype(np.int16)


@pytest.mark.parametrize(("methods", "datasets", "images"), [(guessers, 1, 103), (noisy_and_steady, 4, 400)])
def test_equal_methods_are_seldom_called_different_once_the_epochs_are_cross_fitted(methods, datasets, images):
    rng, weights, trials = np.random.default_rng(0), weights_for(np.arange(images)), REPETITIONS

    def as_published(truth, by_epoch):
        return by_epoch[[choose_epoch(*weighted_metrics(truth, by_epoch, weights[:, :1], 5)[..., 0]) - 1]]

    def cross_fitted(truth, by_epoch):
        stored = {"truth": truth, "grade": by_epoch, "score": by_epoch, "group": np.arange(images)}
        return np.array([division.test.grades for division in read(stored, Reading(), 5)])

    false = {as_published: np.zeros(2), cross_fitted: np.zeros(2)}
    for _ in range(trials):
        worlds = [(truth, [*methods(rng, truth)]) for truth in rng.choice(5, (datasets, images), p=SHARES)]
        for choose, count in false.items():
            found = []
            for truth, both in worlds:
                scored = ([weighted_metrics(truth, choose(truth, run), weights, 5).mean(1) for run in m] for m in both)
                found.append(differences_of(*scored))
            verdicts = [judge_family([average(each)], 0.01)[0].verdict for each in zip(*found, strict=True)]
            count += np.isin(verdicts, ["better", "worse"])
    print(methods.__name__, {choose.__name__: count / trials for choose, count in false.items()})
    assert (false[cross_fitted] <= 0.07 * trials).all() and (false[as_published] > 0.1 * trials).all()


@pytest.mark.parametrize(
    ("seeds", "seed_spread", "own_share"), [(3, 0.15, 0.1), (5, 0.15, 0.1), (3, 0.04, 0.3), (2, 0, 0)]
)
def test_ten_equal_methods_seldom_give_any_false_verdict_among_all_pairs(seeds, seed_spread, own_share):
    """The seeds differ in the size of their errors, and own a share of the errors' variance."""
    rng, images, trials = np.random.default_rng(0), 400, max(REPETITIONS, 200)
    weights = np.column_stack([np.ones(images, np.float32), bootstrap_weights(np.arange(images), 300)])
    false, uncorrected = 0, 0
    for _ in range(trials):
        truth = rng.choice(5, images, p=SHARES)
        lasting = np.sqrt(0.5) * (rng.normal(size=images) + rng.normal(size=(10, 1, images)))
        errors = np.sqrt(1 - own_share) * lasting + np.sqrt(own_share) * rng.normal(size=(10, seeds, images))
        grades = (truth + (0.8 + seed_spread * rng.normal(size=(10, seeds, 1))) * errors).round().clip(0, 4).astype(int)
        kappas = weighted_metrics(truth, grades.reshape(-1, images), weights, 5)[0].reshape(10, seeds, -1)
        pairs = (ours - theirs for ours, theirs in itertools.combinations(kappas, 2))
        judged = judge_family([paired_difference(each[:, 0], each[:, 1:].mean(axis=0)) for each in pairs], 0.01)
        false += any(each.verdict in ("better", "worse") for each in judged)
        uncorrected += any(each.p_uncorrected < 0.05 for each in judged)
    print(f"{seeds} seeds, {seed_spread}, {own_share}: {false / trials:.1%}, uncorrected {uncorrected / trials:.1%}")
    assert false <= 0.07 * trials < uncorrected


def draw_patients(rng, count):
    """Two eyes each, which resemble each other in their grade and in their noise."""
    severity = rng.normal(size=count).repeat(2) + 0.4 * rng.normal(size=2 * count)
    noise = 0.7 * rng.normal(size=(count, 20)).repeat(2, axis=0) + 0.7 * rng.normal(size=(2 * count, 20))
    features = severity[:, None] * np.linspace(0.9, 0, 20) ** 2 + noise
    return np.column_stack([features, np.ones(2 * count)]), np.digitize(severity, [-0.4, 0.1, 0.8, 1.3])


def fit(features, truth, split, targets, decode):
    """A linear model by gradient descent, at the epoch that the validation images choose."""
    inputs, wanted = features[split.train], targets[split.train]
    gram, pull = inputs.T @ inputs / len(inputs), inputs.T @ wanted / len(inputs)
    path = [np.zeros_like(pull)]
    for _ in range(36):
        path.append(path[-1] - 0.15 * (gram @ path[-1] - pull))
    epochs, everyone = np.array(path[3::3]), np.ones((len(split.validation), 1), np.float32)
    curves = weighted_metrics(truth[split.validation], decode(features[split.validation] @ epochs), everyone, 5)[..., 0]
    return epochs[choose_epoch(*curves) - 1]


def test_cv_intervals_cover_the_truth_when_models_are_refitted_on_fresh_data():
    """The truth is the difference between the methods' mean performance on patients that no model has seen."""
    rng, patients, seeds, trials = np.random.default_rng(0), 150, 5, REPETITIONS
    weights, (unseen, unseen_truth) = weights_for(np.arange(patients).repeat(2)), draw_patients(rng, 20_000)
    methods = [
        (lambda truth: truth[:, None], lambda outputs: outputs[..., 0].round().clip(0, 4).astype(int)),
        (lambda truth: np.eye(5)[truth], lambda outputs: outputs.argmax(axis=-1)),
    ]
    found, true = [], []
    for _ in range(trials):
        features, truth = draw_patients(rng, patients)
        dataset = dataset_of((grade, "train", f"p{n // 2}", str(n)) for n, grade in enumerate(truth.tolist()))
        pooled, on_unseen = np.empty((2, seeds, len(truth)), int), np.empty((2, len(unseen)), int)
        for seed in range(seeds):
            for split in make_splits(dataset, "cv", seed):
                models = [fit(features, truth, split, encode(truth), decode) for encode, decode in methods]
                for number, (model, (_, decode)) in enumerate(zip(models, methods, strict=True)):
                    pooled[number, seed, split.test] = decode(features[split.test] @ model)
        for number, (model, (_, decode)) in enumerate(zip(models, methods, strict=True)):
            on_unseen[number] = decode(unseen @ model)
        found.append(differences_of(*(weighted_metrics(truth, each, weights, 5).swapaxes(0, 1) for each in pooled)))
        true.append(-np.diff(weighted_metrics(unseen_truth, on_unseen, np.ones((len(unseen), 1)), 5)[..., 0])[:, 0])
    for name, results, value in zip(("QWK", "F1"), zip(*found, strict=True), np.mean(true, axis=0), strict=True):
        coverage = np.mean([low <= value <= high for low, high in (each.interval for each in results)])
        ratio = np.mean([each.half_width() for each in results]) / (1.96 * np.std([each.estimate for each in results]))
        print(f"{name}: {coverage:.1%} cover {value:.3f}, at {ratio:.2f} times the ideal width")
        assert coverage >= 0.92 and ratio < 1.6
