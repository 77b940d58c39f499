"""One whole report, on made-up predictions with known answers."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn import metrics

from drbench.errors import InputError
from drbench.report.sheet import FONT_SIZE
from drbench.results.store import Store
from support import made_up_spec, report_on, simulate_run, store_run

NASTY = "my_set & 50% <b> [x]|#$\\nope$^~{é眼"
A4_TEXT_WIDTH = 680  # in CSS pixels
NOISE = {"mse": 0.8, "corn": 0.8, "dodr": 0.4, "=1+1": 1.4}


@pytest.fixture(scope="module")
def simulated(tmp_path_factory, blank_database):
    store = Store(tmp_path_factory.mktemp("simulated"))
    shutil.copy(blank_database, store.path)
    for seed in range(3):
        for method, noise in NOISE.items():
            simulate_run(store, made_up_spec(method, "aptos", seed, warnings=["APTOS has twins."]), noise=noise)
            simulate_run(store, made_up_spec(method, NASTY, seed), noise=noise, images=120, patients=True)
        for overrides in ({"lambda": 0.5}, {"lambda": 2.0}, {"batch_size": 32}):
            simulate_run(store, made_up_spec("dodr", "aptos", seed, overrides=overrides), noise=0.5)
    store_run(store, made_up_spec("gol"), [], done=False).fail("out of <memory>")
    return store


@pytest.fixture(scope="module")
def out(simulated, tmp_path_factory):
    report_on(simulated, folder := tmp_path_factory.mktemp("report"), figures=True)
    return folder


def table(out, name):
    return pd.read_csv(out / f"tables/{name}-paper.csv")


@pytest.mark.parametrize("rule", ["paper", "last"])
def test_scikit_learn_alone_recomputes_the_tables(simulated, tmp_path, rule):
    report_on(simulated, out := tmp_path, select=rule, as_published=rule == "paper")
    found = []
    for seed in range(3):
        stored = np.load(simulated.folder(made_up_spec("corn", "aptos", seed).run_id).predictions_file)
        truth = stored["truth"]
        kappas = [
            metrics.cohen_kappa_score(truth, each, labels=range(5), weights="quadratic") for each in stored["grade"]
        ]
        f1s = [metrics.f1_score(truth, each, average="macro") for each in stored["grade"]]
        epoch = np.argmax(sum((np.array(c) - min(c)) / np.ptp(c) for c in (kappas, f1s))) if rule == "paper" else -1
        grades, scores = stored["grade"][epoch], stored["score"][epoch]
        recalls = metrics.recall_score(truth, grades, average=None)
        percent = {
            "APTOS QWK": kappas[epoch],
            "APTOS F1": f1s[epoch],
            "Percent Accuracy": metrics.accuracy_score(truth, grades),
            "Percent Off by 2+": np.mean(abs(truth - grades) > 1),
            "Referable, percent Sensitivity": metrics.recall_score(truth > 1, grades > 1),
            "Referable, percent Specificity": metrics.recall_score(truth < 2, grades < 2),
            "Referable, percent AUC": metrics.roc_auc_score(truth > 1, scores),
            **{f"Grade {grade}": recalls[grade] for grade in range(5)},
        }
        balance = 1 / np.bincount(truth)[truth]
        in_grades = {
            "Grades MAE": metrics.mean_absolute_error(truth, grades),
            "Grades Macro MAE": metrics.mean_absolute_error(truth, grades, sample_weight=balance),
            "Grades MSE": metrics.mean_squared_error(truth, scores),
        }
        found.append({**{key: 100 * value for key, value in percent.items()}, **in_grades})
    expected = pd.DataFrame(found)
    ours = pd.concat([table(out, name).query("model == 'CORN†'").iloc[0] for name in ("table1", "measures", "recall")])
    assert [ours[key] for key in expected] == pytest.approx(list(expected.mean()), rel=1e-6)
    assert [ours[f"{key} sd"] for key in expected] == pytest.approx(list(expected.std()), rel=1e-4)


def test_verdicts_and_ranks_find_what_was_planted(out):
    verdicts = table(out, "differences").set_index("model")["QWK Verdict"].to_dict()
    assert verdicts == {"CORN† vs MSE†": "cannot tell", "'=1+1† vs MSE†": "worse", "D-ODR† vs MSE†": "better"}
    by_dataset = table(out, "differences-by-dataset").query("model == 'D-ODR† vs MSE†'")
    assert by_dataset["QWK Difference"].mean() == pytest.approx(table(out, "differences")["QWK Difference"].iloc[2])
    assert set(by_dataset["QWK Verdict"]) == {"better", "cannot tell"}
    assert table(out, "ranks")[["model", "QWK Rank"]].values[[0, -1]].tolist() == [["D-ODR†", 1], ["'=1+1†", 4]]


def test_another_baseline_and_runs_whose_folders_are_elsewhere(simulated, tmp_path):
    shutil.copytree(simulated.path, tmp_path / "results")
    store, absent = Store(tmp_path / "results"), made_up_spec("corn").run_id
    for file in (store.folder(absent).predictions_file, store.folder(absent).summary_file):
        file.unlink(missing_ok=True)
    with pytest.raises(InputError, match="Did you mean 'dodr'"):
        report_on(store, tmp_path, baseline="dordr")
    [chapter] = report_on(store, tmp_path, baseline="DODR").chapters
    assert set(table(tmp_path, "differences")["QWK Verdict"]) == {"worse"} and absent in chapter.omissions[-1]
    assert table(tmp_path, "table1").query("model == 'CORN† (not re-read)'")["APTOS QWK seeds"].item() == 3


def test_every_file_is_the_same_after_a_move_without_the_database(simulated, out, tmp_path):
    shutil.copytree(simulated.path / "runs", tmp_path / "results/runs")
    report_on(Store(tmp_path / "results"), tmp_path / "again", figures=True)
    files = [path.relative_to(out) for path in out.rglob("*.*") if not path.name.startswith("report.")]
    assert [path for path in files if (out / path).read_bytes() != (tmp_path / "again" / path).read_bytes()] == []
    figures = {path.stem for path in out.glob("figures/*.pdf")}
    assert figures == {path.stem for path in out.glob("figures/*.png")}
    assert {name.split("-")[0] for name in figures} == {
        "figure2",
        "figure3",
        "confusion",
        "curves",
        "differences",
        "effects",
        "ranks",
        "referral",
        "roc",
    }


def test_names_stay_text_in_markdown(out):
    header = (out / "tables/table1-paper.md").read_text().splitlines()[2]
    assert r"my\_set &amp; 50% &lt;b&gt; \[x\]\|#\$\\nope\$" in header


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_document_compiles_whatever_the_names(out):
    done = subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], cwd=out, capture_output=True, input=b"")
    said = done.stdout.decode(errors="replace")
    assert done.returncode == 0 and "Overfull" not in said and "too large" not in said, said[-2000:]


def test_the_documents_figures_have_the_papers_numbers_and_no_running_ones(out):
    figures = [line for line in (out / "report.tex").read_text().splitlines() if line.startswith(r"\begin{figure}")]
    assert any("Figure 2" in line for line in figures) and not any(r"\caption" in line for line in figures)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as launched:
        yield launched


def opened(browser, out, tmp_path, width=1400, **options):
    """The page without the report's other files."""
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
    page.goto(shutil.copy(out / "index.html", tmp_path / "alone.html").as_uri())
    return page


def test_the_page_stands_alone_and_leads_with_the_answer(browser, out, tmp_path):
    page, requests = opened(browser, out, tmp_path), []
    page.on("request", lambda request: requests.append(request.url))
    page.reload()
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert "D-ODR† has the highest QWK averaged over APTOS and my_set" in page.inner_text("#findings p")
    assert page.locator("#findings table:visible").bounding_box()["y"] < 400
    assert page.locator("figure:visible").count() == 2 and page.locator("table:visible").count() == 2
    page.click("text=Unfold everything")
    assert page.locator("figure:visible").count() == len([*out.glob("figures/*.png")])
    links = "[...document.querySelectorAll('a:not([download])')]"
    assert page.evaluate(f"{links}.every(link => document.getElementById(link.hash.slice(1)))")
    text = page.inner_text("body")
    shown = (NASTY, "better than MSE†", "out of <memory>", "APTOS has twins.", "Quadratic weighted kappa")
    assert [each for each in shown if each not in text] == [] and not page.locator("b").count()
    assert "Messidor" not in page.inner_text("#table-table1-paper")


@pytest.mark.parametrize("width", [390, 1280])
def test_back_returns_from_a_run_to_the_cell_that_led_there(browser, out, tmp_path, width):
    page = opened(browser, out, tmp_path, width)
    for row, method in enumerate(("mse", "corn")):
        link = page.locator("#table-table1-paper tbody tr:visible").nth(row).locator("a").first
        link.scroll_into_view_if_needed()
        place = link.bounding_box()
        link.click()
        expect(page.locator(":target")).to_be_in_viewport()
        assert made_up_spec(method, seed=2).run_id in page.inner_text(":target")
        expect(link).not_to_be_in_viewport()
        page.go_back()
        expect(link).to_be_focused()
        assert link.bounding_box() == pytest.approx(place, abs=1)


def test_on_a_phone_every_figure_can_be_read_and_a_long_table_keeps_its_header(browser, out, tmp_path):
    page = opened(browser, out, tmp_path, 390)
    page.click("text=Unfold everything")
    panels = "[...document.querySelectorAll('svg[viewBox]')]"
    zooms = page.evaluate(f"{panels}.map(each => each.getBoundingClientRect().width / each.viewBox.baseVal.width)")
    assert len(zooms) > 40 and FONT_SIZE * min(zooms) >= 11
    table = page.locator("#table-measures-paper table:visible").first
    table.evaluate("table => scrollBy(0, table.getBoundingClientRect().top + 150)")
    assert table.bounding_box()["y"] < -100 and table.locator("thead").bounding_box()["y"] == pytest.approx(0, abs=1)


def test_every_table_and_figure_is_on_the_page_and_can_be_downloaded(browser, out, tmp_path):
    page = opened(browser, out, tmp_path)
    files = {f"{path.parent.name[:-1]}-{path.stem}" for path in (*out.glob("tables/*"), *out.glob("figures/*"))}
    assert files <= set(page.evaluate("[...document.querySelectorAll('details')].map(each => each.id)"))
    for anchor, path in {"table": out / "tables/ranks-paper.tex", "figure": out / "figures/figure2-paper.pdf"}.items():
        page.goto("about:blank")
        page.goto(f"{(tmp_path / 'alone.html').as_uri()}#{anchor}-{path.stem}")
        with page.expect_download() as download:
            page.click(f"a[download='{path.name}']")
        assert download.value.suggested_filename == path.name
        assert download.value.path().read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("width", "media"), [(375, "screen"), (1400, "screen"), (A4_TEXT_WIDTH, "print")])
def test_nothing_is_cut_off_on_a_phone_or_on_paper(browser, out, tmp_path, width, media):
    page = opened(browser, out, tmp_path, width, color_scheme="dark")
    page.click("text=Unfold everything")
    page.emulate_media(media=media)
    assert not page.locator("details:not([open])").count()
    right_edges = "[...document.querySelectorAll('table, svg, pre')].map(each => each.getBoundingClientRect().right)"
    assert max(page.evaluate(right_edges)) <= width >= page.evaluate("document.documentElement.scrollWidth")
    assert page.locator("#table-differences-paper td:visible:has(span)").count() == 3 * 13
    is_white = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    assert is_white == (media == "print")
