"""Writes the example of today's formats: `PYTHONPATH=tests python -P tests/stored/write.py`.

Run it once when `store.FORMAT` is raised. The examples of earlier formats must never change.
"""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from drbench.store import FORMAT, Store
from drbench_datasets.root import Root
from drbench_datasets.synthetic import generate
from support import BENCH, bench, wait_until

TARGET = Path(__file__).parent / f"format-{FORMAT}"
COMMON = ["--backbone", "tiny", "--profile", "smoke", "--devices", "cpu", "--datasets", "one"]
TUNED = ["--seeds", "0", "--protocol", "cv", "--tune", "2", "--set", "trainable_blocks=none", "--set", "neck=8"]
FINISHED = [
    ["run", *COMMON, "--methods", "dodr", "--seeds", "0", "--set", "k=5", "--set", "trainable_blocks=0"],
    ["run", *COMMON, "--methods", "mse,corn", "--seeds", "0,1", "--no-weights"],
    ["run", *COMMON, "--methods", "gol", *TUNED, "--set", "epochs=3"],
]
INTERRUPTED = ["run", *COMMON, "--methods", "poes", *TUNED, "--no-weights", "--set", "epochs=12"]


def write(folder):
    store = Store(folder / "results")
    generate(Root(folder / "data"), "one", train=20, crossval=5)
    generate(Root(folder / "data"), "two", train=5, crossval=5)
    for command in FINISHED:
        bench(*command, cwd=folder)
    [kept] = store.path.glob("runs/*/weights.safetensors")
    bench("eval", kept.parent.name, "--datasets", "two", cwd=folder)
    with subprocess.Popen([BENCH, *INTERRUPTED], cwd=folder) as process:
        wait_until(lambda: any(not run.is_done() and run.fits() for run in store.folders()), pause=0.005)
        process.kill()
    bench("report", "--no-umap", cwd=folder)
    bench("pack", "--out", "pack", cwd=folder)
    (folder / "commands.json").write_text(json.dumps([*FINISHED, INTERRUPTED], indent=1))
    shutil.copy(folder / "reports/runs.csv", folder)
    for leftover in ("reports", "cache"):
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
        shutil.copytree(scratch, TARGET)
