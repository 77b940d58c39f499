"""Run folders: the truth that MLflow and the report are rebuilt from. docs/architecture.md gives the format."""

import io
import json
import shutil
import time
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from drbench.errors import InputError
from drbench.fits import SELECT as SELECT
from drbench.fits import Chosen, Fit
from drbench.fits import Epoch as Epoch
from drbench.fits import chosen_epoch as chosen_epoch
from drbench.fits import selection_curves as selection_curves
from drbench.selection import Rule
from drbench.spec import RunSpec
from drbench_datasets.files import write_bytes, write_json, write_text

FORMAT = 2


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    DONE = "done"


@dataclass(frozen=True)
class Activity:
    """What a worker is doing."""

    stage: str
    done: int
    total: int


TRAINING = "Training"


@dataclass(frozen=True)
class Job:
    """Where a run finds its inputs on this machine."""

    data: str
    cache: str
    weights: dict[str, str]
    keep_weights: bool
    plugin: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """A finished run's weights, scored on a dataset's reported images."""

    dataset: str
    title: str
    synthetic: bool
    data_digest: str
    data_departures: list[str]
    images: int
    qwk: float
    f1: float
    ended: float


def save_arrays(path: Path, arrays: NDArray[Any] | Mapping[str, Any]) -> None:
    """One array as `.npy`, or several as `.npz`."""
    buffer = io.BytesIO()  # when numpy writes to a file itself, its errors do not say that the disk is full
    if isinstance(arrays, Mapping):
        np.savez(buffer, **arrays)
    else:
        np.save(buffer, arrays)
    write_bytes(path, buffer.getbuffer())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_id = path.name
        self.spec_file = path / "spec.json"
        self.job_file = path / "job.json"
        self.environment_file = path / "environment.json"
        self.history_file = path / "history.json"
        self.fits_file = path / "fits.json"
        self.chosen_file = path / "chosen.json"
        self.failure_file = path / "failure.json"
        self.result_file = path / "result.json"
        self.predictions_file = path / "predictions.npz"
        self.features_file = path / "features.npy"
        self.weights_file = path / "weights.safetensors"
        self.source_file = path / "method.py.txt"  # a record; nothing in a run folder is ever executed
        self.log_file = path / "log.txt"
        self.evaluations_file = path / "evaluations.json"
        self.slurm_file = path / "slurm.json"
        self.work = path / "work"
        self.activity_file = self.work / "activity.json"
        self.short_of_memory_file = self.work / "short-of-memory"
        self.lock = FileLock(path / ".lock")

    @cached_property
    def spec(self) -> RunSpec:
        stored = self.read(self.spec_file)
        if stored["format"] > FORMAT:
            raise InputError(f"{self.path} has format {stored['format']}, from a newer drbench. Upgrade to read it.")
        return RunSpec.from_dict(stored["spec"])

    @property
    def weights_files(self) -> list[Path]:
        """One for each split."""
        splits = self.spec.description.splits
        return [self.weights_file] if splits == 1 else [self.path / f"weights-{n}.safetensors" for n in range(splits)]

    def job(self) -> Job:
        return Job(**self.read(self.job_file))

    def enqueue(self, spec: RunSpec, job: Job, source: str | None = None) -> None:
        if source is not None:
            write_text(self.source_file, source)
        write_json(self.job_file, asdict(job))
        write_json(self.spec_file, {"format": FORMAT, "spec": asdict(spec)})
        self.failure_file.unlink(missing_ok=True)

    def is_done(self) -> bool:
        return self.result_file.exists()

    def state(self) -> State:
        if not self.is_done() and self.work.exists() and self.is_locked():
            return State.RUNNING
        if self.is_done():  # asked again, since the worker may have finished in between
            return State.DONE
        if self.failure_file.exists():
            return State.FAILED
        return State.INTERRUPTED if self.work.exists() else State.QUEUED

    def history(self) -> list[Epoch]:
        return [Epoch(**row) for row in self.read(self.history_file) or []]

    def write_history(self, history: Sequence[Epoch]) -> None:
        write_json(self.history_file, [asdict(epoch) for epoch in history])

    def fits(self) -> list[Fit]:
        """Those that have ended. Format 1 lists none."""
        return [Fit(**row) for row in self.read(self.fits_file) or []]

    def diverged_fits(self) -> int:
        return sum(bool(fit.divergence) for fit in self.fits())

    def write_fits(self, fits: Sequence[Fit]) -> None:
        write_json(self.fits_file, [vars(fit) for fit in fits])

    def chosen(self, rule: Rule = Rule.PAPER) -> Chosen:
        """Of a finished run."""
        return self.chosen_by_rule()[rule]

    def chosen_by_rule(self) -> dict[Rule, Chosen]:
        if self.spec.fit_count == 1:
            history = self.history()
            epochs = {rule: chosen_epoch(history, rule) for rule in Rule}
            return {rule: Chosen([epoch.epoch], epoch.metrics) for rule, epoch in epochs.items()}
        if (stored := self.read(self.chosen_file)) is None:
            raise InputError(
                f"{self.chosen_file} is missing. Restore it, or delete {self.path} to train the run again."
            )
        return {Rule(rule): Chosen(**chosen) for rule, chosen in stored.items()}

    def predictions(self, *names: str) -> dict[str, NDArray[Any]] | None:
        """Those of the named arrays that it has, or all. None if the file is missing or damaged."""
        try:
            with np.load(self.predictions_file) as stored:
                return {name: stored[name] for name in names or stored if name in stored}
        except (EOFError, OSError, ValueError, zipfile.BadZipFile):
            return None

    def reported_images(self) -> int:
        """0 if the predictions are not here."""
        return len((self.predictions("truth") or {}).get("truth", ()))

    def write_chosen(self, by_rule: Mapping[Rule, Chosen]) -> None:
        write_json(self.chosen_file, {rule: asdict(chosen) for rule, chosen in by_rule.items()})

    def note_environment(self, facts: Mapping[str, object]) -> None:
        known = self.read(self.environment_file) or {}
        if not facts.items() <= known.items():
            write_json(self.environment_file, {**known, **facts})

    def evaluations(self) -> list[Evaluation]:
        return [Evaluation(**row) for row in self.read(self.evaluations_file) or []]

    def add_evaluation(self, new: Evaluation) -> None:
        """It replaces an earlier one on a dataset of that name."""
        with self.lock:
            kept = [each for each in self.evaluations() if each.dataset != new.dataset]
            write_json(self.evaluations_file, [asdict(each) for each in (*kept, new)])

    def activity(self) -> Activity | None:
        try:
            return Activity(**json.loads(self.activity_file.read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def failure(self) -> str | None:
        return (self.read(self.failure_file) or {}).get("cause")

    def fail(self, cause: str) -> None:
        with suppress(OSError):  # a full disk must not hide the cause that it was to record
            write_json(self.failure_file, {"cause": cause, "time": time.time()})

    def tidy(self) -> None:
        """Remove what only an unfinished run needs."""
        if self.is_done():
            shutil.rmtree(self.work, ignore_errors=True)

    def read(self, file: Path) -> Any:
        """The content of one of the folder's JSON files, or None if it has not been written."""
        try:
            return json.loads(file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise InputError(f"{file} is damaged. Restore it, or delete {self.path} to train the run again.") from None

    def is_locked(self) -> bool:
        try:
            with FileLock(self.lock.lock_file, blocking=False):
                return False
        except Timeout:
            return True


@dataclass(frozen=True)
class Store:
    """A results folder."""

    path: Path

    def folder(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / "runs" / run_id)

    def folders(self) -> list[RunFolder]:
        found = [RunFolder(spec.parent) for spec in (self.path / "runs").glob("*/spec.json")]
        return sorted(
            found, key=lambda folder: (folder.spec.profile, folder.spec.dataset, folder.spec.label, folder.run_id)
        )

    def find(self, prefix: str) -> RunFolder:
        """The run whose id begins so."""
        prefix = prefix.strip().lower()
        paths = sorted(spec.parent for spec in (self.path / "runs").glob("*/spec.json"))
        found = [RunFolder(path) for path in paths if prefix and path.name.startswith(prefix)]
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
