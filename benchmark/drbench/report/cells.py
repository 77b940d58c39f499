"""Groups finished runs into cells, whose runs differ in seed alone."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from drbench.selection import Rule
from drbench.settings import Value
from drbench.spec import RunSpec
from drbench.tracking import FinishedRun

Overrides = tuple[tuple[str, Value], ...]


@dataclass(frozen=True)
class RowKey:
    method: str
    backbone: str
    overrides: Overrides = ()


@dataclass(frozen=True)
class Cell:
    runs: tuple[FinishedRun, ...]
    """In the order of their seeds."""

    @property
    def spec(self) -> RunSpec:
        return self.runs[0].spec

    @property
    def row(self) -> RowKey:
        spec = self.spec
        return RowKey(spec.method, spec.backbone, tuple(sorted(spec.description.overrides.items())))

    def summary(self, metric: str, rule: Rule) -> tuple[float, float | None]:
        """The mean over seeds, and the sample standard deviation if there are several."""
        values = [run.chosen(metric, rule) for run in self.runs]
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


@dataclass(frozen=True)
class Comparison:
    """The cells that may share a table."""

    profile: str
    protocol: str
    cells: list[Cell]
    superseded: list[Cell]
    """Older generations of the cells, from before a method, its weights or the data changed."""

    @property
    def name(self) -> str:
        return self.profile if self.protocol == "paper" else f"{self.profile}-{self.protocol}"


def compare(runs: Iterable[FinishedRun]) -> list[Comparison]:
    by_cell = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.spec.cell_id, run.spec.seed)):
        by_cell[run.spec.cell_id].append(run)
    by_setting = defaultdict(list)
    for cell in map(Cell, map(tuple, by_cell.values())):
        by_setting[cell.spec.profile, cell.spec.protocol].append(cell)
    return [Comparison(*setting, *_newest(cells)) for setting, cells in sorted(by_setting.items())]


def _newest(cells: Sequence[Cell]) -> tuple[list[Cell], list[Cell]]:
    by_age = sorted(cells, key=lambda cell: max(run.ended for run in cell.runs))
    newest = {(cell.row, cell.spec.dataset): cell for cell in by_age}
    return list(newest.values()), [cell for cell in by_age if newest[cell.row, cell.spec.dataset] is not cell]
