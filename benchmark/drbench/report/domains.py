"""The tables of results on datasets that a run never saw: under `dg` and `esdg`, and from `bench eval`."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from drbench.core.fits import Evaluation, Rule
from drbench.core.wording import in_words
from drbench.report.grid import METRICS, CellRuns, Comparison
from drbench.report.means import SPREAD_NOTE, notes_on_means
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, mean_entry, over_seeds, with_best
from drbench.results.summary import DOMAIN_MEASURES, Summary

_TITLES = ("QWK", "Accuracy", "Macro F1", "AUC of the probabilities", "AUC of the score")
_MEASURES = dict(zip(DOMAIN_MEASURES, _TITLES, strict=True))
_NOTES = (
    "An AUC is the mean over all pairs of grades. That of the probabilities is GDRBench's, and a method without them "
    "has a dash.",
    "Mean weighs the datasets alike, and has the seeds that all of them have. The recipe is not GDRBench's, so this is "
    "no reproduction of its tables.",
)

_BySeed = Mapping[int, float]


def domain_means(comparison: Comparison) -> Table:
    """A column for each target, or for each source with its targets pooled."""
    sections, datasets = [], comparison.asked_datasets
    for measure, title in _MEASURES.items():
        grid = []
        for key in comparison.rows:
            cells = [comparison.cells.get((key, name)) for name in datasets]
            values = [_pooled(cell, measure, comparison.rule) for cell in cells]
            grid.append([*(_pooled_entry(cell, measure, comparison.rule) for cell in cells), _mean(values)])
        sections.append(_section(comparison, title, grid))
    caption = "Each column is a target: the runs train on all other datasets, and are tested on all of its images."
    if comparison.protocol.pools_targets:
        caption = "Each column is a source: the runs train on it alone, and are tested on all other datasets, pooled."
    return _domain_table(comparison, "table1", "Table 1", caption, [*datasets.values(), "Mean"], sections)


def targets(comparison: Comparison) -> Table:
    """Under `esdg`, each target alone beside the pooled set."""
    sections, rule = [], comparison.rule
    names = list(comparison.asked_datasets | comparison.domains)
    for measure, title in _MEASURES.items():
        for source in comparison.datasets if comparison.protocol.pools_targets else ():
            grid = []
            for cell in (comparison.cells.get((key, source)) for key in comparison.rows):
                values = {name: _alone(cell, name, measure, rule) for name in names}
                mean = _mean([own for name, own in values.items() if name != source])
                alone = (over_seeds([*own.values()]) for own in values.values())
                grid.append([*alone, mean, _pooled_entry(cell, measure, rule)])
            sections.append(_section(comparison, f"{title}, trained on {comparison.domains[source]}", grid))
    caption = (
        "Each column is a target, with all of its images; a source is not its own. Pooled is the targets as one set, "
        "as in Table 1, where a large one counts for more."
    )
    columns = [*(comparison.domains[name] for name in names), "Mean", "Pooled"]
    return _domain_table(comparison, "targets", "Each target alone", caption, columns, sections)


def _pooled(cell: CellRuns | None, measure: str, rule: Rule) -> _BySeed:
    runs = cell.runs if cell else ()
    if measure in METRICS:
        return {run.spec.seed: run.chosen(measure, rule) for run in runs}
    return _by_seed({run.spec.seed: run.evidence[rule].measures for run in runs if run.evidence}, measure)


def _alone(cell: CellRuns | None, target: str, measure: str, rule: Rule) -> _BySeed:
    runs = [run for run in cell.runs if run.evidence] if cell else []
    return _by_seed({run.spec.seed: run.evidence[rule].targets.get(target, {}) for run in runs}, measure)


def _by_seed(measures: Mapping[int, Mapping[str, float]], measure: str) -> _BySeed:
    return {seed: own[measure] for seed, own in measures.items() if measure in own}


def _pooled_entry(cell: CellRuns | None, measure: str, rule: Rule) -> Entry:
    """Only QWK and F1 lead to the list of runs, which shows no other measure."""
    if cell and measure in METRICS:
        return mean_entry(cell, measure)
    return over_seeds([*_pooled(cell, measure, rule).values()])


def _mean(columns: Sequence[_BySeed]) -> Entry:
    seeds = [seed for seed in columns[0] if all(seed in column for column in columns)]
    return over_seeds([statistics.fmean(column[seed] for column in columns) for seed in seeds])


def _section(comparison: Comparison, heading: str, grid: Sequence[Sequence[Entry]]) -> Section:
    keys = comparison.rows
    columns = [with_best(keys, own, [entry.numbers.get("") for entry in own]) for own in zip(*grid, strict=True)]
    return Section(heading, list(map(Row, map(comparison.label, keys), zip(*columns, strict=True))))


def _domain_table(
    comparison: Comparison, name: str, title: str, caption: str, columns: Sequence[str], sections: Sequence[Section]
) -> Table:
    cells = comparison.cells_of(comparison.rows)
    first, *others = notes_on_means(comparison, cells)
    return Table(
        f"{name}-{comparison.name}",
        title,
        caption,
        [Column("", each) for each in columns],
        sections,
        [first, *_NOTES, *others],
        comparison.conditions_of(cells),
    )


Scores = list[tuple[Summary, dict[str, float]]]
"""Each run with its metrics."""


def transfer(comparison: Comparison) -> Table:
    current, scores = current_evaluations(comparison), transfer_scores(comparison)
    cells = list(dict.fromkeys(cell for cell, _ in scores))
    sources = {name: [cell for cell in cells if cell.spec.dataset == name] for name in comparison.datasets}
    tested = {name: each.title + (" (synthetic)" if each.synthetic else "") for name, each in current.items()}
    titles = {name: title for name, title in comparison.datasets.items() if sources[name] or name in tested} | tested

    def entry(cell: CellRuns, name: str, metric: str) -> Entry:
        if (cell, name) not in scores:
            return DASH
        mean = over_seeds([metrics[metric] for _, metrics in scores[cell, name]])
        return replace(mean, cell_id=cell.spec.cell_id, tested_on=name)

    def row(cell: CellRuns) -> Row:
        return Row(comparison.label(cell.row), [entry(cell, name, metric) for name in titles for metric in METRICS])

    def trained_on(name: str) -> str:
        if comparison.protocol.role == "target":
            return in_words([title for other, title in comparison.domains.items() if other != name])
        return comparison.domains.get(name, titles[name])

    departures = {note for each in current.values() for note in each.data_departures}
    departures |= {note for cell in cells for note in cell.spec.description.data_departures}
    notes = [
        f"Percent. {SPREAD_NOTE}",
        "The stored weights are those of the rule paper, so this table always uses it. The epoch was chosen on the "
        "dataset that a run trained on, and never on the others.",
        *sorted(departures),
    ]
    return Table(
        f"transfer-{comparison.name}",
        "Testing on other datasets",
        "Each run on the test images of other datasets.",
        [Column(f"Tested on {title}", metric) for title in titles.values() for metric in METRICS.values()],
        [Section(f"Trained on {trained_on(name)}", [*map(row, own)]) for name, own in sources.items() if own],
        notes,
        comparison.conditions_of(cells),
    )


def transfer_scores(comparison: Comparison) -> dict[tuple[CellRuns, str], Scores]:
    """By cell and tested dataset. A cell that was tested on another dataset comes with its own too."""
    digests = {name: each.data_digest for name, each in current_evaluations(comparison).items()}
    found: dict[tuple[CellRuns, str], Scores] = {}
    for cell in comparison.cells_of(comparison.all_rows):
        others = [
            (run, each)
            for run in cell.runs
            for each in run.evaluations
            if each.dataset != cell.spec.dataset and each.data_digest == digests.get(each.dataset)
        ]
        if (
            others and not comparison.protocol.pools_targets
        ):  # such a run is tested on its targets, and not on its source
            own = [(run, {metric: run.chosen(metric, Rule.PAPER) for metric in METRICS}) for run in cell.runs]
            found[cell, cell.spec.dataset] = own
        for run, each in others:
            found.setdefault((cell, each.dataset), []).append((run, {key: getattr(each, key) for key in METRICS}))
    return found


def current_evaluations(comparison: Comparison) -> dict[str, Evaluation]:
    """One for each tested dataset. Where its data changed, the report's own version counts, or else the newest.

    A run of `dg` or `esdg` has trained on each of its domains, or has been tested on it already.
    """
    digests = {name: cell.spec.data_digest for (_, name), cell in comparison.cells.items()}
    runs = (run for cell in comparison.cells.values() for run in cell.runs)
    every = [each for run in runs for each in run.evaluations if each.dataset not in comparison.domains]
    fitting = (each for each in every if digests.get(each.dataset, each.data_digest) == each.data_digest)
    return {each.dataset: each for each in sorted(fitting, key=lambda each: (each.dataset, each.ended))}
