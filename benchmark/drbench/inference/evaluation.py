"""Scores a trained model on another dataset."""

import time
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

import numpy as np
import torch

from drbench.core.fits import Evaluation
from drbench.core.spec import WEIGHTS, RunSpec
from drbench.core.wording import count
from drbench.errors import InputError
from drbench.inference.model import Reader, TrainedModel
from drbench.metrics import macro_f1, qwk
from drbench.training.trainer import image_keys
from drbench_datasets.cards import Card
from drbench_datasets.dataset import Dataset, departures_of, load_dataset
from drbench_datasets.errors import DataError
from drbench_datasets.images import FULL_DEPTH, Warn, no_warnings
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import data_digest, make_splits, scored_images, sources_of
from drbench_datasets.root import Root


class SeenImages(InputError):
    """A run has trained or validated on all of a dataset."""


def require_same_scale(spec: RunSpec, card: Card) -> None:
    if card.num_grades != spec.description.num_grades:
        raise InputError(
            f"The run {spec.run_id} knows {spec.description.num_grades} grades, and {card.title} has "
            f"{card.num_grades}. Leave it out of --datasets."
        )


def source_pictures(spec: RunSpec, root: Root, cache: Path, progress: Progress, warn: Warn) -> set[str]:
    """The pixel digests of the sources of a run across datasets, which other datasets may repeat."""
    pictures: set[str] = set()
    for name in _sources(spec):
        try:
            samples = load_dataset(root, name, cache, progress).samples
        except DataError:
            warn(
                f"The run {spec.run_id} trained on {name}, which is missing from {root.path} or damaged, so copies of "
                "its images in other datasets go unnoticed."
            )
        else:
            pictures.update(sample.pixel_digest for sample in samples if sample.split != "test")
    return pictures


def evaluate(
    model: TrainedModel,
    dataset: Dataset,
    cache: Path,
    progress: Progress = silent,
    seen: Set[str] = frozenset(),
    warn: Warn = no_warnings,
) -> Evaluation:
    """Score a model on the dataset's test images under its protocol, without the pictures in `seen`."""
    card, digest = dataset.card, data_digest(dataset, model.spec.protocol)
    if model.spec.others:
        tests = [(model, _unseen_images(model.spec, dataset, seen, warn))]
    else:
        tests = _tests(model, dataset, digest)
    truth, predicted = [dataset.samples[index].grade for _, images in tests for index in images], []
    for tested_model, images in tests:
        for grade in _grades(tested_model, dataset, images, cache):
            predicted.append(grade)
            progress(f"Grading {card.title} with {model.spec.run_id}", len(predicted), len(truth))
    metrics = qwk(truth, predicted, card.num_grades), macro_f1(truth, predicted, card.num_grades)
    about = card.name, card.title, card.synthetic, digest, departures_of(dataset)
    return Evaluation(*about, len(truth), *metrics, time.time())


def _sources(spec: RunSpec) -> Sequence[str]:
    return sources_of(spec.protocol, spec.dataset, spec.others) if spec.others else ()


def _unseen_images(spec: RunSpec, dataset: Dataset, seen: Set[str], warn: Warn) -> list[int]:
    who, title = f"The run {spec.run_id}", dataset.card.title
    if dataset.card.name in _sources(spec):
        raise SeenImages(f"{who} trained and validated on {title}, so it is not scored there.")
    images = [index for index, sample in enumerate(dataset.samples) if sample.pixel_digest not in seen]
    if not images:
        raise SeenImages(f"{who} trained or validated on every image of {title}, so it is not scored there.")
    if copies := len(dataset.samples) - len(images):
        warn(f"{who} trained or validated on {count(copies, 'image')} of {title}, which the score leaves out.")
    return images


def _tests(model: TrainedModel, dataset: Dataset, digest: str) -> list[tuple[TrainedModel, list[int]]]:
    """Pair models with the images that they grade. On a run's own folds, that is the one model that never saw them."""
    spec = model.spec
    if len(model.graders) > 1 and digest == spec.data_digest:
        pairs = zip(model.graders, make_splits(dataset, spec.protocol, spec.seed), strict=True)
        return [(TrainedModel(spec, model.assembly, [grader]), split.test) for grader, split in pairs]
    if len(model.graders) > 1 and dataset.card.name == spec.dataset:
        raise InputError(
            f"The run {spec.run_id} was trained on another version of {spec.dataset}, so its models may have seen any "
            "of these images. Leave it out of --datasets."
        )
    return [(model, scored_images(dataset, spec.protocol))]


@torch.no_grad()
def _grades(model: TrainedModel, dataset: Dataset, images: list[int], cache: Path) -> Iterator[int]:
    """Grade the images, from the caches if those exist. Building them would cost ten times as much as reading these."""
    samples, recipe, compute = [dataset.samples[index] for index in images], model.spec.recipe, model.grader.compute
    caches = model.assembly.caches(dataset, model.spec.weights.get(WEIGHTS, ""), compute.dtype, cache)
    if caches.to_write():
        as_in_training = Reader("uncropped", (), FULL_DEPTH, recipe.preprocess, recipe.image_size)
        for result in model.grade_files((sample.path for sample in samples), [as_in_training], no_warnings):
            if isinstance(result, DataError):
                raise result
            yield result.grade
        return
    feed = caches.open(model.grader.backbone, compute, resident=False)
    batches = feed.batches(np.array(images), np.zeros(len(images), bool), recipe.batch_size)
    keys = torch.from_numpy(image_keys(sample.sha256 for sample in samples)).split(recipe.batch_size)
    for hidden, batch_keys in zip(batches, keys, strict=True):
        yield from model.network.from_hidden(hidden, batch_keys).grade.tolist()
