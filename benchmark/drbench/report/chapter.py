"""All that the report says about one profile, protocol, number of trials and set of domains."""

from collections.abc import Iterator
from dataclasses import dataclass

from drbench.core.wording import count, in_words
from drbench.report.differences import verdict_tables, with_marks
from drbench.report.domains import domain_means, targets, transfer
from drbench.report.findings import answer, findings, optimism, warnings_of
from drbench.report.grid import Comparison
from drbench.report.means import beside_default, chosen_trials, plain_table_1, sweep_table
from drbench.report.measures import calibration, cost, ordinal_measures, recall, screening
from drbench.report.paper import beside_published, follows_paper, stage_aware, table_1, table_2
from drbench.report.redo import commands_for_gaps
from drbench.report.referral import referral_tables
from drbench.report.subgroups import subgroup_table
from drbench.report.table import Picture, Table
from drbench.report.verdicts import Verdicts
from drbench.results.store import Store


@dataclass(frozen=True)
class Chapter:
    verdicts: Verdicts
    answer: list[str]
    findings: list[str]
    tables: list[Table]
    pictures: list[Picture]
    omissions: list[str]
    gap_commands: list[str]
    warnings: list[str]

    @property
    def comparison(self) -> Comparison:
        return self.verdicts.comparison

    @property
    def title(self) -> str:
        title = f"Profile {self.comparison.profile}, protocol {self.comparison.protocol.name}"
        if self.comparison.has_sibling:
            title += f" over {in_words([*self.comparison.domains.values()])}"
        return f"{title}, {self.comparison.tune} trials" if self.comparison.tune else title

    @property
    def headline_tables(self) -> list[Table]:
        """The tables that the terminal prints and the page unfolds: the means, and any verdicts."""
        names = [f"{kind}-{self.comparison.name}" for kind in ("differences", "subgroups")]
        return [self.tables[0], *(each for each in self.tables if each.name in names)]

    @property
    def lead_picture(self) -> Picture | None:
        return next((picture for picture in self.pictures if picture.name.startswith("differences")), None)


def write_chapter(verdicts: Verdicts, pictures: list[Picture], no_umap: str = "") -> Chapter:
    """Gather a comparison's sentences and tables. `no_umap` is any reason why the pictures lack the UMAP panels."""
    comparison = verdicts.comparison
    tables = [table for table in _tables(verdicts) if not table.is_empty]
    omissions = [*_omissions(comparison, tables, pictures, no_umap), *_lacking_evidence(comparison)]
    gaps, warnings = commands_for_gaps(comparison), warnings_of(verdicts)
    return Chapter(verdicts, answer(verdicts), findings(verdicts), tables, pictures, omissions, gaps, warnings)


def _tables(verdicts: Verdicts) -> list[Table]:
    """Every table in the report's order, including those that are empty for this comparison."""
    comparison, published = verdicts.comparison, []
    if comparison.domains:
        means = [domain_means(comparison), targets(comparison)]
    else:
        is_fixed = comparison.layout.is_fixed
        means = [table_1(comparison), table_2(comparison)] if is_fixed else [plain_table_1(comparison)]
        published = [beside_published(comparison, 1), beside_published(comparison, 2)]
    return [
        *means,
        *verdict_tables(verdicts),
        with_marks(means[0], verdicts),
        *filter(None, [subgroup_table(comparison)]),
        beside_default(comparison),
        chosen_trials(comparison),
        *([optimism(comparison)] if comparison.has_selection_bias else []),
        *published,
        stage_aware(comparison),
        transfer(comparison),
        sweep_table(comparison),
        ordinal_measures(comparison),
        screening(comparison, by_patient=False),
        screening(comparison, by_patient=True),
        calibration(comparison),
        *referral_tables(comparison),
        recall(comparison),
        cost(comparison),
    ]


def _omissions(comparison: Comparison, tables: list[Table], pictures: list[Picture], no_umap: str) -> Iterator[str]:
    """Say which parts of the D-ODR paper the chapter lacks, and why."""
    kinds = {name.partition("-")[0] for name in (*(each.name for each in tables), *(each.name for each in pictures))}
    is_fixed = follows_paper(comparison)
    if is_fixed and "sweeps" not in kinds:
        yield "Figure 2: no setting was swept. --suite fig2 runs the paper's sweeps."
    if is_fixed and "figure3" not in kinds:
        yield "Figure 3: it needs the baseline and dodr on one backbone and dataset."
    if no_umap and "figure3" in kinds:
        yield f"Figure 3's UMAP panels: {no_umap}."
    if is_fixed and kinds.isdisjoint({"published1", "published2"}):
        yield "The published numbers: the D-ODR paper has none for these methods, backbones and datasets."


def _lacking_evidence(comparison: Comparison) -> Iterator[str]:
    """Say which runs lack their predictions, or some measures in their summaries."""
    runs, store = sorted(comparison.runs, key=lambda run: run.run_id), Store(comparison.study.results)
    evidence = (each for cell in comparison.cells.values() for each in cell.evidence)
    if short := sum("score_auc" not in each.measures and each.confusion.any(axis=1).sum() > 1 for each in evidence):
        yield (
            f"The AUCs over grades and the clinical measures of {count(short, 'run')}: their summaries lack them. "
            "Packing them again where they were trained adds these."
        )
    if absent := [run.run_id for run in runs if not run.evidence]:
        yield (
            "These runs are in the tables, but their predictions were not at hand, so the analyses of images leave "
            f"them out: {', '.join(absent)}."
        )
    folders = (store.folder(run.run_id) for run in runs if run.evidence)
    if bare := [each.run_id for each in folders if each.history_file.exists() and not each.predictions_file.exists()]:
        yield f"These runs have lost their predictions, and only their summaries remain: {', '.join(bare)}."
