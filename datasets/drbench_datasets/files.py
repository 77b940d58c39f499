"""Atomic writes, digests and forgiving look-up of file names."""

import hashlib
import json
import os
import platform
import re
import shutil
import time
import unicodedata
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from drbench_datasets.errors import DataError

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_SECONDS_OF_A_SLOW_WRITE = 3600


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has written it whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_beside(path)
    try:
        yield scratch
        if durable:
            with scratch.open("r+b") as written:
                os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview, *, durable: bool = True) -> None:
    with atomic(path, durable=durable) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    write_bytes(path, text.encode(), durable=durable)


def scratch_beside(path: Path) -> Path:
    """A hidden name that says which process uses it, so that another can tell when it is abandoned."""
    return path.with_name(f".partial-{_HOST}-{os.getpid()}-{uuid.uuid4().hex[:8]}{path.suffix}")


def abandoned_scratch(folder: Path) -> list[Path]:
    """The scratch files and folders that killed processes left in a folder."""
    return [path for path in folder.glob(".partial-*") if not _is_in_use(path)]


def remove_scratch_files(folder: Path) -> None:
    for path in abandoned_scratch(folder):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _is_in_use(scratch: Path) -> bool:
    if not (owner := re.match(r"\.partial-(\w+)-([0-9]{1,9})-", scratch.name)):
        return False
    try:
        if owner[1] != _HOST:  # another machine's processes cannot be seen
            return time.time() - scratch.stat().st_ctime < _SECONDS_OF_A_SLOW_WRITE
        os.kill(int(owner[2]), 0)
    except OSError as error:
        return isinstance(error, PermissionError)  # another user's process
    return True


def write_json(path: Path, content: object, *, durable: bool = True) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n", durable=durable)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


def digest_of(content: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fold(name: str) -> str:
    """A name without the differences of case and accent encoding that file systems disagree on."""
    return unicodedata.normalize("NFC", name).casefold()


class FileFinder:
    """Finds relative paths below a folder whatever their case, listing each folder once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def find(self, relative: str) -> Path | None:
        path = self._root
        for part in relative.split("/"):
            matches = self._listing(path).get(fold(part), [])
            if len(matches) > 1:
                matches = [match for match in matches if match.name == part] or matches
            if not matches:
                return None
            if len(matches) > 1:
                raise DataError(f"{part} could mean {matches[0]} or {matches[1]}. Rename one of them.")
            path = matches[0]
        return path

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            for child in folder.iterdir() if folder.is_dir() else ():
                listing[fold(child.name)].append(child)
        return self._listings[folder]
