"""The tables of mean QWK and F1: by method, by the value of a swept setting, and tuned beside default."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from drbench.core.fits import DEFAULT, DESCRIPTIONS, SELECT, Rule
from drbench.core.settings import Value, describe, show
from drbench.report.grid import METRICS, CellRuns, Comparison, Overrides, RowKey
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, mean_entry, over_seeds, with_best

SPREAD_NOTE = "Mean ± standard deviation over seeds; n marks fewer than three seeds, and a dash what was not run."

BEST = "the best mean among two or more rows of a backbone"


@dataclass(frozen=True)
class Sweep:
    """The cells in which one setting was varied while all else stayed the same."""

    key: str
    backbone: str
    held: Overrides
    """The other overrides."""
    cells: list[CellRuns]

    def value_of(self, cell: CellRuns) -> Value:
        return "tuned" if cell.spec.is_drawn(self.key) else cell.spec.settings[self.key]

    @property
    def values(self) -> list[Value]:
        return sorted(set(map(self.value_of, self.cells)), key=lambda value: (isinstance(value, str), value))


def plain_table_1(comparison: Comparison) -> Table:
    """Table 1 with the rows and columns that were run, and no others."""
    keys, datasets = comparison.rows, comparison.datasets
    rows = list(map(Row, map(comparison.label, keys), mean_entries(comparison, keys, datasets)))
    cells = comparison.cells_of(keys)
    return means_table(comparison, cells, "table1", "Table 1", "Performance comparison.", datasets, [Section("", rows)])


def sweep_table(comparison: Comparison, sweeps: Sequence[Sweep]) -> Table:
    cells = [cell for sweep in sweeps for cell in sweep.cells]
    swept = {cell.spec.dataset for cell in cells}
    datasets = {name: title for name, title in comparison.datasets.items() if name in swept}
    sections, is_selected = [], comparison.protocol.has_validation
    for sweep in sweeps:
        values = {cell.row: sweep.value_of(cell) for cell in sweep.cells}
        keys = sorted(values, key=lambda key: (comparison.layout.row_order(key)[:2], sweep.values.index(values[key])))
        labels = [
            f"{comparison.label(replace(key, overrides=sweep.held))}, {sweep.key}={show(values[key])}" for key in keys
        ]
        own = replace(comparison, cells={(cell.row, cell.spec.dataset): cell for cell in sweep.cells})
        sections.append(
            Section("", list(map(Row, labels, mean_entries(own, keys, datasets, SELECT if is_selected else ""))))
        )
    bold = "the best mean on the validation images, whatever the test images show" if is_selected else BEST
    if comparison.protocol.has_folds:
        bold += ". One fold's validation images are other folds' test images, so only --tune keeps the two fully apart"
    return means_table(comparison, cells, "sweeps", "Sweeps", "The numbers behind Figure 2.", datasets, sections, bold)


def notes_on_means(comparison: Comparison, cells: Sequence[CellRuns], bold: str = BEST) -> list[str]:
    departures = sorted({note for cell in cells for note in cell.spec.description.data_departures})
    return [f"Percent. {SPREAD_NOTE} Bold: {bold}.", epoch_note(comparison), *departures, *caveats(comparison)]


def epoch_note(comparison: Comparison) -> str:
    images = (
        "the test images, which biases every method upwards"
        if comparison.has_selection_bias
        else "separate validation images"
    )
    if comparison.domains:
        images = "the validation images of what it trained on"
    where = "" if comparison.rule is Rule.LAST else f", chosen on {images}"
    if comparison.protocol.has_folds:
        return f"Each run pools the predictions of five folds. Each fold gives {DESCRIPTIONS[comparison.rule]}{where}."
    return f"Each run gives {DESCRIPTIONS[comparison.rule]}{where}."


def mean_entries(
    comparison: Comparison, keys: Sequence[RowKey], datasets: Mapping[str, str], judged_on: str = ""
) -> list[list[Entry]]:
    """`judged_on` is the prefix of the metrics that say which is best."""

    def mean(cell: CellRuns | None, metric: str) -> float | None:
        return 100 * cell.mean(metric) if cell and all(metric in run.metrics for run in cell.runs) else None

    columns = []
    for name, metric in itertools.product(datasets, METRICS):
        cells = [comparison.cells.get((key, name)) for key in keys]
        entries = [mean_entry(cell, metric) if cell else DASH for cell in cells]
        columns.append(with_best(keys, entries, [mean(cell, judged_on + metric) for cell in cells]))
    return [[column[row] for column in columns] for row in range(len(keys))]


def means_table(
    comparison: Comparison,
    cells: Sequence[CellRuns],
    name: str,
    title: str,
    caption: str,
    datasets: Mapping[str, str],
    sections: Sequence[Section],
    bold: str = BEST,
) -> Table:
    notes = notes_on_means(comparison, cells, bold)
    columns = [Column(dataset, metric) for dataset in datasets.values() for metric in METRICS.values()]
    conditions = comparison.conditions_of(cells)
    return Table(
        f"{name}-{comparison.name}", title, caption, columns, sections, notes, conditions, has_placeholders=True
    )


def sweeps(comparison: Comparison) -> list[Sweep]:
    found = []
    varied = {name for row in comparison.all_rows for name, _ in row.overrides}
    for key in sorted(varied, key=lambda name: ([*comparison.layout.settings, name].index(name), name)):
        lines = defaultdict(list)
        for row in comparison.all_rows:
            held = tuple(pair for pair in row.overrides if pair[0] != key)
            for dataset in comparison.datasets:
                if (cell := comparison.cells.get((row, dataset))) and key in cell.spec.settings:
                    lines[row.backbone, held, row.method, row.version, dataset].append(cell)
        panels: dict[tuple[str, Overrides], list[CellRuns]] = defaultdict(list)
        for (backbone, held, *_), cells in lines.items():
            if len(cells) > 1:
                panels[backbone, held] += cells
        found += [
            Sweep(key, *panel, panels[panel])
            for panel in sorted(panels, key=lambda each: comparison.layout.backbone_order(each[0]))
        ]
    return found


def caveats(comparison: Comparison) -> list[str]:
    """What a reader must know of the runs that a table leaves out, marks or shows twice."""
    cells = comparison.cells.values()
    sentences = {
        "Runs with another version of the code, weights or data are left out for {}.": comparison.superseded,
        "A row marked other version has other code than was last asked for: {}.": [
            cell for cell in cells if cell.is_other_version
        ],
        "The data or weights have changed, but no newer run has finished, for {}.": comparison.outdated,
        "A --set has undone the ablation, so that it equals the whole method, for {}.": [
            cell for cell in cells if _has_twin(cell, comparison)
        ],
    }
    return [sentence.format(_named(found)) for sentence, found in sentences.items() if found]


def _has_twin(ablation: CellRuns, comparison: Comparison) -> bool:
    spec = ablation.spec
    whole = (
        cell.spec
        for cell in comparison.cells.values()
        if cell.spec.method == comparison.layout.ablations.get(spec.method)
    )
    return any(
        (each.backbone, each.dataset, each.settings) == (spec.backbone, spec.dataset, spec.settings) for each in whole
    )


def _named(cells: Iterable[CellRuns]) -> str:
    return ", ".join(sorted({f"{cell.spec.method} on {cell.spec.description.dataset_title}" for cell in cells}))


def beside_default(comparison: Comparison) -> Table:
    def entries(cell: CellRuns) -> list[Entry]:
        found, rule = [], comparison.rule
        for metric in METRICS:
            runs = [run for run in cell.runs if DEFAULT + metric in run.metrics]
            gains = [run.chosen(metric, rule) - run.chosen(DEFAULT + metric, rule) for run in runs]
            found += [
                mean_entry(cell, metric),
                over_seeds([run.chosen(DEFAULT + metric, rule) for run in runs]),
                over_seeds(gains, signed=True),
            ]
        diverged = sum(run.diverged_fits for run in cell.runs)
        return [*found, Entry(f"{diverged:,}", numbers={"": diverged})]

    return Table(
        f"tuning-{comparison.name}",
        "Tuned beside default",
        "The chosen trials beside trial 0, the default, on the test images, in percent.",
        [
            *(Column(metric, name) for metric in METRICS.values() for name in ("Tuned", "Default", "Gain")),
            Column("", "Diverged fits"),
        ],
        dataset_sections(comparison, entries) if comparison.tune else [],
        [SPREAD_NOTE, "A seed whose trial 0 diverged has no default.", epoch_note(comparison)],
        comparison.conditions,
    )


def chosen_trials(comparison: Comparison) -> Table:
    sections = []
    for key in comparison.rows if comparison.tune else ():
        wins: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        run_on = [name for name in comparison.datasets if (key, name) in comparison.cells]
        for name in run_on:
            for run in comparison.cells[key, name].runs:
                for trial, drawn in run.trials:
                    wins[trial, describe(drawn) or "the defaults"][name] += 1
        rows = []
        for (trial, settings), counts in sorted(wins.items()):
            times = [
                Entry(str(counts[name]), numbers={"": counts[name]}) if name in run_on else DASH
                for name in comparison.datasets
            ]
            rows.append(Row(f"Trial {trial}", [Entry(settings), *times]))
        if rows:
            sections.append(Section(comparison.label(key), rows))
    return Table(
        f"trials-{comparison.name}",
        "What tuning chose",
        "How often each trial was chosen, over all splits and seeds.",
        [Column("", "Settings"), *(Column("Times chosen", title) for title in comparison.datasets.values())],
        sections,
        [
            "Each split takes the trial with the best (QWK + 1)/2 + F1 on its own validation images. A trial that "
            "would repeat another, since too little is left to draw, is not trained."
        ],
        comparison.conditions,
    )


def dataset_sections(comparison: Comparison, entries: Callable[[CellRuns], Sequence[Entry]]) -> list[Section]:
    return [
        Section(title, [Row(comparison.label(cell.row), entries(cell)) for cell in comparison.cells_on(name)])
        for name, title in comparison.datasets.items()
    ]
