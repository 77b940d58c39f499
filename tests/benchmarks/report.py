"""`bench report` on made-up runs of the paper's sizes, and on ten times as many. Run with `make benchmark-report`."""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from drbench.schedule.grid import Request, expand
from drbench.store import Store
from drbench_datasets.cards import CARDS
from drbench_datasets.root import Root
from support import BENCH, made_up_spec, measure, simulate_run


def report_cost(folder, seeds):
    """From the folders alone, so that building MLflow's database counts too."""
    runs = expand(Request(suite="paper", seeds=",".join(map(str, range(seeds)))), Root(folder)).runs
    for run in runs:
        variant, images = run.variant, sum(CARDS[run.dataset].counts["crossval"])
        options = {"backbone": variant.backbone.name, "overrides": variant.overrides, "synthetic": True}
        simulate_run(
            Store(folder / "results"),
            made_up_spec(variant.name, run.dataset, run.seed, **options),
            images=images,
            epochs=100,
        )
    seconds, memory = measure([BENCH, "report", "--no-umap"], folder)
    assert len(pd.read_csv(folder / "reports/runs.csv")) == len(runs)
    print(f"{len(runs):,} runs: {seconds:.0f} s, {memory:.0f} MB", flush=True)
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (
            report_cost(Path(sys.argv[1] if sys.argv[1:] else scratch, str(seeds)), seeds) for seeds in (3, 30)
        )
    print(f"ratio {many / few:.1f}")
