"""The slots that runs take turns in."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from joblib import cpu_count

from drbench.errors import InputError
from drbench.settings import split_list
from drbench.training.worker import CACHING_THREADS

if TYPE_CHECKING:
    import torch

VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
"""Under ROCm the second overrides the first. Both count within ROCR_VISIBLE_DEVICES, which is thus left alone."""

# By default glibc hands every large tensor back to the system, and the next step pays for its page faults again.
_KEEP_FREED_MEMORY = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 34}:glibc.malloc.hugetlb=1"
}
_MAX_FROZEN_JOBS = 8  # each takes most of a gigabyte


@dataclass(frozen=True)
class Slot:
    gpu: int | None
    """Its number among the GPUs that this process sees; None for the CPU."""
    threads: int
    caching_threads: int = 0
    """If set, its worker builds caches with this many, and no other run starts meanwhile."""
    half: str = "bfloat16"
    """A GPU's number type in mixed precision, as trying it has shown."""

    @property
    def name(self) -> str:
        return "CPU" if self.gpu is None else f"GPU {self.gpu}"

    @property
    def device(self) -> str:
        """As the worker sees it."""
        return "cpu" if self.gpu is None else "cuda"

    @property
    def own_device(self) -> str:
        """As this process sees it."""
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    def dtype(self, precision: str) -> "torch.dtype":
        """Without touching the GPU."""
        import torch

        from drbench.training.device import Compute

        is_half = self.gpu is not None and precision == "mixed"
        return getattr(torch, self.half) if is_half else Compute.on("cpu", precision).dtype

    def environment(self) -> dict[str, str]:
        defaults = dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(self.threads))
        if self.gpu is None:
            defaults |= _KEEP_FREED_MEMORY
        if self.caching_threads and "OMP_NUM_THREADS" not in os.environ:
            defaults[CACHING_THREADS] = str(self.caching_threads)
        narrowed = [name for name in VISIBLE_DEVICES if name in os.environ or name == VISIBLE_DEVICES[0]]
        return {**defaults, **os.environ, **{name: self._entry_of(name) for name in narrowed}}

    def _entry_of(self, variable: str) -> str:
        if self.gpu is None:
            return ""
        inherited = split_list(os.environ.get(variable, ""))
        return inherited[self.gpu] if self.gpu < len(inherited) else str(self.gpu)


def make_slots(
    devices: str, jobs_per_device: int, gpu_count: int | None = None, *, flag: str = "--devices"
) -> list[Slot]:
    """`devices` is `auto`, `cpu` or GPU numbers. Every device gets its first run before any gets a second."""
    import torch  # a Slurm job uses slots too, and need not wait for this

    gpus = _gpus(devices.strip().lower(), torch.cuda.device_count() if gpu_count is None else gpu_count, flag)
    threads = max(1, cpu_count() // (len(gpus) * jobs_per_device))
    return [Slot(gpu, threads) for _ in range(jobs_per_device) for gpu in gpus]


def frozen_slots(devices: str, jobs_per_device: int | None = None) -> list[Slot]:
    """For runs on a wholly frozen backbone. On a CPU their caches gain from every core, and their fits from none."""
    if (slots := make_slots(devices, jobs_per_device or 1))[0].gpu is not None:
        return slots
    slots = make_slots(devices, jobs_per_device or min(cpu_count(), _MAX_FROZEN_JOBS))
    return [replace(slot, caching_threads=cpu_count()) for slot in slots]


def gpu_numbers(devices: str, flag: str = "--devices") -> list[int]:
    """Those that `devices` names: none for auto and cpu."""
    if devices.strip().lower() in ("auto", "cpu"):
        return []
    numbers = split_list(devices)
    if not numbers or not all(number.isdecimal() for number in numbers):
        raise InputError(f"{flag} takes auto, cpu or GPU numbers such as 0,1, not '{devices}'.")
    return list(dict.fromkeys(map(int, numbers)))


def _gpus(devices: str, count: int, flag: str) -> list[int | None]:
    if devices == "cpu" or (devices == "auto" and not count):
        return [None]
    numbers = gpu_numbers(devices, flag) or range(count)
    if absent := [number for number in numbers if number >= count]:
        seen = f"the visible GPUs are numbered 0 to {count - 1}" if count else "PyTorch sees no GPU here"
        raise InputError(f"There is no GPU {absent[0]}: {seen}. Use {flag} auto; `bench doctor` says more.")
    return list(numbers)
