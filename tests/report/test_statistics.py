import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score, f1_score

from drbench.core.fits import Rule
from drbench.report.statistics import (
    Difference,
    average,
    holm,
    judge_family,
    p_values,
    paired_difference,
    unpaired_difference,
    westfall_young,
)
from drbench.results.resampling import (
    bootstrap_weights,
    halving_weights,
    selection_optimism,
    weighted_confusions,
    weighted_metrics,
)
from drbench_datasets.splitting import clusters_of

SHARES = [0.4, 0.15, 0.25, 0.1, 0.1]
REGIMES = {  # images, the spread of a seed's error level, the share of the errors' variance that is the seed's own
    "seed noise dominates": (2000, 0.15, 0.1),
    "image noise dominates": (150, 0.0, 0.002),
    "both": (400, 0.04, 0.3),
}


def simulate(rng, images, seed_spread, own_share, seeds=3):
    """True grades, and [2 methods, seeds, images] predictions. The second method has the larger errors."""
    truth = rng.choice(5, images, p=SHARES)
    level = np.array([0.7, 0.8])[:, None, None] + seed_spread * rng.normal(size=(2, seeds, 1))
    errors = np.sqrt(1 - own_share) * rng.normal(size=(2, 1, images)) + np.sqrt(own_share) * rng.normal(
        size=(2, seeds, images)
    )
    return truth, (truth + level * errors).round().clip(0, 4).astype(int)


def differences(truth, predicted, weights):
    """[QWK and F1, seeds, weightings]."""
    return weighted_metrics(truth, predicted[0], weights, 5) - weighted_metrics(truth, predicted[1], weights, 5)


@pytest.mark.parametrize("regime", REGIMES)
def test_intervals_from_three_seeds_cover_the_truth_and_are_not_uselessly_wide(regime):
    """Run with -s for the figures in docs/report.md."""
    rng, (images, *noise), trials = np.random.default_rng(0), REGIMES[regime], 1000
    weights = np.column_stack([np.ones(images, np.float32), bootstrap_weights(np.arange(images), 200)])
    true = np.mean(
        [differences(*simulate(rng, 20_000, *noise, 4), np.ones((20_000, 1))) for _ in range(200)], axis=(0, 2, 3)
    )
    drawn = [differences(*simulate(rng, images, *noise), weights) for _ in range(trials)]
    for metric, name in enumerate(("QWK", "F1")):
        found = [paired_difference(each[metric, :, 0], each[metric, :, 1:].mean(axis=0)) for each in drawn]
        for count, results in {1: found, 4: [average(found[n : n + 4]) for n in range(0, trials, 4)]}.items():
            errors = np.array([each.estimate for each in results]) - true[metric]
            reach = np.array([each.half_width() for each in results])
            coverage, ratio = np.mean(np.abs(errors) <= reach), reach.mean() / (1.96 * errors.std())
            print(f"{regime}, {name}, {count} sets: {coverage:.1%}, ±{100 * reach.mean():.1f}, {ratio:.2f} × ideal")
            assert coverage >= 0.93 and ratio < 2.2


def test_without_image_noise_it_is_the_paired_t_test():
    by_seed = np.array([0.02, 0.05, 0.03])
    difference, test = paired_difference(by_seed, np.zeros(9)), stats.ttest_1samp(by_seed, 0)
    assert p_values([difference], 0.01)[0][0] == pytest.approx(test.pvalue)
    assert difference.interval == pytest.approx(tuple(test.confidence_interval()))


def test_one_seed_or_no_difference_proves_nothing():
    lone = paired_difference(np.array([0.5]), np.zeros(9))
    assert lone.interval is None and average([lone, Difference(0.5, 1e-6, 2, 0, np.zeros(9))]).interval is None
    alone, same = judge_family([lone, paired_difference(np.zeros(3), np.zeros(9))], 0.01)
    assert (alone.verdict, alone.tests, same.p, same.tests) == ("cannot tell", 0, 1, 1)


def test_a_p_value_is_the_level_at_which_the_interval_reaches_zero():
    variances = [0, 1e-12, 1e-5, 4e-4]
    family = [Difference(0.02, a, n, b) for a in variances for b in variances for n in (1, 4.5) if max(a, b) > 1e-6]
    for difference, p in zip(family, p_values(family, 0.01)[0], strict=True):
        assert difference.half_width(p) == pytest.approx(0.02, rel=1e-7)


def test_without_image_noise_unpaired_seeds_get_welchs_test():
    ours, theirs = np.array([0.02, 0.05, 0.03]), np.array([0.0, 0.01, 0.012, -0.01, 0.02])
    expected = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert unpaired_difference(ours, theirs, np.zeros(9)).interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("correlation", "seed_variance"), [(0, 0), (0.8, 0), (1, 0), (1, 1e4)])
def test_the_correction_is_that_of_the_largest_of_correlated_statistics(correlation, seed_variance):
    rng = np.random.default_rng(0)

    def noise(share, resamples):
        return np.sqrt(share) * rng.normal(size=resamples) + np.sqrt(1 - share) * rng.normal(size=(10, resamples))

    family = [Difference(1, seed_variance, 4, 1, each) for each in noise(correlation, 1000)]
    corrected, level = westfall_young(family, np.array([0.01, *[0.5] * 9]))
    largest = np.abs(noise(0 if seed_variance else correlation, 100_000)).max(axis=0)
    assert corrected[0] == pytest.approx(np.mean(largest > stats.norm.isf(0.005)), rel=0.2)
    assert level == pytest.approx(2 * stats.norm.sf(np.quantile(largest, 0.95)), rel=0.2)
    assert westfall_young(family[:1], np.array([0.003]))[0] == pytest.approx([0.003])


def test_the_detectable_difference_is_found_four_times_in_five_and_the_seeds_needed_are_the_fewest():
    known = Difference(0.02, 5e-4, 4, 1e-5)
    power = stats.nct.sf(stats.t.isf(0.025, 4), 4, Difference(0, 1, 4, 0).detectable(0.05))
    assert power == pytest.approx(0.8, abs=0.02)
    needed = judge_family([known], 0.01)[0].seeds_needed(5)
    verdicts = [judge_family([Difference(0.02, 25e-4 / n, n - 1, 1e-5)], 0.01)[0].verdict for n in (needed - 1, needed)]
    assert verdicts == ["cannot tell", "better"]
    assert judge_family([Difference(0.02, 5e-4, 4, 2e-4)], 0.01)[0].seeds_needed(5) is None
    assert judge_family([Difference(0, 1e-4, 4, 1e-6)], 0.01)[0].seeds_needed(5) > 5  # they would show equivalence


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])
    assert holm([]) == [] and holm([0.9, 0.8]) == [1, 1]


def test_weighted_metrics_are_scikit_learns():
    truth, predicted = simulate(np.random.default_rng(0), 100, 0, 0.5)
    weights = bootstrap_weights(np.arange(100), 2)
    options = {"y1": truth, "y2": predicted[0, 2], "labels": range(5), "weights": "quadratic"}
    expected = [
        cohen_kappa_score(**options, sample_weight=weights[:, 1]),
        f1_score(truth, predicted[0, 2], average="macro", sample_weight=weights[:, 1]),
    ]
    assert weighted_metrics(truth, predicted[0], weights, 5)[:, 2, 1] == pytest.approx(expected)


def test_a_patients_images_are_drawn_and_halved_together():
    clusters = np.array(clusters_of(["a", "", "a", "", "b", "b"]))
    assert clusters.tolist() == [0, 1, 0, 2, 3, 3]
    for weights in (bootstrap_weights(clusters), halving_weights(clusters)):
        assert (weights[0] == weights[2]).all() and (weights[1] != weights[3]).any()


def test_optimism_is_the_luck_of_the_chosen_epoch():
    rng = np.random.default_rng(0)
    halves, estimated, actual = halving_weights(np.arange(200)), [], []
    for _ in range(60):  # thirty epochs that are all equally good
        truth, (epochs, _) = simulate(rng, 200, 0, 1, seeds=30)
        estimated.append(selection_optimism(truth, epochs, halves, 5, Rule.CODE))
        curves = weighted_metrics(truth, epochs, np.ones((200, 1)), 5)[..., 0]
        actual.append(curves[:, np.argmax(curves[0] / 2 + curves[1])] - curves.mean(axis=1))
    assert np.mean(estimated, axis=0) / np.mean(actual, axis=0) == pytest.approx([2**0.5] * 2, rel=0.2)
    steady = selection_optimism(truth, epochs[[0, 0, 0]], halves, 5, Rule.PAPER)
    assert steady == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(("truth", "predicted"), [(9, 0), (-1, 0), (0, 5)])
def test_a_grade_off_the_scale_never_reaches_the_sparse_product(truth, predicted):
    with pytest.raises(ValueError, match="outside"):
        weighted_confusions(np.array([truth]), np.array([[predicted]]), np.ones((1, 2), np.float32), 5)
