"""What matters: how much the decoder, the loss, each swept setting and the backbone change the results."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from drbench.core.settings import show
from drbench.report.cells import METRICS, SHARED, CellRuns, RowKey
from drbench.report.differences import shows_shared
from drbench.report.grid import Comparison
from drbench.report.handicaps import FLOORS
from drbench.report.statistics import Difference, Judgement, average, judge_family, paired_difference
from drbench.report.table import Column, Entry, Row, Section, Table, in_points
from drbench.report.verdicts import UNORDERED, Verdicts

EFFECTS_CAPTION = (
    "What each change gains in points, the largest in QWK first: the mean over the methods that had it and over the "
    "datasets that all changes share, if any, with uncorrected 95% intervals. The verdicts are corrected for all of "
    "them and for every loss, since the one that is shown was picked for its lead."
)
_LABEL_SETTINGS = ("train_fraction", "label_noise")
"""Ordinal losses are said to help most with few or noisy labels, so for these the change in their lead is tested."""
_IGNORE_ORDER = (UNORDERED, "focal", *FLOORS)

_Pairs = list[tuple[RowKey, ...]]


@dataclass
class Effect:
    label: str
    pairs: _Pairs
    """Each method's row with the change, and without it. Any further two are added and subtracted likewise."""
    readings: tuple[str, str] = ("", "")
    """The prefix of the metrics on each side."""
    is_method: bool = False
    cells: list[CellRuns] = field(default_factory=list)
    judgements: dict[str, Judgement] = field(default_factory=dict)


def effects_of(verdicts: Verdicts) -> list[Effect]:
    """The effects that have an interval, the largest in QWK first. One alone is no ranking, and gives none."""
    comparison = verdicts.comparison
    found = [(each, own) for each in _candidates(verdicts) if (own := _differences(comparison, each))]
    common = [name for name in comparison.datasets if all(name in own for _, own in found)]
    for metric in METRICS:
        parts = ([own[name][metric] for name in common or own] for _, own in found)
        means = [average(each, share_images=comparison.protocol.pools_targets) for each in parts]
        for (effect, own), judgement in zip(found, judge_family(means, comparison.study.margin / 100), strict=True):
            cells = comparison.cells_of(dict.fromkeys(row for pair in effect.pairs for row in pair))
            effect.cells = [cell for cell in cells if cell.spec.dataset in (common or own)]
            effect.judgements[metric] = judgement
    effects = sorted((each for each, _ in found), key=lambda each: -each.judgements["qwk"].difference.estimate)
    effects = [*(each for each in effects if not each.is_method), *[each for each in effects if each.is_method][:1]]
    effects.sort(key=lambda each: -abs(each.judgements["qwk"].difference.estimate))
    return effects if len(effects) > 1 else []


def effects_table(comparison: Comparison, effects: Sequence[Effect]) -> Table:
    def row(each: Effect) -> Row:
        tests = (entry for own in each.judgements.values() for entry in (in_points(own.difference), Entry(own.verdict)))
        datasets = Entry(", ".join(comparison.datasets_of(each.cells).values()))
        return Row(each.label, [*tests, Entry.of(len(each.pairs), 0), datasets])

    columns = [*Column.grid(METRICS.values(), ("Difference", "Verdict")), *Column.grid([""], ("Methods", "Datasets"))]
    sections, cells = [Section("", [*map(row, effects)])], [cell for each in effects for cell in each.cells]
    table = Table.of(comparison, "effects", "What matters", EFFECTS_CAPTION, columns, sections, [], cells)
    return replace(table, corner="Change")


def _candidates(verdicts: Verdicts) -> Iterator[Effect]:
    comparison, main = verdicts.comparison, verdicts.comparison.main_backbone
    rows = [row for row in comparison.rows_on(main) if row in comparison.trained_rows]
    rows = [row for row in rows if any(len(cell.runs) > 1 for cell in comparison.cells_of([row]))]
    reread = [row for row in rows if any(cell.estimates[SHARED + "qwk"] for cell in comparison.cells_of([row]))]
    if shows_shared(comparison):
        yield Effect("Decoder: rescaled vs own", [(row, row) for row in reread], (SHARED, ""))
    for each in (each for each in verdicts.contrasts if {each.row, each.baseline} <= {*(reread or rows)}):
        ours, theirs = (comparison.label(row, among=rows) for row in (each.row, each.baseline))
        label = f"Loss: {ours} vs {theirs}, same decoder" if reread else f"Loss and decoder: {ours} vs {theirs}"
        prefix = SHARED if reread else ""
        if not (each.inequality or each.row.method in FLOORS):
            yield Effect(label, [(each.row, each.baseline)], (prefix, prefix), is_method=True)
    changes: dict[str, _Pairs] = defaultdict(list)
    for tests, each in ((own, each) for own in verdicts.settings for each in own.between_values):
        ours, theirs = (show(tests.values[row]) for row in (each.row, each.baseline))
        held = comparison.detail(RowKey("", tests.sweep.backbone, tests.sweep.held), with_backbone=False)
        changes[f"{tests.sweep.key}: {ours} vs {theirs}{held}"].append((each.row, each.baseline))
    for label, pairs in changes.items():
        if label.partition(":")[0] in _LABEL_SETTINGS:
            yield from _leads_over_unordered(label, pairs)
    for row in (row for row in comparison.rows if row.backbone != main and replace(row, backbone=main) in rows):
        label = f"Backbone: {comparison.backbones[row.backbone]} vs {comparison.backbones[main]}"
        changes[label] += [(row, replace(row, backbone=main))] if row in comparison.trained_rows else []
    yield from (Effect(label, pairs) for label, pairs in changes.items())


def _leads_over_unordered(label: str, pairs: _Pairs) -> Iterator[Effect]:
    """What a change gains the ordinal methods, minus what it gains cross-entropy."""
    for changed, usual in (pair for pair in pairs if pair[0].method == UNORDERED):
        ordinal = [(*pair, usual, changed) for pair in pairs if pair[0].method not in _IGNORE_ORDER]
        yield Effect(f"Ordinal losses' lead over CE at {label}", ordinal, (SHARED, SHARED))


def _differences(comparison: Comparison, effect: Effect) -> dict[str, dict[str, Difference]]:
    """By dataset and metric: the mean over the pairs that have two seeds or more, on the seeds that all those share."""
    found = {}
    for name in comparison.datasets:
        pairs = []
        for rows in (rows for rows in effect.pairs if all((row, name) in comparison.cells for row in rows)):
            cells = [comparison.cells[row, name] for row in rows]
            sides = zip(cells, itertools.cycle(effect.readings))
            terms = [[cell.estimates[prefix + key] for key in METRICS] for cell, prefix in sides]
            seeds = set.intersection(*({*each[0]} for each in terms))
            if len(seeds) > 1 and len({cell.left_out for cell in cells}) == 1:
                by_seed = {n: np.array([[own[n] for own in each] for each in terms]) for n in seeds}
                pairs.append({n: (own[::2] - own[1::2]).sum(axis=0) for n, own in by_seed.items()})
        if pairs and len(seeds := set.intersection(*map(set, pairs))) > 1:
            means = zip(
                METRICS, np.mean([[own[n] for n in sorted(seeds)] for own in pairs], 0).swapaxes(0, 1), strict=True
            )
            found[name] = {key: paired_difference(own[:, 0], own[:, 1:].mean(axis=0)) for key, own in means}
    return found
