"""A CSV, TSV or spreadsheet file as numbered rows of text."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from drbench_datasets.errors import DataError
from drbench_datasets.split_lists import read_table_text, require_decoded

_SPREADSHEETS = {".ods", ".xls", ".xlsb", ".xlsm", ".xlsx"}
_SEPARATORS = ",;\t| "

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Reading:
    """One way to read a file: a sheet of a workbook, or text with one of the separators."""

    rows: Callable[[], Iterator[Row]]
    """Yields the rows that are not empty, each with its line's number."""
    sheet: str | None = None

    def head(self, count: int) -> Iterator[Row]:
        """As many of the first rows as can be read: with the wrong separator, quotation marks make no sense."""
        with suppress(DataError):
            yield from itertools.islice(self.rows(), count)


@contextmanager
def naming_the_encoding() -> Iterator[None]:
    """Adds the likely cause to a refusal that quotes bytes which are not text."""
    try:
        yield
    except DataError as error:
        try:
            require_decoded(str(error))
        except ValueError:
            raise DataError(
                "The table is not UTF-8 text. Give its encoding, such as --encoding cp1252 for Excel on Windows in "
                "western languages, or save it as CSV UTF-8.",
                *(problem.encode(errors="replace").decode() for problem in error.problems),
            ) from None
        raise


def readings(path: Path, encoding: str | None = None) -> list[Reading]:
    if not path.is_file():
        raise DataError(f"{path} is not a file. Point --labels at a CSV, TSV or Excel table; class folders need none.")
    if path.suffix.lower() not in _SPREADSHEETS:
        text = read_table_text(path, encoding)
        return [Reading(partial(_text_rows, path, text, separator)) for separator in _SEPARATORS]
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (CalamineError, OSError) as error:
        raise DataError(f"{path} cannot be read as a spreadsheet ({error}). Save it again, or as CSV.") from None
    return [Reading(partial(_sheet_rows, cells), name) for name, cells in sheets.items()]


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
