"""Asks Slurm about partitions and jobs. `sacct` is never used, since not every cluster keeps accounts."""

import getpass
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from drbench.errors import InputError
from drbench.store import RunFolder
from drbench_datasets.files import write_json


@dataclass(frozen=True)
class SlurmJob:
    id: str
    name: str
    """Unique to a submission, since a cluster reuses its ids."""

    @classmethod
    def of(cls, folder: RunFolder) -> "SlurmJob | None":
        """The last one that was submitted for the run."""
        stored = folder.read(folder.slurm_file)
        return cls(**stored) if stored else None

    def store(self, folder: RunFolder) -> None:
        write_json(folder.slurm_file, asdict(self))


def in_queue(folders: Sequence[RunFolder]) -> set[RunFolder]:
    """The unfinished runs whose jobs are waiting or running."""
    jobs = {folder: job for folder in folders if not folder.is_done() and (job := SlurmJob.of(folder))}
    listed = _ask("squeue", "--array", "--all", f"--user={getpass.getuser()}", "--format=%i %j") if jobs else []
    return {folder for folder, job in jobs.items() if f"{job.id} {job.name}" in listed}


def has_gpus(partition: str | None) -> bool:
    """Whether that partition has any, or else the default one, which sinfo marks with a star."""
    rows = [line.split(" ", 1) for line in _ask("sinfo", "--all", "--format=%P %G")]
    wanted = partition.split(",") if partition else [name.rstrip("*") for name, _ in rows if name.endswith("*")]
    known = dict.fromkeys(name.rstrip("*") for name, _ in rows)
    if strays := [name for name in wanted if name not in known]:
        raise InputError(f"Slurm has no partition '{strays[0]}'. Give one of these to --partition: {', '.join(known)}.")
    return any("gpu" in resources for name, resources in rows if name.rstrip("*") in wanted)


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
