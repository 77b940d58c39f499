"""The tables of results on datasets that a run never saw: under `dg` and `esdg`, and from `bench eval`."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from drbench.core.fits import DEFAULT_READING, Evaluation, latest_evaluations
from drbench.core.wording import in_words
from drbench.report.cells import METRICS, NOT_REREAD, CellRuns
from drbench.report.grid import Comparison
from drbench.report.means import SPREAD_NOTE, departures_of, notes_on_means, rows_with_best
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, mean_entry, over_seeds
from drbench.results.summary import DOMAIN_MEASURES, Summary

_TITLES = ("QWK", "Accuracy", "Macro F1", "AUC of the probabilities", "AUC of the score")
_MEASURES = dict(zip(DOMAIN_MEASURES, _TITLES, strict=True))
_NOTES = (
    "An AUC is the mean over all pairs of grades. That of the probabilities is GDRBench's, and a method without them "
    "has a dash.",
    "Mean weighs the datasets alike, and has the seeds that all of them have. The recipe is not GDRBench's, so this is "
    "no reproduction of its tables.",
)

Scores = list[tuple[Summary, dict[str, float]]]
"""Runs, each with its QWK and F1 on one dataset."""


def domain_means(comparison: Comparison) -> Table:
    """Table 1 across datasets, with a column for each target, or for each source with its targets pooled."""
    sections, datasets = [], comparison.asked_datasets
    for measure, title in _MEASURES.items():
        grid = {}
        for key in comparison.rows:
            cells = [comparison.cells.get((key, name)) for name in datasets]
            mean = _mean([_by_seed(cell, measure) for cell in cells])
            grid[key] = [*(_entry(cell, measure) for cell in cells), mean]
        sections.append(Section(title, rows_with_best(comparison, grid)))
    caption = "Each column is a target: the runs train on all other datasets, and are tested on all of its images."
    if comparison.protocol.pools_targets:
        caption = "Each column is a source: the runs train on it alone, and are tested on all other datasets, pooled."
    return _domain_table(comparison, "table1", "Table 1", caption, [*datasets.values(), "Mean"], sections)


def targets(comparison: Comparison) -> Table:
    """Under `esdg`, the results on each target alone beside those on the pooled set."""
    sections, names = [], list(comparison.asked_datasets | comparison.domains)
    for measure, title in _MEASURES.items():
        for source in comparison.datasets if comparison.protocol.pools_targets else ():
            grid = {}
            for key in comparison.rows:
                cell = comparison.cells.get((key, source))
                mean = _mean([_by_seed(cell, measure, name) for name in names if name != source])
                grid[key] = [*(_entry(cell, measure, name) for name in names), mean, _entry(cell, measure)]
            heading = f"{title}, trained on {comparison.domains[source]}"
            sections.append(Section(heading, rows_with_best(comparison, grid)))
    caption = (
        "Each column is a target, with all of its images; a source is not its own. Pooled is the targets as one set, "
        "as in the table of means, where a large one counts for more."
    )
    columns = [*(comparison.domains[name] for name in names), "Mean", "Pooled"]
    return _domain_table(comparison, "targets", "Each target alone", caption, columns, sections)


def transfer(comparison: Comparison) -> Table:
    """The scores from `bench eval`, with a section for each dataset that runs trained on."""
    current, scores = current_evaluations(comparison), transfer_scores(comparison)
    cells = list(dict.fromkeys(cell for cell, _ in scores))
    sources = {name: [cell for cell in cells if cell.spec.dataset == name] for name in comparison.datasets}
    tested = {name: each.title + (" (synthetic)" if each.synthetic else "") for name, each in current.items()}
    titles = {name: title for name, title in comparison.datasets.items() if sources[name] or name in tested} | tested

    def entry(cell: CellRuns, name: str, metric: str) -> Entry:
        if (cell, name) not in scores:
            return DASH
        mean = over_seeds([metrics[metric] for _, metrics in scores[cell, name]])
        evaluations = (each for run, _ in scores[cell, name] for each in run.evaluations if each.dataset == name)
        counts = {each.left_out_images for each in evaluations}
        most = max(filter(None, counts), default=0)
        mean = mean.remarked(NOT_REREAD if None in counts else f"{most:,} left out" if most else "")
        return replace(mean, cell_id=cell.spec.cell_id, tested_on=name)

    def row(cell: CellRuns) -> Row:
        return Row(comparison.label(cell.row), [entry(cell, name, metric) for name in titles for metric in METRICS])

    def trained_on(name: str) -> str:
        if comparison.protocol.role == "target":
            return in_words([title for other, title in comparison.domains.items() if other != name])
        return comparison.domains.get(name, titles[name])

    departures = {note for each in current.values() for note in each.data_departures}
    title, caption = "Testing on other datasets", "Each run on the test images of other datasets."
    columns = Column.grid((f"Tested on {each}" for each in titles.values()), METRICS.values())
    sections = [Section(f"Trained on {trained_on(name)}", [*map(row, own)]) for name, own in sources.items() if own]
    notes = [
        f"Percent. {SPREAD_NOTE}",
        "The stored weights are those of the rule paper and of the run's own decoder, so this table always uses them. "
        "The epoch was chosen on the dataset that a run trained on, and never on the others.",
        f"Images whose copy or patient a run has seen are left out. Where {NOT_REREAD} is marked, that was not "
        "checked: repeat its `bench eval`.",
        *sorted(departures.union(departures_of(cells))),
    ]
    return Table.of(comparison, "transfer", title, caption, columns, sections, notes, cells)


def transfer_scores(comparison: Comparison) -> dict[tuple[CellRuns, str], Scores]:
    """The runs' scores by cell and tested dataset. A cell that was tested on another comes with its own too."""
    digests = {name: each.data_digest for name, each in current_evaluations(comparison).items()}
    found: dict[tuple[CellRuns, str], Scores] = {}
    for cell in comparison.cells_of(comparison.all_rows):
        others = [
            (run, each)
            for run in cell.runs
            for each in run.evaluations
            if each.dataset != cell.spec.dataset and each.data_digest == digests.get(each.dataset)
        ]
        fits_column = digests.get(cell.spec.dataset, cell.spec.data_digest) == cell.spec.data_digest
        if others and fits_column and not comparison.protocol.pools_targets:  # which never tests on a run's source
            own = [(run, {metric: run.value(metric, DEFAULT_READING) for metric in METRICS}) for run in cell.runs]
            found[cell, cell.spec.dataset] = own
        for run, each in others:
            found.setdefault((cell, each.dataset), []).append((run, {key: getattr(each, key) for key in METRICS}))
    return found


def current_evaluations(comparison: Comparison) -> dict[str, Evaluation]:
    """Pick an evaluation of each tested dataset: one of the report's own version of the data, or else the newest.

    Real images beat generated ones. A run of `dg` or `esdg` has trained on each of its domains, or was tested on it.
    """
    own = {name: cell.spec for (_, name), cell in comparison.cells.items()}

    def fits(each: Evaluation) -> bool:
        spec = own.get(each.dataset)
        return not spec or spec.data_digest == each.data_digest or (spec.description.synthetic and not each.synthetic)

    every = [each for run in comparison.runs for each in run.evaluations if each.dataset not in comparison.domains]
    return {each.dataset: each for each in latest_evaluations(filter(fits, every))}


def _by_seed(cell: CellRuns | None, measure: str, target: str = "") -> dict[int, float]:
    """Each seed's value of a measure, on one target or else on all test images."""
    if cell is None:
        return {}
    if measure in METRICS and not target:
        return {run.spec.seed: run.value(measure, cell.reading) for run in cell.runs}
    evidence = cell.evidence_by_seed.items()
    measures = {seed: run.targets.get(target, {}) if target else run.measures for seed, run in evidence}
    return {seed: own[measure] for seed, own in measures.items() if measure in own}


def _entry(cell: CellRuns | None, measure: str, target: str = "") -> Entry:
    """The mean over seeds. Only QWK and F1 on all test images link to the list of runs, which shows nothing else."""
    if cell and measure in METRICS and not target:
        return mean_entry(cell, measure)
    return over_seeds(list(_by_seed(cell, measure, target).values()))


def _mean(columns: Sequence[Mapping[int, float]]) -> Entry:
    """The mean over datasets, of the seeds that all of them have."""
    seeds = [seed for seed in columns[0] if all(seed in column for column in columns)]
    return over_seeds([statistics.fmean(column[seed] for column in columns) for seed in seeds])


def _domain_table(
    comparison: Comparison, kind: str, title: str, caption: str, names: Sequence[str], sections: Sequence[Section]
) -> Table:
    first, *others = notes_on_means(comparison, comparison.main_cells)
    return Table.of(comparison, kind, title, caption, Column.grid([""], names), sections, [first, *_NOTES, *others])
