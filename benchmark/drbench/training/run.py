"""One run, from its folder's spec to its folder's result."""

import logging
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from drbench.backbones import backbone_card, stand_in
from drbench.errors import InputError
from drbench.profiles import PROFILES
from drbench.settings import build
from drbench.spec import WEIGHTS, RunSpec
from drbench.store import SELECT, TRAINING, Activity, Epoch, Job, RunFolder
from drbench.training.backbones import build_backbone, outline_backbone
from drbench.training.caches import Caches
from drbench.training.device import Compute
from drbench.training.environment import describe_environment, peak_memory
from drbench.training.grader import Grader, task_for
from drbench.training.journal import Journal
from drbench.training.plugins import all_methods
from drbench.training.trainer import Trainer, seed_generators
from drbench_datasets.array_cache import Array
from drbench_datasets.dataset import Dataset, load_dataset
from drbench_datasets.files import fold, write_json
from drbench_datasets.memo import remembered_sha256
from drbench_datasets.parallel import Progress
from drbench_datasets.protocols import Roles, assign_roles
from drbench_datasets.root import Root
from drbench_methods import Method

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 0.5


def train(folder: RunFolder, device: str) -> None:
    """Train the run, or what is left of it. The caller holds the folder's lock."""
    spec, job = folder.spec, folder.job()
    compute = Compute.on(device, spec.recipe.precision)
    progress = _activity_writer(folder)
    progress("Starting", 0, 1)
    dataset = load_dataset(Root(Path(job.data)), spec.dataset, Path(job.cache), progress)
    roles = assign_roles(dataset, spec.protocol)
    _require_unchanged(spec, job, roles)
    grader, caches = _assemble(folder, job, dataset, compute)
    trained_parameters = sum(parameter.numel() for parameter in grader.trained_parameters())
    environment = {**describe_environment(compute), "trained_parameters": trained_parameters}
    write_json(folder.environment_file, environment)
    logger.info("%s: %s", folder.spec.label, environment)

    feed = caches.open(grader.backbone, compute, progress)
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


def _require_unchanged(spec: RunSpec, job: Job, roles: Roles) -> None:
    if roles.digest != spec.data_digest:
        raise _changed(f"the dataset {spec.dataset}")
    for key, path in job.weights.items():
        if remembered_sha256(Path(path), Path(job.cache)) != spec.weights[key]:
            raise _changed(path)


def _assemble(folder: RunFolder, job: Job, dataset: Dataset, compute: Compute) -> tuple[Grader, Caches]:
    spec, recipe = folder.spec, folder.spec.recipe
    kind = _method_class(spec, job)
    stand_ins = PROFILES[spec.profile].stand_ins
    card = stand_in(backbone_card(spec.backbone)) if stand_ins else backbone_card(spec.backbone)
    outline = outline_backbone(card, recipe, needs_tokens=kind.needs_tokens)
    files = {key: Path(path) for key, path in job.weights.items()}
    backbone = build_backbone(card, recipe, files.get(WEIGHTS), needs_tokens=kind.needs_tokens)
    task = task_for(outline, recipe, dataset.card.num_grades)
    task = replace(task, seed=spec.seed, backbone=spec.backbone, weights=files, stand_ins=stand_ins)
    seed_generators(spec.seed, epoch=0)
    method = kind(task, build(kind.Config, spec.config))
    caches = Caches.plan(dataset, card, spec.weights.get(WEIGHTS, ""), recipe, outline, compute.dtype, Path(job.cache))
    return Grader(backbone, method, recipe.dropout, compute), caches


def _method_class(spec: RunSpec, job: Job) -> type[Method]:
    registered = all_methods([Path(job.plugin)] if job.plugin else []).get(fold(spec.method))
    if registered is None or registered.version != spec.method_version:
        raise _changed(job.plugin or f"the method {spec.method}")
    return registered.method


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
