"""The table of the ranges of grades, and the figure of QWK against the share of referred images."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from drbench.report.grid import CellRuns, Comparison
from drbench.report.means import SPREAD_NOTE, dataset_sections, epoch_note
from drbench.report.style import add_legend, finish, fix_margins, house_style, line_styles, method_colours, panels
from drbench.report.table import Column, Entry, Picture, Table, over_seeds
from drbench.results.summary import LEVEL, REFERRED, Referral

_TABULATED = (0, 10, 20)  # percent referred


def referral_tables(comparison: Comparison) -> list[Table]:
    grades = range(max(cell.spec.description.num_grades for cell in comparison.cells.values()))

    def entries(cell: CellRuns) -> Iterator[Entry]:
        found = _referrals(cell)
        yield over_seeds([each.size for each in found], scale=1, digits=2)
        yield over_seeds([each.coverage for each in found])
        for grade in grades:
            yield over_seeds([each.coverage_by_grade[grade] for each in found if grade in each.coverage_by_grade])
        yield from (over_seeds([each.qwk[REFERRED.index(share)] for each in found]) for share in _TABULATED)

    columns = [
        Column("", "Mean size"),
        *Column.grid(["Coverage, percent"], ["All", *(f"Grade {grade}" for grade in grades)]),
        *Column.grid(["QWK after referring"], (f"{share}%" for share in _TABULATED)),
    ]
    caption = (
        f"Each range should hold the true grade for {LEVEL:.0%} of the images: how many grades it spans, and "
        "how often it does. Then the QWK of the rest, once the least certain images are referred."
    )
    source = "its validation images" if comparison.protocol.has_validation else "the other parts of the test images"
    elsewhere = ", and is not promised on other datasets, as here" if comparison.domains else ""
    notes = [
        SPREAD_NOTE,
        f"Each split is calibrated on {source}. The rate is for all grades together{elsewhere}.",
        "A method without probabilities has only its score to go by, which can cost it in size and in referral.",
        "A dash also marks a run that has no images to calibrate on, or a summary that lacks the measure.",
        epoch_note(comparison),
    ]
    sections = dataset_sections(comparison, entries)
    return [Table.of(comparison, "sets", "Ranges of grades and referral", caption, columns, sections, notes)]


def referral_pictures(comparison: Comparison, methods: Iterable[str] = ()) -> list[Picture]:
    """Draw a figure for each backbone. `methods` are those of the whole report, in which each keeps its colour."""
    shown = [cell for cell in comparison.main_cells if _referrals(cell)]
    by_backbone = ([cell for cell in shown if cell.row.backbone == backbone] for backbone in comparison.backbones)
    with house_style():
        return [_curves(comparison, cells, methods) for cells in by_backbone if cells]


def _curves(comparison: Comparison, cells: list[CellRuns], methods: Iterable[str]) -> Picture:
    backbone, datasets = cells[0].row.backbone, comparison.datasets_of(cells)
    styles = line_styles(comparison, backbone, method_colours([*methods, *(row.method for row in comparison.rows)]))
    figure, axes = panels(math.ceil(len(datasets) / 2), min(2, len(datasets)), (3.2, 2.9))
    for axis in axes.flat[len(datasets) :]:
        axis.set_axis_off()
    for (name, title), axis in zip(datasets.items(), axes.flat, strict=False):
        for cell in (cell for cell in cells if cell.spec.dataset == name):
            axis.plot(REFERRED, 100 * np.mean([each.qwk for each in _referrals(cell)], axis=0), **styles[cell.row])
        axis.set(title=title, xlabel="images referred, percent", ylabel="QWK of the rest, percent")
    fix_margins(figure, axes, add_legend(figure, {comparison.label(each.row): styles[each.row] for each in cells}))
    caption = (
        "QWK once each method has referred its least certain images, as the mean over seeds. Referring at random would "
        "give a flat line. QWK also rises when the middle grades are referred, and each method keeps other images."
    )
    title = f"Referring the least certain images: {comparison.backbones[backbone]}"
    return finish(figure, comparison, ["referral", backbone], title, caption, cells)


def _referrals(cell: CellRuns) -> list[Referral]:
    return [run.referral for run in cell.evidence if run.referral]
