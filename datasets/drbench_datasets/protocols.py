"""A protocol turns datasets and a seed into splits: the training, validation and test images.

For the protocols that test on other hospitals' images, several datasets are first joined into one.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, TypeVar

from drbench_datasets.cards import Card
from drbench_datasets.copies import originals
from drbench_datasets.dataset import Dataset
from drbench_datasets.errors import DataError
from drbench_datasets.files import digest_of
from drbench_datasets.splitting import choose_groups, clusters_of, deal_groups, group_numbers, linked_groups

GDRBENCH = "gdrbench"
GDRBENCH_DOMAINS = ("aptos", "deepdr", "fgadr", "idrid", "messidor", "rldr")
GDRBENCH_TARGETS = ("ddr", "eyepacs")
"""Under `esdg` it also tests on these, and never trains on them."""


@dataclass(frozen=True)
class Domains(Dataset):
    """The samples of each part in turn. The first part is the one that the run is named after, and gives the card."""

    parts: tuple[Dataset, ...] = ()

    @cached_property
    def digest(self) -> str:
        return digest_of([part.digest for part in self.parts])


def require_one_scale(cards: Sequence[Card]) -> None:
    if len({card.num_grades for card in cards}) > 1:
        scales = ", ".join(sorted(f"{card.name} has {card.num_grades}" for card in cards))
        raise DataError(f"These datasets have different numbers of grades: {scales}. Name only those of one scale.")


def join(first: Dataset, others: Sequence[Dataset]) -> Dataset:
    """Raises `DataError` unless they have one scale. Without `others`, it is `first`."""
    if not others:
        return first
    parts = (first, *others)
    require_one_scale([part.card for part in parts])
    # Two hospitals may both have a patient 17.
    samples = tuple(
        replace(sample, patient=f"{part.card.name}/{sample.patient}") if sample.patient else sample
        for part in parts
        for sample in part.samples
    )
    return Domains(replace(first.card, synthetic=any(part.card.synthetic for part in parts)), samples, parts)


def parts_of(dataset: Dataset) -> tuple[Dataset, ...]:
    return dataset.parts if isinstance(dataset, Domains) else (dataset,)


def ranges_of(dataset: Dataset) -> dict[str, range]:
    """Where each part's samples are, by its name."""
    found, start = {}, 0
    for part in parts_of(dataset):
        found[part.card.name] = range(start, start + len(part.samples))
        start += len(part.samples)
    return found


def shared_images(dataset: Dataset) -> list[str]:
    """A sentence for each part that has pictures in common with the first: one of the two is a source, one a target."""
    (first, *others), firsts, ranges = parts_of(dataset), originals(dataset.samples), ranges_of(dataset)
    return [
        f"{' and '.join(sorted([first.card.title, other.card.title]))} have images in common: {len(common):,}. "
        "Tests leave out what a run has seen."
        for other in others
        if (common := {firsts[n] for n in ranges[other.card.name] if firsts[n] < len(first.samples)})
    ]


HOLDOUT_SHARE = 0.15
FOLDS = 5

Part = TypeVar("Part")


@dataclass(frozen=True)
class Split:
    """Indices into a dataset's samples."""

    train: list[int]
    validation: list[int] | None
    """The images that choose the epoch and the trial. None where the test images choose the epoch."""
    test: list[int]


@dataclass(frozen=True)
class Protocol:
    """Other code asks a protocol these questions, and never compares its name."""

    name: str
    splits: Callable[[Dataset, int], list[Split]]
    explanation: str
    """For the report's readers."""
    split_count: int = 1
    has_validation: bool = True
    """Whether its validation images are separate from its test images."""
    role: Literal["", "target", "source"] = ""
    """For a protocol across datasets: what a run's own dataset is. The run's other datasets are the opposite."""
    is_papers: bool = False
    """Whether it is the D-ODR paper's, which names and captions take for granted."""

    @property
    def has_folds(self) -> bool:
        return self.split_count > 1

    @property
    def spans_datasets(self) -> bool:
        return bool(self.role)

    @property
    def pools_targets(self) -> bool:
        """Whether a run is tested on several datasets at once, which the runs of other sources are tested on too."""
        return self.role == "source"


def protocol_of(name: str) -> Protocol:
    """A pack may come from a copy of drbench with a further protocol, whose runs are reported as `holdout`'s are."""
    return PROTOCOLS.get(name) or Protocol(name, _holdout, "")


def make_splits(dataset: Dataset, protocol: str, seed: int) -> list[Split]:
    """Raises `DataError` if the dataset is too small for the protocol."""
    return PROTOCOLS[protocol].splits(dataset, seed)


def scored_images(dataset: Dataset, protocol: str) -> list[int]:
    """For a protocol of one dataset: the test images of all splits together, which no seed changes."""
    if protocol_of(protocol).has_folds:
        return list(range(len(dataset.samples)))
    return (protocol_of(protocol).has_validation and dataset.indices("test")) or dataset.indices("crossval")


def seen_images(dataset: Dataset, split: Split) -> list[bool]:
    """For each test image, whether a copy of it, or its patient, is among the training or validation images."""
    samples, firsts, known = dataset.samples, originals(dataset.samples), [*split.train, *(split.validation or ())]
    pictures, patients = {firsts[n] for n in known}, {samples[n].patient for n in known if samples[n].patient}
    return [firsts[n] in pictures or samples[n].patient in patients for n in split.test]


def sources_of(protocol: str, first: Part, others: Sequence[Part]) -> Sequence[Part]:
    """Those of a run's datasets that it trains on."""
    return others if protocol_of(protocol).role == "target" else [first]


def data_digest(dataset: Dataset, protocol: str) -> str:
    """Of the images and their grades, and of whatever else shapes the splits, the seed aside."""
    traits, samples = protocol_of(protocol), dataset.samples
    if traits.has_folds or traits.spans_datasets:
        shape = [dataset.digest, protocol, clusters_of([sample.patient for sample in samples])]
        if traits.has_folds and linked_groups(samples) != linked_groups(dataset.without_fingerprints().samples):
            shape.append(group_numbers(samples))  # identical images follow from the digest, but other copies do not
        return digest_of(shape)
    if traits.has_validation and not dataset.indices("test"):
        return digest_of([dataset.digest, _holdout(dataset, 0)[0].validation])
    return dataset.digest


def _paper(dataset: Dataset, seed: int) -> list[Split]:
    return [Split(dataset.indices("train"), None, scored_images(dataset, "paper"))]


def _holdout(dataset: Dataset, seed: int) -> list[Split]:
    train, test = dataset.indices("train"), scored_images(dataset, "holdout")
    if dataset.indices("test"):
        return [Split(train, dataset.indices("crossval"), test)]
    # The epoch is chosen on nothing that is linked to a training or a test image.
    samples = dataset.samples
    groups = [group for group in linked_groups(samples) if all(samples[index].split == "train" for index in group)]
    held = choose_groups(groups, [samples[index].grade for index in train], HOLDOUT_SHARE, seed=0)
    if not 0 < len(held) < len(train):
        raise DataError(
            f"{dataset.card.title} has too few independent training images to hold some out. Use --protocol paper."
        )
    return [Split([index for index in train if index not in held], sorted(held), test)]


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
        validation = sorted(images[position] for position in held)
        if not (fold and validation and {grades[index] for index in train} == set(grades)):
            raise _too_small(dataset, "has too few patients to fill each fold's training, validation and test sets")
        splits.append(Split(train, validation, sorted(index for group in fold for index in group)))
    return splits


def _across(dataset: Dataset, seed: int, protocol: str) -> list[Split]:
    ranges = ranges_of(dataset)
    first, *others = ranges
    if not others:
        raise DataError(f"The protocol {protocol} needs two datasets or more.")
    sources = sources_of(protocol, first, others)
    train, validation = (
        [index for name in sources for index in ranges[name] if dataset.samples[index].split == split]
        for split in ("train", "crossval")
    )
    return [Split(train, validation, [index for name in ranges if name not in sources for index in ranges[name]])]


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


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol(
            "paper",
            _paper,
            "As in the D-ODR paper, the validation images choose the epoch and are also the test images. That biases "
            "the means upwards.",
            has_validation=False,
            is_papers=True,
        ),
        Protocol("holdout", _holdout, "Validation images choose the epoch, and separate test images give the numbers."),
        Protocol(
            "cv",
            _cross_validation,
            "Five-fold cross-validation. Each image is graded once a seed, by a model that was neither trained nor "
            "chosen on it.",
            split_count=FOLDS,
        ),
        Protocol(
            "dg",
            partial(_across, protocol="dg"),
            "Domain generalisation: each dataset in turn is the target. A run trains and chooses its epoch on all the"
            " others, and is tested on every image of the target.",
            role="target",
        ),
        Protocol(
            "esdg",
            partial(_across, protocol="esdg"),
            "Extreme single-domain generalisation: each dataset in turn is the only source. A run trains and chooses "
            "its epoch on it, and is tested on every image of the others, pooled. In “A → others”, A is the source.",
            role="source",
        ),
    )
}
