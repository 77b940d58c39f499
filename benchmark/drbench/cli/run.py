"""`bench run`."""

import bdb
import traceback
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.executors import require_finished, terminal_runner
from drbench.cli.options import Data, Json, Plugins, Results, StudyFile, study_flags
from drbench.cli.status import run_records
from drbench.errors import InputError
from drbench.locations import DATA, RESULTS, cache_folder
from drbench.schedule.slurm.cluster import SlurmRequest, slurm_request
from drbench.settings import describe
from drbench.suites import DEFAULT_SEEDS
from drbench_datasets.errors import DataError

if TYPE_CHECKING:
    from drbench.schedule.grid import Grid, Request
    from drbench.schedule.runner import Runner


def _slurm(metavar: str, text: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="With --executor slurm", **limits)


def run(
    context: typer.Context,
    methods: Annotated[
        str | None, typer.Option(metavar="LIST|all", help="The methods to train. See `bench list`.")
    ] = None,
    datasets: Annotated[
        str | None,
        typer.Option(
            metavar="LIST|all", help="all, the default, is the D-ODR paper's four; gdrbench is GDRBench's six."
        ),
    ] = None,
    backbone: Annotated[str | None, typer.Option(metavar="LIST", help="The default is vit-b16.")] = None,
    seeds: Annotated[str, typer.Option(metavar="LIST", help="One run for each, such as 0,1,2 or 0-4.")] = DEFAULT_SEEDS,
    suite: Annotated[
        str | None, typer.Option(metavar="NAME", help="table1, table2, fig2, paper or stage-aware.")
    ] = None,
    profile: Annotated[
        str, typer.Option(metavar="NAME", help="From the full recipe to the quickest: paper, laptop, frozen or smoke.")
    ] = "paper",
    protocol: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="paper, holdout, cv, dg or esdg. paper selects the epoch on the reported images, and the others on "
            "held-out ones. cv is five-fold cross-validation. dg leaves each dataset out in turn, and esdg trains on "
            "each alone and tests on the others.",
        ),
    ] = "paper",
    tune: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Tuning trials per method; the first has the default settings. Not with --protocol paper."
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=V,V...", help="Such as epochs=10 or dodr.k=15. Several values make a grid."),
    ] = None,
    plugins: Plugins = None,
    study: StudyFile = None,
    devices: Annotated[str, typer.Option(metavar="auto|cpu|0,1", help="auto is every GPU, or else the CPU.")] = "auto",
    jobs_per_device: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=256,
            metavar="N",
            help="Runs at once on a device. By default 1, or for a frozen backbone on a CPU one per core, up to 8.",
        ),
    ] = None,
    compile: Annotated[
        str, typer.Option(metavar="auto|on|off", help="torch.compile. auto uses it for a ViT's long runs on a GPU.")
    ] = "auto",
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Use only deterministic GPU kernels, which is slower.")
    ] = False,
    data: Data = DATA,
    results: Results = RESULTS,
    no_weights: Annotated[bool, typer.Option("--no-weights", help="Keep no trained weights, to save disk.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs and estimate the disk.")] = False,
    debug: Annotated[
        bool,
        typer.Option("--debug", help="Train the first run in this process, where breakpoints work, and keep nothing."),
    ] = False,
    json: Json = False,
    executor: Annotated[
        Literal["local", "slurm"],
        typer.Option(metavar="local|slurm", case_sensitive=False, help="slurm submits a job array, and returns."),
    ] = "local",
    partition: Annotated[str | None, _slurm("NAME", "The default is the cluster's.")] = None,
    account: Annotated[str | None, _slurm("NAME", "The account to charge.")] = None,
    time: Annotated[str, _slurm("H:MM:SS", "A job's time limit, at which it is requeued.")] = SlurmRequest.time,
    memory: Annotated[str | None, _slurm("SIZE", "A job's memory, such as 32G.")] = None,
    cpus: Annotated[int, _slurm("N", "A job's CPU cores.", min=1)] = SlurmRequest.cpus,
    max_jobs: Annotated[int, _slurm("N", "Jobs that run at once.", min=1)] = SlurmRequest.max_jobs,
    sbatch: Annotated[list[str] | None, _slurm("KEY=VALUE", "Any other option of sbatch, such as qos=high.")] = None,
) -> None:
    """Train a grid of methods, datasets and seeds. Finished runs are skipped, and interrupted ones resume."""
    from drbench.schedule.choices import refuse_mistyped
    from drbench.schedule.devices import gpu_numbers
    from drbench.schedule.request import Request
    from drbench.store import Store
    from drbench_datasets.root import Root

    read, flags = study_flags(context, study)
    given = {"methods": methods, "datasets": datasets, "backbone": backbone, "seeds": seeds, "suite": suite}
    given |= {"profile": profile, "protocol": protocol}
    request = Request.of({**given, "tune": tune, **flags}, assignments or (), plugins or (), read)
    devices, jobs_per_device = flags.get("devices", devices), flags.get("jobs_per_device", jobs_per_device)
    options = SlurmRequest(partition, account, time, memory, cpus, max_jobs, tuple(sbatch or ()))
    slurm = slurm_request(executor, options, jobs_per_device)
    root = Root(flags.get("data", data))
    refuse_mistyped(request, root)
    if not dry_run:
        gpu_numbers(devices)
    from drbench.schedule.preflight import Places  # from here on, torch is imported

    runner = terminal_runner(
        Places(root, Store(flags.get("results", results)), cache_folder()),
        not flags.get("no_weights", no_weights),
        flags.get("compile", compile),
        flags.get("deterministic", deterministic),
    )
    if dry_run:
        _show_plan(runner, runner.plan(request), devices, json)
        return
    if debug:
        if slurm or json:
            raise InputError(
                "--debug trains here and keeps nothing, so it goes with neither --executor slurm nor --json."
            )
        _debug(runner, request, devices)
        return
    runs = runner.run(request, devices, jobs_per_device, slurm)
    if json:
        output.print_json(run_records([run.folder for run in runs]))
    if not slurm:
        require_finished(runs)
        output.note("`bench report` makes the tables, and `bench ui` opens MLflow.")


def _debug(runner: "Runner", request: "Request", devices: str) -> None:
    try:
        output.note(f"{runner.debug(request, devices)}. Nothing was kept.")
    except (InputError, DataError, typer.Exit):
        raise
    except bdb.BdbQuit:
        raise typer.Exit(130) from None
    except Exception:  # the method's author wants to see it
        traceback.print_exc()
        raise typer.Exit(1) from None


def _show_plan(runner: "Runner", grid: "Grid", devices: str, json: bool) -> None:
    from drbench.schedule.gpus import slot_to_plan_for
    from drbench_datasets.protocols import split_count

    records = runner.preview(grid)
    if json:
        output.print_json(records)
        return
    from drbench.schedule.disk import estimate  # builds every model, which the list alone does not need

    pending = [run for run, record in zip(grid.runs, records, strict=True) if not record["finished"]]
    disk = estimate(pending, runner.places.root, slot_to_plan_for(devices, output.warn), runner.keep_weights)
    keys, words = ("method", "backbone", "dataset", "seed"), {True: "finished", False: "to train", None: ""}
    rows = (
        [*map(record.get, keys), describe(run.variant.overrides), words[record["finished"]]]
        for run, record in zip(grid.runs, records, strict=True)
    )
    output.print_grid([*keys, "changed settings", ""], rows)
    fits = split_count(grid.runs[0].protocol) * max(grid.runs[0].variant.tune, 1)
    finished = f", of which {len(records) - len(pending):,} finished" if len(pending) < len(records) else ""
    output.say(
        f"{output.count(len(records), 'run')}{f' of {fits:,} fits each' if fits > 1 else ''}{finished}. "
        f"Disk: about {decimal(disk.caches)} of caches in {cache_folder()}, "
        f"and {decimal(disk.results)} of results{' (less with --no-weights)' if runner.keep_weights else ''}."
    )
