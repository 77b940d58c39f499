"""The layout of a data root: `images/`, `splits/` and, for datasets that drbench made, `cards/`."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from drbench_datasets.cards import CARDS, Card, Entry, presumed_fundus, read_split_lists
from drbench_datasets.errors import DataError
from drbench_datasets.files import FileFinder, digest_of, fold, read_text, write_json, write_text

SPLITS = ("train", "crossval", "test")
REQUIRED_SPLITS = SPLITS[:2]

Columns = dict[str, dict[str, str]]
"""The kept columns of a label table: by header, the value of each image that has one."""

_REQUIRED_FACTS = ("title", "num_grades", "synthetic")
_STORED_FACTS = (*_REQUIRED_FACTS, "preparation", "bit_depth", "fundus", "crop_version", "recognisable")
_DAMAGED_CARD = "{} is damaged. It must be JSON with title, num_grades and synthetic."

_STAGING_LOCK = ".lock"
_ADDING = ".adding-"


def find_split_lists(folder: Path, name: str) -> dict[str, Path]:
    """Finds a dataset's lists in a folder, by split."""
    finder = FileFinder(folder)
    return {split: path for split in SPLITS if (path := finder.find(f"{name}_{split}.txt"))}


@dataclass(frozen=True)
class Root:
    path: Path

    @property
    def images(self) -> Path:
        return self._folder("images")

    def names(self) -> list[str]:
        """Lists every dataset that has a training list here."""
        folder = self._folder("splits")
        files = (fold(path.name) for path in folder.iterdir()) if folder.is_dir() else ()
        return sorted(file.removesuffix("_train.txt") for file in files if file.endswith("_train.txt"))

    def split_lists(self, name: str) -> dict[str, Path]:
        AtomicUpdate(self.path, name).finish()
        return find_split_lists(self._folder("splits"), name)

    def has(self, name: str) -> bool:
        return self.split_lists(name).keys() >= set(REQUIRED_SPLITS)

    def card(self, name: str) -> Card:
        """Returns the built-in card, with whatever this root says about the dataset laid over it."""
        card = CARDS.get(name, Card(name, title=name))
        if not self.has_card(name):
            return card
        stored = self._stored(name)
        try:
            fundus = presumed_fundus(name, stored["synthetic"], stored.get("preparation", ""))
            facts = {"fundus": fundus, "crop_version": 1} | stored
            known = [key for key in _STORED_FACTS if key in facts or key in _REQUIRED_FACTS]
            return replace(card, **{key: type(getattr(card, key))(facts[key]) for key in known})
        except (KeyError, TypeError, ValueError):
            raise DataError(_DAMAGED_CARD.format(self._card_file(name))) from None

    def has_card(self, name: str) -> bool:
        """Whether drbench wrote the dataset. A card of kept columns alone describes somebody else's."""
        with suppress(DataError):
            if list(self._stored(name)) == ["columns"]:
                return False
        return self._card_file(name).exists()

    def entries(self, name: str) -> tuple[list[Entry], list[str]]:
        """Returns the listed images, with their patients where those are known, and a message for each faulty line."""
        card = self.card(name)
        entries, problems = read_split_lists(self.split_lists(name), card.num_grades)
        patients = {fold(image): patient for image, patient in self._stored(name).get("patients", {}).items()}
        return [replace(e, patient=patients.get(fold(e.name)) or card.patient_of(e.name)) for e in entries], problems

    def columns(self, name: str) -> Columns:
        return dict(self._stored(name).get("columns", {}))

    def add_columns(self, name: str, columns: Columns) -> None:
        with AtomicUpdate(self.path, name).exclusive():
            write_json(self._card_file(name), {**self._stored(name), "columns": self.columns(name) | columns})

    def count_missing(self, name: str) -> int:
        finder = FileFinder(self.images)
        return sum(finder.find(entry.name) is None for entry in self.entries(name)[0])

    def register(self, card: Card, entries: Sequence[Entry], patients: Mapping[str, str] | None = None) -> None:
        """Writes the card and the split lists of a dataset whose images are in place. Kept columns stay."""
        for path, text in self.registration(card, entries, patients, self.columns(card.name)).items():
            if text is not None:
                write_text(path, text)

    def registration(
        self, card: Card, entries: Sequence[Entry], patients: Mapping[str, str] | None, columns: Columns
    ) -> dict[Path, str | None]:
        """Returns the text of the card and of each list (None if empty), in the order in which to write them."""
        stored = {key: getattr(card, key) for key in _STORED_FACTS} | {"patients": patients or {}, "columns": columns}
        texts: dict[Path, str | None] = {self._card_file(card.name): json.dumps(stored, indent=1) + "\n"}
        existing = self.split_lists(card.name)
        for split in reversed(SPLITS):  # the training list is last, since it marks a whole dataset
            path = existing.get(split, self._folder("splits") / f"{folder_name(card.name)}_{split}.txt")
            texts[path] = "".join(f"{entry.name} {entry.grade}\n" for entry in entries if entry.split == split) or None
        return texts

    def _stored(self, name: str) -> dict[str, Any]:
        path = self._card_file(name)
        try:
            return {**json.loads(read_text(path))} if path.exists() else {}
        except (TypeError, ValueError):
            raise DataError(_DAMAGED_CARD.format(path)) from None

    def _card_file(self, name: str) -> Path:
        AtomicUpdate(self.path, name).finish()
        folder = self._folder("cards")
        return FileFinder(folder).find(f"{name}.json") or folder / f"{name}.json"

    def _folder(self, name: str) -> Path:
        return FileFinder(self.path).find(name) or self.path / name


def folder_name(name: str) -> str:
    """Spells a dataset's name for paths, where GDRBench writes its own datasets in capitals."""
    return name.upper() if name in CARDS else name


def is_staging(path: Path) -> bool:
    return path.name.startswith(_ADDING)


class AtomicUpdate:
    """Puts an added dataset in place, so that neither a kill nor a second command can leave half of one.

    Its images are first written to a staging folder of their own. A file then lists every step that remains, and
    whoever next opens the dataset takes those that a killed command did not.
    """

    def __init__(self, root: Path, name: str) -> None:
        self._root = root
        self._prefix = f"{_ADDING}{digest_of(fold(name))[:12]}"
        self._steps_file = root / f"{self._prefix}.json"

    def finish(self) -> bool:
        """Takes the steps that a killed command left, and returns whether there were any."""
        if not self._steps_file.exists():
            return False
        with self.exclusive() as was_unfinished:
            return was_unfinished

    @contextmanager
    def exclusive(self) -> Iterator[bool]:
        """Keeps other commands from changing the dataset within the block. Yields what `finish` returns."""
        with FileLock(self._root / ".adding.lock"):
            if was_unfinished := self._steps_file.exists():
                shutil.rmtree(self._take_steps(), ignore_errors=True)
            yield was_unfinished

    @contextmanager
    def staging(self, parent: Path) -> Iterator[Path]:
        """Yields a new folder in `parent`, which must be on the file system that the images will be on."""
        for lock in parent.glob(f"{self._prefix}-*/{_STAGING_LOCK}"):
            with suppress(Timeout), FileLock(lock, blocking=False):  # its command was killed
                self._discard(lock.parent)
        folder = parent / f"{self._prefix}-{uuid.uuid4().hex[:12]}"
        folder.mkdir(parents=True)
        try:
            with FileLock(folder / _STAGING_LOCK):
                yield folder
        finally:
            self._discard(folder)

    def commit(
        self, staging: Path, retired: Sequence[Path], moves: Mapping[Path, Path], texts: Mapping[Path, str | None]
    ) -> None:
        """Removes the `retired` files, makes the moves and writes the texts (None removes). Call within `exclusive`."""
        steps = {"staging": staging, "retired": retired, "moves": list(moves.items()), "texts": list(texts.items())}
        write_text(self._steps_file, json.dumps(steps, default=lambda path: str(path.relative_to(self._root))))
        self._take_steps()

    def _take_steps(self) -> Path:
        """Takes the listed steps, each of which is safe to repeat, and returns the spent staging folder."""
        root, steps = self._root, json.loads(self._steps_file.read_bytes())
        staging: Path = root / steps["staging"]
        for number, name in enumerate(steps["retired"]):
            _move(root / name, staging / "retired" / str(number))
        for source, target in steps["moves"]:
            _move(root / source, root / target)
        for name, text in steps["texts"]:
            if text is None:
                (root / name).unlink(missing_ok=True)
            else:
                write_text(root / name, text)
        for folder in sorted({parent for name in steps["retired"] for parent in Path(name).parents[:-3]}, reverse=True):
            with suppress(OSError):  # only those that are now empty go
                (root / folder).rmdir()
        self._steps_file.unlink()
        return staging

    def _discard(self, staging: Path) -> None:
        if not self._steps_file.exists():
            shutil.rmtree(staging, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    if os.path.lexists(source) and not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
