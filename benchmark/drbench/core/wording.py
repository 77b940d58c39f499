"""Phrases that the commands, the library and the report share."""

from collections.abc import Callable, Sequence

Tell = Callable[[str], None]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def path_for_csv(path: str) -> str:
    """./ keeps a spreadsheet from running a name such as =1+1, and keeps it a path."""
    return path if path[:1].isalnum() or path.startswith((".", "/")) else f"./{path}"


def in_words(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def over_datasets(titles: Sequence[str]) -> str:
    return f"{'on' if len(titles) == 1 else 'averaged over'} {in_words(titles)}"


def ignore(message: str) -> None:
    """The default for whoever would be told a note or a warning."""
