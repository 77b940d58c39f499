"""Gives each run a worker process in a free slot.

Threads start one process per run, since in a pool of reused processes one crash aborts the others and each keeps
its first GPU.
"""

import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence

from joblib import Parallel, delayed

from drbench.schedule.devices import Slot
from drbench.store import RunFolder

WORKER = (sys.executable, "-P", "-m", "drbench.training.worker")


class Launcher:
    def __init__(self, slots: Sequence[Slot], command: Sequence[str] = WORKER) -> None:
        self._command = command
        self._free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in slots:
            self._free.put(slot)
        self._threads = len(slots)
        self._guard = threading.Lock()
        self._workers: dict[RunFolder, tuple[Slot, subprocess.Popen[bytes]]] = {}
        self._stopped = False

    def run(self, folders: Sequence[RunFolder]) -> Iterator[RunFolder]:
        """Yield each folder as its worker ends, finished or failed."""
        parallel = Parallel(
            self._threads, backend="threading", batch_size=1, pre_dispatch="all", return_as="generator_unordered"
        )
        return iter(parallel(delayed(self._run_one)(folder) for folder in folders))

    def active(self) -> dict[RunFolder, Slot]:
        with self._guard:
            return {folder: slot for folder, (slot, _) in self._workers.items()}

    def stop(self) -> None:
        """End the workers and start no more. Their runs can be resumed, since every write is atomic."""
        with self._guard:
            self._stopped = True
            processes = [process for _, process in self._workers.values()]
        for process in processes:
            process.kill()
            process.wait()

    def _run_one(self, folder: RunFolder) -> RunFolder:
        slot = self._free.get()
        try:
            status = self._work(folder, slot)
        except OSError as error:
            folder.fail(f"the worker could not start: {error}")
        else:
            if not (self._stopped or folder.is_done() or folder.failure()):
                folder.fail(_cause_of_death(status))
        finally:
            self._free.put(slot)
        return folder

    def _work(self, folder: RunFolder, slot: Slot) -> int:
        with self._guard:
            if self._stopped:
                return 0
            with folder.log_file.open("ab") as log:
                process = subprocess.Popen(
                    [*self._command, str(folder.path.absolute()), slot.device],
                    stdin=subprocess.PIPE,  # the worker exits when this closes
                    stdout=log,
                    stderr=log,
                    env=slot.environment(),
                    start_new_session=True,  # so that Ctrl-C reaches the scheduler alone
                )
            self._workers[folder] = (slot, process)
        with process:
            status = process.wait()
        with self._guard:
            del self._workers[folder]
        return status


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"the worker exited with status {status}"
    hint = ", which often means that the machine ran out of memory" if status == -signal.SIGKILL else ""
    return f"the worker was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
