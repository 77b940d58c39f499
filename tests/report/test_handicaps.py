"""A verdict says when a row may have lost to its recipe."""

import json
import tomllib
from dataclasses import replace

import numpy as np
import pytest

from drbench import api
from drbench.core.catalogue import TRAINING_KEYS
from drbench.core.spec import Recipe
from drbench.plan.study import read_study
from drbench.report.cells import RowKey
from drbench.report.handicaps import Handicap, handicap_notes
from drbench.report.redo import redo
from drbench.report.verdicts import judge
from support import made_up_spec, report_on, request, store_predictions

TRUTH = np.arange(200) % 5
SETTLED, FALLING = [1.5, 0.5, 1, 1], [2, 1.5, 1, 0.5]


def add(store, method, errors, recipe=None, own=(), **fields):
    recipe = recipe or Recipe(epochs=len(errors))
    for seed in range(2):
        spec = made_up_spec(method, seed=seed, recipe=recipe, **fields)
        fixed = list(TRAINING_KEYS) if method == "ridge" else []
        settings = dict(own, start=recipe.start) if own or recipe.start == "grades" else {}
        spec = replace(spec, description=replace(spec.description, fixed_settings=fixed, settings=settings))
        noise = np.random.default_rng(seed).normal(size=200)
        store_predictions(store, spec, TRUTH, TRUTH + np.outer(errors, noise))
        request(store, spec)


def handicaps(store, **options):
    tests = api.compare(results=store.path, **options).query("dataset == 'all' and metric == 'qwk'")
    return dict(zip(tests.method, tests.handicaps, strict=True))


@pytest.mark.filterwarnings("ignore")
def test_a_fit_that_was_still_improving_is_named_in_its_verdicts(store, tmp_path):
    for method, errors in {"mse": SETTLED, "corn": FALLING, "ce": SETTLED, "ridge": FALLING}.items():
        add(store, method, errors)
    found = handicaps(store)
    assert "CORN" in found["corn"] and "last epochs" in found["corn"] and found["ce"] == found["ridge"] == ""
    assert "CORN" in handicaps(store, baseline="corn")["ce"]
    assert not any("last epochs" in each for each in handicaps(store, select="last").values())
    [chapter] = report_on(store, tmp_path).chapters
    [verdicts], [warning] = chapter.tables_of("differences"), chapter.warnings
    assert [row.label for row in verdicts.rows if "handicap" in row.entries[2].aside] == ["CORN† vs MSE†"]
    [against_corn] = report_on(store, tmp_path, baseline="corn").chapters[0].tables_of("differences")
    assert all("baseline handicapped" in row.entries[2].aside for row in against_corn.rows)
    assert "last epochs: CORN†." in warning and warning in verdicts.notes


def test_many_handicaps_make_one_short_note():
    found = [Handicap(RowKey(f"m{n}", ""), name, f"M{n}", "trails") for n in range(26) for name in ("aptos", "idrid")]
    [note] = handicap_notes(found)
    assert "M3 and 22 more" in note and len(note) < 300


@pytest.mark.filterwarnings("ignore")
def test_a_row_trails_only_a_floor_that_had_the_same_labels(store):
    add(store, "mse", SETTLED)
    add(store, "corn", [2, 1, 2, 2])
    add(store, "ce", [2, 1, 2, 2], Recipe(epochs=4, train_fraction=0.1), overrides={"train_fraction": 0.1})
    add(store, "ridge", SETTLED)
    assert handicaps(store) == {"corn": "CORN† trails the floor", "ce": "", "ridge": ""}


@pytest.mark.filterwarnings("ignore")
def test_runs_from_before_a_profile_changed_are_not_passed_off_as_todays(store):
    add(store, "mse", SETTLED, profile="laptop")
    add(store, "corn", SETTLED, profile="laptop")
    assert list(api.compare(results=store.path).overrides.unique()) == [""]
    assert 'start = "random"' in redo(judge(read_study(results=store.path))[1])[0]["study.toml"]
    add(store, "mse", SETTLED, Recipe(epochs=4, start="grades"), profile="laptop")
    [test] = api.compare(results=store.path).query("dataset == 'all' and metric == 'qwk'").itertuples()
    assert (test.method, test.overrides, test.baseline_overrides) == ("corn", "start=random", "start=random")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("method", "key", "earlier", "today"),
    [
        ("aordr", "isolate_variance", "false", True),
        ("clm", "threshold_lr", "1", 50),
        ("coral", "threshold_lr", "1", 50),
    ],
)
def test_runs_from_before_a_method_gained_a_setting_show_it_and_are_redone_with_it(store, method, key, earlier, today):
    add(store, "mse", SETTLED, profile="laptop")
    add(store, method, SETTLED, profile="laptop")
    study = tomllib.loads(redo(judge(read_study(results=store.path))[1])[0]["study.toml"])
    assert study["set"].items() >= {"start": "random", f"{method}.{key}": json.loads(earlier)}.items()
    add(store, method, FALLING, own={key: today}, config={key: today}, profile="laptop")
    rows = api.compare(results=store.path).query("dataset == 'all' and metric == 'qwk'")
    assert len(rows) == 2 and sum(f"{key}={earlier}" in each for each in rows.overrides) == 1
