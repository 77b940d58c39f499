"""Writes an example of today's formats: `PYTHONPATH=tests python -P tests/stored/write.py tests/stored/format-N`.

Run it once when `FORMAT` is raised. The examples of earlier formats must never change.
"""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from drbench.results.store import Store
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root
from support import BENCH, bench, wait_until

COMMON = ["--backbone", "tiny", "--profile", "smoke", "--devices", "cpu", "--datasets"]
FROZEN = ["--seeds", "0", "--set", "trainable_blocks=none", "--set", "neck=8"]
SHORT = [*FROZEN, "--set", "epochs=3"]
FINISHED = [
    ["run", *COMMON, "one", "--methods", "dodr", "--seeds", "0", "--set", "k=5", "--set", "trainable_blocks=0"],
    ["run", *COMMON, "one", "--methods", "mse,corn", "--seeds", "0,1", "--no-weights"],
    ["run", *COMMON, "one", "--methods", "mse", "--seeds", "0", "--no-weights", "--set", "epochs=2,8"],
    ["run", *COMMON, "one", "--methods", "gol", *SHORT, "--protocol", "cv"],
    ["run", *COMMON, "one", "--methods", "sord", *SHORT, "--protocol", "holdout", "--tune", "2", "--no-weights"],
    ["run", *COMMON, "one,two", "--methods", "mse", *SHORT, "--protocol", "dg", "--no-weights"],
]
UNPACKED = ["run", *COMMON, "one", "--methods", "ce", "--seeds", "0"]
INTERRUPTED = ["run", *COMMON, "one", "--methods", "poes", *FROZEN, "--protocol", "cv", "--tune", "2", "--no-weights"]


def write(folder):
    store = Store(folder / "results")
    generate(Root(folder / "data"), "one", train=20, crossval=5)
    generate(Root(folder / "data"), "two", train=5, crossval=5)
    for command in FINISHED:
        bench(*command, cwd=folder)
    [kept] = store.path.glob("runs/*/weights.safetensors")
    bench("eval", kept.parent.name, "--datasets", "two", cwd=folder)
    bench(*UNPACKED, "--results", "elsewhere", cwd=folder)
    bench("pack", "--results", "elsewhere", "--out", "pack", cwd=folder)
    bench("unpack", "pack", cwd=folder)
    with subprocess.Popen([BENCH, *INTERRUPTED], cwd=folder) as process:
        wait_until(lambda: any(not run.is_done() and run.fits() for run in store.folders()), pause=0.005)
        process.kill()
    bench("report", "--no-umap", "--as-published", cwd=folder)
    bench("pack", "--out", "pack", cwd=folder)
    (folder / "commands.json").write_text(json.dumps([*FINISHED, UNPACKED, INTERRUPTED]))
    for name in ("runs.csv", "comparisons.csv"):
        shutil.copy(folder / "reports" / name, folder)
    for leftover in ("reports", "cache", "elsewhere"):
        shutil.rmtree(folder / leftover)
    for lock in folder.rglob(".*lock"):
        lock.unlink()


def remove_paths(folder):
    for job in folder.glob("results/runs/*/job.json"):
        job.write_text(job.read_text().replace(str(folder), "/moved"))
    database = folder / "results/mlflow.db"
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        connection.execute("UPDATE experiments SET artifact_location = '/moved' WHERE name = 'Default'")
        connection.execute("VACUUM")
    database.with_suffix(".db.gz").write_bytes(gzip.compress(database.read_bytes()))
    database.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DRBENCH_CACHE"] = f"{scratch}/cache"
        write(Path(scratch))
        remove_paths(Path(scratch))
        shutil.copytree(scratch, sys.argv[1])
