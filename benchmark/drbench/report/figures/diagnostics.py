"""Confusion matrices, training curves and the differences with their intervals."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from drbench.report.analysis.contrasts import Contrast
from drbench.report.analysis.evidence import Evidence
from drbench.report.cells import METRICS, Comparison
from drbench.report.figures.style import Picture, add_legend, finish, panels, slug

_CURVES = {"train_loss": "training loss", "val_qwk": "validation QWK", "val_f1": "validation F1"}
_MAX_ANNOTATED_GRADES = 8


def confusion_matrices(comparison: Comparison, evidence: Evidence, colours: Mapping[str, str]) -> Iterator[Picture]:
    for dataset, title in comparison.datasets.items():
        if not (cells := [cell for cell in comparison.cells_on(dataset) if evidence.of(cell)]):
            continue
        columns = min(len(cells), 3 if len(cells) in (5, 6, 9) else 4)
        figure, axes = panels(math.ceil(len(cells) / columns), columns, (2.3, 2.5))
        for cell, axis in itertools.zip_longest(cells, axes.flat):
            if cell is None:
                axis.remove()
                continue
            _draw_confusion(
                axis, np.mean([run.confusion for run in evidence.of(cell)], axis=0), colours[cell.row.method]
            )
            axis.set_title(comparison.label(cell.row), wrap=True)
        figure.supxlabel(f"predicted grade on {title}", fontsize="medium")
        figure.supylabel("true grade", fontsize="medium")
        caption = f"Images, as the rounded mean over seeds; the shade is the share of the row. {comparison.conditions}"
        name = f"confusion-{comparison.name}-{slug(dataset)}"
        yield finish(figure, name, f"Confusion matrices: {title}", caption, comparison.warning)


def _draw_confusion(axis: Any, counts: Any, colour: str) -> None:
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axis.pcolormesh(shares, cmap=sns.blend_palette(["white", colour], as_cmap=True), vmin=0, vmax=1)
    grades = range(0, len(counts), math.ceil(len(counts) / _MAX_ANNOTATED_GRADES))
    axis.set(aspect=1, ylim=(len(counts), 0))
    axis.spines[:].set_visible(True)
    axis.tick_params(labelcolor="#777777", pad=0)
    for each in (axis.xaxis, axis.yaxis):
        each.set_ticks(np.add(grades, 0.5), map(str, grades))
    axis.grid(False)
    is_dark = sns.utils.relative_luminance(colour) < 0.25
    for (row, column), count in np.ndenumerate(counts) if len(counts) <= _MAX_ANNOTATED_GRADES else ():
        ink = "white" if is_dark and shares[row, column] > 0.65 else "black"
        axis.text(column + 0.5, row + 0.5, f"{count:.0f}", ha="center", va="center", color=ink, size=7, in_layout=False)


def training_curves(comparison: Comparison, colours: Mapping[str, str]) -> Iterator[Picture]:
    for backbone, backbone_title in comparison.backbones.items():
        rows = [row for row in comparison.rows if row.backbone == backbone]
        datasets = [name for name in comparison.datasets if any((row, name) in comparison.cells for row in rows)]
        styles = {}
        for method, variants in itertools.groupby(rows, lambda row: row.method):
            for row, dashes in zip(variants, itertools.cycle(["-", "--", ":", "-."])):
                styles[row] = {"color": colours[method], "linestyle": dashes, "linewidth": 1.1}
        figure, axes = panels(len(datasets), len(_CURVES), (3.0, 2.4))
        for dataset, line in zip(datasets, axes, strict=True):
            for (key, label), axis in zip(_CURVES.items(), line, strict=True):
                for row in rows:
                    if cell := comparison.cells.get((row, dataset)):
                        mean = np.mean([run.curves[key] for run in cell.runs], axis=0)
                        axis.plot(
                            cell.runs[0].curves["epoch"], mean, marker="." if len(mean) == 1 else "", **styles[row]
                        )
                axis.set(xlabel="epoch", ylabel=label, title=comparison.datasets[dataset])
                axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            if line[0].dataLim.ymin > 0 and line[0].dataLim.ymax > 30 * line[0].dataLim.ymin:
                line[0].set_yscale("log")
                line[0].yaxis.set(major_formatter=FuncFormatter(lambda y, _: f"{y:g}"), minor_formatter=NullFormatter())
        add_legend(figure, {comparison.label(row): style for row, style in styles.items()})
        caption = (
            f"Means over seeds. Each method has its own loss, so their levels do not compare. {comparison.conditions}"
        )
        name = f"curves-{comparison.name}-{slug(backbone)}"
        yield finish(figure, name, f"Training curves: {backbone_title}", caption, comparison.warning)


def intervals(comparison: Comparison, contrasts: Sequence[Contrast], colours: Mapping[str, str]) -> Iterator[Picture]:
    if not contrasts:
        return
    figure, [axes] = panels(1, len(METRICS), (3.6, 0.5 + 0.26 * len(contrasts)), sharey=True)
    baseline = comparison.method_titles[contrasts[0].baseline.method]
    for (metric, name), axis in zip(METRICS.items(), axes, strict=True):
        axis.axvline(0, color="black", linewidth=0.8)
        for position, contrast in enumerate(contrasts):
            difference, colour = contrast.overall(metric), colours[contrast.row.method]
            verdict = contrast.verdict(metric)
            fill, marker = "white" if verdict == "cannot tell" else colour, "s" if verdict == "equivalent" else "o"
            reach = 100 * difference.half_width() if difference.interval else None
            axis.errorbar(
                100 * difference.estimate, position, xerr=reach, fmt=marker, color=colour, markerfacecolor=fill
            )
        axis.set_xlabel(f"{name} minus {baseline}'s, in points")
    axes[0].set_yticks(range(len(contrasts)), [comparison.label(contrast.row) for contrast in contrasts])
    axes[0].set_ylim(len(contrasts) - 0.5, -0.5)
    caption = (
        "Averaged over the datasets, with uncorrected 95% intervals. A filled circle is better or worse after Holm's "
        f"correction, and a square is equivalent; for an open circle we cannot tell. {comparison.conditions}"
    )
    yield finish(figure, f"differences-{comparison.name}", "Differences from the baseline", caption, comparison.warning)
