"""A user's table of images and grades."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from drbench_datasets.cards import GRADE_FOLDERS
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import fold
from drbench_datasets.label_columns import Layout, find_layout
from drbench_datasets.split_lists import require_decoded, whole_number

MAX_GRADES = 101

_ABSENT = {"", "-", "–", "—", "?", "#n/a", "n/a", "na", "nan", "null"}
_UNGRADABLE = {*_ABSENT, "ungradable", "ungradeable", "not gradable"}
_NO = {"0", "false", "no", "n"}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["crossval", "dev", "val", "valid", "validation"], "crossval"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True)
class TableOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    sheet: str | None = None
    grades: Sequence[str] = ()
    """The scale from mildest to worst, where it is not 0, 1, 2 and so on."""
    ungradable: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Label:
    image: str
    grade: int
    split: str | None
    patient: str | None
    origin: str


@dataclass(frozen=True)
class LabelTable:
    labels: list[Label]
    num_grades: int
    notes: list[str]


def read_label_table(path: Path, options: TableOptions | None = None) -> LabelTable:
    options = options or TableOptions()
    scale = {_key(name): grade for grade, name in enumerate(options.grades)}
    ungradable = (_UNGRADABLE | set(map(_key, options.ungradable))) - scale.keys()
    words = ungradable | scale.keys()
    layout = find_layout(path, options.columns, options.sheet, lambda text: _key(text) in words or _key(text).isdigit())
    labels, problems, left_out = [], [], []
    for line, cells in layout.reading.rows():
        if line <= layout.header_line or cells == layout.header:
            continue
        origin = f"{path}, line {line}"
        row = {role: cells[index] if index < len(cells) else "" for role, index in layout.columns.items()}
        try:
            _require_aligned(cells, layout)
            if _key(row["grade"]) in ungradable or _key(row.get("gradable", "")) in _NO:
                left_out.append(line)
            else:
                labels.append(_label(row, scale, origin))
        except ValueError as error:
            problems.append(f"{origin}: {error}")
    if problems:
        raise DataError(*abridged(problems, "faulty rows"))

    notes = [
        "Columns: " + ", ".join(f"{role} is '{layout.header[index]}'" for role, index in layout.columns.items()) + "."
    ]
    if left_out:
        lines = ", ".join(map(str, left_out[:10])) + (", …" if len(left_out) > 10 else "")
        notes.append(f"{len(left_out):,} ungradable or ungraded rows are left out (lines {lines}).")
    num_grades = _count_grades(path, labels, len(scale), notes)
    if "patient" in layout.columns and (nameless := [label for label in labels if label.patient is None]):
        raise DataError(
            f"{nameless[0].origin}: no patient is named here, or in {len(nameless) - 1:,} more rows, so a patient's "
            "images could be split. Fill in every row (unmerge any cells), or use --patient-column none."
        )
    if "split" in layout.columns:
        labels = _with_validation_split(path, labels, notes)
    return LabelTable(labels, num_grades, notes)


def _key(text: str) -> str:
    number = whole_number(text)
    return fold(text.strip()) if number is None else str(number)


def _require_aligned(cells: list[str], layout: Layout) -> None:
    if any(cells[len(layout.header) :]):
        raise ValueError("the row has more cells than the header. Put quotation marks around a cell with a separator.")


def _label(row: Mapping[str, str], scale: Mapping[str, int], origin: str) -> Label:
    for text in row.values():
        require_decoded(text)
    grade = scale.get(_key(row["grade"])) if scale else whole_number(row["grade"])
    if grade is None or not 0 <= grade < MAX_GRADES:
        raise ValueError(
            f"the grade '{row['grade'][:50]}' is not on the scale. Correct it, list the scale in order with --grades, "
            "or leave such rows out with --ungradable."
        )
    if not row["image"]:
        raise ValueError("the row has a grade but no image. Correct or remove it.")
    if "split" in row and fold(row["split"]) not in _SPLITS:
        raise ValueError(
            f"the split '{row['split']}' is not train, val or test. Correct it, or use --split-column none."
        )
    patient = _key(row.get("patient", ""))
    split = _SPLITS.get(fold(row.get("split", "")))
    return Label(row["image"], grade, split, None if patient in _ABSENT else patient, origin)


def _count_grades(path: Path, labels: Sequence[Label], declared: int, notes: list[str]) -> int:
    used = {label.grade for label in labels}
    if len(used) < 2:
        raise DataError(f"{path} needs images of at least two grades, and has {len(used)}.")
    count = declared or max(used) + 1
    unused = sorted(set(range(count)) - used)
    if not declared and unused == [0]:
        raise DataError(
            f"{path} has no grade 0, so its scale may start at 1. Say which it is, with "
            f"--grades {','.join(map(str, sorted(used)))} or --grades {','.join(map(str, range(count)))}."
        )
    # A gap in a long scale is more likely a code such as 9 or 99 than a grade that nobody has.
    if not declared and unused and count > len(GRADE_FOLDERS):
        first = next(label for label in labels if label.grade == max(used))
        raise DataError(
            f"{first.origin}: the grade {first.grade} is off the scale, since no row has the grade {unused[-1]}. "
            f"Correct it, list the scale with --grades, or leave such rows out with --ungradable {first.grade}."
        )
    if unused:
        notes.append(f"No row has the grade {' or '.join(map(str, unused))}. If the scale is another, give --grades.")
    return count


def _with_validation_split(path: Path, labels: list[Label], notes: list[str]) -> list[Label]:
    splits = {label.split for label in labels}
    if "train" not in splits or len(splits) < 2:
        raise DataError(
            f"{path} needs training rows and validation or test rows. To have them split, use --split-column none."
        )
    if "crossval" in splits:
        return labels
    notes.append("There are no validation rows, so the test rows take their place, as in GDRBench.")
    return [replace(label, split="crossval") if label.split == "test" else label for label in labels]
