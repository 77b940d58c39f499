"""The time that a grid has left, from the pace so far."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any


class Remaining:
    def __init__(self, runs: Mapping[Any, tuple[Hashable, float]], slots: int) -> None:
        """Each run has a kind and a size. Within a kind, time is proportional to size."""
        self.runs = runs
        self._slots = slots
        self._shares: dict[Hashable, float] = {}
        self._timed_size: dict[Hashable, float] = defaultdict(float)
        self._timed_seconds: dict[Hashable, float] = defaultdict(float)

    def advance(self, run: Hashable, share: float) -> None:
        """A run's first report does not count towards the pace: it may have been resumed."""
        kind, size = self.runs[run]
        before = self._shares.get(run, share)
        self._shares[run] = max(before, share)
        self._timed_size[kind] += (self._shares[run] - before) * size

    def drop(self, run: Hashable) -> None:
        self._shares[run] = 1.0

    def spend(self, run: Hashable, seconds: float) -> None:
        """Count time in which the run started or trained. Building caches is not repeated, so it is left out."""
        self._timed_seconds[self.runs[run][0]] += seconds

    @property
    def share_done(self) -> float:
        return sum(self._shares.values()) / (len(self.runs) or 1)

    @property
    def seconds(self) -> float | None:
        """A kind that has not been timed yet gets the mean pace of the others."""
        paces = {kind: self._timed_seconds[kind] / size for kind, size in self._timed_size.items() if size}
        if not paces:
            return None
        usual = sum(paces.values()) / len(paces)
        left = [
            (1 - self._shares.get(run, 0)) * size * paces.get(kind, usual) for run, (kind, size) in self.runs.items()
        ]
        return max(*left, sum(left) / self._slots)
