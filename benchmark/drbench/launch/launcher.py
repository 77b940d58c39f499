"""Gives each run a worker process in a free slot, and another device if that one fails it.

Threads start one process per run, since in a pool of reused processes one crash aborts the others and each keeps
its first GPU.
"""

import json
import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from joblib import Parallel, delayed

from drbench.core.system import module_command
from drbench.launch.devices import Slot, probe
from drbench.results.folder import RunFolder
from drbench.training.worker import DEVICE_FAILED, DISK_FULL, disk_full, is_disk_full
from drbench_datasets.protocols import protocol_of

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.25
_FIRST_PAUSE, _LONGEST_PAUSE = 15, 300  # seconds before a GPU that has failed is tested again
_PAUSES_IN_AN_HOUR = 16


@dataclass(eq=False)
class Task:
    """A run to train, the caches that it would have to build in a given slot, and how its attempts have gone."""

    folder: RunFolder
    missing_caches: Callable[[Slot], set[Path]] = lambda slot: set()
    causes: list[str] = field(default_factory=list)
    failed_on: list[str] = field(default_factory=list)
    """The devices that then passed their test."""


@dataclass(frozen=True)
class Outcome:
    """How a run has ended, with the cause if it has failed."""

    folder: RunFolder
    failure: str | None = None

    def __str__(self) -> str:
        folder = self.folder
        if not folder.is_done():
            return f"{folder.spec.label} failed: {self.failure}\n  Log: {folder.log_file}"
        chosen, diverged = folder.chosen(), folder.diverged_fits()
        epochs = f"epoch{'s' if len(chosen.epochs) > 1 else ''} {', '.join(map(str, chosen.epochs))}"
        lost = f"; {diverged} of {len(folder.fits())} fits diverged" if diverged else ""
        seen = (folder.predictions("seen") or {}).get("seen", ())
        way = "" if protocol_of(folder.spec.protocol).has_validation and not any(seen) else " as published"
        metrics = f"QWK {chosen.metrics['qwk']:.3f}, F1 {chosen.metrics['f1']:.3f}"
        return f"{folder.spec.label}: {metrics}{way} at {epochs}{lost}"


class Workers:
    """One slot's worker processes.

    Each slot has its own fork server, since threads, allocator and visible GPUs are fixed as a process starts.
    """

    def __init__(self, slot: Slot, command: Sequence[str] = ()) -> None:
        self.slot = slot
        self.failed: set[Task] = set()
        self.pauses = 0
        """`failed` and `pauses` count from the last run that was finished here."""
        self._command = command
        self._guard = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def train(self, folder: RunFolder) -> int:
        """Train a run in a new worker, and return its exit status, or minus the signal that ended it."""
        with self._guard:
            if self._is_closed:
                return -signal.SIGKILL
            if self._server is None or self._server.poll() is not None:
                self._server, self._replies = self._start(folder)
            server = self._server
        assert server.stdin is not None
        with suppress(BrokenPipeError):
            server.stdin.write(json.dumps([str(folder.path.absolute()), self.slot.device]).encode() + b"\n")
        if reply := self._replies.readline():
            return int(reply)
        with self._guard:
            self._end()
        return server.returncode

    def close(self) -> None:
        """End any worker, and start no more."""
        with self._guard:
            self._is_closed = True
            self._end()

    def _start(self, first: RunFolder) -> tuple[subprocess.Popen[bytes], BinaryIO]:
        replies, theirs = os.pipe()
        with os.fdopen(theirs, "wb"), first.log_file.open("ab") as log:
            server = subprocess.Popen(
                [*module_command("drbench.training.worker"), "--serve", str(theirs), *self._command],
                bufsize=0,
                stdin=subprocess.PIPE,  # the server and its worker exit when this closes
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
                env=self.slot.environment(),
                start_new_session=True,  # so that Ctrl-C reaches the launcher alone
            )
        return server, os.fdopen(replies, "rb")

    def _end(self) -> None:
        if self._server is not None and self._server.returncode is None:
            with self._server, suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
        self._server = None


class Launcher:
    """Trains runs in slots. A slot whose GPU fails is paused, until that passes a test again.

    Each slot is paused on its own, since a GPU may have room for one of our processes and not for a second.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        command: Sequence[str] = (),
        interruptions: Collection[int] = (),
        warn: Callable[[str], None] = logger.warning,
        patience: int = _PAUSES_IN_AN_HOUR,
    ) -> None:
        """A worker that one of the signals in `interruptions` ends has not failed. `command` replaces our worker.

        If all slots are paused, the runs wait until each has had `patience` pauses.
        """
        self._interruptions = interruptions
        self._warn = warn
        self._patience = patience
        self._all = [Workers(slot, command) for slot in slots]
        self._free = list(self._all)
        self._paused: dict[Workers, str] = {}
        self._guard = threading.Lock()
        self._waiting: list[Task] = []
        self._active: dict[Task, Slot] = {}
        self._finished: set[Task] = set()
        self._stopped = threading.Event()

    def run(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """Start the tasks in their order, passing over those that could only wait. Yield each as it ends."""
        self._waiting = list(tasks)
        threads = max(2, len(self._all))  # given one, joblib would start nothing until the caller iterates
        pool = Parallel(threads, backend="threading", batch_size=1, pre_dispatch="all", return_as="generator_unordered")
        return filter(None, pool(delayed(self._end_one)() for _ in tasks))

    def active(self) -> dict[RunFolder, Slot]:
        with self._guard:
            return {task.folder: slot for task, slot in self._active.items()}

    def stop(self) -> None:
        """End the workers and start no more. Their runs can be resumed, since every write is atomic."""
        self._stopped.set()
        for workers in self._all:
            workers.close()

    def _end_one(self) -> Outcome | None:
        while not self._stopped.is_set():
            if not (taken := self._take()):
                self._stopped.wait(_SECONDS_BETWEEN_LOOKS)
                continue
            task, workers = taken
            if outcome := self._attempt(task, workers) if workers else self._give_up(task):
                with self._guard:
                    if not (self._waiting or self._active):
                        self.stop()
                return outcome
        return None

    def _take(self) -> tuple[Task, Workers | None] | None:
        """Take the first task that can start, with its workers; or one for which no device is left, with None."""
        with self._guard:
            for each in list(self._free):
                if each.slot.found.problem or len(each.failed & self._finished) > 1:
                    self._pause(each, each.slot.found.problem or "It failed runs that other GPUs then finished.")
            working = {each.slot.name for each in self._all if each not in self._paused}
            if not (self._free if working else min(each.pauses for each in self._all) >= self._patience):
                return None
            building = {cache for task, used in self._active.items() for cache in task.missing_caches(used)}
            for task in self._waiting:
                # A GPU can pass its test and still be at fault, so every GPU gets a try, and a lone one gets two.
                devices = working - set(task.failed_on) or (working if len(task.failed_on) < 2 else set())
                free = (each for each in self._free if each.slot.name in devices)
                workers = next((each for each in free if _can_start(task, each.slot, building)), None)
                if workers or not devices:
                    self._waiting.remove(task)
                    if workers:
                        self._free.remove(workers)
                        self._active[task] = workers.slot
                    return task, workers
        return None

    def _attempt(self, task: Task, workers: Workers) -> Outcome | None:
        """Train the task once, and return its outcome, or None if it waits for another try."""
        folder, slot = task.folder, workers.slot
        status, cause = self._work(folder, workers)
        is_final = cause is None or slot.gpu is None or status == DISK_FULL or folder.failed_by_itself()
        problem = "" if is_final else cause if status == DEVICE_FAILED else probe(slot).problem
        with self._guard:
            del self._active[task]
            self._free.append(workers)
            if folder.is_done():
                self._finished.add(task)
                workers.failed, workers.pauses = set(), 0
            if problem:
                self._pause(workers, problem)
            # A run may itself bring down every GPU that tries it, and then no failure ever counts against it.
            if is_final or len(task.causes) >= len(self._all) + _PAUSES_IN_AN_HOUR:
                return Outcome(folder, cause)
            if not problem:
                if not task.failed_on:
                    self._warn(f"{folder.spec.label} failed on {slot.name}, and will be tried again: {cause}")
                task.failed_on.append(slot.name)
                workers.failed.add(task)
            folder.failure_file.unlink(missing_ok=True)
            # A run that keeps failing may be what brings the GPUs down, and must not hold up the others.
            self._waiting.insert(len(self._waiting) if task.causes else 0, task)
            task.causes.append(str(cause))
        return None

    def _give_up(self, task: Task) -> Outcome:
        cause = task.causes[-1] if task.causes else f"no GPU is left. {self._paused.get(self._all[0], '')}"
        task.folder.fail(cause)
        return Outcome(task.folder, cause)

    def _pause(self, workers: Workers, problem: str) -> None:
        """Take a free slot out of use, and test it in the background. The caller holds the guard."""
        if not (workers.slot.found.problem or any(each.slot.name == workers.slot.name for each in self._paused)):
            self._warn(f"{workers.slot.name} is paused until it passes a test again. {problem}")
        self._free.remove(workers)
        self._paused[workers], workers.failed = problem, set()
        threading.Thread(target=self._take_back, args=[workers], daemon=True).start()

    def _take_back(self, workers: Workers) -> None:
        while not self._stopped.wait(min(_FIRST_PAUSE * 2**workers.pauses, _LONGEST_PAUSE)):
            slot = replace(workers.slot, found=probe(workers.slot))
            with self._guard:
                workers.slot, workers.pauses = slot, workers.pauses + 1
                if not slot.found.problem:
                    del self._paused[workers]
                    self._free.append(workers)
                    if all(each.slot.name != slot.name for each in self._paused):
                        self._warn(f"{slot.name} has passed its test, and is used again.")
                    return

    def _work(self, folder: RunFolder, workers: Workers) -> tuple[int, str | None]:
        """The worker's exit status and, if the run has failed, the cause."""
        try:
            status = 0 if folder.is_done() else workers.train(folder)
        except OSError as error:
            status = DISK_FULL if is_disk_full(error) else 1
            cause = disk_full(folder) if status == DISK_FULL else f"the worker could not start: {error}"
        else:
            if self._stopped.is_set() or folder.is_done() or -status in self._interruptions:
                return status, None
            if recorded := folder.failure():
                return status, recorded
            cause = _cause_of_death(folder, status)
            if status == -signal.SIGKILL and workers.slot.gpu is None:  # the system's only sign of a full memory
                with suppress(OSError):
                    folder.short_of_memory_file.touch()
        folder.fail(cause)
        return status, cause


def _can_start(task: Task, slot: Slot, building: set[Path]) -> bool:
    """Whether a task can start: not while a worker builds its caches, nor while another `bench run` trains it."""
    is_blocked = building and (slot.caching_threads or building & task.missing_caches(slot))
    return not is_blocked and not (task.folder.work.exists() and task.folder.is_locked())


def _cause_of_death(folder: RunFolder, status: int) -> str:
    if status == DISK_FULL:
        return disk_full(folder)
    if status >= 0:
        return f"the worker exited with status {status}"
    hint = ", which often means that the machine ran out of memory" if status == -signal.SIGKILL else ""
    return f"the worker was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
