import numpy as np
import pandas as pd
import pytest
from scipy import stats

from drbench import api
from drbench.core.fits import Reading
from drbench.errors import InputError
from drbench.report.statistics import Difference, judge_family, p_values, paired_difference
from drbench.results.measures import measures
from drbench.results.readings import read
from support import command, made_up_spec, predictions, report_on, simulate_run, store_predictions, store_run


def overall(frame, metric="qwk"):
    return frame[(frame.dataset == "all") & (frame.metric == metric)].set_index("method")


def test_guessing_anew_in_each_epoch_wins_the_published_table_1_and_no_verdict(store, tmp_path):
    rng = np.random.default_rng(0)
    truth = rng.integers(5, size=103)
    for seed in range(10):
        store_predictions(store, made_up_spec("mse", seed=seed), truth, rng.integers(5, size=(1, 103)).repeat(100, 0))
        store_predictions(store, made_up_spec("restless", seed=seed), truth, rng.integers(5, size=(100, 103)))
    means, found = api.load_results(store.path).groupby("method").qwk.mean(), api.compare(store.path)
    assert overall(found).difference.item() == pytest.approx(means["restless"] - means["mse"], abs=1e-6)
    assert set(found.verdict) == {"cannot tell"} and found.cross_fitted.all() and abs(means["restless"]) < 0.05
    for as_published in (False, True):
        [chapter] = report_on(store, tmp_path, as_published=as_published).chapters
        assert ("not those of the table" in (tmp_path / "tables/differences-paper.md").read_text()) == as_published
        assert ("biases the means" in " ".join(chapter.findings)) == as_published
    published = pd.read_csv(tmp_path / "runs.csv").groupby("method").qwk.mean()
    assert published["restless"] - published["mse"] > 0.12
    assert set(pd.read_csv(tmp_path / "comparisons.csv").verdict) == {"cannot tell"}
    last = api.load_results(store.path, "last").groupby("method").qwk.mean()
    assert overall(api.compare(store.path, select="last")).difference.item() == pytest.approx(last.diff().iloc[1])


def test_no_patients_own_grades_choose_their_epoch():
    rng, clusters = np.random.default_rng(0), np.arange(60) // 3
    truth, by_epoch = rng.integers(5, size=60), rng.integers(5, size=(40, 60))

    def graded(truth, group=clusters):
        return read({"truth": truth, "grade": by_epoch, "score": by_epoch, "group": group}, Reading(), 5)[0].test

    before = graded(truth)
    own = before.splits == 0
    assert (before.splits[::3].repeat(3) == before.splits).all() and own.sum() == 12
    after = graded(np.where(own, 4, truth))
    assert (before.grades[own] == after.grades[own]).all() and (before.grades != after.grades).any()
    assert (graded(truth, 0 * clusters).grades == by_epoch[-1]).all()


@pytest.mark.parametrize("margin", [0.002, 0.01, 0.05])
def test_without_image_noise_equivalence_is_two_one_sided_t_tests(margin):
    by_seed = np.array([0.001, 0.006, -0.002, 0.008])
    sides = (
        stats.ttest_1samp(by_seed, -margin, alternative="greater"),
        stats.ttest_1samp(by_seed, margin, alternative="less"),
    )
    assert p_values([paired_difference(by_seed, np.zeros(9))], margin)[1][0] == pytest.approx(
        max(s.pvalue for s in sides)
    )


def test_better_and_worse_come_first_and_each_question_has_its_own_correction():
    def known(estimate, deviation):
        return Difference(estimate, 0, 4, deviation**2)

    family = [
        known(0.005, 0.001),
        known(-0.05, 0.01),
        known(0, 0.002),
        known(0, 0.0055),
        known(0, 0),
        Difference(1, 0, 0, 0),
    ]
    judged = judge_family(family, margin=0.01)
    assert [(each.verdict, each.within_margin) for each in judged] == [
        ("better", True),
        ("worse", False),
        ("equivalent", True),
        ("cannot tell", False),
        ("equivalent", True),
        ("cannot tell", False),
    ]
    assert judged[3].p_equivalence == pytest.approx(2 * stats.norm.sf(0.01 / 0.0055))
    assert judge_family([family[3], family[5]], margin=0.01)[0].verdict == "equivalent"


def test_the_file_and_the_api_agree_and_a_dataset_with_one_seed_is_left_out_aloud(store, tmp_path):
    for dataset, seeds in {"aptos": 3, "ddr": 3, "idrid": 1}.items():
        for seed in range(seeds):
            for method, noise in {"mse": 0.8, "corn": 0.8, "dodr": 0.4}.items():
                simulate_run(store, made_up_spec(method, dataset, seed), noise=noise, images=1000)
    said = command("report", "--results", store.path, "--out", tmp_path, "--no-umap", "--margin", 8)
    assert "the average leaves out IDRiD for CORN†" in " ".join(said.split())
    written, frame = pd.read_csv(tmp_path / "comparisons.csv"), api.compare(store.path, margin=8)
    columns = ["method", "baseline", "backbone", "profile", "protocol", "dataset", "metric", "difference", "low"]
    assert list(written)[:12] == [*columns, "high", "p", "verdict"] and list(frame) == list(written)
    pd.testing.assert_frame_equal(frame.iloc[:, :19], written.iloc[:, :19], check_dtype=False)
    average = overall(frame)
    assert average.verdict.to_dict() == {"corn": "equivalent", "dodr": "better"} and average.p["dodr"] < 1e-3
    assert set(average.left_out) == {"idrid"} and frame[frame.dataset == "idrid"].p.isna().all()
    both = frame.query("metric == 'qwk' and dataset in ('aptos', 'ddr')").groupby("method").difference.mean()
    assert list(average.difference) == pytest.approx(list(both))
    reach = np.hypot(average.half_width_seeds, average.half_width_images)
    assert list(average.high - average.difference) == pytest.approx(list(reach))
    assert overall(api.compare(store.path, margin=0.1)).verdict["corn"] == "cannot tell"
    parts = pd.read_csv(tmp_path / "tables/uncertainty-paper.csv").query("section == 'Average'")
    assert list(parts["QWK Seeds"]) == pytest.approx(list(100 * average.half_width_seeds))


@pytest.mark.parametrize("margin", [0, -1, float("nan"), 100, "1"])
def test_a_margin_that_means_nothing_is_refused(store, margin):
    with pytest.raises(InputError, match="--margin"):
        api.compare(store.path, margin=margin)


def test_with_nothing_to_compare_the_file_has_only_its_header(store, tmp_path):
    simulate_run(store, made_up_spec())
    report_on(store, tmp_path)
    assert pd.read_csv(tmp_path / "comparisons.csv").empty and "verdict" in api.compare(store.path)


def test_new_patients_renew_a_summary_and_runs_that_disagree_on_them_are_named(store, tmp_path, caplog):
    rng = np.random.default_rng(0)
    truth, grades = rng.integers(5, size=50).repeat(8), rng.integers(5, size=(2, 1, 50)).repeat(8, axis=2)
    for method, own in zip(("mse", "corn"), grades, strict=True):
        for seed in range(2):
            store_predictions(store, made_up_spec(method, seed=seed), truth, own)
    unclustered, warned = overall(api.compare(store.path)).half_width_images.item(), []
    for folder in store.folders():
        np.savez(folder.predictions_file, **{**predictions(folder), "patient": (np.arange(400) // 8).astype(str)})
        warned.append("disagree on which" in " ".join(report_on(store, tmp_path).chapters[0].warnings))
        caplog.clear()
        api.compare(store.path)
        assert ("unreliable" in caplog.text) == warned[-1]
    assert warned == [True, True, True, False]
    assert overall(api.compare(store.path)).half_width_images.item() > 2 * unclustered


def test_the_folds_aucs_are_averaged_whatever_their_scales():
    truth, splits = np.tile(np.arange(5), 4), np.arange(20) // 10
    assert measures(truth, truth, truth + 100.0 * splits, 5, splits)["auc"] == 1


def test_a_sweep_marks_what_is_best_on_the_selecting_images(store, tmp_path):
    for overrides, (selecting, reported) in [({}, (0.5, 0.9)), ({"lambda": 2.0}, (0.6, 0.3))]:
        metrics = {"select_qwk": selecting, "select_f1": selecting, "qwk": reported, "f1": reported}
        store_run(store, made_up_spec("dodr", overrides=overrides, protocol="holdout"), [metrics])
    report_on(store, tmp_path)
    table = (tmp_path / "tables/sweeps-paper-holdout.md").read_text()
    assert (
        table.count("30.0 (n=1; chosen)") == 2
        and table.count("**") == 2
        and "| 90.0" in table
        and "on the validation images" in table
    )
