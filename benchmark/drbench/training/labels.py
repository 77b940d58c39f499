"""Fewer or noisier labels for training and validation. Only the seed decides which, so all methods get the same."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drbench.training.caches import Indices
from drbench_datasets.dataset import Dataset
from drbench_datasets.protocols import Split
from drbench_datasets.splitting import linked_groups


def with_fraction(split: Split, dataset: Dataset, fraction: float, seed: int) -> Split:
    """The split with that share of its training and of its validation images, and with all its test images."""
    if fraction == 1:
        return split
    validation = split.validation and _share_of(split.validation, dataset, fraction, seed)
    return replace(split, train=_share_of(split.train, dataset, fraction, seed), validation=validation)


def _share_of(images: Sequence[int], dataset: Dataset, fraction: float, seed: int) -> list[int]:
    """Whole patients, in one order for every fraction, until each worst grade has its share. Each keeps a patient."""
    turns = np.random.default_rng([seed, 0, 4]).random(len(dataset.samples))
    by_grade = defaultdict(list)
    for places in linked_groups([dataset.samples[index] for index in images]):
        group = [images[place] for place in places]
        by_grade[max(dataset.samples[index].grade for index in group)].append(group)
    kept: list[int] = []
    for groups in by_grade.values():
        wanted, taken = fraction * sum(map(len, groups)), 0
        for group in sorted(groups, key=lambda group: turns[group[0]]):
            if taken and taken + len(group) / 2 > wanted:
                break
            kept += group
            taken += len(group)
    return sorted(kept)


def noisy_grades(dataset: Dataset, share: float, seed: int) -> Indices:
    """Each image's grade, moved to a neighbour with the probability `share`. A larger share moves the same and more."""
    grades = np.array([sample.grade for sample in dataset.samples])
    chance, direction = np.random.default_rng([seed, 0, 5]).random((2, len(grades)))
    goes_up = (grades == 0) | ((direction < 0.5) & (grades < dataset.card.num_grades - 1))
    return grades + (chance < share) * np.where(goes_up, 1, -1)
