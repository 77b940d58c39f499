"""Our figures beside those that the two papers print. `published.csv` holds the D-ODR paper's Tables 1 and 2."""

import csv
from collections.abc import Sequence
from importlib import resources

from drbench.report.analysis.evidence import Evidence
from drbench.report.cells import FULL_SEEDS, METRICS, Cell, Comparison
from drbench.report.tables.model import DASH, Column, Entry, Row, Section, Table, number, over_seeds
from drbench.report.tables.paper import SPREAD_NOTE, epoch_note
from drbench.selection import Rule
from drbench.settings import describe

_EARLIER_WORKS = (("Oulhadj et al., 2022", 0.75), ("Dixit and Jha, 2025", 0.88), ("Bodapati and Balaji, 2023", 0.89))
_STAGE_AWARE = {"qwk": 0.8992, "mse": 0.3871}


def beside_published(comparison: Comparison, table: int) -> Table:
    text = resources.files(__package__).joinpath("published.csv").read_text(encoding="utf-8")
    rows = (row for row in csv.DictReader(text.splitlines()) if row["table"] == str(table))
    published = {(row["method"], row["backbone"], row["dataset"]): row for row in rows}
    sections, shown = [], []
    for dataset, title in comparison.datasets.items():
        cells = [
            cell for cell in comparison.cells_on(dataset) if (cell.row.method, cell.row.backbone, dataset) in published
        ]
        lines = []
        for cell in cells:
            theirs, entries = published[cell.row.method, cell.row.backbone, dataset], []
            for metric in METRICS:
                ours = over_seeds(cell.values(metric, comparison.rule), cell)
                mean, deviation = float(theirs[metric]), float(theirs[f"{metric}_sd"])
                gap = ours.numbers[""] - mean
                printed = Entry(f"{number(mean)} ± {number(deviation)}", numbers={"": mean, "sd": deviation})
                entries += [ours, printed, Entry(number(gap, signed=True), numbers={"": gap})]
            lines.append(Row(comparison.label(cell.row), entries))
        sections += [Section(title, lines)] * bool(lines)
        shown += cells
    columns = [Column(metric, name) for metric in METRICS.values() for name in ("Ours", "Published", "Difference")]
    caption = f"Our runs beside the figures published in the D-ODR paper's Table {table}, in percent."
    return Table(
        f"published{table}-{comparison.name}",
        f"Beside the published Table {table}",
        f"{caption} {_likeness(comparison, shown)} {comparison.conditions}",
        columns,
        sections,
        [SPREAD_NOTE, epoch_note(comparison)],
    )


def stage_aware(comparison: Comparison, evidence: Evidence) -> Table:
    ours = [
        Row(
            f"{comparison.label(cell.row)} on {title}",
            [
                over_seeds(cell.values("qwk", comparison.rule), cell, scale=1, digits=4),
                over_seeds([run.measures["mse"] for run in evidence.of(cell)], cell, scale=1, digits=4),
            ],
        )
        for dataset, title in comparison.datasets.items()
        for cell in comparison.cells_on(dataset)
        if cell.row.method == "stage-aware"
    ]
    published = [
        Row(f"{name} (published)", [Entry(str(kappa), numbers={"": kappa}), DASH]) for name, kappa in _EARLIER_WORKS
    ]
    published.append(Row("Stage-aware (published)", [Entry(str(v), numbers={"": v}) for v in _STAGE_AWARE.values()]))
    sections = [Section("Published for APTOS, as the stage-aware paper gives them", published), Section("Ours", ours)]
    caption = (
        "The stage-aware paper's comparison. This is no reproduction: that paper states neither its split nor its "
        f"settings. {comparison.conditions}"
    )
    departures = {
        note
        for c in comparison.cells.values()
        if c.row.method == "stage-aware"
        for note in c.spec.description.data_departures
    }
    columns = [Column("", "QWK"), Column("", "Validation MSE")]
    notes = [SPREAD_NOTE, epoch_note(comparison), *sorted(departures)]
    return Table(
        f"stage-aware-{comparison.name}", "The second paper", caption, columns, sections if ours else [], notes
    )


def _likeness(comparison: Comparison, cells: Sequence[Cell]) -> str:
    reasons = [
        *[f"The profile is {comparison.profile}."] * (comparison.profile != "paper"),
        *[f"The protocol is {comparison.protocol}."] * (comparison.protocol != "paper"),
        *[f"The epoch is chosen by the rule {comparison.rule}."] * (comparison.rule is not Rule.PAPER),
    ]
    for cell in cells:
        about = cell.spec.description
        reasons += [f"{about.dataset_title} is synthetic."] * about.synthetic + about.data_departures
        reasons += [f"Some runs have {describe(about.overrides)}."] * bool(about.overrides)
        reasons += ["Some cells have fewer than three seeds."] * (len(cell.runs) < FULL_SEEDS)
    if reasons:
        return " ".join(["This is no reproduction.", *dict.fromkeys(reasons)])
    return "The profile, the protocol and the counts of images are the paper's."
