"""A run folder: the truth that MLflow and the report are rebuilt from. docs/architecture.md gives the format."""

import io
import json
import shutil
import time
import uuid
import zipfile
from collections.abc import Mapping, Sequence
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
from drbench.fits import Chosen, Epoch, Fit, chosen_epoch
from drbench.selection import Rule
from drbench.spec import RunSpec
from drbench_datasets.files import write_bytes, write_json, write_text

FORMAT = 2
COSTS = ("seconds", "trained_parameters", "peak_memory")


def fewest_swept(*requests: list[str] | None) -> list[str] | None:
    """Of the sweeps that one run was asked for in. A run that was once asked for as a row stays one."""
    return min((keys for keys in requests if keys is not None), key=len, default=None)


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    DONE = "done"
    DAMAGED = "damaged"


class NewerFormat(InputError):
    """A folder that this release must not touch."""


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
    user_commit: str = ""
    """Of the repository that holds the plugin, or in which the command was given."""
    compile: str = "auto"
    deterministic: bool = False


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
        self.summary_file = path / "summary.json"
        self.packed_file = path / "packed.json"
        self.asked_file = path / "asked.json"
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
        try:
            if stored["format"] <= FORMAT:
                return RunSpec.from_dict(stored["spec"])
        except InputError as error:
            raise InputError(f"{self.spec_file} cannot be read: {error}.") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._damaged(self.spec_file) from None
        raise NewerFormat(f"{self.path} has format {stored['format']}, from a newer drbench. Upgrade to read it.")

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
        write_json(self.spec_file, {"format": FORMAT, "spec": spec.to_dict()})
        self.failure_file.unlink(missing_ok=True)

    def unpack(self, spec: RunSpec, summary: str, metrics: Mapping[str, float]) -> None:
        """Become a finished run that has only its summary. The folder appears whole or not at all."""
        scratch = RunFolder(self.path.with_name(f".unpacking-{uuid.uuid4().hex[:8]}"))
        write_text(scratch.packed_file, summary)
        write_json(scratch.result_file, {key: metrics[key] for key in COSTS}, durable=False)
        write_json(scratch.spec_file, {"format": FORMAT, "spec": spec.to_dict()}, durable=False)
        scratch.path.rename(self.path)

    def is_unpacked(self) -> bool:
        return self.packed_file.exists()

    def swept(self) -> list[str] | None:
        """The settings whose sweep it was asked for; none if it was asked for as a row. None if it is not recorded."""
        with suppress(InputError, KeyError, TypeError):
            return list(self.read(self.asked_file)["swept"])
        return None

    def note_swept(self, keys: Sequence[str]) -> None:
        earlier = self.swept()
        if fewest_swept(earlier, list(keys)) != earlier:
            write_json(self.asked_file, {"swept": list(keys)}, durable=False)

    def is_done(self) -> bool:
        return self.result_file.exists()

    def damage(self) -> str | None:
        """What keeps a finished run from being reported, with the remedy."""
        if not self.is_done():
            return None
        try:
            if not all(key in (self.read(self.result_file) or ()) for key in COSTS):
                raise self._damaged(self.result_file)
            if self.spec and self.is_unpacked():
                self.read(self.packed_file)
            elif not self.read(self.history_file):
                raise self._damaged(self.history_file)
            elif self.spec.fit_count > 1 and not self.read(self.chosen_file):
                raise self._damaged(self.chosen_file)
            self.read(self.fits_file)
        except InputError as error:
            return str(error)
        return None

    def state(self) -> State:
        if not self.is_done() and self.work.exists() and self.is_locked():
            return State.RUNNING
        if self.is_done():  # asked again, since the worker may have finished in between
            return State.DAMAGED if self.damage() else State.DONE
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
            raise self._damaged(self.chosen_file)
        return {Rule(rule): Chosen(**chosen) for rule, chosen in stored.items()}

    def predictions(self, *names: str) -> dict[str, NDArray[Any]] | None:
        """Those of the named arrays that it has, or all. None if the file is missing or damaged."""
        try:
            with np.load(self.predictions_file) as stored:
                return {name: stored[name] for name in names or stored if name in stored}
        except (EOFError, OSError, ValueError, zipfile.BadZipFile):
            return None

    def write_chosen(self, by_rule: Mapping[Rule, Chosen]) -> None:
        write_json(self.chosen_file, {rule: asdict(chosen) for rule, chosen in by_rule.items()})

    def note_environment(self, facts: Mapping[str, object]) -> None:
        """If a run resumes on another device or with other code, what it began with is kept as `earlier.KEY`."""
        known = self.environment()
        if facts.items() <= known.items():
            return
        has_progress = self.fits_file.exists() or (self.work / "resume.pt").exists()
        for key in [key for key in known if has_progress and facts.get(key, known[key]) != known[key]]:
            if (
                key in ("device", "number_type", "deterministic")
                or key.endswith("git_commit")
                or key.startswith("version.")
            ):
                known[f"earlier.{key}"] = "; ".join(filter(None, [known.get(f"earlier.{key}"), str(known[key])]))
        write_json(self.environment_file, {**known, **facts})

    def evaluations(self) -> list[Evaluation]:
        try:
            return [Evaluation(**row) for row in self.read(self.evaluations_file) or []]
        except (InputError, TypeError):
            raise InputError(f"{self.evaluations_file} is damaged. Delete it, and give `bench eval` again.") from None

    def environment(self) -> dict[str, Any]:
        """Empty if it is damaged, since no result depends on it."""
        with suppress(InputError):
            return self.read(self.environment_file) or {}
        return {}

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

    def failed_by_itself(self) -> bool:
        """Whether its failure is known to be none of the device's."""
        return bool((self.read(self.failure_file) or {}).get("by_itself"))

    def fail(self, cause: str, *, by_itself: bool = False) -> None:
        with suppress(OSError):  # a full disk must not hide the cause that it was to record
            write_json(self.failure_file, {"cause": cause, "time": time.time(), "by_itself": by_itself})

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
            raise self._damaged(file) from None

    def is_locked(self) -> bool:
        try:
            with FileLock(self.lock.lock_file, blocking=False):
                return False
        except Timeout:
            return True
        except OSError:  # nobody trains in a folder that is read-only
            return False

    def _damaged(self, file: Path) -> InputError:
        fault = "damaged" if file.exists() else "missing"
        return InputError(f"{file} is {fault}. Restore it, or let `bench run` train the run again.")
