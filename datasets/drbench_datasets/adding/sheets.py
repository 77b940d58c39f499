"""Reads a CSV, TSV or spreadsheet file into a header and columns, and says what each column could hold."""

import csv
import heapq
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from drbench_datasets.adding.labels import (
    ABSENT,
    NO,
    PATIENT_CODE,
    SEVERITY_WORDS,
    UNGRADABLE,
    YES,
    Scale,
    TableOptions,
    key_of,
    words_of,
)
from drbench_datasets.cards import read_table_text
from drbench_datasets.errors import DataError
from drbench_datasets.files import fold
from drbench_datasets.images import is_image_name

BINARY_SPREADSHEETS = {".xls", ".xlsb"}
_SPREADSHEETS = {".ods", ".xlsm", ".xlsx", *BINARY_SPREADSHEETS}
_SEPARATORS = ",;\t| "
_ENCODING_ADVICE = "Give its encoding, such as --encoding cp1252 for Excel in western languages, or save it as UTF-8."

# Calamine reads errors, and formulas without a stored value, as empty cells. These rewrite both as text,
# first in Excel's XML and then in OpenDocument's.
_HIDDEN_FAULTS = [
    (rb'(<(?:\w+:)?c\b[^>]* t=)"e"', rb'\1"str"'),
    (
        rb'<((?:\w+:)?)c\b(?![^>]* t="(?:str|inlineStr)")((?: r="\w+")?)[^>]*>\s*<\1f\b[^>]*(?:/>|>[^<]*</\1f>)\s*'
        rb"(?:<\1v ?/>|<\1v></\1v>)?\s*</\1c>",
        rb'<\1c\2 t="str"><\1v>#NO VALUE!</\1v></\1c>',
    ),
    (rb'(?: office:[\w-]+="[^"]*")* calcext:value-type="error"(?: office:value="")?', b' office:value-type="string"'),
    (
        rb"<table:table-cell(?![^>]*:value-type=)(?=[^>]* table:formula=[^>]*(?:/>|></table:table-cell>))",
        rb'\g<0> office:value-type="string" office:string-value="#NO VALUE!"',
    ),
]

Row = tuple[int, list[str]]

_OTHER_FINDING = r"(?!.*\b(dme|o?edema|macular|maculopathy)\b)"
_GRADE = r"(grade|level|label|diagnosis|class|severity|stage)s?"
_SCALE = r"(icdr(ss)?|sdrg|etdrs|drss|kl|kellgren( lawrence)?)"
_DISEASE = r"(n?p?dr|retinopathy)"
_QUALIFIER = (
    r"(diabetic|disease|final|adjudicated|consensus|true|gt|ground|truth|reference|image|eye|left|right|od|os|of|"
    r"score|scale|grading|status|type|category|\d+)"
)
_PERSON = r"(patient|subject|person|participant)"

ANY_NAME = r"id|name"
HEADERS = {
    "image": r"(fundus )?(image|img|file|photo(graph)?|picture)s? ?(file)? ?(name|id|path)?|path|id code",
    "grade": rf"{_OTHER_FINDING}(?!.*quality).*\b{_GRADE}\b.*|dr|(diabetic )?retinopathy|icdr|target",
    "split": r"(data )?(split|subset|partition|set)|train (val )?(test )?split",
    "patient": rf"{_PERSON} ?(id|no|number|code|name)?|pid",
    "gradable": rf"{_OTHER_FINDING}(?!.*\b(un|not|non)\b).*\bgradable\b.*",
}
"""For each role, the pattern of the headers that name it."""

SCALE_HEADER = rf"{_OTHER_FINDING}(.*\b{_SCALE}\b.*|({_QUALIFIER} )*{_DISEASE} ?({_GRADE}|{_QUALIFIER}| )*)"
"""Matches a header that names a grading scale or the disease, such as `DR_ICDR`."""
_SIDE, _PICTURE = r"(left|right|l|r|os|od)( eye)?", r"(image|img|file|photo|fundus)( ?(name|id|path))?"
EYE_IMAGE_HEADER = rf"{_SIDE} {_PICTURE}|{_PICTURE} {_SIDE}"

_PATIENT_HEADER = (
    rf"(?!.*\b(age|sex|gender|birth|dob|weight|height|{_GRADE})\b)"
    rf".*({_PERSON}|pa[cz]ient|individual|\b(case|mrn|pid|pat|pt|subj)\b"
    r"|\b(case|pat|pt|subj|study|record|hospital) ?(id|no|nr|number)\b).*"
)
_STEP = re.compile(r"([a-z]|(grade|level|stage|class) ?)?\d[a-z]?")
_SHOWN_VALUES = 5

_SEARCHED_ROWS = 50
_SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class Reading:
    """One way to read a file: a sheet of a workbook, or text with one of the separators."""

    rows: Callable[[], Iterator[Row]]
    """Yields the rows that are not empty, each with its line's number."""
    sheet: str | None = None

    def head(self, count: int) -> Iterator[Row]:
        """Yields as many of the first rows as can be read. With the wrong separator, quotation marks make no sense."""
        with suppress(DataError):
            yield from itertools.islice(self.rows(), count)


def _readings(path: Path, encoding: str | None = None) -> list[Reading]:
    if not path.is_file():
        raise DataError(f"{path} is not a file. Point --labels at a CSV, TSV or Excel table; class folders need none.")
    if path.suffix.lower() not in _SPREADSHEETS:
        text = read_table_text(path, encoding, _ENCODING_ADVICE)
        return [Reading(partial(_text_rows, path, text, separator)) for separator in _SEPARATORS]
    try:
        with CalamineWorkbook.from_object(_with_faults_as_text(path)) as book:
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (CalamineError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} cannot be read as a spreadsheet ({error}). Save it again, or as CSV.") from None
    return [Reading(partial(_sheet_rows, cells), name) for name, cells in sheets.items()]


def _with_faults_as_text(path: Path) -> Path | io.BytesIO:
    if not zipfile.is_zipfile(path) or path.suffix.lower() in BINARY_SPREADSHEETS:
        return path
    with zipfile.ZipFile(path) as book, zipfile.ZipFile(rewritten := io.BytesIO(), "w") as copy:
        for name in book.namelist():
            content = book.read(name)
            for pattern, text in _HIDDEN_FAULTS if name.endswith(".xml") else ():
                content = re.sub(pattern, text, content)
            copy.writestr(name, content)
    return io.BytesIO(rewritten.getvalue())


def _text_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Look for a quotation mark that is never closed.") from None


def _sheet_rows(rows: Sequence[Sequence[object]]) -> Iterator[Row]:
    for line, cells in enumerate(rows, 1):
        texts = [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() for cell in cells]
        if any(texts):
            yield line, texts


@dataclass(frozen=True)
class Column:
    index: int
    header: str
    cells: list[str]
    """The cells in a sample of the rows, which is the same for all of a table's columns."""

    def __str__(self) -> str:
        values = [cell[:30] for cell in dict.fromkeys(self.cells) if cell]
        shown = ", ".join(values[:_SHOWN_VALUES]) + (", …" if len(values) > _SHOWN_VALUES else "")
        return f"'{self.header[:60]}' (number {self.index + 1}: {shown or 'empty'})"

    @cached_property
    def keys(self) -> list[str | None]:
        """The key of each cell's value, or None for a cell without one."""
        return [None if key in ABSENT or UNGRADABLE.fullmatch(key) else key for key in map(key_of, self.cells)]

    @cached_property
    def values(self) -> list[str]:
        return [key for key in self.keys if key]

    @cached_property
    def distinct(self) -> set[str]:
        return set(self.values)

    def is_named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, words_of(self.header)))

    @property
    def holds_file_names(self) -> bool:
        return sum(map(is_image_name, self.values)) > len(self.values) / 2

    @property
    def holds_yes_or_no(self) -> bool:
        return bool(self.values) and self.distinct <= YES | NO

    @property
    def holds_few_values(self) -> bool:
        """Whether it has few distinct values, as grades do and measurements or row numbers do not."""
        return 1 < len(self.distinct) < min(len(self.values), 13)

    @property
    def holds_a_scale(self) -> bool:
        """Whether it holds three or more steps such as 2 or R2, give or take a code, or words of severity."""
        steps = list(filter(_STEP.fullmatch, self.values))
        are_steps = len(set(steps)) > 2 and len(steps) >= 0.8 * len(self.values)
        are_words = sum(bool(SEVERITY_WORDS.search(value)) for value in self.distinct) > 1
        return (are_steps or are_words) and self.holds_few_values

    @property
    def may_name_patients(self) -> bool:
        """Whether it holds identifiers that recur. Those that do not could hide no leak."""
        is_identifier = self.is_named(r"(.* )?\w?id|.*uid") or all(map(PATIENT_CODE.fullmatch, self.distinct))
        are_many = is_identifier and len(self.distinct) > len(self.values) / 8
        return (are_many or self.is_named(_PATIENT_HEADER)) and 2 < len(self.distinct) < len(self.values)


@dataclass(frozen=True)
class Header:
    reading: Reading
    line: int
    """The number of the header's line, or 0 if the table has no header."""
    cells: list[str]

    def rows(self) -> Iterator[Row]:
        """Yields the rows below the header, each at least as wide as it."""
        for line, cells in self.reading.rows():
            if line > self.line and cells != self.cells:
                yield line, cells + [""] * (len(self.cells) - len(cells))

    def columns(self) -> list[Column]:
        """Returns the columns with values from all over the table, since many tables are sorted by grade."""
        sample = sorted(heapq.nsmallest(_SAMPLED_ROWS, self.rows(), key=lambda row: zlib.crc32(str(row[0]).encode())))
        return [Column(index, name, [cells[index] for _, cells in sample]) for index, name in enumerate(self.cells)]


def indices_named(name: str, header: Sequence[str]) -> list[list[int]]:
    """For each header or number in a flag's list, returns the columns it could mean; nothing if one is absent."""

    def indices(part: str) -> list[int]:
        if part.isdecimal():
            return [int(part) - 1] if 0 < int(part) <= len(header) else []
        return [index for index, cell in enumerate(header) if words_of(cell) == words_of(part)]

    parts = [indices(name)] if indices(name) else [indices(part.strip()) for part in name.split(",")]
    return parts if all(parts) else []


def find_header(path: Path, options: TableOptions) -> Header:
    """Finds the first row that names images and grades, or else lies above a file name, or else names images."""
    readings, named, scale = _readings(path, options.encoding), options.columns, options.scale
    if options.sheet is not None:
        readings = [reading for reading in readings if fold(reading.sheet or "") == fold(options.sheet)]
        if not readings:
            raise DataError(f"{path} has no sheet '{options.sheet}'. Correct --sheet.")
    searches: list[Callable[[Reading], Header | None]] = [
        lambda reading: _by_names(reading, named, scale, HEADERS["grade"]),
        lambda reading: _by_names(reading, named, scale, SCALE_HEADER),
        _above_file_names,
        lambda reading: _by_names(reading, {role: named[role] for role in named.keys() - {"grade"}}, scale, ".+"),
    ]
    for search in searches:
        found = [header for header in map(search, readings) if header]
        if len(sheets := [header.reading.sheet for header in found if header.reading.sheet]) > 1:
            raise DataError(f"{path} has labels on several sheets: {', '.join(sheets)}. Choose one with --sheet.")
        if found:
            return found[0]
    rows = [cells for reading in readings[:4] for _, cells in reading.head(5)]
    widest: list[str] = max(rows, key=len, default=[])
    seen = f" Its columns seem to be: {', '.join(widest)[:200]}." if widest else " It is empty."
    raise DataError(
        f"{path} has no header with both a column of images and a column of grades.{seen} "
        "Give their names or numbers with --image-column and --grade-column."
    )


def _by_names(reading: Reading, named: Mapping[str, str], scale: Scale, grade_header: str) -> Header | None:
    patterns = {"image": f"{HEADERS['image']}|{ANY_NAME}|{EYE_IMAGE_HEADER}", "grade": grade_header}
    for line, cells in reading.head(_SEARCHED_ROWS):
        images, grades = (
            [index for part in indices_named(named[role], cells) for index in part]
            if role in named
            else [index for index, cell in enumerate(cells) if re.fullmatch(pattern, words_of(cell))]
            for role, pattern in patterns.items()
        )
        if images and grades and images != grades:
            is_numbered = named.get("grade", "").replace(",", "").isdecimal()
            is_data = is_numbered and (scale.understands(cells[grades[0]]) or is_image_name(cells[images[0]]))
            return _numbered(reading, cells) if is_data else Header(reading, line, cells)
    return None


def _above_file_names(reading: Reading) -> Header | None:
    above = None
    for line, cells in reading.head(_SEARCHED_ROWS):
        if len(cells) > 1 and any(map(is_image_name, cells)):
            return above or _numbered(reading, cells)
        above = Header(reading, line, cells) if sum(map(bool, cells)) > 1 else None
    return None


def _numbered(reading: Reading, cells: Sequence[str]) -> Header:
    return Header(reading, 0, [f"column {index + 1}" for index in range(len(cells))])
