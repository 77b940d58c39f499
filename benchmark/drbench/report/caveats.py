"""What a reader must know of the runs that a table leaves out, marks or shows twice."""

from collections.abc import Iterable

from drbench.report.cells import ABLATIONS, Cell, Comparison


def caveats(comparison: Comparison) -> list[str]:
    cells = comparison.cells.values()
    sentences = {
        "Runs with another version of the code, weights or data are left out for {}.": comparison.superseded,
        "A row marked other version has other code than was last asked for: {}.": [
            cell for cell in cells if cell.is_other_version
        ],
        "The data or weights have changed, but no newer run has finished, for {}.": comparison.outdated,
        "A --set has undone the ablation, so that it equals D-ODR, for {}.": [
            cell for cell in cells if cell.spec.method in ABLATIONS and _has_twin(cell, cells)
        ],
    }
    return [sentence.format(_named(found)) for sentence, found in sentences.items() if found]


def _has_twin(ablation: Cell, cells: Iterable[Cell]) -> bool:
    spec = ablation.spec
    whole = (cell.spec for cell in cells if cell.spec.method == "dodr")
    return any(
        (each.backbone, each.dataset, each.settings) == (spec.backbone, spec.dataset, spec.settings) for each in whole
    )


def _named(cells: Iterable[Cell]) -> str:
    return ", ".join(sorted({f"{cell.spec.method} on {cell.spec.description.dataset_title}" for cell in cells}))
