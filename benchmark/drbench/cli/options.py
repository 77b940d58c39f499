"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from drbench import locations

if TYPE_CHECKING:
    from drbench.study import Study


def expand_home(path: Path | None) -> Path | None:
    """A shell leaves the tilde of `--data=~/x` alone."""
    return path and locations.expand_home(path)


Data = Annotated[
    Path,
    typer.Option(
        "--data", envvar="DRBENCH_DATA", metavar="DIR", callback=expand_home, help="The datasets, in GDRBench's layout."
    ),
]
Results = Annotated[
    Path, typer.Option("--results", metavar="DIR", callback=expand_home, help="Holds the run folders and mlflow.db.")
]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", metavar="FILE", help="A file with your own methods.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|N", help="auto is the first GPU, or else the CPU.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
StudyFile = Annotated[
    Path | None,
    typer.Option("--study", metavar="FILE", callback=expand_home, help="A study, as a TOML file. Flags override it."),
]


def study_flags(context: typer.Context, path: Path | None) -> "tuple[Study | None, dict[str, Any]]":
    """The study, and those of its flags that the command line leaves to it."""
    from drbench.study_file import read_study

    if path is None:
        return None, {}
    study = read_study(path)
    sources = {name: context.get_parameter_source(name) for name in study.flags}
    return study, {
        name: study.flags[name] for name, source in sources.items() if source and source.name != "COMMANDLINE"
    }
