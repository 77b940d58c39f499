"""Draws the figures of one comparison."""

import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from drbench.core.fits import Rule
from drbench.core.settings import show
from drbench.core.wording import in_words, over_datasets
from drbench.report.differences import MARKS, baseline_title, marks_in_words, shows_shared
from drbench.report.grid import METRICS, CellRuns, Comparison, RowKey
from drbench.report.means import Sweep
from drbench.report.measures import calibrations, is_optimistic, mean_estimate, screenings
from drbench.report.paper import featured_methods
from drbench.report.ranks import RANKS_NOTE, has_tested_ranks, letter_of, ranking, ranks_caption
from drbench.report.referral import referral_pictures
from drbench.report.style import (
    add_legend,
    finish,
    fix_margins,
    house_style,
    line_styles,
    method_colours,
    panels,
    png_of,
    row_panels,
)
from drbench.report.table import Picture
from drbench.report.verdicts import SHARED, UNSURE, Judgement, SweepTests, Verdicts
from drbench.results.folder import RunFolder
from drbench.results.store import Store
from drbench.results.summary import FALSE_POSITIVE_RATES, SCREENED_GRADES, Estimate, Evidence

_CURVES = {"train_loss": "training loss", "test_qwk": "QWK, test images", "test_f1": "F1, test images"}
_MAX_ANNOTATED_GRADES = 8
_PANEL, _MATRIX = (2.3, 2.5), 1.85  # inches
_SWEEPS_A_FIGURE = 4
_SYMBOLS = {"lambda": "λ", "batch_size": "batch size"}
_LINES = {"qwk": {"linestyle": "-", "marker": "o"}, "f1": {"linestyle": "--", "marker": "s"}}
_UMAP_NEIGHBOURS = 15
_MAX_FEATURED = 3
_FEWEST_RANKED = 3
_SQUARE_PANEL = (3.2, 2.9)  # inches
_TICKS = (0, 25, 50, 75, 100)
_FEWEST_IN_A_BIN = 5


def draw(verdicts: Verdicts, methods: Sequence[str], no_umap: str) -> list[Picture]:
    """Draw every figure. `methods` are those of the whole report, in which each keeps its colour."""
    comparison, colours = verdicts.comparison, method_colours(methods)
    with house_style():
        return [
            *intervals(verdicts, colours),
            *ranks(verdicts, colours),
            *sensitivity(verdicts, colours),
            *representations(verdicts, colours, no_umap),
            *roc_curves(comparison, colours, by_patient=False),
            *roc_curves(comparison, colours, by_patient=True),
            *reliability_diagrams(comparison, colours),
            *referral_pictures(comparison, methods),
            *confusion_matrices(comparison, colours),
            *training_curves(comparison, colours),
        ]


def intervals(verdicts: Verdicts, colours: Mapping[str, str]) -> Iterator[Picture]:
    """Each row's difference from the baseline, with its interval and verdict."""
    if not verdicts.contrasts:
        return
    comparison, titles, labels = verdicts.comparison, verdicts.averaged_titles, []
    for contrast in verdicts.contrasts:
        label = comparison.label(contrast.row)
        if len(contrast.averaged) < len(titles):
            label += f", {in_words([comparison.datasets[name] for name in contrast.averaged])} only"
        labels.append(f"{label} ({contrast.inequality})" if contrast.inequality else label)
    caption = (
        f"Paired differences {over_datasets(titles)}, with uncorrected 95% intervals. A filled circle is better or "
        "worse after the correction for these rows, and a square is equivalent; for an open circle we cannot tell."
    )
    if shows_shared(comparison) and any((None, SHARED + "qwk") in each.judgements for each in verdicts.contrasts):
        caption += " The grey line below each is the same difference with both rows read by the same decoder."
    wide, narrow = (_intervals(verdicts, labels, colours, is_narrow=each) for each in (False, True))
    picture = finish(wide, comparison, ["differences"], "Differences from the baseline", caption, verdicts.cells)
    yield replace(picture, narrow_png=png_of(narrow, comparison.warning))


def ranks(verdicts: Verdicts, colours: Mapping[str, str]) -> Iterator[Picture]:
    """Each row's rank with its interval, and in QWK the groups that cannot be told apart."""
    comparison, by_qwk = verdicts.comparison, ranking(verdicts, "qwk")
    if len(by_qwk) < _FEWEST_RANKED or not has_tested_ranks(verdicts):
        return
    figure, axes = row_panels([comparison.label(row) for row in by_qwk], len(METRICS))
    positions, own_colours = range(len(by_qwk)), [colours[row.method] for row in by_qwk]
    for (metric, name), axis in zip(METRICS.items(), axes, strict=True):
        found = list(map(ranking(verdicts, metric).__getitem__, by_qwk))
        axis.hlines(positions, *zip(*(each.interval for each in found), strict=True), own_colours)
        axis.scatter([each.rank for each in found], positions, 25, own_colours, zorder=3)
        axis.set(xlabel=f"rank in {name}", xticks=range(1, len(found) + 1, math.ceil(len(found) / 7)))
        axis.set_xlim(0.5, len(found) + 0.5)
    groups, step = 1 + max(each.groups[-1] for each in by_qwk.values()), len(by_qwk) / 18
    for group in range(groups):
        members = [position for position, each in enumerate(by_qwk.values()) if group in each.groups]
        x = len(by_qwk) + step * (group + 2)
        axes[0].vlines(x, members[0] - 0.3, members[-1] + 0.3, "#777777", linewidth=2.5)
        axes[0].text(x, -0.55, letter_of(group), ha="center", va="bottom", fontsize="small")
    axes[0].set_xlim(0.5, len(by_qwk) + step * (groups + 2))
    caption = f"{ranks_caption(verdicts)} {RANKS_NOTE} The grey bars are the groups in QWK."
    yield finish(figure, comparison, ["ranks"], "Ranks and their intervals", caption, comparison.cells_of(by_qwk))


def sensitivity(verdicts: Verdicts, colours: Mapping[str, str]) -> Iterator[Picture]:
    """Figure 2: QWK and F1 against the values of each swept setting, with each value's verdict against the default."""
    comparison, found = verdicts.comparison, verdicts.settings
    for start in range(0, len(found), _SWEEPS_A_FIGURE):
        shown = found[start : start + _SWEEPS_A_FIGURE]
        cells = [cell for tests in shown for cell in tests.sweep.cells]
        datasets = comparison.datasets_of(cells)
        figure, axes = panels(len(datasets), len(shown), sharey="row")
        for dataset, row in zip(datasets, axes, strict=True):
            for tests, axis in zip(shown, row, strict=True):
                _draw_sweep(axis, comparison, tests.sweep, dataset, colours)
                _mark_sweep(axis, comparison, tests, dataset, colours)
            row[0].set_ylabel("percent")
        methods = {comparison.method_titles[cell.row.method]: {"color": colours[cell.row.method]} for cell in cells}
        add_legend(figure, {**methods, **{METRICS[key]: {"color": "grey", **line} for key, line in _LINES.items()}})
        caption = "Means over seeds, with ± one standard deviation shaded."
        if any(tests.between_values for tests in shown):
            caption += f" Against the unmarked value, corrected within each panel: {marks_in_words(comparison)}."
        name = ["figure2", str(start // _SWEEPS_A_FIGURE + 1)] if start else ["figure2"]
        yield finish(figure, comparison, name, "Figure 2: sensitivity", caption, cells)


def representations(verdicts: Verdicts, colours: Mapping[str, str], no_umap: str) -> Iterator[Picture]:
    """Figure 3: the features and the scores of the baseline and others. `no_umap` is any reason to leave UMAP out."""
    comparison, methods = verdicts.comparison, _featured(verdicts.comparison, verdicts.baseline)
    for dataset, backbone in itertools.product(comparison.datasets, comparison.backbones):
        cells = [cell for cell in comparison.cells_on(dataset) if cell.row.backbone == backbone and cell.evidence]
        first, *others = (next((cell for cell in cells if cell.row.method == name), None) for name in methods)
        if first and any(others):
            yield _figure_3(comparison, [first, *filter(None, others)], colours, no_umap)


def roc_curves(comparison: Comparison, colours: Mapping[str, str], *, by_patient: bool) -> Iterator[Picture]:
    kind, unit = ("roc-patients", "the worse eye") if by_patient else ("roc", "image")
    retinal = [cell for cell in comparison.main_cells if cell.spec.dataset in comparison.retinopathy_datasets]
    for backbone, backbone_title in comparison.backbones.items():
        found = {
            (cell, grade): own
            for cell, grade in itertools.product(retinal, SCREENED_GRADES)
            if cell.row.backbone == backbone and (own := screenings(cell, grade, by_patient=by_patient))
        }
        if not (cells := [cell for cell, _ in found]):
            continue
        datasets, styles = list(comparison.datasets_of(cells)), line_styles(comparison, backbone, colours)
        figure, axes = panels(len(datasets), len(SCREENED_GRADES), _SQUARE_PANEL)
        for (row, column), axis in np.ndenumerate(axes):
            title = f"{comparison.datasets[datasets[row]]}, grade {SCREENED_GRADES[column]} or more"
            _frame(axis, title, "100 − specificity, percent", "sensitivity, percent")
        for (cell, grade), own in found.items():
            axis, style = axes[datasets.index(cell.spec.dataset), SCREENED_GRADES.index(grade)], styles[cell.row]
            axis.plot(100 * FALSE_POSITIVE_RATES, 100 * np.mean([each.roc for each in own], axis=0), **style)
            if points := [point for each in own if (point := each.at(comparison.study.specificity))]:
                _draw_point(axis, points, style["color"])
        fix_margins(figure, axes, add_legend(figure, {comparison.label(each.row): styles[each.row] for each in cells}))
        warning = "optimistic operating points" if any(map(is_optimistic, found.values())) else ""
        where = "the test images, which is optimistic" if warning else "the validation images"
        caption = (
            "The sensitivity at each specificity, averaged over seeds and any folds. A dot is the operating point, "
            f"fixed for {comparison.study.specificity}% specificity on {where}; its cross shows the 95% intervals."
        )
        title = f"ROC curves by {unit}: {backbone_title}"
        yield finish(figure, comparison, [kind, backbone], title, caption, cells, warning)


def reliability_diagrams(comparison: Comparison, colours: Mapping[str, str]) -> Iterator[Picture]:
    for backbone, title in comparison.backbones.items():
        cells = [cell for cell in comparison.main_cells if cell.row.backbone == backbone and calibrations(cell)]
        if not cells:
            continue
        datasets, styles = list(comparison.datasets_of(cells)), line_styles(comparison, backbone, colours)
        figure, axes = panels(math.ceil(len(datasets) / 2), min(2, len(datasets)), _SQUARE_PANEL)
        for axis in axes.flat[len(datasets) :]:
            axis.set_axis_off()
        for name, axis in zip(datasets, axes.flat, strict=False):
            _frame(axis, comparison.datasets[name], "probability of the likeliest grade, percent", "right, percent")
        for cell in cells:
            images, right, expected = np.mean([each.bins for each in calibrations(cell)], axis=0).T
            full, axis = images >= _FEWEST_IN_A_BIN, axes.flat[datasets.index(cell.spec.dataset)]
            points = (100 * each[full] / images[full] for each in (expected, right))
            axis.plot(*points, marker="o", markersize=3.5, **styles[cell.row])
        fix_margins(figure, axes, add_legend(figure, {comparison.label(each.row): styles[each.row] for each in cells}))
        caption = (
            "How often the likeliest grade is right, by its probability, over all seeds. Below the diagonal, a method "
            f"is too sure. Bins with fewer than {_FEWEST_IN_A_BIN} images a seed are left out."
        )
        yield finish(figure, comparison, ["reliability", backbone], f"Reliability diagram: {title}", caption, cells)


def confusion_matrices(comparison: Comparison, colours: Mapping[str, str]) -> Iterator[Picture]:
    for dataset, title in comparison.datasets.items():
        if not (cells := [cell for cell in comparison.cells_on(dataset) if cell.evidence]):
            continue
        columns = min(len(cells), 3 if len(cells) in (5, 6, 9) else 4)
        figure, axis = _sheet(math.ceil(len(cells) / columns), columns)
        for number, cell in enumerate(cells):
            corner = 0.55 + _PANEL[0] * (number % columns), 0.75 + _PANEL[1] * (number // columns)
            counts = np.mean([run.confusion for run in cell.evidence], axis=0)
            _draw_confusion(axis, corner, counts, colours[cell.row.method], comparison.label(cell.row))
        figure.supxlabel(f"predicted grade on {title}", fontsize="medium")
        figure.supylabel("true grade", x=0.1 / figure.get_figwidth(), fontsize="medium")
        caption = "Images, as the rounded mean over seeds; the shade is the share of the row."
        yield finish(figure, comparison, ["confusion", dataset], f"Confusion matrices: {title}", caption, cells)


def training_curves(comparison: Comparison, colours: Mapping[str, str]) -> Iterator[Picture]:
    for backbone, title in comparison.backbones.items():
        if not (cells := [cell for cell in _trained(comparison) if cell.row.backbone == backbone]):
            continue
        datasets, styles = comparison.datasets_of(cells), line_styles(comparison, backbone, colours)
        figure, axes = panels(len(datasets), len(_CURVES), (3.0, 2.4))
        for dataset, line in zip(datasets, axes, strict=True):
            for (key, label), axis in zip(_CURVES.items(), line, strict=True):
                for cell in (cell for cell in cells if cell.spec.dataset == dataset):
                    epochs, mean = cell.runs[0].curves["epoch"], np.mean([run.curves[key] for run in cell.runs], axis=0)
                    axis.plot(epochs, mean, marker="." if len(mean) == 1 else "", **styles[cell.row])
                axis.set(xlabel="epoch", ylabel=label, title=datasets[dataset])
                axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
                axis.locator_params("y", nbins=5)
            if line[0].dataLim.ymin > 0 and line[0].dataLim.ymax > 30 * line[0].dataLim.ymin:
                line[0].set_yscale("log")
                line[0].yaxis.set(major_formatter=FuncFormatter(lambda y, _: f"{y:g}"), minor_formatter=NullFormatter())
        fix_margins(figure, axes, add_legend(figure, {comparison.label(each.row): styles[each.row] for each in cells}))
        caption = "Means over seeds. Each method has its own loss, so their levels do not compare."
        yield finish(figure, comparison, ["curves", backbone], f"Training curves: {title}", caption, cells)


def _intervals(verdicts: Verdicts, labels: list[str], colours: Mapping[str, str], *, is_narrow: bool) -> Figure:
    figure, axes = row_panels(labels, len(METRICS), is_narrow=is_narrow)
    for (metric, name), axis in zip(METRICS.items(), axes, strict=True):
        axis.axvline(0, color="black", linewidth=0.8)
        for position, contrast in enumerate(verdicts.contrasts):
            lines = [
                (metric, position, colours[contrast.row.method], 5.0),
                (SHARED + metric, position + 0.35, "#999", 3),
            ]
            for key, y, colour, size in lines if shows_shared(verdicts.comparison) else lines[:1]:
                if judgement := contrast.judgements.get((None, key)):
                    _draw_interval(axis, judgement, y, colour, size)
        axis.set_xlabel(textwrap.fill(f"{name} minus {baseline_title(verdicts)}'s, in points", 40))
        axis.locator_params("x", nbins=5)
    return figure


def _draw_interval(axis: Any, judgement: Judgement, y: float, colour: str, size: float) -> None:
    estimate, verdict = judgement.difference.estimate, judgement.verdict
    low, high = judgement.difference.interval or (estimate, estimate)
    marker = {"marker": "s" if verdict == "equivalent" else "o", "markersize": size, "markevery": [1]}
    fill = "white" if verdict == UNSURE else colour
    axis.plot(100 * np.array([low, estimate, high]), [y] * 3, color=colour, linewidth=size / 4, mfc=fill, **marker)


def _mark_sweep(axis: Any, comparison: Comparison, tests: SweepTests, dataset: str, colours: Mapping[str, str]) -> None:
    methods = list(dict.fromkeys(each.row.method for each in tests.between_values))
    for each, metric in itertools.product(tests.between_values, METRICS):
        if judgement := each.judgements.get((dataset, metric)):
            mean = comparison.cells[each.row, dataset].mean(metric)
            point = tests.sweep.values.index(tests.values[each.row]), 100 * mean
            style = {"color": colours[each.row.method], "textcoords": "offset points", "va": "center"}
            axis.annotate(MARKS[judgement.verdict], point, (4 + 7 * methods.index(each.row.method), 3), **style)


def _draw_sweep(axis: Any, comparison: Comparison, sweep: Sweep, dataset: str, colours: Mapping[str, str]) -> None:
    values = sweep.values  # evenly spaced, which also suits settings that are not numbers
    for metric, line in _LINES.items():
        points = [
            {"position": values.index(sweep.value_of(cell)), "percent": 100 * value, "method": cell.row.method}
            for cell in sweep.cells
            if cell.spec.dataset == dataset
            for value in cell.values(metric)
        ]
        if points:
            options: dict[str, Any] = {"errorbar": "sd", "legend": False, "err_kws": {"linewidth": 0}, **line}
            sns.lineplot(
                pd.DataFrame(points), x="position", y="percent", hue="method", palette=dict(colours), ax=axis, **options
            )
    if axis.has_data():
        axis.set_xticks(range(len(values)), map(show, values))
    else:
        axis.set_xticks([])
        axis.text(0.5, 0.5, "not run", transform=axis.transAxes, ha="center", va="center")
    held = comparison.detail(RowKey("", sweep.backbone, sweep.held), with_backbone=False)
    title = f"{comparison.datasets[dataset]}, {comparison.backbones[sweep.backbone]}"
    axis.set(xlabel=_SYMBOLS.get(sweep.key, sweep.key) + held, ylabel="", title=title)


def _trained(comparison: Comparison) -> list[CellRuns]:
    """The main rows' cells, without the imported ones and the estimators, which have no training curves."""
    cells = ((cell, cell.spec.description) for cell in comparison.cells_of(comparison.rows))
    return [cell for cell, about in cells if not (about.imported or "epochs" in about.fixed_settings)]


def _featured(comparison: Comparison, baseline: str) -> list[str]:
    """The methods of Figure 3, the baseline first. A study of one's own features its plugins, or its last method."""
    if comparison.layout.is_fixed:
        return featured_methods(baseline)
    plugins = dict.fromkeys(cell.row.method for cell in comparison.main_cells if cell.spec.is_plugin)
    last = [cell.row.method for cell in _trained(comparison) if cell.row.method != baseline][-1:]
    return [baseline, *([name for name in plugins if name != baseline][:_MAX_FEATURED] or last)]


def _figure_3(comparison: Comparison, cells: list[CellRuns], colours: Mapping[str, str], no_umap: str) -> Picture:
    spec, dataset = cells[0].spec, comparison.datasets[cells[0].spec.dataset]
    runs = [next(run for run in cell.runs if run.evidence) for cell in cells]
    store = Store(comparison.study.results)
    mapped = [] if no_umap else [found for run in runs if (found := _features(store.folder(run.run_id)))]
    if not no_umap and len(mapped) < len(runs):
        no_umap = "the runs' features are not here"
    if not no_umap and min(len(truth) for _, truth in mapped) <= _UMAP_NEIGHBOURS:
        no_umap = "there are too few images"
    figure, axes = panels(1 if no_umap else 2, len(cells), (3.3, 2.7))
    palette = sns.color_palette("viridis", spec.description.num_grades)
    for column, (cell, run) in enumerate(zip(cells, runs, strict=True)):
        if column:
            axes[-1, column].sharey(axes[-1, 0])
        axes[0, column].set_title(textwrap.fill(f"{comparison.label(cell.row)} on {dataset}, seed {run.spec.seed}", 45))
        _draw_scores(axes[-1, column], cell.evidence[0], colours[cell.row.method])
        if not no_umap:
            features, truth = mapped[column]
            _draw_umap(axes[0, column], features, np.array(palette)[truth])
    caption = "Predicted scores by true grade: quartiles, and 5th to 95th percentiles."
    if no_umap:
        fix_margins(figure, axes)
        caption += f" The UMAP panels are left out: {no_umap}."
    else:
        add_legend(figure, {f"grade {n}": {"color": c, "marker": "o", "linestyle": ""} for n, c in enumerate(palette)})
        epoch = "" if comparison.rule is Rule.PAPER else ", at the epoch that the rule paper chose"
        images = "first fold's test images" if comparison.protocol.has_folds else "test images"
        caption = f"Above: UMAP of the features of the {images}{epoch}; distances in it mean little. Below: {caption}"
    title = f"Figure 3: {dataset}, {comparison.backbones[spec.backbone]}"
    return finish(figure, comparison, ["figure3", spec.dataset, spec.backbone], title, caption, cells)


def _features(folder: RunFolder) -> tuple[Any, Any] | None:
    """The features and true grades of the first split's images, since each fold's model has a space of its own."""
    stored = folder.predictions("truth", "split")
    try:
        features = np.load(folder.features_file)
    except (EOFError, OSError, ValueError):
        return None
    if not stored:
        return None
    first = stored["split"] == 0 if "split" in stored else slice(None)
    return features[first], stored["truth"][first]


def _draw_scores(axis: Any, run: Evidence, colour: str) -> None:
    grades = np.arange(len(run.confusion))
    axis.plot(grades, grades, color="#bbbbbb", linestyle=":", zorder=1)
    boxes = [
        dict(zip(("whislo", "q1", "med", "q3", "whishi"), each, strict=True)) for each in run.score_quantiles.values()
    ]
    axis.bxp(
        boxes,
        positions=[*run.score_quantiles],
        widths=0.55,
        showfliers=False,
        patch_artist=True,
        boxprops={"facecolor": (colour, 0.35), "edgecolor": colour},
        medianprops={"color": colour, "linewidth": 2},
        whiskerprops={"color": colour},
        capprops={"color": colour},
    )
    axis.set(xlabel="true grade", ylabel="predicted score")


def _draw_umap(axis: Any, features: Any, colours: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about optional parts, and about a fixed seed using one core
        from umap import UMAP

        points = UMAP(n_neighbors=_UMAP_NEIGHBOURS, random_state=0).fit_transform(features)
    order = np.random.RandomState(0).permutation(len(points))  # so that no grade is always on top
    size = float(np.clip(2500 / len(points), 2, 18))
    axis.scatter(*points[order].T, c=colours[order], s=size, linewidths=0, rasterized=len(points) > 1000)
    axis.set(xticks=[], yticks=[], xlabel="UMAP 1", ylabel="UMAP 2")


def _frame(axis: Any, title: str, xlabel: str, ylabel: str) -> None:
    axis.plot((0, 100), (0, 100), color="#bbbbbb", linestyle=":", zorder=1)
    axis.set(title=title, xlabel=xlabel, ylabel=ylabel, xlim=(-2, 102), ylim=(-2, 102), xticks=_TICKS, yticks=_TICKS)


def _draw_point(axis: Any, by_seed: list[tuple[Estimate, Estimate]], colour: str) -> None:
    sensitivity, specificity = (100 * np.array(mean_estimate(each)) for each in zip(*by_seed, strict=True))
    (x, left, right), (y, low, high) = 100 - specificity, sensitivity
    axis.plot([left, right, np.nan, x, x], [y, y, np.nan, low, high], color=colour, linewidth=0.6, alpha=0.6)
    axis.plot(x, y, "o", color=colour, markeredgecolor="white", zorder=3)


def _sheet(rows: int, columns: int) -> tuple[Figure, Any]:
    """One bare axis in inches from the top left. An axis for each matrix would take five times as long to lay out."""
    width, height = _PANEL[0] * columns + 0.35, _PANEL[1] * rows + 0.6
    figure = Figure((width, height))
    axis = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axis.set_axis_off()
    return figure, axis


def _draw_confusion(axis: Any, corner: Any, counts: Any, colour: str, title: str) -> None:
    size, shares = len(counts), counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    xs, ys = (start + np.linspace(0, _MATRIX, size + 1) for start in corner)
    axis.pcolormesh(xs, ys, shares, cmap=sns.blend_palette(["white", colour], as_cmap=True), vmin=0, vmax=1)
    axis.add_patch(Rectangle(corner, _MATRIX, _MATRIX, fill=False, edgecolor="#cccccc"))
    axis.text(xs.mean(), ys[0] - 0.07, textwrap.fill(title, 30), ha="center", va="bottom")
    xs, ys = (edges[:-1] + _MATRIX / size / 2 for edges in (xs, ys))
    grades = range(0, size, math.ceil(size / _MAX_ANNOTATED_GRADES))
    numbers = [(grade, (xs[grade], corner[1] + _MATRIX + 0.11), "#777777") for grade in grades]
    numbers += [(grade, (corner[0] - 0.1, ys[grade]), "#777777") for grade in grades]
    is_dark = sns.utils.relative_luminance(colour) < 0.25
    for (row, column), count in np.ndenumerate(counts) if size <= _MAX_ANNOTATED_GRADES else ():
        ink = "white" if is_dark and shares[row, column] > 0.65 else "black"
        numbers.append((round(count), (xs[column], ys[row]), ink))
    values, points, inks = zip(*numbers, strict=True)
    axis.scatter(*np.transpose(points), s=1, c=inks, linewidths=0).set_paths([*map(_outline, values)])


@cache
def _outline(number: int) -> Path:
    """A number's digits, centred and in points. Drawing hundreds of them as text takes several times as long."""
    path = TextPath((0, 0), str(number), size=7)
    return Path(path.vertices - (path.vertices[:, 0].max() / 2, 2.5), path.codes)
