"""Per-file work on all cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from joblib import cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Receives what is being done, how many items are finished, and how many there are."""

_IN_FLIGHT = 256  # bounds both memory and the wait after Ctrl-C


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def on_all_cores(
    work: Callable[[Item], Result], items: Sequence[Item], stage: str = "", progress: Progress = silent
) -> Iterator[Result]:
    """Maps in order over threads, which suffice because decoding, resizing and hashing release the GIL."""
    with ThreadPoolExecutor(cpu_count()) as pool:
        for start in range(0, len(items), _IN_FLIGHT):
            for done, result in enumerate(pool.map(work, items[start : start + _IN_FLIGHT]), start + 1):
                progress(stage, done, len(items))
                yield result
