import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from drbench.api import load_run
from drbench.core.fits import Evaluation, Rule
from drbench.errors import InputError
from drbench.inference.evaluation import SeenImages, evaluate, require_same_scale, unseen_images
from drbench.plan.study import Study
from drbench.report.domains import current_evaluations, transfer
from drbench.report.verdicts import judge
from drbench.results.facts import Known
from drbench.training.worker import work
from drbench_datasets.cards import Card
from drbench_datasets.dataset import load_dataset
from drbench_datasets.parallel import silent
from support import FROZEN, command, dataset_of, made_up_spec, mirrored, plan, predictions, store_run, train_here


def test_the_score_is_that_of_the_predictions_with_or_without_a_cache(places):
    settings = ("corn", "trainable_blocks=1", "epochs=10", "batch_size=8", "lr=0.01")
    [folder] = train_here(places, *settings)
    model, other = load_run(folder.run_id, places.store.path), load_dataset(places.root, "ddr", places.cache)
    samples = [other.samples[index] for index in other.indices("crossval")]
    grades = model.predict(sample.path for sample in samples).grade
    expected = cohen_kappa_score([sample.grade for sample in samples], grades, labels=range(5), weights="quadratic")
    assert expected > 0.3 and evaluate(model, other, places.cache).qwk == pytest.approx(expected)
    train_here(places, *settings, "epochs=1", datasets="ddr")
    assert evaluate(model, other, places.cache).qwk == pytest.approx(expected)
    with pytest.raises(InputError, match="knows 5 grades, and Clinic has 3"):
        require_same_scale(folder.spec, Card("clinic", "Clinic", 3))


def test_the_command_logs_to_mlflow_and_keeps_the_users_description(places, store):
    [folder] = train_here(places)
    client, [run] = mirrored(store)
    client.set_tag(run.info.run_id, "mlflow.note.content", "My best run")
    where = ("--data", places.root.path, "--results", store.path)
    said = command("eval", folder.run_id[:6], "--datasets", "DDR,aptos", "--json", *where)
    other, own = json.loads(said)
    run = client.get_run(run.info.run_id)
    assert run.data.tags["mlflow.note.content"] == "My best run"
    assert run.data.metrics["eval_ddr_f1"] == other["f1"] and run.data.metrics["qwk"] == own["qwk"]


def test_the_table_averages_seeds_and_never_versions_of_the_tested_data(store):
    on_ddr = Evaluation("ddr", "DDR", False, "new", [], 10, 0.5, 0.2, ended=2, left_out_images=0)
    scores = [replace(on_ddr, qwk=0.4), replace(on_ddr, qwk=0.6), replace(on_ddr, qwk=0.0, data_digest="old", ended=1)]
    for seed, evaluation in enumerate(scores):
        folder = store_run(store, made_up_spec(seed=seed), [(0.9, 0.7), (0.1, 0.1)])
        folder.add_evaluations(replace(evaluation, qwk=-1))
        folder.add_evaluations(evaluation)
    store_run(store, made_up_spec("corn"), [(0.5, 0.5)])
    [verdicts] = judge(Study(results=store.path, select=Rule.LAST))[1]
    table = transfer(verdicts.comparison)
    [section] = table.sections
    assert section.heading == "Trained on APTOS" and [name for name, _ in table.groups()][1] == "Tested on DDR"
    assert [[entry.plain for entry in row.entries] for row in section.rows] == [
        ["90.0 ± 0.0", "70.0 ± 0.0", "50.0 ± 14.1 (n=2)", "20.0 ± 0.0 (n=2)"]
    ]


def test_generated_images_displace_no_score_on_real_ones(store):
    real = Evaluation("ddr", "DDR", False, "real", [], 10, 0.5, 0.2, ended=1)
    for seed, each in enumerate([real, replace(real, synthetic=True, data_digest="data", qwk=0.9, ended=2)]):
        store_run(store, made_up_spec(seed=seed), [(0.9, 0.7)]).add_evaluations(each)
    store_run(store, made_up_spec(dataset="ddr", synthetic=True), [(0.9, 0.7)])
    [verdicts] = judge(Study(results=store.path))[1]
    assert current_evaluations(verdicts.comparison) == {"ddr": real}


@pytest.mark.parametrize(("protocol", "source", "target"), [("dg", "ddr", "aptos"), ("esdg", "aptos", "ddr")])
def test_a_run_across_datasets_is_never_scored_on_its_sources(places, store, protocol, source, target):
    run, _ = plan(places, "mse", *FROZEN, "lr=0.01", datasets="aptos,ddr", protocol=protocol)
    assert work(run.folder, "cpu") == 0
    given = "eval", run.spec.run_id, "--data", places.root.path, "--results", store.path, "--json", "--datasets"
    assert "trained and validated on" in command(*given, source, status=2)
    own, other = json.loads(command(*given, f"{source},{target},messidor"))
    assert [(each["tested_on"], each["images"]) for each in (own, other)] == [(target, 55), ("messidor", 55)]
    assert own["qwk"] == pytest.approx(run.folder.chosen().metrics["qwk"])

    model, said = load_run(run.spec.run_id, store.path), []
    seen = Known.recorded_in(run.folder)
    trained, new = (load_dataset(places.root, name, places.cache) for name in (source, "messidor"))
    mixed = replace(new, samples=(*new.samples[:20], trained.samples[0], trained.samples[-1]))
    assert evaluate(model, mixed, places.cache, silent, seen, said.append).images == 20
    assert len(said) == 1 and "2 test images of Messidor" in said[0]
    with pytest.raises(InputError, match="every test image of"):
        evaluate(model, replace(new, samples=trained.samples), places.cache, silent, seen)


def test_copies_of_training_images_are_counted_and_not_scored_with_or_without_the_runs_record(places, store, tmp_path):
    [folder] = train_here(places, "mse", *FROZEN, "lr=0.01", protocol="holdout")
    own, other = (load_dataset(places.root, name, places.cache) for name in ("aptos", "ddr"))
    tested = [other.samples[index] for index in other.indices("crossval")]
    for sample, original in zip(tested[:4], own.samples, strict=False):
        shutil.copy(original.path, sample.path)
    grades = load_run(folder.run_id, store.path).predict((each.path for each in tested[4:]), crop=False).grade
    honest = cohen_kappa_score([each.grade for each in tested[4:]], grades, labels=range(5), weights="quadratic")

    def scored(root, *flags):
        [found] = json.loads(command(*given, root, "--json", *flags))
        assert folder.evaluations()[0].left_out_images == found["left_out_images"]
        return found["images"], found["left_out_images"], found["qwk"]

    given = "eval", folder.run_id, "--datasets", "ddr", "--results", store.path, "--data"
    without_aptos = shutil.copytree(places.root.path, tmp_path / "other", ignore=shutil.ignore_patterns("APTOS*"))
    assert scored(without_aptos) == (11, 4, pytest.approx(honest))
    older = {name: array for name, array in predictions(folder).items() if not name.startswith("known_")}
    np.savez(folder.predictions_file, **older)
    assert scored(without_aptos)[:2] == (11, 4)
    moved = places.root.path.rename(tmp_path / "moved")
    assert scored(moved)[:2] == (11, 4)
    said = command(*given, without_aptos, status=2)
    assert "--data" in said and "--unchecked" in said
    assert scored(without_aptos, "--unchecked")[:2] == (15, None)


@pytest.mark.parametrize("across", [{}, {"protocol": "esdg", "others": ["ddr"]}])
def test_equal_patient_ids_count_only_where_a_copy_shows_that_they_are_the_same_people(across):
    spec, prefix = made_up_spec(**across), "aptos/" if across else ""
    known = Known({"old"}, {f"{prefix}17", f"{prefix}18"})

    def new(*images, blank=False):
        dataset, said = dataset_of([(0, "crossval", *each) for each in images]), []
        dataset = replace(dataset, samples=tuple(replace(each, blank=blank) for each in dataset.samples))
        kept, left_out = unseen_images(spec, dataset, known, said.append)
        assert len(kept) + left_out == len(images)
        return kept, "patient id" in "".join(said)

    assert new(("17", "a"), ("18", "b"), (None, "c")) == ([0, 1, 2], True)
    assert new(("17", "old"), ("17", "a"), ("18", "b"), ("19", "c"), (None, "d")) == ([3, 4], False)
    assert new(("renamed", "old"), ("renamed", "a"), ("18", "b")) == ([2], True)
    assert new((None, "old"), (None, "a")) == ([1], False)
    assert new(("17", "old"), ("18", "b"), blank=True) == ([1], True)
    with pytest.raises(SeenImages, match="nothing is left"):
        new(("17", "old"), ("18", "b"))


@pytest.mark.parametrize("protocol", ["paper", "cv"])
def test_a_later_version_of_the_runs_dataset_is_scored_on_its_new_patients(protocol):
    spec = made_up_spec(dataset="made-up", protocol=protocol)
    later = dataset_of([(0, "crossval", "17", "a"), (1, "crossval", "19", "b")])
    assert unseen_images(spec, later, Known({"old"}, {"17"}), [].append) == ([1], 1)
