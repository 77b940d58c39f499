"""A results folder: the run folders in it, and what they were asked for."""

import json
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from drbench.core.spec import fewest_swept
from drbench.errors import InputError
from drbench.results import migrate
from drbench.results.folder import NewerFormat, RunFolder
from drbench.results.migrate import FORMAT
from drbench_datasets.files import digest_of, remove_scratch_files, write_json

_ID = re.compile(r"[0-9a-f]{16}")


@dataclass(frozen=True)
class Request:
    """What a cell was asked for in one results folder."""

    time: float = 0.0
    """When `bench run` last asked for it, or 0. After an edit is undone, this makes the older runs current again."""
    swept: list[str] | None = None
    """The settings whose sweep it belongs to. It is empty for a row of the tables."""


@dataclass(frozen=True)
class Store:
    """A results folder."""

    path: Path

    def folder(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / "runs" / run_id)

    def folders(self) -> list[RunFolder]:
        return self.survey()[0]

    def survey(self) -> tuple[list[RunFolder], list[str]]:
        """The runs, and a sentence about each folder that is none. Raises `InputError` for a newer format."""
        found, problems = [], []
        for folder in map(RunFolder, sorted((self.path / "runs").glob("[!.]*/"))):
            if not (folder.spec_file.exists() or folder.is_done()):
                continue
            try:
                if folder.spec.run_id == folder.run_id:
                    found.append(folder)
                else:
                    problems.append(
                        f"{folder.path} is left out: it holds the run {folder.spec.run_id}, under another name."
                    )
            except NewerFormat:
                raise
            except InputError as error:
                problems.append(f"{folder.path} is left out: {error}")
        found.sort(key=lambda folder: (folder.spec.profile, folder.spec.dataset, folder.spec.label, folder.run_id))
        return found, problems

    def set_aside(self, folder: RunFolder) -> Path:
        """Move it out of the runs, and lose nothing."""
        target = self.path / "damaged" / f"{folder.run_id}-{uuid.uuid4().hex[:4]}"
        target.parent.mkdir(exist_ok=True)
        return folder.path.rename(target)

    def matching(self, prefix: str) -> list[RunFolder]:
        """The runs whose ids begin so."""
        prefix = prefix.strip().lower()
        paths = sorted(spec.parent for spec in (self.path / "runs").glob("*/spec.json"))
        return [
            RunFolder(path) for path in paths if prefix and path.name.startswith(prefix) and _ID.fullmatch(path.name)
        ]

    def find(self, prefix: str) -> RunFolder:
        """The one run whose id begins so."""
        if not (found := self.matching(prefix)):
            raise InputError(f"No run in {self.path} has an id that begins with '{prefix}'. `bench status` lists them.")
        if len(found) > 1:
            examples = " or ".join(f"{folder.run_id} ({folder.spec.label})" for folder in found[:2])
            raise InputError(f"{len(found):,} run ids begin with '{prefix}', such as {examples}. Give more of it.")
        return found[0]

    def requests(self) -> dict[str, Request]:
        """What each cell was asked for, by its id. A damaged file counts as empty, and `bench run` writes it anew."""
        file = self.path / "requests.json"
        try:
            cells = json.loads(file.read_bytes())["cells"] if file.exists() else migrate.implied_requests(self.path)
            return {key: Request(float(each["time"]), _keys(each.get("swept"))) for key, each in cells.items()}
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            return {}

    def note_requests(self, swept: Mapping[str, Sequence[str]], *, is_asked: bool = True) -> None:
        """Record the sweep of each of these cells and, if `bench run` asked for them, that they are the latest."""
        with FileLock(self.path / ".requests.lock"):
            earlier, now = self.requests(), time.time()
            latest_other = max((each.time for key, each in earlier.items() if key not in swept), default=0)
            requests = dict(earlier)
            for cell_id, keys in swept.items():
                old = earlier.get(cell_id, Request())
                is_overtaken = is_asked and old.time <= latest_other  # so that repeating a command changes no pack
                requests[cell_id] = Request(now if is_overtaken else old.time, fewest_swept(old.swept, list(keys)))
            if requests != earlier:
                remove_scratch_files(self.path)
                cells = {key: asdict(each) for key, each in requests.items()}
                write_json(self.path / "requests.json", {"format": FORMAT, "cells": cells})

    def require_runs(self) -> list[RunFolder]:
        if folders := self.folders():
            return folders
        raise InputError(f"There are no runs in {self.path}. Start some with `bench run`, or give another --results.")


def _keys(stored: Any) -> list[str] | None:
    return None if stored is None else [*map(str, stored)]


def corrections_file(folder: RunFolder) -> Path:
    """Holds what the datasets' cards say now, where runs on those data recorded something else."""
    name = digest_of([folder.spec.protocol, folder.spec.data_digest])[:16]
    return folder.path.parents[1] / "corrections" / f"{name}.npz"
