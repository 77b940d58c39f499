"""Where things are unless a user says otherwise."""

import os
from pathlib import Path

from platformdirs import user_cache_path

DATA = Path("data")
RESULTS = Path("results")


def expand_home(path: str | os.PathLike[str]) -> Path:
    """As in a shell, a tilde that names no user stays as it is. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    return expand_home(os.environ.get("DRBENCH_CACHE") or user_cache_path("drbench", appauthor=False))
