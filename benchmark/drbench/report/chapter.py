"""All that the report says about one profile, protocol and number of trials."""

from collections.abc import Mapping
from dataclasses import dataclass

from drbench.report.analysis.sweeps import sweeps
from drbench.report.cells import Comparison
from drbench.report.figures import diagnostics
from drbench.report.figures.representations import representations
from drbench.report.figures.sensitivity import sensitivity
from drbench.report.figures.style import Picture, house_style
from drbench.report.findings import findings
from drbench.report.gaps import commands_for_gaps
from drbench.report.tables import differences, measures, paper, published, transfer, tuning
from drbench.report.tables.model import Table
from drbench.report.verdicts import Verdicts
from drbench.tracking import Tracker


@dataclass(frozen=True)
class Chapter:
    comparison: Comparison
    baseline: str
    margin: float
    findings: list[str]
    main_tables: list[Table]
    further_tables: list[Table]
    pictures: list[Picture]
    omissions: list[str]
    gap_commands: list[str]

    @property
    def title(self) -> str:
        title = f"Profile {self.comparison.profile}, protocol {self.comparison.protocol}"
        return f"{title}, {self.comparison.tune} trials" if self.comparison.tune else title

    @property
    def tables(self) -> list[Table]:
        return self.main_tables + self.further_tables


def write_chapter(verdicts: Verdicts, tracker: Tracker, colours: Mapping[str, str], no_umap: str) -> Chapter:
    comparison, evidence, baseline = verdicts.comparison, verdicts.evidence, verdicts.baseline
    swept = sweeps(comparison)
    main = [paper.table_1(comparison), paper.table_2(comparison), differences.headline(verdicts)]
    main.append(tuning.beside_default(comparison))
    beside = [published.beside_published(comparison, 1), published.beside_published(comparison, 2)]
    further = [
        differences.by_dataset(verdicts),
        differences.uncertainty(verdicts),
        tuning.chosen_trials(comparison, evidence),
        differences.ranks(comparison),
        differences.optimism(comparison, evidence),
        *beside,
        published.stage_aware(comparison, evidence),
        transfer.transfer(comparison),
        paper.sweep_table(comparison, swept),
        measures.clinical(comparison, evidence),
        measures.recall(comparison, evidence),
        measures.cost(comparison),
    ]
    with house_style():
        figure_3 = list(representations(comparison, evidence, tracker.store, baseline, colours, no_umap))
        pictures = [
            *diagnostics.intervals(comparison, verdicts.contrasts, colours),
            *sensitivity(comparison, swept, colours),
            *figure_3,
            *diagnostics.confusion_matrices(comparison, evidence, colours),
            *diagnostics.training_curves(comparison, tracker.curve, colours),
        ]
    omissions = {
        "Figure 2: no setting was swept. --suite fig2 runs the paper's sweeps.": not swept,
        "Figure 3: it needs the baseline and dodr on one backbone and dataset.": not figure_3,
        f"Figure 3's UMAP panels: {no_umap}.": figure_3 and no_umap,
        "The published figures: none of the paper's cells was run.": all(table.is_empty for table in beside),
        "These runs are in the tables from MLflow, but their predictions are not here, so the analyses of images "
        f"leave them out: {', '.join(evidence.absent)}.": evidence.absent,
    }
    return Chapter(
        comparison,
        baseline,
        verdicts.margin,
        findings(verdicts),
        [table for table in main if not table.is_empty],
        [table for table in further if not table.is_empty],
        pictures,
        [sentence for sentence, applies in omissions.items() if applies],
        commands_for_gaps(comparison),
    )
