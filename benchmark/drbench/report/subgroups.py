"""Results by a kept column of the label table. They come from the data root and the run folders, never from a pack."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path

import numpy as np

from drbench.core.system import DATA
from drbench.errors import InputError
from drbench.report.cells import CellRuns
from drbench.report.grid import Comparison
from drbench.report.means import interval_note
from drbench.report.statistics import paired_difference
from drbench.report.table import DASH, Column, Entry, Row, Section, Table
from drbench.results import readings
from drbench.results.evidence import draws_of
from drbench.results.folder import RunFolder
from drbench.results.resampling import Floats, weighted_metrics
from drbench.results.store import Store
from drbench.results.summarising import stored_predictions
from drbench_datasets.adding.labels import words_of
from drbench_datasets.caches import Array
from drbench_datasets.cards import whole_number
from drbench_datasets.root import Root

MAX_VALUES = 20
FEWEST_PATIENTS = 10
"""Resampling fewer gives an interval that is far too narrow."""

_COLUMNS = [Column("", name) for name in ("Images", "Patients", "Seeds", "QWK", "F1", "QWK minus the rest")]
_DASHES = [DASH] * (len(_COLUMNS) - 1)
_NOTE = (
    f"Fewer than {FEWEST_PATIENTS} patients get no interval, and a single grade no QWK. The rest is the images with "
    "another value. QWK also depends on a group's mix of grades, so a gap need not be the column's doing."
)


def subgroup_table(comparison: Comparison, column: str) -> Table:
    """Each row's results on the test images that share a value of the column."""
    store = Store(comparison.study.results)
    if all(folder.is_unpacked() for folder in store.folders()):
        raise InputError("--by needs each image's name, and a pack holds none. Give it where the runs were trained.")
    values, sections = _values(comparison, store, column), []
    for dataset, title in comparison.datasets.items():
        rows: dict[str | None, list[Row]] = {}
        for cell in comparison.cells_on(dataset):
            for value, entries in _entries(cell, store, values):
                rows.setdefault(value, []).append(Row(comparison.label(cell.row), entries))
        for value in sorted(rows, key=lambda value: (not value, whole_number(value or "") or 0, value or "")):
            heading = "not split" if value is None else f"{column} = {value}" if value else f"no {column}"
            sections.append(Section(f"{title}: {heading}", rows[value]))
    caption = f"Results on the test images that share a value of '{column}', in points."
    notes = [interval_note(comparison), _NOTE]
    return Table.of(comparison, "subgroups", f"Results by {column}", caption, _COLUMNS, sections, notes)


def data_roots(given: Path | None, folders: Sequence[RunFolder]) -> list[Path]:
    """Where to look for the runs' data: in `--data`, or else where they found it, and then in the default root."""
    recorded = []
    for folder in folders:
        with suppress(InputError, TypeError):  # an unpacked run has no job
            recorded.append(Path(folder.job().data))
    return [given] if given else list(dict.fromkeys([*recorded, DATA]))


def _values(comparison: Comparison, store: Store, column: str) -> dict[str, str]:
    """Each image's value, from the first root that keeps the column for its dataset."""
    folders = [store.folder(run.run_id) for run in comparison.runs]
    roots = [Root(path) for path in data_roots(comparison.study.data, folders)]
    kept = [(name, root.columns(name)) for root in roots for name in root.names()]
    headers = sorted({header for _, columns in kept for header in columns})
    if (key := words_of(column)) not in headers and any(folder.predictions_file.exists() for folder in folders):
        raise InputError(
            f"No dataset in {roots[0].path} keeps a column '{column}'. Kept columns: {', '.join(headers) or 'none'}. "
            "Add it with `bench data columns`, or give another root as --data."
        )
    by_dataset = {name: columns[key] for name, columns in reversed(kept) if key in columns}
    return {image: value for own in by_dataset.values() for image, value in own.items()}


def _entries(cell: CellRuns, store: Store, values: Mapping[str, str]) -> Iterator[tuple[str | None, list[Entry]]]:
    """A row's entries for each value, and for "" if some images have none; or for None, why it cannot be split."""
    num_grades, runs = cell.spec.description.num_grades, []
    for run in cell.runs:
        if (stored := stored_predictions(store.folder(run.run_id))) and "image" in stored:
            tests = [division.test for division in readings.read(stored, cell.reading, num_grades)]
            facts = [stored[name] for name in ("image", "truth", "group")]
            runs.append((facts, tests[0].rows, np.stack([test.grades for test in tests])))
    if not runs:
        yield None, [Entry("no named predictions"), *_DASHES]
        return
    scored = reduce(np.intersect1d, (rows for _, rows, _ in runs))  # older seeds may not know which to leave out
    images, truth, patients = (each[scored] for each in runs[0][0])
    grades = [each[:, np.isin(rows, scored)] for _, rows, each in runs]
    if not any(own := np.array([values.get(image, "") for image in images])):
        yield None, [Entry("no test image has a value"), *_DASHES]
        return
    if (distinct := len(set(own) - {""})) > MAX_VALUES:
        raise InputError(
            f"--by takes a column with up to {MAX_VALUES} values, and this one has {distinct:,} in "
            f"{cell.spec.description.dataset_title}. Group them in the table, and repeat `bench data columns`."
        )
    weights = draws_of(tuple(np.unique(patients, return_inverse=True)[1])).weights

    def metrics(rows: Array) -> Sequence[Floats]:
        """QWK and F1, each [seeds, 1 + resamples]. They are NaN where they would mislead."""
        by_seed = [weighted_metrics(truth[rows], each[:, rows], weights[rows], num_grades) for each in grades]
        qwk, f1 = np.stack(by_seed, axis=1).mean(axis=2)[:2]
        is_empty = ~weights[rows].any(axis=0)  # a resample may lack all of a small group
        qwk[:, is_empty] = f1[:, is_empty] = np.nan
        if len(set(patients[rows])) < FEWEST_PATIENTS:
            qwk[:, 1:] = f1[:, 1:] = np.nan
        return qwk if len(set(truth[rows])) > 1 else qwk * np.nan, f1

    for value in np.unique(own).tolist():
        inside, rest = own == value, (own != value) & (own != "")
        sizes = [Entry.of(size, 0) for size in (int(inside.sum()), len(set(patients[inside])))]
        qwk, f1 = metrics(inside)
        gap = _estimate(qwk - metrics(rest)[0], signed=True) if rest.any() else DASH
        yield value, [*sizes, Entry.of(len(runs), 0), _estimate(qwk), _estimate(f1), gap]


def _estimate(values: Floats, *, signed: bool = False) -> Entry:
    """From [seeds, 1 + resamples]. Resamples that are NaN are dropped, and without any there is no interval."""
    if np.isnan(values[:, 0]).any():
        return DASH
    resampled = 100 * values[:, 1:].mean(axis=0)
    if np.isnan(resampled).all():
        return Entry.of(100 * values[:, 0].mean(), signed=signed)
    found = paired_difference(100 * values[:, 0], resampled[~np.isnan(resampled)])
    reach = found.half_width() if found.seed_freedom else found.half_widths()[1]
    return Entry.of(found.estimate, 1, (found.estimate - reach, found.estimate + reach), signed=signed)
