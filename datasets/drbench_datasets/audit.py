"""What could make a dataset's results misleading. It only reads."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from drbench_datasets.crop import CROP_SIDE
from drbench_datasets.dataset import Dataset, Sample, Scan
from drbench_datasets.split_lists import Entry

RARE_BELOW = 10
"""With fewer images of a grade, one of them moves that grade's recall by more than ten points."""


@dataclass(frozen=True)
class RareGrade:
    split: str
    grade: int
    images: int


@dataclass(frozen=True)
class Audit:
    """Images are named as in the split lists."""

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
    groups = _identical(dataset.samples)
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
    """In a few words."""
    found = {
        "groups of identical images across the split": sum(map(_crosses, _identical(dataset.samples))),
        "validation images of patients seen in training": len(_patients_seen_before(dataset.samples)),
    }
    return "; ".join(f"{kind}: {count:,}" for kind, count in found.items() if count) or None


def warnings_about(dataset: Dataset, *, with_splits: bool = True) -> list[str]:
    """For a report, which may be made where the data are not. Cross-validation has no use for the dataset's splits."""
    if not with_splits:
        dataset = replace(dataset, samples=tuple(replace(sample, split="all images") for sample in dataset.samples))
    found = audit(Scan(dataset, _entries(dataset), [], [], []))
    duplicates = (
        f"groups of identical images: {len(found.duplicate_groups):,}, of which {len(found.conflicting_groups):,} with "
        "different grades"
        + (f" and {len(found.cross_split_groups):,} on both sides of the split" if with_splits else "")
    )
    rare = ", ".join(f"grade {each.grade} in {each.split} ({each.images})" for each in found.rare_grades[:10])
    facts = {
        f"blank images: {len(found.blank):,}": bool(found.blank),
        duplicates: bool(found.duplicate_groups),
        f"validation images of patients seen in training: {len(found.cross_split_patients):,}": bool(
            found.cross_split_patients
        ),
        f"too few images to measure: {rare}": bool(rare),
    }
    return [f"{dataset.card.title}, {fact}." for fact, applies in facts.items() if applies]


def departures_of(dataset: Dataset) -> list[str]:
    """How it differs from the GDRBench dataset of its name."""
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


def _identical(samples: Sequence[Sample]) -> list[list[Sample]]:
    by_pixels = defaultdict(list)
    for sample in samples:
        by_pixels[sample.pixel_digest].append(sample)
    return [group for group in by_pixels.values() if len(group) > 1]


def _crosses(group: list[Sample]) -> bool:
    return len({sample.split for sample in group}) > 1


def _patients_seen_before(images: Sequence[Entry] | Sequence[Sample]) -> list[str]:
    first_split: dict[str, str] = {}
    return [
        each.name for each in images if each.patient and first_split.setdefault(each.patient, each.split) != each.split
    ]
