"""Stratified splits that keep a patient's images, and the copies of an image, on one side."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from drbench_datasets.cards import Sample
from drbench_datasets.copies import originals


def linked_groups(images: Sequence[Sample]) -> list[list[int]]:
    """Groups the indices of images that are joined by any chain of shared patients and copies."""
    from scipy.cluster.hierarchy import DisjointSet  # a slow import, which most commands need not pay

    linked, first_seen = DisjointSet(range(len(images))), dict[str, int]()
    for index, (image, original) in enumerate(zip(images, originals(images), strict=True)):
        linked.merge(index, original)
        linked.merge(index, first_seen.setdefault(image.patient, index) if image.patient else index)
    return sorted(map(sorted, linked.subsets()))


def group_numbers(images: Sequence[Sample]) -> list[int]:
    """Gives each image the number of its linked group, in the order in which the groups first occur."""
    numbers = {index: number for number, group in enumerate(linked_groups(images)) for index in group}
    return [numbers[index] for index in range(len(images))]


def clusters_of(patients: Sequence[str | None]) -> list[int]:
    """Gives each image the number of its patient, or a number of its own if the patient is unknown."""
    numbers: dict[object, int] = {}
    return [numbers.setdefault(patient or index, len(numbers)) for index, patient in enumerate(patients)]


def deal_groups(groups: Sequence[list[int]], grades: Sequence[int], folds: int, seed: int) -> list[list[list[int]]]:
    """Deals the groups into folds, so that the folds hold about equal shares of every grade."""
    totals = Counter(grades)

    def turn(group: list[int]) -> tuple[int, int, bytes]:
        """Rare grades go first, and large groups before the small ones that can even them out."""
        rarest = min(totals[grades[index]] for index in group)
        return rarest, -len(group).bit_length(), hashlib.sha256(f"folds:{seed}:{group[0]}".encode()).digest()

    dealt: list[list[list[int]]] = [[] for _ in range(folds)]
    held: list[Counter[int]] = [Counter() for _ in range(folds)]
    for group in sorted(groups, key=turn):
        counts = Counter(grades[index] for index in group)
        crowding = [
            (sum(count * fold[grade] / totals[grade] ** 2 for grade, count in counts.items()), fold.total())
            for fold in held
        ]
        emptiest = crowding.index(min(crowding))
        dealt[emptiest].append(group)
        held[emptiest] += counts
    return dealt


def choose_groups(groups: Sequence[list[int]], grades: Sequence[int], share: float, seed: int) -> set[int]:
    """Chooses whole groups that together hold about `share` of each grade, as counted over all of `grades`.

    scikit-learn's splitters change between releases, and a changed split would change results; hence our own.
    """
    totals = Counter(grades)
    wanted = {grade: max(round(share * total), min(1, total - 1)) for grade, total in totals.items()}

    def turn(group: list[int]) -> tuple[int, bytes]:
        """Groups with rare grades are the hardest to fit, so they go first; the seed shuffles the rest."""
        return min(totals[grades[index]] for index in group), hashlib.sha256(f"{seed}:{group[0]}".encode()).digest()

    chosen: set[int] = set()
    ordered = sorted(groups, key=turn)
    for judge in (min, sum):  # first the groups that bring every grade closer, then those that do so on balance
        for group in (group for group in ordered if group[0] not in chosen):
            if all(wanted[grades[index]] <= 0 for index in group):  # most are, and no judge would take them
                continue
            counts = Counter(grades[index] for index in group)
            if judge([count * (2 * wanted[grade] - count) / totals[grade] for grade, count in counts.items()]) > 0:
                chosen.update(group)
                wanted.update({grade: wanted[grade] - count for grade, count in counts.items()})
    return chosen or _one_group_per_grade(ordered, grades)


def _one_group_per_grade(groups: Sequence[list[int]], grades: Sequence[int]) -> set[int]:
    """Chooses groups when all are larger than the share. Each grade keeps images outside the chosen groups."""
    chosen, held, left = set[int](), set[int](), Counter(grades)
    for group in groups:
        counts = Counter(grades[index] for index in group)
        fits = all(count < left[grade] for grade, count in counts.items())
        if fits and not counts.keys() <= held and 2 * (len(chosen) + len(group)) <= len(grades):
            chosen.update(group)
            held.update(counts)
            left -= counts
    return chosen
