"""The `bench` command: parse, call, print. Commands import what they need as they run, so that help is instant."""

import atexit
import gc
import signal
import sys

import typer

from drbench.cli import data, demo, inference, listing, report, run, speed, status, ui
from drbench.cli.output import complain
from drbench.errors import InputError
from drbench_datasets.errors import DataError

app = typer.Typer(
    help="Benchmark ordinal methods for grading diabetic retinopathy. A research tool, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.demo)
app.command("list")(listing.list_choices)
app.command("run")(run.run)
app.command("status")(status.status)
app.command("report")(report.report)
app.command("ui")(ui.ui)
app.command("predict")(inference.predict)
app.command("eval")(inference.evaluate)
app.command("speed")(speed.speed)
app.add_typer(data.app, name="data")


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
