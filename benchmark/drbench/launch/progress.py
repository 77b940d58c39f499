"""Follows a grid while it trains: what its observer is told, and the time that is left."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from drbench.launch.devices import Slot
from drbench.launch.launcher import Launcher, Outcome, Task
from drbench.results.folder import Activity, RunFolder
from drbench_datasets.parallel import Progress, silent

logger = logging.getLogger("drbench")

_SECONDS_BETWEEN_POLLS = 0.5
_SECONDS_BETWEEN_SYNCS = 5.0


class Remaining:
    """The time that a grid has left, from the pace so far."""

    def __init__(self, runs: Mapping[Any, tuple[Hashable, float]], slots: int) -> None:
        """Each run has a kind and a size. Within a kind, time is proportional to size."""
        self.runs = runs
        self.slots = slots
        self._shares: dict[Hashable, float] = {}
        self._timed_size: dict[Hashable, float] = defaultdict(float)
        self._timed_seconds: dict[Hashable, float] = defaultdict(float)

    def advance(self, run: Hashable, share: float) -> None:
        """Note the share of a run that is done. Its first report adds nothing to the pace: it may have been resumed."""
        kind, size = self.runs[run]
        before = self._shares.get(run, share)
        self._shares[run] = max(before, share)
        self._timed_size[kind] += (self._shares[run] - before) * size

    def drop(self, run: Hashable) -> None:
        self._shares[run] = 1.0

    def spend(self, run: Hashable, seconds: float) -> None:
        """Count time in which the run started or trained. Building caches is not repeated, so it is left out."""
        self._timed_seconds[self.runs[run][0]] += seconds

    @property
    def share_done(self) -> float:
        return sum(self._shares.values()) / (len(self.runs) or 1)

    @property
    def seconds(self) -> float | None:
        """The seconds that are left, or None before any timing. A kind that is not timed yet gets the mean pace."""
        paces = {kind: self._timed_seconds[kind] / size for kind, size in self._timed_size.items() if size}
        if not paces:
            return None
        usual = sum(paces.values()) / len(paces)
        left = [
            (1 - self._shares.get(run, 0)) * size * paces.get(kind, usual) for run, (kind, size) in self.runs.items()
        ]
        return max(*left, sum(left) / self.slots)


class Observer:
    """Is told what a grid is doing. This one tells the logger `drbench`, and the command line draws instead."""

    def note(self, message: str) -> None:
        logger.info("%s", message)

    def warn(self, message: str) -> None:
        logger.warning("%s", message)

    def checking(self) -> AbstractContextManager[Progress]:
        return nullcontext(silent)

    def training(self, remaining: Remaining) -> AbstractContextManager[object]:
        return nullcontext()

    def show(self, active: Mapping[RunFolder, tuple[Slot, Activity | None]]) -> None:
        """Hear what each active run is doing. A log has no place for progress bars, so this one ignores it."""

    def ended(self, outcome: Outcome) -> None:
        is_troubled = outcome.failure or outcome.folder.diverged_fits()
        logger.log(logging.WARNING if is_troubled else logging.INFO, "%s", outcome)


def execute(
    tasks: Sequence[Task], slots: Sequence[Slot], observer: Observer, sync: Callable[[list[RunFolder]], None]
) -> None:
    """Train on this machine, while two more threads tell the observer, and `sync` the folders that have changed."""
    launcher, over = Launcher(slots, warn=observer.warn), threading.Event()
    touched: set[RunFolder] = set()

    def keep_showing() -> None:
        while not over.wait(_SECONDS_BETWEEN_POLLS):
            observer.show({folder: (slot, folder.activity()) for folder, slot in launcher.active().items()})

    def keep_syncing() -> None:
        while not over.is_set():
            ended = [touched.pop() for _ in range(len(touched))]
            sync([*ended, *launcher.active()])
            over.wait(_SECONDS_BETWEEN_SYNCS)

    threads = [threading.Thread(target=job, daemon=True) for job in (keep_showing, keep_syncing)]
    for thread in threads:
        thread.start()
    try:
        for outcome in launcher.run(tasks):
            touched.add(outcome.folder)
            observer.ended(outcome)
    finally:
        launcher.stop()
        over.set()
    for thread in threads:
        thread.join()
