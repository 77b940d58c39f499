"""A user's tables of images and grades."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from drbench_datasets.column_kinds import NEGATED_HEADER
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import fold
from drbench_datasets.label_columns import Layout, find_layout
from drbench_datasets.label_values import (
    ABSENT,
    FIT,
    NO,
    SPLIT_WORDS,
    UNFIT,
    UNGRADABLE,
    YES,
    Scale,
    key_of,
    split_named_in,
    words_of,
)
from drbench_datasets.labels import Label, LabelTable, checked_table
from drbench_datasets.sheets import naming_the_encoding


@dataclass(frozen=True)
class TableOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    sheet: str | None = None
    grades: Sequence[str] = ()
    """The scale from mildest to worst, where it is not 0, 1, 2 and so on."""
    ungradable: Sequence[str] = ()
    encoding: str | None = None


def read_label_table(path: Path, options: TableOptions | None = None) -> LabelTable:
    return read_label_tables([path], options)


@naming_the_encoding()
def read_label_tables(paths: Sequence[Path], options: TableOptions | None = None) -> LabelTable:
    """One table, or one for each split, which its name then tells."""
    options = options or TableOptions()
    scale = Scale(options.grades, options.ungradable)
    labels, sources, notes, warnings = list[Label](), [], [], []
    for path in paths:
        layout = find_layout(
            path, options.columns, options.sheet, scale.understands, scale=scale, encoding=options.encoding
        )
        rows = _Rows(path, layout, scale)
        own, own_notes = rows.read()
        if len(paths) > 1 and "split" not in layout.columns and "split" not in options.columns:
            split = _split_of_list(path)
            own = [replace(label, split=split) for label in own]
            own_notes.append(f"Its images go to {split}.")
        labels += own
        sources.append(f"{rows.graded_by} of {path}")
        notes += [f"{path}: {note}" if len(paths) > 1 else note for note in own_notes]
        warnings += layout.warnings
    table = checked_table(" and ".join(sources), labels, scale, notes, warnings)
    _require_all_patients_or_none(labels)
    return table


def _split_of_list(path: Path) -> str:
    if split := split_named_in(path.stem) or split_named_in(path.parent.name):
        return split
    raise DataError(
        f"With several --labels each is one split, and the name of {path} does not say which. Put train, val or test "
        "in it; or give --split-column none to join the tables and have them split."
    )


def _require_all_patients_or_none(labels: Sequence[Label]) -> None:
    nameless = [label for label in labels if not label.patient]
    if nameless and any(label.patient is not None for label in labels):
        raise DataError(
            f"{nameless[0].origin}: no patient is named here, or in {len(nameless) - 1:,} more rows, so a patient's "
            "images could be split. Fill in every row (unmerge any cells), or use --patient-column none."
        )


class _Rows:
    """Turns a table's rows into labels. A faulty row raises `ValueError`."""

    def __init__(self, path: Path, layout: Layout, scale: Scale) -> None:
        self._path, self._layout, self._scale = path, layout, scale
        self.graded_by = f"the column{'s' if len(layout.indices('grade')) > 1 else ''} {layout.headers('grade')}"
        self._marks_ungradable = bool(re.fullmatch(NEGATED_HEADER, words_of(layout.headers("gradable"))))

    def read(self) -> tuple[list[Label], list[str]]:
        """The labels, and notes on how they were read."""
        layout, labels, problems, left_out, unmarked = self._layout, list[Label](), [], [], 0
        for line, cells in layout.reading.rows():
            if line <= layout.header_line or cells == layout.header:
                continue
            origin, cells = f"{self._path}, line {line}", cells + [""] * (len(layout.header) - len(cells))
            try:
                found = list(self._labels(cells, origin))
            except ValueError as error:
                problems.append(f"{origin}: {error}")
                continue
            labels += filter(None, found)
            if None in found:
                left_out.append(line)
            elif "gradable" in layout.columns and key_of(self._cell(cells, "gradable")) in ABSENT:
                unmarked += 1
        if problems:
            raise DataError(*abridged(problems, "faulty rows"))
        notes = ["Columns: " + ", ".join(f"{role} is {layout.headers(role)}" for role in layout.columns) + "."]
        if left_out:
            lines = ", ".join(map(str, left_out[:10])) + (", …" if len(left_out) > 10 else "")
            notes.append(f"{len(left_out):,} ungradable or ungraded rows are left out (lines {lines}).")
        if unmarked:
            notes.append(f"{unmarked:,} rows have a grade and nothing in {layout.headers('gradable')}, and are kept.")
        return labels, notes

    def _cell(self, cells: Sequence[str], role: str) -> str:
        return cells[self._layout.columns[role]] if role in self._layout.columns else ""

    def _labels(self, cells: Sequence[str], origin: str) -> Iterator[Label | None]:
        """One for each image of the row, and None for an image that is left out."""
        layout = self._layout
        if any(cells[len(layout.header) :]):
            raise ValueError(
                "the row has more cells than the header. Put quotation marks around a cell with a separator."
            )
        images, grades = [cells[index] for index in layout.indices("image")], layout.indices("grade")
        is_paired = len(images) == len(grades) and not layout.classes
        for position, image in enumerate(images):
            text = cells[grades[position]] if is_paired else self._one_grade_among(cells, grades)
            if self._scale.is_ungradable(text) or not self._is_gradable(self._cell(cells, "gradable")):
                yield None
                continue
            if (grade := self._scale.grade(text)) is None:
                raise ValueError(
                    f"the grade '{text[:50]}' is not on the scale of {self.graded_by}. Correct it, list the scale in "
                    "order with --grades, or leave such rows out with --ungradable."
                )
            if not image:
                raise ValueError(f"the row has a grade but no image, in {self.graded_by}. Correct or remove it.")
            yield Label(image, grade, self._split(cells), self._patient(cells, images), origin, self.graded_by)

    def _one_grade_among(self, cells: Sequence[str], indices: Sequence[int]) -> str:
        classes, scale = self._layout.classes, self._scale
        filled = {
            index: key for index in indices if (key := key_of(cells[index])) not in ABSENT - scale.declared.keys()
        }
        if not classes:
            if len(set(filled.values())) > 1:
                raise ValueError(
                    f"{self.graded_by} give one image two grades. If the table has two eyes in a row, name both "
                    "images with --image-column A,B, or make one row per image."
                )
            return next((cells[index] for index in filled), "")
        marked = [classes[index] for index, key in filled.items() if key not in NO]
        if filled and (len(marked) != 1 or not set(filled.values()) <= YES | NO):
            raise ValueError(
                f"with one column per class, exactly one of {self.graded_by} must be 1 and the others 0. Correct the "
                "row, or name the column that marks it in --grades or --ungradable."
            )
        return marked[0] if marked else ""

    def _is_gradable(self, mark: str) -> bool:
        key = key_of(mark)
        if key in YES or key in NO:
            return (key in YES) != self._marks_ungradable
        if key in UNFIT or key in self._scale.codes or UNGRADABLE.fullmatch(key):
            return False
        if key in ABSENT or key in FIT:
            return True
        raise ValueError(
            f"'{mark[:50]}' in the column {self._layout.headers('gradable')} is neither yes nor no. Correct it, leave "
            "such rows out with --ungradable, or use --gradable-column none."
        )

    def _split(self, cells: Sequence[str]) -> str | None:
        split = self._cell(cells, "split")
        if "split" in self._layout.columns and fold(split) not in SPLIT_WORDS:
            raise ValueError(
                f"the split '{split[:50]}' in the column {self._layout.headers('split')} is not train, val or test. "
                "Correct it, or use --split-column none."
            )
        return SPLIT_WORDS.get(fold(split))

    def _patient(self, cells: Sequence[str], images: Sequence[str]) -> str | None:
        """Empty where the column of patients is blank. Without such a column, the eyes of one row are one patient's."""
        if "patient" not in self._layout.columns:
            return fold(max(images)) if len(images) > 1 else None
        patient = key_of(self._cell(cells, "patient"))
        return "" if patient in ABSENT else patient
