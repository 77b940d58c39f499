"""The tables that say whether a difference is real, and how much the choice of epoch flattered."""

from collections.abc import Sequence

from drbench.report.analysis.contrasts import Contrast, mean_ranks
from drbench.report.analysis.evidence import Evidence
from drbench.report.analysis.statistics import HALVINGS, Difference
from drbench.report.cells import FULL_SEEDS, METRICS, Comparison
from drbench.report.tables.model import DASH, Column, Entry, Row, Section, Table, number, over_seeds
from drbench.report.tables.paper import SPREAD_NOTE, epoch_note


def headline(comparison: Comparison, contrasts: Sequence[Contrast], evidence: Evidence) -> Table:
    rows = []
    for contrast in contrasts:
        entries = []
        for metric in METRICS:
            difference, p, verdict = contrast.overall(metric), contrast.adjusted_p[metric], contrast.verdict(metric)
            entries += [
                with_interval(difference, min(contrast.seeds.values())),
                Entry("<0.001" if p < 0.001 else number(p, 3), numbers={"": p}) if difference.interval else DASH,
                Entry(verdict, bold=verdict != "cannot tell"),
            ]
        rows.append(Row(_versus(comparison, contrast), [*entries, Entry(str(len(contrast.by_dataset)))]))
    columns = [Column(metric, name) for metric in METRICS.values() for name in ("Difference", "p (Holm)", "Verdict")]
    notes = [
        _interval_note(evidence),
        f"The verdict and p have Holm's correction across these {len(rows)} rows, at 5% for each metric; the intervals "
        "do not. Cannot tell does not mean equal.",
        epoch_note(comparison),
    ]
    caption = f"Paired differences from the baseline, averaged over {', '.join(comparison.datasets.values())}."
    return Table(
        f"differences-{comparison.name}",
        "Is the difference real?",
        f"{caption} {comparison.conditions}",
        [*columns, Column("", "Datasets")],
        [Section("", rows)],
        notes,
    )


def by_dataset(comparison: Comparison, contrasts: Sequence[Contrast], evidence: Evidence) -> Table:
    sections = []
    for name, title in comparison.datasets.items():
        rows = [
            Row(_versus(comparison, each), [with_interval(each.by_dataset[name][m], each.seeds[name]) for m in METRICS])
            for each in contrasts
            if name in each.by_dataset
        ]
        sections += [Section(title, rows)] * bool(rows)
    return Table(
        f"differences-by-dataset-{comparison.name}",
        "Differences on each dataset",
        f"Uncorrected intervals: among many, some will exclude zero by chance. {comparison.conditions}",
        [Column("", metric) for metric in METRICS.values()],
        sections,
        [_interval_note(evidence)],
    )


def ranks(comparison: Comparison) -> Table:
    found = [mean_ranks(comparison, metric) for metric in METRICS]
    sections = []
    for backbone, title in comparison.backbones.items():
        keys = sorted((key for key in found[0] if key.backbone == backbone), key=found[0].__getitem__)
        rows = [
            Row(comparison.label(key), [Entry(number(each[key], 2), numbers={"": each[key]}) for each in found])
            for key in keys
        ]
        sections += [Section(f"Backbone: {title}", rows)] * (len(rows) > 1)
    caption = "Mean rank among a backbone's methods, over the datasets that all of them have. 1 is the best."
    columns = [Column("", metric) for metric in METRICS.values()]
    notes = ["A rank ignores the size of a difference, and its noise."]
    return Table(
        f"ranks-{comparison.name}", "Mean rank", f"{caption} {comparison.conditions}", columns, sections, notes
    )


def optimism(comparison: Comparison, evidence: Evidence) -> Table:
    rows = []
    for key in comparison.rows:
        entries = []
        for name in comparison.datasets:
            cell = comparison.cells.get((key, name))
            gains = [run.optimism for run in evidence.of(cell) if run.optimism is not None] if cell else []
            entries += [over_seeds([gain[n] for gain in gains], cell, signed=True) if cell else DASH for n in (0, 1)]
        rows.append(Row(comparison.label(key), entries))
    caption = (
        "The epoch is chosen on half of the validation images. This is how many points better it looks there than on "
        f"the other half, averaged over {HALVINGS} random halvings in both directions."
    )
    return Table(
        f"optimism-{comparison.name}",
        "How much choosing the epoch flattered",
        f"{caption} {comparison.conditions}",
        [Column(title, metric) for title in comparison.datasets.values() for metric in METRICS.values()],
        [Section("", rows)],
        [
            SPREAD_NOTE,
            "Half the images are noisier than all of them, so this tends to overstate the effect on Table 1.",
        ],
    )


def with_interval(difference: Difference, seeds: int) -> Entry:
    text, numbers = number(100 * difference.estimate, signed=True), {"": 100 * difference.estimate}
    if interval := difference.interval:
        numbers |= {"low": 100 * interval[0], "high": 100 * interval[1]}
        text += f" [{number(numbers['low'], signed=True)}, {number(numbers['high'], signed=True)}]"
    return Entry(text, aside=f"n={seeds}" if seeds < FULL_SEEDS else "", numbers=numbers)


def _versus(comparison: Comparison, contrast: Contrast) -> str:
    return f"{comparison.label(contrast.row)} vs {comparison.label(contrast.baseline)}"


def _interval_note(evidence: Evidence) -> str:
    unit = "by patient where that is known" if evidence.knows_patients else "one by one, since no patients are known"
    return (
        f"Points, with a 95% interval that covers seed noise and the sampling of validation images ({unit}). "
        "n marks fewer than three paired seeds; one seed gives no interval."
    )
