"""A table as plain text and numbers, before it is given a format."""

from dataclasses import dataclass

METRICS = {"qwk": "QWK", "f1": "F1"}
FULL_SEEDS = 3


@dataclass(frozen=True)
class Figure:
    """In percent."""

    mean: float
    deviation: float | None
    seeds: int
    best: bool = False

    @property
    def shortfall(self) -> str:
        return f"n={self.seeds}" if self.seeds < FULL_SEEDS else ""


@dataclass(frozen=True)
class Row:
    title: str
    mark: str
    """† or ‡, for the paper's backbones."""
    detail: str
    """What else sets the row apart."""
    figures: tuple[Figure | None, ...]
    """One for each metric of each dataset."""

    @property
    def label(self) -> str:
        return f"{self.title}{self.mark} ({self.detail})" if self.detail else self.title + self.mark


@dataclass(frozen=True)
class Section:
    heading: str
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Table:
    name: str
    """Also its file's name."""
    number: int
    caption: str
    datasets: tuple[str, ...]
    sections: tuple[Section, ...]
    notes: tuple[str, ...]
