"""Lays out panels of one size on a sheet, and paints it as PDF and PNG.

A panel is narrow enough for a phone and has all its own labels, so the page can show the panels one below the other.
They go straight to matplotlib's renderers, since its axes and fonts take ten times as long. Lengths are in points.
"""

import hashlib
import io
import math
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.backends.backend_pdf import PdfFile, RendererPdf
from matplotlib.colors import to_rgba
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D, Bbox
from PIL import Image

WIDTH, HEIGHT, FONT_SIZE, LINE = 252, 150, 8.0, 10
_LETTER = 4.7  # a little more than the mean width
_DPI = 160
_FONT = FontProperties(family=["DejaVu Sans"], style="normal", weight="normal")


@dataclass(frozen=True)
class Pen:
    colour: str = "black"
    width: float = 1.1
    dashes: tuple[float, ...] = ()
    fill: str = ""
    layer: int = 3
    dot: float = 0
    """The radius of a dot at each point, which then stands in place of the line."""
    is_square: bool = False


@dataclass(frozen=True)
class Label:
    text: str
    anchor: tuple[float, float] = (0.5, 0.5)
    """The point of its box that lies on its position, as shares of the width and the height."""
    colour: str = "#222222"
    size: float = FONT_SIZE
    is_turned: bool = False


Legend = Mapping[str, Sequence[Pen]]
_Mark = tuple[Pen | Label, Any]
"""What to draw, and its [points, x and y]."""
_GRID, _FRAME = Pen("#e2e2e2", 0.7, layer=0), Pen("#bbbbbb", 0.8, layer=2)


@dataclass
class Panel:
    """A plot. Limits and ticks that are not given follow from what is drawn."""

    title: str
    xlabel: str = ""
    ylabel: str = ""
    xlim: tuple[float, float] | None = None
    ylim: tuple[float, float] | None = None
    xticks: Mapping[Any, str] | None = None
    yticks: Mapping[Any, str] | None = None
    marks: list[_Mark] = field(default_factory=list)

    def draw(self, xs: Any, ys: Any, *tools: Pen | Label) -> None:
        points = np.column_stack([xs, ys]).astype(float)
        self.marks += [(tool, points) for tool in tools]

    def box(self, left: float, right: float, low: float, high: float, pen: Pen) -> None:
        self.draw([left, right, right, left, left], [low, low, high, high, low], pen)


@dataclass(frozen=True)
class Picture:
    """A figure as its files."""

    name: str
    title: str
    caption: str
    pdf: bytes
    png: bytes
    size: tuple[float, float]
    tiles: list[tuple[float, float, float, float]]
    """The left, top, width and height of each part that can be read alone."""


class _Outline(Path):
    def get_extents(self, transform: Any = None, **_: Any) -> Bbox:
        """The box of the control points. The exact one, which the PDF does not need, takes half of the drawing."""
        points = transform.transform(self.vertices)
        return Bbox([points.min(axis=0), points.max(axis=0)])


def paint(
    panels: Sequence[Panel], legend: Legend, warning: str, columns: int = 2, size: tuple[float, float] = (WIDTH, HEIGHT)
) -> tuple[bytes, bytes, tuple[float, float], list[tuple[float, float, float, float]]]:
    """Return the last fields of a `Picture`. `size` is a panel's width, and the height of its plot."""
    width, columns, letters = size[0], min(columns, len(panels)), int(size[0] / _LETTER) - 1
    above, below = (LINE * max(len(textwrap.wrap(getattr(p, k), letters)) for p in panels) for k in ("title", "xlabel"))
    note = Label(textwrap.fill(warning, letters), (0, 0), "#aa3333")
    rows: list[Any] = [(LINE * len(note.text.splitlines()) + 4, [[(note, np.array([[4, 2]]))]])] if warning else []
    for start in range(0, len(panels), columns):
        placed = [[*_placed(each, *size, above + 10, letters)] for each in panels[start : start + columns]]
        rows.append((above + size[1] + below + 32, placed))
    if entries := [(textwrap.fill(text, letters - 6), pens) for text, pens in legend.items()]:
        step, count = LINE * max(len(text.splitlines()) for text, _ in entries) + 2, math.ceil(len(entries) / columns)
        parts = (entries[start : start + count] for start in range(0, len(entries), count))
        rows.append((step * count + 6, [[*_legend(part, step)] for part in parts]))
    ink, tiles, top = defaultdict(list), [], 0.0
    for height, cells in rows:
        for column, marks in enumerate(cells):
            tiles.append((column * width, top, width, height))
            for tool, points in marks:
                ink[tool].append(points + tiles[-1][:2])
        top += height
    return *_files(ink, columns * width, top), (columns * width, top), tiles


def limits(panels: Sequence[Panel], axis: int) -> tuple[float, float]:
    """A range that holds all that the panels show, with a margin."""
    values = np.concatenate([[], *(points[:, axis] for panel in panels for _, points in panel.marks)])
    low, high = (values.min(), values.max()) if len(values := values[np.isfinite(values)]) else (0, 1)
    margin = 0.06 * (high - low) or 0.5
    return low - margin, high + margin


def slug(name: str) -> str:
    """A name that is safe for a file and for LaTeX, and that no other name has."""
    plain = re.sub(r"[^a-z0-9]+", "-", name).strip("-")
    return plain if plain == name else f"{plain[:30]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")


def _placed(panel: Panel, width: float, height: float, top: float, letters: int) -> Iterator[_Mark]:
    """A panel's marks, ticks and labels, from its top left corner."""
    xlim, ylim = panel.xlim or limits([panel], 0), panel.ylim or limits([panel], 1)
    xticks, yticks = _ticks(panel.xticks, xlim), _ticks(panel.yticks, ylim)
    widest = max((_line_of(line)[2] * FONT_SIZE for text in yticks.values() for line in text.split("\n")), default=0)
    left, right, bottom = 8 + widest + LINE * bool(panel.ylabel), width - 8, top + height
    scale = np.array([(right - left) / (xlim[1] - xlim[0]), -height / (ylim[1] - ylim[0])])
    shift = (left, bottom) - scale * (xlim[0], ylim[0])
    yield from ((tool, points * scale + shift) for tool, points in panel.marks)
    for x, text in zip(np.array([*xticks]) * scale[0] + shift[0], xticks.values(), strict=True):
        yield from ((_GRID, np.array([[x, top], [x, bottom]])), (Label(text, (0.5, 0)), np.array([[x, bottom + 3]])))
    for y, text in zip(np.array([*yticks]) * scale[1] + shift[1], yticks.values(), strict=True):
        yield from ((_GRID, np.array([[left, y], [right, y]])), (Label(text, (1, 0.5)), np.array([[left - 3, y]])))
    yield _FRAME, np.array([[left, top], [left, bottom], [right, bottom]])
    for text, y, down in ((panel.title, top - 3, 1), (panel.xlabel, bottom + LINE + 5, 0)):
        middle = min((left + right) / 2, width - _LETTER * min(len(text), letters) / 2)
        yield Label(textwrap.fill(text, letters), (0.5, down)), np.array([[middle, y]])
    yield Label(panel.ylabel, (0.5, 0), is_turned=True), np.array([[2, top + height / 2]])


def _legend(entries: Sequence[tuple[str, Sequence[Pen]]], step: float) -> Iterator[_Mark]:
    for y, (text, pens) in zip(step * np.arange(0.5, len(entries)), entries, strict=True):
        yield from ((pen, np.array([[17, y]] if pen.dot else [[8, y], [26, y]])) for pen in pens)
        yield Label(text, (0, 0.5)), np.array([[31, y]])


def _ticks(given: Mapping[Any, str] | None, ends: tuple[float, float]) -> Mapping[Any, str]:
    if given is not None:
        return given
    values = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(*ends)
    return {each: f"{round(each, 9) + 0:g}".replace("-", "−") for each in values if ends[0] <= each <= ends[1]}


@lru_cache(maxsize=4096)
def _line_of(text: str) -> tuple[Any, Any, float]:
    """The vertices and codes of a line's outline, and its width, for a font of size 1."""
    with warnings.catch_warnings(action="ignore"):  # about a character that the font lacks
        vertices, codes = text_to_path.get_text_path(_FONT, text)
    vertices = np.reshape(vertices, (-1, 2)) / text_to_path.FONT_SCALE
    return vertices, np.array(codes, Path.code_type), vertices[:, 0].max(initial=0)


@lru_cache(maxsize=4096)
def _shape(tool: Pen | Label) -> Path:
    """What is stamped at each of a mark's points."""
    if isinstance(tool, Pen):
        unit = Path.unit_regular_polygon(4) if tool.is_square else Path.unit_circle()
        return unit.transformed(Affine2D().rotate_deg(45).scale(tool.dot * (1.3 if tool.is_square else 1)))
    lines, (across, down) = [*map(_line_of, tool.text.split("\n"))], tool.anchor
    lowered = LINE * (np.arange(len(lines)) + 0.5 - down * len(lines)) + 0.35 * tool.size
    moved = [
        (own - (across * width, 0)) * tool.size - (0, y) for (own, _, width), y in zip(lines, lowered, strict=True)
    ]
    vertices = np.concatenate(moved) @ ([[0, 1], [-1, 0]] if tool.is_turned else [[1, 0], [0, 1]])
    return _Outline(vertices, np.concatenate([codes for _, codes, _ in lines]))


def _files(ink: Mapping[Pen | Label, list[Any]], width: float, height: float) -> tuple[bytes, bytes]:
    pdf, png, zoom = io.BytesIO(), io.BytesIO(), _DPI / 72
    file, pixels = PdfFile(pdf, {"CreationDate": None}), RendererAgg(round(width * zoom), round(height * zoom), _DPI)
    file.newPage(width / 72, height / 72)
    np.asarray(pixels.buffer_rgba()).fill(255)
    vectors = RendererPdf(file, 72, height / 72, width / 72)
    for renderer, factor in ((vectors, 1.0), (pixels, zoom)):
        scaled, placed = Affine2D().scale(factor), Affine2D().translate(0, -height).scale(factor, -factor)
        for tool in sorted(ink, key=lambda tool: tool.layer if isinstance(tool, Pen) else math.inf):
            pen, context = tool if isinstance(tool, Pen) else Pen(width=0, fill=tool.colour), renderer.new_gc()
            context.set_foreground(pen.colour)
            context.set_linewidth(pen.width)
            context.set_dashes(0, pen.dashes or None)
            context.set_snap(False)
            fill = to_rgba(pen.fill) if pen.fill else None
            if pen is tool and not pen.dot:  # a gap parts each line from the next
                lines = np.concatenate([part for line in ink[tool] for part in (line, [[np.nan] * 2])])
                renderer.draw_path(context, Path(lines), placed, fill)
            elif len(shape := _shape(tool)):
                renderer.draw_markers(context, shape, scaled, Path(np.concatenate(ink[tool])), placed, fill)
    vectors.finalize()
    file.finalize()
    image = Image.fromarray(np.asarray(pixels.buffer_rgba())).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
    image.putpalette([255 if level > 251 else level for level in image.getpalette() or ()])  # white stays white
    image.save(png, "png", dpi=(_DPI, _DPI), compress_level=3)
    return pdf.getvalue(), png.getvalue()
