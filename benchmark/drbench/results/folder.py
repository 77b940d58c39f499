"""A run folder: the truth that MLflow and the report are rebuilt from. docs/architecture.md gives the format."""

import io
import json
import shutil
import time
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from drbench.core.fits import COSTS, Chosen, Epoch, Evaluation, Fit, Rule, latest_evaluations
from drbench.core.spec import RunSpec
from drbench.errors import InputError
from drbench.results import migrate
from drbench.results.migrate import FORMAT
from drbench_datasets.files import scratch_beside, write_bytes, write_json, write_text

if TYPE_CHECKING:
    from drbench.results.summary import Summary

Record = TypeVar("Record")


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
    helpers: list[str] = field(default_factory=list)
    """The local files that the plugin imports."""
    user_commit: str = ""
    """The commit of the repository that holds the plugin, or in which the command was given."""
    compile: str = "auto"
    deterministic: bool = False


def save_arrays(path: Path, arrays: NDArray[Any] | Mapping[str, Any]) -> None:
    """One array as `.npy`, or several as `.npz`."""
    buffer = io.BytesIO()  # when numpy writes to a file itself, its errors do not say that the disk is full
    if isinstance(arrays, Mapping):
        np.savez(buffer, **arrays)
    else:
        np.save(buffer, arrays)
    write_bytes(path, buffer.getbuffer())


def load_arrays(path: Path, names: Sequence[str] = ()) -> dict[str, NDArray[Any]] | None:
    try:
        with np.load(path) as stored:
            return {name: stored[name] for name in names or stored if name in stored}
    except (EOFError, OSError, ValueError, zipfile.BadZipFile, zlib.error):
        return None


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
        self.packed_predictions_file = path / "packed.npz"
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
                return RunSpec.from_dict(migrate.folder_spec(stored, self.path))
        except InputError as error:
            raise InputError(f"{self.spec_file} cannot be read: {error}.") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._damaged(self.spec_file) from None
        raise NewerFormat(f"{self.path} has format {stored['format']}, from a newer drbench. Upgrade to read it.")

    @property
    def weights_files(self) -> list[Path]:
        """The file of each split's chosen weights."""
        splits = self.spec.description.splits
        return [self.weights_file] if splits == 1 else [self.path / f"weights-{n}.safetensors" for n in range(splits)]

    def job(self) -> Job:
        return Job(**self.read(self.job_file))

    def enqueue(self, spec: RunSpec, job: Job, source: str | None = None) -> None:
        """`source` is the text of the run's plugin, of which the folder keeps a copy, as of its helpers."""
        if source is not None:
            write_text(self.source_file, source)
        for number, helper in enumerate(map(Path, job.helpers), 1):
            write_bytes(self.path / f"helper-{number}-{helper.name}.txt", helper.read_bytes())
        write_json(self.job_file, asdict(job))
        write_json(self.spec_file, {"format": FORMAT, "spec": spec.to_dict()})
        self.failure_file.unlink(missing_ok=True)

    def unpack(self, run: "Summary") -> None:
        """Become a finished run that has only its summary. The folder appears whole or not at all."""
        scratch = RunFolder(scratch_beside(self.path))
        write_text(scratch.packed_file, run.to_text())
        write_json(scratch.result_file, {key: run.metrics[key] for key in COSTS}, durable=False)
        write_json(scratch.spec_file, {"format": FORMAT, "spec": run.spec.to_dict()}, durable=False)
        scratch.path.rename(self.path)

    def packed_summary(self) -> "Summary":
        from drbench.results.summary import Summary  # needs pydantic, which training does without

        return Summary.from_text(self.packed_file.read_bytes(), self.packed_file)

    def is_unpacked(self) -> bool:
        return self.packed_file.exists()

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
                self.packed_summary()
            elif not (self.history() and self.chosen_by_rule()):
                raise self._damaged(self.history_file)
            self.fits()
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
        return self._records(Epoch, self.history_file)

    def write_history(self, history: Sequence[Epoch]) -> None:
        write_json(self.history_file, [asdict(epoch) for epoch in history])

    def fits(self) -> list[Fit]:
        """The fits that have ended."""
        if self.fits_file.exists() or not self.is_done():
            return self._records(Fit, self.fits_file)
        return [Fit(**row) for row in migrate.implied_fits(self._format(), self.read(self.result_file))]

    def diverged_fits(self) -> int:
        return sum(bool(fit.divergence) for fit in self.fits())

    def write_fits(self, fits: Sequence[Fit]) -> None:
        write_json(self.fits_file, [vars(fit) for fit in fits])

    def chosen(self, rule: Rule = Rule.PAPER) -> Chosen:
        """A finished run's epochs and metrics under a rule."""
        return self.chosen_by_rule()[rule]

    def chosen_by_rule(self) -> dict[Rule, Chosen]:
        try:
            stored = self.read(self.chosen_file) or migrate.implied_chosen(self._format(), self.spec, self.history)
            return {rule: Chosen(**(stored or {})[rule]) for rule in Rule}
        except (KeyError, TypeError):
            raise self._damaged(self.chosen_file) from None

    def predictions(self, *names: str) -> dict[str, NDArray[Any]] | None:
        """Those of the named arrays that it has, or all. None if the file is missing or damaged."""
        return load_arrays(self.predictions_file, names)

    def records_seen(self) -> bool:
        """Whether its predictions say which test images have a copy or their patient among its other images."""
        return bool(self.predictions("seen"))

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
            return self._records(Evaluation, self.evaluations_file)
        except InputError:
            raise InputError(f"{self.evaluations_file} is damaged. Delete it, and give `bench eval` again.") from None

    def environment(self) -> dict[str, Any]:
        """Empty if it is damaged, since no result depends on it."""
        with suppress(InputError):
            return self.read(self.environment_file) or {}
        return {}

    def add_evaluations(self, *new: Evaluation) -> None:
        with self.lock:
            kept = latest_evaluations([*self.evaluations(), *new])
            write_json(self.evaluations_file, [asdict(each) for each in kept])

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
        except (RecursionError, ValueError):
            raise self._damaged(file) from None

    def is_locked(self) -> bool:
        try:
            with FileLock(self.lock.lock_file, blocking=False):
                return False
        except Timeout:
            return True
        except OSError:  # nobody trains in a folder that is read-only
            return False

    def _format(self) -> int:
        return int(self.read(self.spec_file)["format"])

    def _records(self, kind: type[Record], file: Path) -> list[Record]:
        try:
            return [kind(**row) for row in self.read(file) or []]
        except TypeError:
            raise self._damaged(file) from None

    def _damaged(self, file: Path) -> InputError:
        fault = "damaged" if file.exists() else "missing"
        return InputError(f"{file} is {fault}. Restore it, or let `bench run` train the run again.")
