"""What a comparison shows, in sentences and in tables: which method is best, and which differences are real."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.stats import rankdata

from drbench.core.settings import show
from drbench.core.wording import in_words, over_datasets
from drbench.report.grid import FULL_SEEDS, METRICS, Comparison, RowKey
from drbench.report.means import SPREAD_NOTE, caveats, epoch_note, listing
from drbench.report.statistics import Difference
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, few_seeds, number, over_seeds
from drbench.report.verdicts import Contrast, Verdicts
from drbench.results.resampling import HALVINGS

_MIXED_PATIENTS = (
    "The runs on {} disagree on which images belong to one patient, so their intervals are unreliable. `bench run` on "
    "the data corrects those whose folders are here."
)
_CROSS_FITTING_NOTE = (
    "These differences are not those of Table 1's means. There the epoch is chosen on the test images, which "
    "favours a method whose epochs vary more. Here each fifth of the patients is scored at the epoch that the other "
    "four fifths choose."
)


def answer(verdicts: Verdicts) -> list[str]:
    """Say which method has the highest mean in each metric, and whether it differs from the baseline."""
    comparison = verdicts.comparison
    rows, datasets = _ranked(comparison)
    if not datasets:
        return ["No two methods were run on the same dataset, so there is nothing to compare."]
    sentences = [_best(verdicts, rows, datasets, metric) for metric in METRICS]
    if others := [comparison.label(row) for row in comparison.rows if row not in rows]:
        where = in_words([comparison.datasets[name] for name in datasets])
        sentences.append(f"This ranks only what was run on {where}, and so leaves out {in_words(others)}.")
    return sentences


def findings(verdicts: Verdicts) -> list[str]:
    """Give every row's verdict, the width of the intervals, and the size of any selection bias."""
    comparison, contrasts, baseline = verdicts.comparison, verdicts.contrasts, verdicts.baseline
    name = comparison.method_titles.get(baseline, baseline)
    sentences = [_verdicts(verdicts, metric, name) for metric in METRICS if contrasts]
    compared = {contrast.row for contrast in contrasts}
    if others := [comparison.label(row) for row in comparison.rows if row.method != baseline and row not in compared]:
        sentences.append(
            f"Not compared, since {name} was not run on the same backbone, data and seeds: {', '.join(others)}."
        )
    sentences += [*_left_out_notes(verdicts), *_resolution(verdicts)]
    if gains := [each.optimism for cell in comparison.cells.values() for each in cell.evidence if each.optimism]:
        kappa, f1 = (number(100 * statistics.fmean(gain[n] for gain in gains)) for n in (0, 1))
        sentences.append(
            f"Choosing the epoch on the test images biases Table 1 upwards: by {kappa} points of QWK and {f1} of "
            "F1 on average, in a test on halves of the images that tends to overstate it. The protocols holdout and "
            "cv avoid this."
        )
    if contrasts and comparison.has_selection_bias:
        sentences.append(_CROSS_FITTING_NOTE)
    return sentences


def warnings_of(verdicts: Verdicts) -> list[str]:
    """What makes a comparison less reliable than it looks. The command and the Python API both say it."""
    comparison, groupings = verdicts.comparison, defaultdict(set)
    diverged = [
        f"{cell.diverged_fits:,} of {comparison.label(cell.row)} on {comparison.datasets[cell.spec.dataset]}"
        for cell in comparison.cells_of(comparison.all_rows)
        if cell.diverged_fits
    ]
    for run in (run for run in comparison.runs if run.evidence):
        groupings[run.spec.dataset].add(run.clusters)
    mixed = [title for name, title in comparison.datasets.items() if len(groupings[name]) > 1]
    return [
        *listing("Some fits diverged, and their trials were not chosen: {}.", diverged, "; "),
        *listing("The study lacks runs of {}.", comparison.missing),
        *listing(_MIXED_PATIENTS, mixed),
        *caveats(comparison),
        *_inequality_notes(verdicts),
    ]


def headline(verdicts: Verdicts) -> Table:
    """Each row's difference from the baseline, averaged over the datasets, with its verdict."""

    def entries(contrast: Contrast) -> Iterator[Entry]:
        for metric in METRICS:
            judgement = contrast.judgements[None, metric]
            p, is_tested = judgement.p, judgement.difference.interval is not None
            yield _with_interval(judgement.difference, contrast.fewest_seeds)
            yield Entry("<0.001" if p < 0.001 else number(p, 3), numbers={"": p}) if is_tested else DASH
            yield Entry(judgement.verdict, bold=judgement.verdict != "cannot tell", aside=contrast.inequality)
            yield Entry("yes" if judgement.within_margin else "not shown") if is_tested else DASH
        yield Entry(str(len(contrast.averaged)))

    comparison, title = verdicts.comparison, "Is the difference real?"
    caption = f"Paired differences from the baseline, {over_datasets(verdicts.averaged_titles)}."
    names = ("Difference", "p (Holm)", "Verdict", "Within margin")
    columns = [*Column.grid(METRICS.values(), names), Column("", "Datasets")]
    sections = [Section("", [Row(_versus(comparison, each), list(entries(each))) for each in verdicts.contrasts])]
    notes = [
        _interval_note(comparison),
        "The verdict and p have Holm's correction across these rows, at 5% for each metric; the intervals do not. "
        f"Within margin: two one-sided tests, with a correction of their own, put it within "
        f"{_margin_in_words(comparison)}. That makes it equivalent, unless it is better or worse. Cannot tell does "
        "not mean equal.",
        *_left_out_notes(verdicts),
        *_inequality_notes(verdicts),
        _epoch_note(comparison),
    ]
    return Table.of(comparison, "differences", title, caption, columns, sections, notes, verdicts.cells)


def by_dataset(verdicts: Verdicts) -> Table:
    comparison, title = verdicts.comparison, "Differences on each dataset"
    caption = "Uncorrected intervals: among many, some will exclude zero by chance."
    columns = Column.grid([""], METRICS.values())
    sections = _sections(verdicts, lambda difference, seeds: [_with_interval(difference, seeds)])
    notes = [_interval_note(comparison), *_inequality_notes(verdicts), _epoch_note(comparison)]
    return Table.of(comparison, "differences-by-dataset", title, caption, columns, sections, notes, verdicts.cells)


def uncertainty(verdicts: Verdicts) -> Table:
    """How much of each interval is owed to the seeds, and how much to the images."""

    def entries(difference: Difference, seeds: int) -> list[Entry]:
        if not difference.interval:
            return [DASH] * 4
        from_seeds, from_images = difference.half_widths()
        points = [Entry.of(100 * each) for each in (difference.half_width(), from_seeds, from_images)]
        return [*points, Entry("seeds" if from_seeds > from_images else "images")]

    comparison, title = verdicts.comparison, "Would more seeds help?"
    caption = (
        "How far each 95% interval reaches to each side, in points, and how far it would from the seeds alone and "
        "from the images alone."
    )
    columns = Column.grid(METRICS.values(), ("Half-width", "Seeds", "Images", "Needs more"))
    sections = _sections(verdicts, entries, with_average=len(comparison.datasets) > 1)
    notes = ["The parts add as squares. More seeds shrink the seeds' part towards zero, and the other only a little."]
    return Table.of(comparison, "uncertainty", title, caption, columns, sections, notes, verdicts.cells)


def ranks(comparison: Comparison) -> Table:
    """Each row's mean rank among the rows of its backbone, over the datasets that all of them have."""
    caption = "1 is the best. Ranks are among a backbone's methods, over the datasets that all of them have."
    sections, shown = [], []
    for backbone, title in comparison.backbones.items():
        keys = comparison.rows_on(backbone)
        if len(keys) < 2 or not (used := comparison.common_datasets(keys)):
            continue
        means = [[[comparison.cells[key, name].mean(metric) for metric in METRICS] for name in used] for key in keys]
        found = dict(zip(keys, rankdata(np.negative(means), axis=0).mean(axis=1).tolist(), strict=True))
        keys.sort(key=lambda key: found[key][0])
        rows = [Row(comparison.label(key), [Entry.of(rank, 2) for rank in found[key]]) for key in keys]
        sections.append(Section(f"Backbone: {title}", rows))
        shown += comparison.cells_of(keys)
        caption += f" On {title}, that is {_ranked_on(comparison, keys, used)}."
    columns, notes = Column.grid([""], METRICS.values()), ["A rank ignores the size of a difference, and its noise."]
    return Table.of(comparison, "ranks", "Mean rank", caption, columns, sections, notes, shown)


def optimism(comparison: Comparison) -> Table:
    """How much the choice of the epoch on the test images raises each mean."""

    def entries(key: RowKey) -> Iterator[Entry]:
        for name in comparison.datasets:
            cell = comparison.cells.get((key, name))
            gains = [run.optimism for run in cell.evidence if run.optimism is not None] if cell else []
            yield from (over_seeds([gain[n] for gain in gains], signed=True) for n in (0, 1))

    caption = (
        "The epoch is chosen on half of the test images. This is how many points better it looks there than on "
        f"the other half, averaged over {HALVINGS} random halvings in both directions."
    )
    columns = Column.grid(comparison.datasets.values(), METRICS.values())
    sections = [Section("", [Row(comparison.label(key), list(entries(key))) for key in comparison.rows])]
    note = "Half the images are noisier than all of them, so this tends to overstate the effect on Table 1."
    return Table.of(comparison, "optimism", "Selection bias", caption, columns, sections, [SPREAD_NOTE, note])


def _ranked(comparison: Comparison) -> tuple[list[RowKey], list[str]]:
    """The rows and datasets of the largest full grid of two or more rows. Other means would not compare."""
    grids, pairs = [], itertools.combinations(comparison.rows, 2)
    for datasets in sorted({tuple(comparison.common_datasets(pair)) for pair in pairs}):
        rows = [row for row in comparison.rows if all((row, name) in comparison.cells for name in datasets)]
        grids.append((rows, list(datasets)))
    return max(grids, key=lambda grid: (len(grid[0]) * len(grid[1]), len(grid[1])), default=([], []))


def _best(verdicts: Verdicts, rows: list[RowKey], datasets: list[str], metric: str) -> str:
    comparison = verdicts.comparison

    def label(row: RowKey) -> str:
        seeds = min(len(comparison.cells[row, name].runs) for name in datasets)
        return comparison.label(row) + (f" (n={seeds})" if seeds < FULL_SEEDS else "")

    def mean(row: RowKey) -> float:
        return round(100 * statistics.fmean(comparison.cells[row, n].mean(metric) for n in datasets), 1)

    ranked = sorted(rows, key=mean, reverse=True)
    best = [row for row in ranked if mean(row) == mean(ranked[0])]
    text = (
        f"{in_words([*map(label, best)])} {'has' if len(best) == 1 else 'share'} the highest {METRICS[metric]} "
        f"{over_datasets([comparison.datasets[name] for name in datasets])}: {number(mean(best[0]))}"
    )
    if others := ranked[len(best) :]:
        text += f", ahead of {label(others[0])} with {number(mean(others[0]))}"
    return f"{text}.{_against_baseline(verdicts, best[0], datasets, metric) if len(best) == 1 else ''}"


def _against_baseline(verdicts: Verdicts, row: RowKey, datasets: list[str], metric: str) -> str:
    comparison = verdicts.comparison
    contrast = next((each for each in verdicts.contrasts if each.row == row), None)
    if contrast is None:
        return (
            " It is the baseline." if row.method == verdicts.baseline else " It has no baseline to be tested against."
        )
    baseline, verdict = comparison.label(contrast.baseline), contrast.verdict(metric)
    opening = {
        "cannot tell": f"We cannot tell it from {baseline}",
        "equivalent": f"It is equivalent to {baseline}, within {_margin_in_words(comparison)}",
    }.get(verdict, f"It is {verdict} than {baseline}")
    size = _with_interval(contrast.overall(metric), contrast.fewest_seeds).plain
    titles = [comparison.datasets[name] for name in contrast.averaged]
    where = "" if contrast.averaged == datasets else f" {over_datasets(titles)}"
    epochs = " at cross-fitted epochs" if comparison.has_selection_bias else ""
    return f" {opening}{_inequality(contrast)}: the difference{where}{epochs} is {size}."


def _verdicts(verdicts: Verdicts, metric: str, baseline: str) -> str:
    label, margin = verdicts.comparison.label, _margin_in_words(verdicts.comparison)

    def having(verdict: str) -> list[Contrast]:
        return [contrast for contrast in verdicts.contrasts if contrast.verdict(metric) == verdict]

    def sized(contrast: Contrast) -> str:
        judgement = contrast.judgements[None, metric]
        is_small = judgement.within_margin and judgement.verdict != "equivalent"
        remark = f", but by less than {margin}" if is_small else ""
        size = _with_interval(judgement.difference, contrast.fewest_seeds).text
        return f"{label(contrast.row)} {size}{_inequality(contrast)}{remark}"

    openings = {
        "better": f"Better than {baseline}",
        "worse": f"Worse than {baseline}",
        "equivalent": f"Equivalent to {baseline}, within {margin}",
    }
    parts = [f"{text}: {'; '.join(map(sized, having(word)))}." for word, text in openings.items() if having(word)]
    if unsure := having("cannot tell"):
        names = ", ".join(label(each.row) + _inequality(each) for each in unsure)
        parts.append(f"We cannot tell these from {baseline}: {names}.")
    return f"{METRICS[metric]}. {' '.join(parts)}"


def _inequality(contrast: Contrast) -> str:
    return f" (with {contrast.inequality})" if contrast.inequality else ""


def _resolution(verdicts: Verdicts) -> Iterator[str]:
    """Say how wide the intervals are, and whether more seeds or more images would narrow them."""
    contrasts, titles = verdicts.contrasts, verdicts.comparison.datasets
    differences = [each.overall("qwk") for each in contrasts if each.overall("qwk").interval]
    if not differences:
        if contrasts:
            yield "One seed cannot show how much seeds differ. Run at least two, and better five."
        return
    typical = _median_width(differences)
    from_seeds, from_images = typical.half_widths()
    advice = (
        "More seeds would narrow it." if from_seeds > from_images else "More images would help more than more seeds."
    )
    by_dataset = {
        title: _median_width(own)
        for name, title in titles.items()
        if (own := [each.by_dataset[name]["qwk"] for each in contrasts if each.seeds.get(name, 0) > 1])
    }
    widths = in_words([f"±{number(100 * each.half_width())} on {title}" for title, each in by_dataset.items()])
    average = f" That of the average over the datasets is ±{number(100 * typical.half_width())}."
    yield (
        f"In points of QWK, the median interval of a difference is {widths}.{average if len(by_dataset) > 1 else ''} "
        f"The seeds alone would give ±{number(100 * from_seeds)}, and the images alone ±{number(100 * from_images)}. "
        f"{advice}"
    )


def _median_width(differences: list[Difference]) -> Difference:
    return sorted(differences, key=lambda each: each.half_width())[len(differences) // 2]


def _ranked_on(comparison: Comparison, keys: Sequence[RowKey], used: Sequence[str]) -> str:
    text = in_words([comparison.datasets[name] for name in used]) + (" alone" if len(used) == 1 else "")
    others = [title for name, title in comparison.datasets_of(comparison.cells_of(keys)).items() if name not in used]
    return f"{text}, since some methods lack {in_words(others)}" if others else text


def _sections(
    verdicts: Verdicts, entries: Callable[[Difference, int], list[Entry]], *, with_average: bool = False
) -> Iterator[Section]:
    """A section for each dataset, with a row for each contrast. `entries` gets a metric's difference and its seeds."""
    titles: list[tuple[str | None, str]] = [(None, "Average")] if with_average else []
    for name, title in (*titles, *verdicts.comparison.datasets.items()):
        rows = []
        for each in (each for each in verdicts.contrasts if name is None or name in each.seeds):
            seeds = each.seeds[name] if name else each.fewest_seeds
            found = [entry for metric in METRICS for entry in entries(each.judgements[name, metric].difference, seeds)]
            rows.append(Row(_versus(verdicts.comparison, each), found))
        yield Section(title, rows)


def _versus(comparison: Comparison, contrast: Contrast) -> str:
    return f"{comparison.label(contrast.row)} vs {comparison.label(contrast.baseline)}"


def _with_interval(difference: Difference, seeds: int) -> Entry:
    text, numbers = number(100 * difference.estimate, signed=True), {"": 100 * difference.estimate}
    if interval := difference.interval:
        numbers |= {"low": 100 * interval[0], "high": 100 * interval[1]}
        text += f" [{number(numbers['low'], signed=True)}, {number(numbers['high'], signed=True)}]"
    return Entry(text, aside=few_seeds(seeds), numbers=numbers)


def _margin_in_words(comparison: Comparison) -> str:
    return "1 point" if comparison.study.margin == 1 else f"{show(comparison.study.margin)} points"


def _left_out_notes(verdicts: Verdicts) -> list[str]:
    comparison = verdicts.comparison
    cases = [
        f"{' and '.join(comparison.datasets[name] for name in each.left_out)} for {comparison.label(each.row)}"
        for each in verdicts.contrasts
        if each.left_out
    ]
    return listing("One seed gives no interval, so the average leaves out {}.", cases, "; ")


def _inequality_notes(verdicts: Verdicts) -> list[str]:
    cases = [
        f"{_versus(verdicts.comparison, each)} ({each.inequality})" for each in verdicts.contrasts if each.inequality
    ]
    return listing("These rows differ in a shared setting too, so the method may not be the cause: {}.", cases, "; ")


def _epoch_note(comparison: Comparison) -> str:
    return _CROSS_FITTING_NOTE if comparison.has_selection_bias else epoch_note(comparison)


def _interval_note(comparison: Comparison) -> str:
    unit = "by patient where that is known" if comparison.knows_patients else "not by patient, since none are known"
    text = (
        f"Points, with a 95% interval that covers seed noise and the sampling of the test images ({unit}). "
        "n marks fewer than three paired seeds; one seed gives no interval."
    )
    if comparison.protocol.pools_targets:
        text += " The sources share targets, so each target is resampled once, and they are averaged in each resample."
    return text
