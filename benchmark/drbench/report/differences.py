"""The tables of tests between rows, and the words that they share with the findings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from drbench.core.settings import show
from drbench.core.wording import count, over_datasets
from drbench.report.cells import METRICS, SHARED
from drbench.report.grid import Comparison
from drbench.report.handicaps import handicap_notes
from drbench.report.means import epoch_note, interval_note, listing
from drbench.report.ranks import ranks_table
from drbench.report.statistics import MOST_SEEDS, POWER, UNSURE, Judgement
from drbench.report.table import DASH, Column, Entry, Row, Section, Table, few_seeds, in_points, number
from drbench.report.verdicts import ERROR_METRICS, Contrast, Verdicts, averaged_titles, cells_in

MARKS = {"better": "↑", "worse": "↓", "equivalent": "≈", UNSURE: "?"}
CROSS_FITTING_NOTE = (
    "These differences are not those of the table of means. There the epoch is chosen on the test images, which "
    "favours a method whose epochs vary more. Here each fifth of the patients is scored at the epoch that the other "
    "four fifths choose."
)
_SETTLING_NOTE = (
    f"Cannot tell does not mean equal. Beside it stand the smallest difference that the study detects {POWER:.0%} of "
    f"the time, and how many seeds would give a verdict if the estimate stayed as it is; if {MOST_SEEDS} would not, it "
    "needs more images."
)
_POOLING_NOTE = "The sources share targets, so each target is resampled once, and they are averaged in each resample."
_LOST = "not after correction"
_SHARED_NOTE = "Same decoder: the same test with both rows read by the decoder rescaled."
_CAPTION = "Paired differences from the baseline."
_ORDER_CAPTION = "Paired differences from cross-entropy, which ignores that order, over the datasets that both have."
_ERRORS_CAPTION = (
    f"{_CAPTION} A lower MAE is better. A point of it is a hundredth of a grade, as when one image in a hundred is one "
    "grade further off."
)
_UNCERTAINTY_CAPTION = (
    "How far each 95% interval reaches to each side, and how far it would from the seeds alone and from the images "
    "alone. The parts add as squares. More seeds shrink the seeds' part towards zero, and the other only a little."
)
_BRIEF = ("Difference", "Verdict")
_UNCERTAINTY = ("Half-width", "Seeds", "Images", "Detects", "Needs")

_Labelled = Sequence[tuple[str, Contrast]]
_Part = tuple[str, str | None, _Labelled]
"""A section's heading, its dataset, and its contrasts with their labels."""


def verdict_tables(verdicts: Verdicts) -> list[Table]:
    """Every table of tests and ranks, the headline first. Some may be empty."""
    comparison = verdicts.comparison
    labelled = [(_versus(comparison, each), each) for each in verdicts.contrasts]
    parts = _parts(comparison.datasets, labelled)
    by_dataset = [(title, name, own) for title, name, own in parts if name]
    against_unordered = [("", None, [(_versus(comparison, each), each) for each in verdicts.against_unordered])]
    return [
        _headline(comparison, labelled),
        _table(comparison, "order", "Does the order of the grades help?", _ORDER_CAPTION, against_unordered),
        _against_rivals(comparison, verdicts.against_rivals),
        _table(comparison, "differences-by-dataset", "Differences on each dataset", _CAPTION, by_dataset),
        _table(comparison, "errors", "Differences in MAE and accuracy", _ERRORS_CAPTION, parts, metrics=ERROR_METRICS),
        _settings(verdicts),
        _table(comparison, "uncertainty", "Would more seeds help?", _UNCERTAINTY_CAPTION, parts, _UNCERTAINTY),
        ranks_table(verdicts),
    ]


def with_marks(table_1: Table, verdicts: Verdicts) -> Table:
    """Table 1 with each mean's verdict against the baseline on its dataset."""
    comparison, [table] = verdicts.comparison, table_1.as_shown
    judgements = {
        (comparison.cells[each.row, dataset].spec.cell_id, metric): judgement
        for each in verdicts.contrasts
        for (dataset, metric), judgement in each.judgements.items()
        if dataset and judgement.tests
    }

    def marked(entry: Entry) -> Entry:
        judgement = judgements.get((entry.cell_id, entry.metric))
        return _marked(entry, judgement) if judgement else entry

    sections = table.with_rows(lambda row: replace(row, entries=[*map(marked, row.entries)])).sections
    notes = [
        f"Against {baseline_title(verdicts)} on that dataset: {marks_in_words(comparison)}.",
        *_family_notes(verdicts.contrasts),
        *reservations(comparison, verdicts.contrasts),
        *table.notes,
    ]
    name, title = f"marked-{comparison.name}", "Table 1 with verdicts"
    return replace(table, name=name, title=title, sections=sections if judgements else [], notes=notes)


def with_interval(contrast: Contrast, dataset: str | None, judgement: Judgement) -> Entry:
    remark = "images only" if judgement.difference.covers_images_alone else few_seeds(contrast.seeds_on(dataset))
    return in_points(judgement.difference).remarked(remark)


def margin_in_words(comparison: Comparison) -> str:
    return "1 point" if comparison.study.margin == 1 else f"{show(comparison.study.margin)} points"


def marks_in_words(comparison: Comparison) -> str:
    within = {"equivalent": f" within {margin_in_words(comparison)}"}
    return ", ".join(f"{mark} {word}{within.get(word, '')}" for word, mark in MARKS.items())


def baseline_title(verdicts: Verdicts) -> str:
    comparison, rows = verdicts.comparison, verdicts.baseline_rows
    if len(rows) == 1 and not verdicts.baseline_choice.is_plain:
        return comparison.label(rows[0])
    return comparison.method_titles.get(verdicts.baseline, verdicts.baseline)


def shows_shared(comparison: Comparison) -> bool:
    """Whether the shared reading is another than the report's own."""
    return comparison.reading != comparison.reading.shared


def left_out_notes(comparison: Comparison, contrasts: Iterable[Contrast]) -> list[str]:
    lacking = ((e.row, [comparison.datasets[name] for name in e.left_out]) for e in contrasts if e.left_out)
    cases = (f"{' and '.join(titles)} for {comparison.label(row)}" for row, titles in lacking)
    return listing("One seed gives no interval, so the average leaves out {}.", dict.fromkeys(cases), "; ")


def reservations(comparison: Comparison, contrasts: Sequence[Contrast]) -> list[str]:
    """The reasons why a verdict may not be about the methods."""
    unequal = (f"{_versus(comparison, each)} ({each.inequality})" for each in contrasts if each.inequality)
    lone = (each for each in contrasts if any(own["qwk"].covers_images_alone for own in each.by_dataset.values()))
    one_file = (
        "With one imported file, the interval covers the images alone, so it speaks of that model and not of its "
        "method: {}."
    )
    return [
        *listing("These rows differ in a shared setting too, so the method may not be the cause: {}.", unequal, "; "),
        *handicap_notes(dict.fromkeys(handicap for each in contrasts for handicap in each.handicaps)),
        *listing(one_file, (_versus(comparison, each) for each in lone), "; "),
    ]


def _marked(entry: Entry, judgement: Judgement) -> Entry:
    return replace(entry, text=f"{entry.text} {MARKS[judgement.verdict]}", numbers={**entry.numbers, "p": judgement.p})


def verdict_entry(contrast: Contrast, dataset: str | None, judgement: Judgement) -> Entry:
    """The verdict, with all that may undo it."""
    rows = {each.row for each in contrast.handicaps if dataset in (None, each.dataset)}
    handicap = (
        "both handicapped" if len(rows) > 1 else "handicapped" if contrast.row in rows else "baseline handicapped"
    )
    lost = _LOST if judgement.is_lost_to_correction else ""
    return Entry(judgement.verdict).remarked(contrast.inequality, handicap if rows else "", lost)


def _entries(contrast: Contrast, dataset: str | None, judgement: Judgement) -> dict[str, Entry]:
    """A test's entries, by the names of their columns."""
    found, verdict = judgement.difference, verdict_entry(contrast, dataset, judgement)
    entries = {"Difference": with_interval(contrast, dataset, judgement), "Verdict": verdict}
    if not judgement.tests:
        return entries | {"Verdict": verdict.remarked("needs 2 seeds or more")}
    sizes = found.half_width(), *found.half_widths(), judgement.detectable
    entries |= zip(("Half-width", "Seeds", "Images", "Detects"), (Entry.of(100 * each) for each in sizes), strict=True)
    entries["p"] = Entry("<0.001" if judgement.p < 0.001 else number(judgement.p, 3), numbers={"": judgement.p})
    entries["Within margin"] = Entry("yes" if judgement.within_margin else "not shown")
    if judgement.verdict == UNSURE:
        seeds = judgement.seeds_needed(contrast.seeds_on(dataset))
        from_seeds, from_images = found.half_widths(judgement.level)
        needs = f"{seeds} seeds" if seeds else "more seeds and images" if from_seeds > from_images else "more images"
        remedy = f"detects ±{entries['Detects'].text} and needs {needs}"
        entries |= {"Needs": Entry(needs), "Verdict": verdict.remarked(remedy)}
    return entries


def _table(
    comparison: Comparison,
    kind: str,
    title: str,
    caption: str,
    parts: Sequence[_Part],
    names: Sequence[str] = _BRIEF,
    metrics: Mapping[str, str] = METRICS,
) -> Table:
    """A table of tests, with the columns `names` for each metric. A shared decoder's columns follow any verdict."""
    contrasts = list({id(each): each for *_, labelled in parts for _, each in labelled}.values())
    keys: dict[Column, str] = {}
    for metric, group in metrics.items():
        if any(key == metric for each in contrasts for _, key in each.judgements):
            keys |= dict.fromkeys(Column.grid([group], names), metric)
        is_wanted = "Verdict" in names and shows_shared(comparison)
        if is_wanted and any(key == SHARED + metric for each in contrasts for _, key in each.judgements):
            keys |= dict.fromkeys(Column.grid([f"{group}, same decoder"], _BRIEF), SHARED + metric)

    def entries(contrast: Contrast, dataset: str | None) -> list[Entry]:
        tests = {key: contrast.judgements.get((dataset, key)) for key in keys.values()}
        found = {key: _entries(contrast, dataset, test) if test else {} for key, test in tests.items()}
        return [found[key].get(column.name, DASH) for column, key in keys.items()]

    sections = [
        Section(heading, [Row(label, entries(each, name)) for label, each in own if not name or name in each.seeds])
        for heading, name, own in parts
    ]
    notes = [
        f"Points. {interval_note(comparison, 'there is none')}",
        *([_POOLING_NOTE] if comparison.protocol.pools_targets else []),
        *_family_notes(contrasts),
        _SETTLING_NOTE,
        *([_SHARED_NOTE] if any(key.startswith(SHARED) for key in keys.values()) else []),
        *left_out_notes(comparison, contrasts if any(name is None for _, name, _ in parts) else []),
        *reservations(comparison, contrasts),
        CROSS_FITTING_NOTE if comparison.has_selection_bias else epoch_note(comparison),
    ]
    return Table.of(comparison, kind, title, caption, list(keys), sections, notes, cells_in(comparison, contrasts))


def _headline(comparison: Comparison, labelled: _Labelled) -> Table:
    """Each row's difference from the baseline, averaged over the datasets, with its verdict."""
    contrasts, names = [each for _, each in labelled], ("Difference", "p", "Verdict", "Within margin")
    caption = f"Paired differences from the baseline, {over_datasets(averaged_titles(comparison, contrasts))}."
    table = _table(comparison, "differences", "Is the difference real?", caption, [("", None, labelled)], names)
    note = (
        f"Within margin: two one-sided tests, with Holm's correction, put it within {margin_in_words(comparison)}. "
        "That makes it equivalent, unless it is better or worse. Not shown means unproven."
    )
    counts = (Entry(str(len(each.averaged))) for each in contrasts)
    rows = [Row(row.label, [*row.entries, datasets]) for row, datasets in zip(table.rows, counts, strict=True)]
    columns = [*table.columns, Column("", "Datasets")]
    return replace(table, columns=columns, sections=[Section("", rows)], notes=[*table.notes, note])


def _against_rivals(comparison: Comparison, contrasts: Sequence[Contrast]) -> Table:
    """The row of `--method` minus each rival, with a section for each metric, so that it fits one column of a paper."""
    ours = {each.row for each in contrasts}
    name = comparison.label(contrasts[0].row) if len(ours) == 1 else "Ours"
    caption = f"Paired differences, {over_datasets(averaged_titles(comparison, contrasts))}."
    labelled = [(_versus(comparison, e) if len(ours) > 1 else comparison.label(e.baseline), e) for e in contrasts]
    table = _table(comparison, "rivals", f"{name} minus each rival", caption, [("", None, labelled)])
    columns = {"Difference": "", "Same decoder": SHARED} if _SHARED_NOTE in table.notes else {"Difference": ""}

    def entries(contrast: Contrast, metric: str) -> Iterator[Entry]:
        for prefix in columns.values():
            if judgement := contrast.judgements.get((None, prefix + metric)):
                size = _marked(with_interval(contrast, None, judgement), judgement)
                yield size.remarked(_LOST if judgement.is_lost_to_correction else "")
            else:
                yield DASH

    rows = {metric: [Row(label, [*entries(each, metric)]) for label, each in labelled] for metric in METRICS}
    sections = [Section(title, rows[metric]) for metric, title in METRICS.items()]
    notes = [f"{name} is: {marks_in_words(comparison)}.", *(note for note in table.notes if note != _SETTLING_NOTE)]
    return replace(table, columns=Column.grid([""], columns), sections=sections, notes=notes)


def _settings(verdicts: Verdicts) -> Table:
    comparison, parts = verdicts.comparison, list[_Part]()
    for tests in verdicts.settings:
        labelled = []
        for each in (*tests.between_values, *tests.between_methods):
            ours, theirs = (comparison.label(replace(r, overrides=tests.sweep.held)) for r in (each.row, each.baseline))
            value, against = (show(tests.values[row]) for row in (each.row, each.baseline))
            setting = f"{tests.sweep.key}={value}"
            label = f"{ours} vs {theirs}, {setting}" if value == against else f"{ours}, {setting} vs {against}"
            labelled.append((label, each))
        parts += _parts(comparison.datasets_of(tests.sweep.cells), labelled, f"{tests.sweep.key}: ")
    caption = "Each value of a swept setting against the default, and the methods within each value."
    return _table(comparison, "settings", "Does the setting matter?", caption, parts)


def _parts(datasets: Mapping[str, str], labelled: _Labelled, prefix: str = "") -> list[_Part]:
    """A part for each dataset, after one for their average if there are several."""
    average: list[_Part] = [(f"{prefix}Average", None, labelled)] if len(datasets) > 1 else []
    return [*average, *((prefix + title, name, labelled) for name, title in datasets.items())]


def _versus(comparison: Comparison, contrast: Contrast) -> str:
    return f"{comparison.label(contrast.row)} vs {comparison.label(contrast.baseline)}"


def _family_notes(contrasts: Iterable[Contrast]) -> list[str]:
    tested = ((each.family, each.judgements[None, "qwk"].tests) for each in contrasts)
    families = dict.fromkeys(f"{family} ({count(tests, 'test')})" for family, tests in tested if tests)
    sentence = (
        "Verdicts and p, but not the intervals, are corrected by Westfall and Young's method, at 5% for each metric "
        f"and dataset. An interval marked {_LOST} excludes 0 and still gives no verdict. Family: {{}}."
    )
    return listing(sentence, families, "; ")
