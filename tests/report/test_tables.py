import io
import shutil
import subprocess

import pandas as pd
import pytest
from rich.console import Console

from drbench.errors import InputError
from drbench.report.build import write_report
from drbench.report.terminal import print_table
from drbench.selection import Rule
from support import made_up_spec, store_run

NASTY = "my_set & 50% <b> [bold]#$^~\\{é眼"


def cell(store, method, dataset, kappas, ended=1e9, **fields):
    for seed, kappa in enumerate(kappas):
        store_run(store, made_up_spec(method, dataset, seed, **fields), [(kappa, kappa / 2), (0.1, 0.1)], ended=ended)


def report(store, rule=Rule.PAPER):
    out = store.path.parent / "report"
    write_report(store, out, rule)
    return {path.name: path.read_text() for path in out.iterdir()}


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
    assert row(latex, "ViT-B/16") == [r"82.0$\pm$2.0", r"41.0$\pm$1.0", *["--"] * 8]
    assert row(latex, r"CORN$^{\dagger}$") == ["--"] * 10
    dodr = row(latex, r"D-ODR$^{\dagger}$")
    assert dodr[0] == r"\textbf{85.0$\pm$7.1}\,{\scriptsize(n=2)}" and dodr[8] == r"\textbf{60.0}\,{\scriptsize(n=1)}"
    assert row(latex, r"D-ODR$^{\ddagger}$")[0] == r"\textbf{70.0$\pm$0.0}"  # the best of its own backbone
    labels = [line.split(" &")[0].split("$")[0] for line in latex.split("\\midrule\n")[1].splitlines()[:11]]
    assert labels == [
        "ViT-B/16",
        "RETFound",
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
    kappas = [row(files["table2-paper.tex"], label)[0] for label in ("Baseline", "w/o Dir.", "w/o FC", "D-ODR")]
    assert kappas == [r"50.0$\pm$0.0", "--", r"\textbf{70.0$\pm$0.0}", r"60.0$\pm$0.0"]
    assert "70.0" not in files["table1-paper.tex"] and "90.0" not in files["table2-paper.tex"]


def test_only_runs_that_differ_in_seed_alone_are_averaged(store):
    cell(store, "dodr", "idrid", [0.1] * 3, data_digest="old")
    cell(store, "dodr", "idrid", [0.2], ended=2e9)
    cell(store, "dodr", "idrid", [0.3] * 3, overrides={"lambda": 0.5}, data_digest="old")
    cell(store, "dodr", "idrid", [0.4] * 3, profile="laptop")
    files = report(store)
    latex = files["table1-paper.tex"]
    assert row(latex, r"D-ODR$^{\dagger}$")[0] == r"20.0\,{\scriptsize(n=1)}"
    assert "30.0" in row(latex, r"D-ODR$^{\dagger}$ (lambda=0.5)")[0]
    assert "left out for dodr on IDRiD" in latex and "different versions of IDRiD" in latex
    assert "40.0" in row(files["table1-laptop.tex"], r"D-ODR$^{\dagger}$")[0]
    runs = pd.read_csv(io.StringIO(files["runs.csv"]))
    assert len(runs) == 10 and set(runs[runs.superseded].qwk) == {0.1}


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
def test_a_terminal_shows_every_figure_whole_and_names_as_text(store, tmp_path, width):
    for index, dataset in enumerate(["aptos", "ddr", "[bold]x"]):
        cell(store, "mse", dataset, [0.5 + index / 10, 0.7 + index / 10])
    console = Console(file=io.StringIO(), width=width)
    print_table(write_report(store, tmp_path / "report").tables[0], console)
    assert all(text in console.file.getvalue() for text in ("60.0 ± 14.1 (n=2)", "80.0 ± 14.1 (n=2)", "[bold]x"))


def test_a_name_is_no_formula_in_the_csv(store):
    cell(store, "mse", "=1+1", [-0.5])
    assert ",'=1+1," in report(store)["runs.csv"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_tables_compile_whatever_the_names(store, tmp_path):
    cell(store, "mse", "aptos", [0.8, 0.7, 0.6], synthetic=True)
    cell(store, "dodr", NASTY, [0.5], backbone="timm:a_b")
    cell(store, "mine", "ddr", [0.5], title="[1] " + NASTY, overrides={"my_key": "a%b"})
    inputs = "".join(rf"\input{{report/{name}}}" for name in report(store) if name.endswith(".tex"))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "all.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0 and b"Overfull" not in done.stdout, done.stdout.decode(errors="replace")[-2000:]
