"""Signs that a row lost to its recipe and not to its idea: its fits ended too early, or a linear model beats it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from drbench.core.fits import Rule
from drbench.core.spec import SHARED_KEYS
from drbench.report.cells import CellRuns, RowKey
from drbench.report.grid import Comparison
from drbench.report.means import a_few, listing

FLOORS = ("ridge", "logistic")
_LAST_SHARE = 0.1  # of the epochs. Under a falling learning rate the last few are alike, and a tie goes to the first.


@dataclass(frozen=True)
class Handicap:
    row: RowKey
    dataset: str
    label: str
    sign: str


def handicaps_in(comparison: Comparison) -> Iterator[Handicap]:
    cells = list(comparison.cells.values())
    floors = [cell for cell in cells if cell.spec.method in FLOORS and not cell.spec.is_plugin]
    for cell in (cell for cell in cells if cell not in floors):
        spec, label, epochs = cell.spec, comparison.label(cell.row), cell.spec.recipe.epochs
        if comparison.rule is not Rule.LAST and epochs > 1 and "epochs" not in spec.description.fixed_settings:
            late = sum(epoch > (1 - _LAST_SHARE) * epochs for epoch in cell.values("epoch"))
            if 2 * late > len(cell.runs):
                yield Handicap(cell.row, spec.dataset, label, "was still improving at its last epochs")
        gaps = (100 * (floor.mean("qwk") - cell.mean("qwk")) for floor in floors if _is_floor_of(floor, cell))
        if max(gaps, default=0) > comparison.study.margin:
            yield Handicap(cell.row, spec.dataset, label, "trails the floor")


def handicap_notes(handicaps: Collection[Handicap]) -> list[str]:
    labels = {each.sign: dict.fromkeys(own.label for own in handicaps if own.sign == each.sign) for each in handicaps}
    sentence = (
        "Handicap: on some dataset, a row may have had no fair chance. {}. Before you blame its method, give all rows "
        "more epochs, or --tune. The column handicaps of comparisons.csv names each case."
    )
    return listing(sentence, (f"It {sign}: {a_few([*own])}" for sign, own in labels.items()), ". ")


def _is_floor_of(floor: CellRuns, cell: CellRuns) -> bool:
    """Whether it had the same backbone, images and labels."""
    ours, theirs = floor.spec, cell.spec
    keys = (key for key in SHARED_KEYS if key not in ours.description.fixed_settings)
    has_same_inputs = (ours.backbone, ours.dataset, floor.left_out) == (theirs.backbone, theirs.dataset, cell.left_out)
    return has_same_inputs and all(ours.settings.get(key) == theirs.settings.get(key) for key in keys)
