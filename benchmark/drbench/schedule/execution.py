"""Trains a checked grid on this machine, while a second thread keeps the display and MLflow up to date."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from drbench.schedule.devices import Slot
from drbench.schedule.launcher import Launcher, Outcome, Task
from drbench.store import Activity, RunFolder, Store
from drbench.tracking import Tracker
from drbench.wording import mlflow_lags

_SECONDS_BETWEEN_POLLS = 0.5
_SECONDS_BETWEEN_SYNCS = 5.0


class Display(Protocol):
    def show(self, active: dict[RunFolder, tuple[Slot, Activity | None]]) -> None: ...

    def ended(self, outcome: Outcome) -> None: ...

    def warn(self, message: str) -> None: ...


class Mirror:
    """Keeps MLflow in step. Its faults never stop training, since the folders hold everything."""

    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self._store = store
        self._warn = warn
        self._tracker: Tracker | None = None
        self._warned = False

    def sync(self, folders: Sequence[RunFolder] | None = None) -> None:
        """The given folders, or all of them."""
        try:
            tracker, self._tracker = self._tracker, None  # after a fault, start afresh and catch up on everything
            if tracker is None or folders is None:
                tracker = tracker or Tracker(self._store)
                tracker.sync_all()
            else:
                tracker.sync(folders)
            self._tracker, self._warned = tracker, False
        except Exception as error:
            if not self._warned:
                self._warn(mlflow_lags(str(error).partition("\n")[0]))
            self._warned = True


def execute(tasks: Sequence[Task], slots: Sequence[Slot], store: Store, display: Display) -> None:
    launcher, mirror = Launcher(slots, warn=display.warn), Mirror(store, display.warn)
    over = threading.Event()
    touched: set[RunFolder] = set()

    def poll() -> None:
        while not over.wait(_SECONDS_BETWEEN_POLLS):
            display.show({folder: (slot, folder.activity()) for folder, slot in launcher.active().items()})

    def sync() -> None:
        while not over.is_set():
            ended = [touched.pop() for _ in range(len(touched))]
            mirror.sync([*ended, *launcher.active()])
            over.wait(_SECONDS_BETWEEN_SYNCS)

    threads = [threading.Thread(target=job, daemon=True) for job in (poll, sync)]
    for thread in threads:
        thread.start()
    try:
        for outcome in launcher.run(tasks):
            touched.add(outcome.folder)
            display.ended(outcome)
    finally:
        launcher.stop()
        over.set()
    for thread in threads:
        thread.join()
    mirror.sync()
