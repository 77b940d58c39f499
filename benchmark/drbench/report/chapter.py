"""All that the report says about one profile, protocol, number of trials and set of domains."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from drbench.core.wording import count, in_words
from drbench.report.differences import by_dataset, headline, optimism, ranks, uncertainty
from drbench.report.domains import domain_means, targets, transfer
from drbench.report.findings import answer, findings, warnings_of
from drbench.report.formats import plain_text, print_table
from drbench.report.grid import Comparison
from drbench.report.means import beside_default, chosen_trials, plain_table_1, sweep_table, sweeps
from drbench.report.measures import calibration, cost, ordinal_measures, recall, screening
from drbench.report.paper import beside_published, stage_aware, table_1, table_2
from drbench.report.redo import commands_for_gaps
from drbench.report.table import Picture, Table
from drbench.report.verdicts import Verdicts
from drbench.results.store import Store


@dataclass(frozen=True)
class Chapter:
    verdicts: Verdicts
    answer: list[str]
    findings: list[str]
    main_tables: list[Table]
    further_tables: list[Table]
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
    def tables(self) -> list[Table]:
        return self.main_tables + self.further_tables

    @property
    def headline_tables(self) -> list[Table]:
        """The means, and any verdicts."""
        return [self.main_tables[0], *(each for each in self.main_tables if each.name.startswith("differences"))]

    @property
    def lead_picture(self) -> Picture | None:
        return next((picture for picture in self.pictures if picture.name.startswith("differences")), None)


def write_chapter(verdicts: Verdicts, pictures: list[Picture], no_umap: str = "") -> Chapter:
    """`no_umap` is the reason why the pictures lack the UMAP panels, if they do."""
    comparison, beside = verdicts.comparison, []
    if comparison.domains:
        main = [domain_means(comparison), targets(comparison)]
    else:
        main = [table_1(comparison), table_2(comparison)] if comparison.layout.is_fixed else [plain_table_1(comparison)]
        beside = [beside_published(comparison, 1), beside_published(comparison, 2)]
    main += [headline(verdicts), beside_default(comparison)]
    further = [
        by_dataset(verdicts),
        uncertainty(verdicts),
        chosen_trials(comparison),
        ranks(comparison),
        optimism(comparison),
        *beside,
        stage_aware(comparison),
        transfer(comparison),
        sweep_table(comparison, sweeps(comparison)),
        ordinal_measures(comparison),
        screening(comparison, comparison.study.specificity, by_patient=False),
        screening(comparison, comparison.study.specificity, by_patient=True),
        calibration(comparison),
        recall(comparison),
        cost(comparison),
    ]
    has_figure_3, is_fixed = any(each.name.startswith("figure3") for each in pictures), comparison.layout.is_fixed
    omissions = {
        "Figure 2: no setting was swept. --suite fig2 runs the paper's sweeps.": is_fixed and not sweeps(comparison),
        "Figure 3: it needs the baseline and dodr on one backbone and dataset.": is_fixed and not has_figure_3,
        f"Figure 3's UMAP panels: {no_umap}.": has_figure_3 and no_umap,
        "The published numbers: the D-ODR paper has none for these methods, backbones and datasets.": is_fixed
        and all(each.is_empty for each in beside),
        **_lacking_evidence(comparison),
    }
    return Chapter(
        verdicts,
        answer(verdicts),
        findings(verdicts),
        [table for table in main if not table.is_empty],
        [table for table in further if not table.is_empty],
        pictures,
        [sentence for sentence, applies in omissions.items() if applies],
        commands_for_gaps(comparison),
        warnings_of(verdicts),
    )


def _lacking_evidence(comparison: Comparison) -> dict[str, object]:
    """Sentences about runs whose summaries lack something, each with whether it applies."""
    runs, store = sorted(comparison.runs, key=lambda run: run.run_id), Store(comparison.study.results)
    absent = [run.run_id for run in runs if not run.evidence]
    folders = (store.folder(run.run_id) for run in runs if run.evidence)
    bare = [each.run_id for each in folders if each.history_file.exists() and not each.predictions_file.exists()]
    evidence = (each for cell in comparison.cells.values() for each in cell.evidence)
    short = sum("score_auc" not in each.measures and each.confusion.any(axis=1).sum() > 1 for each in evidence)
    return {
        f"The AUCs over grades and the clinical measures of {count(short, 'run')}: their summaries lack them. Packing "
        "them again where they were trained adds these.": short,
        "These runs are in the tables, but their predictions were not at hand, so the analyses of images leave them "
        f"out: {', '.join(absent)}.": absent,
        f"These runs have lost their predictions, and only their summaries remain: {', '.join(bare)}.": bare,
    }


def print_chapters(chapters: Sequence[Chapter], console: Console) -> None:
    """Print the answers and the headline tables. A note is printed once, and not at all if it is among the warnings."""
    said = {warning for chapter in chapters for warning in chapter.warnings}
    for chapter in chapters:
        tables = [table.without_placeholders() for table in chapter.headline_tables]
        console.print(Text(chapter.title, "bold underline"), plain_text(tables[0].conditions, "dim"), "", sep="\n")
        for table in tables:
            print_table(table, console)
        for sentence in chapter.answer:
            console.print(plain_text(sentence, "bold"))
        console.print()
        for note in (note for table in tables for note in table.notes if note not in said):
            console.print(plain_text(note, "dim"))
            said.add(note)
        console.print()
