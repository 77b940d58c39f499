"""Arrays that are computed once, by whichever process needs them first, and then read as memory maps."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from drbench_datasets.parallel import Progress, silent

Array = NDArray[Any]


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
        return all(_size(path) == self.rows * column.nbytes for path, column in self._files("bin"))

    def open(
        self, compute: Callable[[range], Sequence[Array]], chunk_rows: int, progress: Progress = silent
    ) -> tuple[Array, ...]:
        """The arrays, read-only. If they are absent or damaged, `compute` first fills them, a range of rows a call."""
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
        written = min(_size(path) // column.nbytes for path, column in partial)
        resume_at = written - written % chunk_rows
        with ExitStack() as stack:
            files: list[BinaryIO] = [stack.enter_context(path.open("ab")) for path, _ in partial]
            for file, column in zip(files, self.columns, strict=True):
                file.truncate(resume_at * column.nbytes)
            for start in range(resume_at, self.rows, chunk_rows):
                progress(f"Caching {self.title}", start, self.rows)
                rows = range(start, min(start + chunk_rows, self.rows))
                for file, column, chunk in zip(files, self.columns, compute(rows), strict=True):
                    if chunk.shape != (len(rows), *column.shape) or chunk.dtype != column.dtype:
                        raise ValueError(f"{self.title}: got {chunk.dtype} {chunk.shape} for rows of {column}")
                    file.write(np.ascontiguousarray(chunk).data)
            for file in files:
                file.flush()
                os.fsync(file.fileno())
        for path, _ in partial:
            path.replace(path.with_suffix(".bin"))

    def _files(self, suffix: str) -> list[tuple[Path, Column]]:
        return [(self.folder / f"{index}.{suffix}", column) for index, column in enumerate(self.columns)]


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
