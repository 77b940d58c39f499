"""What the page says to a reader who has nothing else."""

import html
import re

from drbench.core.fits import Evaluation
from drbench.core.spec import Recipe
from drbench.report.redo import redo
from drbench.report.style import line_styles, method_colours
from drbench_methods.registry import registry
from support import made_up_spec, report_on, store_run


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
    assert kappa.startswith("CORN† has the highest QWK averaged over APTOS and IDRiD: 70.0, ahead of MSE† with 60.0.")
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


def test_no_two_built_in_methods_are_drawn_alike(store):
    for name in registry():
        store_run(store, made_up_spec(name), [(0.5, 0.5)])
    styles = line_styles(written(store)[0][0].comparison, "vit-b16", method_colours(registry()))
    assert len({tuple(style.values()) for style in styles.values()}) == len(registry())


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
