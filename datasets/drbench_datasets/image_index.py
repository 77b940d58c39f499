"""Finds a user's image by its name, whatever its case, its extension and the folders around it."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PureWindowsPath

from drbench_datasets.errors import DataError
from drbench_datasets.files import fold, sha256_of
from drbench_datasets.images import IMAGE_SUFFIXES


def images_under(
    folder: Path, *, skip: Path | None = None, on_error: Callable[[OSError], None] | None = None
) -> Iterator[Path]:
    """In a fixed order, following links, and without hidden files."""
    seen = {skip.resolve()} - {folder.resolve()} if skip else set()
    for parent, children, files in os.walk(folder, onerror=on_error, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # also ends a loop of links
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        paths = (Path(parent, file) for file in sorted(files) if not file.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)


class ImageIndex:
    def __init__(self, folder: Path, flag: str, *, skip: Path | None = None) -> None:
        """`flag` is the option that named the folder. `skip` is a folder of our own output that may lie inside it."""
        if not folder.is_dir():
            raise DataError(f"{folder} is not a folder. Point {flag} at the unpacked images.")
        self.folder = folder
        self.paths = list(images_under(folder, skip=skip))
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            self._by_stem[_without_leading_zeros(fold(path.stem))].append(path)

    def named(self, name: str) -> list[Path]:
        """The images that `name` could mean, narrowed by as much of its folders and spelling as helps."""
        wanted = PureWindowsPath(fold(name))
        stem = wanted.stem if wanted.suffix in IMAGE_SUFFIXES else wanted.name
        found = self._by_stem.get(_without_leading_zeros(stem), [])
        if len(found) < 2:
            return found
        found = [path for path in found if fold(path.stem) == stem] or found
        for depth, part in enumerate(reversed(wanted.parts[:-1]), 2):
            found = [path for path in found if [*map(fold, path.parts[-depth : -depth + 1])] == [part]] or found
        return [path for path in found if fold(path.suffix) == wanted.suffix] or found

    def folders_of(self, path: Path) -> list[str]:
        return [fold(part) for part in path.relative_to(self.folder).parts[:-1]]

    def only(self, found: Sequence[Path], name: str) -> Path:
        """The one image among `found`; copies of one file count as one."""
        if not found:
            raise DataError(f"there is no image {name} under {self.folder}.")
        if len(found) > 1 and len(set(map(sha256_of, found))) > 1:
            raise DataError(f"{name} could mean {found[0]} or {found[1]}, which differ.")
        return found[0]


def _without_leading_zeros(stem: str) -> str:
    """A spreadsheet turns the name 007 into the number 7."""
    return stem.lstrip("0") if stem.isdigit() else stem
