"""Finds a label table's header, and which column holds what."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from drbench_datasets.errors import DataError
from drbench_datasets.files import fold
from drbench_datasets.sheets import Reading, readings

_HEADER_SEARCH_ROWS = 50
_REQUIRED = ("image", "grade")

# For each role, patterns for its header from the most to the least telling.
_OTHER_FINDING = r"(?!.*\b(dme|o?edema|macular|maculopathy)\b)"
_HEADERS = {
    "image": (r"(fundus )?(image|img|file|photo(graph)?|picture)s? ?(file)? ?(name|id|path)?|path|id code", r"id|name"),
    "grade": (
        rf"{_OTHER_FINDING}(?!.*quality).*\b(grade|level|label|diagnosis|class|severity|stage)s?\b.*"
        r"|dr|(diabetic )?retinopathy|icdr|target",
    ),
    "split": (r"(data )?(split|subset|partition|set)|train (val )?(test )?split",),
    "patient": (r"(patient|subject|person|participant) ?(id|no|number|code|name)?|pid",),
    "gradable": (rf"{_OTHER_FINDING}(?!.*\b(un|not|non)\b).*\bgradable\b.*",),
}


@dataclass(frozen=True)
class Layout:
    reading: Reading
    header_line: int
    """0 for a table without a header."""
    header: list[str]
    columns: dict[str, int]
    """By role."""


def find_layout(path: Path, named: Mapping[str, str], sheet: str | None, is_grade: Callable[[str], bool]) -> Layout:
    """`named` holds the columns that the user chose, by role, each as a header or as a number from 1."""
    candidates = readings(path)
    if sheet is not None:
        candidates = [reading for reading in candidates if fold(reading.sheet or "") == fold(sheet)]
        if not candidates:
            raise DataError(f"{path} has no sheet '{sheet}'. Correct --sheet.")
    found = [(reading, *top) for reading in candidates if (top := _header(reading, named, is_grade))]
    if len(sheets := [reading.sheet for reading, *_ in found if reading.sheet]) > 1:
        raise DataError(f"{path} has labels on several sheets: {', '.join(sheets)}. Choose one with --sheet.")
    if not found:
        rows = [cells for reading in candidates[:4] for _, cells in reading.head(5)]
        widest: list[str] = max(rows, key=len, default=[])
        seen = f" Its columns seem to be: {', '.join(widest)[:200]}." if widest else " It is empty."
        raise DataError(
            f"{path} has no header with both a column of images and a column of grades.{seen} "
            "Give their names or numbers with --image-column and --grade-column."
        )
    reading, line, header = found[0]
    columns = {}
    for role in _HEADERS:
        matches = _matches(role, header, named)
        if len(matches) > 1:
            choices = " or ".join(f"'{header[index]}' (number {index + 1})" for index in matches)
            raise DataError(f"{path}, line {line}: the {role} could be in {choices}. Choose with --{role}-column.")
        if len(matches) == 1:
            columns[role] = matches[0]
        elif role in named and fold(named[role]) != "none":
            raise DataError(f"{path} has no column '{named[role]}', only {', '.join(header)}. Correct --{role}-column.")
    return Layout(reading, line, header, columns)


def _header(
    reading: Reading, named: Mapping[str, str], is_grade: Callable[[str], bool]
) -> tuple[int, list[str]] | None:
    for line, cells in reading.head(_HEADER_SEARCH_ROWS):
        images, grades = (_matches(role, cells, named) for role in _REQUIRED)
        if images and grades and images != grades:
            is_data = named.get("grade", "").isdecimal() and is_grade(cells[grades[0]])
            return (0, [f"column {index + 1}" for index in range(len(cells))]) if is_data else (line, cells)
    return None


def _matches(role: str, header: list[str], named: Mapping[str, str]) -> list[int]:
    names = [_normalise(cell) for cell in header]
    if role in named:
        if named[role].isdecimal():
            return [int(named[role]) - 1] if 0 < int(named[role]) <= len(header) else []
        return [index for index, name in enumerate(names) if name == _normalise(named[role])]
    taken = {index for other in named for index in _matches(other, header, named)}
    for pattern in _HEADERS[role]:
        if found := [index for index, name in enumerate(names) if re.fullmatch(pattern, name) and index not in taken]:
            return found
    return []


def _normalise(header: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", header[:200])
    return re.sub(r"[\W_]+", " ", fold(words)).strip()
