"""The error that bad data raises."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

SHOWN_PROBLEMS = 10


class DataError(Exception):
    """One or more faults in a user's data, each a sentence that names its cause and remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def abridged(problems: Sequence[str], kind: str) -> list[str]:
    """Shortens a long list of one kind of problem, so that it does not hide the other kinds."""
    hidden = len(problems) - SHOWN_PROBLEMS
    return [*problems[:SHOWN_PROBLEMS], f"… and {hidden:,} more {kind}."] if hidden > 0 else list(problems)


class Faults(list[str]):
    """Problems of one kind, which are collected so that the user sees them together."""

    @contextmanager
    def at(self, origin: str) -> Iterator[None]:
        """Notes the `DataError` that ends the block, after the file and line that caused it, and carries on."""
        try:
            yield
        except DataError as error:
            self.append(f"{origin}: {error}")

    def raise_any(self, kind: str, *advice: str) -> None:
        if self:
            raise DataError(*abridged(self, kind), *advice)
