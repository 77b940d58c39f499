"""`bench report`."""

from pathlib import Path
from typing import Annotated

import typer

from drbench.cli import output
from drbench.cli.options import RESULTS, Results, expand_home
from drbench.selection import Rule

REPORTS = Path("reports")


def report(
    results: Results = RESULTS,
    out: Annotated[Path, typer.Option(metavar="DIR", callback=expand_home, help="Where the files go.")] = REPORTS,
    select: Annotated[Rule, typer.Option(help="The rule that chooses each run's epoch.")] = Rule.PAPER,
) -> None:
    """Write the paper's tables and runs.csv from the finished runs."""
    from drbench.report.build import write_report
    from drbench.report.terminal import print_table
    from drbench.store import Store

    written = write_report(Store(results), out, select)
    for table in written.tables:
        print_table(table, output.out)
    if written.unfinished:
        states = ", ".join(f"{number:,} {state}" for state, number in written.unfinished.items())
        output.warn(f"Unfinished runs are left out: {states}. See `bench status`.")
    output.say(f"The report is in {out.absolute()}: {', '.join(path.name for path in written.files)}")
