"""One look for all figures, and one colour for each method."""

import gc
import hashlib
import io
import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from drbench.report.grid import CellRuns, Comparison, RowKey
from drbench.report.table import Picture

# Okabe and Ito's colours for the paper's rows, and Paul Tol's for the rest; both suit colour-blind readers.
_COLOURS = {
    "mse": "#3b3b3b",
    "corn": "#0072b2",
    "poes": "#009e73",
    "gol": "#e69f00",
    "ord2seq": "#56b4e9",
    "clipdr": "#cc79a7",
    "aordr": "#332288",
    "dodr": "#d55e00",
    "dodr-no-dir": "#882255",
    "dodr-no-fc": "#999933",
    "dodr-no-msd": "#44aa99",
    "stage-aware": "#117733",
}
# The standard baselines, which need more colours than those palettes have.
_COLOURS |= {
    "ce": "#ee3377",
    "focal": "#ffaabb",
    "orcnn": "#004488",
    "coral": "#33bbee",
    "clm": "#8c564b",
    "sord": "#7e3fbf",
    "binomial": "#b79ae0",
    "kappa": "#cc3311",
    "emd": "#66aa22",
    "cdwce": "#ccbb00",
    "meanvar": "#225555",
}
_SPARE = ("#aa4499", "#ddcc77", "#6699cc", "#661100", "#999999")


def method_colours(methods: Iterable[str]) -> dict[str, str]:
    return {**_COLOURS, **dict(zip(sorted(set(methods) - _COLOURS.keys()), itertools.cycle(_SPARE)))}


def line_styles(comparison: Comparison, backbone: str, colours: Mapping[str, str]) -> dict[RowKey, dict[str, Any]]:
    """Style the lines of a backbone's rows. There are more methods than colours, so their dashes differ too."""
    dashes = {colour: itertools.cycle(["-", "--", ":", "-."]) for colour in colours.values()}
    return {
        row: {"color": colours[row.method], "linestyle": next(dashes[colours[row.method]]), "linewidth": 1.1}
        for row in comparison.rows_on(backbone)
    }


@contextmanager
def house_style() -> Iterator[None]:
    style: Any = {
        **sns.axes_style("whitegrid", {"grid.color": "#e8e8e8", "font.sans-serif": ["DejaVu Sans"]}),
        **sns.plotting_context("paper", font_scale=0.95),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "text.parse_math": False,  # a dollar sign in a name stays one
        "axes.formatter.use_mathtext": False,
        "pdf.fonttype": 42,
    }
    with mpl.rc_context(style), warnings.catch_warnings(), ExitStack() as stack:
        gc.freeze()  # else a fifth of the drawing goes on collections that search the runs and the modules
        stack.callback(gc.unfreeze)
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panels(rows: int, columns: int, size: tuple[float, float] = (2.7, 2.1), **options: Any) -> tuple[Figure, Any]:
    figure = Figure((max(3.8, size[0] * columns), size[1] * rows + 0.5), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def row_panels(labels: Sequence[str], count: int, *, is_narrow: bool = False) -> tuple[Figure, Any]:
    """Panels with a line for each label, side by side or, for a phone, one above the other. Their margins are fixed."""
    labels = [textwrap.fill(label, 24 if is_narrow else 45) for label in labels]
    font, lines = FontProperties(size=mpl.rcParams["ytick.labelsize"]), "\n".join(labels).splitlines()
    left = 0.25 + max(text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines) / 72
    height = 0.1 + len(labels) * (0.09 + 0.14 * max(label.count("\n") + 1 for label in labels))
    rows, columns, width = (count, 1, 2.2) if is_narrow else (1, count, 2.8)
    figure = Figure((left + columns * (width + 0.3), 0.35 + rows * (height + 0.6)))
    (across, down), axes = figure.get_size_inches(), figure.subplots(rows, columns, squeeze=False)
    figure.subplots_adjust(left / across, 0.6 / down, 1 - 0.3 / across, 1 - 0.35 / down, 0.3 / width, 0.6 / height)
    for (_, column), axis in np.ndenumerate(axes):
        axis.set(ylim=(len(labels) - 0.5, -0.5), yticks=[])
        for position, label in enumerate([] if column else labels):  # far quicker than a tick for each
            axis.text(-0.03, position, label, transform=axis.get_yaxis_transform(), ha="right", va="center", font=font)
        axis.hlines(range(len(labels)), 0, 1, "#e8e8e8", linewidth=0.8, transform=axis.get_yaxis_transform(), zorder=0)
    return figure, axes.ravel()


def add_legend(figure: Figure, lines: Mapping[str, Mapping[str, Any]]) -> int:
    """Add a legend below the panels, and return the number of its rows."""
    handles = [Line2D([], [], **style) for style in lines.values()]
    rows = math.ceil(len(lines) / max(1, int(figure.get_figwidth() / (0.6 + 0.065 * max(map(len, lines))))))
    figure.legend(handles, list(lines), loc="outside lower center", ncols=math.ceil(len(lines) / rows), frameon=False)
    return rows


def fix_margins(figure: Figure, axes: Any, legend_rows: int = 0) -> None:
    """Give panels with short labels fixed margins. Measuring the labels would take as long as drawing the figure."""
    figure.set_layout_engine(None)
    width, height = figure.get_figwidth(), figure.get_figheight() + 0.19 * legend_rows
    left, right, top, bottom, gap = 0.7, 0.2, 0.65, 0.55 + 0.19 * legend_rows, 0.8  # inches
    rows, columns = axes.shape
    figure.set_figheight(height)
    figure.subplots_adjust(
        left / width,
        bottom / height,
        1 - right / width,
        1 - top / height,
        wspace=gap * columns / (width - left - right - gap * (columns - 1)),
        hspace=gap * rows / (height - top - bottom - gap * (rows - 1)),
    )


def finish(
    figure: Figure,
    comparison: Comparison,
    name: Sequence[str],
    title: str,
    caption: str,
    shown: Iterable[CellRuns],
    warning: str = "",
) -> Picture:
    """Save a figure with its cells' conditions. `name` is its kind, and whatever tells it from others of that kind."""
    png, pdf = png_of(figure, ", ".join(filter(None, [comparison.warning, warning]))), io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    stem = "-".join([name[0], comparison.name, *map(slug, name[1:])])
    caption = f"{caption} {comparison.conditions_of(shown)}"
    return Picture(stem, title, caption, pdf.getvalue(), png, figure.get_figwidth())


def png_of(figure: Figure, warning: str) -> bytes:
    """Save a figure as PNG. `warning` is drawn into it, since a figure travels without its caption."""
    if warning:
        figure.suptitle(warning, color="#a33", fontsize=8)
    png = io.BytesIO()
    figure.set_dpi(160)
    FigureCanvasAgg(figure)
    if engine := figure.get_layout_engine():  # once for both files, and without the trial drawing that saving makes
        engine.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(png, format="png", dpi=160)
    return png.getvalue()


def slug(name: str) -> str:
    """A name that is safe for a file and for LaTeX, and that no other name has."""
    plain = re.sub(r"[^a-z0-9]+", "-", name).strip("-")
    return plain if plain == name else f"{plain[:30]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")
