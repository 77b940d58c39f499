"""Live progress of a grid: bars on a terminal, and now and then a line in a log file."""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple
from datetime import timedelta

import typer
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column

from drbench.cli import output
from drbench.launch.devices import Slot
from drbench.launch.launcher import Outcome
from drbench.launch.runner import Observer, Sizes
from drbench.results.folder import TRAINING, Activity, RunFolder

_SECONDS_BETWEEN_LINES = 30
_STARTING = Activity("Starting", 0, 1)


class Remaining:
    """The time that a grid has left, from the pace so far."""

    def __init__(self, runs: Sizes) -> None:
        self.runs = runs
        self.slots = 1
        self._shares: dict[RunFolder, float] = {}
        self._timed_size: dict[Hashable, float] = defaultdict(float)
        self._timed_seconds: dict[Hashable, float] = defaultdict(float)

    def advance(self, run: RunFolder, share: float) -> None:
        """Note the share of a run that is done. Its first report adds nothing to the pace: it may have been resumed."""
        kind, size = self.runs[run]
        before = self._shares.get(run, share)
        self._shares[run] = max(before, share)
        self._timed_size[kind] += (self._shares[run] - before) * size

    def drop(self, run: RunFolder) -> None:
        self._shares[run] = 1.0

    def spend(self, run: RunFolder, seconds: float) -> None:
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
        whole = {run: size * paces.get(kind, usual) for run, (kind, size) in self.runs.items()}
        left = [(1 - self._shares.get(run, 0)) * seconds for run, seconds in whole.items()]
        return max(*left, sum(left) / self.slots)


class Terminal(Observer):
    note = staticmethod(output.note)
    warn = staticmethod(output.warn)
    checking = staticmethod(output.progress_bars)

    def __init__(self) -> None:
        self._ended: set[RunFolder] = set()
        self._guard = threading.Lock()
        self._stage_starts: dict[tuple[RunFolder, str], tuple[float, int]] = {}
        self._bars = Progress(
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
        self._overall = self._bars.add_task(_STARTING.stage, total=1, left="")
        self._tasks: dict[RunFolder, TaskID] = {}

    @contextmanager
    def training(self, sizes: Sizes) -> Iterator[None]:
        self._remaining = Remaining(sizes)
        self._last_poll = self._last_line = time.monotonic()
        try:
            with self._bars:
                yield
        except KeyboardInterrupt:
            output.note("Stopped. The same command resumes each run from its last epoch.")
            raise typer.Exit(130) from None

    def show(self, active: Mapping[RunFolder, Slot]) -> None:
        with self._guard:
            now = time.monotonic()
            lines = [self._show_run(folder, slot, now) for folder, slot in active.items() if folder not in self._ended]
            self._last_poll, self._remaining.slots = now, len(active) or self._remaining.slots  # GPUs come and go
            overall = f"{len(self._ended)} of {len(self._remaining.runs)} runs"
            left = _time_left(self._remaining.seconds)
            self._bars.update(self._overall, description=overall, completed=self._remaining.share_done, left=left)
            if self._bars.disable and now - self._last_line > _SECONDS_BETWEEN_LINES:
                output.note(" | ".join([f"{overall}, {left}", *lines]))
                self._last_line = now

    def ended(self, outcome: Outcome) -> None:
        folder = outcome.folder
        with self._guard:
            self._ended.add(folder)
            if folder in self._tasks:
                self._bars.remove_task(self._tasks.pop(folder))
            line = f"[{len(self._ended)}/{len(self._remaining.runs)}] {outcome}"
            if not folder.is_done():
                self._remaining.drop(folder)
                output.note(line, "red")
                return
            self._remaining.advance(folder, 1)
            more = len(self._ended) < len(self._remaining.runs)
            output.note(line + (f" ({_time_left(self._remaining.seconds)})" if more else ""))

    def _show_run(self, folder: RunFolder, slot: Slot, now: float) -> str:
        """Move the run's bar, and return the same as a line for a log."""
        stage, done, total = astuple(folder.activity() or _STARTING)
        if stage == TRAINING:
            self._remaining.advance(folder, done / total)
        is_cache = stage not in (TRAINING, _STARTING.stage)
        self._remaining.spend(folder, 0 if is_cache else now - self._last_poll)
        since, at_first = self._stage_starts.setdefault((folder, stage), (now, done))
        left = _time_left((now - since) * (total - done) / (done - at_first) if done > at_first else None)
        description = f"{slot.name}: {stage if is_cache else folder.spec.label}"
        if folder not in self._tasks:
            self._tasks[folder] = self._bars.add_task(description, left=left)
        self._bars.update(self._tasks[folder], description=description, completed=done, total=total, left=left)
        return f"{description}, {done / total:.0%}, {left}"


def _time_left(seconds: float | None) -> str:
    return "time left unknown" if seconds is None else f"{timedelta(seconds=round(seconds))} left"
