"""The layout of the D-ODR paper's tables, and our numbers beside those that the two papers print."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources

from drbench.core.catalogue import SUITES
from drbench.core.fits import Rule
from drbench.core.settings import describe
from drbench.core.spec import RunSpec
from drbench.plan.cells import dataset_names
from drbench.plan.study import Study
from drbench.report.cells import FULL_SEEDS, METRICS, CellRuns, RowKey
from drbench.report.grid import Comparison, Layout
from drbench.report.means import SPREAD_NOTE, dataset_sections, departures_of, epoch_note, mean_rows, notes_on_means
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, number, over_seeds
from drbench_datasets.cards import CARDS, PAPER_DATASETS

_STAGE_AWARE = {
    "Oulhadj et al., 2022": (0.75, None),
    "Dixit and Jha, 2025": (0.88, None),
    "Bodapati and Balaji, 2023": (0.89, None),
    "Stage-aware": (0.8992, 0.3871),
}
"""The QWK and the MSE that the stage-aware paper prints."""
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


def table_1(comparison: Comparison) -> Table:
    """In the paper's layout, it has every method but the ablations, and names the row of MSE after its backbone."""
    keys = _table_1_rows(comparison) if comparison.layout.is_fixed else comparison.rows
    rows = mean_rows(comparison, keys, table_datasets(comparison))
    for index, key in enumerate(keys):
        if comparison.layout.is_fixed and key.method == "mse" and comparison.method_titles["mse"] == _BASELINES["mse"]:
            name = comparison.backbones[key.backbone] + comparison.detail(key, with_backbone=False)
            rows[index] = replace(rows[index], name_in_paper=name)
    return _means(comparison, 1, "Performance comparison.", [Section("", rows)], keys)


def table_2(comparison: Comparison) -> Table:
    """D-ODR, its ablations and the baseline, with a section for each backbone."""

    def named(key: RowKey, row: Row) -> Row:
        title = comparison.method_titles[key.method]
        name = _TABLE_2[key.method] if title == _LAYOUT.titles[key.method] else title
        return replace(row, name_in_paper=name + comparison.detail(key, with_backbone=False))

    sections, datasets, all_keys = [], table_datasets(comparison), _table_2_rows(comparison)
    for backbone, title in comparison.backbones.items():
        keys = [key for key in all_keys if key.backbone == backbone]
        sections.append(Section(f"Backbone: {title}", list(map(named, keys, mean_rows(comparison, keys, datasets)))))
    caption = "Ablations of D-ODR. Dir.: direction constraint; FC: forward constraint; MSD: multi-scale diffusion."
    return _means(comparison, 2, caption, sections if comparison.layout.is_fixed else [], all_keys)


def beside_published(comparison: Comparison, table: int) -> Table:
    """Our means beside those that the D-ODR paper prints in its Table 1 or 2, read in that paper's way."""
    comparison = comparison.as_published()
    text = resources.files(__package__).joinpath("published.csv").read_text(encoding="utf-8")
    rows = (row for row in csv.DictReader(text.splitlines()) if row["table"] == str(table))
    published = {(row["method"], row["backbone"], row["dataset"]): row for row in rows}
    theirs = {
        cell: row
        for cell in comparison.main_cells
        if (row := published.get((cell.row.method, cell.row.backbone, cell.spec.dataset))) and not cell.spec.is_plugin
    }

    def entries(cell: CellRuns) -> Iterator[Entry]:
        for metric in METRICS:
            mean, deviation = float(theirs[cell][metric]), float(theirs[cell][f"{metric}_sd"])
            yield over_seeds(cell.values(metric))
            yield Entry(f"{number(mean)} ± {number(deviation)}", numbers={"": mean, "sd": deviation})
            yield Entry.of(100 * cell.mean(metric) - mean, signed=True)

    title, shown = f"Beside the published Table {table}", list(theirs)
    caption = f"Our runs beside the numbers published in the D-ODR paper's Table {table}, in percent. "
    caption += _likeness(comparison, shown)
    columns = Column.grid(METRICS.values(), ("Ours", "Published", "Difference"))
    sections, notes = dataset_sections(comparison, entries, shown), [SPREAD_NOTE, epoch_note(comparison)]
    return Table.of(comparison, f"published{table}", title, caption, columns, sections, notes, shown)


def stage_aware(comparison: Comparison) -> Table:
    """Our runs of the stage-aware method below the numbers that its paper prints, read as published."""
    comparison = comparison.as_published()

    def our_row(cell: CellRuns) -> Row:
        kappa = over_seeds(cell.values("qwk"), scale=1, digits=4)
        error = over_seeds(cell.measured("mse"), scale=1, digits=4)
        return Row(f"{comparison.label(cell.row)} on {comparison.datasets[cell.spec.dataset]}", [kappa, error])

    cells = [cell for cell in comparison.main_cells if cell.row.method == "stage-aware" and not cell.spec.is_plugin]
    published = [
        Row(f"{name} (published)", [Entry(str(value), numbers={"": value}) if value else DASH for value in values])
        for name, values in _STAGE_AWARE.items()
    ]
    sections = [
        Section("Published for APTOS, as the stage-aware paper gives them", published if cells else []),
        Section("Ours", list(map(our_row, cells))),
    ]
    title = "Beside the stage-aware paper"
    caption = (
        "The stage-aware paper's comparison. This is no reproduction: that paper states neither its split nor its "
        "settings."
    )
    columns = Column.grid([""], ("QWK", "Validation MSE"))
    notes = [SPREAD_NOTE, epoch_note(comparison), *departures_of(cells)]
    return Table.of(comparison, "stage-aware", title, caption, columns, sections, notes, cells)


def expected_rows(comparison: Comparison) -> list[RowKey]:
    """The rows that were trained, and those that the paper's tables lack if the comparison sets out to fill them."""
    rows = {row for row in comparison.rows if row in comparison.trained_rows}
    if follows_paper(comparison):
        rows |= {row for row in _table_1_rows(comparison) if row not in comparison.rows}
    if comparison.layout.is_fixed and (comparison.study.suite or any(row.method in _ABLATIONS for row in rows)):
        rows |= set(_table_2_rows(comparison))
    return sorted(rows, key=comparison.layout.row_order)


def follows_paper(comparison: Comparison) -> bool:
    """Whether it has the paper's layout, and no method of the user's own choosing."""
    return comparison.layout.is_fixed and all(row.method in _LAYOUT.methods for row in comparison.trained_rows)


def table_datasets(comparison: Comparison) -> dict[str, str]:
    """The columns of Tables 1 and 2: the paper's four datasets as soon as one was run, and then the others."""
    if comparison.domains:
        return comparison.asked_datasets
    if not (comparison.layout.is_fixed and comparison.datasets.keys() & set(PAPER_DATASETS)):
        return comparison.datasets
    return {**{name: CARDS[name].title for name in PAPER_DATASETS}, **comparison.datasets}


def _means(comparison: Comparison, which: int, caption: str, sections: list[Section], keys: list[RowKey]) -> Table:
    """Table 1 or 2. The page shows it with only what was run, and without the paper's names for the rows."""
    cells, columns = comparison.cells_of(keys), Column.grid(table_datasets(comparison).values(), METRICS.values())
    notes = notes_on_means(comparison, cells)
    table = Table.of(comparison, f"table{which}", f"Table {which}", caption, columns, sections, notes, cells)
    filled = [n for n in range(len(columns)) if any(row.entries[n] is not DASH for row in table.rows)]
    run = [Section(each.heading, [row for row in each.rows if not row.is_empty]) for each in table.sections]
    plain = replace(table, sections=run).with_rows(lambda row: replace(row, name_in_paper=""))
    return replace(table, on_page=[plain.with_columns(filled)])


def _table_1_rows(comparison: Comparison) -> list[RowKey]:
    run = [row for row in comparison.rows if row.method not in _ABLATIONS]
    backbones = {row.backbone for row in run if row in comparison.trained_rows}
    return _with_empty_rows(run, [(c.method, c.backbone) for c in SUITES["table1"].rows if c.backbone in backbones])


def _table_2_rows(comparison: Comparison) -> list[RowKey]:
    run = [row for row in comparison.rows if row.method in _TABLE_2]
    return _with_empty_rows(run, [(method, row.backbone) for row in run for method in _TABLE_2])


def _with_empty_rows(run: Sequence[RowKey], in_paper: Sequence[tuple[str, str]]) -> list[RowKey]:
    lacking = set(in_paper) - {(row.method, row.backbone) for row in run}
    return sorted([*run, *(RowKey(*pair) for pair in lacking)], key=_LAYOUT.row_order)


def _likeness(comparison: Comparison, cells: Sequence[CellRuns]) -> str:
    """Say whether these runs reproduce the D-ODR paper's, and if not, why."""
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
