"""Each method against the baseline: is the difference real?"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from drbench.report.analysis.evidence import Evidence
from drbench.report.analysis.statistics import ALPHA, Difference, average, holm, paired_difference
from drbench.report.cells import METRICS, Cell, Comparison, RowKey
from drbench.spec import SHARED_KEYS


@dataclass(frozen=True)
class Contrast:
    row: RowKey
    baseline: RowKey
    by_dataset: dict[str, dict[str, Difference]]
    """By dataset and metric."""
    seeds: dict[str, int]
    adjusted_p: dict[str, float]

    def overall(self, metric: str) -> Difference:
        return average([differences[metric] for differences in self.by_dataset.values()])

    def verdict(self, metric: str) -> str:
        if self.adjusted_p[metric] >= ALPHA:
            return "cannot tell"
        return "better" if self.overall(metric).estimate > 0 else "worse"


def contrasts(comparison: Comparison, evidence: Evidence, baseline: str) -> list[Contrast]:
    """For each row that shares a backbone, data and seeds with the baseline."""
    found = []
    for row in comparison.rows:
        if row.method == baseline or (other := _baseline_of(row, comparison, baseline)) is None:
            continue
        by_dataset, seeds = {}, {}
        for dataset in comparison.datasets:
            cells = comparison.cells.get((row, dataset)), comparison.cells.get((other, dataset))
            if cells[0] and cells[1] and (paired := _paired(cells[0], cells[1], comparison, evidence)):
                by_dataset[dataset], seeds[dataset] = paired
        if by_dataset:
            found.append(Contrast(row, other, by_dataset, seeds, {}))
    for metric in METRICS:
        for contrast, adjusted in zip(found, holm([each.overall(metric).p_value for each in found]), strict=True):
            contrast.adjusted_p[metric] = adjusted
    return found


def mean_ranks(comparison: Comparison, metric: str) -> dict[RowKey, float]:
    """Among the rows of one backbone, over the datasets that all of them have. 1 is the best."""
    ranks: dict[RowKey, float] = {}
    for backbone in comparison.backbones:
        rows = [row for row in comparison.rows if row.backbone == backbone]
        complete = [name for name in comparison.datasets if all((row, name) in comparison.cells for row in rows)]
        if complete:
            means = [[-comparison.cells[row, name].mean(metric, comparison.rule) for row in rows] for name in complete]
            ranks.update(zip(rows, rankdata(means, axis=1).mean(axis=0).tolist(), strict=True))
    return ranks


def _baseline_of(row: RowKey, comparison: Comparison, baseline: str) -> RowKey | None:
    """The baseline's row on the same backbone whose shared settings are closest."""

    def distance(other: RowKey) -> tuple[int, int]:
        differing = set(row.overrides) ^ set(other.overrides)
        return sum(name in SHARED_KEYS for name, _ in differing), len(differing)

    rows = [other for other in comparison.all_rows if (other.method, other.backbone) == (baseline, row.backbone)]
    return min(rows, key=distance, default=None)


def _paired(
    cell: Cell, other: Cell, comparison: Comparison, evidence: Evidence
) -> tuple[dict[str, Difference], int] | None:
    theirs = {run.spec.seed: run for run in other.runs if run.run_id in evidence.runs}
    pairs = [
        (run, theirs[run.spec.seed]) for run in cell.runs if run.run_id in evidence.runs and run.spec.seed in theirs
    ]
    if not pairs:
        return None
    resampled = np.mean(
        [evidence.runs[a.run_id].resampled - evidence.runs[b.run_id].resampled for a, b in pairs], axis=0
    )
    differences = {}
    for metric, draws in zip(METRICS, resampled, strict=True):
        by_seed = np.array([a.chosen(metric, comparison.rule) - b.chosen(metric, comparison.rule) for a, b in pairs])
        differences[metric] = paired_difference(by_seed, draws)
    return differences, len(pairs)
