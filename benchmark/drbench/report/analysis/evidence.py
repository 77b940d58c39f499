"""Reads each run's predictions once, and keeps only what the report needs of them."""

import zipfile
from dataclasses import dataclass, field

import numpy as np

from drbench.metrics import confusion_matrix
from drbench.report.analysis import statistics
from drbench.report.analysis.measures import measures
from drbench.report.analysis.statistics import Floats, Integers
from drbench.report.cells import Cell, Comparison
from drbench.selection import Rule
from drbench.store import Store


@dataclass(frozen=True)
class RunEvidence:
    """At the chosen epoch."""

    truth: Integers
    scores: Floats
    confusion: Integers
    measures: dict[str, float]
    resampled: Floats
    """[QWK and F1, resamples], on resamples that all runs on the same data share."""
    optimism: Floats | None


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
    flatters = comparison.protocol == "paper" and comparison.rule is not Rule.LAST
    rows = [row for row in comparison.all_rows if row in comparison.rows or row.method == baseline]
    for dataset in comparison.datasets:
        resamples = halves = None
        for run in (run for row in rows if (cell := comparison.cells.get((row, dataset))) for run in cell.runs):
            try:
                with np.load(store.folder(run.run_id).predictions_file) as stored:
                    truth, patients, grades, scores = (stored[key] for key in ("truth", "patient", "grade", "score"))
            except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile):
                evidence.absent.append(run.run_id)
                continue
            if resamples is None:
                clusters = statistics.clusters_of(patients.tolist())
                resamples = statistics.bootstrap_weights(clusters)
                halves = statistics.halving_weights(clusters) if flatters and clusters.any() else None
                evidence.knows_patients |= any(patients)
            epoch, num_grades = int(run.chosen("epoch", comparison.rule)) - 1, run.spec.description.num_grades
            optimism = None
            if halves is not None:
                optimism = statistics.selection_optimism(truth, grades, halves, num_grades, comparison.rule)
            evidence.runs[run.run_id] = RunEvidence(
                truth,
                scores[epoch].copy(),
                confusion_matrix(truth, grades[epoch], num_grades),
                measures(truth, grades[epoch], scores[epoch], num_grades),
                statistics.weighted_metrics(truth, grades[epoch, None], resamples, num_grades)[:, 0],
                optimism,
            )
    return evidence
