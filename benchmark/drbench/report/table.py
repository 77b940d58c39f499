"""A table as plain text and numbers."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from drbench.report.cells import FULL_SEEDS, CellRuns
from drbench.report.grid import Comparison
from drbench.report.statistics import Difference


@dataclass(frozen=True)
class Entry:
    text: str
    bold: bool = False
    aside: str = ""
    numbers: dict[str, float] = field(default_factory=dict)
    """The values for CSV, by the suffix that each adds to its column's name."""
    cell_id: str = ""
    """The cell whose runs the page links it to. It is set only if the list of runs shows their numbers."""
    metric: str = ""
    """For a cell's mean on its own dataset, what it is the mean of."""
    tested_on: str = ""
    """For a number from `bench eval`, the dataset that the runs were tested on."""

    @classmethod
    def of(cls, value: float, digits: int = 1, ends: Iterable[float] = (), *, signed: bool = False) -> "Entry":
        """A number, with the ends of any interval."""
        limits = dict(zip(("low", "high"), ends, strict=False))
        text, *interval = (number(each, digits, signed=signed) for each in (value, *limits.values()))
        return cls(f"{text} [{', '.join(interval)}]" if limits else text, numbers={"": value, **limits})

    def remarked(self, *remarks: str) -> "Entry":
        return replace(self, aside="; ".join(filter(None, [self.aside, *remarks])))

    @property
    def plain(self) -> str:
        return f"{self.text} ({self.aside})" if self.aside else self.text


DASH = Entry("–")


@dataclass(frozen=True)
class Column:
    group: str
    name: str

    @classmethod
    def grid(cls, groups: Iterable[str], names: Iterable[str]) -> list["Column"]:
        """The same columns under each of several headings."""
        return [cls(group, name) for group, name in itertools.product(groups, names)]


@dataclass(frozen=True)
class Row:
    label: str
    entries: Sequence[Entry]
    name_in_paper: str = ""
    """What a publication calls the row. Programs find it under that name in CSV."""

    @property
    def is_empty(self) -> bool:
        return all(entry is DASH for entry in self.entries)


@dataclass(frozen=True)
class Section:
    heading: str
    rows: Sequence[Row]


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of the table's file names."""
    title: str
    caption: str
    columns: Sequence[Column]
    sections: Sequence[Section]
    notes: Sequence[str] = ()
    conditions: str = ""
    """The backbones, profile and protocol of its numbers."""
    corner: str = "Model"
    """The heading of the rows' names."""
    on_page: Sequence["Table"] = ()
    """What the page and the terminal show instead, if anything. Its own files keep the layout that programs read."""

    @classmethod
    def of(
        cls,
        comparison: Comparison,
        kind: str,
        title: str,
        caption: str,
        columns: Sequence[Column],
        sections: Iterable[Section],
        notes: Sequence[str],
        shown: Iterable[CellRuns] | None = None,
    ) -> "Table":
        """Name a table after its comparison, and drop its empty sections. `shown` are its cells, unless it has all."""
        conditions = comparison.conditions_of(comparison.cells.values() if shown is None else shown)
        filled = [section for section in sections if section.rows]
        return cls(f"{kind}-{comparison.name}", title, caption, columns, filled, notes, conditions)

    @property
    def full_caption(self) -> str:
        return f"{self.caption} {self.conditions}".strip()

    @property
    def rows(self) -> list[Row]:
        return [row for section in self.sections for row in section.rows]

    @property
    def is_empty(self) -> bool:
        return all(row.is_empty for row in self.rows)

    @property
    def as_shown(self) -> Sequence["Table"]:
        return self.on_page or [self]

    def groups(self) -> list[tuple[str, range]]:
        """The heading and the indices of each group of adjacent columns."""
        starts = [n for n, column in enumerate(self.columns) if n == 0 or column.group != self.columns[n - 1].group]
        spans = map(range, starts, [*starts[1:], len(self.columns)])
        return [(self.columns[span.start].group, span) for span in spans]

    def with_rows(self, change: Callable[[Row], Row]) -> "Table":
        return replace(self, sections=[Section(each.heading, [*map(change, each.rows)]) for each in self.sections])

    def with_columns(self, indices: Sequence[int]) -> "Table":
        table = self.with_rows(lambda row: replace(row, entries=[row.entries[n] for n in indices]))
        return replace(table, columns=[self.columns[n] for n in indices])

    def split(self, fits: Callable[[list[int]], bool]) -> list["Table"]:
        """In parts whose columns fit. A group with a heading stays together, unless it does not fit alone."""
        parts: list[list[int]] = [[]]
        for name, span in self.groups():
            for index in span:
                if parts[-1] and not fits([*parts[-1], *(span if name and index == span.start else [index])]):
                    parts.append([])
                parts[-1].append(index)
        return [self.with_columns(part) for part in parts]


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
    return Entry(text, aside=few_seeds(len(values)), numbers={**numbers, "seeds": len(values)})


def mean_entry(cell: CellRuns, metric: str) -> Entry:
    """A cell's mean QWK or F1, which the page links to its runs."""
    return replace(over_seeds(cell.values(metric)), cell_id=cell.spec.cell_id, metric=metric)


def in_points(difference: Difference) -> Entry:
    return Entry.of(100 * difference.estimate, ends=[100 * end for end in difference.interval or ()], signed=True)


def few_seeds(seeds: int) -> str:
    """The mark for a number that rests on fewer than three seeds, or else nothing."""
    return f"n={seeds}" if seeds < FULL_SEEDS else ""
