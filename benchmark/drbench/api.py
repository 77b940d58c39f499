"""drbench from Python. docs/using-models.md has examples."""

import logging
import os
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from drbench.errors import InputError, RunsFailed
from drbench.locations import DATA, RESULTS, cache_folder, expand_home
from drbench.schedule.slurm.cluster import SlurmRequest, slurm_request
from drbench.selection import Rule
from drbench.settings import joined
from drbench.store import Store
from drbench.study import Study
from drbench.study_file import read_study

if TYPE_CHECKING:
    import pandas as pd

    from drbench.inference.model import Predictor, TrainedModel

__all__ = ["compare", "load_results", "load_run", "run"]

Location = str | PathLike[str]
Locations = Location | Iterable[Location]
Listed = str | int | Iterable[str | int]
"""A list, or the text that its flag would take."""


def run(
    methods: Listed | None = None,
    datasets: Listed | None = None,
    *,
    backbone: Listed | None = None,
    seeds: Listed | None = None,
    suite: str | None = None,
    profile: str | None = None,
    protocol: str | None = None,
    tune: int | None = None,
    settings: Mapping[str, object] | Iterable[str] = (),
    plugins: Locations = (),
    study: Location | None = None,
    devices: Listed | None = None,
    jobs_per_device: int | None = None,
    compile: str | None = None,
    deterministic: bool | None = None,
    data: Location | None = None,
    results: Location | None = None,
    no_weights: bool | None = None,
    dry_run: bool = False,
    executor: str = "local",
    partition: str | None = None,
    account: str | None = None,
    time: str = SlurmRequest.time,
    memory: str | None = None,
    cpus: int = SlurmRequest.cpus,
    max_jobs: int = SlurmRequest.max_jobs,
    sbatch: Mapping[str, object] | Iterable[str] = (),
) -> "pd.DataFrame":
    """`bench run`, with keywords named as its flags and `--set` as `settings`. None is the flag's default.

    Returns the finished runs of this grid, with the columns of `runs.csv`; with `dry_run`, the planned ones. Raises
    `InputError` before any run starts, or `RunsFailed` after all have ended. Progress goes to the logger `drbench`.
    """
    import pandas as pd

    from drbench.report.cells import compare as group_runs
    from drbench.report.formats.runs_csv import runs_frame
    from drbench.results import finished_run
    from drbench.schedule.grid import Request
    from drbench.schedule.log_observer import LogObserver
    from drbench.schedule.preflight import Places
    from drbench.schedule.runner import Runner
    from drbench_datasets.root import Root

    for name, number in {"jobs_per_device": jobs_per_device, "cpus": cpus, "max_jobs": max_jobs}.items():
        if number is not None and (not isinstance(number, int) or number < 1):
            raise InputError(f"{name} takes a whole number of 1 or more, not {number!r}.")
    listed = {"methods": methods, "datasets": datasets, "backbone": backbone, "seeds": seeds, "devices": devices}
    given: dict[str, Any] = {name: joined(values) for name, values in listed.items() if values is not None}
    given |= {"suite": suite, "profile": profile, "protocol": protocol, "tune": tune, "data": data, "results": results}
    given |= {
        "jobs_per_device": jobs_per_device,
        "no_weights": no_weights,
        "compile": compile,
        "deterministic": deterministic,
    }
    read = _study(study, None)
    flags = {**(read.flags if read else {}), **{name: value for name, value in given.items() if value is not None}}
    request, jobs_per_device = Request.of(flags, _pairs(settings), _files(plugins), read), flags.get("jobs_per_device")
    options = SlurmRequest(partition, account, time, memory, cpus, max_jobs, _pairs(sbatch))
    slurm = slurm_request(executor, options, jobs_per_device)
    root = Root(expand_home(flags.get("data") or os.environ.get("DRBENCH_DATA") or DATA))
    places = Places(root, Store(expand_home(flags.get("results", RESULTS))), cache_folder())
    runner = Runner(
        places,
        LogObserver(),
        not flags.get("no_weights"),
        request.command,
        flags.get("compile", "auto"),
        bool(flags.get("deterministic")),
    )
    if dry_run:
        return pd.DataFrame(runner.preview(runner.plan(request)))
    folders = [ready.folder for ready in runner.run(request, flags.get("devices", "auto"), jobs_per_device, slurm)]
    finished = [finished_run(folder) for folder in folders if folder.is_done()]
    frame = runs_frame(group_runs(finished, Rule.PAPER, {}), Rule.PAPER)
    if not slurm and (failed := [folder for folder in folders if not folder.is_done()]):
        raise RunsFailed(
            [f"{each.spec.label} failed: {each.failure()}. Log: {each.log_file}" for each in failed], frame
        )
    return frame


def compare(
    results: Location = RESULTS,
    baseline: str | None = None,
    *,
    margin: float | None = None,
    select: Rule | str | None = None,
    study: Location | None = None,
    methods: Listed | None = None,
) -> "pd.DataFrame":
    """Each method against the baseline, as in the report's `comparisons.csv`. `margin` is in points. Needs no torch."""
    from drbench.report.formats.comparisons_csv import comparisons_frame
    from drbench.report.verdicts import judge

    found, verdicts = judge(
        Store(expand_home(results)), Rule(select) if select else None, baseline, margin, _study(study, methods)
    )
    _warn(found.warnings)
    return comparisons_frame(verdicts)


@overload
def load_run(
    run_id: str,
    results: Location = RESULTS,
    *,
    device: str = "cpu",
    plugins: Locations = (),
    weights: Locations = (),
    float32: bool = False,
) -> "TrainedModel": ...


@overload
def load_run(
    run_id: Iterable[str],
    results: Location = RESULTS,
    *,
    device: str = "cpu",
    plugins: Locations = (),
    weights: Locations = (),
    float32: bool = False,
) -> "Predictor": ...


def load_run(
    run_id: str | Iterable[str],
    results: Location = RESULTS,
    *,
    device: str = "cpu",
    plugins: Locations = (),
    weights: Locations = (),
    float32: bool = False,
) -> "Predictor":
    """The model of a finished run, by a unique prefix of its id. Needs neither the training data nor MLflow.

    Several ids give a model that averages those runs. `float32` overrides a run's mixed precision.
    """
    from drbench.inference.loading import load_models

    files = _files(plugins), _files(weights)
    return load_models(Store(expand_home(results)), joined(run_id).split(","), device, *files, float32)


def load_results(results: Location = RESULTS, select: Rule | str = Rule.PAPER) -> "pd.DataFrame":
    """One row per finished run, with the columns of the report's `runs.csv`. Needs no torch."""
    from drbench.report.cells import comparisons_of
    from drbench.report.formats.runs_csv import runs_frame
    from drbench.results import read_results

    rule, found = Rule(select), read_results(Store(expand_home(results)))
    _warn(found.warnings)
    if found.standing.superseded or found.standing.other_version:
        _warn(["These runs are of several versions. Leave out the superseded ones, and average within a cell_id."])
    return runs_frame(comparisons_of(found.runs, found.standing, rule), rule)


def _study(file: Location | None, methods: Listed | None) -> Study | None:
    study = None if file is None else read_study(expand_home(file))
    return study if methods is None else (study or Study()).narrowed(joined(methods))


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logging.getLogger("drbench").warning("%s", warning)


def _files(given: Locations) -> list[Path]:
    return [*map(expand_home, [given] if isinstance(given, str | PathLike) else given)]


def _pairs(given: Mapping[str, object] | Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        return tuple(f"{key}={joined(values)}" for key, values in given.items())
    return (given,) if isinstance(given, str) else tuple(given)
