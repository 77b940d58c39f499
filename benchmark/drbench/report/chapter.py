"""All that the report says about one profile, protocol, number of trials and set of domains."""

import statistics
from collections.abc import Iterator

from drbench.core.wording import count, in_words
from drbench.report.cells import SHARED
from drbench.report.differences import verdict_tables, with_marks
from drbench.report.domains import domain_means, targets, transfer
from drbench.report.effects import Effect, effects_table
from drbench.report.findings import answer, findings, leaders, optimism, warnings_of
from drbench.report.grid import Comparison
from drbench.report.means import beside_default, chosen_trials, listing, sweep_table
from drbench.report.measures import calibration, cost, ordinal_measures, ranges, recall, screening
from drbench.report.paper import beside_published, follows_paper, stage_aware, table_1, table_2
from drbench.report.redo import commands_for_gaps
from drbench.report.sheet import Picture
from drbench.report.subgroups import subgroup_table
from drbench.report.table import Table
from drbench.report.verdicts import Verdicts
from drbench.results.store import Store


class Chapter:
    """A comparison's sentences, tables and pictures. `no_umap` is any reason why those lack the UMAP panels."""

    def __init__(self, verdicts: Verdicts, effects: list[Effect], pictures: list[Picture], no_umap: str = "") -> None:
        self.comparison = comparison = verdicts.comparison
        self.verdicts, self.effects, self.pictures = verdicts, effects, pictures
        self.title = comparison.study.sections.get(comparison.name) or _title(comparison)
        self.answer, self.findings, self.warnings = answer(verdicts), findings(verdicts), warnings_of(verdicts)
        self.tables = [table for table in _tables(verdicts, effects) if not table.is_empty]
        self.omissions = [*_omissions(comparison, self.tables, pictures, no_umap), *_lacking_evidence(verdicts)]
        self.gap_commands = commands_for_gaps(comparison)

    def tables_of(self, *kinds: str) -> list[Table]:
        return [each for kind in kinds for each in self.tables if each.name == f"{kind}-{self.comparison.name}"]


def _title(comparison: Comparison) -> str:
    """Say what was trained, and how it was tested."""
    protocol, title = comparison.protocol, count(len({row.method for row in comparison.rows}), "method")
    cells = comparison.cells_of(row for row in comparison.trained_rows if row.backbone == comparison.main_backbone)
    if cells:
        blocks = statistics.mode(cell.spec.recipe.trainable_blocks for cell in cells)
        how = {"none": "on frozen", "all": "fine-tuning"}.get(str(blocks), "fine-tuning part of")
        title += f" {how} {comparison.backbones[comparison.main_backbone]}"
    if comparison.domains:
        tested = "trained on one dataset and tested on the rest" if protocol.pools_targets else "on an unseen dataset"
        title += f", {tested}"
        title += f", over {in_words([*comparison.domains.values()])}" if comparison.has_sibling else ""
    elif protocol.has_validation:
        title += ", cross-validated" if protocol.has_folds else ", with separate validation images"
    return f"{title}, after a search of {comparison.tune} trials each" if comparison.tune else title


def _tables(verdicts: Verdicts, effects: list[Effect]) -> list[Table]:
    """Every table in the report's order, including those that are empty for this comparison."""
    comparison, published = verdicts.comparison, []
    if comparison.domains:
        means = [domain_means(comparison), targets(comparison)]
    else:
        means = [table_1(comparison), table_2(comparison)]
        published = [beside_published(comparison, 1), beside_published(comparison, 2)]
    return [
        *means,
        leaders(verdicts),
        effects_table(comparison, effects),
        *verdict_tables(verdicts),
        with_marks(means[0], verdicts),
        *([subgroup_table(comparison, comparison.study.by)] if comparison.study.by else []),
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
        ranges(comparison),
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


def _lacking_evidence(verdicts: Verdicts) -> Iterator[str]:
    """Say which runs lack their predictions, or some measures in their summaries."""
    comparison, wanted = verdicts.comparison, {SHARED + "qwk": "with the same decoder", "mae": "of MAE and accuracy"}
    runs, store = sorted(comparison.runs, key=lambda run: run.run_id), Store(comparison.study.results)
    evidence = (each for cell in comparison.cells.values() for each in cell.evidence)
    tests = (text for key, text in wanted.items() if any((None, key) not in e.judgements for e in verdicts.contrasts))
    lacking = [f"the tests {text}" for text in tests]
    if short := sum("score_auc" not in each.measures and each.confusion.any(axis=1).sum() > 1 for each in evidence):
        lacking.append(f"the AUCs over grades and the clinical measures of {count(short, 'run')}")
    remedy = "Packing them again where they were trained adds these."
    yield from listing(f"For some runs, {{}}: their summaries lack them. {remedy}", lacking, "; ")
    if absent := [run.run_id for run in runs if not run.evidence]:
        yield (
            "These runs are in the tables, but their predictions were not at hand, so the analyses of images leave "
            f"them out: {', '.join(absent)}."
        )
    folders = (store.folder(run.run_id) for run in runs if run.evidence)
    if bare := [each.run_id for each in folders if each.history_file.exists() and not each.predictions_file.exists()]:
        yield f"These runs have lost their predictions, and only their summaries remain: {', '.join(bare)}."
