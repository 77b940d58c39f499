"""`bench run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.executors import require_finished, terminal_runner
from drbench.cli.options import Data, Json, Plugins, Results
from drbench.cli.status import run_records
from drbench.locations import DATA, RESULTS, cache_folder
from drbench.schedule.slurm.cluster import SlurmRequest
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
    seeds: Annotated[str, typer.Option(metavar="LIST", help="One run for each, such as 0,1,2 or 0-4.")] = "0,1,2",
    suite: Annotated[
        str | None, typer.Option(metavar="NAME", help="table1, table2, fig2, paper or stage-aware.")
    ] = None,
    profile: Annotated[
        str, typer.Option(metavar="paper|laptop|frozen|smoke", help="The scale of the recipe.")
    ] = "paper",
    protocol: Annotated[
        str,
        typer.Option(
            metavar="paper|holdout|cv",
            help="holdout and cv (five folds) choose the epoch on other images than they report.",
        ),
    ] = "paper",
    tune: Annotated[
        int | None,
        typer.Option(metavar="N", help="Trials for every method, the default among them. Needs holdout or cv."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=V,V...", help="Such as epochs=10 or dodr.k=15. Several values make a grid."),
    ] = None,
    plugins: Plugins = None,
    devices: Annotated[str, typer.Option(metavar="auto|cpu|0,1", help="auto is every GPU, or else the CPU.")] = "auto",
    jobs_per_device: Annotated[
        int | None,
        typer.Option(
            min=1, max=256, metavar="N", help="Runs that share a device: 1, or a CPU's cores for a frozen backbone."
        ),
    ] = None,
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
    from drbench.schedule.grid import Request
    from drbench.schedule.preflight import Places
    from drbench.schedule.runner import slurm_request
    from drbench.store import Store
    from drbench_datasets.root import Root

    options = SlurmRequest(partition, account, time, memory, cpus, max_jobs, tuple(sbatch or ()))
    slurm = slurm_request(executor, options, jobs_per_device)
    request = Request(
        methods, datasets, backbone, seeds, profile, assignments or (), suite, plugins or (), protocol, tune
    )
    runner = terminal_runner(Places(Root(data), Store(results), cache_folder()), not no_weights)
    if dry_run:
        _show_plan(runner.plan(request), data, not no_weights, json)
        return
    runs = runner.run(request, devices, jobs_per_device, slurm)
    if json:
        output.print_json(run_records([run.folder for run in runs]))
    if not slurm:
        require_finished(runs)
        output.note("`bench report` makes the tables, and `bench ui` opens MLflow.")


def _show_plan(grid: "Grid", data: Path, keep_weights: bool, json: bool) -> None:
    from drbench.schedule.devices import make_slots
    from drbench_datasets.protocols import split_count
    from drbench_datasets.root import Root

    if json:
        output.print_json([run.record for run in grid.runs])
        return
    from drbench.schedule.disk import estimate  # builds every model, which the list alone does not need

    disk = estimate(grid.runs, Root(data), make_slots("auto", 1)[0], keep_weights)
    keys = ("method", "backbone", "dataset", "seed")
    rows = ([*map(run.record.get, keys), describe(run.variant.overrides)] for run in grid.runs)
    output.print_grid([*keys, "changed settings"], rows)
    fits = split_count(grid.runs[0].protocol) * max(grid.runs[0].variant.tune, 1)
    output.say(
        f"{output.count(len(grid.runs), 'run')}{f' of {fits:,} fits each' if fits > 1 else ''}. "
        f"Disk: about {decimal(disk.caches)} of caches in {cache_folder()}, "
        f"and {decimal(disk.results)} of results{' (less with --no-weights)' if keep_weights else ''}."
    )
