"""MLflow's server, for `bench ui`."""

import os
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NoReturn


def become_server(uri: str, artifacts: Path, host: str, port: int, page: str) -> NoReturn:
    options = {"backend-store-uri": uri, "host": host, "port": port, "workers": 1}
    options["artifacts-destination"] = artifacts.resolve().as_uri()
    command = [sys.executable, "-P", "-m", "mlflow", "server", *(f"--{key}={value}" for key, value in options.items())]
    _announce_when_up(f"http://{host}:{port}", page)
    # Job execution starts a pool of processes for features that have nothing to do with training runs.
    os.execve(sys.executable, command, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ})


def _announce_when_up(address: str, page: str) -> None:
    """From a child of this process, which is about to become the server."""
    server = os.getpid()
    if os.fork():
        return
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        while os.getppid() == server:
            with suppress(OSError), opener.open(f"{address}/health", timeout=5):
                print(f"MLflow is at {address}{page} (Ctrl-C stops it)", flush=True)
                break
            time.sleep(0.2)
    finally:
        os._exit(0)
