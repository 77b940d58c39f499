"""The tables that say whether a difference is real, what limits its interval, and how large the selection bias is."""

from collections.abc import Callable, Iterator, Sequence

from drbench.core.settings import show
from drbench.core.wording import in_words, over_datasets
from drbench.report.grid import FULL_SEEDS, METRICS, Comparison, RowKey
from drbench.report.means import SPREAD_NOTE, epoch_note
from drbench.report.statistics import Difference
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, number, over_seeds
from drbench.report.verdicts import Contrast, Judgement, Verdicts, common_datasets, mean_ranks
from drbench.results.resampling import HALVINGS

CROSS_FITTING_NOTE = (
    "These differences are not those of Table 1's means. There the epoch is chosen on the test images, which "
    "favours a method whose epochs vary more. Here each fifth of the patients is scored at the epoch that the other "
    "four fifths choose."
)


def headline(verdicts: Verdicts) -> Table:
    comparison, rows = verdicts.comparison, []
    for contrast in verdicts.contrasts:
        entries = []
        for metric in METRICS:
            judgement = contrast.judgements[None, metric]
            p, is_tested = judgement.p, judgement.difference.interval is not None
            entries += [
                with_interval(judgement.difference, contrast.fewest_seeds),
                Entry("<0.001" if p < 0.001 else number(p, 3), numbers={"": p}) if is_tested else DASH,
                Entry(judgement.verdict, bold=judgement.verdict != "cannot tell", aside=contrast.inequality),
                Entry("yes" if judgement.within_margin else "not shown") if is_tested else DASH,
            ]
        rows.append(Row(_versus(comparison, contrast), [*entries, Entry(str(len(contrast.averaged)))]))
    names = ("Difference", "p (Holm)", "Verdict", "Within margin")
    notes = [
        _interval_note(verdicts),
        "The verdict and p have Holm's correction across these rows, at 5% for each metric; the intervals do not. "
        f"Within margin: two one-sided tests, with a correction of their own, put it within "
        f"{margin_in_words(verdicts)}. That makes it equivalent, unless it is better or worse. Cannot tell does "
        "not mean equal.",
        *left_out_notes(verdicts),
        *inequality_notes(verdicts),
        _epoch_note(comparison),
    ]
    averaged = {name for contrast in verdicts.contrasts for name in contrast.averaged}
    titles = [title for name, title in comparison.datasets.items() if name in averaged]
    return Table(
        f"differences-{comparison.name}",
        "Is the difference real?",
        f"Paired differences from the baseline, {over_datasets(titles)}.",
        [*(Column(metric, name) for metric in METRICS.values() for name in names), Column("", "Datasets")],
        [Section("", rows)],
        notes,
        verdicts.conditions,
    )


def by_dataset(verdicts: Verdicts) -> Table:
    comparison = verdicts.comparison
    return Table(
        f"differences-by-dataset-{comparison.name}",
        "Differences on each dataset",
        "Uncorrected intervals: among many, some will exclude zero by chance.",
        [Column("", metric) for metric in METRICS.values()],
        _sections(verdicts, lambda judgement, seeds: [with_interval(judgement.difference, seeds)]),
        [_interval_note(verdicts), *inequality_notes(verdicts), _epoch_note(comparison)],
        verdicts.conditions,
    )


def uncertainty(verdicts: Verdicts) -> Table:
    def entries(judgement: Judgement, seeds: int) -> list[Entry]:
        difference = judgement.difference
        if not difference.interval:
            return [DASH] * 4
        from_seeds, from_images = difference.half_widths()
        points = [100 * each for each in (difference.half_width(), from_seeds, from_images)]
        need = Entry("seeds" if from_seeds > from_images else "images")
        return [*(Entry(number(each), numbers={"": each}) for each in points), need]

    comparison, names = verdicts.comparison, ("Half-width", "Seeds", "Images", "Needs more")
    return Table(
        f"uncertainty-{comparison.name}",
        "Would more seeds help?",
        "How far each 95% interval reaches to each side, in points, and how far it would from the seeds alone and "
        "from the images alone.",
        [Column(metric, name) for metric in METRICS.values() for name in names],
        _sections(verdicts, entries, with_average=len(comparison.datasets) > 1),
        ["The parts add as squares. More seeds shrink the seeds' part towards zero, and the other only a little."],
        verdicts.conditions,
    )


def ranks(comparison: Comparison) -> Table:
    found = [mean_ranks(comparison, metric) for metric in METRICS]
    sections, shown, scopes = [], [], []
    for backbone, title in comparison.backbones.items():
        keys = sorted((key for key in found[0] if key.backbone == backbone), key=found[0].__getitem__)
        rows = [
            Row(comparison.label(key), [Entry(number(each[key], 2), numbers={"": each[key]}) for each in found])
            for key in keys
        ]
        if len(rows) > 1:
            sections.append(Section(f"Backbone: {title}", rows))
            shown += comparison.cells_of(keys)
            scopes.append(_ranked_on(comparison, keys))
    caption = "1 is the best. Ranks are among a backbone's methods, over the datasets that all of them have."
    notes = ["A rank ignores the size of a difference, and its noise."]
    columns = [Column("", metric) for metric in METRICS.values()]
    conditions = comparison.conditions_of(shown)
    return Table(
        f"ranks-{comparison.name}", "Mean rank", " ".join([caption, *scopes]), columns, sections, notes, conditions
    )


def _ranked_on(comparison: Comparison, keys: Sequence[RowKey]) -> str:
    used = common_datasets(comparison, keys)
    titles = [comparison.datasets[name] for name in used]
    text = (
        f"On {comparison.backbones[keys[0].backbone]}, that is {in_words(titles)}{' alone' if len(used) == 1 else ''}"
    )
    run = {cell.spec.dataset for cell in comparison.cells_of(keys)}
    if others := [title for name, title in comparison.datasets.items() if name in run and name not in used]:
        return f"{text}, since some methods lack {in_words(others)}."
    return f"{text}."


def optimism(comparison: Comparison) -> Table:
    rows = []
    for key in comparison.rows:
        entries = []
        for name in comparison.datasets:
            cell = comparison.cells.get((key, name))
            gains = [run.optimism for run in cell.evidence if run.optimism is not None] if cell else []
            entries += [over_seeds([gain[n] for gain in gains], signed=True) for n in (0, 1)]
        rows.append(Row(comparison.label(key), entries))
    caption = (
        "The epoch is chosen on half of the validation images. This is how many points better it looks there than on "
        f"the other half, averaged over {HALVINGS} random halvings in both directions."
    )
    return Table(
        f"optimism-{comparison.name}",
        "Selection bias",
        caption,
        [Column(title, metric) for title in comparison.datasets.values() for metric in METRICS.values()],
        [Section("", rows)],
        [
            SPREAD_NOTE,
            "Half the images are noisier than all of them, so this tends to overstate the effect on Table 1.",
        ],
        comparison.conditions,
    )


def with_interval(difference: Difference, seeds: int) -> Entry:
    text, numbers = number(100 * difference.estimate, signed=True), {"": 100 * difference.estimate}
    if interval := difference.interval:
        numbers |= {"low": 100 * interval[0], "high": 100 * interval[1]}
        text += f" [{number(numbers['low'], signed=True)}, {number(numbers['high'], signed=True)}]"
    return Entry(text, aside=f"n={seeds}" if seeds < FULL_SEEDS else "", numbers=numbers)


def margin_in_words(verdicts: Verdicts) -> str:
    return "1 point" if verdicts.margin == 1 else f"{show(verdicts.margin)} points"


def left_out_notes(verdicts: Verdicts) -> Iterator[str]:
    comparison = verdicts.comparison
    cases = [
        f"{' and '.join(comparison.datasets[name] for name in each.left_out)} for {comparison.label(each.row)}"
        for each in verdicts.contrasts
        if each.left_out
    ]
    if cases:
        yield f"One seed gives no interval, so the average leaves out {'; '.join(cases)}."


def inequality_notes(verdicts: Verdicts) -> Iterator[str]:
    comparison = verdicts.comparison
    if cases := [f"{_versus(comparison, each)} ({each.inequality})" for each in verdicts.contrasts if each.unequal]:
        yield f"These rows differ in a shared setting too, so the method may not be the cause: {'; '.join(cases)}."


def _versus(comparison: Comparison, contrast: Contrast) -> str:
    return f"{comparison.label(contrast.row)} vs {comparison.label(contrast.baseline)}"


def _sections(
    verdicts: Verdicts, entries: Callable[[Judgement, int], list[Entry]], *, with_average: bool = False
) -> list[Section]:
    """`entries` is given one metric's judgement and the number of seeds."""
    titles: list[tuple[str | None, str]] = [(None, "Average")] if with_average else []
    sections = []
    for name, title in (*titles, *verdicts.comparison.datasets.items()):
        rows = []
        for each in (each for each in verdicts.contrasts if name is None or name in each.seeds):
            seeds = each.seeds[name] if name else each.fewest_seeds
            found = [entry for metric in METRICS for entry in entries(each.judgements[name, metric], seeds)]
            rows.append(Row(_versus(verdicts.comparison, each), found))
        if rows:
            sections.append(Section(title, rows))
    return sections


def _epoch_note(comparison: Comparison) -> str:
    return CROSS_FITTING_NOTE if comparison.has_selection_bias else epoch_note(comparison)


def _interval_note(verdicts: Verdicts) -> str:
    unit = "not by patient, since none are known"
    if verdicts.comparison.knows_patients:
        unit = "by patient where that is known"
    text = (
        f"Points, with a 95% interval that covers seed noise and the sampling of the test images ({unit}). "
        "n marks fewer than three paired seeds; one seed gives no interval."
    )
    if verdicts.comparison.protocol.pools_targets:
        text += " The sources share targets, so each target is resampled once, and they are averaged in each resample."
    return text
