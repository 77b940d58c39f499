"""Submits a grid as a job array. Its jobs write only caches and run folders, and never MLflow's database."""

import logging
import os
import shlex
import signal
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import Checkpointable, clean_env

from drbench.errors import InputError
from drbench.launch.devices import VISIBLE_DEVICES
from drbench.launch.launcher import Launcher, Task
from drbench.launch.slurm import Cluster, in_queue
from drbench.results.folder import RunFolder
from drbench.results.store import Store
from drbench_datasets.files import write_json

if TYPE_CHECKING:  # these import torch, which only a job's worker should wait for
    from drbench.launch.costs import Workload
    from drbench.plan.checks import ReadyRun

logger = logging.getLogger(__name__)

_SLURMS_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)
_SECONDS_FOR_OWN_SIGNAL = 2
_PATIENCE = 2  # pauses for a failed GPU; a longer wait would waste the allocation
_NOT_OF_AN_ALLOCATION = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")

MAX_ARRAY_SIZE = 1000  # Slurm's default limit
MAX_TIMEOUTS = 100


class BuildCaches(Checkpointable):  # submitit requeues only what is checkpointable
    """The job that builds a grid's caches before its runs start."""

    def __call__(self, paths: Sequence[Path], cluster: Cluster) -> None:
        from drbench.training.run import build_caches

        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and a cache resumes from any moment
        for path in paths:
            try:
                build_caches(RunFolder(path), cluster.slots_given()[0].device)
            except Exception:  # the runs that need this cache will meet the same fault, and fail with its cause
                logger.exception("The caches of %s cannot be built", path)


class Train(Checkpointable):
    """The job that trains one run."""

    def __call__(self, path: Path, cluster: Cluster) -> None:
        folder, launcher = RunFolder(path), Launcher(cluster.slots_given(), (), _SLURMS_SIGNALS, patience=_PATIENCE)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        try:
            [outcome] = launcher.run([Task(folder)])
        finally:
            launcher.stop()
        if not folder.is_done():
            if not outcome.failure:  # Slurm signals every process, and this one may be the last to hear
                time.sleep(_SECONDS_FOR_OWN_SIGNAL)
            sys.exit(outcome.failure or 1)


def submit(workload: "Workload", cluster: Cluster, store: Store) -> tuple[int, list[str]]:
    """Submit the runs that are neither finished nor queued. Returns their number and the jobs, the caches' first."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(_NOT_OF_AN_ALLOCATION)}
    # From inside an allocation, the jobs would inherit its memory, cores and GPUs in place of their own.
    with FileLock(store.path / ".slurm.lock"), clean_env([*VISIBLE_DEVICES, "ROCR_VISIBLE_DEVICES"]):
        os.environ.update(kept)
        live = in_queue([run.folder for run in workload.runs])
        runs = [run for run in workload.runs if run.folder not in live and not run.folder.is_done()]
        for run in runs:
            run.enqueue()
        try:
            return len(runs), _submit(runs, workload, cluster, store) if runs else []
        except (FailedJobError, FailedSubmissionError) as error:
            said = " ".join(str(error).split())
            raise InputError(f"Slurm refused the job ({said}). Correct the options for Slurm.") from None


def _submit(runs: Sequence["ReadyRun"], workload: "Workload", cluster: Cluster, store: Store) -> list[str]:
    name, slot = f"drbench-{uuid.uuid4().hex[:6]}", cluster.slot
    executor = SlurmExecutor(store.path / "slurm", MAX_TIMEOUTS, python=shlex.join([sys.executable, "-P"]))
    executor.update_parameters(job_name=name, **cluster.parameters)
    builders = {
        (id(workload.caches_on(run, slot)), run.spec.recipe.precision): run.folder.path.absolute() for run in runs
    }
    job_ids = [executor.submit(BuildCaches(), list(builders.values()), cluster).job_id]
    for start in range(0, len(runs), MAX_ARRAY_SIZE):
        folders = [run.folder for run in runs[start : start + MAX_ARRAY_SIZE]]
        # Not afterok: a cache that cannot be built must stop only the runs that need it.
        executor.update_parameters(dependency=f"afterany:{job_ids[-1]}")
        jobs = executor.map_array(Train(), [folder.path.absolute() for folder in folders], [cluster] * len(folders))
        for folder, job in zip(folders, jobs, strict=True):
            write_json(folder.slurm_file, {"id": job.job_id, "name": name})
        job_ids.append(jobs[0].job_id.partition("_")[0])
    return job_ids
