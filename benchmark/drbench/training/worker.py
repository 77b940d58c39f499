"""The process that trains one run: `python -P -m drbench.training.worker FOLDER DEVICE`."""

import gc
import logging
import os
import sys
import threading
from pathlib import Path

from drbench.errors import InputError
from drbench.store import RunFolder
from drbench_datasets.errors import DataError

logger = logging.getLogger(__name__)


def work(folder: RunFolder, device: str) -> bool:
    """Whether the run is now finished. If not, the folder holds the cause."""
    with folder.lock:  # waits while another `bench run` trains the same run
        if folder.is_done():
            return True
        folder.work.mkdir(exist_ok=True)
        folder.failure_file.unlink(missing_ok=True)
        try:
            gc.disable()  # collecting among the objects that imports make costs a second, and frees nothing
            from drbench.training.run import train  # after the lock, so that the run shows as running meanwhile

            gc.freeze()
            gc.enable()
            train(folder, device)
        except Exception as error:
            logger.exception("The run failed")
            is_explained = isinstance(error, InputError | DataError)
            folder.fail(str(error) if is_explained else f"{type(error).__name__}: {error}")
            return False
    return True


def _exit_with_parent() -> None:
    # The scheduler holds the other end of standard input, which closes however it dies.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    path, device = sys.argv[1:]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.exit(0 if work(RunFolder(Path(path)), device) else 1)


if __name__ == "__main__":
    main()
