"""The plots that have a line for each row, and the colours and legends that the other figures share with them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from drbench.core.wording import count
from drbench.report.cells import CellRuns, RowKey
from drbench.report.grid import Comparison
from drbench.report.measures import is_optimistic, mean_estimate, screenings
from drbench.report.sheet import Legend, Panel, Pen, Picture, paint, slug
from drbench.report.statistics import UNSURE
from drbench.results.summary import FALSE_POSITIVE_RATES, REFERRED, SCREENED_GRADES

# Okabe and Ito's, which suit colour-blind readers. The first is the baseline's.
COLOURS = ("#000000", "#d55e00", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")
GREY = "#b0b0b0"
DASHES = ((), (4, 2), (1, 1.5), (4, 1.5, 1, 1.5))
DIAGONAL = Pen("#999999", 0.8, (1, 2), layer=1)
_CURVES = {"train_loss": "training loss", "test_qwk": "test QWK, percent", "test_f1": "test F1, percent"}
_FEWEST_IN_A_BIN = 5

About = tuple[str, str, Sequence[CellRuns]]
"""A figure's title, its caption, and the cells that it shows."""


def line_plots(comparison: Comparison, methods: Sequence[str]) -> Iterator[Picture]:
    for plot, backbone in itertools.product((_roc_curves, _reliability, _referral, _curves), comparison.backbones):
        yield from plot(comparison, [cell for cell in comparison.main_cells if cell.row.backbone == backbone], methods)


def pens_of(rows: Iterable[RowKey], methods: Sequence[str]) -> dict[RowKey, Pen]:
    """Colour the rows of those that come first in `methods`, and grey the rest. A method's rows differ in dashes."""
    rows = sorted(dict.fromkeys(rows), key=lambda row: methods.index(row.method))
    shown = [*dict.fromkeys(row.method for row in rows)][: len(COLOURS)]
    usual = {name: colour for name, colour in zip(methods, COLOURS, strict=False) if name in shown}
    spare = [colour for colour in COLOURS[::-1] if colour not in usual.values()]
    colours = usual | dict(zip((name for name in shown if name not in usual), spare, strict=False))
    dashes = {name: itertools.cycle(DASHES) for name in colours}
    grey = Pen(GREY, 0.6, layer=2)
    return {r: Pen(colours[r.method], dashes=next(dashes[r.method])) if r.method in colours else grey for r in rows}


def legend_of(pens: Mapping[str, Pen]) -> dict[str, list[Pen]]:
    grey = [pen for pen in pens.values() if pen.colour == GREY]
    named = {label: [pen] for label, pen in pens.items() if pen.colour != GREY}
    return named | ({count(len(grey), "other"): grey[:1]} if grey else {})


def dot(colour: str, verdict: str = "better", radius: float = 2.4) -> Pen:
    fill = "white" if verdict == UNSURE else colour
    return Pen(colour, 0.9, fill=fill, layer=4, dot=radius, is_square=verdict == "equivalent")


def picture_of(
    comparison: Comparison, name: Sequence[str], about: About, panels: Sequence[Panel], legend: Legend, **options: Any
) -> Picture:
    """`name` is its kind, and whatever tells it from others. Warnings are painted in, since it may lose its caption."""
    (title, caption, cells), stem = about, "-".join([name[0], comparison.name, *map(slug, name[1:])])
    warning = ", ".join(filter(None, [comparison.warning, options.pop("warning", "")]))
    sheet = paint(panels, legend, warning, **options)
    return Picture(stem, title, f"{caption} {comparison.conditions_of(cells)}", *sheet)


def trained(cells: Iterable[CellRuns]) -> list[CellRuns]:
    """Without the imported cells and the estimators, which have no training curves."""
    return [c for c in cells if not (c.spec.description.imported or "epochs" in c.spec.description.fixed_settings)]


class _Plots:
    """One backbone's lines, in a panel for each dataset and measure."""

    def __init__(self, comparison: Comparison, cells: Sequence[CellRuns], methods: Sequence[str]) -> None:
        self.pens = pens_of((cell.row for cell in cells), methods)
        self._comparison, self._panels, self._cells = comparison, dict[tuple[str, str], Panel](), list[CellRuns]()

    def panel(self, cell: CellRuns, xlabel: str, ylabel: str, detail: str = "", *, is_square: bool = False) -> Panel:
        self._cells.append(cell)
        title = self._comparison.datasets[cell.spec.dataset] + detail
        panel = self._panels.setdefault((title, ylabel), Panel(title, xlabel, ylabel))
        if is_square and not panel.marks:
            panel.draw([0, 100], [0, 100], DIAGONAL)
        return panel

    def picture(self, kind: str, title: str, caption: str, **options: Any) -> Iterator[Picture]:
        if self._cells:
            comparison, backbone = self._comparison, self._cells[0].row.backbone
            rows = [row for row in self.pens if any(cell.row == row for cell in self._cells)]
            legend = legend_of({comparison.label(row, among=rows): self.pens[row] for row in rows})
            about = f"{title}: {comparison.backbones[backbone]}", caption, self._cells
            yield picture_of(comparison, [kind, backbone], about, [*self._panels.values()], legend, **options)


def _roc_curves(comparison: Comparison, cells: Sequence[CellRuns], methods: Sequence[str]) -> Iterator[Picture]:
    retinal = [cell for cell in cells if cell.spec.dataset in comparison.retinopathy_datasets]
    for kind, unit in {"roc": "image", "roc-patients": "the worse eye"}.items():
        plots, warning = _Plots(comparison, retinal, methods), ""
        for cell, grade in itertools.product(retinal, SCREENED_GRADES):
            if not (own := screenings(cell, grade, by_patient=kind != "roc")):
                continue
            axes, pen = ("100 − specificity, percent", "sensitivity, percent"), plots.pens[cell.row]
            panel = plots.panel(cell, *axes, f", grade {grade} or more", is_square=True)
            panel.draw(100 * FALSE_POSITIVE_RATES, 100 * np.mean([each.roc for each in own], axis=0), pen)
            if pen.colour != GREY and (points := [p for each in own if (p := each.at(comparison.study.specificity))]):
                (y, *ys), specificity = (100 * np.array(mean_estimate(each)) for each in zip(*points, strict=True))
                x, *xs = 100 - specificity
                panel.draw([*xs, np.nan, x, x], [y, y, np.nan, *ys], Pen(pen.colour, 0.5))
                panel.draw([x], [y], dot(pen.colour))
            warning = "optimistic operating points" if is_optimistic(own) else warning
        where = "the test images, which is optimistic" if warning else "the validation images"
        caption = (
            "The sensitivity at each specificity, averaged over seeds and any folds. A dot is the operating point, "
            f"fixed for {comparison.study.specificity}% specificity on {where}; its cross shows the 95% intervals."
        )
        yield from plots.picture(kind, f"ROC curves by {unit}", caption, warning=warning)


def _reliability(comparison: Comparison, cells: Sequence[CellRuns], methods: Sequence[str]) -> Iterator[Picture]:
    plots = _Plots(comparison, cells := [cell for cell in cells if cell.calibrations], methods)
    for cell in cells:
        images, right, expected = np.mean([each.bins for each in cell.calibrations], axis=0).T
        full, pen = images >= _FEWEST_IN_A_BIN, plots.pens[cell.row]
        panel = plots.panel(cell, "probability of the likeliest grade, percent", "right, percent", is_square=True)
        xs, ys = (100 * each[full] / images[full] for each in (expected, right))
        panel.draw(xs, ys, pen, replace(pen, dashes=(), dot=pen.width, fill=pen.colour))
    caption = (
        "How often the likeliest grade is right, by its probability, over all seeds. Below the diagonal, a method "
        f"is too sure. Bins with fewer than {_FEWEST_IN_A_BIN} images a seed are left out."
    )
    return plots.picture("reliability", "Reliability diagram", caption)


def _referral(comparison: Comparison, cells: Sequence[CellRuns], methods: Sequence[str]) -> Iterator[Picture]:
    plots = _Plots(comparison, cells := [cell for cell in cells if cell.referrals], methods)
    for cell in cells:
        panel = plots.panel(cell, "images referred, percent", "QWK of the rest, percent")
        panel.draw(REFERRED, 100 * np.mean([each.qwk for each in cell.referrals], axis=0), plots.pens[cell.row])
    caption = (
        "QWK once each method has referred its least certain images, as the mean over seeds. Referring at random would "
        "give a flat line. QWK also rises when the middle grades are referred, and each method keeps other images."
    )
    return plots.picture("referral", "Referring the least certain images", caption)


def _curves(comparison: Comparison, cells: Sequence[CellRuns], methods: Sequence[str]) -> Iterator[Picture]:
    plots = _Plots(comparison, cells := trained(cells), methods)
    losses = [loss for cell in cells for run in cell.runs for loss in run.curves["train_loss"]]
    is_wide = bool(losses) and 0 < 30 * min(losses) < max(losses)
    for cell, (key, label) in itertools.product(cells, _CURVES.items()):
        mean, pen = np.mean([run.curves[key] for run in cell.runs], axis=0), plots.pens[cell.row]
        if key != "train_loss":
            mean = 100 * mean
        elif is_wide:
            mean, label = np.log10(mean), f"log₁₀ of the {label}"
        pen = pen if len(mean) > 1 else dot(pen.colour)
        plots.panel(cell, "epoch", label).draw(cell.runs[0].curves["epoch"], mean, pen)
    caption = "Means over seeds. Each method has its own loss, so their levels do not compare."
    return plots.picture("curves", "Training curves", caption, columns=len(_CURVES))
