"""What drbench asks of the machine: default folders, git commits, and the behaviour of child processes."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import CompletedProcess
from typing import NoReturn

DATA = Path("data")
RESULTS = Path("results")
CACHING_THREADS = "DRBENCH_CACHING_THREADS"
"""The variable through which a worker is lent the idle slots' cores."""


def expand_home(path: str | os.PathLike[str]) -> Path:
    """As in a shell, a tilde that names no user stays as it is. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    if given := os.environ.get("DRBENCH_CACHE"):
        return expand_home(given)
    from platformdirs import user_cache_path  # a bare PyTorch image lacks it, and does with DRBENCH_CACHE

    return user_cache_path("drbench", appauthor=False)


def commit_of(folder: Path) -> str:
    """The commit that a folder is at, with `-dirty` if a tracked file has changed. Empty outside a repository."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    return ""


class Breakpoint(Exception):
    pass


def _refuse(*_: object, **__: object) -> NoReturn:
    caller = sys._getframe(1)
    raise Breakpoint(
        f"there is a breakpoint in {caller.f_code.co_filename}, line {caller.f_lineno}. Remove it, or stop there "
        "on real batches with `bench run --debug`"
    )


@contextmanager
def no_breakpoints() -> Iterator[None]:
    """Outside `--debug` nobody could answer a debugger, so a breakpoint fails instead of waiting for ever."""
    import pdb

    hook, set_trace = sys.breakpointhook, pdb.set_trace
    pdb.set_trace = _refuse
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = _refuse
    try:
        yield
    finally:
        sys.breakpointhook, pdb.set_trace = hook, set_trace


def module_command(module: str) -> list[str]:
    """The command that runs a module. With -P, no file in the current folder can shadow a library."""
    return [sys.executable, "-P", "-m", module]


@contextmanager
def lifeline() -> Iterator[int]:
    """A standard input for a child that calls `exit_with_parent`. It closes however this process ends."""
    reading, writing = os.pipe()
    try:
        yield reading
    finally:
        os.close(reading)
        os.close(writing)


def run_child(command: Sequence[str], environment: Mapping[str, str], seconds: float) -> CompletedProcess[bytes]:
    """Run a command that calls `exit_with_parent`, and capture its output. Raises `TimeoutExpired`."""
    with lifeline() as pipe:
        return subprocess.run(command, stdin=pipe, capture_output=True, env=environment, timeout=seconds)


def exit_with_parent(pipe: int = 0) -> None:
    """End this process, and any process group that it leads, when the parent's end of the pipe closes."""

    def wait() -> None:
        os.read(pipe, 1)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def tracking_server() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None
