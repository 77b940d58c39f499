"""One epoch of training, and one validation."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from drbench.core.fits import SELECT
from drbench.core.spec import Recipe
from drbench.metrics import agreement
from drbench.training.backbones import Hidden
from drbench.training.caches import Feed, Indices, to_device
from drbench.training.device import seed_generators
from drbench.training.draws import StrongAugmentation, draw_epoch
from drbench.training.grader import Grader
from drbench.training.optimiser import Optimiser
from drbench_datasets.caches import Array
from drbench_datasets.dataset import Dataset
from drbench_methods import Estimator, Features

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


@dataclass(eq=False)
class Trainer:
    grader: Grader
    feed: Feed
    dataset: Dataset
    train: Indices
    recipe: Recipe
    seed: int
    augmentation: StrongAugmentation | None = None
    labels: Indices | None = None
    """The grades that training and validation go by, if they are not the dataset's."""

    def __post_init__(self) -> None:
        grader, recipe = self.grader, self.recipe
        steps = math.ceil(len(self.train) / recipe.batch_size)
        self._passes = max(1, math.ceil(recipe.min_epoch_steps / steps))
        self.epochs, self.steps_per_epoch = recipe.epochs, self._passes * steps
        if isinstance(grader.method, Estimator):
            self.steps_per_epoch = 1
            if len(grader.method.candidates()) != recipe.epochs:
                raise ValueError("the number of an estimator's candidates must not depend on its task or its trial")
        self.optimiser = Optimiser(grader, recipe, self.epochs * self.steps_per_epoch, grader.compute)
        self._true_grades = np.array([sample.grade for sample in self.dataset.samples])
        self.grades = self._true_grades if self.labels is None else self.labels
        self._keys = image_keys(sample.sha256 for sample in self.dataset.samples)
        is_light = recipe.trainable_blocks == "none" and not grader.method.needs_tokens
        self._predicting_batch_size = _POOLED_BATCH_SIZE if is_light else recipe.batch_size
        if grader.neck and recipe.trainable_blocks == "none" and grader.compute.device.type == "cpu":
            grader.neck.uses_onednn = torch.backends.cpu.get_cpu_capability() == "AVX512"
        grader.standardise_on(lambda: self._as_they_are(self.train))

    def train_epoch(self, epoch: int, on_step: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Train for an epoch, and return the mean of each loss term over its images."""
        grader, optimiser = self.grader.train(), self.optimiser
        seed_generators(self.seed, epoch)
        grader.method.training_progress = optimiser.progress
        grader.method.start_epoch(epoch)
        if isinstance(grader.method, Estimator):
            grader.method.fit(epoch - 1, *self._training_features())
            optimiser.steps += 1
            on_step()
            return {}
        # Kept on the device, so that the host never waits inside an epoch.
        steps: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)
        for features, grades in self._training_batches(epoch):
            terms = grader.loss(features, grades)
            optimiser.step(reduce(torch.add, map(Tensor.float, terms.values())))
            grader.after_step(optimiser.progress)
            for name, term in terms.items():
                steps[name].append((term.detach(), len(grades)))
            on_step()
        losses = {name: _weighted_sum(own) / (self._passes * len(self.train)) for name, own in steps.items()}
        for name, value in losses.items():
            if not math.isfinite(value):
                raise Diverged(f"the loss '{name}' became {value} in epoch {epoch}; try a lower lr")
        return losses

    def _training_batches(self, epoch: int) -> Iterator[tuple[Features, Tensor]]:
        grader, size, count = self.grader, self.recipe.batch_size, self.grader.method.training_views
        for turn in range((epoch - 1) * self._passes + 1, epoch * self._passes + 1):
            images, views = draw_epoch(self.recipe, self.seed, turn, self.train, self.grades, count)
            if self.augmentation:
                batches = self.augmentation.batches(images, self.seed, turn, size * count, count)
            else:
                batches = self.feed.batches(images.repeat(count), views.ravel(), size * count)
            keys = torch.from_numpy(self._keys[images].repeat(count)).split(size * count)
            grades = to_device(self.grades[images], grader.compute.device).split(size)
            yield from zip(map(grader.features_in_views, batches, keys), grades, strict=True)

    @torch.no_grad()
    def _training_features(self) -> tuple[Tensor, Tensor]:
        pooled = torch.cat([features.pooled for features in self._plain_features(self.train)])
        return pooled, to_device(self.grades[self.train], pooled.device)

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
            grader.method.set_training_features(*self._training_features())
        predicted = {prefix: self._predict(images) for prefix, images in parts.items()}
        if grader.decoder.cuts is not None:
            grader.decoder.refit({key: part.predictions for key, part in predicted.items()}, self.grades[parts[SELECT]])
        joined = Validation({}, next(iter(predicted.values())).features, {})
        for prefix, part in predicted.items():
            truth = (self.grades if prefix == SELECT else self._true_grades)[parts[prefix]]
            metrics = part.metrics | agreement(truth, part.predictions["grade"], grader.method.task.num_grades)
            joined.predictions.update({prefix + name: array for name, array in part.predictions.items()})
            joined.metrics.update({prefix + name: value for name, value in metrics.items()})
        return joined

    def _predict(self, images: Indices) -> Validation:
        """Predict the images. The only metrics so far are the method's own counts."""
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
        pooled = arrays.pop("features")
        return Validation(arrays, pooled, {name: float(count) for name, count in counts.items()})

    def _for_predicting(self, batches: Iterator[Features]) -> Iterator[Features]:
        method = self.grader.method
        if method.needs_tokens or method.averaging_decay or method.predict_passes == 1:
            return batches
        pooled, keys = zip(*((each.pooled, each.keys) for each in batches), strict=True)
        return map(Features, torch.cat(pooled).split(_SAMPLING_BATCH_SIZE), torch.cat(keys).split(_SAMPLING_BATCH_SIZE))

    def _as_they_are(self, images: Indices) -> Iterator[Hidden]:
        return self.feed.batches(images, np.zeros(len(images), bool), self._predicting_batch_size)

    def _plain_features(self, images: Indices) -> Iterator[Features]:
        keys = torch.from_numpy(self._keys[images]).split(self._predicting_batch_size)
        return map(self.grader.features, self._as_they_are(images), keys)


def _weighted_sum(steps: Iterable[tuple[Tensor, int]]) -> float:
    values, weights = zip(*steps, strict=True)
    return float(np.dot(torch.stack(values).tolist(), weights))


def image_keys(digests: Iterable[str]) -> Indices:
    """A number for each image, from the SHA-256 of its file, by which a method can seed its noise."""
    return np.array([int(digest[:15], 16) for digest in digests])
