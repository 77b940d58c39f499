"""Tables for a terminal. One that is too wide is split between its groups of columns, so that no figure is cut."""

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from drbench.report.tables.model import Table


def print_table(table: Table, console: Console) -> None:
    console.print(Text.assemble((table.title, "bold"), "\n", table.caption))
    groups, unbounded = table.groups(), console.options.update_width(10_000)
    while groups:
        count = len(groups)
        while count > 1 and console.measure(_grid(table, groups[:count]), options=unbounded).maximum > console.width:
            count -= 1
        console.print(_grid(table, groups[:count]))
        groups = groups[count:]
    for note in table.notes:
        console.print(Text(note, "dim"))
    console.print()


def _grid(table: Table, groups: list[tuple[str, range]]) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False)
    grid.add_column("Model", overflow="fold")
    for name, span in groups:
        for index in span:
            grid.add_column(Text(f"{name * (index == span.start)}\n{table.columns[index].name}"), overflow="fold")
    for section in table.sections:
        if section.heading:
            grid.add_row(Text(section.heading, "italic"))
        for row in section.rows:
            entries = (row.entries[index] for _, span in groups for index in span)
            grid.add_row(Text(row.label), *(Text(entry.plain, "bold" * entry.bold) for entry in entries))
    return grid
