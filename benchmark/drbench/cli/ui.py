"""`bench ui`."""

import os
import socket
from typing import Annotated

import typer

from drbench.cli import output
from drbench.cli.options import Results
from drbench.errors import InputError
from drbench.locations import RESULTS

HOST = "127.0.0.1"


def ui(
    results: Results = RESULTS,
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help=f"The port on {HOST}.")] = 5000,
) -> None:
    """Browse and compare runs in MLflow."""
    from drbench.results import tracking_server
    from drbench.store import Store
    from drbench.tracking import Tracker

    store = Store(results)
    if not tracking_server():
        store.require_runs()
    tracker = Tracker(store)
    tracker.sync_all()
    if tracker.uri.startswith(("http://", "https://")):
        output.say(f"The runs are on the server that MLFLOW_TRACKING_URI names, at {tracker.ui_path()}")
        return
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Give another with --port."
        ) from None
    output.note("MLflow is starting.")
    tracker.become_ui(HOST, port)
