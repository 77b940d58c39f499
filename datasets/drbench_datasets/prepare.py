"""Builds a dataset of a GDRBench root from its publisher's files."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from drbench_datasets.cards import Card
from drbench_datasets.crop import crop_file
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import fold
from drbench_datasets.images import IMAGE_SUFFIXES, save
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.root import REQUIRED_SPLITS, Root, find_split_lists, folder_name
from drbench_datasets.split_lists import Entry, read_split_lists


def prepare(card: Card, source: Path, splits: Path, root: Root, progress: Progress = silent) -> list[Entry]:
    """Crop the images that the official lists name into `root`. Images that are already there are kept."""
    if root.card(card.name).synthetic:
        raise DataError(f"{root.path} holds a synthetic {card.name}. Choose another root with --data.")
    lists = find_split_lists(splits, card.name)
    if lacking := [f"{folder_name(card.name)}_{split}.txt" for split in REQUIRED_SPLITS if split not in lists]:
        raise DataError(f"{splits} has no {' or '.join(lacking)}. Point --splits at GDRBench's split lists.")
    entries, problems = read_split_lists(lists, card.num_grades)
    if problems:
        raise DataError(*abridged(problems, "faulty lines"))
    images = root.images
    todo = [pair for pair in _match(entries, source) if not (images / pair[0].name).exists()]

    def crop_into_root(pair: tuple[Entry, Path]) -> str | None:
        try:
            save(crop_file(pair[1]).pixels, images / pair[0].name)
        except DataError as error:
            return str(error)
        return None

    if problems := list(filter(None, on_all_cores(crop_into_root, todo, f"Cropping {card.title}", progress))):
        raise DataError(*abridged(problems, "unreadable images"))
    root.register(card, entries)
    return entries


def _match(entries: Sequence[Entry], source: Path) -> list[tuple[Entry, Path]]:
    if not source.is_dir():
        raise DataError(f"{source} is not a folder. Point --from at the unpacked download.")
    by_stem = defaultdict(list)
    for path in sorted(source.rglob("*")):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            by_stem[fold(path.stem)].append(path)
    pairs, problems = [], []
    for entry in entries:
        # IDRiD's numbering restarts in its testing set, so GDRBench adds `_train` where two names would collide.
        candidates = by_stem[fold(PurePosixPath(entry.name).stem).removesuffix("_train")]
        if fold(entry.name).startswith("idrid/"):
            folder = "training set" if entry.split == "train" else "testing set"
            candidates = [path for path in candidates if folder in fold(path.parent.name)]
        if len(candidates) == 1:
            pairs.append((entry, candidates[0]))
        else:
            problems.append(f"{entry.origin}: {len(candidates)} images under {source} match {entry.name}.")
    if problems:
        raise DataError(*abridged(problems, "images"), "Point --from at one whole copy of the publisher's download.")
    return pairs
