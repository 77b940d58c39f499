"""Takes patients from the paths of images: by the user's pattern, or from the families into which the names fall."""

import re
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from drbench_datasets.adding.labels import Label, key_of
from drbench_datasets.errors import DataError, Faults
from drbench_datasets.files import fold

Labelled = dict[Path, Label]

_STARTS = ("", r"\D*", r"\D*\d+\D*")  # what may stand before the family's part of a name, as in left_10 or aug3_10
_TAIL = re.compile(r"(?<=\d)[^\W\d_][^\W_]*")
_FEWEST = 3


def with_patients(labelled: Labelled, folder: Path, pattern: str | None) -> tuple[Labelled, list[str]]:
    """Returns the labels with their patients, and notes. The pattern `none` takes no patients from the paths."""
    if pattern is None and not any(label.patient for label in labelled.values()):
        return _by_families(labelled, folder)
    if pattern is not None and fold(pattern) != "none":
        labelled = _by_pattern(labelled, folder, pattern)
    places = {(label.patient, label.split) for label in labelled.values() if label.patient}
    shared = sorted(patient for patient, count in Counter(patient for patient, _ in places).items() if count > 1)
    return labelled, [
        f"Patients on both sides of the given split: {len(shared):,}, such as {patient}. The report does not score "
        "the test images of a patient that a run has seen. To split by patient instead, give --split-column none."
        for patient in shared[:1]
    ]


def _by_pattern(labelled: Labelled, folder: Path, pattern: str) -> Labelled:
    """Names each patient by the pattern's first group, or its whole match, in the file's name or else its path."""
    try:
        expression = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise DataError(f"--patient-pattern {shlex.quote(pattern)} is no regular expression: {error}.") from None
    named, problems = {}, Faults()
    for path, label in labelled.items():
        texts = (path.stem, path.name, path.relative_to(folder).as_posix())
        match = next(filter(None, map(expression.search, texts)), None)
        if patient := match and next(filter(None, match.groups() or [match[0]]), None):
            named[path] = replace(label, patient=key_of(patient))
        else:
            problems.append(f"--patient-pattern finds no patient in {path}. Correct the pattern or the name.")
    problems.raise_any("such names")
    return named


def _by_families(labelled: Labelled, folder: Path) -> tuple[Labelled, list[str]]:
    """Makes each family of names a patient, and returns a note. It asks if the given split parts a family."""
    paths, labels = [path.relative_to(folder) for path in labelled], list(labelled.values())
    families = families_of(paths, [(label.grade, label.split) for label in labels])
    if len(families) == len(paths):
        return labelled, []
    parted = [family for family in families if len({labels[index].split for index in family}) > 1]
    first, *others = (parted or [family for family in families if len(family) > 1])[0]
    second = max(others, key=lambda index: labels[index].split != labels[first].split)
    example = f"such as {paths[first]} and {paths[second]}"
    if parted:
        raise DataError(
            f"The given split parts {len(parted):,} families of names, {example}, which look like one patient's or one "
            "picture's. To split anew, give --split-column none. If they are unrelated, give --patient-pattern none."
        )
    patients = {folder / paths[index]: fold(paths[family[0]].as_posix()) for family in families for index in family}
    return {path: replace(label, patient=patients[path]) for path, label in labelled.items()}, [
        f"The names fall into {len(families):,} families, {example}. Each counts as one patient, and stays on one "
        "side. If they are unrelated, give --patient-pattern none."
    ]


def families_of(paths: Sequence[Path], classes: Sequence[Hashable]) -> list[list[int]]:
    """Groups the indices of images by any part of their paths that divides them into many small families."""
    families = [[index] for index in range(len(paths))]
    for groups in _groupings(paths, classes):
        linked = DisjointSet(range(len(paths)))
        for group in [*families, *groups]:
            for pair in pairwise(group):
                linked.merge(*pair)
        joined = sorted(map(sorted, linked.subsets()))
        if _are_many(joined, classes) and max(map(len, joined)) <= len(paths) / 3:
            families = joined
    return families


def _groupings(paths: Sequence[Path], classes: Sequence[Hashable]) -> Iterator[list[list[int]]]:
    """Yields the images grouped by the starts of their names, by each level of folders, and by the names' middles."""
    stems = [fold(path.stem) for path in paths]
    groups = _by_first_words(stems, classes)
    differ = [len({stems[index] for index in group}) > 1 for group in groups if len(group) > 1]
    if sum(differ) >= max(_FEWEST, len(differ) / 2):  # equal names alone may be numbers that restart in each folder
        yield groups
    for depth in range(max(len(path.parts) for path in paths) - 1):
        yield _grouped(range(len(paths)), [path.parts[:-1][depth : depth + 1] or path for path in paths].__getitem__)
    # Serial numbers that restart, as in mild_7 and severe_7, have this form too. Only relatives have alike classes.
    chance = sum(count**2 for count in Counter(classes).values()) / len(classes) ** 2
    for start in _STARTS:
        rests = [re.sub(f"^{start}", "", stem) or stem for stem in stems]
        starts = [stem.removesuffix(rest) or path.parent for path, stem, rest in zip(paths, stems, rests, strict=True)]
        groups = _by_first_words(rests, classes)
        relatives = ({starts[index]: classes[index] for index in group}.values() for group in groups)
        alike = [ours == theirs for family in relatives for ours, theirs in pairwise(family)]
        if len(alike) >= max(_FEWEST, len(paths) / 10) and sum(alike) / len(alike) > 0.2 + 0.8 * chance:
            yield groups


def _by_first_words(names: Sequence[str], classes: Sequence[Hashable]) -> list[list[int]]:
    """Groups names by as few of their first words as give many groups. An outsize group is divided further."""
    # A tail that recurs, like the L of 9001695L, is a word of its own. The rest of a hash is not.
    tails = Counter(tail for name in names for tail in _TAIL.findall(name))
    spaced = {tail: f" {tail}" for tail, count in tails.items() if count >= max(_FEWEST, len(names) / 100)}
    words = [re.findall(r"[^\W_]+", _TAIL.sub(lambda tail: spaced.get(tail[0], tail[0]), name)) for name in names]
    families, rest = list[list[int]](), list(range(len(names)))
    for count in range(1, max(map(len, words)) + 1):
        groups = _grouped(rest, [tuple(name[:count]) for name in words].__getitem__)
        if _are_many(groups, classes):
            median = statistics.median(map(len, groups))
            largest = min(max(10 * median, len(names) / 20), len(names) / 3)
            families += [group for group in groups if len(group) <= largest]
            rest = [index for group in groups if len(group) > largest for index in group]
    return families


def _grouped(indices: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[key(index)].append(index)
    return list(groups.values())


def _are_many(groups: Sequence[list[int]], classes: Sequence[Hashable]) -> bool:
    """Whether they are too many to be sites or cameras (6 among 50 images, 16 among 1,000), and are not the classes."""
    kinds = [(number, classes[index]) for number, group in enumerate(groups) for index in group]
    are_classes = len(set(kinds)) == len({kind for _, kind in kinds})
    return len(groups) ** 3 >= 4 * len(kinds) and not are_classes
