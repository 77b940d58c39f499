"""Takes a grid through its checks to this machine's devices or to Slurm, and says what is happening."""

import shlex
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import typer
from rich.filesize import decimal

from drbench.cli import output

if TYPE_CHECKING:
    from drbench.schedule.devices import Slot
    from drbench.schedule.grid import Grid
    from drbench.schedule.preflight import Places, ReadyRun
    from drbench.schedule.slurm.cluster import Cluster
    from drbench.training.caches import Caches


def train_grid(grid: "Grid", slots: "list[Slot]", places: "Places", keep_weights: bool = True) -> "list[ReadyRun]":
    from drbench.cli.run_display import RunDisplay
    from drbench.schedule.execution import Mirror, execute
    from drbench.schedule.remaining import Remaining

    runs, pending = _check(grid, places, keep_weights, ", ".join(dict.fromkeys(slot.name for slot in slots)))
    if not pending:
        _note_requested(runs, places)
        Mirror(places.store, output.warn).sync()
        return runs
    from drbench.schedule.workload import Workload  # imports timm, which a finished grid need not wait for

    workload = Workload(pending)
    _announce_caches((workload.caches_on(run, slot) for run in pending for slot in set(slots)), places)
    for run in pending:
        run.enqueue()
    _note_requested(runs, places)
    sizes = {run.folder: (run.variant, workload.costs[run.folder]) for run in pending}
    display = RunDisplay(Remaining(sizes, len(slots)))
    try:
        with display.bars:
            execute(workload.tasks(), slots, places.store, display)
    except KeyboardInterrupt:
        output.note("Stopped. The same command resumes each run from its last epoch.")
        raise typer.Exit(130) from None
    return runs


def submit_grid(grid: "Grid", cluster: "Cluster", places: "Places", keep_weights: bool) -> "list[ReadyRun]":
    from drbench.schedule.slurm.submission import expected_caches, submit
    from drbench.schedule.workload import Workload

    runs, pending = _check(grid, places, keep_weights, f"Slurm, on {'GPUs' if cluster.uses_gpus else 'CPUs'}")
    workload = Workload(pending)
    _announce_caches((expected_caches(workload, run, cluster) for run in pending), places)
    submission = submit(workload, cluster, places.store)
    _note_requested(runs, places)
    if waiting := len(pending) - submission.runs:
        output.note(f"{output.count(waiting, 'run')} in the queue already.")
    if submission.runs:
        first, *arrays = submission.job_ids
        output.note(
            f"Submitted {output.count(submission.runs, 'run')} as job {', '.join(arrays)}, after the caches in job "
            f"{first}. `scancel {' '.join(submission.job_ids)}` stops them."
        )
    output.note("You can log out. `bench status` shows the progress, and `bench report` what has finished.")
    return runs


def require_finished(runs: "list[ReadyRun]") -> None:
    if failed := sum(not run.folder.is_done() for run in runs):
        output.note(f"{failed:,} of {output.count(len(runs), 'run')} failed. The same command retries them.", "red")
        raise typer.Exit(1)


def _check(grid: "Grid", places: "Places", keep_weights: bool, where: str) -> "tuple[list[ReadyRun], list[ReadyRun]]":
    """All runs, and the unfinished ones."""
    from drbench.schedule.preflight import check
    from drbench_datasets.audit import leaks

    command = shlex.join(["bench", *sys.argv[1:]])
    with output.progress_bars() as progress:
        runs = check(grid.runs, places, keep_weights=keep_weights, command=command, progress=progress)
    datasets = {run.spec.dataset: run.dataset for run in runs}
    if leaking := [f"{name} ({found})" for name, dataset in datasets.items() if (found := leaks(dataset))]:
        output.warn(f"Leaks in {', '.join(leaking)}. `bench data audit` lists them.")
    pending = [run for run in runs if not run.folder.is_done()]
    todo = f"{len(pending):,} to train on {where}" if pending else "nothing to train"
    output.note(f"{output.count(len(runs), 'run')}: {len(runs) - len(pending):,} finished earlier, {todo}.")
    return runs, pending


def _announce_caches(plans: "Iterable[Caches]", places: "Places") -> None:
    from drbench.schedule.disk import caches_to_write

    for array in caches_to_write(plans, places.cache):
        output.note(f"Caching {array.title} will take {decimal(array.nbytes)} in {array.folder.parent}.")


def _note_requested(runs: "list[ReadyRun]", places: "Places") -> None:
    for run in runs:
        run.folder.tidy()  # a worker may have been killed between finishing and tidying up
    places.store.note_requested(run.spec.cell_id for run in runs)
