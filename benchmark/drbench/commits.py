"""The git commit that a folder is at."""

import subprocess
from contextlib import suppress
from pathlib import Path


def commit_of(folder: Path) -> str:
    """With `-dirty` if a tracked file has changed. Empty outside a repository."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    return ""
