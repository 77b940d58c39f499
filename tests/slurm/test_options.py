import os
import pickle
from unittest import mock

import pytest

from drbench.errors import InputError
from drbench.launch import slurm_jobs
from drbench.launch.slurm import connect, parse_minutes
from drbench.plan.study import read_study
from support import SMALL, bench, command

PROGRAMS = {
    "sinfo": "printf 'cpu* (null)\\ngpu gpu:a100:4\\n'",
    "sbatch": 'env >>"$0.env"; echo Submitted batch job $$',
    "srun": "",
    "squeue": "",
}


@pytest.fixture
def mocked_slurm(tmp_path, monkeypatch):
    for name, script in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)
    monkeypatch.delenv("SLURM_GPUS_ON_NODE", raising=False)


@pytest.mark.parametrize(
    ("options", "gres", "gpu"),
    [
        ({}, None, None),
        ({"partition": "gpu"}, "gpu:1", 0),
        ({"partition": "gpu", "devices": "cpu"}, None, None),
        ({"sbatch": ["partition=gpu"]}, "gpu:1", 0),
        ({"sbatch": ["gres=gpu:a100:1"]}, "gpu:a100:1", 0),
        ({"sbatch": ["gpus-per-node=1"]}, None, 0),
        ({"sbatch": ["gres=tmp:10G"]}, "tmp:10G", None),
        ({"sbatch": ["gres=tmp:10G"], "partition": "gpu"}, "tmp:10G,gpu:1", 0),
    ],
)
def test_a_job_trains_on_a_gpu_exactly_if_it_asks_for_one(mocked_slurm, options, gres, gpu):
    cluster = connect(read_study(executor="slurm", **options))
    assert cluster.parameters["additional_parameters"].get("gres") == gres
    assert [slot.gpu for slot in cluster.slots_given()] == [gpu]


@pytest.mark.parametrize(("devices", "gpus"), [("auto", [0, 1]), ("cpu", [None])])
def test_a_job_uses_gpus_that_it_was_given_unasked(mocked_slurm, tmp_path, monkeypatch, devices, gpus):
    cluster = pickle.loads(pickle.dumps(connect(read_study(executor="slurm", devices=devices))))
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    (tmp_path / "result.json").touch()
    with mock.patch.object(slurm_jobs, "Launcher", wraps=slurm_jobs.Launcher) as launcher, mock.patch("signal.signal"):
        slurm_jobs.Train()(tmp_path, cluster)
    assert [slot.gpu for slot in launcher.call_args.args[0]] == gpus


def test_a_gpu_that_would_stay_idle_is_refused(mocked_slurm):
    with pytest.raises(InputError, match="--devices cpu"):
        connect(read_study(executor="slurm", devices="cpu", sbatch=["gres=gpu:1"]))


def test_jobs_inherit_the_users_settings_and_nothing_of_an_allocation(mocked_slurm, generated, tmp_path, monkeypatch):
    kept = {"SLURM_CONF": "ours.conf", "SBATCH_ACCOUNT": "eyes"}
    allocation = {
        "SLURM_GPUS_ON_NODE": "1",
        "SLURM_MEM_PER_CPU": "9",
        "SLURM_CPU_BIND": "x",
        "CUDA_VISIBLE_DEVICES": "1",
    }
    for name, value in (kept | allocation).items():
        monkeypatch.setenv(name, value)
    grid = ("--methods", "mse", "--datasets", "ddr", *SMALL, "--data", generated.path, "--results", tmp_path / "out")
    command("run", *grid, "--executor", "slurm")
    inherited = [line.partition("=")[0] for line in (tmp_path / "sbatch.env").read_text().splitlines()]
    assert [inherited.count(name) for name in kept | allocation] == [2, 2, 0, 0, 0, 0]
    assert (kept | allocation).items() <= os.environ.items()


def test_without_slurm_it_refuses_and_trains_nothing(generated, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    command = ("run", "--methods", "mse", *SMALL, "--data", generated.path)
    assert "needs Slurm" in bench(*command, "--executor", "slurm", status=2, cwd=tmp_path).stderr
    assert "without --executor slurm" in bench(*command, "--partition", "gpu", status=2, cwd=tmp_path).stderr
    assert not any(tmp_path.iterdir())


def test_time_limits_are_read_as_sbatch_reads_them():
    forms = {"90": 90, "2:30": 3, "4:00:00": 240, "1-0": 1440, "1-2:30": 1590, "2-00:00:01": 2881, " 5 ": 5}
    assert {text: parse_minutes(text) for text in forms} == forms
    for text in ("", "1", "4h", "1:2:3:4", "-5"):
        with pytest.raises(InputError, match="--time takes"):
            parse_minutes(text)
