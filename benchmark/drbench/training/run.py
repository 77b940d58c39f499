"""One run, from its folder's spec to its folder's result."""

import gc
import logging
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from drbench.errors import InputError
from drbench.store import SELECT, TRAINING, Activity, Epoch, RunFolder
from drbench.training.assembly import Assembly, method_class
from drbench.training.compilation import compile_if_worthwhile
from drbench.training.device import Compute
from drbench.training.environment import describe_environment, peak_memory
from drbench.training.journal import Journal
from drbench.training.memory import is_out_of_memory, recompute_activations
from drbench.training.trainer import Trainer
from drbench_datasets.array_cache import Array
from drbench_datasets.dataset import Dataset, load_dataset
from drbench_datasets.files import write_json
from drbench_datasets.memo import remembered_sha256
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import Roles, assign_roles
from drbench_datasets.root import Root

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 0.5


def train(folder: RunFolder, device: str) -> None:
    """Train the run, or what is left of it. The caller holds the folder's lock."""
    while True:
        try:
            return _train(folder, device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if folder.short_of_memory_file.exists():
                raise InputError(
                    "memory ran out, even with activation checkpointing; use a larger device or fewer --jobs-per-device"
                ) from error
        logger.warning("Out of memory. Going on with activation checkpointing, and with the data left on the host.")
        folder.short_of_memory_file.touch()
        gc.collect()  # outside the handler, whose traceback holds the tensors


def build_caches(folder: RunFolder, device: str) -> None:
    """What the run would otherwise build as it starts."""
    assembly, dataset, _ = _inputs(folder, device, silent)
    caches = assembly.caches(dataset, Path(folder.job().cache))
    if caches.to_write():
        caches.open(assembly.grader().backbone, assembly.compute, resident=False)


def _train(folder: RunFolder, device: str) -> None:
    spec, job = folder.spec, folder.job()
    progress = _activity_writer(folder)
    progress("Starting", 0, 1)
    assembly, dataset, roles = _inputs(folder, device, progress)
    grader, compute = assembly.grader(), assembly.compute
    if is_frugal := folder.short_of_memory_file.exists():
        recompute_activations(grader.backbone)
    is_compiled = not is_frugal and compile_if_worthwhile(
        grader.backbone, assembly.outline, spec.recipe, len(roles.train), compute
    )
    trained_parameters = sum(parameter.numel() for parameter in grader.trained_parameters())
    environment = {
        **describe_environment(compute),
        "trained_parameters": trained_parameters,
        "compiled": is_compiled,
        "activation_checkpointing": is_frugal,
    }
    write_json(folder.environment_file, environment)
    logger.info("%s: %s", spec.label, environment)

    feed = assembly.caches(dataset, Path(job.cache)).open(grader.backbone, compute, progress, resident=not is_frugal)
    trainer = Trainer(grader, feed, dataset, np.array(roles.train), spec.recipe, spec.seed)
    validated = {
        prefix: np.array(images) for prefix, images in {"": roles.report, SELECT: roles.select}.items() if images
    }
    journal = Journal(folder, trainer, job.keep_weights)
    journal.resume()

    def show_step() -> None:
        progress(TRAINING, trainer.optimiser.steps, spec.recipe.epochs * trainer.steps_per_epoch)

    show_step()
    for epoch in range(len(journal.history) + 1, spec.recipe.epochs + 1):
        started = time.perf_counter()
        losses = trainer.train_epoch(epoch, show_step)
        validation = trainer.validate(validated)
        journal.record(Epoch(epoch, losses, validation.metrics, time.perf_counter() - started, time.time()), validation)
        figures = {**losses, **validation.metrics}
        logger.info("Epoch %d: %s", epoch, ", ".join(f"{name} {value:.4f}" for name, value in figures.items()))

    columns: dict[str, Array] = {}
    for prefix, images in validated.items():
        samples = [dataset.samples[index] for index in images]
        facts = {
            "image": [s.name for s in samples],
            "patient": [s.patient or "" for s in samples],
            "truth": trainer.grades[images],
        }
        columns |= {prefix + name: np.array(values) for name, values in facts.items()}
    costs = {"seconds": sum(row.seconds for row in journal.history), "trained_parameters": trained_parameters}
    journal.finish(columns, {**costs, **peak_memory(compute)})


def _inputs(folder: RunFolder, device: str, progress: Progress) -> tuple[Assembly, Dataset, Roles]:
    """Raises `InputError` unless they are still those that the run's id stands for."""
    spec, job = folder.spec, folder.job()
    dataset = load_dataset(Root(Path(job.data)), spec.dataset, Path(job.cache), progress)
    roles = assign_roles(dataset, spec.protocol)
    if roles.digest != spec.data_digest:
        raise _changed(f"the dataset {spec.dataset}")
    files = {key: Path(path) for key, path in job.weights.items()}
    for key, path in files.items():
        if remembered_sha256(path, Path(job.cache)) != spec.weights[key]:
            raise _changed(str(path))
    kind = method_class(spec, [Path(job.plugin)] if job.plugin else [])
    if kind is None:
        raise _changed(job.plugin or f"the method {spec.method}")
    return Assembly(spec, kind, files, Compute.on(device, spec.recipe.precision)), dataset, roles


def _changed(what: str) -> InputError:
    return InputError(f"{what} has changed since this run was planned; start `bench run` again")


def _activity_writer(folder: RunFolder) -> Progress:
    last_stage, last_time = "", 0.0

    def write(stage: str, done: int, total: int) -> None:
        nonlocal last_stage, last_time
        if stage != last_stage or time.monotonic() - last_time > _SECONDS_BETWEEN_UPDATES:
            write_json(folder.activity_file, asdict(Activity(stage, done, total)), durable=False)
            last_stage, last_time = stage, time.monotonic()

    return write
