"""drbench from Python. docs/using-models.md has examples."""

import os
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from drbench.errors import InputError, RunsFailed
from drbench.locations import DATA, RESULTS, cache_folder
from drbench.schedule.slurm.cluster import SlurmRequest
from drbench.selection import Rule
from drbench.store import Store
from drbench.suites import DEFAULT_BASELINE, DEFAULT_MARGIN

if TYPE_CHECKING:
    import pandas as pd

    from drbench.inference.model import TrainedModel

__all__ = ["compare", "load_results", "load_run", "run"]

Location = str | PathLike[str]
Listed = str | int | Iterable[str | int]
"""A list, or the text that its flag would take."""


def run(
    methods: Listed | None = None,
    datasets: Listed | None = None,
    *,
    backbone: Listed | None = None,
    seeds: Listed = (0, 1, 2),
    suite: str | None = None,
    profile: str = "paper",
    protocol: str = "paper",
    tune: int | None = None,
    settings: Mapping[str, object] | Iterable[str] = (),
    plugins: Location | Iterable[Location] = (),
    devices: Listed = "auto",
    jobs_per_device: int | None = None,
    data: Location | None = None,
    results: Location = RESULTS,
    no_weights: bool = False,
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
    """`bench run`, with keywords named as its flags and `--set` as `settings`.

    Returns the finished runs of this grid, with the columns of `runs.csv`; with `dry_run`, the planned ones. Raises
    `InputError` before any run starts, or `RunsFailed` after all have ended. Progress goes to the logger `drbench`.
    """
    import pandas as pd

    from drbench.report.cells import compare as group_runs
    from drbench.report.formats.runs_csv import runs_frame
    from drbench.schedule.grid import Request
    from drbench.schedule.log_observer import LogObserver
    from drbench.schedule.preflight import Places
    from drbench.schedule.runner import Runner, slurm_request
    from drbench.tracking import FinishedRun
    from drbench_datasets.root import Root

    for name, number in {"jobs_per_device": jobs_per_device, "cpus": cpus, "max_jobs": max_jobs}.items():
        if number is not None and (not isinstance(number, int) or number < 1):
            raise InputError(f"{name} takes a whole number of 1 or more, not {number!r}.")
    methods, datasets, backbone = (None if each is None else _joined(each) for each in (methods, datasets, backbone))
    files = [_path(each) for each in ([plugins] if isinstance(plugins, str | PathLike) else plugins)]
    request = Request(
        methods, datasets, backbone, _joined(seeds), profile, _pairs(settings), suite, files, protocol, tune
    )
    options = SlurmRequest(partition, account, time, memory, cpus, max_jobs, _pairs(sbatch))
    slurm = slurm_request(executor, options, jobs_per_device)
    places = Places(Root(_path(data or os.environ.get("DRBENCH_DATA") or DATA)), Store(_path(results)), cache_folder())
    runner = Runner(places, LogObserver(), not no_weights, request.command)
    if dry_run:
        return pd.DataFrame([planned.record for planned in runner.plan(request).runs])
    folders = [ready.folder for ready in runner.run(request, _joined(devices), jobs_per_device, slurm)]
    finished = [FinishedRun.of(folder) for folder in folders if folder.is_done()]
    frame = runs_frame(group_runs(finished, Rule.PAPER, {}), Rule.PAPER)
    if not slurm and (failed := [folder for folder in folders if not folder.is_done()]):
        raise RunsFailed(
            [f"{each.spec.label} failed: {each.failure()}. Log: {each.log_file}" for each in failed], frame
        )
    return frame


def compare(
    results: Location = RESULTS,
    baseline: str = DEFAULT_BASELINE,
    *,
    margin: float = DEFAULT_MARGIN,
    select: Rule | str = Rule.PAPER,
) -> "pd.DataFrame":
    """Each method against the baseline, as in the report's `comparisons.csv`. `margin` is in points. Needs no torch."""
    from drbench.report.formats.comparisons_csv import comparisons_frame
    from drbench.report.verdicts import judge

    return comparisons_frame(judge(Store(_path(results)), Rule(select), baseline, margin)[1])


def load_run(
    run_id: str,
    results: Location = RESULTS,
    *,
    device: str = "cpu",
    plugins: Iterable[Location] = (),
    weights: Iterable[Location] = (),
) -> "TrainedModel":
    """The model of a finished run, by a unique prefix of its id. Needs neither the training data nor MLflow."""
    from drbench.inference.loading import load_model

    return load_model(Store(_path(results)).find(run_id), device, [*map(_path, plugins)], [*map(_path, weights)])


def load_results(results: Location = RESULTS, select: Rule | str = Rule.PAPER) -> "pd.DataFrame":
    """One row per finished run, with the columns of the report's `runs.csv`. Needs no torch."""
    from drbench.report.cells import compare as group_runs
    from drbench.report.formats.runs_csv import runs_frame
    from drbench.tracking import synced_runs

    store, rule = Store(_path(results)), Rule(select)
    return runs_frame(group_runs(synced_runs(store)[1], rule, store.requested()), rule)


def _path(location: Location) -> Path:
    return Path(location).expanduser()


def _joined(values: object) -> str:
    return ",".join(map(str, values)) if isinstance(values, Iterable) and not isinstance(values, str) else str(values)


def _pairs(given: Mapping[str, object] | Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        return tuple(f"{key}={_joined(values)}" for key, values in given.items())
    return (given,) if isinstance(given, str) else tuple(given)
