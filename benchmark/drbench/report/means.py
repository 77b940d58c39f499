"""The tables of mean QWK and F1: by method, by the value of a swept setting, and tuned beside default."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from drbench.core.catalogue import SWEEPS
from drbench.core.fits import DEFAULT, DESCRIPTIONS, SELECT, Rule
from drbench.core.settings import Value, describe, show
from drbench.core.spec import RunSpec
from drbench.core.wording import in_words
from drbench.report.cells import IMPORTED, LEAKED, METRICS, NOT_REREAD, OWN_GRADES, CellRuns, Overrides, RowKey
from drbench.report.grid import Comparison
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, mean_entry, over_seeds
from drbench.results.summary import Summary

SPREAD_NOTE = "Mean ± standard deviation over seeds; n marks fewer than three seeds, and a dash what was not run."
BOLD = "Bold: the best mean among two or more rows of a backbone."
_MARKS = {
    IMPORTED: "A row marked imported was made elsewhere, so its training images and choice of epoch are unchecked: {}.",
    OWN_GRADES: "A row marked own grades lacks the probabilities or the predictions that the decoder needs: {}.",
    LEAKED: "Marked leaked, and too high, since training has seen a copy or the patient of every test image: {}.",
    NOT_REREAD: (
        "Marked not re-read, since their predictions or their data are not here: {}. They may count test images whose "
        "copy or patient they have seen, and without separate validation images they may be of an epoch that the test "
        "images chose, except for QWK and F1 in a pack. They are not tested against rows that leave "
        "images out. Repeat their `bench run` and `bench pack` where the data are."
    ),
}

_Entries = Mapping[RowKey, Sequence[Entry]]


@dataclass(frozen=True)
class Sweep:
    """The cells in which one setting was varied while all else stayed the same."""

    key: str
    backbone: str
    held: Overrides
    """The overrides of the other settings, which all of its cells have."""
    cells: list[CellRuns]

    def value_of(self, cell: CellRuns) -> Value:
        return "tuned" if cell.spec.is_drawn(self.key) else cell.spec.settings[self.key]

    @property
    def values(self) -> list[Value]:
        return sorted(set(map(self.value_of, self.cells)), key=lambda value: (isinstance(value, str), value))

    def rows(self, comparison: Comparison) -> dict[RowKey, Value]:
        """Each row's value, by method and then by value."""
        values, order = {cell.row: self.value_of(cell) for cell in self.cells}, self.values
        rows = sorted(values, key=lambda row: (comparison.layout.row_order(row)[:2], order.index(values[row])))
        return {row: values[row] for row in rows}


def sweep_table(comparison: Comparison) -> Table:
    """The numbers behind Figure 2, with a section for each sweep."""
    found, sections, has_validation = sweeps(comparison), [], comparison.protocol.has_validation
    cells = [cell for sweep in found for cell in sweep.cells]
    datasets = comparison.datasets_of(cells)
    for sweep in found:
        own = replace(comparison, cells={(cell.row, cell.spec.dataset): cell for cell in sweep.cells})
        values = sweep.rows(comparison)
        rows = mean_rows(own, [*values], datasets, SELECT if has_validation else "")
        for index, (key, value) in enumerate(values.items()):
            label = f"{comparison.label(replace(key, overrides=sweep.held))}, {sweep.key}={show(value)}"
            rows[index] = replace(rows[index], label=label)
        sections.append(Section("", rows))
    best = "Chosen: the best mean on the validation images, whatever the test images show." if has_validation else BOLD
    if comparison.protocol.has_folds:
        best += " One fold's validation images are other folds' test images, so only --tune keeps the two fully apart."
    columns, notes = Column.grid(datasets.values(), METRICS.values()), notes_on_means(comparison, cells, best)
    return Table.of(comparison, "sweeps", "Sweeps", "The numbers behind Figure 2.", columns, sections, notes, cells)


def beside_default(comparison: Comparison) -> Table:
    """In a tuned comparison, the chosen trials beside the default settings."""

    def has_trial_0(run: Summary, cell: CellRuns) -> bool:  # packed predictions are of the chosen trials alone
        return not ((found := run.read(cell.reading)) and found.keeps_epochs)

    def entries(cell: CellRuns) -> Iterator[Entry]:
        for metric in METRICS:
            runs = [run for run in cell.runs if DEFAULT + metric in run.metrics and has_trial_0(run, cell)]
            pairs = [(run.value(metric, cell.reading), run.value(DEFAULT + metric, cell.reading)) for run in runs]
            yield mean_entry(cell, metric)
            yield over_seeds([default for _, default in pairs])
            yield over_seeds([tuned - default for tuned, default in pairs], signed=True)
        yield Entry(f"{cell.diverged_fits:,}", numbers={"": cell.diverged_fits})

    caption = "The chosen trials beside trial 0, the default, on the test images, in percent."
    columns = [*Column.grid(METRICS.values(), ("Tuned", "Default", "Gain")), Column("", "Diverged fits")]
    sections = dataset_sections(comparison, entries) if comparison.tune else []
    notes = [SPREAD_NOTE, "A seed whose trial 0 diverged has no default.", epoch_note(comparison)]
    return Table.of(comparison, "tuning", "Tuned beside default", caption, columns, sections, notes)


def chosen_trials(comparison: Comparison) -> Table:
    """In a tuned comparison, how often each trial was chosen, with a section for each row."""
    sections = []
    for key in comparison.rows if comparison.tune else ():
        wins: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        for cell in comparison.cells_of([key]):
            for trial, drawn in (each for run in cell.runs for each in run.trials):
                wins[trial, describe(drawn) or "the defaults"][cell.spec.dataset] += 1
        rows, run_on = [], comparison.common_datasets([key])
        for (trial, settings), counts in sorted(wins.items()):
            times = [Entry.of(counts[name], 0) if name in run_on else DASH for name in comparison.datasets]
            rows.append(Row(f"Trial {trial}", [Entry(settings), *times]))
        sections.append(Section(comparison.label(key), rows))
    caption = "How often each trial was chosen, over all splits and seeds."
    columns = [Column("", "Settings"), *Column.grid(["Times chosen"], comparison.datasets.values())]
    note = (
        "Each split takes the trial with the best (QWK + 1)/2 + F1 on its own validation images. A trial that "
        "would repeat another, since too little is left to draw, is not trained."
    )
    return Table.of(comparison, "trials", "What tuning chose", caption, columns, sections, [note])


def sweeps(comparison: Comparison) -> list[Sweep]:
    """Find the settings of which some method has run several values, with all else the same."""
    found = []
    varied = {name for row in comparison.all_rows for name, _ in row.overrides}
    for key in sorted(varied, key=lambda name: ([*SWEEPS, name].index(name), name)):
        lines = defaultdict(list)
        for row in comparison.all_rows:
            held = tuple(pair for pair in row.overrides if pair[0] != key)
            for cell in comparison.cells_of([row]):
                if key in cell.spec.settings:
                    lines[row.backbone, held, row.method, row.version, cell.spec.dataset].append(cell)
        panels: dict[tuple[str, Overrides], list[CellRuns]] = defaultdict(list)
        for (backbone, held, *_), cells in lines.items():
            if len(cells) > 1:
                panels[backbone, held] += cells
        ordered = sorted(panels, key=lambda each: comparison.layout.backbone_order(each[0]))
        found += [Sweep(key, *panel, panels[panel]) for panel in ordered]
    return found


def mean_rows(
    comparison: Comparison, keys: Sequence[RowKey], datasets: Iterable[str], judged_on: str = ""
) -> list[Row]:
    """Each row's mean QWK and F1 on each dataset. `judged_on` is the prefix of the metrics that say which is best."""

    def entries(key: RowKey, prefix: str = "") -> Iterator[Entry]:
        for name, metric in itertools.product(datasets, METRICS):
            cell, stored = comparison.cells.get((key, name)), prefix + metric
            yield mean_entry(cell, stored) if cell and all(stored in run.metrics for run in cell.runs) else DASH

    judged = {key: list(entries(key, judged_on)) for key in keys} if judged_on else None
    return rows_with_best(comparison, {key: list(entries(key)) for key in keys}, judged)


def rows_with_best(comparison: Comparison, grid: _Entries, judged: _Entries | None = None) -> list[Row]:
    """Label the rows, and make each column's best mean on each backbone bold, to one decimal: ties are all bold.

    A row that stands alone is the best of nothing. If `judged` has other numbers that decide, the best is
    marked chosen instead, so that bold has one meaning.
    """
    rivals: dict[tuple[str, int], dict[RowKey, float]] = defaultdict(dict)
    for key, entries in (judged or grid).items():
        for column, entry in enumerate(entries):
            if entry.numbers:
                rivals[key.backbone, column][key] = round(entry.numbers[""], 1)

    def marked(key: RowKey, column: int, entry: Entry) -> Entry:
        means = rivals[key.backbone, column]
        if len(means) < 2 or means.get(key) != max(means.values()):
            return entry
        return entry.remarked("chosen") if judged else replace(entry, bold=True)

    return [Row(comparison.label(k, in_full=True), [marked(k, *each) for each in enumerate(grid[k])]) for k in grid]


def dataset_sections(
    comparison: Comparison, entries: Callable[[CellRuns], Iterable[Entry]], shown: Sequence[CellRuns] | None = None
) -> list[Section]:
    """A section for each dataset, with a row for each of its cells, or for each that is among `shown`."""
    rows = defaultdict(list)
    for cell in comparison.main_cells if shown is None else shown:
        label = comparison.label(cell.row, in_full=NOT_REREAD in cell.marks)
        rows[cell.spec.dataset].append(Row(label, list(entries(cell))))
    return [Section(title, rows[name]) for name, title in comparison.datasets.items()]


def notes_on_means(comparison: Comparison, cells: Sequence[CellRuns], best: str = BOLD) -> list[str]:
    spread, left_out = f"Percent. {SPREAD_NOTE} {best}", _left_out_notes(comparison, cells)
    return [spread, epoch_note(comparison), *left_out, *departures_of(cells), *caveats(comparison)]


def epoch_note(comparison: Comparison) -> str:
    """Say which epoch each run gives, and on which images it is chosen."""
    images = "separate validation images"
    if comparison.domains:
        images = "the validation images of what it trained on"
    elif comparison.has_selection_bias:
        images = "the test images, which biases every method upwards"
    elif comparison.is_cross_fitted:
        return (
            f"Each fifth of the test images is scored at {DESCRIPTIONS[comparison.rule]} on the other four fifths, "
            "so no image helps to choose its own epoch."
        )
    where = "" if comparison.rule is Rule.LAST else f", chosen on {images}"
    if comparison.protocol.has_folds:
        return f"Each run pools the predictions of five folds. Each fold gives {DESCRIPTIONS[comparison.rule]}{where}."
    return f"Each run gives {DESCRIPTIONS[comparison.rule]}{where}."


def interval_note(comparison: Comparison, with_one: str = "the interval leaves seed noise out") -> str:
    knows_patients = any(run.knows_patients for run in comparison.runs)
    unit = "by patient where that is known" if knows_patients else "not by patient, since none are known"
    return (
        f"Brackets hold a 95% interval that covers seed noise and the sampling of the test images ({unit}). n marks "
        f"fewer than three seeds; with one, {with_one}."
    )


def caveats(comparison: Comparison) -> list[str]:
    """What a reader must know of the runs that a table leaves out, marks or shows twice."""

    def naming(cells: Iterable[CellRuns], sentence: str) -> list[str]:
        names = {f"{cell.spec.method} on {cell.spec.description.dataset_title}" for cell in cells}
        return listing(sentence, sorted(names))

    def explaining(mark: str) -> list[str]:
        cells = [cell for cell in comparison.cells.values() if mark in cell.marks]
        return [_MARKS[mark].format("all rows")] if len(cells) == len(comparison.cells) else naming(cells, _MARKS[mark])

    repacked = [cell for cell in comparison.cells.values() if any(each.keeps_epochs for each in cell.evidence)]
    marked = [cell for cell in comparison.cells.values() if cell.is_other_version]
    undone = [cell for cell in comparison.cells.values() if _equals_whole_method(cell.spec, comparison)]
    return [
        *naming(comparison.superseded, "Runs with another version of the code, weights or data are left out for {}."),
        *naming(marked, "A row marked other version has other code than was last asked for: {}."),
        *naming(comparison.outdated, "The data or weights have changed, but no newer run has finished, for {}."),
        *naming(undone, "A --set has undone the ablation, so that it equals the whole method, for {}."),
        *(note for mark in _MARKS for note in explaining(mark)),
        *naming(repacked, "A pack has one epoch's predictions, so the epoch was not chosen anew for this decoder: {}."),
    ]


def departures_of(cells: Iterable[CellRuns]) -> list[str]:
    """The sentences that say how these cells' data differ from the published datasets."""
    return sorted({note for cell in cells for note in cell.spec.description.data_departures})


def listing(sentence: str, cases: Iterable[str], separator: str = ", ") -> list[str]:
    """The sentence with the cases in place of its braces, or no sentence if there are no cases."""
    listed = separator.join(cases)
    return [sentence.format(listed)] if listed else []


def a_few(names: Sequence[str], most: int = 4) -> str:
    """The first names, and the number of the rest."""
    return in_words(names if len(names) <= most + 1 else [*names[:most], f"{len(names) - most:,} more"])


def _left_out_notes(comparison: Comparison, cells: Sequence[CellRuns]) -> list[str]:
    counts: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        counts[cell.spec.dataset] |= {
            f"{run.seen_images:,} of {run.metrics['reported_images']:,.0f}"
            for run in cell.runs
            if run.seen_images and run.left_out(cell.reading) is not None
        }
    cases = [f"{' or '.join(sorted(own))} in {comparison.datasets[name]}" for name, own in counts.items() if own]
    fate = "counted, as published" if comparison.reading.as_published else "left out"
    sentence = f"Test images whose copy or patient is among the training or validation images are {fate}: {{}}."
    return listing(sentence, cases, "; ")


def _equals_whole_method(ablation: RunSpec, comparison: Comparison) -> bool:
    whole = comparison.layout.ablations.get(ablation.method), ablation.backbone, ablation.dataset, ablation.settings
    specs = (cell.spec for cell in comparison.cells.values())
    return any((spec.method, spec.backbone, spec.dataset, spec.settings) == whole for spec in specs)
