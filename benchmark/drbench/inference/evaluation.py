"""Scores a trained model on another dataset."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from drbench.errors import InputError
from drbench.inference.model import TrainedModel
from drbench.metrics import macro_f1, qwk
from drbench.spec import RunSpec
from drbench.store import Evaluation
from drbench_datasets.audit import departures_of
from drbench_datasets.cards import Card
from drbench_datasets.dataset import Dataset
from drbench_datasets.errors import DataError
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import assign_roles


def require_same_scale(spec: RunSpec, card: Card) -> None:
    if card.num_grades != spec.description.num_grades:
        raise InputError(
            f"The run {spec.run_id} knows {spec.description.num_grades} grades, and {card.title} has "
            f"{card.num_grades}. Leave it out of --datasets."
        )


def evaluate(model: TrainedModel, dataset: Dataset, cache: Path, progress: Progress = silent) -> Evaluation:
    """On the images that a run of the model's protocol would report."""
    card, roles = dataset.card, assign_roles(dataset, model.spec.protocol)
    truth, predicted = [dataset.samples[index].grade for index in roles.report], []
    for grade in _grades(model, dataset, roles.report, cache):
        predicted.append(grade)
        progress(f"Grading {card.title} with {model.spec.run_id}", len(predicted), len(truth))
    figures = qwk(truth, predicted, card.num_grades), macro_f1(truth, predicted, card.num_grades)
    about = card.name, card.title, card.synthetic, roles.digest, departures_of(dataset)
    return Evaluation(*about, len(truth), *figures, time.time())


def _grades(model: TrainedModel, dataset: Dataset, images: list[int], cache: Path) -> Iterator[int]:
    """From the caches if they exist. Building them would cost ten times as much as these images alone."""
    samples, caches = [dataset.samples[index] for index in images], model.assembly.caches(dataset, cache)
    if caches.to_write():
        for result in model.stream((sample.path for sample in samples), crop=False):
            if isinstance(result, DataError):
                raise result
            yield result.grade
        return
    feed, size = (
        caches.open(model.grader.backbone, model.assembly.compute, resident=False),
        model.spec.recipe.batch_size,
    )
    for number, hidden in enumerate(feed.batches(np.array(images), np.zeros(len(images), bool), size)):
        yield from model.grade_hidden(hidden, [each.sha256 for each in samples[number * size : (number + 1) * size]])[0]
