"""`bench run` and `bench demo`."""

import bdb
import logging
import os
import shlex
import sys
import traceback
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.options import Data, Devices, Json, Plugins, Results, StudyFile, option, path_option, study_of, switch
from drbench.cli.results import REPORTS, run_records, show_report
from drbench.core.catalogue import METHODS
from drbench.core.settings import describe, joined
from drbench.core.sources import ENTRY_POINT_GROUP
from drbench.core.system import DATA, RESULTS, cache_folder
from drbench.core.wording import count
from drbench.errors import InputError
from drbench.plan.cells import check_names
from drbench.plan.study import Study, read_study
from drbench.results.folder import RunFolder
from drbench_datasets.errors import DataError
from drbench_datasets.protocols import protocol_of
from drbench_datasets.root import Root

if TYPE_CHECKING:
    from drbench.launch.runner import Runner

_DEMO_REPORT = REPORTS / "demo"
_DEMO_METHODS = "mse,corn,dodr,dodr-no-dir,dodr-no-fc,dodr-no-msd"
_SEEDS = joined(Study.seeds)
_PROTOCOL_HELP = (
    "paper, holdout, cv, dg or esdg. paper chooses the epoch on the test images, and the others on separate ones. cv "
    "is five-fold cross-validation. dg leaves each dataset out in turn, and esdg trains on each alone and tests on the "
    "others."
)
_slurm = partial(option, rich_help_panel="With --executor slurm")


def run(
    context: typer.Context,
    methods: Annotated[str | None, option("LIST|all", "The methods to train. See `bench list`.")] = None,
    datasets: Annotated[
        str | None, option("LIST|all", "all, the default, is the D-ODR paper's four; gdrbench is GDRBench's six.")
    ] = None,
    backbone: Annotated[str | None, option("LIST", "The default is vit-b16.")] = None,
    seeds: Annotated[str, option("LIST", "One run for each, such as 0,1,2 or 0-4.")] = _SEEDS,
    suite: Annotated[str | None, option("NAME", "table1, table2, fig2, paper or stage-aware.")] = None,
    profile: Annotated[str, option("NAME", "From slow to quick: paper, laptop, frozen or smoke.")] = Study.profile,
    protocol: Annotated[str, option("NAME", _PROTOCOL_HELP)] = Study.protocol,
    tune: Annotated[
        int | None, option("N", "Tuning trials per method; the first has the defaults. Not with --protocol paper.")
    ] = None,
    settings: Annotated[
        list[str] | None, option("KEY=V,V...", "Such as epochs=10 or dodr.k=15. Several values make a grid.", "--set")
    ] = None,
    plugins: Plugins = None,
    study: StudyFile = None,
    devices: Devices = "auto",
    jobs_per_device: Annotated[
        int | None, option("N", "Runs at once on a device. By default 1, and more for light runs, such as frozen ones.")
    ] = None,
    compile: Annotated[str, option("auto|on|off", "torch.compile. auto uses it for long ViT runs on a GPU.")] = "auto",
    deterministic: Annotated[bool, switch("--deterministic", "Use only the slower, repeatable GPU kernels.")] = False,
    data: Data = DATA,
    results: Results = RESULTS,
    no_weights: Annotated[bool, switch("--no-weights", "Keep no trained weights, to save disk.")] = False,
    dry_run: Annotated[bool, switch("--dry-run", "List the runs; estimate the disk and time.")] = False,
    debug: Annotated[bool, switch("--debug", "Train the first run where breakpoints work, and keep nothing.")] = False,
    json: Json = False,
    executor: Annotated[
        Literal["local", "slurm"], option("local|slurm", "slurm submits a job array and returns.", case_sensitive=False)
    ] = "local",
    partition: Annotated[str | None, _slurm("NAME", "The default is the cluster's.")] = None,
    account: Annotated[str | None, _slurm("NAME", "The account to charge.")] = None,
    time: Annotated[str, _slurm("H:MM:SS", "A job's time limit, at which it is requeued.")] = Study.time,
    memory: Annotated[str | None, _slurm("SIZE", "A job's memory, such as 32G.")] = None,
    cpus: Annotated[int, _slurm("N", "A job's CPU cores.")] = Study.cpus,
    max_jobs: Annotated[int, _slurm("N", "Jobs that run at once.")] = Study.max_jobs,
    sbatch: Annotated[list[str] | None, _slurm("KEY=VALUE", "Any other option of sbatch, such as qos=high.")] = None,
) -> None:
    """Train a grid of methods, datasets and seeds. Finished runs are skipped, and interrupted ones resume."""
    asked = study_of(context)
    if not (asked.plugins or entry_points(group=ENTRY_POINT_GROUP)):  # only running a plugin tells what it adds
        check_names(asked, METHODS, Root(asked.data or DATA))  # before torch is imported, which takes seconds
    runner = _runner(asked)
    if dry_run:
        _show_plan(runner, json)
    elif debug:
        if asked.executor == "slurm" or json:
            raise InputError("--debug trains here and keeps nothing. Leave out --executor slurm and --json.")
        _debug(runner)
    else:
        folders = runner.run()
        if json:
            output.print_json(run_records(runner.places.store, folders))
        if asked.executor == "local":
            _require_finished(folders)
            own = f" --study {shlex.quote(str(asked.file))}" if asked.file else ""
            output.note(f"`bench report{own}` makes the tables, and `bench ui` opens MLflow.")


def demo(
    results: Results = RESULTS / "demo",
    out: Annotated[Path, path_option("--out", "The report's folder.")] = _DEMO_REPORT,
) -> None:
    """Train a small grid on generated images and report on it. Downloads nothing."""
    from joblib import cpu_count

    from drbench_datasets.prepare import generate

    os.environ.pop("MLFLOW_TRACKING_URI", None)  # synthetic runs have no place on a shared server
    root = Root(results / "data")
    if not root.has("demo"):
        output.note(f"Drawing synthetic fundus images into {root.path}.")
        generate(root, "demo")
    grid = {"methods": _DEMO_METHODS, "datasets": "demo", "backbone": "tiny", "profile": "smoke"}
    study = read_study(**grid, data=root.path, results=results, devices="cpu", jobs_per_device=min(cpu_count(), 6))
    _require_finished(_runner(study).run())
    show_report(Study(results=results), out, umap=False)


def _debug(runner: "Runner") -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("drbench").setLevel(logging.INFO)
    try:
        output.note(f"{runner.debug()}. Nothing was kept.")
    except (InputError, DataError, typer.Exit):
        raise
    except bdb.BdbQuit:
        raise typer.Exit(130) from None
    except Exception:  # the method's author wants to see it
        traceback.print_exc()
        raise typer.Exit(1) from None


def _show_plan(runner: "Runner", json: bool) -> None:
    from drbench.launch.costs import estimate

    records, study = runner.preview(), runner.study
    if json:
        output.print_json(list(records.values()))
        return
    pending = [run for run, record in records.items() if not record["finished"]]
    keys, words = ("method", "backbone", "dataset", "seed"), {True: "finished", False: "to train", None: ""}
    rows = (
        [*map(each.get, keys), describe(run.variant.overrides), words[each["finished"]]]
        for run, each in records.items()
    )
    output.print_grid([*keys, "changed settings", ""], rows)
    slot, time = runner.forecast(pending)
    caches, results = estimate(pending, runner.places.root, slot, not study.no_weights)
    fits = protocol_of(study.protocol).split_count * (study.tune or 1)
    finished = f", of which {len(records) - len(pending):,} finished" if len(pending) < len(records) else ""
    output.say(
        f"{count(len(records), 'run')}{f' of {fits:,} fits each' if fits > 1 else ''}{finished}. "
        f"Disk: about {decimal(caches)} of caches in {cache_folder()}, "
        f"and {decimal(results)} of results{'' if study.no_weights else ' (less with --no-weights)'}.\n{time}"
    )


def _runner(study: Study) -> "Runner":
    from drbench.cli.display import Terminal
    from drbench.launch.runner import Runner

    return Runner(study, Terminal(), shlex.join(["bench", *sys.argv[1:]]))


def _require_finished(folders: list[RunFolder]) -> None:
    if failed := sum(not folder.is_done() for folder in folders):
        output.note(f"{failed:,} of {count(len(folders), 'run')} failed. The same command retries them.", "red")
        raise typer.Exit(1)
