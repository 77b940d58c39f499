from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError
from scipy.special import softmax
from sklearn.metrics import cohen_kappa_score

from drbench.core.conformal import conformal_limit, nonconformity, ranges
from drbench.core.fits import Reading
from drbench.results.readings import read
from drbench.results.referral import refer
from drbench.results.summary import REFERRED, Referral
from support import made_up_spec, report_on, simulate_run, summary_of


def images(truth, scores, splits=None):
    grades = np.clip(np.round(scores), 0, 4).astype(int)
    splits = np.zeros(len(truth), int) if splits is None else np.array(splits)
    return SimpleNamespace(
        truth=np.array(truth), grades=grades, scores=np.array(scores), probabilities=None, splits=splits
    )


def simulated(rng, sizes, has_probabilities):
    """Twenty epochs of a grader whose errors are mostly the image's, and whose probabilities are too sure."""
    stored = {}
    for prefix, size in sizes.items():
        truth = rng.choice(5, size, p=[0.4, 0.15, 0.25, 0.1, 0.1])
        scores = 0.3 + 0.8 * truth + 0.6 * rng.normal(size=size) + 0.2 * rng.normal(size=(20, size))
        own = {"truth": truth, "patient": np.full(size, ""), "group": np.arange(size), "score": scores}
        own["grade"] = scores.round().clip(0, 4).astype(int)
        if has_probabilities:
            sharpness = rng.uniform(1, 8, (size, 1))
            own["probabilities"] = softmax(-sharpness * (scores[..., None] - np.arange(5)) ** 2, axis=-1)
        stored |= {prefix + name: array for name, array in own.items()}
    return stored


@pytest.mark.parametrize("has_probabilities", [False, True], ids=["score", "probabilities"])
@pytest.mark.parametrize("sizes", [{"": 200, "select_": 60}, {"": 100}], ids=["separate", "cross-fitted"])
def test_ninety_percent_sets_cover_at_least_88_percent(sizes, has_probabilities):
    """The images that calibrate have also chosen the epoch, as in a real run. docs/clinical.md gives the figures."""
    rng = np.random.default_rng(0)
    found = [refer(read(simulated(rng, sizes, has_probabilities), Reading(), 5)[0], 5) for _ in range(200)]
    coverage, size = np.mean([(each.coverage, each.size) for each in found], axis=0)
    print(f"Coverage {coverage:.1%}, mean size {size:.2f}")
    assert 0.88 <= coverage <= 0.92 and size < 2.6


@pytest.mark.parametrize(("count", "level", "rank"), [(9, 0.9, 9), (10, 0.9, 10), (19, 0.9, 18), (99, 0.07, 7)])
def test_the_limit_has_the_finite_sample_correction(count, level, rank):
    values, truth = np.arange(count, 0.0, -1)[:, None], np.zeros(count, int)
    assert conformal_limit(values, truth, level) == rank
    assert conformal_limit(values[:8], truth[:8], 0.9) == np.inf


@pytest.mark.parametrize("has_probabilities", [False, True])
def test_a_range_has_no_gap_and_holds_the_predicted_grade_however_unlikely(has_probabilities):
    rng = np.random.default_rng(0)
    grades, probabilities = rng.integers(5, size=300), rng.dirichlet([0.2] * 5, 300) if has_probabilities else None
    values = nonconformity(grades, rng.normal(2, 3, 300), probabilities, 5)
    for limit in (-np.inf, -0.5, -0.01, 0.7, np.inf):
        lowest, highest = ranges(values, limit)
        assert ((lowest <= grades) & (grades <= highest)).all()
        assert ((values <= limit).sum(axis=1) == highest - lowest + 1).all()


def test_each_split_is_calibrated_on_its_own_validation_images():
    validation = images([2] * 18, [2.1] * 9 + [3.2] * 9, [0] * 9 + [1] * 9)
    test = images([1, 2, 1, 4], [2.1] * 4, [0, 0, 1, 1])  # the ranges are 2 to 2, and 1 to 3
    found = refer(SimpleNamespace(test=test, validation=validation), 5)
    assert (found.coverage, found.coverage_by_grade, found.size) == (0.5, {1: 0.5, 2: 1, 4: 0}, 2)
    assert refer(SimpleNamespace(test=test, validation=None), 5) is None


def test_the_scores_nearest_to_another_grade_are_referred_first_and_ties_alike():
    rng = np.random.default_rng(0)
    truth = np.sort(rng.integers(5, size=200))
    test = images(truth, (truth + rng.normal(0, 0.6, 200)).clip(0.01, 3.99))
    order = np.abs(test.scores - test.grades).argsort()
    kept = (order[: 200 - 2 * percent] for percent in REFERRED)
    expected = [cohen_kappa_score(truth[each], test.grades[each], weights="quadratic") for each in kept]
    assert refer(SimpleNamespace(test=test, validation=test), 5).qwk == pytest.approx(expected, abs=1e-4)
    tied = images(truth, test.grades)
    assert refer(SimpleNamespace(test=tied, validation=tied), 5).qwk == pytest.approx([expected[0]] * 11, abs=1e-4)


@pytest.mark.parametrize("fault", [{"coverage": 1.5}, {"coverage_by_grade": {0: -1}}, {"size": 0.5}, {"qwk": [0.5]}])
def test_a_pack_cannot_hold_impossible_values(fault):
    sound = {"coverage": 0.9, "coverage_by_grade": {0: 1}, "size": 2, "qwk": [0.5] * len(REFERRED)}
    TypeAdapter(Referral).validate_python(sound)
    with pytest.raises(ValidationError):
        TypeAdapter(Referral).validate_python(sound | fault)


def test_the_report_shows_that_a_worse_method_needs_wider_ranges(store, tmp_path):
    folders = [simulate_run(store, made_up_spec(name), noise=noise) for name, noise in (("mse", 1.2), ("corn", 0.5))]
    [chapter] = report_on(store, tmp_path / "out", figures=True).chapters
    [table] = [each for each in chapter.tables if each.name == "sets-paper"]
    worse, better = ([entry.numbers[""] for entry in row.entries] for row in table.rows)
    assert worse[0] > better[0] + 0.5 and 85 < worse[1] < 95 and 85 < better[1] < 95
    stored = summary_of(folders[0]).read(Reading()).referral
    assert worse[-3:] == pytest.approx([100 * stored.qwk[REFERRED.index(share)] for share in (0, 10, 20)])
    assert (tmp_path / "out/figures/referral-paper-vit-b16.png").exists()
