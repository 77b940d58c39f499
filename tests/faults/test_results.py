"""A finished result never vanishes, is replaced or counts twice without a word."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

from drbench import api
from drbench.results.folder import State
from drbench.results.store import Store
from drbench.training import device
from drbench.training.worker import work
from drbench_datasets.files import scratch_beside
from support import (
    command,
    grid_of,
    interrupt_after,
    made_up_spec,
    plan,
    predictions,
    report_on,
    request,
    simulate_run,
    store_run,
    train_here,
    workers_here,
)


def cell(store, kappas, method="mine", dataset="aptos", *, asked=True, swept=(), **fields):
    for seed, kappa in enumerate(kappas):
        spec = made_up_spec(method, dataset, seed, **fields)
        store_run(store, spec, [(kappa or 0, 0.1)], done=kappa is not None, ended=1e9 if asked else 2e9)
    if asked:
        request(store, spec, swept)


def shown(store):
    """Table 1's QWK on APTOS by row, and all that the report warns of."""
    report = report_on(store, out := store.path.parent / "report", as_published=True)
    table = pd.read_csv(out / "tables/table1-paper.csv").set_index("model")["APTOS QWK"].dropna().round()
    return table.to_dict(), " ".join([*report.warnings, *report.chapters[0].warnings])


@pytest.mark.parametrize(("kappas", "overrides"), [([0.2], {"epochs": 2}), ([0.2], {}), ([None] * 3, {})])
def test_an_edit_keeps_the_earlier_seeds_in_a_marked_row_until_they_are_all_replaced(store, kappas, overrides):
    cell(store, [0.6] * 3, method_version="1+aaaaaaaaaa")
    cell(store, kappas, method_version="1+bbbbbbbbbb", overrides=overrides)
    rows, said = shown(store)
    assert rows["MINE† (other version, 1+aaaaaaa)"] == 60 and len(rows) == 1 + bool(kappas[0]) and "other code" in said
    cell(store, [0.7] * 3, method_version="1+cccccccccc")
    rows, said = shown(store)
    assert rows["MINE†"] == 70 and 60 not in rows.values() and "left out for mine on APTOS" in said
    states = json.loads(command("status", "--results", store.path, "--json"))
    assert {(run["version"], run["superseded"]) for run in states} >= {("1+aaaaaaa", True), ("1+ccccccc", False)}
    assert "done, superseded" in command("status", "--results", store.path)


@pytest.mark.parametrize(
    "theirs", [{"method_version": "1+b", "title": "Theirs"}, {"method_version": "1+a", "data_digest": "copy"}]
)
def test_a_run_that_was_copied_in_displaces_none_of_ours(store, theirs):
    cell(store, [0.6] * 3, method_version="1+a")
    cell(store, [0.1], asked=False, **theirs)
    rows, said = shown(store)
    assert rows == {"MINE†": 60} and "left out for mine on APTOS" in said


def test_data_that_changed_is_mentioned_before_any_run_on_it_has_finished(store):
    cell(store, [0.6])
    cell(store, [None], data_digest="new")
    assert "no newer run has finished" in shown(store)[1]


@pytest.mark.parametrize("recorded", [True, False])
def test_a_run_on_another_dataset_does_not_turn_a_sweep_into_rows(store, recorded):
    for overrides in ({}, {"lambda": 0.5}, {"lambda": 1.5}, {"lambda": 2.0}):
        cell(store, [0.5], "dodr", overrides={"epochs": 10, **overrides}, swept=["lambda"], asked=recorded)
    cell(store, [0.5], "dodr", "ddr", asked=recorded)
    assert list(shown(store)[0]) == ["D-ODR† (epochs=10)"]


def test_a_run_fills_the_row_or_the_sweep_that_it_was_asked_for(places, store, tmp_path):
    def rows(*assignments):
        train_here(places, "dodr", *assignments)
        grid = {"backbone": "tiny", "profile": "smoke", "seeds": 0, "settings": ["epochs=2", *assignments]}
        api.run("dodr", "aptos", **grid, data=places.root.path, results=store.path)
        return [dict(row.overrides).get("k") for row in report_on(store, tmp_path).chapters[0].comparison.rows]

    assert rows("k=5,10,25") == [None] and rows("k=10") == rows("k=5,10") == [None, 10]


def test_a_flag_that_undoes_an_ablation_is_named_when_planned_and_in_the_report(places, store):
    [warning] = grid_of(suite="table2", assignments=["hops=2"], root=places.root).warnings
    assert "dodr-no-msd" in warning and "--set dodr.hops=2" in warning
    assert not grid_of(suite="table2", assignments=["dodr.hops=2"], root=places.root).warnings
    for method in ("dodr", "dodr-no-msd"):
        cell(store, [0.5], method, overrides={"hops": 2, "lambda": 1.0, "k": 25})
    assert "equals the whole method, for dodr-no-msd on APTOS" in shown(store)[1]


def test_the_same_weights_from_the_hub_and_by_path_are_one_row(store):
    same = {"weights": {"weights": "abcdef012"}, "config": {}}
    cell(store, [0.6], **same)
    cell(store, [0.4], dataset="ddr", overrides={"weights": "abcdef01"}, **same)
    cell(store, [0.2], overrides={"weights": "99999999"}, weights={"weights": "999999999"}, config={})
    assert shown(store)[0] == {"MINE†": 60, "MINE† (weights=99999999)": 20}
    assert (
        pd.read_csv(store.path.parent / "report/tables/table1-paper.csv").query("model == 'MINE†'")["DDR QWK"].item()
        == 40
    )


def test_a_copy_of_a_folder_is_no_further_seed(store):
    cell(store, [0.5, 0.7])
    folder = store.folders()[0]
    shutil.copytree(folder.path, f"{folder.path}.bak")
    rows, said = shown(store)
    assert rows == {"MINE†": 60} and f"{folder.run_id}.bak is left out" in said and store.find(folder.run_id[:6])


@pytest.mark.parametrize(
    ("name", "content"),
    [*product(["history.json", "spec.json", "result.json"], ["", "{}"]), ("history.json", None), ("spec.json", None)],
)
def test_a_damaged_run_is_named_hides_no_other_and_is_trained_again_with_nothing_lost(places, store, name, content):
    whole, broken = train_here(places, "mse,corn")
    (broken.path / name).unlink() if content is None else (broken.path / name).write_text(content)
    report = report_on(store, store.path.parent / "out")
    assert str(broken.path / name) in report.warnings[0] and list(api.load_results(store.path).run_id) == [whole.run_id]
    states = [run["state"] for run in json.loads(command("status", "--results", store.path, "--json"))]
    assert states.count("done") == 1
    if content == "":
        grid = {"backbone": "tiny", "profile": "smoke", "seeds": 0, "settings": {"epochs": 2}}
        with workers_here():
            assert len(api.run("mse,corn", "aptos", **grid, data=places.root.path, results=store.path)) == 2
        assert len(list(store.path.glob(f"damaged/{broken.run_id}*/weights.safetensors"))) == 1


def test_without_its_result_a_run_is_unfinished_and_finishes_again(places):
    [folder] = train_here(places)
    folder.result_file.unlink()
    assert folder.state() is not State.DONE and work(folder, "cpu") == 0 and folder.weights_file.exists()


def test_a_setting_that_this_release_lacks_is_named(store):
    cell(store, [0.5, 0.7])
    file = store.folders()[1].spec_file
    file.write_text(file.read_text().replace('"recipe": {', '"recipe": {"mixup": 5,'))
    rows, said = shown(store)
    assert rows == {"MINE†": 50} and "has the setting mixup, from a newer drbench" in said


def test_a_read_only_results_folder_is_reported_and_packed(store, tmp_path):
    simulate_run(store, made_up_spec())
    store_run(store, made_up_spec("corn"), [], done=False)
    (view := tmp_path / "view").mkdir()
    if subprocess.run(["mount", "--bind", "-o", "ro", store.path, view], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        command("report", "--results", view, "--out", tmp_path / "out", "--no-umap")
        command("pack", "--results", view, "--out", tmp_path / "pack")
    finally:
        subprocess.run(["umount", "--lazy", view], check=True)
    assert (tmp_path / "out/tables/measures-paper.csv").exists() and len(list((tmp_path / "pack").iterdir())) == 1


def test_a_run_that_resumes_on_another_device_remembers_the_first(places, store, tmp_path, monkeypatch):
    [run] = plan(places, "mse", "epochs=3")
    first = device.Compute(torch.device("cpu"), torch.float32).device_name
    interrupt_after(1, run.folder, monkeypatch)
    monkeypatch.setattr(device.Compute, "device_name", "Another")
    assert work(run.folder, "cpu") == 0
    report_on(store, tmp_path)
    assert pd.read_csv(tmp_path / "tables/cost-smoke.csv").Device.item() == f"{first}, then Another"


def test_the_users_own_and_edited_files_in_the_reports_folder_are_kept(store, tmp_path):
    cell(store, [0.5])
    (out := tmp_path / "paper").mkdir()
    (out / "report.tex").write_text("mine")
    report_on(store, out)
    (out / "tables/table1-paper.tex").write_text("edited")
    for _ in range(2):
        assert len(report_on(store, out).warnings) == 2
    assert [(out / name).read_text() for name in ("report.tex", "tables/table1-paper.tex")] == ["mine", "edited"]
    assert {path.name for path in out.rglob("*.drbench.*")} == {"report.drbench.tex", "table1-paper.drbench.tex"}
    assert r"\input{tables/table1-paper.drbench.tex}" in (out / "report.drbench.tex").read_text()


def test_a_file_that_was_edited_after_an_earlier_release_wrote_it_is_kept(store, tmp_path):
    cell(store, [0.5])
    for name, text, time in [
        ("runs.csv", "old", 100),
        (".written", "runs.csv\nreport.tex", 101),
        ("report.tex", "edited", 900),
    ]:
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (time, time))
    report_on(store, tmp_path)
    assert (tmp_path / "report.tex").read_text() == "edited" and (tmp_path / "runs.csv").read_text() != "old"


def test_single_seeds_of_several_versions_do_not_replace_three_of_one(store):
    cell(store, [0.6] * 3, method_version="1+a")
    for seed in range(3):
        request(store, store_run(store, made_up_spec("mine", seed=seed, method_version=f"1+{seed}"), [(0, 0)]).spec)
    assert 60 in shown(store)[0].values()


def test_clean_spares_a_run_that_is_left_out_but_not_replaced(store):
    cell(store, [0.6] * 3)
    cell(store, [0.1], "corn", data_digest="new")
    assert "nothing of that kind" in command("clean", "--results", store.path, "--superseded", "--yes")


@pytest.mark.parametrize("name", ["predictions.npz", "environment.json"])
def test_a_summary_outlives_the_damage_of_a_file_that_it_was_made_from(store, name):
    for method in ("mse", "corn"):
        folder = simulate_run(store, made_up_spec(method))
    expected = api.compare(store.path)
    (folder.path / name).write_bytes(b"")
    pd.testing.assert_frame_equal(api.compare(store.path), expected)


def test_an_option_that_is_given_twice_is_never_dropped_in_silence():
    assert "bench unpack" in command("report", "--results", "a", "--results=b", status=2)
    assert "--data is given 2 times" in command("list", "--data", "a", "--data", "b", with_notes=True)


@pytest.mark.parametrize("files", ["images/*/0.bin", "prefixes/*/0.bin", "prefixes/*/2.bin"])
def test_a_cache_that_was_overwritten_at_its_own_size_is_rebuilt(places, files):
    settings = ("mse", "epochs=1", f"trainable_blocks={'all' if files.startswith('images') else 1}")
    [folder] = train_here(places, *settings)
    expected = predictions(folder)["score"]
    [path] = places.cache.glob(files)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    again = replace(places, store=type(places.store)(places.store.path.with_name("again")))
    assert np.array_equal(predictions(train_here(again, *settings)[0])["score"], expected)


def test_a_folder_that_is_copied_elsewhere_stays_the_row_that_it_was_asked_for(places, tmp_path):
    for assignments in ([], ["k=10"]):
        train_here(places, "dodr", *assignments)
    shutil.copytree(places.store.path / "runs", tmp_path / "copy/runs")
    assert len(report_on(Store(tmp_path / "copy"), tmp_path / "out").chapters[0].comparison.rows) == 2


KILLED_AT = """
import os, shutil, sys
from drbench.cli import main
def die(*arguments, **options):
    os._exit(9)
{} = die
if sys.argv[1] == "report":
    from drbench.report import build
    build.draw = lambda *_: []
main()
"""


def killed(function, *words):
    assert subprocess.run([sys.executable, "-P", "-c", KILLED_AT.format(function), *map(str, words)]).returncode == 9


def test_a_killed_clean_can_be_repeated_and_leaves_nothing(store):
    cell(store, [0.5, 0.6, 0.7])
    first, second, kept = store.folders()
    words = ["clean", first.run_id, second.run_id, "--yes", "--results", store.path]
    killed("shutil.rmtree", *words)
    (store.path / f"runs/.removing-{second.run_id}").mkdir()  # as 7c89499 left it
    (store.path / f"runs/.removing-{second.run_id}/spec.json").touch()
    command(*words)
    assert list((store.path / "runs").iterdir()) == [kept.path]
    assert "No run" in command(*words, status=2)


@pytest.mark.parametrize("name", ["pack", "report", "unpack"])
def test_what_a_killed_command_was_writing_is_removed_by_the_next(store, tmp_path, name):
    cell(store, [0.5])
    command("pack", "--results", store.path, "--out", tmp_path / "pack")
    out = tmp_path / "out"
    words = (
        ["unpack", tmp_path / "pack", "--results", out]
        if name == "unpack"
        else [name, "--results", store.path, "--out", out]
    )
    killed("os.replace", *words)
    assert list(out.rglob(".partial-*"))
    in_use = scratch_beside(out / "of a process that lives.json")
    in_use.touch()
    command(*words)
    assert list(out.rglob(".partial-*")) == [in_use]
