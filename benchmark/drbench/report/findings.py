"""What a comparison shows, in sentences: which method is best, and which differences are real."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator

from drbench.core.wording import in_words, over_datasets
from drbench.report.differences import (
    CROSS_FITTING_NOTE,
    inequality_notes,
    left_out_notes,
    margin_in_words,
    with_interval,
)
from drbench.report.grid import FULL_SEEDS, METRICS, Comparison, RowKey
from drbench.report.means import caveats
from drbench.report.statistics import Difference
from drbench.report.table import number
from drbench.report.verdicts import Contrast, Verdicts, common_datasets


def answer(verdicts: Verdicts) -> list[str]:
    comparison = verdicts.comparison
    rows, datasets = _ranked(comparison)
    if not datasets:
        return ["No two methods were run on the same dataset, so there is nothing to compare."]
    sentences = [_best(verdicts, rows, datasets, metric) for metric in METRICS]
    if others := [comparison.label(row) for row in comparison.rows if row not in rows]:
        where = in_words([comparison.datasets[name] for name in datasets])
        sentences.append(f"This ranks only what was run on {where}, and so leaves out {in_words(others)}.")
    return sentences


def _ranked(comparison: Comparison) -> tuple[list[RowKey], list[str]]:
    """The most cells that form a full grid with two or more rows. Means over other datasets would not compare."""
    grids = []
    for datasets in sorted(
        {tuple(common_datasets(comparison, pair)) for pair in itertools.combinations(comparison.rows, 2)}
    ):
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
        "equivalent": f"It is equivalent to {baseline}, within {margin_in_words(verdicts)}",
    }.get(verdict, f"It is {verdict} than {baseline}")
    size = with_interval(contrast.overall(metric), contrast.fewest_seeds).plain
    titles = [comparison.datasets[name] for name in contrast.averaged]
    where = "" if contrast.averaged == datasets else f" {over_datasets(titles)}"
    epochs = " at cross-fitted epochs" if comparison.has_selection_bias else ""
    return f" {opening}{_inequality(contrast)}: the difference{where}{epochs} is {size}."


def _inequality(contrast: Contrast) -> str:
    return f" (with {contrast.inequality})" if contrast.unequal else ""


def findings(verdicts: Verdicts) -> list[str]:
    comparison, contrasts, baseline = verdicts.comparison, verdicts.contrasts, verdicts.baseline
    name = comparison.method_titles.get(baseline, baseline)
    sentences = [_verdicts(verdicts, metric, name) for metric in METRICS if contrasts]
    compared = {contrast.row for contrast in contrasts}
    if others := [comparison.label(row) for row in comparison.rows if row.method != baseline and row not in compared]:
        sentences.append(
            f"Not compared, since {name} was not run on the same backbone, data and seeds: {', '.join(others)}."
        )
    sentences += [*left_out_notes(verdicts), *_resolution(verdicts)]
    if gains := [each.optimism for cell in comparison.cells.values() for each in cell.evidence if each.optimism]:
        kappa, f1 = (number(100 * statistics.fmean(gain[n] for gain in gains)) for n in (0, 1))
        sentences.append(
            f"Choosing the epoch on the test images biases Table 1 upwards: by {kappa} points of QWK and {f1} of "
            "F1 on average, in a test on halves of the images that tends to overstate it. The protocols holdout and "
            "cv avoid this."
        )
    if contrasts and comparison.has_selection_bias:
        sentences.append(CROSS_FITTING_NOTE)
    return sentences


def warnings_of(verdicts: Verdicts) -> list[str]:
    """What makes a comparison less reliable than it looks. The command and the Python API both say it."""
    comparison = verdicts.comparison
    warnings = list(_divergence_notes(comparison))
    if comparison.missing:
        warnings.append(f"The study lacks runs of {', '.join(comparison.missing)}.")
    groupings = defaultdict(set)
    for run in (run for run in comparison.runs if run.evidence):
        groupings[run.spec.dataset].add(run.clusters)
    if mixed := [title for name, title in comparison.datasets.items() if len(groupings[name]) > 1]:
        warnings.append(
            f"The runs on {', '.join(mixed)} disagree on which images belong to one patient, so their "
            "intervals are unreliable. `bench run` on the data corrects those whose folders are here."
        )
    return [*warnings, *caveats(comparison), *inequality_notes(verdicts)]


def _divergence_notes(comparison: Comparison) -> Iterator[str]:
    lost = [
        f"{diverged:,} of {comparison.label(row)} on {title}"
        for row in comparison.all_rows
        for name, title in comparison.datasets.items()
        if (cell := comparison.cells.get((row, name))) and (diverged := sum(run.diverged_fits for run in cell.runs))
    ]
    if lost:
        yield f"Some fits diverged, and their trials were not chosen: {'; '.join(lost)}."


def _resolution(verdicts: Verdicts) -> Iterator[str]:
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


def _verdicts(verdicts: Verdicts, metric: str, baseline: str) -> str:
    label = verdicts.comparison.label

    def having(verdict: str) -> list[Contrast]:
        return [contrast for contrast in verdicts.contrasts if contrast.verdict(metric) == verdict]

    def sized(contrast: Contrast) -> str:
        judgement = contrast.judgements[None, metric]
        is_small = judgement.within_margin and judgement.verdict != "equivalent"
        remark = f", but by less than {margin_in_words(verdicts)}" if is_small else ""
        return f"{label(contrast.row)} {with_interval(judgement.difference, 3).text}{_inequality(contrast)}{remark}"

    openings = {
        "better": f"Better than {baseline}",
        "worse": f"Worse than {baseline}",
        "equivalent": f"Equivalent to {baseline}, within {margin_in_words(verdicts)}",
    }
    parts = [f"{text}: {'; '.join(map(sized, having(word)))}." for word, text in openings.items() if having(word)]
    if unsure := having("cannot tell"):
        names = ", ".join(label(each.row) + _inequality(each) for each in unsure)
        parts.append(f"We cannot tell these from {baseline}: {names}.")
    return f"{METRICS[metric]}. {' '.join(parts)}"
