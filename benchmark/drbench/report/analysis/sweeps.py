"""Finds the settings that were varied while all else stayed the same."""

from collections import defaultdict
from dataclasses import dataclass

from drbench.report.cells import Cell, Comparison, Overrides, backbone_order
from drbench.settings import Value
from drbench.suites import SWEEPS


@dataclass(frozen=True)
class Sweep:
    key: str
    backbone: str
    held: Overrides
    """The other overrides."""
    cells: list[Cell]

    def value_of(self, cell: Cell) -> Value:
        is_drawn = any(axis.key == self.key for axis in cell.spec.search_space)
        return "tuned" if is_drawn else cell.spec.settings[self.key]

    @property
    def values(self) -> list[Value]:
        return sorted(set(map(self.value_of, self.cells)), key=lambda value: (isinstance(value, str), value))


def sweeps(comparison: Comparison) -> list[Sweep]:
    found = []
    varied = {name for row in comparison.all_rows for name, _ in row.overrides}
    for key in sorted(varied, key=lambda name: ([*SWEEPS, name].index(name), name)):
        lines = defaultdict(list)
        for row in comparison.all_rows:
            held = tuple(pair for pair in row.overrides if pair[0] != key)
            for dataset in comparison.datasets:
                if (cell := comparison.cells.get((row, dataset))) and key in cell.spec.settings:
                    lines[row.backbone, held, row.method, row.version, dataset].append(cell)
        panels: dict[tuple[str, Overrides], list[Cell]] = defaultdict(list)
        for (backbone, held, *_), cells in lines.items():
            if len(cells) > 1:
                panels[backbone, held] += cells
        found += [
            Sweep(key, *panel, panels[panel]) for panel in sorted(panels, key=lambda each: backbone_order(each[0]))
        ]
    return found
