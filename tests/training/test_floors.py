"""scikit-learn estimators as methods, and the user's own features as a backbone."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from drbench import api
from drbench.errors import InputError
from drbench_datasets.dataset import load_dataset
from support import REPOSITORY, SMALL, command, plan, predictions, train_here

FOREST = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/own-method.md").read_text(), re.DOTALL)[-1]


@pytest.fixture
def given(places, tmp_path):
    """A file of features that tell the grade, in another order than the dataset's, and with an image to spare."""
    samples, file = load_dataset(places.root, "aptos", places.cache).samples, tmp_path / "Mine.npz"
    names, grades = np.array([each.name for each in samples]), np.array([each.grade for each in samples])
    features = np.random.default_rng(0).normal(size=(len(names), 12)) / 2 + grades[:, None]
    np.savez(file, image=[*names[::-1], "other.png"], features=[*features[::-1], features[0]])
    return file, names, grades, features


def test_ridge_is_scikit_learns_with_the_penalty_that_validation_chooses(places, given):
    file, names, grades, features = given
    [folder] = train_here(places, "ridge", backbones=f"features:{file}", protocol="holdout")
    stored, epoch = predictions(folder), folder.chosen().epoch
    train = ~np.isin(names, [*stored["image"], *stored["select_image"]])
    for scores, alpha in ((stored["score"][0], 10), (stored["score"][-1], 1000)):
        model = make_pipeline(StandardScaler(), Ridge(alpha)).fit(features[train], grades[train])
        np.testing.assert_allclose(scores, model.predict(features[np.isin(names, stored["image"])]), atol=1e-4)
    kappas = [row.metrics["select_qwk"] for row in folder.history()]
    assert kappas[epoch - 1] == max(kappas) > kappas[-1]


def test_settings_of_training_do_not_reach_a_floor(places):
    ids = [{run.spec.run_id for run in plan(places, "ridge", *own)} for own in ([], ["lr=0.1,0.2", "neck=8", "lora=2"])]
    assert ids[0] == ids[1] != {run.spec.run_id for run in plan(places, "ridge", "image_size=48")}


@pytest.mark.parametrize("flags", [["--protocol", "paper"], ["--protocol", "cv", "--tune", "2"], ["--protocol", "dg"]])
def test_estimators_take_every_protocol_and_verdict(generated, store, tmp_path, flags):
    (tmp_path / "forest.py").write_text(FOREST.replace("200", "5"))
    where = "--results", store.path
    grid = "--methods", "mse,logistic,forest", "--plugin", tmp_path / "forest.py", "--set", "epochs=1", *flags
    datasets = "aptos,ddr" if "dg" in flags else "aptos"
    command("run", *grid, *SMALL, "--datasets", datasets, "--data", generated.path, *where)
    command("report", *where, "--out", tmp_path / "report", figures="paper" in flags)
    tests = pd.read_csv(tmp_path / "report/comparisons.csv")
    assert set(tests.method) == {"logistic", "forest"} and tests.unequal_settings.isna().all()


def test_a_stored_estimator_predicts_as_it_did(places, tmp_path):
    (tmp_path / "forest.py").write_text(FOREST.replace("200", "5"))
    for folder in train_here(places, "forest,ridge", plugins=[tmp_path / "forest.py"]):
        stored = predictions(folder)
        images = [places.root.path / "images" / name for name in stored["image"]]
        graded = api.load_run(folder.spec.run_id, places.store.path, plugins=[tmp_path / "forest.py"]).predict(
            images, crop=False
        )
        np.testing.assert_allclose(graded["score"], stored["score"][folder.chosen().epoch - 1], atol=1e-4)


def test_a_study_of_given_features_runs_from_anywhere_and_is_named_by_their_content(places, store, given, tmp_path):
    file, names, _, features = given
    study = tmp_path / "study.toml"
    study.write_text('methods = ["mse", "ridge"]\ndatasets = "aptos"\nbackbone = "features:Mine.npz"\nseeds = "0"\n')
    flags = "--study", study, "--results", store.path
    command("run", *flags, "--data", places.root.path, "--devices", "cpu", "--dry-run")
    command("run", *flags, "--data", places.root.path, "--devices", "cpu")
    command("report", *flags, "--out", tmp_path / "report")
    runs = pd.read_csv(tmp_path / "report/runs.csv").set_index("method")
    assert set(runs.backbone) == {"features:Mine.npz"} and runs.qwk["ridge"] > 0.9
    assert "no network" in command("predict", runs.run_id["mse"], places.root.path / "images", *flags[2:], status=2)

    def run_id(path):
        return plan(places, backbones=f"features:{path}")[0].spec.run_id

    before = run_id(file)
    (tmp_path / "moved").mkdir()
    assert run_id(file.rename(tmp_path / "moved" / file.name)) == before
    np.savez(file, image=[name.rpartition("/")[2] for name in names], features=features)
    assert run_id(file) != before


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda names, rows: (names[1:], rows[1:]), "lacks the image {}"),
        (lambda names, rows: ([*names, names[0]], [*rows, rows[0]]), "{} 2 times"),
        (lambda names, rows: (names, [rows[0] * np.nan, *rows[1:]]), "NaN.*{}"),
        (lambda names, rows: ([name.replace("APTOS", "DDR") for name in names], rows), "lacks the image {}"),
        (lambda names, rows: (names, rows[1:]), "shape"),
        (lambda names, rows: (names.astype(object), rows), "dtype=str"),
    ],
)
def test_a_fault_in_the_features_is_named_before_any_run(places, given, fault, cause):
    file, names, _, features = given
    np.savez(file, **dict(zip(("image", "features"), fault(names, features), strict=True)))
    with pytest.raises(InputError, match=cause.format(names[0])):
        plan(places, backbones=f"features:{file}")


@pytest.mark.parametrize(
    ("method", "setting"), [("ord2seq", "lr=1"), ("mse", "augment=strong"), ("mse", "image_size=64")]
)
def test_what_needs_the_images_is_refused(places, given, method, setting):
    with pytest.raises(InputError, match="tokens" if method == "ord2seq" else setting.partition("=")[0]):
        plan(places, method, setting, backbones=f"features:{given[0]}")
