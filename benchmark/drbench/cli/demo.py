"""`bench demo`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from drbench.cli import output
from drbench.cli.executors import require_finished, terminal_runner
from drbench.cli.options import Results, expand_home
from drbench.cli.report import REPORTS, show_report
from drbench.locations import RESULTS, cache_folder

_DATASET = "demo"
_METHODS = "mse,corn,dodr,dodr-no-dir,dodr-no-fc,dodr-no-msd"


def demo(
    results: Results = RESULTS / "demo",
    out: Annotated[Path, typer.Option(metavar="DIR", callback=expand_home, help="The report's folder.")] = REPORTS
    / "demo",
) -> None:
    """Train a small grid on generated images and report on it. Downloads nothing."""
    from joblib import cpu_count

    from drbench.schedule.grid import Request
    from drbench.schedule.preflight import Places
    from drbench.store import Store
    from drbench_datasets.root import Root
    from drbench_datasets.synthetic import generate

    os.environ.pop("MLFLOW_TRACKING_URI", None)  # synthetic runs have no place on a shared server
    root = Root(results / "data")
    if not root.has(_DATASET):
        output.note(f"Drawing synthetic fundus images into {root.path}.")
        generate(root, _DATASET)
    runner = terminal_runner(Places(root, Store(results), cache_folder()))
    require_finished(runner.run(Request(_METHODS, _DATASET, "tiny", profile="smoke"), "cpu", min(cpu_count(), 6)))
    show_report(results, out, umap=False)
