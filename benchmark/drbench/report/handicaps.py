"""Signs that a row lost to its recipe and not to its idea: its fits ended too early, or a linear model beats it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from drbench.core.fits import Rule
from drbench.core.spec import SHARED_KEYS
from drbench.core.wording import in_words
from drbench.report.grid import CellRuns, Comparison, RowKey
from drbench.report.table import number

FLOORS = ("ridge", "logistic")
_LAST_SHARE = 0.1  # of the epochs. Under a falling learning rate the last few are alike, and a tie goes to the first.


@dataclass(frozen=True)
class Handicap:
    row: RowKey
    dataset: str
    sign: str
    """A clause that names the row."""
    detail: str
    """The dataset, and the size."""


def handicaps_in(comparison: Comparison) -> list[Handicap]:
    cells = list(comparison.cells.values())
    floors = [cell for cell in cells if cell.spec.method in FLOORS and not cell.spec.is_plugin]
    return [each for cell in cells if cell not in floors for each in _handicaps_of(cell, floors, comparison)]


def in_brief(handicaps: Iterable[Handicap]) -> str:
    return "; ".join(dict.fromkeys(each.sign for each in handicaps))


def handicap_notes(handicaps: Iterable[Handicap]) -> list[str]:
    details = defaultdict(list)
    for each in dict.fromkeys(handicaps):
        details[each.sign].append(each.detail)
    cases = "; ".join(f"{sign} {in_words(own)}" for sign, own in details.items())
    remedy = "Before you blame the method, give all rows more epochs, or --tune."
    return [f"Some fits may have had no fair chance: {cases}. {remedy}"] if cases else []


def _handicaps_of(cell: CellRuns, floors: Iterable[CellRuns], comparison: Comparison) -> Iterator[Handicap]:
    spec, label, where = cell.spec, comparison.label(cell.row), f"on {comparison.datasets[cell.spec.dataset]}"
    epochs = spec.recipe.epochs
    if comparison.rule is not Rule.LAST and epochs > 1 and "epochs" not in spec.description.fixed_settings:
        late = sum(epoch > (1 - _LAST_SHARE) * epochs for epoch in cell.values("epoch"))
        if 2 * late > len(cell.runs):
            yield Handicap(cell.row, spec.dataset, f"{label} was still improving at its last epochs", where)
    floor = max((each for each in floors if _is_floor_of(each, cell)), key=lambda each: each.mean("qwk"), default=None)
    if floor and (gap := 100 * (floor.mean("qwk") - cell.mean("qwk"))) > comparison.study.margin:
        detail = f"{where} ({comparison.label(floor.row)}, by {number(gap)} points of QWK)"
        yield Handicap(cell.row, spec.dataset, f"{label} trails the floor", detail)


def _is_floor_of(floor: CellRuns, cell: CellRuns) -> bool:
    """Whether it had the same backbone, images and labels."""
    ours, theirs = floor.spec, cell.spec
    keys = (key for key in SHARED_KEYS if key not in ours.description.fixed_settings)
    has_same_inputs = (ours.backbone, ours.dataset, floor.left_out) == (theirs.backbone, theirs.dataset, cell.left_out)
    return has_same_inputs and all(ours.settings.get(key) == theirs.settings.get(key) for key in keys)
