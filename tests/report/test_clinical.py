"""The clinical measures, each against scikit-learn or SciPy."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import calibration, metrics

from drbench import api
from drbench.core.fits import Chosen, Reading, Rule
from drbench.report.measures import mean_estimate
from drbench.results.measures import Cases, screen
from drbench.results.resampling import bootstrap_weights, narrowed
from drbench.results.summary import FALSE_POSITIVE_RATES
from support import command, made_up_spec, predictions, simulate_run, store_run, summary_of

EPOCHS = [2, 1, 3]
"""Of the three splits."""


def drawn(rng, patients):
    """Two eyes a patient, three epochs, and scores with ties whose scale differs by split."""
    truth = (rng.integers(5, size=patients).repeat(2) + rng.integers(-1, 2, size=2 * patients)).clip(0, 4)
    split, noisy = np.arange(2 * patients) // 2 % 3, truth + rng.normal(size=(3, 2 * patients))
    return {
        "truth": truth,
        "patient": (np.arange(2 * patients) // 2).astype(str),
        "split": split,
        "grade": noisy.round().clip(0, 4).astype(int),
        "score": noisy.round(1) + 10 * split,
        "probabilities": special.softmax(-((noisy[..., None] - np.arange(5)) ** 2), axis=2),
    }


def store_folds(store, method="corn", seed=0, without=()):
    spec = made_up_spec(method, seed=seed, protocol="cv")
    folder = store_run(store, replace(spec, description=replace(spec.description, splits=3)), [(0.5, 0.5)] * 3)
    rng = np.random.default_rng(0)
    arrays = drawn(rng, 150) | {f"select_{name}": array for name, array in drawn(rng, 90).items()}
    arrays["select_patient"] = (np.arange(180) // 6).astype(str)  # each patient selects in all three splits
    arrays["select_grade"][np.array(EPOCHS)[arrays["select_split"]] - 1, np.arange(180)] = arrays["select_truth"]
    np.savez(folder.predictions_file, **{name: array for name, array in arrays.items() if name not in without})
    folder.write_chosen(dict.fromkeys(Rule, Chosen(EPOCHS, {"qwk": 0.5, "f1": 0.5})))
    return folder


def at_chosen_epochs(folder, prefix=""):
    stored = predictions(folder)
    frame = pd.DataFrame({name: stored[prefix + name] for name in ("truth", "patient", "split")})
    at = [EPOCHS[split] - 1 for split in frame.split], frame.index
    return frame.assign(score=stored[f"{prefix}score"][at]), stored[f"{prefix}probabilities"][at]


@pytest.mark.parametrize(("unit", "grade"), list(itertools.product(["images", "patients"], [2, 3])))
def test_each_split_has_its_own_curve_and_fixes_its_threshold_on_its_selecting_images(store, unit, grade):
    folder = store_folds(store)
    found = summary_of(folder).read(Reading()).screening[f"{unit}_{grade}"]
    tested, selecting = (at_chosen_epochs(folder, prefix)[0] for prefix in ("", "select_"))
    if unit == "patients":
        tested, selecting = (each.groupby(["split", "patient"], as_index=False).max() for each in (tested, selecting))
    folds = [(fold.truth >= grade, fold.score) for _, fold in tested.groupby("split")]
    assert found.auc[0] == pytest.approx(np.mean([metrics.roc_auc_score(*fold) for fold in folds]))
    curves = [np.interp(FALSE_POSITIVE_RATES + 1e-12, *metrics.roc_curve(*fold)[:2]) for fold in folds]
    assert found.roc == pytest.approx(np.mean(curves, axis=0), abs=1e-4) and not found.points.is_optimistic
    for percent in (70, 90, 99):
        negatives = selecting[selecting.truth < grade].groupby("split").score
        cuts = negatives.agg(np.percentile, percent, method="inverted_cdf")
        sick, called = tested.truth >= grade, tested.score > tested.split.map(cuts)
        expected = metrics.recall_score(sick, called), metrics.recall_score(~sick, ~called)
        assert [estimate[0] for estimate in found.at(percent)] == pytest.approx(expected)


def test_the_intervals_are_percentiles_over_resampled_patients():
    stored = drawn(np.random.default_rng(1), 60)
    sick, scores, clusters = stored["truth"] >= 2, stored["score"][0] - 10 * stored["split"], np.arange(120) // 2
    weights = bootstrap_weights(clusters, 200)
    cases = Cases(stored["truth"], scores, *np.zeros((2, 120), int), np.arange(120))
    found = screen(cases, None, 2, np.column_stack([np.ones(120), weights]), clusters)
    called = scores > np.percentile(scores[~sick], 90, method="inverted_cdf")
    measures = [(metrics.roc_auc_score, sick, scores), (metrics.recall_score, sick, called)]
    for estimate, (measure, *data) in zip([found.auc, found.at(90)[0]], measures, strict=True):
        resampled = sorted(measure(*data, sample_weight=each) for each in weights.T)
        assert estimate[1:] == pytest.approx((resampled[5], resampled[-6]), abs=1e-5)
    false, true, _ = metrics.roc_curve(sick, scores, drop_intermediate=False)
    assert found.at(90)[0][0] == pytest.approx(true[false <= 0.1].max()) and found.points.is_optimistic


def test_more_cases_than_16_bits_count_still_give_the_right_numbers():
    rng = np.random.default_rng(0)
    truth, weights = 4 * (rng.random(70_000) < 0.02), narrowed(np.ones((70_000, 3), np.float32))
    scores = truth + rng.normal(size=70_000).round()
    found = screen(Cases(truth, scores, 0 * truth, 0 * truth, np.arange(70_000)), None, 2, weights, np.arange(70_000))
    assert found.auc == pytest.approx([metrics.roc_auc_score(truth, scores)] * 3, abs=1e-5)


def test_a_perfect_result_on_few_patients_gets_an_exact_limit_and_too_few_cases_give_nothing():
    truth, clusters = np.repeat([0, 4], [40, 10]), np.arange(50) // 2
    weights = np.column_stack([np.ones(50), bootstrap_weights(clusters)])
    cases = Cases(truth, truth * 1.0, *np.zeros((2, 50), int), np.arange(50))
    found, exact = screen(cases, None, 2, weights, clusters), stats.binomtest(5, 5).proportion_ci()
    assert found.at(90)[0] == pytest.approx((1, *exact)) and found.auc == pytest.approx((1, *exact), abs=1e-5)
    assert screen(cases, replace(cases, truth=truth + 2), 2, weights, clusters).at(90) is None
    assert screen(replace(cases, truth=truth // 2), None, 3, weights, clusters) is None


def test_the_mean_over_seeds_adds_their_noise_to_that_of_the_patients():
    values = [0.70, 0.74, 0.75]
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_estimate([(value,) * 3 for value in values])[1:] == pytest.approx(interval)
    for seeds in (1, 3):
        assert mean_estimate([(0.9, 0.7, 0.95)] * seeds) == pytest.approx((0.9, 0.7, 0.95))


def test_the_ranked_probability_score_the_calibration_error_and_the_diagram(store):
    folder = store_folds(store)
    found, (frame, probabilities) = summary_of(folder).read(Reading()).calibration, at_chosen_epochs(folder)
    briers = [metrics.brier_score_loss(frame.truth <= k, probabilities[:, : k + 1].sum(1).clip(0, 1)) for k in range(4)]
    assert found.ranked_probability_score[0] == pytest.approx(np.mean(briers), rel=1e-5)
    right, sure = calibration.calibration_curve(probabilities.argmax(1) == frame.truth, probabilities.max(1), n_bins=10)
    images, hits, expected = np.array([each for each in found.bins if each[0]]).T
    assert hits / images == pytest.approx(right) and expected / images == pytest.approx(sure, abs=1e-3)
    assert found.error[0] == pytest.approx(np.average(abs(right - sure), weights=images), rel=1e-5)
    assert all(low < value < high for value, low, high in (found.error, found.ranked_probability_score))


def test_runs_csv_has_gdrbenchs_auc_where_there_are_probabilities_and_the_scores_for_all(store):
    frame, probabilities = at_chosen_epochs(store_folds(store))
    store_folds(store, "mse", without=["probabilities"])
    logits = store_folds(store, "logits")
    np.savez(logits.predictions_file, **{**predictions(logits), "probabilities": np.ones((3, 300, 5))})
    runs, folds = api.load_results(store.path).set_index("method"), [fold for _, fold in frame.groupby("split")]
    ovo = [metrics.roc_auc_score(fold.truth, probabilities[fold.index], multi_class="ovo") for fold in folds]
    assert runs.auc["corn"] == pytest.approx(np.mean(ovo)) and runs.auc[["mse", "logits"]].isna().all()
    pairs = [fold[fold.truth.isin(pair)] for fold in folds for pair in itertools.combinations(range(5), 2)]
    by_score = np.mean([metrics.roc_auc_score(pair.truth, pair.score) for pair in pairs])
    assert list(runs.score_auc) == pytest.approx([by_score] * 3) and set(runs.reported_images) == {300}
    grades = predictions(logits)["grade"][[EPOCHS[split] - 1 for split in frame.split], frame.index]
    assert runs.accuracy["mse"] == pytest.approx(metrics.accuracy_score(frame.truth, grades))


def test_the_report_follows_the_specificity_and_marks_what_is_optimistic(store, tmp_path):
    found = summary_of(store_folds(store)).read(Reading()).screening
    store_folds(store, "mse", without=["probabilities"])
    simulate_run(store, made_up_spec())
    flags = ("report", "--results", store.path, "--out", tmp_path, "--no-umap")
    command(*flags, "--specificity", 80, "--as-published", figures=True)
    tables = {path.stem: path.read_text() for path in tmp_path.glob("tables/*.md")}
    assert "optimistic)" in tables["screening-paper"] and "ptimistic" not in tables["screening-paper-cv"]
    assert "screening-patients-paper" not in tables and "| MSE† | – | – |" in tables["calibration-paper-cv"]
    table = pd.read_csv(tmp_path / "tables/screening-patients-paper-cv.csv")
    shown = [table[f"Grade 3 or more Sensitivity{end}"][1] / 100 for end in ("", " low", " high")]
    assert shown == pytest.approx(found["patients_3"].at(80)[0]) and "80% specificity" in table.caption[0]
    figures = {path.stem.removesuffix("-vit-b16") for path in tmp_path.glob("figures/r*.pdf")}
    assert {name for name in figures if name.startswith(("roc", "rel"))} == {
        "roc-paper",
        "roc-paper-cv",
        "roc-patients-paper-cv",
        "reliability-paper-cv",
    }
    command(*flags)
    assert "ptimistic" not in (tmp_path / "tables/screening-paper.md").read_text()
    assert "from 70 to 99, not 100" in command(*flags, "--specificity", 100, status=2)
    (study := tmp_path / "study.toml").write_text('datasets = "aptos"\n[report]\nspecificity = 9')
    assert "not 9." in command(*flags, "--study", study, status=2)
