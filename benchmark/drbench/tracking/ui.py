"""Says where MLflow's pages are, once they answer."""

import os
import time
import urllib.request
from contextlib import suppress


def announce_when_up(address: str, page: str) -> None:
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
