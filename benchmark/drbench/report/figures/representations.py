"""Figure 3: the validation features and the predicted scores, for the baseline beside D-ODR."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import seaborn as sns

from drbench.report.analysis.evidence import Evidence, RunEvidence
from drbench.report.cells import Cell, Comparison
from drbench.report.figures.style import Picture, add_legend, finish, panels, slug
from drbench.selection import Rule
from drbench.store import Store

_UMAP_NEIGHBOURS = 15


def representations(
    comparison: Comparison, evidence: Evidence, store: Store, baseline: str, colours: Mapping[str, str], no_umap: str
) -> Iterator[Picture]:
    """`no_umap` is the reason to leave the UMAP panels out, if there is one."""
    methods = ("mse" if baseline == "dodr" else baseline, "dodr")
    for dataset, title in comparison.datasets.items():
        for backbone in comparison.backbones:
            cells = [
                cell for cell in comparison.cells_on(dataset) if cell.row.backbone == backbone and evidence.of(cell)
            ]
            pair = [next((cell for cell in cells if cell.row.method == method), None) for method in methods]
            if pair[0] and pair[1]:
                name = f"figure3-{comparison.name}-{slug(dataset)}-{slug(backbone)}"
                yield _figure(comparison, evidence, store, [pair[0], pair[1]], colours, no_umap, name, title)


def _figure(
    comparison: Comparison,
    evidence: Evidence,
    store: Store,
    cells: list[Cell],
    colours: Mapping[str, str],
    no_umap: str,
    name: str,
    dataset: str,
) -> Picture:
    runs = [next(run for run in cell.runs if run.run_id in evidence.runs) for cell in cells]
    files = [store.folder(run.run_id).features_file for run in runs]
    if not no_umap and not all(file.exists() for file in files):
        no_umap = "the runs' features are not here"
    if not no_umap and min(sum(evidence.runs[run.run_id].splits == 0) for run in runs) <= _UMAP_NEIGHBOURS:
        no_umap = "there are too few images"
    figure, axes = panels(1 if no_umap else 2, 2, (3.3, 2.7))
    axes[-1, 1].sharey(axes[-1, 0])
    palette = sns.color_palette("viridis", runs[0].spec.description.num_grades)
    for column, (cell, run, file) in enumerate(zip(cells, runs, files, strict=True)):
        found = evidence.runs[run.run_id]
        axes[0, column].set_title(f"{comparison.label(cell.row)} on {dataset}, seed {run.spec.seed}")
        _draw_scores(axes[-1, column], found, colours[cell.row.method])
        if not no_umap:
            first = found.splits == 0  # each fold's model has a space of its own
            _draw_umap(axes[0, column], np.load(file)[first], np.array(palette)[found.truth[first]])
    caption = "Predicted scores by true grade: quartiles, 5th to 95th percentiles, and the images beyond those. "
    if no_umap:
        caption += f"The UMAP panels are left out: {no_umap}. "
    else:
        add_legend(figure, {f"grade {n}": {"color": c, "marker": "o", "linestyle": ""} for n, c in enumerate(palette)})
        epoch = "" if comparison.rule is Rule.PAPER else ", at the epoch that the rule paper chose"
        images = "the first fold's test images" if comparison.protocol == "cv" else "the reported images"
        caption = f"Above: UMAP of the features of {images}{epoch}; distances in it mean little. Below: {caption}"
    return finish(figure, name, f"Figure 3: {dataset}", caption + comparison.conditions, comparison.warning)


def _draw_scores(axis: Any, run: RunEvidence, colour: str) -> None:
    grades = np.arange(len(run.confusion))
    axis.plot(grades, grades, color="#bbbbbb", linestyle=":", zorder=1)
    present = np.unique(run.truth)
    axis.boxplot(
        [run.scores[run.truth == grade] for grade in present],
        positions=present,
        widths=0.55,
        whis=(5, 95),
        patch_artist=True,
        boxprops={"facecolor": (colour, 0.35), "edgecolor": colour},
        medianprops={"color": colour, "linewidth": 2},
        whiskerprops={"color": colour},
        capprops={"color": colour},
        flierprops={"marker": ".", "markersize": 3, "markerfacecolor": colour, "markeredgewidth": 0},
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
