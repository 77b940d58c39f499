"""What the summaries of a comparison's runs say about their predictions, under its rule."""

from dataclasses import dataclass, field

from drbench.report.cells import Cell, Comparison
from drbench.summary.evidence import RunEvidence as RunEvidence


@dataclass
class Evidence:
    runs: dict[str, RunEvidence] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    """Runs whose predictions were not at hand when their summary was made."""
    knows_patients: bool = False
    mixed: list[str] = field(default_factory=list)
    """The datasets whose runs disagree on which images belong together."""

    def of(self, cell: Cell) -> list[RunEvidence]:
        return [self.runs[run.run_id] for run in cell.runs if run.run_id in self.runs]


def gather(comparison: Comparison) -> Evidence:
    evidence = Evidence()
    for dataset, title in comparison.datasets.items():
        runs = [run for (_, name), cell in comparison.cells.items() if name == dataset for run in cell.runs]
        evidence.runs |= {run.run_id: run.evidence[comparison.rule] for run in runs if run.evidence}
        evidence.absent += sorted(run.run_id for run in runs if not run.evidence)
        evidence.knows_patients |= any(run.knows_patients for run in runs)
        if len({run.clusters for run in runs if run.evidence}) > 1:
            evidence.mixed.append(title)
    return evidence
