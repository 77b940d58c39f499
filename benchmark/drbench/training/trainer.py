"""One epoch of training with the optimiser that all methods share, and one validation."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from drbench.core.fits import SELECT
from drbench.core.spec import Recipe
from drbench.metrics import confusion_matrix, macro_f1_of, qwk_of
from drbench.training.augmentation import StrongAugmentation, draw_epoch
from drbench.training.backbones import Hidden
from drbench.training.caches import Feed, Indices, to_device
from drbench.training.device import Compute, seed_generators
from drbench.training.grader import Grader
from drbench_datasets.caches import Array
from drbench_datasets.dataset import Dataset
from drbench_methods import Features

MAX_GRADIENT_NORM = 1.0

_POOLED_BATCH_SIZE = 1024  # predicting from cached pooled features takes little memory, and small batches take time
_SAMPLING_BATCH_SIZE = 4096  # a head that samples launches thousands of kernels for a batch of any size


class Diverged(Exception):
    """A loss or a prediction is no longer a finite number."""


@dataclass(frozen=True)
class Validation:
    predictions: dict[str, Array]
    """`grade`, `score` and, if the method gives them, `probabilities`, with a row per image."""
    features: Array
    metrics: dict[str, float]


class Optimiser:
    """The optimiser that all methods share: AdamW, clipped gradients and a rate that falls linearly to zero."""

    def __init__(self, model: nn.Module, recipe: Recipe, total_steps: int, compute: Compute) -> None:
        decayed: list[nn.Parameter] = []
        spared: list[nn.Parameter] = []
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                owner = model.get_submodule(name.rpartition(".")[0])
                is_norm = parameter.ndim == 1 and "norm" in type(owner).__name__.lower()
                (spared if is_norm or name.endswith("bias") else decayed).append(parameter)
        self._parameters = decayed + spared
        self.adamw = torch.optim.AdamW(
            [{"params": decayed, "weight_decay": recipe.weight_decay}, {"params": spared, "weight_decay": 0.0}],
            lr=recipe.lr,
            fused=True,
        )
        self._scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.dtype == torch.float16)
        self._peak_lr = recipe.lr
        self._total_steps = total_steps
        self.steps = 0

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._total_steps

    def step(self, loss: Tensor) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = self._peak_lr * (1 - self.steps / self._total_steps)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self.adamw)
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        self._scaler.step(self.adamw)
        self._scaler.update()
        self.adamw.zero_grad()
        self.steps += 1

    def state_dict(self) -> dict[str, Any]:
        return {"adamw": self.adamw.state_dict(), "scaler": self._scaler.state_dict(), "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adamw.load_state_dict(state["adamw"])
        if state["scaler"]:  # empty if the run began on a device that needs no loss scaling
            self._scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]


class Trainer:
    def __init__(
        self,
        grader: Grader,
        feed: Feed,
        dataset: Dataset,
        train: Indices,
        recipe: Recipe,
        seed: int,
        augmentation: StrongAugmentation | None = None,
    ) -> None:
        self.grader = grader
        self.steps_per_epoch = math.ceil(len(train) / recipe.batch_size)
        self.optimiser = Optimiser(grader, recipe, recipe.epochs * self.steps_per_epoch, grader.compute)
        self.grades = np.array([sample.grade for sample in dataset.samples])
        self._keys = image_keys(sample.sha256 for sample in dataset.samples)
        self._feed = feed
        self._train = train
        self._recipe = recipe
        self._augmentation = augmentation
        is_light = recipe.trainable_blocks == "none" and not grader.method.needs_tokens
        self._predicting_batch_size = _POOLED_BATCH_SIZE if is_light else recipe.batch_size
        self._seed = seed
        grader.standardise_on(lambda: self._as_they_are(train))

    def train_epoch(self, epoch: int, on_step: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Train for an epoch, and return the mean of each loss term over its images."""
        grader = self.grader.train()
        seed_generators(self._seed, epoch)
        grader.method.start_epoch(epoch)
        images, views = draw_epoch(self._recipe, self._seed, epoch, self._train, self.grades)
        size = self._recipe.batch_size
        if self._augmentation:
            batches = self._augmentation.batches(images, self._seed, epoch, size)
        else:
            batches = self._feed.batches(images, views, size)
        batch_grades = to_device(self.grades[images], grader.compute.device).split(size)
        totals: dict[str, Tensor] = {}  # summed on the device, so that the host never waits inside an epoch
        for features, grades in zip(self._features(images, batches, size), batch_grades, strict=True):
            terms = grader.loss(features, grades)
            self.optimiser.step(torch.stack([term.float() for term in terms.values()]).sum())
            for name, term in terms.items():
                totals[name] = totals.get(name, 0) + term.detach().float() * len(grades)
            on_step()
        losses = {name: total.item() / len(images) for name, total in totals.items()}
        for name, value in losses.items():
            if not math.isfinite(value):
                raise Diverged(f"the loss '{name}' became {value} in epoch {epoch}; try a lower lr")
        return losses

    def take_logged(self) -> dict[str, float]:
        """The mean of each value that the method has logged since the last call."""
        logged = self.grader.method.logged_values
        means = {str(name): float(sum(values) / len(values)) for name, values in logged.items()}
        logged.clear()
        return means

    @torch.no_grad()
    def validate(self, parts: Mapping[str, Indices]) -> Validation:
        """Predict each part, and name its results with its key as a prefix. The first part's features are kept."""
        grader = self.grader.eval()
        if grader.method.needs_training_features:
            pooled = torch.cat([features.pooled for features in self._plain_features(self._train)])
            grader.method.set_training_features(pooled, to_device(self.grades[self._train], pooled.device))
        predictions: dict[str, Array] = {}
        metrics: dict[str, float] = {}
        features = []
        predicted = {prefix: self._predict(images) for prefix, images in parts.items()}
        if grader.decoder.cuts is not None:
            grader.decoder.refit({key: arrays for key, (arrays, _) in predicted.items()}, self.grades[parts[SELECT]])
        for prefix, images in parts.items():
            arrays, counts = predicted[prefix]
            features.append(arrays.pop("features"))
            confusion = confusion_matrix(self.grades[images], arrays["grade"], grader.method.task.num_grades)
            values = {**counts, "qwk": qwk_of(confusion), "f1": macro_f1_of(confusion)}
            predictions |= {prefix + name: array for name, array in arrays.items()}
            metrics |= {prefix + name: float(value) for name, value in values.items()}
        return Validation(predictions, features[0], metrics)

    def _predict(self, images: Indices) -> tuple[dict[str, Array], dict[str, Any]]:
        columns: dict[str, list[Tensor]] = defaultdict(list)
        counts: dict[str, Tensor] = {}
        for features in self._for_predicting(self._plain_features(images)):
            prediction = self.grader.predict(features)
            columns["features"].append(features.pooled)
            columns["grade"].append(prediction.grade.short())
            columns["score"].append(prediction.score.float())
            if prediction.probabilities is not None:
                columns["probabilities"].append(prediction.probabilities.float())
            counts |= {name: counts.get(name, 0) + count for name, count in prediction.counts.items()}
        arrays = {name: torch.cat(tensors).cpu().numpy() for name, tensors in columns.items()}
        if not np.isfinite(arrays["score"]).all():
            raise Diverged("a predicted score is not a finite number; try a lower lr")
        return arrays, counts

    def _for_predicting(self, batches: Iterator[Features]) -> Iterator[Features]:
        method = self.grader.method
        if method.needs_tokens or method.predict_passes == 1:
            return batches
        pooled, keys = zip(*((each.pooled, each.keys) for each in batches), strict=True)
        return map(Features, torch.cat(pooled).split(_SAMPLING_BATCH_SIZE), torch.cat(keys).split(_SAMPLING_BATCH_SIZE))

    def _as_they_are(self, images: Indices) -> Iterator[Hidden]:
        return self._feed.batches(images, np.zeros(len(images), bool), self._predicting_batch_size)

    def _plain_features(self, images: Indices) -> Iterator[Features]:
        return self._features(images, self._as_they_are(images), self._predicting_batch_size)

    def _features(self, images: Indices, batches: Iterator[Hidden], size: int) -> Iterator[Features]:
        for hidden, keys in zip(batches, torch.from_numpy(self._keys[images]).split(size), strict=True):
            yield self.grader.features(hidden, keys)


def image_keys(digests: Iterable[str]) -> Indices:
    """A number for each image, from the SHA-256 of its file, by which a method can seed its noise."""
    return np.array([int(digest[:15], 16) for digest in digests])
