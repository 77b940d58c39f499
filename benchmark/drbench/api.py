"""drbench from Python. docs/using-models.md has examples."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from drbench.locations import RESULTS
from drbench.selection import Rule
from drbench.store import Store

if TYPE_CHECKING:
    import pandas as pd

    from drbench.inference.model import TrainedModel

__all__ = ["load_results", "load_run"]

Location = str | PathLike[str]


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
    from drbench.report.cells import compare
    from drbench.report.formats.runs_csv import runs_frame
    from drbench.tracking import synced_runs

    store, rule = Store(_path(results)), Rule(select)
    return runs_frame(compare(synced_runs(store)[1], rule, store.requested()), rule)


def _path(location: Location) -> Path:
    return Path(location).expanduser()
