"""Brings a results folder's own MLflow database up to date in a second process, while the caller goes on."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from drbench.store import Store
from drbench.wording import mlflow_lags
from drbench_datasets.files import digest_of, write_text

# Collecting among MLflow's objects, as they are made and at exit, takes seconds.
_MIRROR = """
import gc, os, sys
gc.set_threshold(200_000)
from drbench.tracking import mirror_or_exit
gc.freeze()
mirror_or_exit(sys.argv[1])
os._exit(0)
"""


@contextmanager
def mirroring(store: Store, warn: Callable[[str], None]) -> Iterator[None]:
    """It does nothing if nothing has changed since it last ran, or if the folder is read-only."""
    stamp, database = store.path / ".mlflow.synced", store.path / "mlflow.db"
    if not os.access(store.path, os.W_OK) or not store.folders():
        yield
        return
    runs = _state([file for file in store.path.glob("runs/*/*.json") if file.name != "summary.json"])
    if stamp.exists() and stamp.read_text() == runs + _state([database]):
        yield
        return
    command = [sys.executable, "-P", "-c", _MIRROR, str(store.path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, stdin=subprocess.DEVNULL) as process:
        try:
            yield
            said = process.communicate()[1]
        finally:
            process.kill()
    if process.returncode:
        warn(mlflow_lags(said.strip().rpartition(os.linesep)[2]))
    else:
        write_text(stamp, runs + _state([database]), durable=False)


def _state(files: list[Path]) -> str:
    marks = []
    for file in sorted(files):
        with suppress(FileNotFoundError):
            marks.append((file.parent.name, file.name, file.stat().st_size, file.stat().st_mtime_ns))
    return digest_of(marks)
