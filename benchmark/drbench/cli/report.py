"""`bench report`."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from drbench.cli import output
from drbench.cli.options import Results, StudyFile, expand_home, study_flags
from drbench.locations import RESULTS
from drbench.selection import Rule
from drbench.suites import DEFAULT_BASELINE, DEFAULT_MARGIN
from drbench.summary.evidence import DEFAULT_SPECIFICITY

REPORTS = Path("reports")


def report(
    context: typer.Context,
    results: Results = RESULTS,
    out: Annotated[Path, typer.Option(metavar="DIR", callback=expand_home, help="Where the files go.")] = REPORTS,
    study: StudyFile = None,
    methods: Annotated[str | None, typer.Option(metavar="LIST", help="Show only these, in this order.")] = None,
    select: Annotated[
        Rule | None,
        typer.Option(metavar="paper|code|last", help="The rule that chooses each run's epoch; paper by default."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="METHOD", help=f"What the others are tested against; {DEFAULT_BASELINE} by default."),
    ] = None,
    no_umap: Annotated[bool, typer.Option("--no-umap", help="Skip the slowest panels.")] = False,
    margin: Annotated[
        float | None,
        typer.Option(
            metavar="POINTS", help=f"Methods that surely differ by less are equivalent; {DEFAULT_MARGIN:g} by default."
        ),
    ] = None,
    specificity: Annotated[
        int | None,
        typer.Option(metavar="PERCENT", help=f"Fixes the operating points; {DEFAULT_SPECIFICITY} by default."),
    ] = None,
    worst_cases: Annotated[
        bool, typer.Option("--worst-cases", help="Also draw the images that most runs get most wrong.")
    ] = False,
    data: Annotated[
        Path | None,
        typer.Option(
            envvar="DRBENCH_DATA", metavar="DIR", callback=expand_home, help="For --worst-cases, if the data has moved."
        ),
    ] = None,
) -> None:
    """Write the tables, statistics and figures of the finished runs, and one page that holds them all."""
    from drbench.study import Study

    read, flags = study_flags(context, study)
    if methods is not None:
        read = (read or Study()).narrowed(methods)
    show_report(
        flags.get("results", results),
        out,
        rule=select,
        baseline=baseline,
        umap=not no_umap,
        margin=margin,
        study=read,
        specificity=specificity,
        worst_cases=worst_cases,
        data=flags.get("data", data),
    )
    if worst_cases:
        output.say(f"The worst cases are in {out.absolute() / 'worst-cases'}. Most datasets may not be passed on.")


def show_report(results: Path, out: Path, **options: Any) -> None:
    """`options` are those of `write_report`."""
    from drbench.mirroring import mirroring
    from drbench.results import tracking_server
    from drbench.store import Store

    store = Store(results)
    with output.err.status("Writing the report"), nullcontext() if tracking_server() else mirroring(store, output.warn):
        from drbench.report.build import write_report
        from drbench.report.formats.terminal import print_chapters

        written = write_report(store, out, **options)
    chapters = written.chapters
    print_chapters(chapters, output.out)
    for omission in dict.fromkeys(omission for chapter in chapters for omission in chapter.omissions):
        lacking = [chapter.title for chapter in chapters if omission in chapter.omissions]
        where = f" ({'; '.join(lacking)})" if len(lacking) < len(chapters) else ""
        output.note(f"Not shown{where}. {omission}", "dim")
    if commands := dict.fromkeys(command for chapter in chapters for command in chapter.gap_commands):
        output.say("With your --data and --results, these complete the tables:")
        output.say("\n".join(f"  {command}" for command in commands))
    for warning in dict.fromkeys([*(each for chapter in chapters for each in chapter.warnings), *written.warnings]):
        output.warn(warning)
    if states := Counter(folder.state() for folder in written.unfinished):
        listed = ", ".join(f"{number:,} {state}" for state, number in states.items())
        output.warn(f"Unfinished runs are left out: {listed}. See `bench status`.")
    output.say(
        f"The report is in {out.absolute() / written.page}, beside runs.csv, comparisons.csv, "
        "report.tex, tables/ and figures/."
    )
