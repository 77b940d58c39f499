"""The report of the protocols `dg` and `esdg`."""

import io
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn import metrics

from drbench import api
from drbench.core.fits import Evaluation
from drbench.plan.cells import Membership
from drbench.plan.study import Study, read_study
from drbench.report.formats import print_table
from drbench.report.redo import redo
from drbench.report.verdicts import judge
from drbench.results.reading import read_results
from drbench.results.resampling import target_weights
from drbench.results.store import Store
from drbench_datasets.cards import CARDS
from drbench_datasets.dataset import departures_of
from drbench_datasets.protocols import GDRBENCH_DOMAINS
from support import (
    FROZEN,
    command,
    dataset_of,
    grid_of,
    made_up_spec,
    mirrored,
    predictions,
    report_on,
    request,
    store_predictions,
    train_here,
)

THREE = ("aptos", "ddr", "idrid")


def simulate(store, method, protocol, dataset, seed=0, domains=THREE, *, noise=0.8, **about):
    """A method's errors belong to the images, so that every source and seed makes the same ones."""
    others = sorted(set(domains) - {dataset})
    spec = made_up_spec(method, dataset, seed, protocol=protocol, others=others, data_digest="+".join(domains))
    titles = [made_up_spec(dataset=name).description.dataset_title for name in others]
    spec = replace(spec, description=replace(spec.description, other_titles=titles, **about))
    targets = [dataset] if protocol == "dg" else others
    truth = np.concatenate([np.random.default_rng([*name.encode()]).integers(5, size=120) for name in targets])
    errors = np.concatenate([np.random.default_rng([*(method + name).encode()]).normal(size=120) for name in targets])
    folder = store_predictions(store, spec, truth, (truth + noise * errors)[None])
    groups = np.arange(len(truth)) // 2
    np.savez(folder.predictions_file, **predictions(folder), dataset=np.repeat(targets, 120), group=groups)
    return folder


def by_scikit_learn(folder, target=None):
    stored, epoch = predictions(folder), folder.chosen().epoch - 1
    own = stored["dataset"] == target if target else slice(None)
    truth, grades, scores = stored["truth"][own], stored["grade"][epoch, own], stored["score"][epoch, own]
    pairs = [(np.isin(truth, (low, high)), high) for high in range(5) for low in range(high)]
    found = {
        "QWK": metrics.cohen_kappa_score(truth, grades, labels=range(5), weights="quadratic"),
        "Accuracy": metrics.accuracy_score(truth, grades),
        "Macro F1": metrics.f1_score(truth, grades, average="macro"),
        "AUC of the probabilities": np.nan,
        "AUC of the score": np.mean([metrics.roc_auc_score(truth[two] == high, scores[two]) for two, high in pairs]),
    }
    if "probabilities" in stored:
        chances = stored["probabilities"][epoch, own]
        found["AUC of the probabilities"] = metrics.roc_auc_score(truth, chances, multi_class="ovo")
    return 100 * pd.Series(found)


def test_scikit_learn_recomputes_the_tables_of_trained_runs_and_a_pack_gives_the_same(places, store, tmp_path):
    runs = {
        (protocol, folder.spec.description.method_title, folder.spec.dataset): folder
        for protocol in ("dg", "esdg")
        for folder in train_here(places, "mse,corn", *FROZEN, datasets="aptos,ddr,messidor", protocol=protocol)
    }
    report_on(store, out := tmp_path / "report")
    titles = {"aptos": "APTOS", "ddr": "DDR", "messidor": "Messidor"}
    alone = pd.read_csv(out / "tables/targets-smoke-esdg.csv").set_index(["model", "section"])
    for method in ("MSE", "CORN"):
        for protocol, suffix in {"dg": " (synthetic)", "esdg": " → others (synthetic)"}.items():
            expected = pd.DataFrame({titles[n] + suffix: by_scikit_learn(runs[protocol, method, n]) for n in titles})
            expected["Mean"] = expected.mean(axis=1)
            table = pd.read_csv(out / f"tables/table1-smoke-{protocol}.csv").set_index(["model", "section"])
            np.testing.assert_allclose(table.loc[method].loc[expected.index, expected.columns], expected, atol=1e-6)
            assert expected.Mean.isna().sum() == (method == "MSE")
        run = runs["esdg", method, "ddr"]
        expected = pd.DataFrame({titles[name]: by_scikit_learn(run, name) for name in ("aptos", "messidor")})
        expected = expected.assign(Mean=expected.mean(axis=1), Pooled=by_scikit_learn(run), DDR=np.nan)
        ours = alone.loc[method].loc[expected.index + ", trained on DDR", expected.columns]
        np.testing.assert_allclose(ours, expected, atol=1e-6)

    assert set(pd.read_csv(out / "runs.csv").query("dataset == 'ddr'").others) == {"aptos, messidor"}
    assert len(mirrored(store, "params.others = 'aptos, messidor'")[1]) == 4
    page = (out / "index.html").read_text()
    assert all(text in page for text in ("<dt>Protocol dg", "<dt>Protocol esdg", "<dt>Source, target"))

    command("pack", "--results", store.path, "--out", pack := tmp_path / "pack")
    assert all(len(text := file.read_text()) < 120_000 and ".png" not in text for file in pack.iterdir())
    command("unpack", pack, "--results", tmp_path / "theirs")
    report_on(Store(tmp_path / "theirs"), tmp_path / "again")
    for file in (out / "comparisons.csv", *out.glob("tables/*")):
        assert (tmp_path / "again" / file.relative_to(out)).read_text() == file.read_text()


def test_a_target_has_the_same_resamples_in_every_pooled_set_and_none_of_another_targets():
    pairs = np.arange(30) // 2
    first = target_weights(np.r_[pairs, 15 + pairs], {"a": slice(0, 30), "b": slice(30, 60)})
    second = target_weights(np.r_[pairs, 15 + np.arange(7)], {"b": slice(0, 30), "c": slice(30, 37)})
    assert (first[30:] == second[:30]).all() and (first[::2] == first[1::2]).all()
    assert (first[:30].sum(axis=0) == 30).all()
    assert abs(np.corrcoef(first[:30].ravel(), first[30:].ravel())[0, 1]) < 0.03


@pytest.mark.parametrize("protocol", ["dg", "esdg"])
def test_the_average_has_the_spread_of_a_plain_bootstrap_that_draws_each_target_once(store, protocol):
    runs = {
        (method, name): predictions(simulate(store, method, protocol, name, seed))
        for method in ("mse", "corn")
        for name in THREE
        for seed in range(2)
    }

    def kappa(run, drawn):
        rows = np.concatenate([np.flatnonzero(run["dataset"] == n)[drawn[n]] for n in THREE if n in run["dataset"]])
        truth, grades = run["truth"][rows], run["grade"][0, rows]
        return 1 - np.mean((truth - grades) ** 2) / (truth.var() + grades.var() + (truth.mean() - grades.mean()) ** 2)

    rng, averages = np.random.default_rng(0), []
    for _ in range(1000):
        drawn = {name: (2 * rng.integers(60, size=(60, 1)) + (0, 1)).ravel() for name in THREE}
        averages.append(np.mean([kappa(runs["corn", name], drawn) - kappa(runs["mse", name], drawn) for name in THREE]))
    widths = api.compare(store.path).query("metric == 'qwk'").set_index("dataset").half_width_images
    assert widths["all"] == pytest.approx(1.96 * np.std(averages), rel=0.08)
    if_independent = np.linalg.norm(widths[list(THREE)]) / 3
    # Each target is in two of the three pooled sets.
    assert widths["all"] / if_independent == pytest.approx(np.sqrt(2) if protocol == "esdg" else 1, rel=0.05)


def test_other_domains_have_their_own_tables_and_supersede_nothing(store, tmp_path):
    for domains, noise in {THREE: 0.5, THREE[:2]: 1.5}.items():
        for method in ("mse", "corn"):
            for name in domains:
                simulate(store, method, "dg", name, domains=domains, noise=noise)
    request(store, store.folders()[0].spec)
    found = read_results(Study(results=store.path)).standing
    assert not (found.superseded or found.outdated_data)
    three, two = report_on(store, tmp_path).chapters  # the larger leads
    assert two.title.endswith("over APTOS and DDR") and "over APTOS, DDR and IDRiD" in three.tables[0].conditions
    means = sorted(pd.read_csv(file).APTOS[0] for file in tmp_path.glob("tables/table1-paper-dg-*.csv"))
    assert len(means) == 2 and means[0] < 75 < 85 < means[1]
    assert set(pd.read_csv(tmp_path / "comparisons.csv").domains) == {"aptos, ddr", "aptos, ddr, idrid"}


def test_a_mean_needs_every_target_and_takes_the_seeds_that_all_have(store, tmp_path):
    for name in THREE:
        simulate(store, "mse", "dg", name)
    simulate(store, "mse", "dg", "aptos", seed=1, noise=3)
    simulate(store, "corn", "dg", "aptos")
    report_on(store, tmp_path)
    table = pd.read_csv(tmp_path / "tables/table1-paper-dg.csv").query("section == 'QWK'").set_index("model")
    first = api.load_results(store.path).query("method == 'mse' and seed == 0").qwk.mean()
    assert table.Mean["MSE"] == pytest.approx(100 * first) and np.isnan(table.Mean["CORN"])


@pytest.mark.parametrize(
    ("protocol", "domains", "named"),
    [
        ("dg", THREE, THREE),
        ("esdg", THREE, THREE),
        ("esdg", (*GDRBENCH_DOMAINS, "ddr"), ("gdrbench",)),
        ("dg", (*GDRBENCH_DOMAINS, "ddr"), sorted([*GDRBENCH_DOMAINS, "ddr"])),
    ],
)
def test_the_study_and_the_commands_of_a_partial_grid_ask_for_its_domains(
    generated, store, tmp_path, protocol, domains, named
):
    spec = simulate(store, "mse", protocol, "aptos", domains=domains).spec
    chapters = report_on(store, tmp_path).chapters
    studies, commands = redo([chapters[0].verdicts])
    (tmp_path / "study.toml").write_text(studies["study.toml"])
    study, [words] = read_study(tmp_path / "study.toml"), map(shlex.split, chapters[0].gap_commands)
    assert ",".join(study.datasets) == words[words.index("--datasets") + 1] == ",".join(named)
    assert Membership(study, [spec]).swept(spec) == [] and sum(
        each.startswith("bench data") for each in commands
    ) == len(domains)
    planned = grid_of("mse", study.datasets, seeds="0", protocol=protocol, root=generated).runs
    assert (spec.dataset, tuple(spec.others)) in [(run.dataset, run.others) for run in planned]


@pytest.mark.parametrize("stored_format", [2, 3])
def test_only_the_uncropped_domain_is_prepared_without_the_crop(store, stored_format):
    aptos = replace(dataset_of([(0, "train", None, "x")]), card=replace(CARDS["aptos"], preparation="uncropped"))
    about = {"uncropped": ["aptos"]} if stored_format == 3 else {"data_departures": departures_of(aptos)}
    file = simulate(store, "mse", "dg", "ddr", preparation="uncropped", **about).spec_file
    file.write_text(file.read_text().replace('"format": 3', f'"format": {stored_format}'))
    _, commands = redo(judge(Study(results=store.path))[1])
    assert [each.split()[3] for each in commands if "--no-crop" in each] == ["aptos"]


def test_the_transfer_table_names_the_sources_and_shows_no_result_on_them(store, tmp_path):
    folder = simulate(store, "mse", "dg", "ddr")
    for name in ("aptos", "clinic"):
        folder.add_evaluations(Evaluation(name, name, False, "digest", [], 100, 0.9, 0.9, 2e9))
    report_on(store, tmp_path)
    table = pd.read_csv(tmp_path / "tables/transfer-paper-dg.csv")
    assert list(table.section) == ["Trained on APTOS and IDRiD"]
    assert [name for name in table if name.endswith("QWK")] == ["Tested on DDR QWK", "Tested on clinic QWK"]


def test_a_terminal_cuts_no_number_of_six_sources(store, tmp_path):
    for name in GDRBENCH_DOMAINS:
        for seed in range(2):
            simulate(store, "mse", "esdg", name, seed, GDRBENCH_DOMAINS)
    table, console = (
        report_on(store, tmp_path).chapters[0].tables[0],
        Console(file=io.StringIO(), width=80),
    )
    print_table(table, console)
    assert all(entry.plain in console.file.getvalue() for row in table.rows for entry in row.entries)
