"""A protocol turns datasets and a seed into splits: which images train, which select, and which are reported."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from drbench_datasets.dataset import Dataset
from drbench_datasets.domains import ranges_of
from drbench_datasets.errors import DataError
from drbench_datasets.files import digest_of
from drbench_datasets.splitting import choose_groups, clusters_of, deal_groups, linked_groups

HOLDOUT_SHARE = 0.15
FOLDS = 5
CROSS_DATASET = ("dg", "esdg")
"""The protocols that take `Domains`: the target and then its sources, or the source and then its targets."""

Part = TypeVar("Part")


@dataclass(frozen=True)
class Split:
    """Indices into a dataset's samples."""

    train: list[int]
    select: list[int] | None
    """The images that choose the epoch and the trial. None where the test images choose the epoch."""
    report: list[int]
    """The test images."""


def make_splits(dataset: Dataset, protocol: str, seed: int) -> list[Split]:
    """Raises `DataError` if the dataset is too small for the protocol."""
    return _PROTOCOLS[protocol](dataset, seed)


def split_count(protocol: str) -> int:
    return FOLDS if protocol == "cv" else 1


def has_selecting_images(protocol: str) -> bool:
    return protocol != "paper"


def reported_images(dataset: Dataset, protocol: str) -> list[int]:
    """For a protocol of one dataset: the test images of all splits together, which no seed changes."""
    if protocol == "cv":
        return list(range(len(dataset.samples)))
    return (has_selecting_images(protocol) and dataset.indices("test")) or dataset.indices("crossval")


def sources_of(protocol: str, first: Part, others: Sequence[Part]) -> Sequence[Part]:
    """Those of a run's datasets that it trains on."""
    return others if protocol == "dg" else [first]


def data_digest(dataset: Dataset, protocol: str) -> str:
    """Of the images and their grades, and of whatever else shapes the splits, the seed aside."""
    if protocol in ("cv", *CROSS_DATASET):
        return digest_of([dataset.digest, protocol, clusters_of([sample.patient for sample in dataset.samples])])
    if protocol == "holdout" and not dataset.indices("test"):
        return digest_of([dataset.digest, _holdout(dataset, 0)[0].select])
    return dataset.digest


def _paper(dataset: Dataset, seed: int) -> list[Split]:
    return [Split(dataset.indices("train"), None, reported_images(dataset, "paper"))]


def _holdout(dataset: Dataset, seed: int) -> list[Split]:
    train, report = dataset.indices("train"), reported_images(dataset, "holdout")
    if dataset.indices("test"):
        return [Split(train, dataset.indices("crossval"), report)]
    # The epoch is chosen on nothing that is linked to a trained or a reported image.
    samples = dataset.samples
    groups = [group for group in linked_groups(samples) if all(samples[index].split == "train" for index in group)]
    held = choose_groups(groups, [samples[index].grade for index in train], HOLDOUT_SHARE, seed=0)
    if not 0 < len(held) < len(train):
        raise DataError(
            f"{dataset.card.title} has too few independent training images to hold some out. Use --protocol paper."
        )
    return [Split([index for index in train if index not in held], sorted(held), report)]


def _cross_validation(dataset: Dataset, seed: int) -> list[Split]:
    grades, groups = [sample.grade for sample in dataset.samples], linked_groups(dataset.samples)
    _require_enough_for_folds(dataset, groups)
    folds, splits = deal_groups(groups, grades, FOLDS, seed), []
    for number, fold in enumerate(folds):
        rest = [group for other in folds if other is not fold for group in other]
        images = [index for group in rest for index in group]
        place = {index: position for position, index in enumerate(images)}
        renumbered = [[place[index] for index in group] for group in rest]
        held = choose_groups(renumbered, [grades[index] for index in images], HOLDOUT_SHARE, FOLDS * seed + number)
        train = sorted(index for index in images if place[index] not in held)
        select = sorted(images[position] for position in held)
        if not (fold and select and {grades[index] for index in train} == set(grades)):
            raise _too_small(dataset, "has too few patients to fill each fold's training, validation and test sets")
        splits.append(Split(train, select, sorted(index for group in fold for index in group)))
    return splits


def _across(dataset: Dataset, seed: int, protocol: str) -> list[Split]:
    ranges = ranges_of(dataset)
    first, *others = ranges
    if not others:
        raise DataError(f"The protocol {protocol} needs two datasets or more.")
    sources = sources_of(protocol, first, others)
    train, select = (
        [index for name in sources for index in ranges[name] if dataset.samples[index].split == split]
        for split in ("train", "crossval")
    )
    return [Split(train, select, [index for name in ranges if name not in sources for index in ranges[name]])]


def _require_enough_for_folds(dataset: Dataset, groups: Sequence[list[int]]) -> None:
    samples = dataset.samples
    unit = "independent patients" if any(sample.patient for sample in samples) else "distinct images"
    if len(groups) < 2 * FOLDS:
        raise _too_small(dataset, f"has too few {unit} for five folds: {len(groups)}, where {2 * FOLDS} are needed")
    holders = Counter(grade for group in groups for grade in {samples[index].grade for index in group})
    if rare := [f"grade {grade} has {count}" for grade, count in sorted(holders.items()) if count < FOLDS]:
        problem = f"has too rare a grade for five folds: each needs {FOLDS} {unit}, and {', '.join(rare)}"
        raise _too_small(dataset, problem, "merge that grade with its neighbour in the labels, ")


def _too_small(dataset: Dataset, problem: str, remedy: str = "") -> DataError:
    return DataError(f"{dataset.card.title} {problem}. Add images, {remedy}or use --protocol holdout.")


_PROTOCOLS: dict[str, Callable[[Dataset, int], list[Split]]] = {
    "paper": _paper,
    "holdout": _holdout,
    "cv": _cross_validation,
    **{protocol: partial(_across, protocol=protocol) for protocol in CROSS_DATASET},
}
PROTOCOLS = tuple(_PROTOCOLS)


@dataclass(frozen=True)
class Roles:
    """One split, and the digest of the data."""

    train: list[int]
    select: list[int] | None
    report: list[int]
    digest: str


def assign_roles(dataset: Dataset, protocol: str) -> Roles:
    """The first of `make_splits` for seed 0, for programs that expect one split."""
    split = make_splits(dataset, protocol, 0)[0]
    return Roles(split.train, split.select, split.report, data_digest(dataset, protocol))
