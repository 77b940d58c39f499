"""Runs of several fits: cross-validation and tuning."""

import shutil

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, f1_score

from drbench.api import load_results, load_run
from drbench.core.fits import Rule, choose_epoch, chosen_fits
from drbench.errors import InputError
from drbench.inference.evaluation import evaluate
from drbench.inference.model import TrainedModel
from drbench.results.folder import State
from drbench.training.saving import FitSaver
from drbench.training.worker import work
from drbench_datasets import protocols
from drbench_datasets.cards import Card, Entry
from drbench_datasets.dataset import load_dataset
from drbench_datasets.errors import DataError
from drbench_datasets.files import digest_of
from drbench_datasets.images import save
from drbench_datasets.prepare import draw_fundus
from support import FROZEN, command, plan, predictions, snapshot, summary_of, train_here

FRAGILE = """
from dataclasses import dataclass
import torch
from drbench_methods import mse

class Fragile(mse.Mse):
    name = "fragile"
    search_space = {"fault": ["loss", "check"]}

    @dataclass(frozen=True)
    class Config:
        fault: str = "none"

    def start_epoch(self, epoch):
        if epoch == 2 and self.config.fault != "none":
            self.head.bias.data.fill_(float("nan"))

    def loss(self, features, grades):
        if self.config.fault == "check":
            torch.distributions.Normal(self.score(features), 1)
        return super().loss(features, grades)
"""


def kappa(truth, grades):
    return cohen_kappa_score(truth, grades, labels=range(5), weights="quadratic")


def curves(stored, split, version=""):
    own = stored["select_split"] == split
    truth, by_epoch = stored["select_truth"][own], stored[f"{version}select_grade"][:, own]
    return [kappa(truth, each) for each in by_epoch], [f1_score(truth, each, average="macro") for each in by_epoch]


def pooled(stored, name, rule="paper", version=""):
    """From the stored predictions and scikit-learn alone."""
    epochs = np.array([choose_epoch(*curves(stored, split, version), rule) for split in range(5)])
    return stored[version + name][epochs[stored["split"]] - 1, np.arange(len(stored["truth"]))]


@pytest.mark.parametrize("tune", [None, 3])
def test_the_metrics_pool_each_fold_at_the_epoch_that_its_selecting_images_chose(places, store, tune):
    [folder] = train_here(places, "corn", *FROZEN, "epochs=8", "lr=0.02", protocol="cv", tune=tune)
    stored = predictions(folder)
    assert len(set(stored["image"])) == 55 and len(set(folder.chosen().epochs)) > 1
    for rule in Rule:
        [row] = load_results(store.path, rule).itertuples()
        grades = pooled(stored, "grade", rule)
        assert (row.qwk, row.f1) == pytest.approx(
            (kappa(stored["truth"], grades), f1_score(stored["truth"], grades, average="macro"))
        )
        assert (row.reported_images, row.tune) == (55, tune or 0)
    assert {path.name for path in folder.path.glob("weights*")} == {f"weights-{n}.safetensors" for n in range(5)}


@pytest.mark.parametrize("blocks", ["none", 1, "all"])
def test_a_fold_is_the_holdout_run_on_its_images_and_owes_nothing_to_earlier_folds(places, blocks):
    settings = ("mse", f"trainable_blocks={blocks}", "neck=8")
    stored = predictions(train_here(places, *settings, protocol="cv", seeds="3")[0])
    dataset = load_dataset(places.root, "aptos", places.cache)
    last = protocols.make_splits(dataset, "cv", 3)[4]
    parts = {"train": last.train, "crossval": last.validation, "test": last.test}
    samples = [(dataset.samples[index], split) for split, images in parts.items() for index in images]
    places.root.register(Card("fold", "fold"), [Entry(sample.name, sample.grade, split) for sample, split in samples])
    alone = predictions(train_here(places, *settings, protocol="holdout", seeds="3", datasets="fold")[0])
    np.testing.assert_allclose(stored["score"][:, stored["split"] == 4], alone["score"], atol=1e-3)


def test_all_methods_and_protocols_share_the_folds_and_the_cache(places):
    train_here(places, "mse", *FROZEN)
    cached = sorted(places.cache.rglob("*.bin"))
    folders = train_here(places, "mse,corn", *FROZEN, protocol="cv", seeds="0,1")
    assert sorted(places.cache.rglob("*.bin")) == cached
    assert len({(folder.spec.seed, predictions(folder)["split"].tobytes()) for folder in folders}) == 2
    assert len({predictions(folder)["split"].tobytes() for folder in folders}) == 2
    assert len({folder.spec.cell_id for folder in folders}) == 2


def test_each_split_takes_the_trial_that_is_best_on_its_selecting_images(places):
    settings = ("dodr", *FROZEN, "epochs=4", "start=random")
    [tuned], [untuned] = (train_here(places, *settings, protocol="cv", tune=tune) for tune in (4, None))
    stored, fits = predictions(tuned), tuned.fits()
    assert np.array_equal(stored["default_score"], predictions(untuned)["score"])
    assert tuned.chosen().metrics["default_qwk"] == untuned.chosen().metrics["qwk"]
    assert len(fits) == 20 and any(fit.trial for fit in chosen_fits(fits).values())
    for split, chosen in chosen_fits(fits).items():
        kappas, f1s = curves(stored, split)
        epoch = choose_epoch(kappas, f1s) - 1
        best = max(fit.score for fit in fits if fit.split == split)
        assert chosen.score == best == pytest.approx((kappas[epoch] + 1) / 2 + f1s[epoch])
    chosen = next(fit for fit in chosen_fits(fits).values() if fit.trial)
    [fixed] = train_here(places, *settings, *(f"{k}={v}" for k, v in chosen.settings.items()), protocol="cv")
    own = stored["split"] == chosen.split
    assert np.array_equal(stored["score"][:, own], predictions(fixed)["score"][:, own])


def test_a_trial_that_diverges_loses_and_is_counted(places, store, tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    flags = {"plugins": [tmp_path / "fragile.py"], "protocol": "holdout", "tune": 4}
    [folder] = train_here(places, "fragile", *FROZEN, **flags)
    assert {fit.settings.get("fault") for fit in folder.fits() if fit.divergence} == {"loss", "check"}
    assert chosen_fits(folder.fits())[0].trial == 0 and load_results(store.path).diverged_fits.item() == 3
    assert "3 diverged" in command("status", "--results", store.path)
    command("report", "--results", store.path, "--out", tmp_path / "report")
    assert "Some fits diverged" in (tmp_path / "report/index.html").read_text()

    [hopeless] = plan(places, "fragile", *FROZEN, "fault=loss", **flags)
    for _ in range(2):
        assert work(hopeless.folder, "cpu") == 1 and "all 4 trials diverged" in hopeless.folder.failure()


def test_a_run_whose_default_diverges_has_a_tuned_result_and_no_default(places, tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE.replace('= "none"\n', '= "loss"\n').replace('["loss",', '["none",'))
    [folder] = train_here(places, "fragile", *FROZEN, plugins=[tmp_path / "fragile.py"], protocol="cv", tune=4)
    assert "default_qwk" not in folder.chosen().metrics and np.isfinite(predictions(folder)["score"]).all()


@pytest.mark.parametrize("damaged", ["", "fits/0-*.npz", "fits/1-*.safetensors", "../fits.json", "resume.pt"])
def test_it_resumes_at_the_fit_and_within_a_slow_fit_at_the_epoch(places, monkeypatch, damaged):
    grid, flags = ("poes", "trainable_blocks=1", "epochs=3"), {"protocol": "cv", "tune": 2}
    [folder] = train_here(places, *grid, **flags)
    expected, weights = predictions(folder), [file.read_bytes() for file in folder.weights_files]
    shutil.rmtree(folder.path)
    plan(places, *grid, **flags)
    record, recorded = FitSaver.record, []

    def record_then_stop(self, epoch, validation):
        record(self, epoch, validation)
        recorded.append(epoch)
        if len(recorded) == 5 * 3 + 2:
            self.save()
            raise KeyboardInterrupt

    monkeypatch.setattr(FitSaver, "record", record_then_stop)
    with pytest.raises(KeyboardInterrupt):
        work(folder, "cpu")
    assert folder.state() is State.INTERRUPTED and len(folder.fits()) == 5
    assert len(list(folder.work.glob("fits/*.safetensors"))) == 3
    for path in folder.work.glob(damaged) if damaged else ():
        path.write_bytes(path.read_bytes()[:100])
    assert work(folder, "cpu") == 0 and (len(recorded) == 10 * 3) == (not damaged)
    assert all(np.array_equal(array, expected[name]) for name, array in predictions(folder).items())
    assert [file.read_bytes() for file in folder.weights_files] == weights


def add_shuffled(places, copies):
    """Grades that have nothing to do with the pictures."""
    rng, entries = np.random.default_rng(0), []
    for number, grade in enumerate(rng.permutation(np.arange(200) % 5)):
        pixels = draw_fundus(number % 5, rng)
        for copy in range(copies):
            entries.append(Entry(f"shuffled/{number}-{copy}.png", int(grade), "crossval" if number < 40 else "train"))
            save(pixels, places.root.images / entries[-1].name)
    places.root.register(Card("shuffled", "shuffled"), entries)


@pytest.mark.parametrize(("copies", "grouped"), [(1, True), (2, True), (2, False)])
def test_shuffled_grades_cannot_be_learnt_unless_copies_are_let_across_the_folds(places, monkeypatch, copies, grouped):
    add_shuffled(places, copies)
    if not grouped:
        monkeypatch.setattr(protocols, "linked_groups", lambda samples: [[index] for index in range(len(samples))])
    settings = ("trainable_blocks=none", "neck=256", "epochs=12", "batch_size=64")
    [folder] = train_here(places, "gol", *settings, "neighbours=1", datasets="shuffled", protocol="cv", tune=2)
    found = folder.chosen().metrics["qwk"]
    assert abs(found) < 0.15 if grouped else found > 0.4


@pytest.mark.parametrize("blocks", ["none", 1, "all"])
def test_predict_combines_the_folds_and_eval_never_tests_a_model_on_its_own_images(places, blocks):
    settings = (f"trainable_blocks={blocks}", "neck=16", "lr=0.01", "epochs=3")
    [folder] = train_here(places, "gol", *settings, protocol="cv", tune=2)
    stored, model = predictions(folder), load_run(folder.run_id, places.store.path)
    files = [places.root.images / name for name in stored["image"]]
    singly = [TrainedModel(model.folder, model.assembly, [grader]).predict(files) for grader in model.graders]
    grades, scores = (np.array([each[name] for each in singly]) for name in ("grade", "score"))
    np.testing.assert_allclose(scores[stored["split"], range(55)], pooled(stored, "score"), atol=1e-4)
    combined = model.predict(files)
    assert np.ptp(grades, axis=0).any() and combined.grade.tolist() == np.median(grades, axis=0).tolist()
    np.testing.assert_allclose(combined.score, scores.mean(axis=0), atol=1e-5)

    own, other = (load_dataset(places.root, name, places.cache) for name in ("aptos", "ddr"))
    assert evaluate(model, own, places.cache).qwk == pytest.approx(folder.chosen().metrics["qwk"])
    assert evaluate(model, other, places.cache).images == 55
    with pytest.raises(InputError, match="another version of aptos"):
        evaluate(model, type(own)(own.card, own.samples[1:]), places.cache)


def name_patients(places, images_each):
    entries = places.root.entries("aptos")[0]
    patients = {entry.name: f"{entry.split}-{number // images_each}" for number, entry in enumerate(entries)}
    places.root.register(places.root.card("aptos"), entries, patients)


def test_new_patients_give_new_folds_and_a_waiting_run_notices(places):
    [before] = plan(places, protocol="cv")
    name_patients(places, 2)
    assert plan(places, protocol="cv")[0].spec.run_id != before.spec.run_id
    assert work(before.folder, "cpu") == 1 and "has changed" in before.folder.failure()


def test_new_patients_reach_the_finished_runs_whose_ids_they_leave_alone(places, store):
    folders = train_here(places, "mse,corn")
    assert not any(summary_of(folder).knows_patients for folder in folders)
    before = [snapshot(folder.path) for folder in folders]
    name_patients(places, 2)
    again = ["--methods", "mse", "--backbone", "tiny", "--datasets", "aptos", "--profile", "smoke", "--seeds", 0]
    command("run", *again, "--protocol", "cv", "--set", "epochs=2", "--data", places.root.path, "--results", store.path)
    assert {summary_of(folder).clusters for folder in folders} == {digest_of([n // 2 for n in range(15)])[:16]}
    assert summary_of(folders[1]).knows_patients and [snapshot(folder.path) for folder in folders] == before


def test_identical_images_are_resampled_together_under_every_protocol(places):
    add_shuffled(places, copies=2)
    [folder] = train_here(places, "mse", *FROZEN, datasets="shuffled")
    assert predictions(folder)["group"].tolist() == np.arange(40).repeat(2).tolist()


@pytest.mark.parametrize("protocol", ["paper", "cv"])
def test_a_plugin_whose_scores_are_whole_numbers_predicts(places, tmp_path, protocol):
    plugin = tmp_path / "whole.py"
    plugin.write_text(
        "from drbench_methods import Prediction, mse\nclass Whole(mse.Mse):\n    name = 'whole'\n"
        "    def predict(self, features):\n        return Prediction(*[super().predict(features).grade] * 2)\n"
    )
    [folder] = train_here(places, "whole", *FROZEN, plugins=[plugin], protocol=protocol)
    graded = load_run(folder.run_id, places.store.path, plugins=[plugin]).predict(places.root.images / "DDR/pdr")
    assert graded.score.between(0, 4).all() and len(graded) == 11


def test_too_few_patients_are_refused_before_anything_is_stored(places):
    name_patients(places, 10)
    with pytest.raises((InputError, DataError), match="too few independent patients"):
        plan(places, protocol="cv")
    assert not places.store.path.exists()
