"""The case `frozen`: the fits of a cross-validated run, beside a bare loop on the same features in memory."""

import copy
import logging
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench.metrics import macro_f1, qwk
from drbench.schedule.devices import frozen_slots
from drbench.selection import merit
from drbench.spec import Description, RunSpec
from drbench.speed.cases import Trial
from drbench.speed.sides import Setup, Side
from drbench.store import Job, Store
from drbench.training.caches import place_rows
from drbench.training.device import Compute
from drbench.training.feed import PrefixFeed
from drbench.training.fitting import Fitter
from drbench.training.grader import feature_shapes
from drbench.training.optimiser import MAX_GRADIENT_NORM
from drbench.training.run import activity_writer
from drbench_datasets.array_cache import Array
from drbench_datasets.protocols import FOLDS, Split, make_splits


def our_fits(trial: Trial) -> Side:
    """All that a worker does once the features are cached, with its log, its saves and its result."""
    assembly, compute, dataset = trial.assembly, _as_in_a_worker(trial), trial.dataset
    trial.cache.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", filename=trial.cache / "log.txt")
    np.save(trial.cache / "features.npy", _features(trial))
    rows = place_rows([np.load(trial.cache / "features.npy", mmap_mode="r")], compute, resident=True)
    backbone, splits = trial.backbone().to(compute.device), make_splits(dataset, "cv", 0)
    about = Description("", "", "", dataset.card.num_grades, True, {}, {}, splits=FOLDS)
    spec = RunSpec("", "", "", 0, "frozen", "cv", trial.recipe, {}, "", {}, "", about)

    def run(number: int) -> None:
        folder = Store(trial.cache).folder(str(number))
        folder.enqueue(spec, Job("", "", {}, keep_weights=True))
        folder.work.mkdir()
        feed, progress = PrefixFeed(rows, len(dataset.samples)), activity_writer(folder)
        Fitter(folder, assembly, compute, backbone, dataset, feed, progress=progress).finish_run(splits)

    return run, Setup(compute.device_name, compute.dtype_name, assembly.grader(backbone, compute).trained_size())


def bare_fits(trial: Trial) -> Side:
    compute, splits = _as_in_a_worker(trial), make_splits(trial.dataset, "cv", 0)
    views = torch.from_numpy(_features(trial)).to(compute.device).unflatten(0, (2, -1))
    grades = torch.tensor([sample.grade for sample in trial.dataset.samples], device=compute.device)
    size = sum(parameter.numel() for parameter in _bare_model(trial, views).parameters())

    def run(number: int) -> None:
        for split in splits:
            bare_fit(trial, views, grades, split)

    return run, Setup(compute.device_name, compute.dtype_name, size)


def bare_fit(trial: Trial, views: Tensor, grades: Tensor, split: Split) -> Tensor:
    """The test images' scores. It writes nothing, and predicts those images only once, with the best epoch."""
    recipe, device = trial.recipe, views.device
    train, select, test = (torch.tensor(part, device=device) for part in (split.train, split.select, split.report))
    views = (views - views[0, train].mean(dim=0)) / views[0, train].std(dim=0)
    model, steps = _bare_model(trial, views), recipe.epochs * math.ceil(len(train) / recipe.batch_size)
    optimiser = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    best, best_state, truth = -math.inf, {}, grades[select].cpu()
    for _ in range(recipe.epochs):
        model.train()
        for batch in train[torch.randperm(len(train), device=device)].split(recipe.batch_size):
            scores = model(views[torch.randint_like(batch, 2), batch])
            optimiser.zero_grad()
            F.mse_loss(scores, grades[batch].float()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM, foreach=True)
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            predicted = model.eval()(views[0, select]).round().clamp(0, trial.dataset.card.num_grades - 1).cpu()
        if (score := float(merit(qwk(truth, predicted), macro_f1(truth, predicted)))) > best:
            best, best_state = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    with torch.no_grad():
        return model(views[0, test])


def _as_in_a_worker(trial: Trial) -> Compute:
    if trial.device == "cpu":
        torch.set_num_threads(frozen_slots("cpu")[0].threads)
    return Compute.on(trial.device, trial.recipe.precision)


def _bare_model(trial: Trial, views: Tensor) -> nn.Module:
    width, dropout = trial.recipe.neck, trial.recipe.dropout
    layers = nn.Linear(views.shape[-1], width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, 1), nn.Flatten(0)
    return nn.Sequential(*layers).to(views.device)


def _features(trial: Trial) -> Array:
    """Noise with the grade in it, for both views of each image."""
    dim, rng = feature_shapes(trial.outline(), trial.recipe.image_size)[0], np.random.default_rng(0)
    grades = np.tile([sample.grade for sample in trial.dataset.samples], 2)
    return (rng.normal(size=(len(grades), dim)) + 0.1 * grades[:, None] * rng.normal(size=dim)).astype(np.float32)
