"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def expand_home(path: Path | None) -> Path | None:
    """A shell leaves the tilde of `--data=~/x` alone."""
    return path and path.expanduser()


Data = Annotated[
    Path, typer.Option("--data", envvar="DRBENCH_DATA", metavar="DIR", callback=expand_home, help="The GDRBench root.")
]
Results = Annotated[
    Path, typer.Option("--results", metavar="DIR", callback=expand_home, help="Holds the run folders and mlflow.db.")
]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", metavar="FILE", help="A file with your own methods.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|N", help="auto is the first GPU, or else the CPU.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
