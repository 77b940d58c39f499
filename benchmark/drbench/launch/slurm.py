"""What a study asks of Slurm, and what Slurm says of its partitions and jobs.

`sacct` is never used, since not every cluster keeps accounts.
"""

import getpass
import math
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from drbench.errors import InputError, Problems
from drbench.launch.devices import Slot
from drbench.plan.study import Study
from drbench.results.folder import RunFolder

_RESERVED_OPTIONS = ("array", "dependency", "error", "job-name", "no-requeue", "output", "signal", "time")


@dataclass(frozen=True)
class Cluster:
    """What every job of a grid asks of Slurm."""

    slot: Slot
    """The device and the cores of each job."""
    parameters: dict[str, Any]
    """The parameters that submitit gives every job."""
    cpu_only: bool

    def slots_given(self) -> list[Slot]:
        """Inside a job, a slot on each of its GPUs. A cluster may give one that was not asked for."""
        given = 0 if self.cpu_only else int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
        return [replace(self.slot, gpu=gpu) for gpu in range(given)] or [self.slot]


def connect(study: Study) -> Cluster:
    """Turn a study's options into those of its jobs. Raises `InputError` if they are wrong, or Slurm is absent."""
    if absent := [program for program in ("sbatch", "srun", "squeue", "sinfo") if not shutil.which(program)]:
        raise InputError(
            f"--executor slurm needs Slurm, and {absent[0]} is not on this machine. Use a login node of the cluster, "
            "or leave out --executor to train here."
        )
    if not find_spec("submitit"):
        raise InputError("--executor slurm needs the slurm extra: pip install '.[slurm]' in drbench's folder.")
    minutes, further = checked_options(study)
    partition = os.environ.get("SBATCH_PARTITION") or further.get("partition") or study.partition  # in sbatch's order
    cpu_only = study.devices == "cpu"
    uses_gpus = (has_gpus(partition and str(partition)) and not cpu_only) or _names_gpus(further)
    if uses_gpus and not _names_gpus(further):
        further["gres"] = f"{further['gres']},gpu:1" if "gres" in further else "gpu:1"
    parameters = {
        "partition": study.partition,
        "account": study.account,
        "time": minutes,
        "mem": study.memory,
        "ntasks_per_node": 1,
        "cpus_per_task": study.cpus,
        "array_parallelism": study.max_jobs,
        "signal_delay_s": 90 if minutes >= 10 else 30,  # the warning at which a job requeues itself
        "stderr_to_stdout": True,
        "wckey": None,  # submitit's default is refused where a cluster checks them
        "additional_parameters": {"requeue": True, **further},
    }
    return Cluster(Slot(0 if uses_gpus else None, study.cpus), parameters, cpu_only)


def checked_options(study: Study) -> tuple[int, dict[str, Any]]:
    """A job's time limit in minutes, and the further options of sbatch. Raises `InputError` for a wrong one."""
    problems, results = Problems(), str(study.results.absolute())
    if study.devices not in ("auto", "cpu"):
        problems.add("On Slurm, --devices takes auto or cpu. The cluster chooses each job's GPU.")
    if re.search(r"""[%'"\\]""", results) or not results.isprintable():
        problems.add(f"Slurm cannot write logs below {results}. Use a --results without %, quotes or \\.")
    if study.memory and not re.fullmatch(r"[0-9]+[KMGT]B?", study.memory, re.IGNORECASE):
        problems.add(f"--memory takes a whole number and a unit, such as 32G, not '{study.memory}'.")
    further = {key.lstrip("-"): value or True for key, _, value in (each.partition("=") for each in study.sbatch)}
    for key in further:
        if key in _RESERVED_OPTIONS or not re.fullmatch(r"[a-z][a-z-]+", key):
            problems.add(f"--sbatch takes one of sbatch's long options, such as qos=high, but not '{key}'.")
    if study.devices == "cpu" and _names_gpus(further):
        problems.add("--sbatch asks for a GPU, which --devices cpu would leave idle. Leave out one of them.")
    # Each becomes a line of a shell script.
    if not all(text.isprintable() for text in (study.partition or "", study.account or "", *study.sbatch)):
        problems.add("--partition, --account and --sbatch each take one line of text.")
    minutes = problems.attempt(parse_minutes, study.time) or 0
    problems.raise_any()
    return minutes, further


def parse_minutes(text: str) -> int:
    """Read a time limit in any of sbatch's forms."""
    match = re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,6}(?::[0-9]{1,2}){0,2})", text.strip())
    if match:
        days, parts = match[1], [int(part) for part in match[2].split(":")]
        units = (60, 1, 1 / 60) if days or len(parts) == 3 else (1, 1 / 60)
        minutes = math.ceil(1440 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)))
        if minutes >= 2:
            return minutes
    raise InputError(f"--time takes two minutes or more, as MINUTES, HOURS:MM:SS or DAYS-HOURS, not '{text}'.")


def has_gpus(partition: str | None) -> bool:
    """Whether the partition has any GPUs. Without one, that is the default partition, which sinfo marks with a star."""
    rows = [line.split(" ", 1) for line in _ask("sinfo", "--all", "--format=%P %G")]
    wanted = partition.split(",") if partition else [name.rstrip("*") for name, _ in rows if name.endswith("*")]
    known = dict.fromkeys(name.rstrip("*") for name, _ in rows)
    if strays := [name for name in wanted if name not in known]:
        raise InputError(f"Slurm has no partition '{strays[0]}'. Give one of these to --partition: {', '.join(known)}.")
    return any("gpu" in resources for name, resources in rows if name.rstrip("*") in wanted)


def last_job(folder: RunFolder) -> dict[str, str]:
    """The run's last job, if any: its `id`, and a `name` that is unique to a submission, since ids are reused."""
    return folder.read(folder.slurm_file) or {}


def in_queue(folders: Sequence[RunFolder]) -> set[RunFolder]:
    """The unfinished runs whose jobs are waiting or running."""
    jobs = {folder: job for folder in folders if not folder.is_done() and (job := last_job(folder))}
    listed = _ask("squeue", "--array", "--all", f"--user={getpass.getuser()}", "--format=%i %j") if jobs else []
    return {folder for folder, job in jobs.items() if f"{job['id']} {job['name']}" in listed}


def _names_gpus(options: dict[str, Any]) -> bool:
    return any(re.match(r"gpus|(gres|tres-per-task)=.*(gpu|shard|mps)", f"{key}={options[key]}") for key in options)


def _ask(program: str, *options: str) -> list[str]:
    try:
        done = subprocess.run([program, "--noheader", *options], capture_output=True, text=True, timeout=120)
    except FileNotFoundError:
        raise InputError(f"Slurm's {program} is not on this machine. Use a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"Slurm's {program} does not answer. Try again later.") from None
    if done.returncode:
        raise InputError(f"Slurm's {program} failed: {done.stderr.strip()}")
    return done.stdout.splitlines()
