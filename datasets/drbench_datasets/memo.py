"""Remembers what was computed from files, so that unchanged files are not read again."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from drbench_datasets.files import digest_of, sha256_of, write_json
from drbench_datasets.parallel import Progress, on_all_cores, silent

PROBLEM = "problem"
"""A result with this key is not remembered, since the fault may pass."""


def remembered(
    compute: Callable[[Path], dict[str, Any]],
    paths: Sequence[Path],
    memo: Path,
    stage: str = "",
    progress: Progress = silent,
) -> list[dict[str, Any]]:
    """`compute` for each path, taken from the file `memo` where the path's size and times are unchanged."""
    try:
        known = json.loads(memo.read_bytes())
    except (FileNotFoundError, ValueError):
        known = {}
    keys = [_signature(path) for path in paths]
    new = {key: path for key, path in zip(keys, paths, strict=True) if key not in known}
    if new:
        known.update(zip(new, on_all_cores(compute, list(new.values()), stage, progress), strict=True))
        write_json(memo, {key: known[key] for key in keys if PROBLEM not in known[key]}, durable=False)
    return [known[key] for key in keys]


def remembered_sha256(path: Path, cache: Path) -> str:
    path = path.resolve()
    memo = cache / "digests" / f"{digest_of(str(path))[:16]}.json"
    return str(remembered(lambda file: {"sha256": sha256_of(file)}, [path], memo)[0]["sha256"])


def _signature(path: Path) -> str:
    # The change time catches an edit that kept the size and restored the modification time.
    stat = path.stat()
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{path.absolute()}"
