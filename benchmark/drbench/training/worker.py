"""The process that trains one run, and the fork server that starts such processes quickly.

To train a run by hand: `python -P -m drbench.training.worker FOLDER DEVICE`.
"""

import errno
import gc
import json
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from drbench.core.system import Breakpoint, exit_with_parent, module_command, no_breakpoints
from drbench.errors import DeviceError, InputError
from drbench.results.folder import RunFolder
from drbench_datasets.errors import DataError

logger = logging.getLogger(__name__)

DEVICE_FAILED = errno.ENODEV
"""An exit status: no run could have trained on this device."""
DISK_FULL = errno.ENOSPC
"""An exit status, since a full disk may leave no other way to say so."""


def work(folder: RunFolder, device: str) -> int:
    """Train a run under its lock, and return the exit status. Unless that is 0, the folder holds the cause."""
    from drbench.training.device import ShortOfMemory  # the launcher imports this module, and need not wait for torch
    from drbench.training.run import train
    from drbench.training.trainer import Diverged

    with folder.lock:  # waits while another `bench run` trains the same run
        if folder.is_done():
            return 0
        try:
            folder.work.mkdir(exist_ok=True)
            folder.failure_file.unlink(missing_ok=True)
            with no_breakpoints():
                train(folder, device)
        except Exception as error:
            logger.exception("The run failed")
            if is_disk_full(error):
                folder.fail(disk_full(folder), by_itself=True)
                return DISK_FULL
            is_explained = isinstance(error, InputError | DataError | Breakpoint)
            folder.fail(
                str(error) if is_explained else f"{type(error).__name__}: {error}",
                by_itself=(is_explained or isinstance(error, Diverged))
                and not isinstance(error, DeviceError | ShortOfMemory),
            )
            return DEVICE_FAILED if isinstance(error, DeviceError) else 1
    return 0


def work_and_exit(folder: RunFolder, device: str) -> NoReturn:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    exit_with_parent()  # the launcher holds the other end of standard input
    status = work(folder, device)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # an orderly exit takes a second, and changes the status if the log cannot be written


def serve(replies: int, command: Sequence[str]) -> None:
    """Fork a worker for each line of standard input, which names a folder and a device, and answer with its status.

    This process has imported torch and has not touched a GPU. Every run is a fork of its own, so nothing that one run
    does reaches the next. A `command` is started in place of our worker.
    """
    if not command:
        _import_training()
    for line in sys.stdin.buffer:
        path, device = json.loads(line)
        if not (pid := os.fork()):
            os.close(replies)
            _become_worker(RunFolder(Path(path)), device, command)
        os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def disk_full(folder: RunFolder) -> str:
    return f"the disk of {folder.path.parents[1]} or of the caches is full; free some space, and the run will resume"


def is_disk_full(error: BaseException | None) -> bool:
    is_cause = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_cause or (error is not None and is_disk_full(error.__context__))


def _import_training() -> None:
    gc.disable()  # collecting among the objects that imports make costs a second, and frees nothing
    import scipy.cluster.hierarchy  # noqa: F401, since every split would import it
    import torch._dynamo  # noqa: F401, since every optimiser would import it

    import drbench.training.run  # noqa: F401
    from drbench_methods.registry import registry

    registry()
    gc.freeze()
    gc.enable()


def _become_worker(folder: RunFolder, device: str, command: Sequence[str]) -> NoReturn:
    try:
        with folder.log_file.open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
    except OSError as error:
        os._exit(DISK_FULL if is_disk_full(error) else 1)
    # Should some import have started CUDA after all, a fork could not use it.
    if command or sys.modules["torch"].cuda._is_in_bad_fork():
        words = [*(command or module_command("drbench.training.worker")), str(folder.path), device]
        os.execvp(words[0], words)
    work_and_exit(folder, device)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        with suppress(BrokenPipeError):  # the launcher was killed
            serve(int(sys.argv[2]), sys.argv[3:])
    else:
        work_and_exit(RunFolder(Path(sys.argv[1])), sys.argv[2])
