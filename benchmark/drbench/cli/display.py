"""Live progress of a grid: bars on a terminal, and now and then a line in a log file."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

import typer
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column

from drbench.cli import output
from drbench.launch.devices import Slot
from drbench.launch.launcher import Outcome
from drbench.launch.progress import Observer, Remaining
from drbench.results.folder import TRAINING, Activity, RunFolder
from drbench_datasets import parallel

_SECONDS_BETWEEN_LINES = 30


class Terminal(Observer):
    def __init__(self) -> None:
        self._ended: set[RunFolder] = set()
        self._guard = threading.Lock()
        self._stage_starts: dict[tuple[RunFolder, str], tuple[float, int]] = {}
        self.bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
            BarColumn(12),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}"),
            console=output.err,
            transient=True,
            expand=True,
            disable=not output.err.is_terminal,
            refresh_per_second=2,
        )
        self._overall = self.bars.add_task("Starting", total=1, left="")
        self._tasks: dict[RunFolder, TaskID] = {}

    def note(self, message: str) -> None:
        output.note(message)

    def checking(self) -> AbstractContextManager[parallel.Progress]:
        return output.progress_bars()

    @contextmanager
    def training(self, remaining: Remaining) -> Iterator[None]:
        self._remaining = remaining
        self._last_poll = self._last_line = time.monotonic()
        try:
            with self.bars:
                yield
        except KeyboardInterrupt:
            output.note("Stopped. The same command resumes each run from its last epoch.")
            raise typer.Exit(130) from None

    def show(self, active: Mapping[RunFolder, tuple[Slot, Activity | None]]) -> None:
        with self._guard:
            now = time.monotonic()
            lines = []
            for folder, (slot, latest) in active.items():
                if folder in self._ended:
                    continue
                activity = latest or Activity("Starting", 0, 1)
                if activity.stage == TRAINING:
                    self._remaining.advance(folder, activity.done / activity.total)
                is_cache = activity.stage not in (TRAINING, "Starting")
                self._remaining.spend(folder, 0 if is_cache else now - self._last_poll)
                description = f"{slot.name}: {activity.stage if is_cache else folder.spec.label}"
                left = _time_left(self._stage_seconds(folder, activity, now))
                if folder not in self._tasks:
                    self._tasks[folder] = self.bars.add_task(description, left=left)
                self.bars.update(
                    self._tasks[folder],
                    description=description,
                    completed=activity.done,
                    total=activity.total,
                    left=left,
                )
                lines.append(f"{description}, {activity.done / activity.total:.0%}, {left}")
            self._last_poll, self._remaining.slots = now, len(active) or self._remaining.slots  # GPUs come and go
            overall = f"{len(self._ended)} of {len(self._remaining.runs)} runs"
            left = _time_left(self._remaining.seconds)
            self.bars.update(self._overall, description=overall, completed=self._remaining.share_done, left=left)
            if self.bars.disable and now - self._last_line > _SECONDS_BETWEEN_LINES:
                output.note(" | ".join([f"{overall}, {left}", *lines]))
                self._last_line = now

    def ended(self, outcome: Outcome) -> None:
        folder = outcome.folder
        with self._guard:
            self._ended.add(folder)
            if folder in self._tasks:
                self.bars.remove_task(self._tasks.pop(folder))
            line = f"[{len(self._ended)}/{len(self._remaining.runs)}] {outcome}"
            if not folder.is_done():
                self._remaining.drop(folder)
                output.note(line, "red")
                return
            self._remaining.advance(folder, 1)
            more = len(self._ended) < len(self._remaining.runs)
            output.note(line + (f" ({_time_left(self._remaining.seconds)})" if more else ""))

    def warn(self, message: str) -> None:
        output.warn(message)

    def _stage_seconds(self, folder: RunFolder, activity: Activity, now: float) -> float | None:
        since, done = self._stage_starts.setdefault((folder, activity.stage), (now, activity.done))
        advance = activity.done - done
        return (now - since) * (activity.total - activity.done) / advance if advance > 0 else None


def _time_left(seconds: float | None) -> str:
    return "time left unknown" if seconds is None else f"{timedelta(seconds=round(seconds))} left"
