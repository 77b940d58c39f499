"""Where things are unless a user says otherwise."""

import os
from pathlib import Path

DATA = Path("data")
RESULTS = Path("results")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "drbench"
    return Path(os.environ.get("DRBENCH_CACHE") or default).expanduser()
