"""What a comparison shows, in sentences: which method is best, which differences are real, and what causes them."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from drbench.core.wording import in_words, over_datasets
from drbench.report.differences import (
    CROSS_FITTING_NOTE,
    baseline_title,
    inequality_notes,
    left_out_notes,
    margin_in_words,
    one_file_notes,
    setting_label,
    shows_shared,
    what_would_settle,
    with_interval,
)
from drbench.report.grid import FULL_SEEDS, METRICS, Comparison, RowKey
from drbench.report.handicaps import handicap_notes
from drbench.report.means import SPREAD_NOTE, caveats, listing
from drbench.report.statistics import Difference
from drbench.report.table import Column, Entry, Row, Section, Table, number, over_seeds
from drbench.report.verdicts import ERROR_METRICS, SHARED, TESTED_METRICS, UNSURE, Contrast, Judgement, Verdicts
from drbench.results.resampling import HALVINGS

_MIXED_PATIENTS = (
    "The runs on {} disagree on which images belong to one patient, so their intervals are unreliable. `bench run` on "
    "the data corrects those whose folders are here."
)
_REAL = ("better", "worse")


def answer(verdicts: Verdicts) -> list[str]:
    """Say which method has the highest mean in each metric, and whether it differs from the baseline."""
    comparison = verdicts.comparison
    rows, datasets = verdicts.grid
    if not datasets:
        return ["No two methods were run on the same dataset, so there is nothing to compare."]
    sentences = [_best(verdicts, rows, datasets, metric) for metric in METRICS]
    if others := [comparison.label(row) for row in comparison.rows if row not in rows]:
        where = in_words([comparison.datasets[name] for name in datasets])
        sentences.append(f"This ranks only what was run on {where}, and so leaves out {in_words(others)}.")
    return sentences


def findings(verdicts: Verdicts) -> list[str]:
    """Give every row's verdict, the width of the intervals, and the size of any selection bias."""
    comparison, contrasts, name = verdicts.comparison, verdicts.contrasts, baseline_title(verdicts)
    sentences = [_verdicts(verdicts, metric, name) for metric in METRICS if contrasts]
    for metric, title in METRICS.items():
        decided = [each for each in contrasts if any(map(_is_real, _both_readings(each, metric)))]
        leads = [text for each in decided if (text := _lead(comparison, each, metric))]
        sentences += listing(f"{title} and the decoder. {{}}", leads, " ")
    compared = {*verdicts.baseline_rows, *(contrast.row for contrast in contrasts)}
    if others := [comparison.label(row) for row in comparison.rows if row not in compared]:
        sentences.append(
            f"Not compared, since {name} was not run on the same backbone, data and seeds: {', '.join(others)}."
        )
    sentences += [*_settings(verdicts), *left_out_notes(comparison, contrasts), *_resolution(verdicts)]
    sentences += _lacking(verdicts)
    gains = [each.optimism for cell in comparison.cells.values() for each in cell.evidence if each.optimism]
    if gains and comparison.has_selection_bias:
        kappa, f1 = (number(100 * statistics.fmean(gain[n] for gain in gains)) for n in (0, 1))
        sentences.append(
            f"Choosing the epoch on the test images biases Table 1 upwards: by {kappa} points of QWK and {f1} of "
            "F1 on average, in a test on halves of the images that tends to overstate it. A report without "
            "--as-published avoids this."
        )
    if contrasts and comparison.has_selection_bias:
        sentences.append(CROSS_FITTING_NOTE)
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
        *inequality_notes(comparison, verdicts.contrasts),
        *handicap_notes(each for each in verdicts.handicaps if each.row in comparison.rows),
        *one_file_notes(comparison, verdicts.contrasts),
    ]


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
        return " It is the baseline." if row in verdicts.baseline_rows else " It has no baseline to be tested against."
    baseline, judgement = comparison.label(contrast.baseline), contrast.judgements[None, metric]
    opening = {
        UNSURE: f"We cannot tell it from {baseline}",
        "equivalent": f"It is equivalent to {baseline}, within {margin_in_words(comparison)}",
    }.get(judgement.verdict, f"It is {judgement.verdict} than {baseline}")
    size = with_interval(contrast, None, judgement).plain + _reason(judgement)
    titles = [comparison.datasets[name] for name in contrast.averaged]
    where = "" if contrast.averaged == datasets else f" {over_datasets(titles)}"
    epochs = " at cross-fitted epochs" if comparison.has_selection_bias else ""
    text = f" {opening}{_reservations(contrast)}: the difference{where}{epochs} is {size}."
    if judgement.verdict == UNSURE:
        text += f" The study {what_would_settle(contrast, None, judgement)}."
    return f"{text} {_lead(comparison, contrast, metric)}".rstrip()


def _lead(comparison: Comparison, contrast: Contrast, metric: str) -> str:
    """Say how much of a difference is left when both rows are read by one decoder, if that is known."""
    if not (shows_shared(comparison) and (shared := contrast.judgements.get((None, SHARED + metric)))):
        return ""
    own, left = contrast.overall(metric).estimate, shared.difference.estimate
    first, second = map(comparison.label, (contrast.row, contrast.baseline)[:: 1 if own >= 0 else -1])
    ending = {
        UNSURE: f"we cannot tell them apart{_reason(shared, 'since the interval')}",
        "equivalent": f"they are equivalent, within {margin_in_words(comparison)}",
    }.get(shared.verdict, "that difference is real")
    turn = "it trails " if own * round(left, 3) < 0 else ""
    return (
        f"{first} leads {second} by {number(100 * abs(own))}; with the same decoder, {turn}by "
        f"{number(100 * abs(left))}, and {ending}."
    )


def _both_readings(contrast: Contrast, metric: str) -> list[Judgement]:
    return [each for key in (metric, SHARED + metric) if (each := contrast.judgements.get((None, key)))]


def _is_real(judgement: Judgement) -> bool:
    return judgement.verdict in _REAL


def _reason(judgement: Judgement, opening: str = "which") -> str:
    reason = f", {opening} excludes 0 only before the correction for {judgement.tests:,} tests"
    return reason if judgement.is_lost_to_correction else ""


def _verdicts(verdicts: Verdicts, metric: str, baseline: str) -> str:
    label, margin = verdicts.comparison.label, margin_in_words(verdicts.comparison)

    def described(contrast: Contrast) -> str:
        judgement = contrast.judgements[None, metric]
        remark = f", but by less than {margin}" if judgement.within_margin and _is_real(judgement) else ""
        size = with_interval(contrast, None, judgement).text
        return f"{label(contrast.row)} {size}{_reservations(contrast)}{remark}{_reason(judgement)}"

    openings = {
        "better": f"Better than {baseline}",
        "worse": f"Worse than {baseline}",
        "equivalent": f"Equivalent to {baseline}, within {margin}",
        UNSURE: f"We cannot tell these from {baseline}",
    }
    found = {
        word: [described(each) for each in verdicts.contrasts if each.verdict(metric) == word] for word in openings
    }
    parts = [f"{text}: {'; '.join(found[word])}." for word, text in openings.items() if found[word]]
    return f"{METRICS[metric]}. {' '.join(parts)}"


def _settings(verdicts: Verdicts) -> Iterator[str]:
    """For each sweep, give the verdict in QWK of each value against the default."""
    for tests in verdicts.settings:
        cases = [
            f"{setting_label(verdicts.comparison, tests, each)}: {judgement.verdict}, "
            f"{with_interval(each, None, judgement).plain}{_reason(judgement)}"
            for each in tests.between_values
            for judgement in [each.judgements[None, "qwk"]]
        ]
        yield from listing("Settings, in points of QWK. {}.", cases, ". ")


def _lacking(verdicts: Verdicts) -> list[str]:
    """Say once which tests are empty since a summary lacks their resamples."""
    wanted = {SHARED + "qwk": "with the same decoder", **{key: f"of {TESTED_METRICS[key]}" for key in ERROR_METRICS}}
    lacking = [text for key, text in wanted.items() if any((None, key) not in e.judgements for e in verdicts.contrasts)]
    sentence = (
        "Some or all tests {} are left empty, since the runs' summaries lack what they need. Packing the runs again "
        "where they were trained adds it."
    )
    return [sentence.format(in_words(lacking).replace("Accuracy", "accuracy"))] if lacking else []


def _reservations(contrast: Contrast) -> str:
    remarks = [contrast.inequality and f"with {contrast.inequality}", contrast.handicaps_on(None)]
    return f" ({'; '.join(filter(None, remarks))})" if any(remarks) else ""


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
        if (
            own := [
                found.difference for each in contrasts if (found := each.judgements.get((name, "qwk"))) and found.tests
            ]
        )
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
