"""`bench report`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from drbench.cli import output
from drbench.cli.options import Results, expand_home
from drbench.locations import RESULTS
from drbench.selection import Rule
from drbench.suites import DEFAULT_BASELINE, DEFAULT_MARGIN

REPORTS = Path("reports")


def report(
    results: Results = RESULTS,
    out: Annotated[Path, typer.Option(metavar="DIR", callback=expand_home, help="Where the files go.")] = REPORTS,
    select: Annotated[Rule, typer.Option(help="The rule that chooses each run's epoch.")] = Rule.PAPER,
    baseline: Annotated[
        str, typer.Option(metavar="METHOD", help="What the others are tested against.")
    ] = DEFAULT_BASELINE,
    no_umap: Annotated[bool, typer.Option("--no-umap", help="Skip the slowest panels.")] = False,
    margin: Annotated[
        float, typer.Option(metavar="POINTS", help="A difference that is surely smaller makes two methods equivalent.")
    ] = DEFAULT_MARGIN,
) -> None:
    """Write the tables, statistics and figures of the finished runs, and one page that holds them all."""
    from drbench.report.build import write_report
    from drbench.report.findings import divergence_notes
    from drbench.report.formats.terminal import print_table
    from drbench.store import Store

    with output.err.status("Writing the report"):
        written = write_report(Store(results), out, select, baseline, umap=not no_umap, margin=margin)
    for chapter in written.chapters:
        for table in chapter.main_tables:
            print_table(table, output.out)
        for sentence in divergence_notes(chapter.comparison):
            output.warn(sentence)
        for omission in chapter.omissions:
            output.note(f"Not shown. {omission}", "dim")
        if chapter.gap_commands:
            output.say("With your --data and --results, these fill the empty and short cells:")
            output.say("\n".join(f"  {command}" for command in chapter.gap_commands))
    if states := Counter(folder.state() for folder in written.unfinished):
        listed = ", ".join(f"{number:,} {state}" for state, number in states.items())
        output.warn(f"Unfinished runs are left out: {listed}. See `bench status`.")
    output.say(
        f"The report is in {out.absolute() / 'index.html'}, beside runs.csv, comparisons.csv, "
        "report.tex, tables/ and figures/."
    )
