"""The device that a run computes on: its number type, its memory, its random generators, and whether it works.

Run as a module, it tries the first GPU and prints what it found.
"""

import json
import os
import platform
import random
import re
import resource
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from drbench.core.system import commit_of, exit_with_parent
from drbench.errors import DeviceError, InputError

# Only PyTorch's own allocator has a class for it. The driver, cuBLAS, cuDNN and their ROCm twins have only words.
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|alloc(ation)?_failed|can't allocate memory", re.IGNORECASE)
_FREED_SHARE = 0.1  # of a GPU's memory

_CHECKOUT = Path(__file__).resolve().parents[3]

_LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


@dataclass(frozen=True)
class Compute:
    """A device and the number type that mixed precision uses on it."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def on(cls, device: str, precision: str = "mixed") -> "Compute":
        target = torch.device(device)
        return cls(target, _mixed_dtype(target) if precision == "mixed" else torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def device_name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        threads = torch.get_num_threads()
        return "CPU, 1 thread" if threads == 1 else f"CPU, {threads} threads"

    def autocast(self, enabled: bool = True) -> AbstractContextManager[object]:
        enabled = enabled and self.dtype != torch.float32
        if not (enabled or torch.is_autocast_enabled(self.device.type)):
            return nullcontext()  # a light step notices the cost of the real one
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)


class ShortOfMemory(InputError):
    """Memory ran out even with activation checkpointing."""


class Shortage:
    """Memory has run out. That lasts until this process ends, or until other programs let go of the GPU."""

    class Over(Exception):
        pass

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._held_then = self._share_held_by_others()

    def is_over(self) -> bool:
        return self._held_then - self._share_held_by_others() > _FREED_SHARE

    def _share_held_by_others(self) -> float:
        if not self._compute.is_gpu:
            return 0
        free, total = torch.cuda.mem_get_info(self._compute.device)
        return (total - free - torch.cuda.memory_reserved(self._compute.device)) / total


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return bool(isinstance(error, MemoryError | torch.OutOfMemoryError) or is_said or is_out_of_memory(error.__cause__))


def seed_generators(seed: int, epoch: int) -> None:
    """Each epoch starts from its own seed, so a resumed run draws what an undisturbed one would."""
    state = int(np.random.SeedSequence([seed, epoch, 1]).generate_state(1)[0])
    # A plugin may draw from any of these. torch.manual_seed would spend a millisecond on devices that are not in use.
    for seed_generator in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        seed_generator(state)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(state)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Put back all that `seed_generators` touches, after work in a caller's process."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Use only deterministic kernels. An operation that has none raises an error that names it."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first use
    earlier = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(earlier)


def describe_environment(compute: Compute) -> dict[str, str]:
    """What a run records about where it ran. None of it enters the run's id."""
    facts = {"device": compute.device_name, "number_type": compute.dtype_name, "git_commit": git_commit()}
    if job := os.environ.get("SLURM_JOB_ID"):
        facts |= {"slurm_job_id": job, "slurm_restarts": os.environ.get("SLURM_RESTART_COUNT", "0")}
    versions = {"python": platform.python_version(), **versions_of(["drbench", "torch", "timm", "numpy", "pillow"])}
    return facts | {f"version.{name}": version for name, version in versions.items()}


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    found = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):  # drbench may run from a checkout that is not installed
            found[package] = metadata.version(package)
    return found


def peak_memory(compute: Compute) -> dict[str, int]:
    """The peaks of memory in bytes. The host's includes the pages of the caches that the system keeps mapped."""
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


def require_device(name: str) -> None:
    """Ready a device for use. Raises `DeviceError` if a small computation fails, unless that is for lack of memory."""
    if not re.fullmatch(r"(cpu|cuda)(:[0-9]+)?", name := str(name)):
        raise InputError(f"The device must be cpu, cuda or one such as cuda:1, not '{name}'.")
    if name.startswith("cpu"):
        return
    # PyTorch sends some shapes, such as a batch of one image, to kernels that it builds with a C compiler.
    with suppress(AttributeError):  # torch 2.9 has neither those nor this switch
        torch.backends.python_native.disable_dispatch_keys("CUDA")  # type: ignore[attr-defined]
    device, generator = torch.device(name), torch.Generator().manual_seed(0)
    images, filters = torch.randn(2, 4, 8, 16, 16, generator=generator)
    try:
        found = _compute(images.to(device), filters.to(device)).cpu()
    except Exception as error:  # a build without CUDA raises AssertionError, and a driver several others
        if is_out_of_memory(error):
            raise
        raise DeviceError(_explain(error, device)) from error
    if not torch.allclose(found, _compute(images, filters), atol=0.05):  # TF32 is that coarse
        raise DeviceError("The GPU gives wrong results on a small computation. Have it checked, and leave it out.")


def describe_gpu() -> dict[str, Any]:
    """Try the first GPU, and give the fields of `launch.devices.Finding`."""
    try:
        require_device("cuda")
        compute, (free, total) = Compute.on("cuda"), torch.cuda.mem_get_info(torch.device("cuda"))
    except Exception as error:
        full = "Its memory is full. See in nvidia-smi which program holds it."
        return {"problem": full if is_out_of_memory(error) else str(error)}
    return {"name": compute.device_name, "number_type": compute.dtype_name, "free": free, "total": total}


def install_advice(build: str) -> str:
    return f"remove .venv and run `make install TORCH_INDEX=https://download.pytorch.org/whl/{build}`"


def _mixed_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # Without these instructions bfloat16 is emulated, and slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _compute(images: Tensor, filters: Tensor) -> Tensor:
    """Run one of PyTorch's own kernels, one of cuDNN's and one of cuBLAS's."""
    rows = F.conv2d(images.tanh(), filters[..., :3, :3]).flatten(1).tanh()
    return rows @ rows.T / 100


def _explain(error: Exception, device: torch.device) -> str:
    said, build = str(error).strip().partition("\n")[0], f"PyTorch {torch.__version__}"
    if not (torch.version.cuda or torch.version.hip):
        return f"{build} is a build without GPU support. For an NVIDIA card, {install_advice('cu130')}."
    if re.search(r"too old|driver version is insufficient", said):
        least = _LEAST_DRIVER.get(str(torch.version.cuda).partition(".")[0])
        return (
            f"The NVIDIA driver is too old for {build}, which is built for CUDA {torch.version.cuda}. Update the driver"
            f"{f' to {least} or newer' if least else ''}, or take the build for CUDA 12.6, which needs "
            f"{_LEAST_DRIVER['12']}: {install_advice('cu126')}."
        )
    if re.search(r"no kernel image|ARCH_MISMATCH|invalid device function", said):
        card, capability = "this card", (0, 0)
        with suppress(Exception):
            capability = torch.cuda.get_device_capability(device)
            card = f"the {torch.cuda.get_device_name(device)} (compute capability {capability[0]}.{capability[1]})"
        if torch.version.hip:
            return f"{build} has no kernels for {card}. Install a build for ROCm that lists it."
        release, index = ("12.6", "cu126") if capability < (10, 0) else ("13.0", "cu130")
        return f"{build} has no kernels for {card}. Take the build for CUDA {release}: {install_advice(index)}."
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        return f"There is no device {device}: PyTorch sees {count or 'no'} GPU{'s' if count > 1 else ''} here."
    return f"The GPU fails a small computation ({said}). See what nvidia-smi says about it."


if __name__ == "__main__":
    exit_with_parent()
    print(json.dumps(describe_gpu()))
