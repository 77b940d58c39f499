"""Gives each run a worker process in a free slot.

Threads start one process per run, since in a pool of reused processes one crash aborts the others and each keeps
its first GPU.
"""

import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from joblib import Parallel, delayed

from drbench.schedule.devices import Slot
from drbench.store import RunFolder
from drbench.training.worker import DISK_FULL, disk_full, is_disk_full

WORKER = (sys.executable, "-P", "-m", "drbench.training.worker")

_SECONDS_BETWEEN_LOOKS = 0.25


@dataclass(frozen=True, eq=False)
class Task:
    folder: RunFolder
    missing_caches: Callable[[Slot], set[Path]] = lambda slot: set()


@dataclass(frozen=True)
class Outcome:
    folder: RunFolder
    failure: str | None = None

    def __str__(self) -> str:
        folder = self.folder
        if not folder.is_done():
            return f"{folder.spec.label} failed: {self.failure}\n  Log: {folder.log_file}"
        chosen, diverged = folder.chosen(), folder.diverged_fits()
        epochs = f"epoch{'s' if len(chosen.epochs) > 1 else ''} {', '.join(map(str, chosen.epochs))}"
        lost = f"; {diverged} of {len(folder.fits())} fits diverged" if diverged else ""
        return f"{folder.spec.label}: QWK {chosen.metrics['qwk']:.3f}, F1 {chosen.metrics['f1']:.3f} at {epochs}{lost}"


class Launcher:
    def __init__(
        self, slots: Sequence[Slot], command: Sequence[str] = WORKER, interruptions: Collection[int] = ()
    ) -> None:
        """A worker that one of the signals in `interruptions` ends has not failed."""
        self._command = command
        self._interruptions = interruptions
        self._free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in slots:
            self._free.put(slot)
        self._threads = max(2, len(slots))  # given one, joblib would start nothing until the caller iterates
        self._guard = threading.Lock()
        self._waiting: list[Task] = []
        self._active: dict[Task, Slot] = {}
        self._workers: set[subprocess.Popen[bytes]] = set()
        self._stopped = threading.Event()

    def run(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """Start them in their order, passing over those that could only wait. Yield each as it ends."""
        self._waiting = list(tasks)
        parallel = Parallel(
            self._threads, backend="threading", batch_size=1, pre_dispatch="all", return_as="generator_unordered"
        )
        return filter(None, parallel(delayed(self._run_next)() for _ in tasks))

    def active(self) -> dict[RunFolder, Slot]:
        with self._guard:
            return {task.folder: slot for task, slot in self._active.items()}

    def stop(self) -> None:
        """End the workers and start no more. Their runs can be resumed, since every write is atomic."""
        with self._guard:
            self._stopped.set()
            processes = list(self._workers)
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def _run_next(self) -> Outcome | None:
        slot = self._free.get()
        while not (task := self._take(slot)):
            if self._stopped.wait(_SECONDS_BETWEEN_LOOKS):
                self._free.put(slot)
                return None
        try:
            return Outcome(task.folder, self._attempt(task.folder, slot))
        finally:
            with self._guard:
                del self._active[task]
            self._free.put(slot)

    def _take(self, slot: Slot) -> Task | None:
        """The first task whose caches no worker is building, and that no other `bench run` is training."""
        with self._guard:
            building = {cache for task, used in self._active.items() for cache in task.missing_caches(used)}
            for task in () if self._stopped.is_set() else self._waiting:
                is_blocked = building and (slot.caching_threads or building & task.missing_caches(slot))
                if not is_blocked and not (task.folder.work.exists() and task.folder.is_locked()):
                    self._waiting.remove(task)
                    self._active[task] = slot
                    return task
        return None

    def _attempt(self, folder: RunFolder, slot: Slot) -> str | None:
        """The cause, if the run fails."""
        try:
            status = self._work(folder, slot)
        except OSError as error:
            cause = disk_full(folder) if is_disk_full(error) else f"the worker could not start: {error}"
        else:
            if self._stopped.is_set() or folder.is_done() or -status in self._interruptions:
                return None
            cause = folder.failure() or _cause_of_death(folder, status)
            if status == -signal.SIGKILL and slot.gpu is None:  # the system gives no other sign of a full memory
                with suppress(OSError):
                    folder.short_of_memory_file.touch()
        folder.fail(cause)
        return cause

    def _work(self, folder: RunFolder, slot: Slot) -> int:
        with self._guard:
            if self._stopped.is_set() or folder.is_done():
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
            self._workers.add(process)
        with process:
            status = process.wait()
        with self._guard:
            self._workers.remove(process)
        return status


def _cause_of_death(folder: RunFolder, status: int) -> str:
    if status == DISK_FULL:
        return disk_full(folder)
    if status >= 0:
        return f"the worker exited with status {status}"
    hint = ", which often means that the machine ran out of memory" if status == -signal.SIGKILL else ""
    return f"the worker was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
