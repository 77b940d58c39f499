"""Trained on one dataset and tested on another, from `bench eval`."""

from drbench.report.cells import METRICS, Cell, Comparison
from drbench.report.tables.model import Column, Entry, Row, Section, Table, over_seeds
from drbench.report.tables.paper import SPREAD_NOTE
from drbench.selection import Rule
from drbench.store import Evaluation


def transfer(comparison: Comparison) -> Table:
    current = _current_evaluations(comparison)
    tested = {name: each.title + " (synthetic)" * each.synthetic for name, each in current.items()}

    def on_others(cell: Cell) -> list[Evaluation]:
        return [
            each
            for run in cell.runs
            for each in run.evaluations
            if each.dataset != cell.spec.dataset
            and each.dataset in current
            and each.data_digest == current[each.dataset].data_digest
        ]

    scored = {
        name: [cell for key in comparison.all_rows if (cell := comparison.cells.get((key, name))) and on_others(cell)]
        for name in comparison.datasets
    }
    titles = {
        **{name: title for name, title in comparison.datasets.items() if scored[name] or name in tested},
        **tested,
    }

    def entry(cell: Cell, name: str, metric: str) -> Entry:
        if name == cell.spec.dataset:
            return over_seeds(cell.values(metric, Rule.PAPER), cell)
        return over_seeds([getattr(each, metric) for each in on_others(cell) if each.dataset == name], cell)

    def row(cell: Cell) -> Row:
        return Row(comparison.label(cell.row), [entry(cell, name, metric) for name in titles for metric in METRICS])

    sections = [Section(f"Trained on {titles[name]}", [*map(row, cells)]) for name, cells in scored.items() if cells]
    columns = [Column(f"Tested on {title}", metric) for title in titles.values() for metric in METRICS.values()]
    departures = {note for each in current.values() for note in each.data_departures}
    departures |= {
        note for cells in scored.values() for cell in cells for note in cell.spec.description.data_departures
    }
    notes = [
        f"Percent. {SPREAD_NOTE}",
        "The stored weights are those of the rule paper, so this table always uses it. The epoch was chosen on the "
        "dataset that a run trained on, and never on the others.",
        *sorted(departures),
    ]
    caption = f"Each run on the reported images of other datasets. {comparison.conditions}"
    return Table(f"transfer-{comparison.name}", "Trained on by tested on", caption, columns, sections, notes)


def _current_evaluations(comparison: Comparison) -> dict[str, Evaluation]:
    """One for each tested dataset. Where its data changed, the report's own generation counts, or else the newest."""
    digests = {name: cell.spec.data_digest for (_, name), cell in comparison.cells.items()}
    every = [each for cell in comparison.cells.values() for run in cell.runs for each in run.evaluations]
    fitting = (each for each in every if digests.get(each.dataset, each.data_digest) == each.data_digest)
    return {each.dataset: each for each in sorted(fitting, key=lambda each: (each.dataset, each.ended))}
