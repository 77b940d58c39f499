"""`make reference` gives the numbers and the figure that the README and the reference study's page show."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from drbench.core.fits import Reading
from drbench.plan.cells import Membership, missing_runs
from drbench.plan.study import read_study
from drbench.report.table import number, over_seeds
from drbench.results.archives import packed_files, read_packed
from drbench_methods.registry import registry
from support import REPOSITORY

PACK = REPOSITORY / "results/reference"
DATASETS = {"aptos": "APTOS", "deepdr": "DeepDRiD", "idrid": "IDRiD", "messidor2-part": "Messidor-2 part"}
HEADLINE = ["mse", "corn", "gol", "dodr", "rnc", "ce", "orcnn", "coral", "meanvar", "ridge"]
MEDIAN = Reading(decode="median")
PAGES = "README.md", "docs/reference.md"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    subprocess.run(["make", "--old-file=install", "reference", f"REFERENCE_OUT={out}"], cwd=REPOSITORY, check=True)
    return out


def markdown(*rows):
    header, *body = (f"| {' | '.join(row)} |".replace("|  |", "| |").replace("|  |", "| |") for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body]) + "\n\n"


def title(method):
    return registry()[method].preset.title.replace("w/o", "D-ODR w/o")


def with_verdict(estimate, low, high, verdict):
    size, low, high = (number(each, signed=True) if pd.notna(each) else "" for each in (estimate, low, high))
    remark = {"cannot tell": "", "equivalent": " equivalent"}.get(verdict, f" **{verdict}**")
    return f"{size} [{low}, {high}]{remark}" if low else "–"


def from_table(row, group):
    return with_verdict(
        *(row[f"{group} {name}"] for name in ("Difference", "Difference low", "Difference high", "Verdict"))
    )


class Study:
    """The runs and tests of one profile, on one backbone."""

    def __init__(self, report, profile, backbone):
        runs, tests = (pd.read_csv(report / name) for name in ("runs.csv", "comparisons.csv"))
        runs = runs[(runs.profile == profile) & (runs.backbone == backbone)]
        self.runs = runs[runs.overrides.fillna("").isin(["", "start=random"])]
        tests = tests[(tests.profile == profile) & (tests.backbone == backbone) & (tests.dataset == "all")]
        self.tests = tests.set_index(["method", "metric"])
        lead = {"mse": 0, **self.tests.xs("qwk", level="metric").dropna(subset="low").difference}
        self.ranked = sorted(set(self.runs.method), key=lambda method: (-lead.get(method, -1), method))

    def values(self, method, dataset, metric="qwk"):
        return [*self.runs[(self.runs.method == method) & (self.runs.dataset == dataset)][metric]]

    def minus_mse(self, method, metric="qwk", prefix=""):
        if (method, metric) not in self.tests.index:
            return ""
        row = self.tests.loc[method, metric]
        return with_verdict(
            *(100 * row[prefix + key] for key in ("difference", "low", "high")), row[f"{prefix}verdict"]
        )


def minus_ce(report, method):
    rows = pd.read_csv(report / "tables/order-frozen-cv.csv")
    rows = rows[rows.model.str.match(re.escape(title(method)) + r"( \(DINOv2-S\))? vs")]
    return from_table(rows.iloc[0], "QWK, same decoder") if len(rows) else ""


def headline(report):
    study = Study(report, "frozen", "dinov2-s")

    def row(method):
        mean = np.mean([np.mean(study.values(method, name)) for name in DATASETS])
        tests = study.minus_mse(method), study.minus_mse(method, prefix="shared_"), minus_ce(report, method)
        return [title(method), number(100 * mean), *tests]

    header = ["method", "QWK", "minus MSE's", "the same, with one decoder", "minus CE's, with one decoder"]
    return markdown(header, *(row(method) for method in study.ranked if method in HEADLINE))


def methods(report):
    study = Study(report, "frozen", "dinov2-s")

    def row(method):
        by_dataset = [study.values(method, name) for name in DATASETS]
        assert {*map(len, by_dataset)} == {5}
        means = [number(100 * np.mean(own)) for own in by_dataset]
        tests = study.minus_mse(method), study.minus_mse(method, prefix="shared_"), minus_ce(report, method)
        return [title(method), *means, *tests, study.minus_mse(method, "f1")]

    header = ["method", *DATASETS.values(), "− MSE", "− MSE, one decoder", "− CE, one decoder", "F1 − MSE's"]
    return markdown(header, *map(row, study.ranked))


def effects(report):
    rows = pd.read_csv(report / "tables/effects-frozen-cv.csv").to_dict("records")
    return markdown(["change", "QWK", "F1"], *([r["change"], from_table(r, "QWK"), from_table(r, "F1")] for r in rows))


def fine_tuning(report):
    study = Study(report, "laptop", "vit-b16")
    names = [name for name in DATASETS if name in set(study.runs.dataset)]

    def row(method):
        means = [over_seeds(study.values(method, name)).plain for name in names]
        tests = (study.minus_mse(method, metric) or ("" if method == "mse" else "–") for metric in ("qwk", "f1"))
        return [title(method), *means, *tests]

    return markdown(["method", *map(DATASETS.get, names), "− MSE", "F1 − MSE's"], *map(row, study.ranked))


def beside_published(report):
    rows = pd.read_csv(report / "tables/published1-laptop.csv").query("section == 'DeepDR'").to_dict("records")
    columns = [f"{metric} {whose}" for metric in ("QWK", "F1") for whose in ("Ours", "Published")]

    def row(each):
        return [each["model"].rstrip("†"), *(f"{number(each[key])} ± {number(each[f'{key} sd'])}" for key in columns)]

    return markdown(["method", "our QWK", "published QWK", "our F1", "published F1"], *map(row, rows))


TABLES = {headline: PAGES[0], **dict.fromkeys([methods, effects, fine_tuning, beside_published], PAGES[1])}


@pytest.mark.parametrize(("table", "page"), TABLES.items())
def test_a_table_of_the_manual_is_that_of_the_pack(report, page, table):
    assert table(report) in (REPOSITORY / page).read_text()


@pytest.mark.parametrize("page", PAGES)
def test_every_interval_in_the_text_is_one_of_the_reports(report, page):
    tables = "".join(file.read_text() for file in report.glob("tables/*.md")).replace("\\", "")
    intervals = re.findall(r"\S+ \[[−+]\d.*?\]", " ".join((REPOSITORY / page).read_text().split()))
    assert intervals and [each for each in intervals if each not in tables] == []


def test_the_pack_is_small_and_gives_another_decoder(report):
    assert sum(file.stat().st_size for file in PACK.iterdir()) < 25_000_000
    runs = pd.read_csv(report / "runs.csv").query("method == 'ce' and dataset == 'idrid'")
    for run in runs.itertuples():
        evidence = read_packed(*packed_files(PACK, run.run_id), [MEDIAN]).run.read(MEDIAN)
        assert evidence.decode == "median" and 0 < abs(evidence.tested[0] - run.qwk) < 0.15
    assert len(runs) >= 5


def test_the_readmes_figure_is_that_of_the_pack(report):
    names = re.findall(r"\(reports/reference/(figures/.*?\.png)\)", (REPOSITORY / "README.md").read_text())
    assert names
    for name in names:
        ours, kept = (Image.open(each / name).convert("L") for each in (report, REPOSITORY / "reports/reference"))
        assert ours.size == kept.size and np.abs(np.asarray(ours, int) - kept).mean() < 0.5  # libraries differ a little


def test_the_page_answers_on_its_first_screen_and_prints_on_15_pages(report):
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as chromium:
        page = chromium.new_page(viewport={"width": 1280, "height": 800}, offline=True)
        page.goto((report / "index.html").as_uri())
        assert page.evaluate("document.querySelector('#findings').getBoundingClientRect().bottom") <= 800
        assert page.locator("nav a").count() <= 15
        assert 1 < len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 15


def test_the_pack_holds_its_studies_runs_except_those_listed_as_not_run():
    specs = [read_packed(file).run.spec for file in packed_files(PACK)]
    asked, incomplete = set(), set()
    for file in PACK.glob("*.toml"):
        members = Membership(read_study(file), specs)
        own = [spec for spec in specs if members.swept(spec) is not None]
        asked |= {spec.run_id for spec in own}
        if missing_runs(members.cells, own):
            incomplete.add(file.name)
    assert asked == {spec.run_id for spec in specs}
    not_run = (REPOSITORY / "docs/reference.md").read_text().split("## What was not run")[1].split("\n## ")[0]
    assert incomplete == set(re.findall(r"`([\w-]+\.toml)`", not_run))
