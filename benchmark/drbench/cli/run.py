"""`bench run`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.options import DATA, RESULTS, Data, Json, Plugins, Results, cache_folder
from drbench.cli.status import run_record
from drbench.settings import describe

if TYPE_CHECKING:
    from drbench.schedule.devices import Slot
    from drbench.schedule.grid import Grid
    from drbench.schedule.preflight import ReadyRun


def run(
    methods: Annotated[str | None, typer.Option(metavar="LIST|all", help="See `bench list`.")] = None,
    datasets: Annotated[
        str | None, typer.Option(metavar="LIST|all", help="all, the default, is the paper's four.")
    ] = None,
    backbone: Annotated[str | None, typer.Option(metavar="LIST", help="The default is vit-b16.")] = None,
    seeds: Annotated[str, typer.Option(metavar="LIST", help="One run is trained for each.")] = "0,1,2",
    suite: Annotated[
        str | None, typer.Option(metavar="NAME", help="table1, table2, fig2, paper or stage-aware.")
    ] = None,
    profile: Annotated[str, typer.Option(metavar="paper|laptop|smoke", help="The scale of the recipe.")] = "paper",
    protocol: Annotated[
        str, typer.Option(metavar="paper|holdout", help="holdout chooses the epoch on other images than it reports.")
    ] = "paper",
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=V,V...", help="Such as epochs=10 or dodr.k=15. Several values make a grid."),
    ] = None,
    plugins: Plugins = None,
    devices: Annotated[str, typer.Option(metavar="auto|cpu|0,1", help="auto is every GPU, or else the CPU.")] = "auto",
    jobs_per_device: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Runs that share a device.")] = 1,
    data: Data = DATA,
    results: Results = RESULTS,
    no_weights: Annotated[bool, typer.Option("--no-weights", help="Keep no trained weights, to save disk.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs and estimate the disk.")] = False,
    json: Json = False,
) -> None:
    """Train a grid of methods, datasets and seeds. Finished runs are skipped, and interrupted ones resume."""
    from drbench.schedule.devices import make_slots
    from drbench.schedule.grid import Request, expand
    from drbench_datasets.root import Root

    grid = expand(
        Request(methods, datasets, backbone, seeds, profile, assignments or (), suite, plugins or (), protocol),
        Root(data),
    )
    for warning in grid.warnings:
        output.warn(warning)
    if dry_run:
        _show_plan(grid, data, not no_weights, json)
        return
    runs = train_grid(grid, make_slots(devices, jobs_per_device), data, results, cache_folder(), not no_weights)
    if json:
        output.print_json([run_record(run.folder) for run in runs])
    require_finished(runs)
    output.note("`bench report` makes the tables, and `bench ui` opens MLflow.")


def train_grid(
    grid: "Grid", slots: "list[Slot]", data: Path, results: Path, cache: Path, keep_weights: bool = True
) -> "list[ReadyRun]":
    from drbench.cli.run_display import RunDisplay
    from drbench.schedule.execution import execute
    from drbench.schedule.preflight import Places, check
    from drbench.schedule.remaining import Remaining
    from drbench.store import Store
    from drbench_datasets.audit import leaks
    from drbench_datasets.root import Root

    store, command = Store(results), shlex.join(["bench", *sys.argv[1:]])
    with output.progress_bars() as progress:
        runs = check(
            grid.runs, Places(Root(data), store, cache), keep_weights=keep_weights, command=command, progress=progress
        )
    datasets = {run.spec.dataset: run.dataset for run in runs}
    if leaking := [f"{name} ({found})" for name, dataset in datasets.items() if (found := leaks(dataset))]:
        output.warn(f"Leaks in {', '.join(leaking)}. `bench data audit` lists them.")
    pending = [run for run in runs if not run.folder.is_done()]
    where = ", ".join(dict.fromkeys(slot.name for slot in slots))
    todo = f"{len(pending):,} to train on {where}" if pending else "nothing to train"
    output.note(f"{output.count(len(runs), 'run')}: {len(runs) - len(pending):,} finished earlier, {todo}.")
    if pending:
        from drbench.schedule.disk import caches_to_write

        for array in caches_to_write(pending, slots, cache):
            output.note(f"Caching {array.title} will take {decimal(array.nbytes)} in {array.folder.parent}.")
    for run in pending:
        run.enqueue()
    store.note_requested(run.spec.cell_id for run in runs)
    sizes = {run.folder: (run.variant, len(run.dataset.samples)) for run in pending}
    display = RunDisplay(Remaining(sizes, len(slots)))
    try:
        with display.bars:
            execute([run.folder for run in pending], slots, store, display)
    except KeyboardInterrupt:
        output.note("Stopped. The same command resumes each run from its last epoch.")
        raise typer.Exit(130) from None
    return runs


def require_finished(runs: "list[ReadyRun]") -> None:
    if failed := sum(not run.folder.is_done() for run in runs):
        output.note(f"{failed:,} of {output.count(len(runs), 'run')} failed. The same command retries them.", "red")
        raise typer.Exit(1)


def _show_plan(grid: "Grid", data: Path, keep_weights: bool, json: bool) -> None:
    from drbench.schedule.devices import make_slots
    from drbench_datasets.root import Root

    keys = ("method", "backbone", "dataset", "seed")
    rows = [((run.variant.name, run.variant.backbone.name, run.dataset, run.seed), run.variant) for run in grid.runs]
    if json:
        output.print_json([{**dict(zip(keys, row, strict=True)), "settings": each.settings} for row, each in rows])
        return
    from drbench.schedule.disk import estimate  # builds every model, which the list alone does not need

    disk = estimate(grid.runs, Root(data), make_slots("auto", 1)[0], keep_weights)
    output.print_grid([*keys, "changed settings"], ([*row, describe(variant.overrides)] for row, variant in rows))
    output.say(
        f"{output.count(len(rows), 'run')}. Disk: about {decimal(disk.caches)} of caches in {cache_folder()}, "
        f"and {decimal(disk.results)} of results{' (less with --no-weights)' if keep_weights else ''}."
    )
