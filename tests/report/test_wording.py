"""What the page says to a reader who has nothing else."""

import base64
import html
import io
import json
import re
from importlib import metadata

import pandas as pd

from drbench.core.fits import Evaluation
from drbench.core.spec import Recipe
from drbench.report.cells import RowKey
from drbench.report.plots import GREY, pens_of
from drbench.report.redo import redo
from drbench_methods.registry import registry
from support import made_up_spec, report_on, simulate_run, store_run


def written(store, **options):
    """The chapters, and the page."""
    out = store.path.parent / "report"
    return report_on(store, out, **options).chapters, html.unescape((out / "index.html").read_text())


def table(chapter, name):
    return next(each for each in chapter.tables if each.name == f"{name}-{chapter.comparison.name}")


def cells(store, dataset, kappas, **fields):
    return [
        store_run(store, made_up_spec(method, dataset, seed, **fields), [(kappa, 0.5)])
        for method, kappa in kappas.items()
        for seed in range(3)
    ]


def test_the_answer_names_the_best_of_those_that_share_the_datasets(store):
    for dataset in ("aptos", "idrid"):
        cells(store, dataset, {"mse": 0.6, "corn": 0.7, "dodr": 0.5})
    cells(store, "aptos", {"gol": 0.9})
    [chapter], page = written(store, as_published=True)
    kappa, f1, scope = chapter.answer
    assert kappa.startswith("CORN† has the highest QWK averaged over APTOS and IDRiD: 70.0")
    assert f1.startswith("MSE†, CORN† and D-ODR† share the highest F1") and scope.endswith("leaves out GOL†.")
    assert page.index(kappa) < page.index("<table")
    assert [row.label for row in table(chapter, "ranks").rows] == ["CORN†", "MSE†", "D-ODR†"]


def test_the_terms_cover_the_profile_and_every_built_in_method(store):
    for name in registry():
        store_run(store, made_up_spec(name, profile="laptop", recipe=Recipe(trainable_blocks=1)), [(0.5, 0.5)])
    [chapter], page = written(store)
    titles = [chapter.comparison.method_titles[name] for name in registry() if not name.startswith("dodr-no-")]
    assert {"QWK", "F1", "Profile laptop", "Protocol paper", *titles} <= set(re.findall("<dt>(.*?)</dt>", page))
    assert "The profile laptop trains only the last block of ViT-B/16" in page


def test_the_terms_give_a_profile_without_overrides_and_a_warning_stands_once(store):
    twins = "Set, groups of identical images: 2, of which 0 with different grades"
    cells(store, "aptos", {"mse": 0.5}, warnings=[f"{twins} and 1 on both sides of the split."])
    for file in store.path.glob("runs/*/spec.json"):  # format 2 had both facts in one sentence
        file.write_text(file.read_text().replace('"format": 3', '"format": 2'))
    short = {"overrides": {"epochs": 3}, "recipe": Recipe(epochs=3), "warnings": [f"{twins}."]}
    cells(store, "aptos", {"mse": 0.5, "corn": 0.5}, protocol="holdout", **short)
    _, page = written(store)
    assert "<dd>The profile paper trains all of ViT-B/16 (100 epochs" in page
    assert re.findall("<li>(Set.*?)</li>", page) == [
        "Set, groups of identical images on both sides of the split: 1.",
        f"{twins}.",
    ]


def test_a_plot_has_at_most_eight_colours_and_a_leader_keeps_its_own():
    methods = list(registry())
    rows = [RowKey(name, "") for name in methods]
    pens = pens_of([*rows, other := RowKey(methods[1], "", (("k", 5),))], methods)
    assert len({pen.colour for pen in pens.values()}) == 8 and pens[other] != pens[rows[1]]
    assert [pens[row].colour == GREY for row in rows] == [False] * 7 + [True] * (len(rows) - 7)
    few = pens_of(rows[2::4], methods)
    assert few[rows[2]] == pens[rows[2]] and len({pen.colour for pen in few.values()}) == len(few)


def test_each_section_has_a_name_of_its_own_and_one_seed_is_never_the_headline(store):
    for method in ("mse", "corn"):
        store_run(store, made_up_spec(method), [(0.9, 0.5)])
    for profile in ("frozen", "laptop"):
        recipe = Recipe(trainable_blocks="none")
        cells(store, "aptos", {"mse": 0.5, "corn": 0.6}, profile=profile, protocol="cv", recipe=recipe)
    chapters, page = written(store)
    name = "2 methods on frozen ViT-B/16, cross-validated"
    assert [each.title for each in chapters] == [name, f"{name} (frozen-cv)", "2 methods fine-tuning ViT-B/16"]
    assert "90.0" not in page.split("</section>")[0] and "<summary>Table" not in page
    assert f"drbench {metadata.version('drbench')} from 14" in page


def test_each_dataset_is_introduced_and_a_study_file_adds_its_own_words(store, tmp_path):
    cells(store, "aptos", {"mse": 0.5, "corn": 0.6}, departures=["APTOS is small."])
    cells(store, "idrid", {"mse": 0.5, "corn": 0.6}, profile="laptop")
    simulate_run(store, made_up_spec(dataset="clinic"), images=50, patients=True)
    (file := tmp_path / "words.toml").write_text(
        '[report]\ntitle = "Ours"\nsections = { laptop = "First" }\nabout = { idrid = "From India.", typo = "?" }'
    )
    report = report_on(store, tmp_path / "out", study=file)
    page = html.unescape((tmp_path / "out/index.html").read_text())
    said = dict(re.findall(r"<dt>(.*?)</dt>\s*<dd>(.*?)</dd>", page.split('id="datasets"')[1], re.DOTALL))
    assert "3,662" in said["APTOS"] and "APTOS is small." in said["APTOS"] and "small" not in said["IDRiD"]
    assert "From India." in said["IDRiD"] and "50 images" in said["clinic"] and "Its patients" in said["clinic"]
    assert "<h1>Ours</h1>" in page and report.chapters[0].title == "First" and "typo" in report.warnings[0]
    studies, commands = redo([each.verdicts for each in report.chapters])
    assert commands[-1] == "bench report --study report.toml" and "From India." in studies["report.toml"]


def test_the_page_has_one_answer_for_referral_a_cost_table_for_each_device_and_its_own_row_names(store):
    for method, device in {"mse": "A slow one", "corn": "A fast one"}.items():
        folder = simulate_run(store, made_up_spec(method))
        folder.environment_file.write_text(json.dumps({"device": device}))
    _, page = written(store)
    links = re.findall(r'<a download="([^"]*)\.csv" href="data:text/csv;base64,(.*?)"', page)
    tables = {name: pd.read_csv(io.BytesIO(base64.b64decode(text))) for name, text in links}
    assert list(tables["table1-paper"].model) == ["MSE†", "CORN†"]
    assert [list(own.Device) for name, own in tables.items() if "cost" in name] == [["A fast one"], ["A slow one"]]
    assert [name for name, own in tables.items() if "Sensitivity" in " ".join(own)] == ["screening-paper"]


def test_a_transfer_number_leads_to_its_own_runs_and_a_caption_names_only_its_backbones(store):
    folders = cells(store, "aptos", {"mse": 0.5})
    cells(store, "aptos", {"mse": 0.6}, backbone="retfound")
    for folder in folders:
        folder.add_evaluations(Evaluation("idrid", "IDRiD", False, "digest", [], 103, 0.321, 0.123, 2e9))
    [chapter], page = written(store)
    anchor = re.search(r'<a href="#([^"]*)"><span>32.1</span>', page)[1]
    runs = re.search(rf'<tbody id="{anchor}">(.*?)</tbody>', page, re.DOTALL)[1]
    assert runs.count("<td>32.1</td><td>12.3</td>") == 3
    assert "RETFound" in table(chapter, "table1").conditions and "RETFound" not in table(chapter, "transfer").conditions
    *_, evaluation, _ = commands = redo([chapter])[1]
    assert evaluation.split() == ["bench", "eval", *(each.run_id[:8] for each in folders), "--datasets", "idrid"]
    assert any(each.startswith("bench data prepare idrid") for each in commands)
