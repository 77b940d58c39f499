"""The options that several commands share, and how a command is parsed and shows its help."""

from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from drbench.cli import output
from drbench.core import system
from drbench.errors import InputError
from drbench.plan.study import Study, read_study


def expand_home(path: Path | None) -> Path | None:
    """Expand a tilde, which a shell leaves alone in `--data=~/x`."""
    return path and system.expand_home(path)


def option(metavar: str, text: str, *name: str, **more: Any) -> Any:
    """An option that takes a value. Without a `name`, it is called as its parameter is."""
    return typer.Option(*name, metavar=metavar, help=text, **more)


def switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def path_option(name: str, text: str, metavar: str = "DIR", envvar: str | None = None) -> Any:
    return option(metavar, text, name, envvar=envvar, callback=expand_home)


Data = Annotated[Path, path_option("--data", "The datasets, in GDRBench's layout.", envvar="DRBENCH_DATA")]
Results = Annotated[Path, path_option("--results", "Holds the run folders and mlflow.db.")]
Plugins = Annotated[list[Path] | None, option("FILE", "A file with your own methods.", "--plugin")]
Device = Annotated[str, option("auto|cpu|N", "auto is the first GPU, or else the CPU.")]
Devices = Annotated[str, option("auto|cpu|0,1", "auto is every GPU, or else the CPU.")]
Json = Annotated[bool, switch("--json", "Print only JSON on standard output.")]
StudyFile = Annotated[Path | None, path_option("--study", "A study, as a TOML file. Flags override it.", "FILE")]


def study_of(context: typer.Context) -> Study:
    """The study of `--study`, if any, overridden by those of its fields that the command line gives."""
    names = (each.name for each in fields(Study) if each.name in context.params)
    given = (name for name in names if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE")
    return read_study(context.params.get("study"), **{name: context.params[name] for name in given})


class _PlainHelp:
    """Hides the types of arguments and switches in the help. Typer has no option for that."""

    def format_help(self: Any, ctx: Any, formatter: Any) -> None:
        for param in self.get_params(ctx):
            if param.param_type_name == "argument" or param.is_flag:
                param.display_type_rich = lambda ctx: None
        super().format_help(ctx, formatter)  # type: ignore[misc]


class Group(_PlainHelp, TyperGroup):
    pass


class Command(_PlainHelp, TyperCommand):
    """Shows help in the usual notation, without Typer's braces, and warns of a repeated option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for given, times in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if times > 1 and not given.multiple and not getattr(given, "is_flag", False):
                if given.name == "results":
                    raise InputError("--results takes one folder. To join two, use `bench pack` and `bench unpack`.")
                output.warn(f"{given.opts[0]} is given {times} times, and only the last counts.")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Show each argument by its metavar alone, which has its own brackets and dots."""
        return ["[OPTIONS]", *(str(param.metavar) for param in self.params if param.param_type_name == "argument")]
