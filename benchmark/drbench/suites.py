"""The runs behind each table and figure of the two papers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from drbench.settings import Value
from drbench_datasets.cards import PAPER_DATASETS


@dataclass(frozen=True)
class SuiteCell:
    method: str
    backbone: str
    settings: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True)
class Suite:
    name: str
    summary: str
    cells: tuple[SuiteCell, ...]
    datasets: tuple[str, ...] = PAPER_DATASETS

    def cells_of(self, method: str, backbones: Sequence[str]) -> list[SuiteCell]:
        """Narrowed to `backbones`, if any are given. What the suite lacks is added in the place of its like."""
        cells = [cell for cell in self.cells if cell.method == method]
        cells = cells or [replace(cell, method=method) for cell in self.cells if cell.method == self.cells[0].method]
        known = {cell.backbone for cell in self.cells}
        first = [cell for cell in cells if cell.backbone == cells[0].backbone]
        added = [replace(cell, backbone=backbone) for backbone in backbones if backbone not in known for cell in first]
        return [cell for cell in cells if not backbones or cell.backbone in backbones] + added


DEFAULT_SEEDS = "0,1,2"
DEFAULT_BASELINE = "mse"
DEFAULT_MARGIN = 1.0
"""In points: a smaller difference does not matter."""

SWEEPS: dict[str, tuple[Value, ...]] = {
    "lambda": (0.5, 1.0, 1.5, 2.0),
    "batch_size": (32, 64, 128, 256),
    "k": (15, 20, 25, 30, 35),
}

_TABLE_1 = (
    *(SuiteCell(name, "vit-b16") for name in ("mse", "corn", "poes", "gol", "ord2seq", "clipdr", "aordr", "dodr")),
    *(SuiteCell(name, "retfound") for name in ("mse", "aordr", "dodr")),
)
_TABLE_2 = tuple(
    SuiteCell(name, backbone)
    for backbone in ("vit-b16", "retfound")
    for name in ("mse", "dodr-no-dir", "dodr-no-fc", "dodr-no-msd", "dodr")
)
_FIGURE_2 = tuple(SuiteCell("dodr", "vit-b16", ((key, value),)) for key, values in SWEEPS.items() for value in values)

SUITES = {
    suite.name: suite
    for suite in (
        Suite("table1", "The D-ODR paper's comparison of methods.", _TABLE_1),
        Suite("table2", "Its ablations.", _TABLE_2),
        Suite("fig2", "Its sensitivity to lambda, batch size and k.", _FIGURE_2),
        Suite("paper", "All three, with shared cells trained once.", _TABLE_1 + _TABLE_2 + _FIGURE_2),
        Suite("stage-aware", "The second paper's pipeline.", (SuiteCell("stage-aware", "resnet50"),), ("aptos",)),
    )
}
