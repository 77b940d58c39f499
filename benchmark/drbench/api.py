"""drbench from Python. docs/using-models.md has examples."""

import logging
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, overload

from drbench.core.fits import DEFAULT_READING, Rule
from drbench.core.settings import joined
from drbench.core.system import RESULTS, expand_home
from drbench.errors import InputError, RunsFailed
from drbench.plan.study import REPORT_OPTIONS, read_study
from drbench.results.store import Store

if TYPE_CHECKING:
    import pandas as pd

    from drbench.inference.model import Predictor, TrainedModel

__all__ = ["compare", "load_results", "load_run", "predictions", "run"]

Location = str | PathLike[str]
Locations = Location | Iterable[Location]
Listed = str | int | Iterable[str | int]
"""A list, or the text that its flag would take."""


def run(
    methods: Listed | None = None,
    datasets: Listed | None = None,
    *,
    study: Location | None = None,
    dry_run: bool = False,
    **options: object,
) -> "pd.DataFrame":
    """`bench run`, with keywords named as its flags, `--set` as `settings` and `--plugin` as `plugins`.

    Returns the finished runs of this grid, with the columns of `runs.csv`; with `dry_run`, the planned ones. Raises
    `InputError` before any run starts, or `RunsFailed` after all have ended. Progress goes to the logger `drbench`.
    """
    import pandas as pd

    from drbench.launch.runner import Observer, Runner
    from drbench.report.frames import runs_frame
    from drbench.results.loading import private_summary

    if strays := [key for key in options if key in REPORT_OPTIONS]:
        raise InputError(f"{strays[0]} is an option of the report, and changes no run. Leave it out.")
    runner = Runner(read_study(study, methods=methods, datasets=datasets, **options), Observer())
    if dry_run:
        return pd.DataFrame(runner.preview().values())
    folders, requests = runner.run(), runner.places.store.requests()
    finished = [private_summary(folder, requests, [DEFAULT_READING]) for folder in folders if folder.is_done()]
    frame = runs_frame(finished, DEFAULT_READING)
    if runner.study.executor == "local" and (failed := [folder for folder in folders if not folder.is_done()]):
        raise RunsFailed(
            [f"{each.spec.label} failed: {each.failure()}. Log: {each.log_file}" for each in failed], frame
        )
    return frame


def compare(
    results: Location | None = None,
    baseline: str | None = None,
    *,
    margin: float | None = None,
    select: Rule | str | None = None,
    study: Location | None = None,
    methods: Listed | None = None,
    decode: str | None = None,
    as_published: bool | None = None,
    pairs: bool = False,
) -> "pd.DataFrame":
    """Each method against the baseline, as in the report's `comparisons.csv`. `margin` is in points. Needs no torch.

    With `pairs`, every pair of rows, as in `pairs.csv`. What is None comes from the study's file, or else has
    the default of `bench report`.
    """
    from drbench.report.findings import warnings_of
    from drbench.report.frames import comparisons_frame, pairs_frame
    from drbench.report.verdicts import judge

    options = {"results": results, "baseline": baseline, "margin": margin, "select": select, "methods": methods}
    found, verdicts = judge(read_study(study, **options, decode=decode, as_published=as_published))
    _warn([*found.warnings, *(warning for each in verdicts for warning in warnings_of(each))])
    return pairs_frame(verdicts) if pairs else comparisons_frame(verdicts)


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
    from drbench.inference.model import load_models

    files = _files(plugins), _files(weights)
    return load_models(Store(expand_home(results)), joined(run_id).split(","), device, *files, float32)


def load_results(
    results: Location = RESULTS, select: Rule | str = Rule.PAPER, *, decode: str = "native", as_published: bool = False
) -> "pd.DataFrame":
    """One row per finished run, with the columns of the report's `runs.csv`. Needs no torch."""
    from drbench.report.frames import runs_frame
    from drbench.results.reading import read_results

    study = read_study(results=results, select=select, decode=decode, as_published=as_published)
    found = read_results(study, [study.reading])
    _warn(found.warnings)
    if found.standing.superseded or found.standing.other_version:
        _warn(["These runs are of several versions. Leave out the superseded ones, and average within a cell_id."])
    return runs_frame(found.runs, study.reading, found.standing.superseded)


def predictions(
    run: str,
    results: Location = RESULTS,
    *,
    select: Rule | str = Rule.PAPER,
    decode: str = "native",
    as_published: bool = False,
) -> "pd.DataFrame":
    """A row for each test image that the report counts, at its own fold's epoch. `run` is a unique prefix of an id."""
    import pandas as pd

    from drbench.results.summarising import image_columns

    study = read_study(results=results, select=select, decode=decode, as_published=as_published)
    folder = Store(study.results).find(run)
    if not (folder.is_done() and (columns := image_columns(folder, study.reading))):
        raise InputError(f"{folder.spec.label} has no predictions here: it is unfinished, or came from a pack.")
    return pd.DataFrame(columns)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logging.getLogger("drbench").warning("%s", warning)


def _files(given: Locations) -> list[Path]:
    return [*map(expand_home, [given] if isinstance(given, str | PathLike) else given)]
