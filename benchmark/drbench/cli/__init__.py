"""The `bench` command: parse, call, print. Commands import what they need as they run, so that help is instant."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from drbench.cli import data, inference, results, run, tools
from drbench.cli.options import Command, Group, switch
from drbench.cli.output import complain
from drbench.errors import InputError
from drbench_datasets.errors import DataError

app = typer.Typer(
    cls=Group,
    help="Benchmark ordinal methods for grading diabetic retinopathy. A research tool, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run.demo,
    "doctor": tools.doctor,
    "list": tools.list_choices,
    "run": run.run,
    "import": results.import_predictions,
    "status": results.status,
    "report": results.report,
    "ui": results.ui,
    "pack": results.pack,
    "unpack": results.unpack,
    "clean": results.clean,
    "predict": inference.predict,
    "explain": inference.explain,
    "export": inference.export,
    "eval": inference.evaluate,
    "speed": tools.speed,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, cls=Command)(_command)
for _info in data.app.registered_commands:
    _info.cls = Command
app.add_typer(data.app, name="data", cls=Group)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, switch("--version", "Show the version.")] = False) -> None:
    if version:
        try:
            print(f"drbench {metadata.version('drbench')}")
        except metadata.PackageNotFoundError:
            print("drbench, from a checkout that is not installed")
        raise typer.Exit


def main() -> None:
    # Importing torch and MLflow makes millions of lasting objects; scanning them, then and at exit, takes seconds.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="bench")
    except (InputError, DataError) as error:
        complain(error.problems)
        sys.exit(2)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        complain([f"{where}{error.strerror or error}. Check the path, its permissions and the free disk space."])
        sys.exit(2)
