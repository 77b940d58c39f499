"""MLflow's server, for `bench ui`. Run as a module, it is that server, and ends when its parent does."""

import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from drbench.core.system import exit_with_parent, lifeline, module_command

HOST = "127.0.0.1"


def serve(uri: str, artifacts: Path, port: int, announce: Callable[[], None]) -> int:
    """Serve until the server or this process ends, and `announce` when it is up. Returns the server's exit status."""
    options = {"backend-store-uri": uri, "host": HOST, "port": port, "workers": 1}
    options["artifacts-destination"] = artifacts.resolve().as_uri()
    command = [*module_command(__name__), *(f"--{key}={value}" for key, value in options.items())]
    # Job execution starts a pool of processes for features that have nothing to do with training runs.
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with lifeline() as pipe:
        server = subprocess.Popen(command, stdin=pipe, env=environment, start_new_session=True)
        while server.poll() is None:
            with suppress(OSError), opener.open(f"http://{HOST}:{port}/health", timeout=5):
                announce()
                break
            time.sleep(0.2)
        return server.wait()


if __name__ == "__main__":
    exit_with_parent()  # it leads a process group, and so takes the server's workers with it
    from mlflow.cli import cli

    cli(["server", *sys.argv[1:]])
