"""`bench run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.executors import require_finished, submit_grid, train_grid
from drbench.cli.options import Data, Json, Plugins, Results
from drbench.cli.status import run_records
from drbench.errors import InputError
from drbench.locations import DATA, RESULTS, cache_folder
from drbench.schedule.slurm.cluster import SlurmRequest, connect
from drbench.settings import describe

if TYPE_CHECKING:
    from drbench.schedule.grid import Grid


def _slurm(metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="With --executor slurm", **limits)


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
    executor: Annotated[
        Literal["local", "slurm"], typer.Option(case_sensitive=False, help="slurm submits a job array, and returns.")
    ] = "local",
    partition: Annotated[str | None, _slurm("NAME", "The default is the cluster's.")] = None,
    account: Annotated[str | None, _slurm("NAME", "The account to charge.")] = None,
    time: Annotated[str, _slurm("H:MM:SS", "A job's limit. At the limit it is requeued.")] = SlurmRequest.time,
    memory: Annotated[str | None, _slurm("SIZE", "A job's memory, such as 32G.")] = None,
    cpus: Annotated[int, _slurm("N", "A job's CPU cores.", min=1)] = SlurmRequest.cpus,
    max_jobs: Annotated[int, _slurm("N", "Jobs that run at once.", min=1)] = SlurmRequest.max_jobs,
    sbatch: Annotated[list[str] | None, _slurm("KEY=VALUE", "Any other option of sbatch, such as qos=high.")] = None,
) -> None:
    """Train a grid of methods, datasets and seeds. Finished runs are skipped, and interrupted ones resume."""
    from drbench.schedule.devices import make_slots
    from drbench.schedule.grid import Request, expand
    from drbench.schedule.preflight import Places
    from drbench.store import Store
    from drbench_datasets.root import Root

    slurm = SlurmRequest(partition, account, time, memory, cpus, max_jobs, tuple(sbatch or ()))
    if executor == "local" and slurm != SlurmRequest():
        raise InputError("Options for Slurm were given without --executor slurm. Add that, or leave them out.")
    if executor == "slurm" and jobs_per_device > 1:
        raise InputError("On Slurm each run has a job of its own. Use --max-jobs instead of --jobs-per-device.")
    cluster = connect(slurm, devices, results) if executor == "slurm" and not dry_run else None
    grid = expand(
        Request(methods, datasets, backbone, seeds, profile, assignments or (), suite, plugins or (), protocol),
        Root(data),
    )
    for warning in grid.warnings:
        output.warn(warning)
    if dry_run:
        _show_plan(grid, data, not no_weights, json)
        return
    places = Places(Root(data), Store(results), cache_folder())
    if cluster:
        runs = submit_grid(grid, cluster, places, not no_weights)
    else:
        runs = train_grid(grid, make_slots(devices, jobs_per_device), places, not no_weights)
    if json:
        output.print_json(run_records([run.folder for run in runs]))
    if not cluster:
        require_finished(runs)
        output.note("`bench report` makes the tables, and `bench ui` opens MLflow.")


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
