"""A table as plain text and numbers, and a figure as its files."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from drbench.report.grid import FULL_SEEDS, CellRuns, RowKey


@dataclass(frozen=True)
class Entry:
    text: str
    bold: bool = False
    aside: str = ""
    numbers: dict[str, float] = field(default_factory=dict)
    """For CSV, by the suffix that each adds to its column's name."""
    cell_id: str = ""
    """The runs that it is the mean of, if the list of runs shows their numbers."""
    tested_on: str = ""
    """The dataset, if they are the numbers of `bench eval`."""

    @property
    def plain(self) -> str:
        return f"{self.text} ({self.aside})" if self.aside else self.text


DASH = Entry("–")


@dataclass(frozen=True)
class Column:
    group: str
    name: str


@dataclass(frozen=True)
class Row:
    label: str
    entries: Sequence[Entry]
    name_in_paper: str = ""
    """What the D-ODR paper calls it. Programs find the row under that name in CSV."""


@dataclass(frozen=True)
class Section:
    heading: str
    rows: Sequence[Row]


@dataclass(frozen=True)
class Table:
    name: str
    """It is also the name of its files."""
    title: str
    caption: str
    columns: Sequence[Column]
    sections: Sequence[Section]
    notes: Sequence[str] = ()
    conditions: str = ""
    """The backbones, profile and protocol of its numbers."""
    has_placeholders: bool = False
    """Whether it keeps the paper's rows and columns even where nothing was run."""

    @property
    def full_caption(self) -> str:
        return f"{self.caption} {self.conditions}".strip()

    @property
    def rows(self) -> list[Row]:
        return [row for section in self.sections for row in section.rows]

    @property
    def is_empty(self) -> bool:
        return all(entry is DASH for row in self.rows for entry in row.entries)

    def groups(self) -> list[tuple[str, range]]:
        """Each run of columns under one heading."""
        starts = [n for n, column in enumerate(self.columns) if n == 0 or column.group != self.columns[n - 1].group]
        spans = map(range, starts, [*starts[1:], len(self.columns)])
        return [(self.columns[span.start].group, span) for span in spans]

    def with_columns(self, indices: Sequence[int]) -> "Table":
        sections = [
            Section(section.heading, [replace(row, entries=[row.entries[n] for n in indices]) for row in section.rows])
            for section in self.sections
        ]
        return replace(self, columns=[self.columns[n] for n in indices], sections=sections)

    def without_placeholders(self) -> "Table":
        if not self.has_placeholders:
            return self
        filled = [n for n in range(len(self.columns)) if any(row.entries[n] is not DASH for row in self.rows)]
        sections = [
            Section(section.heading, [row for row in section.rows if any(entry is not DASH for entry in row.entries)])
            for section in self.sections
        ]
        return replace(self, sections=sections, has_placeholders=False).with_columns(filled)


@dataclass(frozen=True)
class Picture:
    """A figure as its files."""

    name: str
    title: str
    caption: str
    pdf: bytes
    png: bytes
    inches: float
    narrow_png: bytes = b""
    """For a phone: the same panels, one above the other."""


def number(value: float, digits: int = 1, *, signed: bool = False) -> str:
    return f"{round(value, digits) + 0.0:{'+' if signed else ''}.{digits}f}".replace("-", "−")


def over_seeds(values: Sequence[float], *, scale: float = 100, digits: int = 1, signed: bool = False) -> Entry:
    """Mean ± sample standard deviation, which says so where it has fewer than three seeds."""
    if not values:
        return DASH
    numbers = {"": scale * statistics.fmean(values)}
    text = number(numbers[""], digits, signed=signed)
    if len(values) > 1:
        numbers["sd"] = scale * statistics.stdev(values)
        text += f" ± {number(numbers['sd'], digits)}"
    aside = f"n={len(values)}" if len(values) < FULL_SEEDS else ""
    return Entry(text, aside=aside, numbers={**numbers, "seeds": len(values)})


def with_best(keys: Sequence[RowKey], column: Sequence[Entry], means: Sequence[float | None]) -> list[Entry]:
    """The best mean among the rows of each backbone is bold, to one decimal: ties are all bold.

    A row that stands alone is the best of nothing.
    """
    rivals: dict[str, dict[int, float]] = defaultdict(dict)
    for row, (key, mean) in enumerate(zip(keys, means, strict=True)):
        if mean is not None:
            rivals[key.backbone][row] = round(mean, 1)
    best = {row for own in rivals.values() for row in own if len(own) > 1 and own[row] == max(own.values())}
    return [replace(entry, bold=True) if row in best else entry for row, entry in enumerate(column)]


def mean_entry(cell: CellRuns, metric: str, *, scale: float = 100, digits: int = 1) -> Entry:
    """A cell's QWK or F1, which leads to its runs."""
    return replace(over_seeds(cell.values(metric), scale=scale, digits=digits), cell_id=cell.spec.cell_id)
