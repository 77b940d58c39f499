"""One run, from its folder's spec to its folder's result."""

import logging
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from drbench.backbones import backbone_card, stand_in
from drbench.errors import InputError
from drbench.metrics import macro_f1, qwk
from drbench.profiles import PROFILES
from drbench.settings import build
from drbench.spec import WEIGHTS, RunSpec
from drbench.store import TRAINING, Activity, Epoch, Job, RunFolder
from drbench.training.backbones import build_backbone, outline_backbone
from drbench.training.caches import Caches
from drbench.training.device import Compute
from drbench.training.environment import describe_environment, peak_memory
from drbench.training.grader import Grader, task_for
from drbench.training.journal import Journal
from drbench.training.plugins import all_methods
from drbench.training.trainer import Trainer, seed_torch
from drbench_datasets.dataset import Dataset, load_dataset
from drbench_datasets.files import fold, write_json
from drbench_datasets.memo import remembered_sha256
from drbench_datasets.parallel import Progress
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
    _require_unchanged(folder, job, dataset)
    grader, caches = _assemble(folder, job, dataset, compute)
    trained_parameters = sum(parameter.numel() for parameter in grader.trained_parameters())
    environment = {**describe_environment(compute), "trained_parameters": trained_parameters}
    write_json(folder.environment_file, environment)
    logger.info("%s: %s", folder.label, environment)

    feed = caches.open(grader.backbone, compute, progress)
    reported = np.array(dataset.indices("crossval"))
    trainer = Trainer(grader, feed, dataset, np.array(dataset.indices("train")), spec.recipe, spec.seed)
    truth, num_grades = trainer.grades[reported], dataset.card.num_grades
    journal = Journal(folder, trainer, job.keep_weights)
    journal.resume()

    def show_step() -> None:
        progress(TRAINING, trainer.optimiser.steps, spec.recipe.epochs * trainer.steps_per_epoch)

    show_step()
    for epoch in range(len(journal.history) + 1, spec.recipe.epochs + 1):
        started = time.perf_counter()
        losses = trainer.train_epoch(epoch, show_step)
        validation = trainer.validate(reported)
        predicted = validation.predictions["grade"]
        metrics = {"qwk": qwk(truth, predicted, num_grades), "f1": macro_f1(truth, predicted, num_grades)}
        row = Epoch(epoch, losses, {**validation.counts, **metrics}, time.perf_counter() - started, time.time())
        journal.record(row, validation)
        logger.info("Epoch %d: %s", epoch, ", ".join(f"{k} {v:.4f}" for k, v in {**losses, **row.metrics}.items()))

    names = np.array([dataset.samples[index].name for index in reported])
    costs = {"seconds": sum(row.seconds for row in journal.history), "trained_parameters": trained_parameters}
    journal.finish({"image": names, "truth": truth}, {**costs, **peak_memory(compute)})


def _require_unchanged(folder: RunFolder, job: Job, dataset: Dataset) -> None:
    spec = folder.spec
    changed = [
        path for key, path in job.weights.items() if remembered_sha256(Path(path), Path(job.cache)) != spec.weights[key]
    ]
    if dataset.digest != spec.data_digest:
        changed.append(f"the dataset {spec.dataset}")
    if changed:
        raise _changed(changed[0])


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
    seed_torch(spec.seed, epoch=0)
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
