"""What the page and the terminal say, without a browser."""

import base64
import html
import json
import re
import shlex
from dataclasses import replace
from functools import partial

from drbench.cli.results import show_report
from drbench.core.fits import Evaluation
from drbench.core.spec import Recipe
from drbench.plan.cells import Membership
from drbench.plan.study import Study, read_study
from drbench.report.chapter import Chapter
from drbench.report.findings import answer
from drbench.report.formats import latex_table, markdown
from drbench.report.redo import redo
from drbench.report.verdicts import judge
from drbench_datasets import prepare
from support import command, drawing, made_up_spec, plan, report_on, simulate_run, store_run


def verdicts(store, study=None, **options):
    return judge(read_study(study, results=store.path, **options))[1]


def chapters(store, **options):
    return [Chapter(each, [], []) for each in verdicts(store, **options)]


def tables(store, **options):
    return {table.name.removesuffix("-paper"): table for table in chapters(store, **options)[0].tables}


def cell(store, method, dataset, kappa, **fields):
    return [store_run(store, made_up_spec(method, dataset, n, **fields), [(kappa, 1 - kappa)]) for n in range(3)]


def test_the_answer_ranks_only_means_over_the_same_datasets(store):
    cell(store, "mse", "aptos", 0.8)
    assert "nothing to compare" in answer(verdicts(store)[0])[0]
    for method, dataset, kappa in [("mse", "idrid", 0.6), ("corn", "aptos", 0.9), ("corn", "idrid", 0.6)]:
        cell(store, method, dataset, kappa)
    cell(store, "gol", "aptos", 0.85)
    kappa, f1, scope = chapters(store, as_published=True)[0].answer
    assert kappa.startswith("CORN† has the highest QWK averaged over APTOS and IDRiD: 75.0")
    assert f1.startswith("MSE† has the highest F1") and "it is the baseline" in f1 and "out GOL†" in scope
    assert "for lack of a dataset: GOL†" in tables(store)["ranks"].caption
    cell(store, "gol", "idrid", 0.65)
    assert chapters(store, as_published=True)[0].answer[0].startswith("CORN† and GOL† share the highest QWK")


def test_the_answer_gives_the_verdict_on_the_best_overall_and_on_each_dataset(store):
    for seed in range(3):
        for method, noise in {"mse": 0.8, "dodr": 0.4}.items():
            simulate_run(store, made_up_spec(method, "aptos", seed), noise=noise, images=1500)
            simulate_run(store, made_up_spec(method, "idrid", seed), noise=noise, images=100)
    [chapter] = chapters(store)
    [contrast], [leaders] = chapter.verdicts.contrasts, chapter.tables_of("leaders")
    expected = [100 * contrast.judgements[name, "qwk"].difference.interval[0] for name in (None, "aptos", "idrid")]
    assert [row.label for row in leaders.rows] == ["Overall", "APTOS", "IDRiD"]
    assert [row.entries[2].numbers["low"] for row in leaders.rows] == expected
    assert "it is better than MSE†: +" in chapter.answer[0]


def test_captions_of_tables_and_figures_name_only_their_own_backbones(store, tmp_path):
    for method, backbone in [("mse", "vit-b16"), ("dodr", "vit-b16"), ("stage-aware", "resnet50")]:
        simulate_run(store, made_up_spec(method, backbone=backbone))
    [chapter] = report_on(store, tmp_path, figures=True).chapters
    captions = {table.name: table.full_caption for table in chapter.tables}
    captions |= {f"figure {picture.name}": picture.caption for picture in chapter.pictures}
    with_both = {name for name, caption in captions.items() if "resnet50" in caption and "ViT-B/16" in caption}
    names = ("table1", "ranks", "sets", "measures", "screening", "recall", "cost")
    assert with_both == {*(f"{name}-paper" for name in names), "figure confusion-paper-aptos"}
    assert "resnet50" in captions["stage-aware-paper"] and "ViT-B/16" in captions["figure differences-paper"]


def test_every_link_leads_to_the_runs_whose_mean_it_is(store, tmp_path):
    for seed in range(3):
        folder = simulate_run(store, made_up_spec(seed=seed, profile="laptop", recipe=Recipe(trainable_blocks=1)))
        folder.add_evaluations(Evaluation("ddr", "DDR", False, "data", [], 10, 0.1 + seed / 10, 0.05, ended=2))
    report_on(store, tmp_path, select="last")
    page = (tmp_path / "index.html").read_text()
    links = set(re.findall(r'<a href="#(cell-[^"]+)"><span>([0-9.]+)', page))
    for anchor, shown in links:
        body = re.search(rf'<tbody id="{anchor}">(.*?)</tbody>', page, re.DOTALL)[1]
        columns = zip(*re.findall(r"<td>([0-9.]+)</td><td>([0-9.]+)</td></tr>", body), strict=True)
        assert min(abs(sum(map(float, column)) / 3 - float(shown)) for column in columns) < 0.1
    assert len({anchor for anchor, _ in links}) == 3 and {"20.0", "5.0"} <= {shown for _, shown in links}
    assert "trains only the last block of ViT-B/16" in page
    assert re.search(r"bench data prepare ddr --from DIR\n.*\nbench eval( \w{8}){3} --datasets ddr\n", page)


def asked_for(studies, places, folder):
    ids = []
    for name, text in studies.items():
        (folder / name).write_text(text)
        planned = command("run", "--study", folder / name, "--data", places.root.path, "--dry-run", "--json")
        ids += [run["run_id"] for run in json.loads(planned)]
    return sorted(ids)


def finished(places, *arguments, **flags):
    folders = [store_run(places.store, run.folder.spec, [(0.5, 0.5)]) for run in plan(places, *arguments, **flags)]
    return [folder.run_id for folder in folders]


def test_the_studies_on_the_page_ask_for_exactly_its_runs(places, tmp_path):
    ids = finished(places, "mse,corn", datasets="aptos,ddr", seeds="0,1")
    ids += finished(places, "dodr", "k=5", datasets="aptos,ddr", seeds="0,1")
    assert list(redo(verdicts(places.store))[0]) == ["study.toml"]
    ids += finished(places, "dodr", "k=5", "lambda=0.5,2", datasets="ddr")
    ids += finished(places, "dodr", "k=5", "lambda=1", "directed=false", datasets="ddr")
    ids += finished(places, "mse", protocol="holdout", tune=2)
    ids += finished(places, "mse", protocol="dg", datasets="aptos,ddr")
    studies, commands = redo(verdicts(places.store, baseline="corn"))
    assert set(asked_for(studies, places, tmp_path)) == set(ids) and len(studies) == 5
    assert commands[:2] == ["bench data generate aptos", "bench data generate ddr"]
    assert commands[2:] == [*(f"bench run --study {name}" for name in studies), "bench report --baseline corn"]


def test_the_pages_own_commands_make_it_again_from_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "generate", partial(prepare.generate, train=40, crossval=15))
    monkeypatch.chdir(tmp_path)
    command("data", "generate", "idrid")
    flags = "--methods mse,corn --datasets idrid --profile smoke --backbone tiny --seeds 3 --set epochs=1"
    command("run", *flags.split())
    command("report", "--baseline", "corn")
    page = html.unescape((tmp_path / "reports/index.html").read_text())
    (again := tmp_path / "again").mkdir()
    monkeypatch.chdir(again)
    for name, content in re.findall(r'<a download="([^"]*\.toml)" href="data:.*?base64,(.*?)"', page):
        (again / name).write_bytes(base64.b64decode(content))
    for line in re.search(r'<pre id="commands">(.*?)</pre>', page, re.DOTALL)[1].splitlines():
        command(*shlex.split(line, comments=True)[1:])
    for name in ("comparisons.csv", "tables/table1-smoke.csv"):
        assert (again / "reports" / name).read_text() == (tmp_path / "reports" / name).read_text()
    assert {each.name for each in again.glob("results/runs/*")} == {
        each.name for each in tmp_path.glob("results/runs/*")
    }


def test_a_pack_gives_the_same_report_without_being_unpacked(store, tmp_path):
    for method in ("mse", "corn"):
        simulate_run(store, made_up_spec(method))
    command("pack", "--results", store.path, "--out", tmp_path / "pack", "--predictions")
    command("unpack", tmp_path / "pack", "--results", tmp_path / "unpacked")
    before = sorted((tmp_path / "pack").iterdir())
    for name in ("pack", "unpacked"):
        command("report", "--results", tmp_path / name, "--out", tmp_path / f"of-{name}", "--decode", "thresholds")
    assert (tmp_path / "of-pack/index.html").read_text() == (tmp_path / "of-unpacked/index.html").read_text()
    assert ",thresholds," in (tmp_path / "of-pack/runs.csv").read_text()
    assert sorted((tmp_path / "pack").iterdir()) == before


def test_a_sweep_of_two_values_is_redone_as_a_sweep_and_adds_no_row(places, tmp_path):
    ids = finished(places, "mse,dodr", "dodr.k=5,25")
    [chapter] = chapters(places.store)
    assert [row.overrides for row in chapter.comparison.rows] == [(("epochs", 2),)] * 2
    studies, _ = redo([chapter.verdicts])
    assert set(asked_for(studies, places, tmp_path)) == set(ids)
    [swept] = (folder.spec for folder in places.store.folders() if "k" in folder.spec.description.overrides)
    assert [Membership(read_study(tmp_path / name), [swept]).swept(swept) for name in studies] == [None, ["k"]]


def test_a_given_study_is_on_the_page_without_its_paths(places, tmp_path):
    ids = finished(places, "mse,dodr", "dodr.k=5,25")
    (given := tmp_path / "given.toml").write_text(
        'methods = "mse,dodr"\ndatasets = "aptos"\nbackbone = "tiny"\nprofile = "smoke"\nseeds = 0\n'
        f'data = "{tmp_path}"\n'
        "[set]\nepochs = 2\ndodr.k = [5, 25]\n[report]\nmargin = 2\ntitles = { dodr = '\"Ours\" <b> \\' }\n"
    )
    studies, commands = redo(verdicts(places.store, given))
    assert asked_for(studies, places, tmp_path) == sorted(ids) and str(tmp_path) not in studies["study.toml"]
    again = tmp_path / shlex.split(commands[-1])[-1]
    assert read_study(again).report_options() == {"titles": {"dodr": '"Ours" <b> \\'}, "margin": 2}
    report_on(places.store, tmp_path / "out", study=again)
    page = (tmp_path / "out/index.html").read_text()
    assert studies["study.toml"] in html.unescape(page) and "<b>" not in page


def test_the_terminal_has_the_headline_table_the_verdicts_and_each_note_once(store, tmp_path):
    for profile in ("paper", "laptop"):
        for method in ("mse", "dodr"):
            simulate_run(store, made_up_spec(method, profile=profile, departures=["APTOS is small."]))
    said = " ".join(command("report", "--results", store.path, "--out", tmp_path, "--no-umap").split())
    assert [said.count(text) for text in ("Performance comparison", "Is the difference real?", "One seed")] == [2] * 3
    assert [said.count(text) for text in ("APTOS is small.", "Cannot tell does", "Mean ± standard")] == [1] * 3
    assert "Table 2" not in said and "Messidor" not in said


def test_the_terminal_names_the_part_that_lacks_what_another_part_shows(store, tmp_path, capsys):
    simulate_run(store, made_up_spec())
    simulate_run(store, made_up_spec(profile="frozen", backbone="dinov2-s"))
    with drawing(False):
        show_report(Study(results=store.path), tmp_path, umap=False)
    said = capsys.readouterr().err
    assert "Not shown (1 method fine-tuning dinov2-s). The published numbers" in said
    assert "Not shown. Figure 2" in said


def test_a_line_break_in_a_title_breaks_no_table(store):
    cell(store, "mine", "two\r\nlines", 0.5, title="My\n\n# method")
    table = replace(tables(store, as_published=True)["table1"].as_shown[0], title="A\ntitle ")
    lines = markdown(table).splitlines()
    assert len(lines) == 7 and lines[0].startswith("**A title**") and lines[4].startswith("| My # method† |")
    assert "two lines QWK" in lines[2] and r"My \# method" in latex_table(table)
