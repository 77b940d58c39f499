"""A results folder, and the run folders in it."""

import json
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from drbench.errors import InputError
from drbench.fits import SELECT, Epoch, chosen_epoch, selection_curves
from drbench.folder import FORMAT, TRAINING, Activity, Evaluation, Job, NewerFormat, RunFolder, State, save_arrays
from drbench_datasets.files import write_json

__all__ = [
    "FORMAT",
    "SELECT",
    "TRAINING",
    "Activity",
    "Epoch",
    "Evaluation",
    "Job",
    "RunFolder",
    "State",
    "Store",
    "chosen_epoch",
    "save_arrays",
    "selection_curves",
]

_ID = re.compile(r"[0-9a-f]{16}")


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

    def find(self, prefix: str) -> RunFolder:
        """The run whose id begins so."""
        prefix = prefix.strip().lower()
        paths = sorted(spec.parent for spec in (self.path / "runs").glob("*/spec.json"))
        found = [
            RunFolder(path) for path in paths if prefix and path.name.startswith(prefix) and _ID.fullmatch(path.name)
        ]
        if not found:
            raise InputError(f"No run in {self.path} has an id that begins with '{prefix}'. `bench status` lists them.")
        if len(found) > 1:
            examples = " or ".join(f"{folder.run_id} ({folder.spec.label})" for folder in found[:2])
            raise InputError(f"{len(found):,} run ids begin with '{prefix}', such as {examples}. Give more of it.")
        return found[0]

    def requested(self) -> dict[str, float]:
        """When each cell was last asked for. After an edit is undone, that makes the older runs current again."""
        try:
            return json.loads((self.path / "requested.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def note_requested(self, cell_ids: Iterable[str]) -> None:
        with FileLock(self.path / ".requested.lock"):
            write_json(self.path / "requested.json", {**self.requested(), **dict.fromkeys(cell_ids, time.time())})

    def require_runs(self) -> list[RunFolder]:
        if folders := self.folders():
            return folders
        raise InputError(f"There are no runs in {self.path}. Start some with `bench run`, or give another --results.")
