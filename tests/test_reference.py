"""`make reference` gives the tables and the figure that the manual shows of the packed runs."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from drbench.plan.cells import Membership, missing_runs
from drbench.plan.study import read_study
from drbench.report.table import number, over_seeds
from drbench.results.summary import Summary
from drbench_methods.registry import registry
from support import REPOSITORY

PACK = REPOSITORY / "results/reference"
DATASETS = {"aptos": "APTOS", "idrid": "IDRiD", "messidor2-part": "Messidor-2 part"}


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


def headings(columns):
    return [f"{DATASETS[name]} {metric.upper()}" for name, metric in columns]


def means(runs, columns):
    return [over_seeds([*runs[runs.dataset == name][metric]]).plain for name, metric in columns]


def comparison(report, query, metrics):
    """Each method's means and its differences from MSE, with the best QWK first."""
    runs, verdicts = (pd.read_csv(report / name).query(query) for name in ("runs.csv", "comparisons.csv"))
    runs, verdicts = runs[runs.overrides.isna()], verdicts[verdicts.dataset == "all"].set_index(["method", "metric"])
    columns = [(name, metric) for name in DATASETS if name in set(runs.dataset) for metric in metrics]

    def difference(method, metric):
        if (method, metric) not in verdicts.index:
            return ""
        row = verdicts.loc[method, metric]
        estimate, low, high = (number(100 * row[key], signed=True) for key in ("difference", "low", "high"))
        remark = {"cannot tell": "", "equivalent": " equivalent"}.get(row.verdict, f" **{row.verdict}**")
        return f"{estimate} [{low}, {high}]{remark}"

    lead = {"mse": 0, **verdicts.xs("qwk", level="metric").difference}
    ranked = sorted(set(runs.method), key=lambda method: (-lead.get(method, -1), method))
    return markdown(
        ["method", *headings(columns), "QWK − MSE's", "F1 − MSE's"],
        *(
            [
                title(method),
                *means(runs[runs.method == method], columns),
                difference(method, "qwk"),
                difference(method, "f1"),
            ]
            for method in ranked
        ),
    )


def settings(report):
    """The means of MSE and CORN, as they are and with each setting of the `what-matters` studies."""
    runs = pd.read_csv(report / "runs.csv").query("protocol == 'cv' and tune == 0").fillna({"overrides": ""})
    columns = [(name, metric) for name in DATASETS for metric in ("qwk", "f1")]
    return markdown(
        ["method", *headings(columns)],
        *(
            [title(method) + words, *means(runs[(runs.method == method) & (runs.overrides == overrides)], columns)]
            for method in ("mse", "corn")
            for overrides, words in {"": "", "decode=thresholds": ", thresholds", "image_size=448": ", 448 px"}.items()
        ),
    )


TABLES = {
    "methods": ("docs/reference.md", lambda report: comparison(report, "protocol == 'cv' and tune == 0", ["qwk"])),
    "tuned": ("docs/reference.md", lambda report: comparison(report, "tune == 8", ["qwk"])),
    "what-matters": ("docs/reference.md", settings),
    "paper": ("docs/reference.md", lambda report: comparison(report, "profile == 'laptop'", ["qwk", "f1"])),
    "hospitals": ("docs/reference.md", lambda report: comparison(report, "protocol == 'dg'", ["qwk"])),
}


@pytest.mark.parametrize(("page", "table"), TABLES.values(), ids=TABLES)
def test_a_table_of_the_manual_is_that_of_the_pack(report, page, table):
    assert table(report) in (REPOSITORY / page).read_text()


def test_the_manuals_figures_are_those_of_the_pack(report):
    names = re.findall(r"\(\.\./reports/reference/(figures/.*?\.png)\)", (REPOSITORY / "docs/reference.md").read_text())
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
    specs = [Summary.from_text(file.read_bytes(), file).spec for file in PACK.glob("*.json")]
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
