"""What a run records about where it ran. None of it enters the run's id."""

import json
import os
import platform
import resource
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from drbench.commits import commit_of
from drbench.training.device import Compute

_CHECKOUT = Path(__file__).resolve().parents[3]


def describe_environment(compute: Compute) -> dict[str, str]:
    facts = {"device": compute.device_name, "number_type": compute.dtype_name, "git_commit": git_commit()}
    if job := os.environ.get("SLURM_JOB_ID"):
        facts |= {"slurm_job_id": job, "slurm_restarts": os.environ.get("SLURM_RESTART_COUNT", "0")}
    facts["version.python"] = platform.python_version()
    for package in ("drbench", "torch", "timm", "numpy", "pillow"):
        with suppress(metadata.PackageNotFoundError):  # drbench may run from a checkout that is not installed
            facts[f"version.{package}"] = metadata.version(package)
    return facts


def peak_memory(compute: Compute) -> dict[str, float]:
    """In bytes. The host's peak includes the pages of the caches that the system keeps mapped."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpu = {"peak_gpu_memory": torch.cuda.max_memory_allocated(compute.device)} if compute.is_gpu else {}
    return {"peak_memory": host, **gpu}


def git_commit() -> str:
    is_checkout = (_CHECKOUT / ".git").exists() and (_CHECKOUT / "benchmark" / "drbench").is_dir()
    if is_checkout and (commit := commit_of(_CHECKOUT)):
        return commit
    with suppress(metadata.PackageNotFoundError, KeyError):  # pip notes the commit when it installs from a git URL
        origin = json.loads(metadata.distribution("drbench").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"])
    return "unknown"
