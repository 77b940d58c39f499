"""GDRBench's split lists: lines of `DATASET/grade_folder/file grade`."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from drbench_datasets.errors import DataError
from drbench_datasets.files import fold, write_text

MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000

_LINE = re.compile(r"(?P<name>.*\S)\s+(?P<grade>\S+)")
_NUMBER = re.compile(r"[+-]?\d{1,9}([.,]\d*)?([eE][+-]?0?\d)?")


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    """The image's path below `images/`, with forward slashes."""
    grade: int
    split: str
    origin: str = ""
    """The file and line that listed it."""
    patient: str | None = None


def whole_number(text: str) -> int | None:
    """Read `2`, and also `2.0`, `2,0` and `2.00e+00` as spreadsheets and numpy write it."""
    if not _NUMBER.fullmatch(text := text.strip()):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def read_split_lists(paths: dict[str, Path], num_grades: int) -> tuple[list[Entry], list[str]]:
    """The entries of a dataset's lists, given by split, and a message for each line that cannot be used."""
    entries: list[Entry] = []
    problems: list[str] = []
    first_listed: dict[str, Entry] = {}
    for split, path in paths.items():
        try:
            lines = read_table_text(path, errors="strict").split("\n")
        except DataError as error:
            problems += error.problems
            continue
        if not any(line.strip() for line in lines):
            problems.append(f"{path} lists no images. Each line holds an image's path and its grade.")
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            origin = f"{path}, line {number}"
            try:
                entry = Entry(*_parse(line.strip(), num_grades), split, origin)
            except ValueError as error:
                problems.append(f"{origin}: {error}")
                continue
            first = first_listed.setdefault(fold(entry.name), entry)
            if first.grade != entry.grade:
                problems.append(
                    f"{origin}: {entry.name} has grade {entry.grade} here and grade {first.grade} in "
                    f"{first.origin}. Keep the right one."
                )
            entries.append(entry)
    return entries, problems


def read_table_text(path: Path, encoding: str | None = None, errors: str = "surrogateescape") -> str:
    """Unicode, unless `encoding` says otherwise. By default other bytes pass, since they may be in unused cells."""
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is larger than {MAX_BYTES // 10**9} GB, which is the limit.")
    content = path.read_bytes()
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_ROWS + 1:
        raise DataError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
    try:
        text = content.decode(encoding or json.detect_encoding(content), errors)
    except LookupError:
        raise DataError(f"'{encoding}' is no encoding of text. Give --encoding one such as cp1252.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save the file with the encoding UTF-8."
        ) from None
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")


def require_decoded(text: str) -> None:
    """Raises `ValueError` for text in which `read_table_text` let bytes pass."""
    text.encode()


def _parse(line: str, num_grades: int) -> tuple[str, int]:
    match = _LINE.fullmatch(line)
    grade = whole_number(match["grade"]) if match else None
    if match is None or grade is None:
        raise ValueError(f"expected an image's path and then its grade, but found {line[:200]!r}. Correct the line.")
    name = match["name"].strip('"')
    if not 0 <= grade < num_grades:
        raise ValueError(
            f"{name} has grade {grade}, outside the scale 0 to {num_grades - 1}. Correct or remove the line."
        )
    path = PureWindowsPath(name)  # understands both kinds of slash
    if path.anchor or ".." in path.parts:
        raise ValueError(f"{name} leaves the data root. Write the path from the root's images folder.")
    return path.as_posix(), grade


def split_list_text(entries: Iterable[Entry]) -> str:
    return "".join(f"{entry.name} {entry.grade}\n" for entry in entries)


def write_split_list(path: Path, entries: Iterable[Entry]) -> None:
    write_text(path, split_list_text(entries))
