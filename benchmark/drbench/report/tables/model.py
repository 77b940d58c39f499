"""A table as plain text and numbers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from drbench.report.cells import FULL_SEEDS, Cell


@dataclass(frozen=True)
class Entry:
    text: str
    bold: bool = False
    aside: str = ""
    numbers: dict[str, float] = field(default_factory=dict)
    """For CSV, by the suffix that each adds to its column's name."""
    cell_id: str = ""
    """The runs that it comes from."""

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


@dataclass(frozen=True)
class Section:
    heading: str
    rows: Sequence[Row]


@dataclass(frozen=True)
class Table:
    name: str
    """Also its files' name."""
    title: str
    caption: str
    columns: Sequence[Column]
    sections: Sequence[Section]
    notes: Sequence[str] = ()

    @property
    def is_empty(self) -> bool:
        return all(entry is DASH for section in self.sections for row in section.rows for entry in row.entries)

    def groups(self) -> list[tuple[str, range]]:
        """Each run of columns under one heading."""
        starts = [n for n, column in enumerate(self.columns) if n == 0 or column.group != self.columns[n - 1].group]
        spans = map(range, starts, [*starts[1:], len(self.columns)])
        return [(self.columns[span.start].group, span) for span in spans]


def number(value: float, digits: int = 1, *, signed: bool = False) -> str:
    return f"{round(value, digits) + 0.0:{'+' if signed else ''}.{digits}f}".replace("-", "−")


def over_seeds(
    values: Sequence[float], cell: Cell, *, scale: float = 100, digits: int = 1, signed: bool = False
) -> Entry:
    """Mean ± sample standard deviation, which says so where it has fewer than three seeds."""
    if not values:
        return DASH
    numbers = {"": scale * statistics.fmean(values)}
    text = number(numbers[""], digits, signed=signed)
    if len(values) > 1:
        numbers["sd"] = scale * statistics.stdev(values)
        text += f" ± {number(numbers['sd'], digits)}"
    aside = f"n={len(values)}" if len(values) < FULL_SEEDS else ""
    return Entry(text, aside=aside, numbers={**numbers, "seeds": len(values)}, cell_id=cell.spec.cell_id)
