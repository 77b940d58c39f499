"""Bad input: collected, so that a user sees every problem at once."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from drbench_datasets.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

Result = TypeVar("Result")


class InputError(Exception):
    """One or more faults in what a user asked for, each a sentence that names its cause and remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class DeviceError(InputError):
    """A GPU on which nothing can be computed."""


class RunsFailed(Exception):
    """Some runs of a grid failed, each with a sentence that names its cause and its log."""

    def __init__(self, problems: Sequence[str], finished: "pd.DataFrame") -> None:
        super().__init__("\n".join(problems))
        self.problems = tuple(problems)
        self.finished = finished


class Problems:
    def __init__(self) -> None:
        self._found: dict[str, None] = {}

    def add(self, *problems: str) -> None:
        self._found.update(dict.fromkeys(problems))

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Note the bad input that ends the block, and carry on after it."""
        try:
            yield
        except (InputError, DataError) as error:
            self.add(*error.problems)

    def attempt(self, function: Callable[..., Result], *arguments: object) -> Result | None:
        """Call the function. If it meets bad input, note that and return None."""
        with self.collect():
            return function(*arguments)
        return None

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def raise_any(self) -> None:
        if self._found:
            raise InputError(*self._found)


def unknown(kind: str, name: str, known: Iterable[str], *, listed: bool = True) -> InputError:
    choices = list(known)
    close = difflib.get_close_matches(name.casefold(), choices, n=1, cutoff=0.7)
    guess = f" Did you mean '{close[0]}'?" if close else ""
    listing = f" Choose from: {', '.join(choices)}." if listed else ""
    return InputError(f"Unknown {kind} '{name}'.{guess}{listing}")
