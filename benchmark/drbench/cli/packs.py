"""`bench pack` and `bench unpack`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from drbench.cli import output
from drbench.cli.options import Results, StudyFile, expand_home, study_flags
from drbench.locations import RESULTS
from drbench.store import Store

if TYPE_CHECKING:
    from drbench.packs import Transfer


def pack(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", callback=expand_home, help="The pack's folder.")],
    study: StudyFile = None,
    results: Results = RESULTS,
) -> None:
    """Write each finished run's summary as a small file, with no weights, images, patients, names or paths."""
    from drbench import packs

    read, flags = study_flags(context, study)
    _show(packs.pack(Store(flags.get("results", results)), out, read), f"Packed into {out}")


def unpack(
    source: Annotated[Path, typer.Argument(metavar="DIR", callback=expand_home, help="What `bench pack` wrote.")],
    results: Results = RESULTS,
) -> None:
    """Add a pack's runs to a results folder. The report then shows them, and `bench run` skips them."""
    from drbench import packs

    _show(packs.unpack(source, Store(results)), f"Unpacked into {results}")


def _show(done: "Transfer", what: str) -> None:
    for warning in done.warnings:
        output.warn(warning)
    outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in done.counts.items())
    output.say(f"{what}: {output.count(done.counts.total(), 'run')} ({outcomes}).")
