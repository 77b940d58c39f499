"""Draws the figures of one comparison."""

import itertools
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from drbench.core.fits import Rule
from drbench.core.settings import show
from drbench.core.wording import in_words, over_datasets
from drbench.report import plots
from drbench.report.cells import METRICS, SHARED, CellRuns, RowKey
from drbench.report.differences import MARKS, baseline_title, marks_in_words, shows_shared
from drbench.report.effects import EFFECTS_CAPTION, Effect
from drbench.report.grid import Comparison
from drbench.report.plots import COLOURS, DASHES, DIAGONAL, About, dot, legend_of, pens_of, picture_of
from drbench.report.ranks import RANKS_NOTE, ranking, ranks_caption, tested_pairs
from drbench.report.sheet import LINE, WIDTH, Label, Panel, Pen, Picture, limits
from drbench.report.statistics import UNSURE, Judgement
from drbench.report.verdicts import SweepTests, Verdicts, averaged_titles, cells_in
from drbench.results.folder import RunFolder
from drbench.results.store import Store
from drbench.results.summary import Evidence

_SHADES = [*map(to_hex, colormaps["Blues"](np.linspace(0, 0.9, 11)))]
_SYMBOLS = {"lambda": "λ", "batch_size": "batch size"}
_MAX_ANNOTATED_GRADES, _MAX_FEATURED, _FEWEST_RANKED = 8, 3, 3
_MOST_COLUMNS, _UMAP_NEIGHBOURS, _LABEL_LETTERS = 4, 15, 24

_Line = tuple[str, str, Mapping[str, Judgement]]
"""A label, a colour, and the tests by metric."""


def draw(verdicts: Verdicts, effects: Sequence[Effect], no_umap: str) -> list[Picture]:
    """Draw every figure. `no_umap` is any reason to leave UMAP out."""
    comparison, methods = verdicts.comparison, _by_interest(verdicts)
    pictures = [*intervals(verdicts, methods), *what_matters(comparison, effects), *ranks(verdicts, methods)]
    pictures += [*sensitivity(verdicts, methods), *representations(verdicts, methods, no_umap)]
    return [*pictures, *plots.line_plots(comparison, methods), *confusion_matrices(comparison)]


def intervals(verdicts: Verdicts, methods: Sequence[str]) -> Iterator[Picture]:
    """Each row's difference from the baseline, with its interval and verdict."""
    comparison, titles, lines = verdicts.comparison, averaged_titles(verdicts.comparison, verdicts.contrasts), []
    pens = pens_of(comparison.all_rows, methods)
    for each in sorted(verdicts.contrasts, key=lambda each: -each.judgements[None, "qwk"].difference.estimate):
        label = comparison.label(each.row, among=[RowKey("", comparison.main_backbone)])
        if len(each.averaged) < len(titles):
            label += f", {in_words([comparison.datasets[name] for name in each.averaged])} only"
        keys = (key for name, key in each.judgements if not name and (key in METRICS or shows_shared(comparison)))
        label += f" ({each.inequality})" if each.inequality else ""
        lines.append((label, pens[each.row].colour, {key: each.judgements[None, key] for key in keys}))
    if lines:
        caption = f"Paired differences {over_datasets(titles)}, with uncorrected 95% intervals and corrected verdicts."
        about = "Differences from the baseline", caption, cells_in(comparison, verdicts.contrasts)
        yield _forest(comparison, "differences", about, lines, f"minus {baseline_title(verdicts)}'s, in points")


def what_matters(comparison: Comparison, effects: Sequence[Effect]) -> Iterator[Picture]:
    if effects:
        about = "What matters", EFFECTS_CAPTION, [cell for each in effects for cell in each.cells]
        lines = [(each.label, COLOURS[2], each.judgements) for each in effects]
        yield _forest(comparison, "effects", about, lines, "gained, in points")


def ranks(verdicts: Verdicts, methods: Sequence[str]) -> Iterator[Picture]:
    """Each row's rank with its interval, and the groups that cannot be told apart."""
    comparison, rows = verdicts.comparison, [*ranking(verdicts, "qwk")]
    if len(rows) < _FEWEST_RANKED or not tested_pairs(verdicts):
        return
    panels, places, height = _row_panels([comparison.label(row, among=rows) for row in rows], "rank")
    pens = pens_of(comparison.all_rows, methods)
    for metric, panel in panels.items():
        for row, each in ranking(verdicts, metric).items():
            colour, y = pens[row].colour, places[rows.index(row)]
            panel.draw(each.interval, [y, y], Pen(colour))
            panel.draw([each.rank], [y], dot(colour))
            panel.draw([len(rows) + 0.6], [y], Label(each.groups, (0, 0.5)))
        panel.xticks = {rank: str(rank) for rank in range(1, len(rows) + 1, math.ceil(len(rows) / 6))}
        panel.xlim = 0.5, 1.3 * len(rows) + 0.5
    caption = f"{ranks_caption(verdicts)} {RANKS_NOTE} The letters are the groups."
    about = "Ranks and their intervals", caption, comparison.cells_of(rows)
    yield picture_of(comparison, ["ranks"], about, [*panels.values()], {}, size=(WIDTH, height))


def sensitivity(verdicts: Verdicts, methods: Sequence[str]) -> Iterator[Picture]:
    """Figure 2: QWK and F1 against the values of each swept setting, with each value's verdict against the default."""
    comparison, found, panels = verdicts.comparison, verdicts.settings, []
    cells = [cell for tests in found for cell in tests.sweep.cells]
    pens = {row.method: pen for row, pen in pens_of((RowKey(c.row.method, "") for c in cells), methods).items()}
    for dataset in comparison.datasets_of(cells):
        own = [_sweep_panel(comparison, tests, dataset, pens) for tests in found]
        panels += [replace(each, ylim=limits(own, 1)) for each in own]
    legend = legend_of({comparison.method_titles[name]: pen for name, pen in pens.items()})
    legend |= {title: [Pen("#777777", dashes=dash)] for title, dash in zip(METRICS.values(), DASHES, strict=False)}
    caption = f"Against the unmarked value, corrected within each panel: {marks_in_words(comparison)}."
    about = "Figure 2: sensitivity", f"Means over seeds, with ± one standard deviation shaded. {caption}", cells
    if panels:
        yield picture_of(comparison, ["figure2"], about, panels, legend, columns=min(len(found), _MOST_COLUMNS))


def representations(verdicts: Verdicts, methods: Sequence[str], no_umap: str) -> Iterator[Picture]:
    """Figure 3: the features and the scores of the baseline, beside D-ODR or a study's plugins or last method."""
    comparison, baseline = verdicts.comparison, verdicts.baseline
    rivals = [cell for cell in comparison.main_cells if cell.row.method != baseline]
    plugins = [*dict.fromkeys(cell.row.method for cell in rivals if cell.spec.is_plugin)]
    trained = [cell.row.method for cell in plots.trained(comparison.cells_of(comparison.rows))]
    featured = [baseline, *(plugins[:_MAX_FEATURED] or [name for name in trained if name != baseline][-1:])]
    if comparison.layout.is_fixed:
        featured = ["mse" if baseline == "dodr" else baseline, "dodr"]
    for dataset, backbone in itertools.product(comparison.datasets, comparison.backbones):
        cells = [cell for cell in comparison.cells_on(dataset) if cell.row.backbone == backbone and cell.evidence]
        first, *others = (next((cell for cell in cells if cell.row.method == name), None) for name in featured)
        if first and any(others):
            yield _figure_3(comparison, [first, *filter(None, others)], methods, no_umap)


def confusion_matrices(comparison: Comparison) -> Iterator[Picture]:
    for dataset, title in comparison.datasets.items():
        if cells := [cell for cell in comparison.cells_on(dataset) if cell.evidence]:
            panels = [_matrix(comparison.label(c.row), np.mean([e.confusion for e in c.evidence], 0)) for c in cells]
            caption = "Images, as the rounded mean over seeds; the shade is the share of the row."
            name, about = ["confusion", dataset], (f"Confusion matrices: {title}", caption, cells)
            columns = 3 if len(cells) in (5, 6, 9) else _MOST_COLUMNS
            yield picture_of(comparison, name, about, panels, {}, columns=columns, size=(WIDTH / 2, 85))


def _by_interest(verdicts: Verdicts) -> list[str]:
    """The methods in the order in which they get colours: the baseline, the user's own, and then the leaders."""
    cells = verdicts.comparison.cells_of(verdicts.comparison.all_rows)
    own = [*(each.row for each in verdicts.against_rivals), *(cell.row for cell in cells if cell.spec.is_plugin)]
    rows = [*own, *ranking(verdicts, "qwk"), *(cell.row for cell in cells)]
    return [*dict.fromkeys([verdicts.baseline, *(row.method for row in rows)])]


def _row_panels(labels: Sequence[str], xlabel: str) -> tuple[dict[str, Panel], list[float], float]:
    """A panel for each metric with a line for each label, the lines' places, and the height that they need."""
    texts = [textwrap.fill(label, _LABEL_LETTERS) for label in labels]
    heights = np.array([max(18, LINE * len(text.splitlines()) + 3) for text in texts])
    ticks, height = dict(zip(heights.cumsum() - heights / 2, texts, strict=True)), heights.sum() + 2
    panels = {key: Panel("", f"{title} {xlabel}", ylim=(height, 0), yticks=ticks) for key, title in METRICS.items()}
    return panels, [*ticks], height


def _forest(comparison: Comparison, kind: str, about: About, lines: Sequence[_Line], unit: str) -> Picture:
    panels, places, height = _row_panels([label for label, *_ in lines], unit)
    legend = {text: [dot("#555555", text.split(" or ")[0])] for text in ("better or worse", "equivalent", UNSURE)}
    for metric, panel in panels.items():
        panel.draw([0, 0], panel.ylim, Pen(width=0.7, layer=2))
        for (y, (_, colour, tests)), prefix in itertools.product(zip(places, lines, strict=True), ("", SHARED)):
            if judgement := tests.get(prefix + metric):
                found, at, width = judgement.difference, y + 6 * bool(prefix), 0.5 if prefix else 1.3
                panel.draw(100 * np.array(found.interval or [found.estimate] * 2), [at, at], Pen(colour, width))
                panel.draw([100 * found.estimate], [at], dot(colour, judgement.verdict, 1.2 + width))
                legend |= {"below: both with the same decoder": [Pen("#555555", width)]} if prefix else {}
    return picture_of(comparison, [kind], about, [*panels.values()], legend, size=(WIDTH, height))


def _sweep_panel(comparison: Comparison, tests: SweepTests, dataset: str, pens: Mapping[str, Pen]) -> Panel:
    sweep, values = tests.sweep, tests.sweep.values  # evenly spaced, which also suits settings that are not numbers
    held = comparison.detail(RowKey("", sweep.backbone, sweep.held), with_backbone=False)
    lines: dict[tuple[str, str], dict[int, CellRuns]] = defaultdict(dict)
    for cell in (cell for cell in sweep.cells if cell.spec.dataset == dataset):
        lines[cell.row.method, cell.row.version][values.index(sweep.value_of(cell))] = cell
    title = f"{comparison.datasets[dataset]}, {comparison.backbones[sweep.backbone]}{'' if lines else ': not run'}"
    panel = Panel(title, _SYMBOLS.get(sweep.key, sweep.key) + held, "percent", xlim=(-0.3, len(values) - 0.4))
    panel.xticks, contrasts = dict(enumerate(map(show, values))), {each.row: each for each in tests.between_values}
    for (key, line), (metric, dashes) in itertools.product(lines.items(), zip(METRICS, DASHES, strict=False)):
        xs, pen, number = sorted(line), replace(pens[key[0]], dashes=dashes), [*lines].index(key)
        seeds = [100 * np.array(line[x].values(metric)) for x in xs]
        means, spreads = np.array([(own.mean(), own.std(ddof=len(own) > 1)) for own in seeds]).T
        band = Pen(width=0, fill=f"{pen.colour}28", layer=1)
        panel.draw([*xs, *xs[::-1]], [*(means - spreads), *(means + spreads)[::-1]], band)
        panel.draw(xs, means, pen, dot(pen.colour, radius=1.6))
        for x, mean in zip(xs, means, strict=True):
            if (each := contrasts.get(line[x].row)) and (judgement := each.judgements.get((dataset, metric))):
                mark = Label(MARKS[judgement.verdict], (0, 0.8), pen.colour)
                panel.draw([x + len(values) * (0.015 + 0.03 * number)], [mean], mark)
    return panel


def _figure_3(comparison: Comparison, cells: list[CellRuns], methods: Sequence[str], no_umap: str) -> Picture:
    spec, dataset = cells[0].spec, comparison.datasets[cells[0].spec.dataset]
    runs = [next(run for run in cell.runs if run.evidence) for cell in cells]
    store, pens = Store(comparison.study.results), pens_of((cell.row for cell in cells), methods)
    mapped = [] if no_umap else [found for run in runs if (found := _features(store.folder(run.run_id)))]
    if not no_umap and len(mapped) < len(runs):
        no_umap = "the runs' features are not here"
    if not no_umap and min(len(truth) for _, truth in mapped) <= _UMAP_NEIGHBOURS:
        no_umap = "there are too few images"
    titles = [f"{comparison.label(c.row)} on {dataset}, seed {min(c.evidence_by_seed)}" for c in cells]
    panels = [_scores(title, c.evidence[0], pens[c.row].colour) for title, c in zip(titles, cells, strict=True)]
    panels, legend = [replace(each, ylim=limits(panels, 1)) for each in panels], {}
    caption = "Predicted scores by true grade: quartiles, and 5th to 95th percentiles."
    if no_umap:
        caption += f" The UMAP panels are left out: {no_umap}."
    else:
        colours = [*map(to_hex, colormaps["viridis"](np.linspace(0, 0.95, spec.description.num_grades)))]
        panels[:0] = (_umap(title, *own, colours) for title, own in zip(titles, mapped, strict=True))
        legend = {f"grade {grade}": [dot(colour)] for grade, colour in enumerate(colours)}
        epoch = "" if comparison.rule is Rule.PAPER else ", at the epoch that the rule paper chose"
        images = "first fold's test images" if comparison.protocol.has_folds else "test images"
        caption = f"Above: UMAP of the features of the {images}{epoch}; distances in it mean little. Below: {caption}"
    about = f"Figure 3: {dataset}, {comparison.backbones[spec.backbone]}", caption, cells
    return picture_of(comparison, ["figure3", spec.dataset, spec.backbone], about, panels, legend, columns=len(cells))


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


def _scores(title: str, run: Evidence, colour: str) -> Panel:
    panel = Panel(title, "true grade", "predicted score", xticks=_grades(len(run.confusion)))
    panel.draw(range(len(run.confusion)), range(len(run.confusion)), DIAGONAL)
    for x, (low, first, median, third, high) in run.score_quantiles.items():
        panel.box(x - 0.28, x + 0.28, first, third, Pen(colour, 0.8, fill=f"{colour}50"))
        panel.draw([x] * 5, [low, first, np.nan, third, high], Pen(colour, 0.8))
        panel.draw([x - 0.28, x + 0.28], [median] * 2, Pen(colour, 2))
    return panel


def _umap(title: str, features: Any, truth: Any, colours: Sequence[str]) -> Panel:
    with warnings.catch_warnings(action="ignore"):  # about optional parts, and about a fixed seed using one core
        from umap import UMAP

        points = UMAP(n_neighbors=_UMAP_NEIGHBOURS, random_state=0).fit_transform(features)
    panel, radius = Panel(title, "UMAP 1", "UMAP 2", xticks={}, yticks={}), np.clip(25 / len(points) ** 0.5, 0.7, 2)
    for layer, grade in itertools.product(range(10), np.unique(truth)):  # in turns, so that no grade is always on top
        pen = Pen(width=0, fill=colours[grade], layer=layer, dot=radius)
        panel.draw(*points[truth == grade][layer::10].T, pen)
    return panel


def _matrix(title: str, counts: Any) -> Panel:
    size, shares = len(counts), counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    panel = Panel(title, "predicted", "true", (-0.5, size - 0.5), (size - 0.5, -0.5), _grades(size), _grades(size))
    for (y, x), share in np.ndenumerate(shares.round(1)):
        panel.box(x - 0.5, x + 0.5, y - 0.5, y + 0.5, Pen(width=0, fill=_SHADES[round(10 * share)], layer=1))
        if size <= _MAX_ANNOTATED_GRADES:
            text, ink = str(round(counts[y, x])), "white" if share > 0.6 else "black"
            panel.draw([x], [y], Label(text, colour=ink, size=min(7.5, 140 / size / len(text))))
    return panel


def _grades(size: int) -> dict[int, str]:
    return {grade: str(grade) for grade in range(0, size, math.ceil(size / _MAX_ANNOTATED_GRADES))}
