"""`bench report` on made-up runs of the paper's sizes, beside the first release. Run with `make benchmark-report`."""

import json
import shutil
import tempfile
from pathlib import Path

import pandas as pd

from drbench.results.store import Store
from drbench_datasets.cards import CARDS
from support import REPOSITORY, STORED, bench_of, grid_of, made_up_spec, measure, simulate_run, unpack_release


def make_runs(folder):
    """In format 1, which both sides read: without summaries, and without MLflow's database."""
    runs = grid_of(suite="paper").runs
    example = json.loads(min(STORED.glob("format-1/results/runs/*/spec.json")).read_text())["spec"]
    for run in runs:
        variant, images = run.variant, sum(CARDS[run.dataset].counts["crossval"])
        options = {"backbone": variant.backbone.name, "overrides": variant.overrides, "synthetic": True}
        spec = made_up_spec(variant.name, run.dataset, run.seed, **options)
        made, stored = simulate_run(Store(folder / "results"), spec, images=images, epochs=100), spec.to_dict()
        for part in ("recipe", "description"):
            stored[part] = {key: stored[part][key] for key in example[part]}
        stored = {key: stored[key] for key in example}
        made.spec_file.write_text(json.dumps({"format": 1, "spec": stored}))
        history = [{key: row[key] for key in row if key != "logged"} for row in made.read(made.history_file)]
        made.history_file.write_text(json.dumps(history, indent=1))
    return len(runs)


def report_seconds(source, folder, count):
    seconds, _ = measure([*bench_of(source), "report", "--no-umap"], folder)
    assert len(pd.read_csv(folder / "reports/runs.csv")) == count
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        release, ours, theirs = (Path(scratch, name) for name in ("release", "ours", "theirs"))
        unpack_release(release)
        count = make_runs(ours)
        shutil.copytree(ours, theirs)
        for which in ("first", "second"):
            before, now = report_seconds(release, theirs, count), report_seconds(REPOSITORY, ours, count)
            print(
                f"{count} runs, the {which} report: {now:.1f} s against {before:.1f} s, or {now / before:.2f}",
                flush=True,
            )
