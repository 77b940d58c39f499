"""Scores a trained model on another dataset."""

import time
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from drbench.core.fits import Evaluation
from drbench.core.spec import WEIGHTS, RunSpec
from drbench.core.wording import count
from drbench.errors import InputError
from drbench.inference.model import Reader, TrainedModel, combine
from drbench.metrics import macro_f1, qwk
from drbench.results.facts import Known, as_trained_on
from drbench.training.trainer import image_keys
from drbench_datasets.cards import Card
from drbench_datasets.dataset import Dataset, departures_of
from drbench_datasets.errors import DataError
from drbench_datasets.images import FULL_DEPTH, Warn, no_warnings
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import data_digest, make_splits, protocol_of, scored_images, seen_images, sources_of


class SeenImages(InputError):
    """A run has trained or validated on all of a dataset."""


def require_same_scale(spec: RunSpec, card: Card) -> None:
    if card.num_grades != spec.description.num_grades:
        raise InputError(
            f"The run {spec.run_id} knows {spec.description.num_grades} grades, and {card.title} has "
            f"{card.num_grades}. Leave it out of --datasets."
        )


def evaluate(
    model: TrainedModel,
    dataset: Dataset,
    cache: Path,
    progress: Progress = silent,
    known: Known | None = None,
    warn: Warn = no_warnings,
) -> Evaluation:
    """Score a model on the dataset's test images under its protocol, without the copies and patients that it knows."""
    spec, card, digest = model.spec, dataset.card, data_digest(dataset, model.spec.protocol)
    if len(model.graders) > 1 and (own := as_trained_on(spec, dataset)):  # one model has never seen each image
        splits = make_splits(own, spec.protocol, spec.seed)
        new = [[*compress(each.test, np.logical_not(seen_images(dataset, each)))] for each in splits]
        pairs = zip(model.graders, new, strict=True)
        tests = [(TrainedModel(model.folder, model.assembly, [grader]), images) for grader, images in pairs if images]
        left_out: int | None = len(dataset.samples) - sum(map(len, new))
    else:
        images, left_out = unseen_images(spec, dataset, known, warn)
        tests = [(model, images)]
    truth, predicted = [dataset.samples[index].grade for _, images in tests for index in images], []
    for tested_model, images in tests:
        for grade in _grades(tested_model, dataset, images, cache):
            predicted.append(grade)
            progress(f"Grading {card.title} with {spec.run_id}", len(predicted), len(truth))
    metrics = qwk(truth, predicted, card.num_grades), macro_f1(truth, predicted, card.num_grades)
    about = card.name, card.title, card.synthetic, digest, departures_of(dataset)
    return Evaluation(*about, len(truth), *metrics, time.time(), left_out)


def unseen_images(spec: RunSpec, dataset: Dataset, known: Known | None, warn: Warn) -> tuple[list[int], int | None]:
    """Return the test images that are new to the run, and how many others there are, if that is known."""
    who, title, samples = f"The run {spec.run_id}", dataset.card.title, dataset.samples
    if spec.others and dataset.card.name in sources_of(spec.protocol, spec.dataset, spec.others):
        raise SeenImages(f"{who} trained and validated on {title}, so it is not scored there.")
    tested = list(range(len(samples))) if spec.others else scored_images(dataset, spec.protocol)
    if known is None:
        if protocol_of(spec.protocol).has_folds and dataset.card.name == spec.dataset:
            raise InputError(
                f"{who} was trained on another version of {spec.dataset}, so its models may have seen any of these "
                "images. Leave it out of --datasets."
            )
        return tested, None
    is_copy = known.copies_among(samples)
    by_source = _patients_by_source(spec, known)
    patients = _known_patients(dataset, by_source, is_copy)
    new = [n for n in tested if not is_copy[n] and samples[n].patient not in patients]
    if not new:
        raise SeenImages(
            f"{who} trained or validated on a copy or the patient of every test image of {title}, so nothing is left "
            "to score there."
        )
    if left_out := len(tested) - len(new):
        warn(
            f"{who} trained or validated on a copy or the patient of {count(left_out, 'test image')} of {title}, "
            "which the score leaves out."
        )
    if namesakes := {samples[n].patient for n in new} & set().union(*by_source.values()):
        warn(
            f"{title} and the training data of the run {spec.run_id} have {count(len(namesakes), 'patient id')} in "
            "common. No shared image shows that they are the same people, so they are scored."
        )
    return new, left_out


def _known_patients(dataset: Dataset, by_source: dict[str, set[str]], is_copy: list[bool]) -> set[str]:
    """Find the dataset's ids of the patients that the run knows. Two hospitals may both have a patient 17.

    The patient of a copy is known, whatever the id. Equal ids count only in a dataset of the source's name, or where
    a copy has kept an id of the source's, which shows that they number their patients alike.
    """
    of_copies = {each.patient for each in compress(dataset.samples, is_copy) if each.patient and not each.blank}
    alike = (ids for name, ids in by_source.items() if name == dataset.card.name or ids & of_copies)
    return of_copies.union(*alike)


def _patients_by_source(spec: RunSpec, known: Known) -> dict[str, set[str]]:
    patients = {}
    for name in sources_of(spec.protocol, spec.dataset, spec.others):
        prefix = f"{name}/" if spec.others else ""
        patients[name] = {each.removeprefix(prefix) for each in known.patients if each and each.startswith(prefix)}
    return patients


@torch.no_grad()
def _grades(model: TrainedModel, dataset: Dataset, images: list[int], cache: Path) -> Iterator[int]:
    """Grade the images, from the caches if those exist. Building them would cost ten times as much as reading these."""
    samples, recipe, compute = [dataset.samples[index] for index in images], model.spec.recipe, model.grader.compute
    caches = model.assembly.caches(dataset, model.spec.weights.get(WEIGHTS, ""), compute.dtype, cache)
    if caches.to_write():
        as_in_training = Reader("uncropped", (), FULL_DEPTH, recipe.preprocess, recipe.image_size)
        for result in model.grade_files((sample.path for sample in samples), [as_in_training]):
            if isinstance(result, DataError):
                raise result
            yield result.grade
        return
    feed = caches.open(model.grader.backbone, compute, resident=False)
    batches = feed.batches(np.array(images), np.zeros(len(images), bool), recipe.batch_size)
    keys = torch.from_numpy(image_keys(sample.sha256 for sample in samples)).split(recipe.batch_size)
    for hidden, batch_keys in zip(batches, keys, strict=True):
        yield from combine(model.network.by_split(hidden, batch_keys)).grade.tolist()
