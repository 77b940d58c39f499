"""The error that bad data raises."""

from collections.abc import Sequence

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
