"""`drbench.api.run` and `bench run` are one path."""

import json
import logging
import shlex

import pandas as pd
import pytest

from drbench import api
from drbench.errors import InputError, RunsFailed
from support import EXAMPLE, command, snapshot, train_here, workers_here

GRID = {"backbone": "tiny", "profile": "smoke", "devices": "cpu"}


def test_a_tuned_cross_validation_from_python_to_its_report(generated, store, tmp_path, caplog):
    where, settings = (
        {"data": generated.path, "results": store.path},
        {"trainable_blocks": "none", "epochs": 5, "batch_size": 4},
    )
    with caplog.at_level(logging.INFO, "drbench"), workers_here():
        runs = api.run(
            ["mse", "dodr"], ["ddr"], seeds=range(2), protocol="cv", tune=2, settings=settings, **GRID, **where
        )
    assert len(runs) == 4 and set(runs.reported_images) == {55} and "seed 1: QWK" in caplog.text
    pd.testing.assert_frame_equal(runs, api.load_results(store.path))

    before, recorded = snapshot(store.path / "runs"), store.folders()[0].spec.description.command
    again = command(*shlex.split(recorded)[1:], "--data", generated.path, "--results", store.path, "--json")
    assert {run["run_id"] for run in json.loads(again)} == set(runs.run_id) and snapshot(store.path / "runs") == before

    command("report", "--results", store.path, "--out", tmp_path, "--no-umap")
    means = runs.groupby("method").qwk.mean()
    found = api.compare(store.path).query("metric == 'qwk'")
    assert list(found.dataset) == ["all", "ddr"] and found.difference.iloc[0] == pytest.approx(
        means["dodr"] - means["mse"]
    )
    tuned, chosen = (pd.read_csv(tmp_path / f"tables/{name}-smoke-cv-tune2.csv") for name in ("tuning", "trials"))
    assert list(tuned["QWK Tuned"]) == pytest.approx([100 * means["mse"], 100 * means["dodr"]])
    assert list(tuned["QWK Tuned"] - tuned["QWK Default"]) == pytest.approx(list(tuned["QWK Gain"]))
    assert chosen["Times chosen DDR (synthetic)"].sum() == 20 and chosen.Settings.str.contains("lambda=").any()


def test_failed_runs_raise_after_the_others_have_finished(generated, store, monkeypatch):
    monkeypatch.setenv("DRBENCH_DATA", str(generated.path))
    with workers_here(), pytest.raises(RunsFailed, match="try a lower lr") as raised:
        api.run("mse", "ddr", seeds=0, settings={"lr": [1e30, 1e-3], "epochs": 2}, results=store.path, **GRID)
    assert len(raised.value.problems) == len(raised.value.finished) == 1


def test_a_run_loads_with_one_plugin_that_is_in_no_list(places, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(EXAMPLE)
    [folder] = train_here(places, "mine", plugins=[plugin])
    assert api.load_run(folder.run_id, places.store.path, plugins=str(plugin)).spec.method == "mine"


def test_a_dry_run_lists_what_the_command_lists(tmp_path):
    planned = api.run(suite="table2", seeds="0-4", settings=["dodr.k=15,20"], dry_run=True, results=tmp_path / "none")
    listed = command("run", "--suite", "table2", "--seeds", "0-4", "--set", "dodr.k=15,20", "--dry-run", "--json")
    assert planned.to_dict("records") == json.loads(listed) and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"methods": []}, "--methods is empty"),
        ({"tune": 4}, "nothing to select on"),
        ({"settings": {"lamda": 1}}, "Did you mean 'lambda'"),
        ({"jobs_per_device": 0}, "from 1 to"),
        ({"executor": "cloud"}, "'local' or 'slurm'"),
        ({"partition": "gpu"}, "without --executor slurm"),
        ({"seed": 0}, "Did you mean 'seeds'"),
        ({"no_weights": "no"}, "boolean"),
        ({"select": "last"}, "option of the report"),
        ({"file": "study.toml"}, "option 'file'"),
    ],
)
def test_bad_input_is_refused(tmp_path, keywords, cause):
    with pytest.raises(InputError, match=cause):
        api.run(**{"methods": ["dodr"], "results": tmp_path, **keywords})


@pytest.mark.parametrize("function", [api.compare, api.load_results])
def test_a_bad_rule_is_refused_with_the_choices(tmp_path, function):
    with pytest.raises(InputError, match="paper, code, last, not 'best'"):
        function(tmp_path, select="best")
