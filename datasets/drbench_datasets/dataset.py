"""A dataset read from a root: its checked images, the cache of their pixels, and the audit of its splits."""

import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from drbench_datasets.caches import PROBLEM, Array, ArrayCache, Column, remembered_facts
from drbench_datasets.cards import CARDS, Card, Entry
from drbench_datasets.copies import fingerprint, originals
from drbench_datasets.crop import CROP_SIDE, network_input
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import FileFinder, digest_of, sha256_of
from drbench_datasets.images import Pixels, decode, is_blank, pixel_digest
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.root import REQUIRED_SPLITS, Root, folder_name

_FACTS_VERSION = 4  # raise it when `_inspect` or `fingerprint` changes, so that cached facts are computed again

_CHUNK_BYTES = 32 << 20

RARE_BELOW = 10
"""With fewer images of a grade, one of them moves that grade's recall by more than ten points."""


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    path: Path
    grade: int
    split: str
    patient: str | None
    sha256: str
    pixel_digest: str
    blank: bool
    side: int = CROP_SIDE
    """The length of its longer side, in pixels."""
    fingerprint: str = ""


@dataclass(frozen=True)
class Dataset:
    card: Card
    samples: tuple[Sample, ...]
    """The images in the lists' order, the training split first."""

    @cached_property
    def digest(self) -> str:
        """Identifies the dataset by its images, grades and splits, whatever their names or location."""
        return digest_of([self.card.num_grades, [(s.split, s.grade, s.sha256) for s in self.samples]])

    @cached_property
    def suffixes(self) -> list[str]:
        """The extensions of its files, the most common first."""
        return [suffix for suffix, _ in Counter(s.path.suffix.lower() for s in self.samples).most_common()]

    def indices(self, split: str) -> list[int]:
        return [index for index, sample in enumerate(self.samples) if sample.split == split]

    def without_fingerprints(self) -> "Dataset":
        """Returns the dataset in which only identical images count as copies."""
        return replace(self, samples=tuple(replace(sample, fingerprint="") for sample in self.samples))


@dataclass(frozen=True)
class Scan:
    """A dataset's usable images, and what is wrong with the rest."""

    dataset: Dataset
    entries: list[Entry]
    bad_lines: list[str]
    missing: list[tuple[Entry, str]]
    unreadable: list[tuple[Entry, str]]

    @property
    def problems(self) -> list[str]:
        title = self.dataset.card.title
        return [
            *abridged(self.bad_lines, f"faulty lines in the lists of {title}"),
            *abridged([problem for _, problem in self.missing], f"missing images in {title}"),
            *abridged([problem for _, problem in self.unreadable], f"unreadable images in {title}"),
        ]


def load_dataset(root: Root, name: str, cache: Path, progress: Progress = silent) -> Dataset:
    """Reads and checks a dataset. Raises `DataError` with every fault, unless all listed images can be used."""
    scan = scan_dataset(root, name, cache, progress)
    if scan.problems:
        raise DataError(*scan.problems)
    return scan.dataset


def scan_dataset(root: Root, name: str, cache: Path, progress: Progress = silent) -> Scan:
    card = root.card(name)
    if not root.has(name):
        raise DataError(_absent(root, card))
    entries, bad_lines = root.entries(name)

    images = root.images
    finder = FileFinder(images)
    found, missing = [], []
    for entry in entries:
        path = finder.find(entry.name)
        if path and path.is_file():
            found.append((entry, path))
        else:
            missing.append((entry, f"{entry.origin}: {images / entry.name} is missing. Restore it or remove the line."))

    key, inspect = digest_of([str(root.path.resolve()), name, card.synthetic, _FACTS_VERSION]), partial(_inspect, card)
    paths, cache_file = [path for _, path in found], cache / "digests" / f"{key[:16]}.json"
    facts = remembered_facts(inspect, paths, cache_file, f"Checking {card.title}", progress)
    samples, unreadable = [], []
    for (entry, path), fact in zip(found, facts, strict=True):
        if PROBLEM in fact:
            unreadable.append((entry, f"{entry.origin}: {fact[PROBLEM]}"))
        else:
            samples.append(Sample(entry.name, path, entry.grade, entry.split, entry.patient, **fact))
    return Scan(Dataset(card, tuple(samples)), entries, bad_lines, missing, unreadable)


def _inspect(card: Card, path: Path) -> dict[str, Any]:
    try:
        pixels = decode(path)
    except DataError as error:
        return {PROBLEM: str(error)}
    return {
        "sha256": sha256_of(path),
        "pixel_digest": pixel_digest(pixels),
        "blank": is_blank(pixels),
        "side": max(pixels.shape[:2]),
        "fingerprint": "" if card.synthetic else fingerprint(pixels),  # `bench doctor` must need no ImageHash
    }


def _absent(root: Root, card: Card) -> str:
    lacking = [split for split in REQUIRED_SPLITS if split not in root.split_lists(card.name)]
    files = " or ".join(f"splits/{folder_name(card.name)}_{split}.txt" for split in lacking)
    problem = f"The dataset {card.name} is not in {root.path}: there is no {files}."
    if card.name not in CARDS:
        return f"{problem} Restore it, or point --data at the root that holds it."
    command = f"{card.prepare_command} --data {shlex.quote(str(root.path))}"
    return f"{problem} Point --data at a GDRBench root, or get it from {card.source} and run: {command}"


@dataclass(frozen=True)
class ImageCache:
    """A dataset decoded, preprocessed and resized once, into one uint8 array."""

    dataset: Dataset
    size: int
    preprocess: str
    pipeline_version: int
    cache: Path

    @property
    def key(self) -> str:
        return digest_of([self.dataset.digest, self.size, self.preprocess, self.pipeline_version])[:16]

    @property
    def array(self) -> ArrayCache:
        title = f"{self.dataset.card.title} images at {self.size} px"
        if self.preprocess != "none":
            title += f" with {self.preprocess}"
        column = Column((self.size, self.size, 3), "uint8")
        return ArrayCache(self.cache / "images" / self.key, title, len(self.dataset.samples), (column,))

    def open(self, progress: Progress = silent) -> Array:
        """Returns the array [images, size, size, 3], in the dataset's order."""

        def compute(rows: range) -> list[Array]:
            return [np.stack(list(on_all_cores(self._load, self.dataset.samples[rows.start : rows.stop])))]

        array = self.array
        return array.open(compute, max(8, _CHUNK_BYTES // array.columns[0].nbytes), progress)[0]

    def _load(self, sample: Sample) -> Pixels:
        return network_input(decode(sample.path), self.preprocess, self.size)


@dataclass(frozen=True)
class RareGrade:
    split: str
    grade: int
    images: int


@dataclass(frozen=True)
class Audit:
    """What could make a dataset's results misleading. Images are named as in the split lists."""

    faulty_lines: list[str]
    missing: list[str]
    unreadable: list[str]
    blank: list[str]
    duplicate_groups: list[list[str]]
    conflicting_groups: list[list[str]]
    cross_split_groups: list[list[str]]
    cross_split_patients: list[str]
    """Validation and test images whose patient is also in an earlier split."""
    rare_grades: list[RareGrade]
    count_differences: list[str]


def audit(scan: Scan) -> Audit:
    dataset = scan.dataset
    groups = _copies(dataset.samples)
    counts = Counter((entry.split, entry.grade) for entry in scan.entries)

    def names(chosen: Iterable[list[Sample]]) -> list[list[str]]:
        return [[sample.name for sample in group] for group in chosen]

    return Audit(
        faulty_lines=scan.bad_lines,
        missing=[entry.name for entry, _ in scan.missing],
        unreadable=[entry.name for entry, _ in scan.unreadable],
        blank=[sample.name for sample in dataset.samples if sample.blank],
        duplicate_groups=names(groups),
        conflicting_groups=names(group for group in groups if len({sample.grade for sample in group}) > 1),
        cross_split_groups=names(filter(_crosses, groups)),
        cross_split_patients=_patients_seen_before(scan.entries),
        rare_grades=[
            RareGrade(split, grade, counts[split, grade])
            for split in dict.fromkeys(entry.split for entry in scan.entries)
            for grade in range(dataset.card.num_grades)
            if counts[split, grade] < RARE_BELOW
        ],
        count_differences=[] if dataset.card.synthetic else dataset.card.count_differences(scan.entries),
    )


def leaks(dataset: Dataset) -> str | None:
    """Describes the leaks between the splits in a few words, or returns None if there are none."""
    found = {
        "groups of copies across the split": sum(map(_crosses, _copies(dataset.samples))),
        "validation images of patients seen in training": len(_patients_seen_before(dataset.samples)),
    }
    return "; ".join(f"{kind}: {count:,}" for kind, count in found.items() if count) or None


def warnings_about(dataset: Dataset, *, with_splits: bool = True) -> list[str]:
    """Returns the audit's findings as sentences for a report. Cross-validation asks for them without splits."""
    if not with_splits:
        dataset = replace(dataset, samples=tuple(replace(sample, split="all images") for sample in dataset.samples))
    found = audit(Scan(dataset, _entries(dataset), [], [], []))
    groups, conflicting, crossing = map(
        len, (found.duplicate_groups, found.conflicting_groups, found.cross_split_groups)
    )
    rare = ", ".join(f"grade {each.grade} in {each.split} ({each.images})" for each in found.rare_grades[:10])
    facts = {
        f"blank images: {len(found.blank):,}": bool(found.blank),
        f"groups of copies: {groups:,}, of which {conflicting:,} with different grades": bool(groups),
        f"groups of copies on both sides of the split: {crossing:,}": bool(crossing),
        f"validation images of patients seen in training: {len(found.cross_split_patients):,}": bool(
            found.cross_split_patients
        ),
        f"too few images to measure: {rare}": bool(rare),
    }
    return [f"{dataset.card.title}, {fact}." for fact, applies in facts.items() if applies]


def departures_of(dataset: Dataset) -> list[str]:
    """Returns a sentence for each way in which the dataset differs from GDRBench's of that name."""
    card = dataset.card
    if card.synthetic or not card.digests:
        return []
    departures = []
    if card.preparation == "enlarged" or statistics.median(sample.side for sample in dataset.samples) < CROP_SIDE:
        departures.append(f"{card.title} is a low-resolution copy here, smaller than GDRBench's {CROP_SIDE} pixels.")
    if card.preparation == "uncropped":
        departures.append(f"{card.title} is used without GDRBench's crop.")
    return departures + card.count_differences(_entries(dataset))


def _entries(dataset: Dataset) -> list[Entry]:
    return [Entry(sample.name, sample.grade, sample.split, patient=sample.patient) for sample in dataset.samples]


def _copies(samples: Sequence[Sample]) -> list[list[Sample]]:
    by_original = defaultdict(list)
    for sample, original in zip(samples, originals(samples), strict=True):
        by_original[original].append(sample)
    return [group for group in by_original.values() if len(group) > 1]


def _crosses(group: list[Sample]) -> bool:
    return len({sample.split for sample in group}) > 1


def _patients_seen_before(images: Sequence[Entry] | Sequence[Sample]) -> list[str]:
    first_split: dict[str, str] = {}
    return [
        each.name for each in images if each.patient and first_split.setdefault(each.patient, each.split) != each.split
    ]
