"""The layout of the D-ODR paper's tables, and our numbers beside those that the two papers print."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources

from drbench.core.catalogue import SUITES, SWEEPS
from drbench.core.fits import Rule
from drbench.core.settings import describe
from drbench.core.spec import RunSpec
from drbench.plan.cells import dataset_names
from drbench.plan.study import Study
from drbench.report.grid import FULL_SEEDS, METRICS, CellRuns, Comparison, Layout, RowKey
from drbench.report.means import SPREAD_NOTE, epoch_note, mean_entries, means_table
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, mean_entry, number, over_seeds
from drbench_datasets.cards import CARDS, PAPER_DATASETS

_EARLIER_WORKS = (("Oulhadj et al., 2022", 0.75), ("Dixit and Jha, 2025", 0.88), ("Bodapati and Balaji, 2023", 0.89))
_STAGE_AWARE = {"qwk": 0.8992, "mse": 0.3871}
_BASELINES = {
    "mse": "MSE",
    "corn": "CORN",
    "poes": "POEs",
    "gol": "GOL",
    "ord2seq": "Ord2Seq",
    "clipdr": "CLIP-DR",
    "aordr": "AOR-DR",
}
_ABLATIONS = {"dodr-no-dir": "w/o Dir.", "dodr-no-fc": "w/o FC", "dodr-no-msd": "w/o MSD"}
_TABLE_2 = {"mse": "Baseline", **_ABLATIONS, "dodr": "D-ODR"}
_LAYOUT = Layout(
    methods=[*_BASELINES, None, *_ABLATIONS, "dodr"],
    datasets=PAPER_DATASETS,
    settings=list(SWEEPS),
    titles={**_BASELINES, "dodr": "D-ODR", **{name: f"D-ODR {title}" for name, title in _ABLATIONS.items()}},
    marks={"vit-b16": "†", "retfound": "‡"},
    ablations=dict.fromkeys(_ABLATIONS, "dodr"),
    is_fixed=True,
)


def layout_for(study: Study, spec: RunSpec) -> Layout:
    """The paper's layout. A study of one's own, or one across datasets, keeps only its order, names and marks."""
    datasets = dataset_names(study.datasets, ()) if study.file else []
    is_fixed = not spec.others and bool(study.suite or not (study.file or study.methods))
    return replace(_LAYOUT, datasets=datasets or (() if spec.others else PAPER_DATASETS), is_fixed=is_fixed)


def featured_methods(baseline: str) -> list[str]:
    """The two methods of the paper's Figure 3."""
    return ["mse", "dodr"] if baseline == "dodr" else [baseline, "dodr"]


def expected_rows(comparison: Comparison) -> list[RowKey]:
    """The rows that were run, and those that Tables 1 and 2 keep a place for."""
    placed = [*table_1_rows(comparison), *table_2_rows(comparison)] if comparison.layout.is_fixed else []
    return sorted({*placed, *comparison.rows}, key=comparison.layout.row_order)


def table_1_rows(comparison: Comparison) -> list[RowKey]:
    run = [row for row in comparison.rows if row.method not in _ABLATIONS]
    backbones = {row.backbone for row in run}
    return _with_empty_rows(run, [(c.method, c.backbone) for c in SUITES["table1"].rows if c.backbone in backbones])


def table_2_rows(comparison: Comparison) -> list[RowKey]:
    run = [row for row in comparison.rows if row.method in _TABLE_2]
    return _with_empty_rows(run, [(method, row.backbone) for row in run for method in _TABLE_2])


def table_datasets(comparison: Comparison) -> dict[str, str]:
    """The paper's four as soon as one of them was run, and then the others."""
    if comparison.domains:
        return comparison.asked_datasets
    if not (comparison.layout.is_fixed and comparison.datasets.keys() & set(PAPER_DATASETS)):
        return comparison.datasets
    return {**{name: CARDS[name].title for name in PAPER_DATASETS}, **comparison.datasets}


def table_1(comparison: Comparison) -> Table:
    def name_in_paper(key: RowKey) -> str:
        if key.method == "mse" and comparison.method_titles["mse"] == _BASELINES["mse"]:
            return comparison.backbones[key.backbone] + comparison.detail(key, with_backbone=False)
        return ""

    keys, datasets = table_1_rows(comparison), table_datasets(comparison)
    rows = list(
        map(Row, map(comparison.label, keys), mean_entries(comparison, keys, datasets), map(name_in_paper, keys))
    )
    cells = comparison.cells_of(keys)
    return means_table(comparison, cells, "table1", "Table 1", "Performance comparison.", datasets, [Section("", rows)])


def table_2(comparison: Comparison) -> Table:
    def name_in_paper(key: RowKey) -> str:
        title = comparison.method_titles[key.method]
        name = _TABLE_2[key.method] if title == _LAYOUT.titles[key.method] else title
        return name + comparison.detail(key, with_backbone=False)

    sections, datasets, all_keys = [], table_datasets(comparison), table_2_rows(comparison)
    for backbone, title in comparison.backbones.items():
        if keys := [key for key in all_keys if key.backbone == backbone]:
            entries = mean_entries(comparison, keys, datasets)
            rows = list(map(Row, map(comparison.label, keys), entries, map(name_in_paper, keys)))
            sections.append(Section(f"Backbone: {title}", rows))
    caption = "Ablations of D-ODR. Dir.: direction constraint; FC: forward constraint; MSD: multi-scale diffusion."
    return means_table(comparison, comparison.cells_of(all_keys), "table2", "Table 2", caption, datasets, sections)


def _with_empty_rows(run: Sequence[RowKey], in_paper: Sequence[tuple[str, str]]) -> list[RowKey]:
    lacking = set(in_paper) - {(row.method, row.backbone) for row in run}
    return sorted([*run, *(RowKey(*pair) for pair in lacking)], key=_LAYOUT.row_order)


def beside_published(comparison: Comparison, table: int) -> Table:
    text = resources.files(__package__).joinpath("published.csv").read_text(encoding="utf-8")
    rows = (row for row in csv.DictReader(text.splitlines()) if row["table"] == str(table))
    published = {(row["method"], row["backbone"], row["dataset"]): row for row in rows}
    sections, shown = [], []
    for dataset, title in comparison.datasets.items():
        cells = [
            cell
            for cell in comparison.cells_on(dataset)
            if (cell.row.method, cell.row.backbone, dataset) in published and not cell.spec.is_plugin
        ]
        lines = []
        for cell in cells:
            theirs, entries = published[cell.row.method, cell.row.backbone, dataset], []
            for metric in METRICS:
                ours = mean_entry(cell, metric)
                mean, deviation = float(theirs[metric]), float(theirs[f"{metric}_sd"])
                gap = ours.numbers[""] - mean
                printed = Entry(f"{number(mean)} ± {number(deviation)}", numbers={"": mean, "sd": deviation})
                entries += [ours, printed, Entry(number(gap, signed=True), numbers={"": gap})]
            lines.append(Row(comparison.label(cell.row), entries))
        if lines:
            sections.append(Section(title, lines))
        shown += cells
    columns = [Column(metric, name) for metric in METRICS.values() for name in ("Ours", "Published", "Difference")]
    caption = f"Our runs beside the numbers published in the D-ODR paper's Table {table}, in percent."
    return Table(
        f"published{table}-{comparison.name}",
        f"Beside the published Table {table}",
        f"{caption} {_likeness(comparison, shown)}",
        columns,
        sections,
        [SPREAD_NOTE, epoch_note(comparison)],
        comparison.conditions_of(shown),
    )


def stage_aware(comparison: Comparison) -> Table:
    cells = [
        cell
        for name in comparison.datasets
        for cell in comparison.cells_on(name)
        if cell.row.method == "stage-aware" and not cell.spec.is_plugin
    ]
    ours = [
        Row(
            f"{comparison.label(cell.row)} on {comparison.datasets[cell.spec.dataset]}",
            [
                mean_entry(cell, "qwk", scale=1, digits=4),
                over_seeds([run.measures["mse"] for run in cell.evidence], scale=1, digits=4),
            ],
        )
        for cell in cells
    ]
    published = [
        Row(f"{name} (published)", [Entry(str(kappa), numbers={"": kappa}), DASH]) for name, kappa in _EARLIER_WORKS
    ]
    published.append(Row("Stage-aware (published)", [Entry(str(v), numbers={"": v}) for v in _STAGE_AWARE.values()]))
    sections = [Section("Published for APTOS, as the stage-aware paper gives them", published), Section("Ours", ours)]
    caption = (
        "The stage-aware paper's comparison. This is no reproduction: that paper states neither its split nor its "
        "settings."
    )
    departures = {note for cell in cells for note in cell.spec.description.data_departures}
    columns = [Column("", "QWK"), Column("", "Validation MSE")]
    notes = [SPREAD_NOTE, epoch_note(comparison), *sorted(departures)]
    return Table(
        f"stage-aware-{comparison.name}",
        "Beside the stage-aware paper",
        caption,
        columns,
        sections if ours else [],
        notes,
        comparison.conditions_of(cells),
    )


def _likeness(comparison: Comparison, cells: Sequence[CellRuns]) -> str:
    reasons = {
        f"The profile is {comparison.profile}.": comparison.profile != "paper",
        f"The protocol is {comparison.protocol.name}.": not comparison.protocol.is_papers,
        f"The epoch is chosen by the rule {comparison.rule}.": comparison.rule is not Rule.PAPER,
    }
    for about in (cell.spec.description for cell in cells):
        reasons[f"{about.dataset_title} is synthetic."] = about.synthetic
        reasons |= dict.fromkeys(about.data_departures, True)
        reasons[f"Some runs have {describe(about.overrides)}."] = bool(about.overrides)
    reasons["Some cells have fewer than three seeds."] = any(len(cell.runs) < FULL_SEEDS for cell in cells)
    if found := [reason for reason, applies in reasons.items() if applies]:
        return " ".join(["This is no reproduction.", *found])
    return "The profile, the protocol and the counts of images are the paper's."
