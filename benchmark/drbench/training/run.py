"""One run, from its folder's spec to its folder's result."""

import gc
import logging
import os
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path

import torch

from drbench.core.spec import WEIGHTS
from drbench.core.system import CACHING_THREADS
from drbench.errors import InputError
from drbench.results.folder import Activity, RunFolder
from drbench.training.assembly import Assembly, method_class
from drbench.training.backbones import CachedFeatures
from drbench.training.caches import Caches, ImageFeed
from drbench.training.device import (
    Compute,
    Shortage,
    ShortOfMemory,
    describe_environment,
    deterministic_kernels,
    is_out_of_memory,
    require_device,
)
from drbench.training.draws import StrongAugmentation
from drbench.training.fitting import Fitter
from drbench_datasets.caches import remembered_sha256
from drbench_datasets.dataset import Dataset, load_dataset
from drbench_datasets.files import write_json
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import data_digest, join, make_splits
from drbench_datasets.root import Root

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 0.5


def train(folder: RunFolder, device: str, progress: Progress | None = None) -> None:
    """Train the run, or what is left of it. The caller holds the folder's lock."""
    # The system gives no error for a full memory, but kills. Then the launcher leaves this file.
    was_killed = device == "cpu" and folder.short_of_memory_file.exists()
    shortage = Shortage(Compute.on(device)) if was_killed else None
    with deterministic_kernels() if folder.job().deterministic else nullcontext():
        require_device(device)
        while True:
            try:
                return _train(folder, device, shortage, progress or activity_writer(folder))
            except Shortage.Over:
                logger.info("Other programs have let go of the GPU's memory. Going on at full speed.")
                shortage = None
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if shortage:
                    raise ShortOfMemory(
                        "memory ran out, even with activation checkpointing; use a larger device or fewer "
                        "--jobs-per-device"
                    ) from error
                logger.warning("Out of memory. Going on with activation checkpointing, and the data left on the host.")
                shortage = Shortage(Compute.on(device))
            gc.collect()  # outside the handler, whose traceback holds the tensors
            torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot use what PyTorch's allocator keeps


def build_caches(folder: RunFolder, device: str) -> None:
    """Build the caches that the run would otherwise build as it starts."""
    require_device(device)
    assembly, compute, _, caches = _inputs(folder, device, silent)
    if caches.to_write():
        caches.open(assembly.backbone().to(compute.device), compute, resident=False)


def activity_writer(folder: RunFolder) -> Progress:
    """A progress callback that writes to the run's folder, from where the display reads it."""
    last_stage, last_time = "", 0.0

    def write(stage: str, done: int, total: int) -> None:
        nonlocal last_stage, last_time
        if stage != last_stage or time.monotonic() - last_time > _SECONDS_BETWEEN_UPDATES:
            write_json(folder.activity_file, asdict(Activity(stage, done, total)), durable=False)
            last_stage, last_time = stage, time.monotonic()

    return write


def _train(folder: RunFolder, device: str, shortage: Shortage | None, progress: Progress) -> None:
    spec, job = folder.spec, folder.job()
    progress("Starting", 0, 1)
    assembly, compute, dataset, caches = _inputs(folder, device, progress)
    environment = {**describe_environment(compute), "deterministic": job.deterministic}
    if job.user_commit:
        environment["user_git_commit"] = job.user_commit
    folder.note_environment(environment)
    logger.info("%s, in process %d: %s", spec.label, os.getpid(), environment)
    is_strong = spec.recipe.augment == "strong"
    is_idle = spec.recipe.trainable_blocks == "none" and not (is_strong or caches.to_write())
    backbone = CachedFeatures(assembly.kind.needs_tokens) if is_idle else assembly.backbone().to(compute.device)
    with ExitStack() as stack:
        if caches.to_write() and (lent := os.environ.get(CACHING_THREADS)):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(int(lent))
        feed = caches.open(backbone, compute, progress, resident=shortage is None)
    strong = None
    if is_strong:
        images = feed if isinstance(feed, ImageFeed) else caches.open_images(compute, resident=shortage is None)
        strong = StrongAugmentation(images, backbone, compute)
    fitter = Fitter(folder, assembly, compute, backbone, dataset, feed, progress, shortage, strong)
    fitter.finish_run(make_splits(dataset, spec.protocol, spec.seed))


def _inputs(folder: RunFolder, device: str, progress: Progress) -> tuple[Assembly, Compute, Dataset, Caches]:
    """Open the run's inputs. Raises `InputError` unless they are still those that its id stands for."""
    spec, job = folder.spec, folder.job()
    names = (spec.dataset, *spec.others)
    first, *others = (load_dataset(Root(Path(job.data)), name, Path(job.cache), progress) for name in names)
    dataset = join(first, others)
    if data_digest(dataset, spec.protocol) != spec.data_digest:
        raise _changed(f"the dataset {' or '.join(names)}")
    files = {key: Path(path) for key, path in job.weights.items()}
    for key, path in files.items():
        if remembered_sha256(path, Path(job.cache)) != spec.weights[key]:
            raise _changed(str(path))
    kind = method_class(spec, [Path(job.plugin)] if job.plugin else [])
    if kind is None:
        raise _changed(job.plugin or f"the method {spec.method}")
    assembly, compute = Assembly.of(spec, kind, files), Compute.on(device, spec.recipe.precision)
    caches = assembly.caches(dataset, spec.weights.get(WEIGHTS, ""), compute.dtype, Path(job.cache))
    return assembly, compute, dataset, caches


def _changed(what: str) -> InputError:
    return InputError(f"{what} has changed since this run was planned; start `bench run` again")
