"""On the one-node Slurm that `with-cluster` starts."""

import json
import os
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch

from drbench.errors import InputError
from drbench.launch.slurm import connect, last_job
from drbench.plan.study import Study, read_study
from drbench.results.folder import State
from drbench.results.store import Store
from support import BENCH, SMALL, bench, predictions, wait_until

pytestmark = pytest.mark.slurm


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def queue(column="%i"):
    return slurm("squeue", "--noheader", "--array", f"--format={column}")


def wait_for_empty_queue():
    def is_empty():
        for job in slurm("squeue", "--noheader", "--array", "--states=PENDING", "--format=%i,%r"):
            if job.endswith(",BeginTime"):  # Slurm holds a requeued job back for a while
                subprocess.run(["scontrol", "update", f"JobId={job.partition(',')[0]}", "StartTime=now"])
        return not queue()

    wait_until(is_empty, 300, pause=0.5)


def test_a_grid_with_a_preempted_and_a_timed_out_job_equals_the_local_run(generated, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("DRBENCH_CACHE", str(tmp_path / "cache"))
    store, local = Store(tmp_path / "on the $cluster"), Store(tmp_path / "local")
    grid = ["run", "--methods", "poes,dodr", "--datasets", "ddr", *SMALL, "--data", generated.path]
    grid += ["--set", "epochs=150", "--set", "trainable_blocks=2", "--set", "dropout=0.2"]
    options = ["--executor", "slurm", "--partition", "main", "--account", "eyes; true", "--time", "5", "--cpus", "1"]
    options += ["--memory", "3G", "--max-jobs", "2", "--sbatch", "comment=ours", "--results", store.path]

    slurm("scontrol", "update", "PartitionName=main", "State=DOWN")  # jobs wait, as on a busy cluster
    submitted = json.loads(bench(*grid, *options, "--json").stdout)
    jobs = queue()
    assert {run["state"] for run in submitted} == {"queued"} and {run["slurm_job"] for run in submitted} < set(jobs)
    assert len(jobs) == 3 and sum("afterany" in each for each in queue("%E")) == 2
    assert set(queue("%P,%l,%m,%k")) == {"main,5:00,3G,ours"}
    assert "2 runs in the queue already" in bench(*grid, *options).stderr and queue() == jobs
    slurm("scontrol", "update", "PartitionName=main", "State=UP")

    folders = store.folders()
    wait_until(lambda: any(folder.work.exists() for folder in folders))
    assert len(list((tmp_path / "cache").glob("*/*/0.bin"))) == 2
    wait_until(lambda: all(len(folder.history()) >= 2 for folder in folders))
    slurm("scancel", "--signal=USR2", last_job(folders[0])["id"])  # the warning that the time is nearly up
    wait_until(lambda: queue("%t").count("R") < 2)
    slurm("srun", "--partition=urgent", "--exclusive", "true")  # pre-empts whatever runs
    before = [folder.history() for folder in folders]
    states = {run["state"] for run in json.loads(bench("status", "--results", store.path, "--json").stdout)}
    assert states <= {"queued", "running"}
    wait_for_empty_queue()
    assert not list(store.path.glob("mlflow*"))

    bench(*grid, "--results", local.path, "--jobs-per-device", 2)
    for folder, earlier, twin in zip(folders, before, local.folders(), strict=True):
        assert folder.state() is State.DONE and folder.history()[: len(earlier)] == earlier
        assert int(folder.read(folder.environment_file)["slurm_restarts"]) >= 1
        assert np.array_equal(predictions(folder)["score"], predictions(twin)["score"])
    bench("report", "--results", store.path, "--out", tmp_path / "report", "--no-umap")
    assert len(pd.read_csv(tmp_path / "report" / "runs.csv")) == 2


def test_a_failed_job_gives_its_cause_and_a_refused_one_slurms(generated, tmp_path):
    grid = ["run", "--methods", "mse", "--datasets", "ddr", *SMALL, "--data", generated.path, "--set", "lr=1e30"]
    grid += ["--executor", "slurm", "--results", tmp_path]
    assert "Slurm refused the job" in bench(*grid, "--memory", "900T", status=2).stderr and not queue()
    bench(*grid)
    wait_for_empty_queue()
    [folder] = Store(tmp_path).folders()
    assert folder.state() is State.FAILED and "try a lower lr" in folder.failure()


def test_wrong_options_are_named_together(tmp_path):
    options = {"account": "a\nreboot", "time": "soon", "memory": "32", "sbatch": ["array=1-9"], "devices": "0,1"}
    with pytest.raises(InputError) as refusal:
        connect(read_study(executor="slurm", results=tmp_path / "100%j", **options))
    assert len(refusal.value.problems) == 6
    with pytest.raises(InputError, match=r"no partition 'gpu'.*main, urgent"):
        connect(Study(partition="gpu"))
    assert connect(Study()).slot.gpu == 0


def test_a_job_from_inside_an_allocation_starts_and_uses_a_gpu_that_it_is_given_unasked(
    generated, tmp_path, monkeypatch
):
    (sinfo := tmp_path / "sinfo").write_text("#!/bin/sh\necho 'main* (null)'\n")  # so that drbench asks for none
    sinfo.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SBATCH_GRES", "gpu:1")
    grid = ["run", "--methods", "mse", "--datasets", "ddr", "--profile", "smoke", "--seeds", "0", "--cpus", "1"]
    grid += ["--data", generated.path, "--results", tmp_path / "results", "--executor", "slurm", "--memory", "3G"]
    slurm("srun", "--mem-per-cpu=2G", BENCH, *grid)
    [folder] = Store(tmp_path / "results").folders()
    wait_until(lambda: folder.is_done() or (folder.log_file.exists() and "DeviceError" in folder.log_file.read_text()))
    slurm("scancel", "--me")
    wait_for_empty_queue()
    assert not folder.is_done() or folder.environment()["device"] == torch.cuda.get_device_name()
