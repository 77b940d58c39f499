"""Tables for a terminal. One that is too wide is split by dataset, so that no figure is ever cut."""

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from drbench.report.table import METRICS, Figure, Table


def print_table(table: Table, console: Console) -> None:
    console.print(Text.assemble((f"Table {table.number}. ", "bold"), table.caption))
    start, count = 0, len(table.datasets)
    unbounded = console.options.update_width(10_000)
    while start < count:
        stop = count
        while (
            stop > start + 1 and console.measure(_grid(table, start, stop), options=unbounded).maximum > console.width
        ):
            stop -= 1
        console.print(_grid(table, start, stop))
        start = stop
    for note in table.notes:
        console.print(Text(note, "dim"))
    console.print()


def _grid(table: Table, start: int, stop: int) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False)
    grid.add_column("Model", overflow="fold")
    for title in table.datasets[start:stop]:
        for index, metric in enumerate(METRICS.values()):
            grid.add_column(Text(f"{'' if index else title}\n{metric}"), overflow="fold")
    for section in table.sections:
        if section.heading:
            grid.add_row(Text(section.heading, "italic"))
        for row in section.rows:
            grid.add_row(Text(row.label), *map(_figure, row.figures[start * len(METRICS) : stop * len(METRICS)]))
    return grid


def _figure(figure: Figure | None) -> Text:
    if figure is None:
        return Text("–")
    text = f"{figure.mean:.1f}" + ("" if figure.deviation is None else f" ± {figure.deviation:.1f}")
    return Text(f"{text} ({figure.shortfall})" if figure.shortfall else text, "bold" if figure.best else "")
