import io
import itertools
import shlex
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from rich.console import Console

from drbench import api
from drbench.core.fits import Evaluation, Rule
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.report.formats import print_table
from support import command, made_up_spec, report_on, request, simulate_run, store_run


def cell(store, method, dataset, kappas, ended=1e9, **fields):
    for seed, kappa in enumerate(kappas):
        store_run(store, made_up_spec(method, dataset, seed, **fields), [(kappa, kappa / 2), (0.1, 0.1)], ended=ended)


def report(store, rule=Rule.PAPER):
    out = store.path.parent / "report"
    report_on(store, out, select=rule, as_published=True)  # most of these runs have only their histories
    return {path.name: path.read_text() for path in [out / "runs.csv", *out.glob("tables/*")]}


def row(latex, label):
    [line] = [line for line in latex.splitlines() if line.startswith(f"{label} &")]
    return line.removesuffix(r" \\").split(" & ")[1:]


def test_table_1_has_the_papers_layout(store):
    cell(store, "mse", "aptos", [0.80, 0.82, 0.84])
    cell(store, "dodr", "aptos", [0.90, 0.80])
    cell(store, "dodr", "idrid", [0.6])
    cell(store, "dodr", "aptos", [0.7, 0.7, 0.7], backbone="retfound")
    latex = report(store)["table1-paper.tex"]
    assert [title.split("{")[-1][:-1] for title in row(latex, "Model")] == [
        "APTOS",
        "Messidor",
        "DeepDR",
        "DDR",
        "IDRiD",
    ]
    assert row(latex, r"MSE$^{\dagger}$") == [r"82.0$\pm$2.0", r"41.0$\pm$1.0", *["--"] * 8]
    assert row(latex, r"CORN$^{\dagger}$") == ["--"] * 10
    dodr = row(latex, r"D-ODR$^{\dagger}$")
    assert dodr[0] == r"\textbf{85.0$\pm$7.1}\,{\scriptsize(n=2)}" and dodr[8] == r"60.0\,{\scriptsize(n=1)}"
    assert row(latex, r"D-ODR$^{\ddagger}$")[0] == r"70.0$\pm$0.0"  # alone on its backbone, and so not bold
    labels = [line.split(" &")[0].split("$")[0] for line in latex.split("\\midrule\n")[1].splitlines()[:11]]
    assert labels == [
        *["MSE"] * 2,
        "CORN",
        "POEs",
        "GOL",
        "Ord2Seq",
        "CLIP-DR",
        *["AOR-DR"] * 2,
        *["D-ODR"] * 2,
    ]


def test_table_2_holds_the_ablations_and_shares_the_other_cells(store):
    for method, kappa in {"mse": 0.5, "dodr-no-fc": 0.7, "dodr": 0.6, "corn": 0.9}.items():
        cell(store, method, "idrid", [kappa] * 3)
    files = report(store)
    labels = (rf"{name}$^{{\dagger}}$" for name in ("MSE", "D-ODR w/o Dir.", "D-ODR w/o FC", "D-ODR"))
    kappas = [row(files["table2-paper.tex"], label)[0] for label in labels]
    names = [list(pd.read_csv(io.StringIO(files[f"table{n}-paper.csv"])).model[:2]) for n in (1, 2)]
    assert names == [["ViT-B/16", "CORN†"], ["Baseline", "w/o Dir."]]
    assert kappas == [r"50.0$\pm$0.0", "--", r"\textbf{70.0$\pm$0.0}", r"60.0$\pm$0.0"]
    assert "70.0" not in files["table1-paper.tex"] and "90.0" not in files["table2-paper.tex"]


def test_only_runs_that_differ_in_seed_alone_are_averaged(store):
    cell(store, "dodr", "idrid", [0.1] * 3, data_digest="old")
    cell(store, "dodr", "idrid", [0.2], ended=2e9)
    cell(store, "dodr", "idrid", [0.3] * 3, overrides={"lambda": 0.5})
    cell(store, "dodr", "idrid", [0.4] * 3, profile="laptop")
    files = report(store)
    latex = files["table1-paper.tex"]
    assert row(latex, r"D-ODR$^{\dagger}$")[0] == r"20.0\,{\scriptsize(n=1)}"
    assert "30.0" not in latex and "30.0" in row(files["sweeps-paper.tex"], r"D-ODR$^{\dagger}$, lambda=0.5")[0]
    assert "left out for dodr on IDRiD" in latex
    assert "40.0" in row(files["table1-laptop.tex"], r"D-ODR$^{\dagger}$")[0]
    runs = pd.read_csv(io.StringIO(files["runs.csv"]))
    assert len(runs) == 10 and set(runs[runs.superseded].qwk) == {0.1}


def test_the_sweeps_leave_out_a_dataset_on_which_nothing_was_swept(store):
    cell(store, "dodr", "aptos", [0.9] * 3)
    cell(store, "dodr", "idrid", [0.2] * 3)
    cell(store, "dodr", "idrid", [0.3] * 3, overrides={"lambda": 0.5})
    latex = report(store)["sweeps-paper.tex"]
    assert row(latex, r"D-ODR$^{\dagger}$, lambda=1") == [r"20.0$\pm$0.0", r"10.0$\pm$0.0"]


def test_a_sweep_shows_only_the_datasets_on_which_its_own_setting_varied(store):
    for dataset, overrides in {"aptos": {"batch_size": 32}, "idrid": {"lambda": 0.5}}.items():
        cell(store, "dodr", dataset, [0.4] * 3)
        cell(store, "dodr", dataset, [0.6] * 3, overrides=overrides)
    latex = report(store)["sweeps-paper.tex"]
    centre = [r"40.0$\pm$0.0", r"20.0$\pm$0.0"]
    assert row(latex, r"D-ODR$^{\dagger}$, lambda=1") == ["--", "--", *centre]
    assert row(latex, r"D-ODR$^{\dagger}$, batch\_size=128") == [*centre, "--", "--"]


def test_runs_csv_has_full_precision_and_follows_the_rule(store):
    cell(store, "mse", "aptos", [2 / 3])
    store_run(store, made_up_spec("corn"), [(0.9, 0.9)], done=False)
    header, line = report(store)["runs.csv"].splitlines()
    assert header.startswith("run_id,method,backbone,dataset,seed,profile,protocol,epoch,qwk,f1,")
    assert line.startswith(f"{made_up_spec().run_id},mse,vit-b16,aptos,0,paper,paper,1,{2 / 3},{1 / 3},")
    assert ",2,0.1,0.1,last," in report(store, Rule.LAST)["runs.csv"]


def test_the_report_is_the_same_after_the_database_is_lost(store):
    cell(store, "mse", "aptos", [0.8, 0.7])
    cell(store, "dodr", "ddr", [0.6])
    before = report(store)
    moved = type(store)(store.path.rename(store.path.with_name("moved")))
    (moved.path / "mlflow.db").unlink()
    assert report(moved) == before and not store.path.exists()


def test_no_finished_run_gives_a_message_and_no_tables(store):
    with pytest.raises(InputError, match="There are no runs"):
        report(store)
    store_run(store, made_up_spec(), [(0.5, 0.5)], done=False)
    with pytest.raises(InputError, match="has finished yet"):
        report(store)


@pytest.mark.parametrize("width", [60, 80, 200])
def test_a_terminal_shows_every_number_whole_and_names_as_text(store, tmp_path, width):
    for index, dataset in enumerate(["aptos", "ddr", "[bold]x"]):
        cell(store, "mse", dataset, [0.5 + index / 10, 0.7 + index / 10])
    console = Console(file=io.StringIO(), width=width)
    print_table(report_on(store, tmp_path / "report").chapters[0].tables[0], console)
    assert all(text in console.file.getvalue() for text in ("60.0 ± 14.1 (n=2)", "80.0 ± 14.1 (n=2)", "[bold]x"))


def test_a_name_is_no_formula_in_the_csv(store):
    cell(store, "mse", "=1+1", [0.5])
    assert ",'=1+1," in report(store)["runs.csv"]


def test_a_sweep_without_its_centre_keeps_its_rows_in_table_1(store):
    for weight in (0.5, 2.0):
        cell(store, "dodr", "idrid", [weight / 4], overrides={"lambda": weight, "epochs": 3})
    latex = report(store)["table1-paper.tex"]
    assert "12.5" in row(latex, r"D-ODR$^{\dagger}$ (lambda=0.5)")[0] and "All runs on ViT-B/16 have epochs=3." in latex


def test_published_figures_are_marked_and_only_the_papers_conditions_pass_without_a_warning(store):
    cell(store, "dodr", "aptos", [0.88, 0.89, 0.90])
    cell(store, "dodr", "aptos", [0.88], profile="laptop", departures=["APTOS is a low-resolution copy here."])
    cell(store, "stage-aware", "aptos", [0.81], backbone="resnet50")
    files = report(store)
    assert row(files["published1-paper.tex"], r"D-ODR$^{\dagger}$")[:3] == [r"89.0$\pm$1.0", r"89.8$\pm$0.8", "$-$0.8"]
    assert (
        "Ours & Published" in files["published1-paper.tex"] and "no reproduction" not in files["published1-paper.tex"]
    )
    for suffix in ("tex", "md", "csv"):
        assert (
            "no reproduction. The profile is laptop. APTOS is a low-resolution" in files[f"published2-laptop.{suffix}"]
        )
    assert row(files["stage-aware-paper.tex"], "Stage-aware (published)") == ["0.8992", "0.3871"]


def test_a_partial_grid_comes_with_the_commands_that_complete_it(store, tmp_path):
    cell(store, "mse", "aptos", [0.5] * 3, profile="laptop", overrides={"epochs": 3})
    cell(store, "dodr", "aptos", [0.5], profile="laptop", overrides={"epochs": 3})
    planned = set()
    for line in report_on(store, tmp_path / "report").chapters[0].gap_commands:
        flags = dict(zip(*[iter(shlex.split(line)[2:])] * 2, strict=True))
        assert (flags["--profile"], flags["--set"], flags["--backbone"]) == ("laptop", "epochs=3", "vit-b16")
        planned |= set(itertools.product(flags["--methods"].split(","), flags["--datasets"].split(",")))
    assert len(planned) == 8 * 4 - 1 and ("mse", "aptos") not in planned
    cell(store, "dodr-no-fc", "aptos", [0.5], profile="laptop", overrides={"epochs": 3})
    assert "dodr-no-msd" in " ".join(report_on(store, tmp_path / "report").chapters[0].gap_commands)


def test_a_new_report_removes_its_own_stale_files_and_no_others(store, tmp_path):
    cell(store, "mse", "aptos", [0.5], profile="laptop")
    report(store)
    (tmp_path / "report/tables/mine.tex").write_text("kept")
    shutil.rmtree(store.path / "runs")
    cell(store, "mse", "aptos", [0.5])
    assert [name for name in report(store) if "paper" not in name] == ["runs.csv", "mine.tex"]


@pytest.mark.parametrize("old", [{"weights": {"weights": "old"}}, {"pipeline_version": 0}])
def test_versions_of_the_weights_or_the_pipeline_never_share_a_table_and_the_last_one_asked_for_is_shown(store, old):
    for dataset in ("aptos", "ddr"):
        cell(store, "dodr", dataset, [0.11], **old)
    cell(store, "dodr", "ddr", [0.22], ended=1.1e9, overrides={"k": 5})
    assert shown_kappas(store) == {22}
    request(store, made_up_spec("dodr", "ddr", **old))
    assert shown_kappas(store) == {11}


def shown_kappas(store):
    table = pd.read_csv(io.StringIO(report(store)["table1-paper.csv"]))
    return set(table[["APTOS QWK", "DDR QWK"]].apply(pd.to_numeric).stack().dropna().round())


def test_methods_on_different_versions_of_a_dataset_are_not_compared(store):
    cell(store, "mse", "ddr", [0.11], data_digest="old")
    cell(store, "dodr", "ddr", [0.22], ended=2e9)
    assert shown_kappas(store) == {22}


def test_the_baseline_with_the_same_settings_is_the_one_compared(store):
    for method, noise, overrides in [("mse", 2, {}), ("mse", 0.5, {"epochs": 200}), ("dodr", 0.5, {"epochs": 200})]:
        simulate_run(store, made_up_spec(method, overrides=overrides), noise=noise)
    [line] = pd.read_csv(io.StringIO(report(store)["differences-paper.csv"])).to_dict("records")
    assert line["model"] == "D-ODR† (epochs=200) vs MSE† (epochs=200)" and abs(line["QWK Difference"]) < 3


def test_one_seed_gives_no_p_value(store):
    for method, seeds in {"mse": 3, "corn": 1, "dodr": 3}.items():
        for seed in range(seeds):
            simulate_run(store, made_up_spec(method, seed=seed))
    table = pd.read_csv(io.StringIO(report(store)["differences-paper.csv"])).set_index("model")
    assert table["QWK p"].notna().to_dict() == {"CORN† vs MSE†": False, "D-ODR† vs MSE†": True}
    assert table["QWK Verdict"]["CORN† vs MSE†"] == "cannot tell"


def test_runs_on_generated_images_never_displace_runs_on_real_ones(store):
    cell(store, "mse", "aptos", [0.11])
    cell(store, "mse", "aptos", [0.99], ended=2e9, synthetic=True, data_digest="generated")
    real, generated = sorted(store.folders(), key=lambda folder: folder.spec.description.synthetic)
    for folder in (real, generated):
        request(store, folder.spec)
    assert shown_kappas(store) == {11} and "no newer run" not in report(store)["table1-paper.md"]
    command("clean", "--results", store.path, "--superseded", "--yes")
    assert real.path.exists() and not generated.path.exists()


def test_a_score_on_generated_images_never_replaces_one_on_real_images(store):
    folder, real = (
        store_run(store, made_up_spec(), [(0.5, 0.5)]),
        Evaluation("ddr", "DDR", False, "a", [], 9, 0.4, 0.4, 1),
    )
    for each in (real, replace(real, synthetic=True, qwk=0.9, ended=2)):
        folder.add_evaluations(each)
    assert folder.evaluations() == [real]


def test_a_verdict_names_the_shared_settings_in_which_its_two_rows_differ(store, tmp_path, caplog):
    for seed in range(3):
        short = made_up_spec("mse", seed=seed, overrides={"epochs": 1}, recipe=Recipe(epochs=1))
        simulate_run(store, short, noise=2, epochs=1)
        simulate_run(store, made_up_spec("dodr", seed=seed, overrides={"k": 5}), noise=0.4)
    [chapter], said = report_on(store, tmp_path).chapters, "epochs=100 against 1"
    assert said in chapter.answer[0] and "k=5 against" not in " ".join(chapter.answer + chapter.warnings)
    assert f"better ({said})" in (tmp_path / "tables/differences-paper.md").read_text()
    assert said in (tmp_path / "tables/differences-paper.tex").read_text()
    assert set(api.compare(store.path).unequal_settings) == {said} and said in caplog.text


def test_a_plugin_with_the_name_of_a_published_method_keeps_its_title_and_gets_no_published_number(store):
    cell(store, "dodr", "aptos", [0.5], method_version="1+abc", title="Mine")
    files = report(store)
    assert "Mine†" in files["table1-paper.md"] and "published1-paper.md" not in files
