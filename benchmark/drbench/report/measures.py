"""The tables of ordinal and clinical measures, of calibration, and of what each method costs."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from drbench.report.cells import CellRuns
from drbench.report.grid import Comparison
from drbench.report.means import SPREAD_NOTE, dataset_sections, epoch_note, interval_note
from drbench.report.statistics import ALPHA
from drbench.report.table import DASH, Column, Entry, Table, few_seeds, over_seeds
from drbench.results.measures import BINS
from drbench.results.summary import LEVEL, REFERRED, SCREENED_GRADES, Estimate, Screening, screening_key

_MEASURES = {
    "accuracy": Column("Percent", "Accuracy"),
    "far_errors": Column("Percent", "Off by 2+"),
    "mae": Column("Grades", "MAE"),
    "macro_mae": Column("Grades", "Macro MAE"),
    "mse": Column("Grades", "MSE"),
}
_AUCS = {
    "probability_auc": Column("AUC over grades, percent", "Probabilities"),
    "score_auc": Column("AUC over grades, percent", "Score"),
    "spearman": Column("Correlation, percent", "Spearman"),
}
_REFERABLE = {
    "sensitivity": Column("Referable, percent", "Sensitivity"),
    "specificity": Column("Referable, percent", "Specificity"),
    "auc": Column("Referable, percent", "AUC"),
}
_TABULATED = (0, 10, 20)  # percent referred
_PEAKS = {
    "Host memory, GB": ("peak_memory", 1e9, 1),
    "GPU memory, GB": ("peak_gpu_memory", 1e9, 1),
    "Trained, millions": ("trained_parameters", 1e6, 2),
}
"""The metric, its unit and its digits, for each column that shows the largest value over the seeds."""


def ordinal_measures(comparison: Comparison) -> Table:
    retinal = comparison.retinopathy_datasets
    columns = _MEASURES | (_REFERABLE if retinal else {}) | _AUCS

    def entries(cell: CellRuns) -> Iterator[Entry]:
        for key, column in columns.items():
            values = cell.measured(key)
            yield over_seeds(values, scale=1, digits=2) if column.group == "Grades" else over_seeds(values)

    notes = [
        SPREAD_NOTE,
        "Macro MAE weighs each true grade alike. MSE, the AUCs and Spearman's correlation use scores or "
        "probabilities, and so need no decoder; the others use the predicted grade.",
        "The AUC over grades is the mean over all pairs of grades. That of the probabilities is GDRBench's, and a "
        "method without them has a dash.",
        *(["Referable disease is grade 2 or worse of five; the table of screening has it."] if retinal else []),
        epoch_note(comparison),
    ]
    sections, caption = dataset_sections(comparison, entries), "Errors by their size."
    table = Table.of(comparison, "measures", "Ordinal measures", caption, list(columns.values()), sections, notes)
    return replace(table, on_page=[table.with_columns([n for n, key in enumerate(columns) if key not in _REFERABLE])])


def screening(comparison: Comparison, *, by_patient: bool) -> Table:
    """How well the score finds referable and severe disease: the AUC, and the study's operating point."""

    def entries(cell: CellRuns) -> Iterator[Entry]:
        for grade in SCREENED_GRADES:
            found = screenings(cell, grade, by_patient=by_patient)
            points = [point for each in found if (point := each.at(comparison.study.specificity))]
            remark = "optimistic" if is_optimistic(found) else ""
            yield _with_interval([each.auc for each in found])
            yield from (_with_interval([point[n] for point in points], remark=remark) for n in (0, 1))

    unit, counts, shown = "patients" if by_patient else "images", [], []
    for name, title in comparison.retinopathy_datasets.items():
        cells = comparison.cells_on(name)
        shares = [
            f"{found[0].positives:,} of {found[0].positives + found[0].negatives:,} {unit} have grade {grade} or more"
            for grade in SCREENED_GRADES
            if (found := [one for cell in cells for one in screenings(cell, grade, by_patient=by_patient)])
        ]
        if shares:
            shown += cells
            counts.append(f"In {title}, {' and '.join(shares)}.")
    kind, title = "screening", "Screening by image"
    caption = f"How well the score finds the {unit} of some grade or more, in percent."
    if by_patient:
        kind, title = "screening-patients", "Screening by the worse eye"
        caption += " A patient has the highest grade and the highest score among their images."
    groups = (f"Grade {grade} or more" for grade in SCREENED_GRADES)
    columns = Column.grid(groups, ("AUC", "Sensitivity", "Specificity"))
    sections = dataset_sections(comparison, entries, shown)
    where = "each split's validation images, and then applied to its test images"
    if any("optimistic" in entry.aside for section in sections for row in section.rows for entry in row.entries):
        where = "the test images, since none were held out, which is optimistic"
    notes = [
        f"The threshold is fixed for {comparison.study.specificity}% specificity on {where}.",
        interval_note(comparison),
        *counts,
        "A dash marks too few cases, or a summary that lacks the measure.",
        "The grades say nothing of macular oedema, for which a clinic also refers.",
        epoch_note(comparison),
    ]
    return Table.of(comparison, kind, title, caption, columns, sections, notes, shown)


def calibration(comparison: Comparison) -> Table:
    def entries(cell: CellRuns) -> Iterator[Entry]:
        yield _with_interval([each.ranked_probability_score for each in cell.calibrations], scale=1, digits=3)
        yield _with_interval([each.error for each in cell.calibrations])

    caption = "How far the probabilities can be believed. Lower is better."
    columns = Column.grid([""], ("Ranked probability score", "Calibration error, points"))
    sections = dataset_sections(comparison, entries)
    notes = [
        "The ranked probability score is the mean squared error of the cumulative probabilities. The calibration error "
        f"is the mean gap between the likeliest grade's probability and how often that grade is right, in {BINS} bins. "
        "On few images, noise alone keeps it above zero.",
        interval_note(comparison),
        "A dash marks a method without probabilities, or a summary that lacks the measure.",
        epoch_note(comparison),
    ]
    return Table.of(comparison, "calibration", "Calibration", caption, columns, sections, notes)


def ranges(comparison: Comparison) -> Table:
    """The ranges of grades, and the QWK that is left after referring the least certain images."""
    grades = range(max(cell.spec.description.num_grades for cell in comparison.cells.values()))

    def entries(cell: CellRuns) -> Iterator[Entry]:
        found = cell.referrals
        yield over_seeds([each.size for each in found], scale=1, digits=2)
        yield over_seeds([each.coverage for each in found])
        for grade in grades:
            yield over_seeds([each.coverage_by_grade[grade] for each in found if grade in each.coverage_by_grade])
        yield from (over_seeds([each.qwk[REFERRED.index(share)] for each in found]) for share in _TABULATED)

    columns = [
        Column("", "Mean size"),
        *Column.grid(["Coverage, percent"], ["All", *(f"Grade {grade}" for grade in grades)]),
        *Column.grid(["QWK after referring"], (f"{share}%" for share in _TABULATED)),
    ]
    caption = (
        f"Each range should hold the true grade for {LEVEL:.0%} of the images: how many grades it spans, and "
        "how often it does. Then the QWK of the rest, once the least certain images are referred."
    )
    source = "its validation images" if comparison.protocol.has_validation else "the other parts of the test images"
    elsewhere = ", and is not promised on other datasets, as here" if comparison.domains else ""
    notes = [
        SPREAD_NOTE,
        f"Each split is calibrated on {source}. The rate is for all grades together{elsewhere}.",
        "A method without probabilities has only its score to go by, which can cost it in size and in referral.",
        "A dash also marks a run that has no images to calibrate on, or a summary that lacks the measure.",
        epoch_note(comparison),
    ]
    sections = dataset_sections(comparison, entries)
    return Table.of(comparison, "sets", "Ranges of grades and referral", caption, columns, sections, notes)


def recall(comparison: Comparison) -> Table:
    grades = range(max(cell.spec.description.num_grades for cell in comparison.cells.values()))
    sections = dataset_sections(comparison, lambda cell: [over_seeds(cell.measured(f"recall_{n}")) for n in grades])
    notes = [SPREAD_NOTE]
    for name, title in comparison.datasets.items():
        if runs := [run for cell in comparison.cells_on(name) for run in cell.evidence]:
            notes.append(f"Images of each grade in {title}: {', '.join(map(str, runs[0].confusion.sum(axis=1)))}.")
    caption = "The share of each true grade's images that get that grade, in percent."
    columns = [Column("", f"Grade {grade}") for grade in grades]
    return Table.of(comparison, "recall", "Recall by grade", caption, columns, sections, notes)


def cost(comparison: Comparison) -> Table:
    """The page has a table for each device, since times from different ones do not compare."""

    def entries(cell: CellRuns) -> Iterator[Entry]:
        yield Entry.of(statistics.fmean(run.metrics["seconds"] for run in cell.runs), 0)
        for metric, scale, digits in _PEAKS.values():
            values = [run.metrics[metric] / scale for run in cell.runs if metric in run.metrics]
            yield Entry.of(max(values), digits) if values else DASH
        yield Entry(_devices(cell))

    caption = "Time, memory and trained parameters."
    columns = Column.grid([""], ("Seconds a run", *_PEAKS, "Device"))
    note = (
        "Seconds are for training and validation, without starting up, caching and saving. Memory is the peak over "
        "seeds, and the host's includes the mapped caches. Runs that shared a device took longer, and times from "
        "different machines do not compare, even where their devices have one name."
    )

    def table(kind: str, title: str, cells: Sequence[CellRuns]) -> Table:
        return Table.of(comparison, kind, title, caption, columns, dataset_sections(comparison, entries, cells), [note])

    trained = [cell for cell in comparison.main_cells if not cell.spec.description.imported]
    devices = enumerate(sorted({*map(_devices, trained)}), 1)
    parts = [table(f"cost{n}", f"Cost on {own}", [c for c in trained if _devices(c) == own]) for n, own in devices]
    return replace(table("cost", "Cost", trained), on_page=parts if len(parts) > 1 else ())


def screenings(cell: CellRuns, from_grade: int, *, by_patient: bool) -> list[Screening]:
    key = screening_key(from_grade, by_patient=by_patient)
    return [run.screening[key] for run in cell.evidence if key in run.screening]


def is_optimistic(found: Iterable[Screening]) -> bool:
    """Whether the test images fixed any of the thresholds."""
    return any(each.points and each.points.is_optimistic for each in found)


def mean_estimate(estimates: Sequence[Estimate]) -> Estimate:
    """The mean over seeds of a measure from 0 to 1. On each side, the seeds' and the patients' parts add as squares.

    All seeds are tested on the same patients, so the patients' part is averaged and does not shrink with more seeds.
    """
    values, seeds = np.array(estimates)[:, 0], len(estimates)
    mean, low, high = np.mean(estimates, axis=0)
    from_seeds = special.stdtrit(seeds - 1, ALPHA / 2) * values.std(ddof=1) / np.sqrt(seeds) if seeds > 1 else 0
    below, above = np.hypot(from_seeds, np.maximum([mean - low, high - mean], 0))
    return float(mean), max(0.0, float(mean - below)), min(1.0, float(mean + above))


def _with_interval(estimates: Sequence[Estimate], *, scale: float = 100, digits: int = 1, remark: str = "") -> Entry:
    if not estimates:
        return DASH
    mean, *ends = (scale * each for each in mean_estimate(estimates))
    entry = Entry.of(mean, digits, ends).remarked(few_seeds(len(estimates)), remark)
    return replace(entry, numbers={**entry.numbers, "seeds": len(estimates)})


def _devices(cell: CellRuns) -> str:
    used = ([run.environment.get("earlier.device"), run.environment.get("device", "unknown")] for run in cell.runs)
    return "; ".join(sorted({", then ".join(filter(None, own)) for own in used}))
