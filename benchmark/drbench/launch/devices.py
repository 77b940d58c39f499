"""The slots that runs take turns in, and the trial of each GPU before a grid starts.

A GPU is tried in a process of its own, so that the launcher never holds one or trips on one.
"""

import json
import os
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from joblib import cpu_count

from drbench.core.settings import split_list
from drbench.core.system import CACHING_THREADS, module_command, run_child
from drbench.core.wording import Tell
from drbench.errors import InputError

if TYPE_CHECKING:
    import torch

VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
"""Under ROCm the second overrides the first. Both count within ROCR_VISIBLE_DEVICES, which is thus left alone."""

# By default glibc hands every large tensor back to the system, and the next step pays for its page faults again.
_KEEP_FREED_MEMORY = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 34}:glibc.malloc.hugetlb=1"
}
_MAX_FROZEN_JOBS = 8  # each takes most of a gigabyte
_AS_NVIDIA_SMI = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # CUDA's own order has the fastest card first

_PROBE = module_command("drbench.training.device")
_SECONDS_FOR_AN_ANSWER = 180  # importing torch from a cold network disk can take minutes


@dataclass(frozen=True)
class Finding:
    """What trying a GPU has shown. `problem` is empty if it works."""

    problem: str = ""
    name: str = ""
    number_type: str = "bfloat16"
    free: int = 0
    total: int = 0
    """`free` and `total` are bytes of memory."""


@dataclass(frozen=True)
class Slot:
    """A place for one run at a time: a device, and a share of the cores."""

    gpu: int | None
    """Its number among the GPUs that this process sees; None for the CPU."""
    threads: int
    caching_threads: int = 0
    """If set, its worker builds caches with this many, and no other run starts meanwhile."""
    found: Finding = Finding()

    @property
    def name(self) -> str:
        return "CPU" if self.gpu is None else f"GPU {self.gpu}"

    @property
    def device(self) -> str:
        """The device's name in the worker, which sees no other GPU."""
        return "cpu" if self.gpu is None else "cuda"

    @property
    def own_device(self) -> str:
        """The device's name in this process."""
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def dtype(self, precision: str) -> "torch.dtype":
        """The number type that a run of this precision gets here, found without touching the GPU."""
        import torch

        from drbench.training.device import Compute

        is_half = self.gpu is not None and precision == "mixed"
        return getattr(torch, self.found.number_type) if is_half else Compute.on("cpu", precision).dtype

    def environment(self) -> dict[str, str]:
        defaults = dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(self.threads))
        if self.gpu is None:
            defaults |= _KEEP_FREED_MEMORY
        if self.caching_threads and "OMP_NUM_THREADS" not in os.environ:
            defaults[CACHING_THREADS] = str(self.caching_threads)
        narrowed = [name for name in VISIBLE_DEVICES if name in os.environ or name == VISIBLE_DEVICES[0]]
        return {**defaults, **_AS_NVIDIA_SMI, **os.environ, **{name: self._entry_of(name) for name in narrowed}}

    def _entry_of(self, variable: str) -> str:
        if self.gpu is None:
            return ""
        inherited = split_list(os.environ.get(variable, ""))
        return inherited[self.gpu] if self.gpu < len(inherited) else str(self.gpu)


def make_slots(
    devices: str, jobs: int | None = None, *, frozen: bool = False, warn: Tell | None = None, flag: str = "--devices"
) -> list[Slot]:
    """`jobs` slots on each of `auto`, `cpu` or GPU numbers. Every device gets its first run before any gets a second.

    Runs on a wholly `frozen` backbone get a CPU slot for each core, since their fits gain nothing from more, and are
    lent every core for their caches. `warn` is told if `auto` finds no GPU although the driver knows one.
    """
    import torch  # a Slurm job uses slots too, and need not wait for this

    devices, count = devices.strip().lower(), torch.cuda.device_count()
    if devices == "auto" and not count and warn:
        _warn_of_unseen_gpus(warn)
    gpus: Sequence[int | None] = [None] if devices == "cpu" else gpu_numbers(devices, flag) or range(count) or [None]
    if absent := [gpu for gpu in gpus if gpu is not None and gpu >= count]:
        seen = f"the visible GPUs are numbered 0 to {count - 1}" if count else "PyTorch sees no GPU here"
        raise InputError(f"There is no GPU {absent[0]}: {seen}. Use {flag} auto; `bench doctor` says more.")
    lends_cores = frozen and gpus[0] is None
    jobs = jobs or (min(cpu_count(), _MAX_FROZEN_JOBS) if lends_cores else 1)
    threads = max(1, cpu_count() // (len(gpus) * jobs))
    return [Slot(gpu, threads, cpu_count() if lends_cores else 0) for _ in range(jobs) for gpu in gpus]


def first_slot(devices: str, warn: Tell, flag: str = "--device") -> Slot:
    """The slot for work on one device, which is not tried here. Call it before this process uses CUDA."""
    os.environ.update(_AS_NVIDIA_SMI | dict(os.environ))
    return make_slots(devices, warn=warn, flag=flag)[0]


def gpu_numbers(devices: str, flag: str = "--devices") -> list[int]:
    """The GPUs that `devices` names by number, which is none for auto and cpu."""
    if devices.strip().lower() in ("auto", "cpu"):
        return []
    numbers = split_list(devices)
    if not numbers or not all(number.isdecimal() for number in numbers):
        raise InputError(f"{flag} takes auto, cpu or GPU numbers such as 0,1, not '{devices}'.")
    return list(dict.fromkeys(map(int, numbers)))


def usable(slots: Sequence[Slot], warn: Tell) -> list[Slot]:
    """The slots with what trying their devices shows. Raises `InputError` if none does."""
    if not (findings := try_gpus(slots)):
        return list(slots)
    gpus_with = defaultdict(list)
    for name, finding in findings.items():
        gpus_with[finding.problem].append(name)
    problems = [f"{', '.join(gpus)} cannot be used. {problem}" for problem, gpus in gpus_with.items() if problem]
    if "" not in gpus_with:
        raise InputError(*(f"{problem} To do without a GPU, ask for the CPU." for problem in problems))
    for problem in problems:
        warn(f"{problem} The others take its runs until it works.")
    return [replace(slot, found=findings[slot.name]) for slot in slots]


def try_gpus(slots: Sequence[Slot]) -> dict[str, Finding]:
    """Try all GPUs of the slots at once, and give the findings by the slots' names."""
    gpus = {slot.name: slot for slot in slots if slot.gpu is not None}
    with ThreadPoolExecutor(len(gpus) or 1) as pool:
        return dict(zip(gpus, pool.map(probe, gpus.values()), strict=True))


def driver_report() -> list[str]:
    """A line for each card that NVIDIA's driver knows, or else the driver's complaint. Empty without a driver."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        return ["nvidia-smi does not answer"]
    lines = done.stdout.strip().splitlines()
    return lines[:1] if done.returncode else [line.replace(", ", ", driver ", 1) for line in lines]


def _warn_of_unseen_gpus(warn: Tell) -> None:
    import torch

    from drbench.training.device import install_advice

    if not (cards := driver_report()):
        return
    if hidden := [f"{name}={os.environ[name]!r}" for name in VISIBLE_DEVICES if name in os.environ]:
        remedy = f"{hidden[0]} may hide it"
    elif torch.version.cuda:
        remedy = "Have the driver repaired"
    else:
        remedy = f"This PyTorch is a build without CUDA: {install_advice('cu130')}"
    warn(f"PyTorch sees no GPU, so the CPU is used, although nvidia-smi says: {cards[0].rstrip('.')}. {remedy}.")


def probe(slot: Slot) -> Finding:
    """Try the slot's GPU with a small computation."""
    try:
        done = run_child(_PROBE, slot.environment(), _SECONDS_FOR_AN_ANSWER)
        return Finding(**json.loads(done.stdout.splitlines()[-1]))
    except subprocess.TimeoutExpired:
        return Finding(f"It did not finish a small computation in {_SECONDS_FOR_AN_ANSWER} seconds.")
    except (IndexError, ValueError):
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        return Finding(f"A small computation on it crashed ({last_words}). See what nvidia-smi says about it.")
