"""Results go to standard output, and everything else to standard error. Users' text is never read as markup."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from drbench.core.wording import count
from drbench_datasets import parallel

_FILE_WIDTH = 160
_MOST_BOXED_ROWS = 2000  # rich lays out a thousand a second

out = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _FILE_WIDTH)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str, style: str = "") -> None:
    out.print(Text(message, style), soft_wrap=True)


def note(message: str, style: str = "") -> None:
    err.print(Text(message, style), soft_wrap=True)


def warn(message: str) -> None:
    note(f"Warning: {message}", "yellow")


def complain(problems: Sequence[str]) -> None:
    note(f"Error: {problems[0]}" if len(problems) == 1 else "Errors:", "red")
    for problem in problems if len(problems) > 1 else ():
        note(f"- {problem}")


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_grid(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if len(rows := list(rows)) > _MOST_BOXED_ROWS:
        lines = [[str(value) for value in row] for row in (headings, *rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print("\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
        return
    grid = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(str(value)) for value in row))
    out.print(grid)


@contextmanager
def progress_bars() -> Iterator[parallel.Progress]:
    """Show a bar for each stage on a terminal, and a line for each elsewhere."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False) as bars:

        def update(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
                if bars.disable:
                    note(f"{stage}: {count(total, 'file')}")
            bars.update(tasks[stage], completed=done, total=total)

        yield update
