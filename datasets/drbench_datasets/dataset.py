"""A dataset read from a root: its checked images, the cache of their pixels, and the audit of its splits."""

import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from drbench_datasets.caches import PROBLEM, Array, ArrayCache, Column, remembered_facts
from drbench_datasets.cards import CARDS, CROP_SIDE, Card, Entry, Sample
from drbench_datasets.copies import fingerprint, originals
from drbench_datasets.crop import network_input
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import FileFinder, digest_of, sha256_of
from drbench_datasets.images import Pixels, decode, is_blank, pixel_digest
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.root import REQUIRED_SPLITS, Root, folder_name

_FACTS_VERSION = 4  # raise it when `_inspect` or `fingerprint` changes, so that cached facts are computed again

_CHUNK_BYTES = 32 << 20

RARE_BELOW = 10
"""With fewer images of a grade, one of them moves that grade's recall by more than ten points."""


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


def load_dataset(root: Root, name: str, cache: Path, progress: Progress = silent) -> Dataset:
    """Reads and checks a dataset. Raises `DataError` with every fault, unless all listed images can be used."""
    scan = scan_dataset(root, name, cache, progress)
    title = scan.dataset.card.title
    if scan.bad_lines or scan.missing or scan.unreadable:
        raise DataError(
            *abridged(scan.bad_lines, f"faulty lines in the lists of {title}"),
            *abridged([problem for _, problem in scan.missing], f"missing images in {title}"),
            *abridged([problem for _, problem in scan.unreadable], f"unreadable images in {title}"),
        )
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

        def load(sample: Sample) -> Pixels:
            return network_input(decode(sample.path), self.preprocess, self.size)

        def compute(rows: range) -> list[Array]:
            return [np.stack(list(on_all_cores(load, self.dataset.samples[rows.start : rows.stop])))]

        return self.array.open(compute, max(8, _CHUNK_BYTES // (3 * self.size**2)), progress)[0]


def audit(scan: Scan) -> dict[str, list[Any]]:
    """Lists what could make a dataset's results misleading, as `--json` shows it. Images are named as in the lists."""
    card, groups = scan.dataset.card, _copies(scan.dataset.samples)

    def names(chosen: Iterable[list[Sample]]) -> list[list[str]]:
        return [[sample.name for sample in group] for group in chosen]

    return {
        "faulty_lines": scan.bad_lines,
        "missing": [entry.name for entry, _ in scan.missing],
        "unreadable": [entry.name for entry, _ in scan.unreadable],
        "blank": [sample.name for sample in scan.dataset.samples if sample.blank],
        "duplicate_groups": names(groups),
        "conflicting_groups": names(filter(_conflicts, groups)),
        "cross_split_groups": names(filter(_crosses, groups)),
        "cross_split_patients": _patients_seen_before(scan.entries),
        "rare_grades": _rare_grades(card, scan.entries),
        "count_differences": [] if card.synthetic else card.count_differences(scan.entries),
    }


def leaks(dataset: Dataset) -> str | None:
    """Describes the leaks between the splits in a few words, or returns None if there are none."""
    found = {
        "groups of copies across the split": sum(map(_crosses, _copies(dataset.samples))),
        "validation images of patients seen in training": len(_patients_seen_before(dataset.samples)),
    }
    return "; ".join(f"{kind}: {count:,}" for kind, count in found.items() if count) or None


def warnings_about(dataset: Dataset, *, with_splits: bool = True) -> list[str]:
    """Returns the audit's findings as sentences for a report. Cross-validation asks for them without splits."""
    samples = [sample if with_splits else replace(sample, split="all images") for sample in dataset.samples]
    groups, blank, seen = _copies(samples), sum(sample.blank for sample in samples), _patients_seen_before(samples)
    conflicting, crossing = sum(map(_conflicts, groups)), sum(map(_crosses, groups))
    rare = ["grade {grade} in {split} ({images})".format_map(each) for each in _rare_grades(dataset.card, samples)]
    facts = {
        f"blank images: {blank:,}": blank,
        f"groups of copies: {len(groups):,}, of which {conflicting:,} with different grades": groups,
        f"groups of copies on both sides of the split: {crossing:,}": crossing,
        f"validation images of patients seen in training: {len(seen):,}": seen,
        f"too few images to measure: {', '.join(rare[:10])}": rare,
    }
    return [f"{dataset.card.title}, {fact}." for fact, found in facts.items() if found]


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
    return departures + card.count_differences(dataset.samples)


def _rare_grades(card: Card, images: Sequence[Entry | Sample]) -> list[dict[str, Any]]:
    counts = Counter((image.split, image.grade) for image in images)
    cells = product(dict.fromkeys(image.split for image in images), range(card.num_grades))
    rare = [cell for cell in cells if counts[cell] < RARE_BELOW]
    return [{"split": split, "grade": grade, "images": counts[split, grade]} for split, grade in rare]


def _copies(samples: Sequence[Sample]) -> list[list[Sample]]:
    by_original = defaultdict(list)
    for sample, original in zip(samples, originals(samples), strict=True):
        by_original[original].append(sample)
    return [group for group in by_original.values() if len(group) > 1]


def _conflicts(group: list[Sample]) -> bool:
    return len({sample.grade for sample in group}) > 1


def _crosses(group: list[Sample]) -> bool:
    return len({sample.split for sample in group}) > 1


def _patients_seen_before(images: Sequence[Entry | Sample]) -> list[str]:
    """Names the validation and test images whose patient is also in an earlier split."""
    first_split: dict[str | None, str] = {}
    named = (each for each in images if each.patient)
    return [each.name for each in named if first_split.setdefault(each.patient, each.split) != each.split]
