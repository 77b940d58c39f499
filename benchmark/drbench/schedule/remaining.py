"""The time that a grid has left, from the pace so far."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Remaining:
    work: Mapping[Any, float]
    """Each run's size, in any unit that is proportional to its time."""
    done: dict[Hashable, float] = field(default_factory=dict)
    """The finished share of each run that has begun."""
    _timed_work: float = 0.0
    _timed_seconds: float = 0.0

    def advance(self, run: Hashable, share: float) -> None:
        """A run's first report does not count towards the pace: it may have been resumed."""
        before = self.done.setdefault(run, share)
        self.done[run] = max(before, share)
        self._timed_work += (self.done[run] - before) * self.work[run]

    def drop(self, run: Hashable) -> None:
        self.done[run] = 1.0

    def spend(self, seconds: float) -> None:
        """Count time in which runs started or trained. Building caches is not repeated, so it is left out."""
        self._timed_seconds += seconds

    @property
    def share_done(self) -> float:
        return sum(share * self.work[run] for run, share in self.done.items()) / sum(self.work.values())

    @property
    def seconds(self) -> float | None:
        left = (1 - self.share_done) * sum(self.work.values())
        return left * self._timed_seconds / self._timed_work if self._timed_work else None
