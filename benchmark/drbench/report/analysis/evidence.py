"""Reads each run's predictions once, and keeps only what the report needs of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from drbench.fits import Fit
from drbench.metrics import confusion_matrix
from drbench.report.analysis import statistics
from drbench.report.analysis.measures import measures
from drbench.report.analysis.statistics import Floats, Integers
from drbench.report.cells import Cell, Comparison
from drbench.store import RunFolder, Store
from drbench.tracking import FinishedRun


@dataclass(frozen=True)
class RunEvidence:
    """At each split's chosen epoch."""

    truth: Integers
    scores: Floats
    confusion: Integers
    measures: dict[str, float]
    tested: Floats
    """The QWK and F1 that verdicts rest on. Where the reported images chose the epoch, they are cross-fitted."""
    resampled: Floats
    """[QWK and F1, resamples]: the same, on resamples that all runs on the same data share."""
    optimism: Floats | None
    splits: Integers
    """The one that predicted each image."""
    fits: list[Fit]


@dataclass
class Evidence:
    runs: dict[str, RunEvidence] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    """Runs whose folder is not here, or whose predictions cannot be read."""
    knows_patients: bool = False

    def of(self, cell: Cell) -> list[RunEvidence]:
        return [self.runs[run.run_id] for run in cell.runs if run.run_id in self.runs]


def gather(comparison: Comparison, store: Store, baseline: str) -> Evidence:
    """For the main rows, and for every row of the baseline, since any may be another row's match."""
    evidence = Evidence()
    rows = [row for row in comparison.all_rows if row in comparison.rows or row.method == baseline]
    for dataset in comparison.datasets:
        runs = [run for row in rows if (cell := comparison.cells.get((row, dataset))) for run in cell.runs]
        folders = [store.folder(run.run_id) for run in runs]
        clusters, knows_patients = _clusters(folders)
        evidence.knows_patients |= knows_patients
        draws = None if clusters is None else _Draws.of(clusters, comparison.has_selection_bias)
        for run, folder in zip(runs, folders, strict=True):
            if draws and (found := _examine(run, folder, draws, comparison)):
                evidence.runs[run.run_id] = found
            else:
                evidence.absent.append(run.run_id)
    return evidence


@dataclass(frozen=True)
class _Draws:
    """The random choices of images that all runs on a dataset share."""

    weights: Floats
    """The images as they are, and then the bootstrap's resamples."""
    parts: Integers | None
    halves: Floats | None

    @classmethod
    def of(cls, clusters: Integers, has_selection_bias: bool) -> "_Draws":
        weights = np.column_stack([np.ones(len(clusters), np.float32), statistics.bootstrap_weights(clusters)])
        if not has_selection_bias:
            return cls(weights, None, None)
        halves = statistics.halving_weights(clusters) if clusters.any() else None
        return cls(weights, statistics.cross_fitting_parts(clusters), halves)


def _clusters(folders: Sequence[RunFolder]) -> tuple[Integers | None, bool]:
    """What is resampled as one, and whether patients are known. If the runs disagree, the fewest clusters count."""
    found, knows_patients = [], False
    for stored in filter(None, (folder.predictions("patient", "group") for folder in folders)):
        patients = stored["patient"].tolist()
        found.append(stored["group"] if "group" in stored else statistics.clusters_of(patients))
        knows_patients |= any(patients)
    return min(found, key=np.max, default=None), knows_patients


def _examine(run: FinishedRun, folder: RunFolder, draws: _Draws, comparison: Comparison) -> RunEvidence | None:
    stored = folder.predictions("truth", "grade", "score", "split") or {}
    if not stored.keys() >= {"truth", "grade", "score"}:
        return None
    truth, by_epoch, rule, num_grades = (
        stored["truth"],
        stored["grade"],
        comparison.rule,
        run.spec.description.num_grades,
    )
    splits = stored.get("split", np.zeros(len(truth), int))
    epochs = folder.chosen(rule).epochs if "split" in stored else [int(run.chosen("epoch", rule))]
    chosen = np.array(epochs)[splits] - 1, np.arange(len(truth))
    grades, scores = by_epoch[chosen], stored["score"][chosen]
    tested, optimism = grades[None], None
    if draws.parts is not None:
        tested = statistics.cross_fitted_grades(truth, by_epoch, draws.parts, num_grades, rule)
    if draws.halves is not None:
        optimism = statistics.selection_optimism(truth, by_epoch, draws.halves, num_grades, rule)
    metrics = statistics.weighted_metrics(truth, tested, draws.weights, num_grades).mean(axis=1)
    return RunEvidence(
        truth,
        scores,
        confusion_matrix(truth, grades, num_grades),
        measures(truth, grades, scores, num_grades, splits),
        metrics[:, 0],
        metrics[:, 1:],
        optimism,
        splits,
        folder.fits() if run.spec.tune else [],
    )
