"""Figure 2: how QWK and F1 change with each setting that was swept."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import seaborn as sns

from drbench.report.analysis.sweeps import Sweep
from drbench.report.cells import METRICS, Comparison, RowKey
from drbench.report.figures.style import Picture, add_legend, finish, panels
from drbench.settings import show

_SWEEPS_A_FIGURE = 4
_SYMBOLS = {"lambda": "λ", "batch_size": "batch size"}
_LINES = {"qwk": {"linestyle": "-", "marker": "o"}, "f1": {"linestyle": "--", "marker": "s"}}


def sensitivity(comparison: Comparison, sweeps: Sequence[Sweep], colours: Mapping[str, str]) -> Iterator[Picture]:
    for start in range(0, len(sweeps), _SWEEPS_A_FIGURE):
        shown = sweeps[start : start + _SWEEPS_A_FIGURE]
        cells = [cell for sweep in shown for cell in sweep.cells]
        datasets = [name for name in comparison.datasets if any(cell.spec.dataset == name for cell in cells)]
        figure, axes = panels(len(datasets), len(shown), sharey="row")
        for dataset, row in zip(datasets, axes, strict=True):
            for sweep, axis in zip(shown, row, strict=True):
                _draw(axis, comparison, sweep, dataset, colours)
            row[0].set_ylabel("percent")
        methods = {comparison.method_titles[cell.row.method]: {"color": colours[cell.row.method]} for cell in cells}
        add_legend(figure, {**methods, **{METRICS[key]: {"color": "grey", **line} for key, line in _LINES.items()}})
        caption = f"Means over seeds, with ± one standard deviation shaded. {comparison.conditions_of(cells)}"
        name = f"figure2-{comparison.name}" + (f"-{start // _SWEEPS_A_FIGURE + 1}" if start else "")
        yield finish(figure, name, "Figure 2: sensitivity", caption, comparison.warning)


def _draw(axis: Any, comparison: Comparison, sweep: Sweep, dataset: str, colours: Mapping[str, str]) -> None:
    values = sweep.values  # evenly spaced, which also suits settings that are not numbers
    for metric, line in _LINES.items():
        points = [
            {"position": values.index(sweep.value_of(cell)), "percent": 100 * value, "method": cell.row.method}
            for cell in sweep.cells
            if cell.spec.dataset == dataset
            for value in cell.values(metric, comparison.rule)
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
