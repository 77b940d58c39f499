"""The records of a dataset: its card, the entries of its split lists, and the samples that those become.

The public datasets' cards are in `cards.toml`. A split list has lines of `DATASET/grade_folder/file grade`.
"""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path, PurePosixPath, PureWindowsPath

from drbench_datasets.errors import DataError, Faults
from drbench_datasets.files import fold

GRADE_FOLDERS = ("nodr", "mild_npdr", "moderate_npdr", "severe_npdr", "pdr")
PAPER_DATASETS = ("aptos", "messidor", "deepdr", "ddr")
CROP_SIDE = 512
CROP_VERSION = 2
"""Version 1 took every disc for a circle."""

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


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    path: Path
    grade: int
    split: str
    patient: str | None
    sha256: str
    pixel_digest: str
    blank: bool
    side: int = CROP_SIDE
    """The length of its longer side, in pixels."""
    fingerprint: str = ""


@dataclass(frozen=True)
class Card:
    name: str
    title: str
    num_grades: int = len(GRADE_FOLDERS)
    synthetic: bool = False
    preparation: str = ""
    """`uncropped`, `unenlarged` (never scaled up) or `enlarged` (from small images), if not as in GDRBench."""
    source: str = ""
    licence: str = ""
    citation: str = ""
    obtain: str = ""
    patient_pattern: str = ""
    counts: dict[str, list[int]] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    kept_column: str = ""
    crop_version: int = CROP_VERSION
    bit_depth: int = 16
    """How many bits its 16-bit source files used. `data add` scaled that range to 256 levels."""
    fundus: bool = True
    """Whether its images are fundus photographs, and so get the measures of retinopathy."""
    recognisable: bool = True
    """Whether `could_be_fundus` knows its images, and so may judge the pictures that its models are given."""

    @property
    def prepare_command(self) -> str:
        return f"bench data prepare {self.name}" + (" --from DIR" if self.digests else "")

    def patient_of(self, image: str) -> str | None:
        match = self.patient_pattern and re.fullmatch(self.patient_pattern, PurePosixPath(image).stem, re.IGNORECASE)
        return match[1] if match else None

    def count_differences(self, entries: Iterable[Entry | Sample]) -> list[str]:
        """Returns a sentence for each split whose counts differ from the official ones."""
        counted = Counter((entry.split, entry.grade) for entry in entries)
        found = {split: [counted[split, grade] for grade in range(self.num_grades)] for split in self.counts}
        return [
            f"{self.title}'s {split} split has {sum(found[split]):,} images, by grade {found[split]}; "
            f"the official one has {sum(expected):,}, by grade {expected}."
            for split, expected in self.counts.items()
            if found[split] != expected
        ]


_FACTS = tomllib.loads(resources.files("drbench_datasets").joinpath("cards.toml").read_text(encoding="utf-8"))
CARDS = {name: Card(name, **facts) for name, facts in _FACTS.items()}


def presumed_fundus(name: str, synthetic: bool, preparation: str) -> bool:
    """Whether to take the images for fundus photographs when nothing says: yes, unless added with `--no-crop`."""
    return name in CARDS or synthetic or preparation != "uncropped"


def whole_number(text: str) -> int | None:
    """Reads `2`, and also `2.0`, `2,0` and `2.00e+00` as spreadsheets and numpy write it."""
    if not _NUMBER.fullmatch(text := text.strip()):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def read_split_lists(paths: dict[str, Path], num_grades: int) -> tuple[list[Entry], Faults]:
    """Reads a dataset's lists, given by split. Returns the entries, and a message for each faulty line."""
    entries, problems, first_listed = list[Entry](), Faults(), dict[str, Entry]()
    for split, path in paths.items():
        try:
            lines = read_table_text(path).split("\n")
        except DataError as error:
            problems += error.problems
            continue
        if not any(line.strip() for line in lines):
            problems.append(f"{path} lists no images. Each line holds an image's path and its grade.")
        for number, line in enumerate(lines, 1):
            if line.strip():
                with problems.at(origin := f"{path}, line {number}"):
                    entries.append(entry := Entry(*_parse(line.strip(), num_grades), split, origin))
                    if (first := first_listed.setdefault(fold(entry.name), entry)).grade != entry.grade:
                        raise DataError(
                            f"{entry.name} has grade {entry.grade} here and grade {first.grade} in {first.origin}. "
                            "Keep the right one."
                        )
    return entries, problems


def read_table_text(path: Path, encoding: str | None = None, remedy: str = "Save it with the encoding UTF-8.") -> str:
    """Reads a file as UTF-8 or UTF-16, or else in the given encoding. `remedy` is the advice if that fails."""
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is larger than {MAX_BYTES // 10**9} GB, which is the limit.")
    content = path.read_bytes()
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_ROWS + 1:
        raise DataError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except LookupError:
        raise DataError(f"'{encoding}' is no encoding of text. Give --encoding one such as cp1252.") from None
    except UnicodeDecodeError as error:
        line, expected = len(content[: error.start + 1].splitlines()), encoding or error.encoding.upper()
        raise DataError(f"{path}, line {line}: this is not {expected} text. {remedy}") from None
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")


def _parse(line: str, num_grades: int) -> tuple[str, int]:
    match = _LINE.fullmatch(line)
    grade = whole_number(match["grade"]) if match else None
    if match is None or grade is None:
        raise DataError(f"expected an image's path and then its grade, but found {line[:200]!r}. Correct the line.")
    name = match["name"].strip('"')
    if not 0 <= grade < num_grades:
        raise DataError(f"{name} has grade {grade}, outside the scale 0 to {num_grades - 1}. Correct the line.")
    path = PureWindowsPath(name)  # understands both kinds of slash
    if path.anchor or ".." in path.parts:
        raise DataError(f"{name} leaves the data root. Write the path from the root's images folder.")
    return path.as_posix(), grade
