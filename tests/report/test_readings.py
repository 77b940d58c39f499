"""Any reading can be had from stored predictions, and the default one is unbiased."""

import io
import json
import lzma
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from drbench import api
from drbench.core.decoders import fit_cuts, grades_by
from drbench.core.fits import PACKED_READINGS, Reading, Rule
from drbench.errors import InputError
from drbench.metrics import qwk
from drbench.results.archives import Packed, read_packed
from drbench.results.evidence import Examiner
from drbench.results.readings import read
from drbench.results.store import Store
from drbench.results.summarising import stored_predictions
from drbench_datasets.protocols import make_splits, seen_images
from support import (
    EXAMPLE,
    FROZEN,
    SMALL,
    command,
    dataset_of,
    made_up_spec,
    mirrored,
    predictions,
    simulate_run,
    store_predictions,
    summary_of,
    train_here,
)


def table_1(store, out, *flags, name="paper"):
    command("report", "--results", store.path, "--out", out, "--no-umap", *flags)
    return (out / f"tables/table1-{name}.md").read_text()


def rewrite(folder, without=(), **arrays):
    kept = {name: array for name, array in predictions(folder).items() if name not in without}
    np.savez(folder.predictions_file, **kept | arrays)
    return folder


def with_probabilities(folder):
    distances = predictions(folder)["score"][..., None] - np.arange(5)
    return rewrite(folder, probabilities=special.softmax(np.log([5, 1, 3, 1, 1]) - distances**2, axis=2))


@given(st.integers(0, 10_000))
def test_rescaled_rounds_the_score_once_it_has_the_grades_mean_and_deviation(seed):
    rng = np.random.default_rng(seed)
    truth, scores = rng.integers(5, size=40), rng.normal(7, 0.3, (2, 40)).astype(np.float32)
    expected = (stats.zscore(scores.astype(float), axis=1) * truth.std() + truth.mean()).round().clip(0, 4)
    assert np.array_equal(grades_by(fit_cuts("rescaled", scores, truth, 5), scores), expected)


@pytest.mark.parametrize(("truth", "scores"), [([0, 3, 3], [0.1, 0.1, 0.1]), ([2, 2, 2], [0, 1, 9])])
def test_without_a_spread_rescaled_gives_the_mean_grade(truth, scores):
    cuts = fit_cuts("rescaled", np.array(scores, np.float32), np.array(truth), 5)
    assert grades_by(cuts, np.array([-5, 0.1, 20])).tolist() == [2, 2, 2]


@pytest.mark.parametrize("decode", ["native", "rescaled", "thresholds"])
def test_no_images_own_grade_changes_what_is_predicted_for_it(decode):
    rng = np.random.default_rng(0)
    truth, scores = rng.integers(5, size=40), rng.normal(2, 1, (12, 40)).astype(np.float32)
    stored = {"truth": truth, "score": scores, "grade": scores.round().clip(0, 4), "group": np.arange(40) // 2}

    def graded(truth, **options):
        return np.array(
            [each.test.grades for each in read(stored | {"truth": truth}, Reading(decode=decode, **options), 5)]
        )

    changed = {patient: np.where(stored["group"] == patient, 4 - truth, truth) for patient in range(0, 20, 3)}
    for patient, other in changed.items():
        own = stored["group"] == patient
        assert np.array_equal(graded(truth)[:, own], graded(other)[:, own])
    assert (graded(truth) != graded(4 - truth)).any()  # the other images' grades do


def test_guessing_anew_in_each_epoch_earns_nothing_by_default(store):
    rng = np.random.default_rng(0)
    truth = rng.integers(5, size=103)
    for seed in range(10):
        store_predictions(store, made_up_spec(seed=seed), truth, rng.uniform(-0.5, 4.5, (60, 103)).astype(np.float32))
    assert abs(api.load_results(store.path).qwk.mean()) < 0.05
    assert api.load_results(store.path, as_published=True).qwk.mean() > 0.15


@pytest.mark.parametrize("decode", ["native", "rescaled"])
def test_a_difference_is_that_of_the_tables_means(store, decode):
    for seed in range(2):
        simulate_run(store, made_up_spec(seed=seed))
        simulate_run(store, made_up_spec("corn", seed=seed), noise=0.6)
    means = api.load_results(store.path, decode=decode).groupby("method")[["qwk", "f1", "mae", "accuracy"]].mean()
    found = api.compare(store.path, decode=decode).query("dataset == 'all'").set_index("metric").difference
    assert found.to_dict() == pytest.approx((means.loc["corn"] - means.loc["mse"]).to_dict())


def test_spearman_is_scipys(store):
    stored = predictions(simulate_run(store, made_up_spec(), epochs=1))
    expected = stats.spearmanr(stored["truth"], stored["score"][0]).statistic
    assert api.load_results(store.path).spearman.item() == pytest.approx(expected)


@pytest.mark.parametrize("decode", ["argmax", "median", "mean", "rescaled", "thresholds"])
def test_reading_a_run_with_a_decoder_equals_training_it_with_that_decoder(places, decode):
    [plain], [trained] = (
        train_here(places, "corn", *FROZEN, "epochs=4", "lr=0.01", *more, protocol="cv")
        for more in ((), (f"decode={decode}",))
    )
    [division] = read(predictions(plain), Reading(decode=decode), 5)
    assert division.epochs == trained.chosen().epochs
    assert qwk(division.test.truth, division.test.grades) == pytest.approx(trained.chosen().metrics["qwk"])
    frame = api.predictions(plain.run_id[:8], places.store.path, decode=decode)
    assert qwk(frame.truth, frame.grade) == pytest.approx(trained.chosen().metrics["qwk"])
    assert list(frame.columns[:5]) == ["image", "truth", "grade", "score", "p0"] and frame.image.is_unique


def test_two_plugins_that_differ_only_in_their_decoder_have_no_shared_difference(places, tmp_path):
    (plugin := tmp_path / "two.py").write_text(
        f"{EXAMPLE}\n\nfrom dataclasses import replace\n\n\n"
        "class Shifted(next(each for each in Method.__subclasses__() if each.__module__ == __name__)):\n"
        "    name = 'shifted'\n\n"
        "    def predict(self, features):\n"
        "        own = super().predict(features)\n"
        "        return replace(own, grade=(own.grade + 2).clamp(max=4))\n"
    )
    where = ("--data", places.root.path, "--results", places.store.path, "--plugin", plugin)
    command("run", "--methods", "mine,shifted", "--datasets", "aptos", *SMALL, "--seeds", "0,1", *where)
    found = api.compare(places.store.path, "mine")
    assert (found.shared_difference == 0).all() and found.difference.abs().max() > 0.05


def test_a_method_without_probabilities_keeps_its_grades_and_is_marked(store, tmp_path):
    simulate_run(store, made_up_spec())
    with_probabilities(simulate_run(store, made_up_spec("corn")))
    native, argmax = (api.load_results(store.path, decode=each).set_index("method") for each in ("native", "argmax"))
    assert argmax.decode.to_dict() == {"corn": "argmax", "mse": "native"}
    assert (native.qwk == argmax.qwk).to_dict() == {"corn": False, "mse": True}
    text = table_1(store, tmp_path / "out", "--decode", "argmax")
    assert "MSE† (own grades)" in text and "CORN† |" in text
    assert "rescaled" in command("report", "--results", store.path, "--decode", "best", status=2)


def test_a_test_image_is_seen_through_its_copy_or_its_patient():
    rows = [(0, "train", "a", "1"), (0, "train", None, "2"), (0, "crossval", "a", "3"), (0, "crossval", None, "2")]
    dataset = dataset_of([*rows, (0, "crossval", None, "4"), (0, "crossval", "b", "4")])
    assert seen_images(dataset, make_splits(dataset, "paper", 0)[0]) == [True, True, False, False]


@pytest.mark.parametrize("protocol", ["paper", "holdout", "dg"])
def test_copies_of_training_images_are_left_out_and_counted_also_for_a_run_that_did_not_record_them(
    places, tmp_path, protocol
):
    source = "DDR" if protocol == "dg" else "APTOS"
    originals, copies = (
        sorted(places.root.images.glob(each)) for each in (f"{source}/*/train-*", "APTOS/*/crossval-*")
    )
    for original, copy in zip(originals[:3], copies, strict=False):
        shutil.copy(original, copy)
    [folder, *_] = train_here(places, "mse", *FROZEN, protocol=protocol, datasets="aptos,ddr")
    store, total = places.store, len(predictions(folder)["truth"])
    name = "smoke" if protocol == "paper" else f"smoke-{protocol}"

    def row(**options):
        return api.load_results(store.path, **options).set_index("run_id").loc[folder.run_id]

    scored, expected = api.predictions(folder.run_id, store.path, select="last"), row(select="last")
    assert len(scored) == total - 3 and not {f"APTOS/{c.parent.name}/{c.name}" for c in copies[:3]} & {*scored.image}
    assert (expected.left_out_images, expected.qwk) == (3, pytest.approx(qwk(scored.truth, scored.grade)))
    assert (row(as_published=True).left_out_images, row(as_published=True).qwk) == (0, folder.chosen().metrics["qwk"])
    assert f"left out: 3 of {total} in APTOS" in table_1(store, tmp_path / "out", name=name)

    rewrite(folder, without=["seen"])
    places.root.path.rename(tmp_path / "moved")
    assert pd.isna(row().left_out_images) and "(not re-read)" in table_1(store, tmp_path / "out", name=name)
    assert "not re-read" not in table_1(store, tmp_path / "out", "--as-published", name=name)
    (tmp_path / "moved").rename(places.root.path)
    assert row(select="last").qwk == expected.qwk and row().left_out_images == 3
    places.root.path.rename(tmp_path / "moved")  # a further reading must not pass for one that leaves them out
    assert row(decode="thresholds").decode == "native"


def test_mlflow_and_status_have_the_unbiased_numbers_and_mlflow_the_published_ones_too(store):
    folder = simulate_run(store, made_up_spec(), epochs=30, images=60)
    unbiased, published = api.load_results(store.path).qwk.item(), folder.chosen().metrics["qwk"]
    [run] = mirrored(store)[1]
    assert (run.data.metrics["qwk"], run.data.metrics["qwk_as_published"]) == (unbiased, published)
    assert json.loads(command("status", "--results", store.path, "--json"))[0]["qwk"] == unbiased < published
    rewrite(folder, seen=predictions(folder)["truth"] == 4)  # a lower value replaces the one that was logged
    assert mirrored(store)[1][0].data.metrics["qwk"] == api.load_results(store.path).qwk.item() < unbiased


@pytest.fixture
def packs(places, tmp_path):
    """A run's own results, and those unpacked from a plain pack and from one with predictions."""
    train_here(places, "corn", *FROZEN, "epochs=4", "lr=0.01", protocol="cv")
    for name, flags in {"plain": (), "full": ("--predictions",)}.items():
        command("pack", "--results", places.store.path, "--out", tmp_path / f"{name}-pack", *flags)
        command("unpack", tmp_path / f"{name}-pack", "--results", tmp_path / name)
    return places.store, Store(tmp_path / "plain"), Store(tmp_path / "full")


def arrays_in(archive):
    return dict(np.load(io.BytesIO(lzma.decompress(archive.read_bytes()))))


def test_a_pack_has_the_shared_reading_and_with_predictions_any_other(packs, tmp_path):
    own, plain, full = packs

    def kappa(store, decode, select="paper"):
        return api.load_results(store.path, select, decode=decode).qwk.item()

    assert kappa(plain, "rescaled") == kappa(own, "rescaled") != kappa(own, "native")
    assert [file.suffix for file in (tmp_path / "plain-pack").iterdir()] == [".json"]
    assert "(own grades)" in table_1(plain, tmp_path / "out", "--decode", "mean", name="smoke-cv")
    assert kappa(full, "mean", "last") == pytest.approx(kappa(own, "mean", "last")) != kappa(own, "native", "last")
    assert "not chosen anew" in table_1(full, tmp_path / "out", "--decode", "mean", name="smoke-cv")
    [archive] = (tmp_path / "full-pack").iterdir()
    arrays = arrays_in(archive)
    assert all(array.dtype.kind in "biuf" for array in arrays.values())
    with pytest.raises(InputError, match="pack"):
        api.predictions(archive.name[:16], full.path)

    damaged = [{"grade": arrays["grade"][:, ::-1]}, {"truth": arrays["truth"] + 9}, {"score": arrays["score"][:, :5]}]
    damaged.append({"paper": arrays["paper"] + 9})
    for change, save in [*((each, np.savez) for each in damaged), ({}, np.savez_compressed)]:
        save(buffer := io.BytesIO(), **arrays | change)
        archive.write_bytes(lzma.compress(buffer.getvalue()))
        assert archive.name in command("unpack", archive.parent, "--results", tmp_path / "refused", status=2)
    archive.write_bytes(b"text")
    assert archive.name in command("unpack", archive.parent, "--results", tmp_path / "refused", status=2)
    assert not (tmp_path / "refused/runs").exists()


@pytest.mark.parametrize("seen", [0, 30])
def test_an_archive_is_smaller_than_the_summary_alone_and_gives_the_same_numbers(store, tmp_path, seen):
    folder = with_probabilities(simulate_run(store, made_up_spec(protocol="holdout"), epochs=20))
    stored = predictions(folder)
    validation = {f"select_{name}": stored[name][:, 120:] for name in ("grade", "score", "probabilities")}
    rewrite(folder, seen=np.arange(200) < seen, select_truth=stored["truth"][120:], **validation)
    sizes = []
    for flags in ([], ["--predictions"]):
        command("pack", "--results", store.path, "--out", tmp_path / "pack", *flags)
        sizes += [file.stat().st_size for file in (tmp_path / "pack").iterdir()]
    assert "1 there already" in command("pack", "--results", store.path, "--out", tmp_path / "pack")
    command("pack", "--results", store.path, "--out", tmp_path / "new", "--predictions")
    [file] = (tmp_path / "new").iterdir()
    assert len(sizes) == 2 and file.stat().st_size < sizes[0] / 4

    own, (packed, _) = summary_of(folder), read_packed(file, PACKED_READINGS)
    for reading in PACKED_READINGS:
        ours, theirs = own.read(reading), packed.read(reading)
        assert theirs.keeps_epochs == (reading.rule is not Rule.PAPER and reading.decode != "native")
        if not theirs.keeps_epochs:
            assert np.array_equal(ours.resampled, theirs.resampled) and ours.tested == theirs.tested
            assert theirs.measures == pytest.approx(ours.measures, abs=0 if reading.rule is Rule.PAPER else 0.01)
    medians = (api.load_results(each, "last", decode="median").qwk.item() for each in (store.path, file.parent))
    assert len({*medians}) == 1


def test_a_summary_does_not_depend_on_what_was_read_before(store):
    folder = with_probabilities(simulate_run(store, made_up_spec()))
    api.load_results(store.path, Rule.LAST, decode="median")
    after = summary_of(folder).to_text()
    folder.summary_file.unlink()
    shutil.copytree(folder.path, copy := store.path.parent / "other/runs" / folder.run_id)
    assert summary_of(Store(copy.parents[1]).folder(folder.run_id)).to_text() == after


def test_a_report_of_ones_own_methods_asks_for_nothing_of_the_paper(store, tmp_path):
    for method in ("mse", "ce", "dodr", "mine"):
        for seed in range(3):
            simulate_run(store, made_up_spec(method, seed=seed), images=40, epochs=2)
    said = command("report", "--results", store.path, "--out", tmp_path, "--no-umap", with_notes=True)
    assert "bench run" not in said and "dodr-no" not in (tmp_path / "index.html").read_text()


def test_rows_that_were_scored_on_different_images_get_no_verdict(store):
    for seed in range(2):
        rewrite(simulate_run(store, made_up_spec(seed=seed)), seen=np.arange(200) < 50)
        rewrite(simulate_run(store, made_up_spec("corn", seed=seed)), without=["seen"])
    assert api.compare(store.path).empty and not api.compare(store.path, as_published=True).empty


@pytest.mark.parametrize("protocol", ["paper", "holdout"])
def test_packing_again_lifts_the_mark(store, tmp_path, protocol):
    folder = rewrite(simulate_run(store, made_up_spec(protocol=protocol)), without=["seen"])
    for seen in (None, 0):
        command("pack", "--results", store.path, "--out", tmp_path / "pack")
        assert json.loads((tmp_path / f"pack/{folder.run_id}.json").read_text())["seen_images"] == seen
        rewrite(folder, seen=np.zeros(200, bool))


def test_packed_predictions_give_no_reading_that_they_cannot_stand_for(store, tmp_path):
    folder = simulate_run(store, made_up_spec(), epochs=20)

    def unpacked(name, **options):
        command("unpack", tmp_path / "pack", "--results", tmp_path / name)
        return api.load_results(tmp_path / name, **options).iloc[0]

    command("pack", "--results", store.path, "--out", tmp_path / "pack", "--predictions")
    assert unpacked("first", decode="argmax").qwk == api.load_results(store.path).qwk.item()
    assert unpacked("first", decode="thresholds", as_published=True).decode == "native"
    stale = read_packed(archive := tmp_path / f"pack/{folder.run_id}.npz.xz").arrays
    rewrite(folder, seen=np.arange(200) < 50)
    command("pack", "--results", store.path, "--out", tmp_path / "pack")
    assert unpacked("second", decode="thresholds")[["decode", "left_out_images"]].tolist() == ["thresholds", 50]
    Packed(read_packed(archive).run, stale).write(archive.parent)
    assert unpacked("third", decode="thresholds").decode == "native"


def test_a_folders_own_reading_is_not_replaced_by_the_servers_summary(store, monkeypatch):
    simulate_run(store, made_up_spec())
    mirrored(store)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store.path / 'mlflow.db'}")
    assert api.load_results(store.path, decode="thresholds").decode.item() == "thresholds"


def test_rules_that_choose_the_same_epochs_are_measured_once_and_get_what_each_would_alone(store):
    truth = np.arange(100) % 5
    scores = truth + np.outer([2, 0.2, 1], np.random.default_rng(0).normal(size=100))
    folder = store_predictions(store, made_up_spec(), truth, scores)
    stored, run = stored_predictions(folder), summary_of(folder)
    examiner = Examiner(stored, folder.spec)
    together = {each.key: examiner.evidence(each) for each in PACKED_READINGS}
    alone = {each.key: Examiner(stored, folder.spec).evidence(each) for each in PACKED_READINGS}
    assert replace(run, evidence=together).to_text() == replace(run, evidence=alone).to_text()
    assert together["paper"].resampled is together["code"].resampled is not together["last"].resampled


def test_a_row_whose_test_images_were_all_seen_is_marked_leaked(store, tmp_path):
    rewrite(simulate_run(store, made_up_spec(), images=50), seen=np.ones(50, bool))
    simulate_run(store, made_up_spec("corn"), images=50)
    table = table_1(store, tmp_path)
    assert "MSE† (leaked)" in table and "CORN† |" in table and "every test image" in table and "re-read" not in table
