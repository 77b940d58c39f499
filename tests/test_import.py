"""`bench import` puts predictions that were made elsewhere in the tables."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from drbench.core.system import cache_folder
from drbench.metrics import qwk
from drbench.results.store import Store
from drbench_datasets.dataset import load_dataset
from drbench_datasets.protocols import data_digest, scored_images
from support import (
    command,
    made_up_spec,
    mirrored,
    predictions,
    report_on,
    request,
    snapshot,
    store_predictions,
    train_here,
)


class Work:
    """A results folder, and files of predictions for the test images of the generated APTOS."""

    def __init__(self, root, store, folder):
        self.root, self.store, self.folder = root, store, folder
        self.dataset = load_dataset(root, "aptos", cache_folder())
        self.samples = [self.dataset.samples[n] for n in scored_images(self.dataset, "paper")]
        self.truth = np.array([sample.grade for sample in self.samples])

    def scores(self, seed=0):
        return (self.truth + np.random.default_rng(seed).normal(0, 0.7, len(self.truth))).clip(0, 4).round(3)

    def grades(self, seed=0):
        return self.scores(seed).round().astype(int)

    def table(self, name="rival.csv", *, samples=None, **columns):
        """Its rows are in reverse order."""
        frame = pd.DataFrame({"image": [sample.path.name for sample in samples or self.samples], **columns})
        frame[::-1].to_csv(self.folder / name, index=False)
        return self.folder / name

    def imported(self, *arguments, name="Rival", status=0):
        places = "--dataset", "aptos", "--data", self.root.path, "--results", self.store.path
        with mock.patch("drbench.tracking.tracker.Mirror"):
            return command("import", *arguments, "--as", name, *places, status=status, with_notes=True)

    def trained(self, method="mse", **fields):
        fields = {"data_digest": data_digest(self.dataset, "paper"), "weights": {"weights": "abc"}, **fields}
        for seed in range(3):
            spec = made_up_spec(method, seed=seed, **fields)
            store_predictions(self.store, spec, self.truth, self.scores(10 + seed)[None])
        request(self.store, spec)

    def status(self):
        return pd.DataFrame(json.loads(command("status", "--json", "--results", self.store.path)))

    def stored(self):
        return [predictions(folder) for folder in self.store.folders() if folder.spec.description.imported]


@pytest.fixture
def work(generated, store, tmp_path):
    return Work(generated, store, tmp_path)


def test_each_file_is_a_seed_in_the_datasets_order(work):
    work.imported(*(work.table(f"{seed}.csv", TARGET=work.grades(seed)) for seed in range(2)))
    for seed, stored in enumerate(work.stored()):
        assert stored["image"].tolist() == [sample.name for sample in work.samples]
        assert stored["grade"].tolist() == stored["score"].tolist() == [work.grades(seed).tolist()]
    runs = work.status()
    assert list(runs.seed) == [0, 1] and set(runs.state) == {"done"}
    assert list(runs.qwk) == [qwk(work.truth, work.grades(seed)) for seed in range(2)]


@pytest.mark.parametrize("header", ["score", "prediction", "anything"])
def test_a_score_is_rounded_to_a_grade(work, header):
    work.imported(work.table(**{header: work.scores()}))
    [stored] = work.stored()
    assert stored["score"].tolist() == [work.scores().tolist()] and stored["grade"].tolist() == [work.grades().tolist()]


@pytest.mark.parametrize(
    ("headers", "flags"),
    [("p0 p1 p2 p3 p4", []), ("0 1 2 3 4", []), ("no mild fair bad worst", ["--probability-column=6,5,4,3,2"])],
)
def test_probabilities_give_the_likeliest_and_the_expected_grade(work, headers, flags):
    chances = np.random.default_rng(0).dirichlet(np.ones(5), len(work.truth))
    work.imported(work.table(**dict([*zip(headers.split(), chances.T, strict=True)][::-1])), *flags)
    [stored] = work.stored()
    np.testing.assert_allclose(stored["probabilities"][0], chances)
    np.testing.assert_allclose(stored["score"][0], chances @ np.arange(5))
    assert stored["grade"][0].tolist() == chances.argmax(1).tolist()


@pytest.mark.parametrize(("true", "predicted"), [("label", "pred"), ("true_grade", "grade"), ("grade", "y_pred")])
def test_the_true_grades_are_not_taken_for_predictions(work, true, predicted):
    work.imported(work.table(**{true: work.truth, predicted: work.grades()}))
    assert work.stored()[0]["grade"][0].tolist() == work.grades().tolist() != work.truth.tolist()


def test_a_column_that_may_hold_the_true_grades_is_asked_about(work):
    file = work.table(label=work.truth, score=work.scores())
    assert "--grade-column none" in work.imported(file, status=2)
    assert "--grade-column" in work.imported(work.table("two.csv", label=work.truth, mine=work.grades()), status=2)
    work.imported(file, "--grade-column", "none")
    assert work.stored()[0]["grade"][0].tolist() == work.grades().tolist()
    perfect = work.table(label=work.truth)
    assert "--grade-column" in work.imported(perfect, name="perfect", status=2)
    work.imported(perfect, "--grade-column", "label", name="perfect")


def test_a_confidence_is_not_silently_taken_for_a_score(work):
    file = work.table(pred=work.grades(), score=work.scores() / 8 + 0.5)
    assert "--score-column none" in work.imported(file, status=2)
    assert "rescaled" not in work.imported(file, "--score-column", "none")
    assert "rescaled" in work.imported(file, "--score-column", "score")
    assert "--score-column" not in work.imported(work.table(pred=work.grades(), score=work.scores()))


def test_missing_unknown_and_repeated_images_are_named_and_nothing_is_stored(work):
    first, second, *rest = work.samples
    training = work.dataset.samples[0]
    rows = [second, second, training, replace(first, path=first.path.with_name("stray.png")), *rest]
    good, bad = work.table(grade=work.grades()), work.table("bad.csv", samples=rows, grade=1)
    before, said = snapshot(work.store.path), work.imported(good, bad, status=2).splitlines()
    causes = {first.name: "lacks", second.path.name: "repeats", training.path.name: "no test", "stray.png": "not in"}
    assert len(said) == 4 and snapshot(work.store.path) == before
    assert all(
        any(name in line and cause in line and "bad.csv" in line for line in said) for name, cause in causes.items()
    )


@pytest.mark.parametrize(
    ("header", "value"),
    [("grade", "5"), ("grade", "1.5"), ("grade", ""), ("score", "inf"), ("score", "x"), ("p0", "1")],
)
def test_a_faulty_value_is_named_by_its_line(work, header, value):
    columns = {f"p{n}": ["0.2"] * len(work.truth) for n in range(5)} if header == "p0" else {header: [*work.grades()]}
    columns[header][-2] = value
    said = work.imported(work.table(**columns), status=2)
    assert said.count("line") == 1 and "line 3" in said and not work.store.folders()


def test_importing_again_changes_nothing_and_other_files_replace_the_whole_row(work):
    first, second = (work.table(f"{seed}.csv", grade=work.grades(seed)) for seed in range(2))
    work.imported(first, second)
    before = snapshot(work.store.path / "runs")
    assert "replace" not in work.imported(first, second) and snapshot(work.store.path / "runs") == before

    assert "replace" in work.imported(work.table("corrected.csv", grade=work.grades(2)), name="RIVAL")
    assert list(work.status().query("not superseded").qwk) == [qwk(work.truth, work.grades(2))]
    work.imported(first, second)
    runs = work.status()
    assert len(runs) == 3 and list(runs.query("not superseded").seed) == [0, 1]


def test_a_copy_of_a_file_is_no_further_seed(work):
    file = work.table(grade=work.grades())
    assert "one seed" in work.imported(file, shutil.copy(file, work.folder / "copy.csv"))
    assert len(work.stored()) == 1


def test_importing_again_mends_a_damaged_run(work):
    work.imported(file := work.table(grade=work.grades()))
    work.store.folders()[0].history_file.write_text("{")
    work.imported(file)
    assert list(work.status().state) == ["done"]


@pytest.mark.parametrize("name", ["CORN", "mine", "all", "a,b", " "])
def test_a_name_that_could_be_mistaken_is_refused(work, name):
    work.trained("mine", method_version="1+abc")
    assert "--as" in work.imported(work.table(grade=work.grades()), name=name, status=2) and not work.stored()


def test_the_row_joins_each_table_of_its_dataset_and_protocol_and_supersedes_nothing(work):
    work.trained(profile="frozen")
    work.trained(profile="laptop")
    work.trained(profile="smoke", protocol="holdout")
    file = work.table(grade=work.grades())
    work.imported(file, "--backbone", "vit-b16")
    work.imported(file, "--profile", "laptop", name="other")
    runs = work.status()
    assert sorted(runs.query("method == 'rival'").profile) == ["frozen", "laptop"]
    assert list(runs.query("method == 'other'").profile) == ["laptop"]
    assert not runs.superseded.any() and not runs.other_version.any()


def test_other_data_than_the_trained_runs_had_are_refused(work):
    work.trained(data_digest="other")
    assert "--data" in work.imported(work.table(grade=work.grades()), status=2) and not work.stored()


@pytest.mark.parametrize("protocol", ["holdout", "cv", "dg", "esdg"])
def test_it_has_the_test_images_of_a_trained_run(places, tmp_path, protocol):
    datasets = "aptos,ddr,messidor" if protocol.endswith("dg") else "aptos"
    [trained, *_] = train_here(places, "ce", "epochs=1", protocol=protocol, datasets=datasets)
    ours, work = predictions(trained), Work(places.root, places.store, tmp_path)
    pd.DataFrame({"path": ours["image"], "score": ours["score"][0]})[::-1].to_csv(tmp_path / "own.csv")
    work.imported(tmp_path / "own.csv", "--protocol", protocol)
    [theirs] = work.stored()
    assert theirs.keys() == ours.keys() & {"image", "patient", "truth", "group", "seen", "dataset", "grade", "score"}
    assert all(np.array_equal(theirs[name], ours[name]) for name in theirs.keys() - {"grade", "score"})
    np.testing.assert_allclose(theirs["score"], ours["score"], atol=1e-6)


def test_the_report_a_pack_and_mlflow_take_it(work, tmp_path):
    work.trained(profile="frozen")
    work.imported(work.table(grade=work.grades()), name="R&D_1")
    command("pack", "--out", tmp_path / "pack", "--results", work.store.path)
    command("unpack", tmp_path / "pack", "--results", tmp_path / "theirs")
    [chapter] = report_on(work.store, tmp_path / "report").chapters
    report_on(Store(tmp_path / "theirs"), tmp_path / "their-report")

    [row] = [row for row in chapter.tables[0].rows if "R&D_1" in row.label]
    [entry, _] = [entry for entry in row.entries if entry.numbers]
    assert "imported" in row.label and entry.numbers[""] == pytest.approx(100 * qwk(work.truth, work.grades()))
    tests = pd.read_csv(tmp_path / "report/comparisons.csv")
    assert len(tests) and set(tests.method) == {"r&d_1"} and tests.low.notna().all()
    assert tests.equals(pd.read_csv(tmp_path / "their-report/comparisons.csv"))
    assert not any("r&d_1" in each for each in chapter.gap_commands)
    assert "bench import FILE" in (tmp_path / "report/index.html").read_text()
    [logged] = mirrored(work.store, "params.method = 'r&d_1'")[1]
    assert logged.data.metrics["qwk"] == pytest.approx(qwk(work.truth, work.grades()))
