"""Caches of what is costly to compute: arrays that are read as memory maps, and facts about files."""

import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from drbench_datasets.files import digest_of, sha256_of, write_json
from drbench_datasets.parallel import Progress, on_all_cores, silent

Array = NDArray[Any]

_ABOUT = "about.json"
"""Holds the title, the rows of a chunk, and the files' sizes and times when they were last found whole."""
_SUMS = "checksums"
"""Holds a CRC-32 of four bytes for each chunk."""

PROBLEM = "problem"
"""A result with this key is not cached, since the fault may pass."""


@dataclass(frozen=True)
class Column:
    """The shape and number type of one row of one array."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class ArrayCache:
    """Arrays that are computed once, by whichever process needs them first, and then read as memory maps."""

    folder: Path
    title: str
    rows: int
    columns: tuple[Column, ...]

    @property
    def nbytes(self) -> int:
        return self.rows * sum(column.nbytes for column in self.columns)

    def bytes_to_write(self) -> int:
        return self.nbytes - sum(_size(path) for path, _ in self._files("partial"))

    def is_whole(self) -> bool:
        """Whether the arrays are complete. Files that were touched since the last check are checked again."""
        files = self._files("bin")
        if not all(_size(path) == self.rows * column.nbytes for path, column in files):
            return False
        about, marks = _stored(self.folder / _ABOUT), _marks(files)
        if about.get("marks") == marks:
            return True
        if "chunk_rows" not in about or _intact_rows(self, "bin", about["chunk_rows"], marks) < self.rows:
            return False
        with suppress(OSError):
            write_json(self.folder / _ABOUT, {**about, "marks": marks}, durable=False)
        return True

    def open(
        self, compute: Callable[[range], Sequence[Array]], chunk_rows: int, progress: Progress = silent
    ) -> tuple[Array, ...]:
        """Opens the arrays read-only. If they are absent or damaged, `compute` first fills them, chunk by chunk."""
        if not self.is_whole():
            self.folder.mkdir(parents=True, exist_ok=True)
            progress(f"Waiting for {self.title}", 0, self.rows)
            with FileLock(self.folder / "lock"):
                if not self.is_whole():
                    self._fill(compute, chunk_rows, progress)
        return tuple(
            np.memmap(path, column.dtype, "r", shape=(self.rows, *column.shape)) for path, column in self._files("bin")
        )

    def _fill(self, compute: Callable[[range], Sequence[Array]], chunk_rows: int, progress: Progress) -> None:
        # Plain writes, since a full disk kills a process that writes through a memory map.
        partial = self._files("partial")
        resume_at = _intact_rows(self, "partial", chunk_rows, _marks(partial)) // chunk_rows * chunk_rows
        about = {"title": self.title, "chunk_rows": chunk_rows}
        write_json(self.folder / _ABOUT, about)
        with ExitStack() as stack:
            sums = stack.enter_context((self.folder / _SUMS).open("ab", buffering=0))
            sums.truncate(4 * (resume_at // chunk_rows))
            files: list[BinaryIO] = [stack.enter_context(path.open("ab")) for path, _ in partial]
            for file, column in zip(files, self.columns, strict=True):
                file.truncate(resume_at * column.nbytes)
            for start in range(resume_at, self.rows, chunk_rows):
                progress(f"Caching {self.title}", start, self.rows)
                rows = range(start, min(start + chunk_rows, self.rows))
                checksum = 0
                for file, column, chunk in zip(files, self.columns, compute(rows), strict=True):
                    if chunk.shape != (len(rows), *column.shape) or chunk.dtype != column.dtype:
                        raise ValueError(f"{self.title}: got {chunk.dtype} {chunk.shape} for rows of {column}")
                    file.write(content := np.ascontiguousarray(chunk).data)
                    checksum = zlib.crc32(content, checksum)
                sums.write(checksum.to_bytes(4))
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for path, _ in partial:
            path.replace(path.with_suffix(".bin"))
        write_json(self.folder / _ABOUT, {**about, "marks": _marks(self._files("bin"))})

    def _files(self, suffix: str) -> list[tuple[Path, Column]]:
        return [(self.folder / f"{index}.{suffix}", column) for index, column in enumerate(self.columns)]


def title_of(folder: Path) -> str | None:
    return _stored(folder / _ABOUT).get("title")


def _stored(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _mark(path: Path) -> str:
    # The change time catches an edit that kept the size and restored the modification time.
    stat = path.stat()
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def _marks(files: Sequence[tuple[Path, Column]]) -> str:
    return " ".join(_mark(path) for path, _ in files if path.exists())


@lru_cache(maxsize=64)  # a scheduler keeps asking about a damaged cache until it is rebuilt
def _intact_rows(cache: ArrayCache, suffix: str, chunk_rows: int, marks: str) -> int:
    """Counts how many of the first rows still match their checksums."""
    intact = 0
    with suppress(FileNotFoundError), ExitStack() as stack:
        sums = (cache.folder / _SUMS).read_bytes()
        files = [(stack.enter_context(path.open("rb")), column) for path, column in cache._files(suffix)]
        for offset in range(0, len(sums), 4):
            rows, checksum = min(chunk_rows, cache.rows - intact), 0
            for file, column in files:
                checksum = zlib.crc32(file.read(rows * column.nbytes), checksum)
            if checksum.to_bytes(4) != sums[offset : offset + 4]:
                break
            intact += rows
    return intact


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def remembered_facts(
    compute: Callable[[Path], dict[str, Any]],
    paths: Sequence[Path],
    cache_file: Path,
    stage: str = "",
    progress: Progress = silent,
) -> list[dict[str, Any]]:
    """Returns `compute` of each path, from `cache_file` where the path's size and times are unchanged."""
    known, keys = _stored(cache_file), [f"{_mark(path)}:{path.absolute()}" for path in paths]
    new = {key: path for key, path in zip(keys, paths, strict=True) if key not in known}
    if new:
        known.update(zip(new, on_all_cores(compute, list(new.values()), stage, progress), strict=True))
        write_json(cache_file, {key: known[key] for key in keys if PROBLEM not in known[key]}, durable=False)
    return [known[key] for key in keys]


def remembered_sha256(path: Path, cache: Path) -> str:
    path = path.resolve()
    cache_file = cache / "digests" / f"{digest_of(str(path))[:16]}.json"
    return str(remembered_facts(lambda file: {"sha256": sha256_of(file)}, [path], cache_file)[0]["sha256"])
