"""Runs a grid, and shows its progress in the terminal."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from drbench.cli import output

if TYPE_CHECKING:
    from drbench.cli.run_display import RunDisplay
    from drbench.schedule.devices import Slot
    from drbench.schedule.grid import Grid
    from drbench.schedule.preflight import Places, ReadyRun
    from drbench.schedule.remaining import Remaining
    from drbench.schedule.runner import Runner
    from drbench.schedule.slurm.cluster import Cluster


class _Terminal:
    note = staticmethod(output.note)
    warn = staticmethod(output.warn)
    checking = staticmethod(output.progress_bars)

    @contextmanager
    def training(self, remaining: "Remaining") -> "Iterator[RunDisplay]":
        from drbench.cli.run_display import RunDisplay

        display = RunDisplay(remaining)
        try:
            with display.bars:
                yield display
        except KeyboardInterrupt:
            output.note("Stopped. The same command resumes each run from its last epoch.")
            raise typer.Exit(130) from None


def terminal_runner(
    places: "Places", keep_weights: bool = True, compile: str = "auto", deterministic: bool = False
) -> "Runner":
    from drbench.schedule.runner import Runner

    return Runner(places, _Terminal(), keep_weights, shlex.join(["bench", *sys.argv[1:]]), compile, deterministic)


def train_grid(grid: "Grid", slots: "list[Slot]", places: "Places", keep_weights: bool = True) -> "list[ReadyRun]":
    return terminal_runner(places, keep_weights).train(grid, slots)


def submit_grid(grid: "Grid", cluster: "Cluster", places: "Places", keep_weights: bool) -> "list[ReadyRun]":
    return terminal_runner(places, keep_weights).submit(grid, cluster)


def require_finished(runs: "list[ReadyRun]") -> None:
    if failed := sum(not run.folder.is_done() for run in runs):
        output.note(f"{failed:,} of {output.count(len(runs), 'run')} failed. The same command retries them.", "red")
        raise typer.Exit(1)
