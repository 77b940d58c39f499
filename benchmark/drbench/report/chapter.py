"""All that the report says about one profile, protocol, number of trials and set of domains."""

from collections.abc import Sequence
from dataclasses import dataclass

from drbench.report.analysis.sweeps import sweeps
from drbench.report.answer import answer
from drbench.report.caveats import caveats
from drbench.report.cells import Comparison
from drbench.report.figures.picture import Picture, remembered
from drbench.report.findings import divergence_notes, findings
from drbench.report.gaps import commands_for_gaps, missing_runs
from drbench.report.phrases import in_words
from drbench.report.tables import clinical, differences, domains, measures, paper, published, transfer, tuning
from drbench.report.tables.model import Table
from drbench.report.verdicts import Verdicts
from drbench.store import Store
from drbench.summary.evidence import DEFAULT_SPECIFICITY
from drbench.wording import count


@dataclass(frozen=True)
class Chapter:
    comparison: Comparison
    baseline: str
    margin: float
    specificity: int
    answer: list[str]
    findings: list[str]
    main_tables: list[Table]
    further_tables: list[Table]
    pictures: list[Picture]
    omissions: list[str]
    gap_commands: list[str]
    warnings: list[str]

    @property
    def title(self) -> str:
        title = f"Profile {self.comparison.profile}, protocol {self.comparison.protocol}"
        if self.comparison.has_sibling:
            title += f" over {in_words([*self.comparison.domains.values()])}"
        return f"{title}, {self.comparison.tune} trials" if self.comparison.tune else title

    @property
    def tables(self) -> list[Table]:
        return self.main_tables + self.further_tables

    @property
    def headline_tables(self) -> list[Table]:
        """The means, and any verdicts."""
        return [self.main_tables[0], *(each for each in self.main_tables if each.name.startswith("differences"))]

    @property
    def lead_picture(self) -> Picture | None:
        return next((picture for picture in self.pictures if picture.name.startswith("differences")), None)


def write_chapter(
    verdicts: Verdicts, store: Store, methods: Sequence[str], no_umap: str, specificity: int = DEFAULT_SPECIFICITY
) -> Chapter:
    """`methods` are those of the whole report."""
    comparison, evidence, baseline = verdicts.comparison, verdicts.evidence, verdicts.baseline
    swept = sweeps(comparison)
    if comparison.domains:
        main, beside = [domains.table_1(comparison), domains.targets(comparison)], []
    else:
        main = [paper.table_1(comparison), paper.table_2(comparison)]
        beside = [published.beside_published(comparison, 1), published.beside_published(comparison, 2)]
    main += [differences.headline(verdicts), tuning.beside_default(comparison)]
    further = [
        differences.by_dataset(verdicts),
        differences.uncertainty(verdicts),
        tuning.chosen_trials(comparison),
        differences.ranks(comparison),
        differences.optimism(comparison, evidence),
        *beside,
        published.stage_aware(comparison, evidence),
        transfer.transfer(comparison),
        paper.sweep_table(comparison, swept),
        measures.clinical(comparison, evidence),
        clinical.screening(comparison, evidence, specificity, by_patient=False),
        clinical.screening(comparison, evidence, specificity, by_patient=True),
        clinical.calibration(comparison, evidence),
        measures.recall(comparison, evidence),
        measures.cost(comparison),
    ]

    def draw() -> list[Picture]:
        from drbench.report.figures import drawing  # importing the plotting libraries takes seconds

        return drawing.draw(verdicts, swept, store, methods, no_umap, specificity)

    pictures = remembered([_inputs_of_figures(verdicts, store), methods, no_umap, specificity], draw)
    has_figure_3, is_papers = any(each.name.startswith("figure3") for each in pictures), comparison.has_papers_layout
    folders = (store.folder(run_id) for run_id in sorted(evidence.runs))
    bare = [each.run_id for each in folders if each.history_file.exists() and not each.predictions_file.exists()]
    older = sum(
        "score_auc" not in run.measures and run.confusion.any(axis=1).sum() > 1 for run in evidence.runs.values()
    )
    omissions = {
        f"The AUCs over grades and the clinical measures of {count(older, 'run')}: an earlier release made the "
        "summaries. Packing them again where they were trained adds these.": older,
        "Figure 2: no setting was swept. --suite fig2 runs the paper's sweeps.": is_papers and not swept,
        "Figure 3: it needs the baseline and dodr on one backbone and dataset.": is_papers and not has_figure_3,
        f"Figure 3's UMAP panels: {no_umap}.": has_figure_3 and no_umap,
        "The published numbers: the D-ODR paper has none for these methods, backbones and datasets.": is_papers
        and all(each.is_empty for each in beside),
        "These runs are in the tables, but their predictions were not at hand, so the analyses of images leave them "
        f"out: {', '.join(evidence.absent)}.": evidence.absent,
        f"These runs have lost their predictions, and only their summaries remain: {', '.join(bare)}.": bare,
    }
    warnings = list(divergence_notes(comparison))
    if missing := missing_runs(comparison):
        warnings.append(f"The study lacks runs of {', '.join(missing)}.")
    if evidence.mixed:
        warnings.append(
            f"The runs on {', '.join(evidence.mixed)} disagree on which images belong to one patient, so their "
            "intervals are unreliable. `bench run` on the data updates those whose folders are here."
        )
    warnings += caveats(comparison)
    return Chapter(
        comparison,
        baseline,
        verdicts.margin,
        specificity,
        answer(verdicts),
        findings(verdicts),
        [table for table in main if not table.is_empty],
        [table for table in further if not table.is_empty],
        pictures,
        [sentence for sentence, applies in omissions.items() if applies],
        commands_for_gaps(comparison),
        warnings,
    )


def _inputs_of_figures(verdicts: Verdicts, store: Store) -> object:
    comparison = verdicts.comparison
    runs = [run for cell in comparison.cells.values() for run in cell.runs]
    return [
        [comparison.name, comparison.rule, comparison.conditions, verdicts.baseline, verdicts.margin],
        [comparison.has_papers_layout, [*comparison.datasets.items()], [*map(comparison.label, comparison.rows)]],
        [[run.to_text(), store.folder(run.run_id).features_file.exists()] for run in runs],
    ]
