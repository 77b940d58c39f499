"""Mirrors run folders into MLflow, and reads finished runs back from it."""

import json
import logging
import os
import re
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

# MLflow reads these as it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the default waits minutes for a server that is down
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from drbench.errors import InputError
from drbench.fits import DEFAULT, SELECT, Epoch
from drbench.selection import Rule
from drbench.settings import show
from drbench.spec import RunSpec
from drbench.store import Evaluation, RunFolder, State, Store
from drbench_datasets.files import digest_of

logging.getLogger("mlflow").setLevel(logging.WARNING)

EXPERIMENT = "drbench"

_RUN_ID = "drbench.run_id"
_SPEC = "drbench.spec"
_STATE = "drbench.state"
_EVALUATION = "drbench.evaluation."
_EPOCHS = "drbench.epochs"
_FIRST_EPOCH_ENDED = "drbench.first_epoch_ended"
_LAYOUT = "drbench.layout"
_LAYOUT_VERSION = "2"  # raise it when a finished run logs more, so that runs that were mirrored before gain it
_STATUS = {State.RUNNING: "RUNNING", State.INTERRUPTED: "KILLED", State.FAILED: "FAILED", State.DONE: "FINISHED"}


@dataclass(frozen=True)
class FinishedRun:
    run_id: str
    spec: RunSpec
    metrics: dict[str, float]
    ended: float
    environment: dict[str, str]
    mlflow_id: str

    @classmethod
    def of(cls, folder: RunFolder) -> "FinishedRun":
        """Straight from the folder, and so without an id in MLflow."""
        environment = {key: str(value) for key, value in (folder.read(folder.environment_file) or {}).items()}
        return cls(folder.run_id, folder.spec, _final_values(folder), folder.history()[-1].ended, environment, "")

    @property
    def evaluations(self) -> list[Evaluation]:
        return [Evaluation(**json.loads(text)) for key, text in self.environment.items() if key.startswith(_EVALUATION)]

    def chosen(self, metric: str, rule: Rule) -> float:
        return self.metrics[_chosen_key(metric, rule)]

    @property
    def diverged_fits(self) -> int:
        return int(self.metrics.get("diverged_fits", 0))

    def has(self, metric: str) -> bool:
        return metric in self.metrics


class Tracker:
    """The MLflow store of a results folder: SQLite inside it, unless `MLFLOW_TRACKING_URI` names a server."""

    def __init__(self, store: Store) -> None:
        self.store = store
        database = (store.path / "mlflow.db").resolve()
        local = f"sqlite:///{quote(database.as_posix(), safe='/:')}"
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or local
        self.is_local = self.uri == local
        # Processes that create the database or the experiment at the same time crash.
        self._lock = FileLock(store.path / ".mlflow.lock")
        with self._lock:
            unfinished = store.path / ".mlflow.creating"  # MLflow cannot open a database that it has half created
            if self.is_local:
                _set_aside_if_damaged(database)
                if unfinished.exists() or not (database.exists() and database.stat().st_size):
                    unfinished.touch()
                    for path in (database, database.with_name(f"{database.name}-journal")):
                        path.unlink(missing_ok=True)
            try:
                self._client = MlflowClient(self.uri)
                self._experiment = self._open_experiment()
            except MlflowException as error:
                remedy = f"Delete {database} to rebuild it" if self.is_local else "Check or unset MLFLOW_TRACKING_URI"
                raise InputError(f"MLflow cannot be opened: {error.message.splitlines()[0][:300]}. {remedy}.") from None
            if self.is_local:
                unfinished.unlink(missing_ok=True)

    def sync_all(self) -> None:
        """Make MLflow agree with the folders. Doing so twice changes nothing."""
        with self._lock:
            mirrors = {run.data.tags[_RUN_ID]: run for run in self._search()}
            for folder in self.store.folders():
                self._mirror(folder, mirrors.pop(folder.run_id, None))
            if self.is_local:  # a server also holds the runs of other people's folders
                for orphan in mirrors.values():
                    self._client.delete_run(orphan.info.run_id)

    def sync(self, folders: Iterable[RunFolder]) -> None:
        with self._lock:
            for folder in folders:
                self._mirror(folder, self._find(folder))

    def finished_runs(self) -> list[FinishedRun]:
        found = {}
        for run in self._search(f"tags.`{_STATE}` = '{State.DONE}'"):
            run_id, spec = run.data.tags[_RUN_ID], RunSpec.from_dict(json.loads(run.data.tags[_SPEC]))
            tags = {key: value for key, value in run.data.tags.items() if key != _SPEC}
            found[run_id] = FinishedRun(run_id, spec, run.data.metrics, run.info.end_time / 1000, tags, run.info.run_id)
        return [found[run_id] for run_id in sorted(found)]

    def curve(self, run: FinishedRun, key: str) -> list[float]:
        points = {point.step: point.value for point in self._client.get_metric_history(run.mlflow_id, key)}
        return [points[epoch] for epoch in sorted(points)]

    def become_ui(self, host: str, port: int) -> NoReturn:
        """Replace this process with MLflow's server."""
        options = {"backend-store-uri": self.uri, "host": host, "port": port, "workers": 1}
        options["artifacts-destination"] = (self.store.path / "artifacts").resolve().as_uri()
        command = [
            sys.executable,
            "-P",
            "-m",
            "mlflow",
            "server",
            *(f"--{key}={value}" for key, value in options.items()),
        ]
        # Job execution starts a pool of processes for features that have nothing to do with training runs.
        os.execve(sys.executable, command, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **os.environ})

    def ui_path(self) -> str:
        return f"/#/experiments/{self._experiment}/runs?workflowType=machine_learning"

    def _open_experiment(self) -> str:
        experiment = self._client.get_experiment_by_name(EXPERIMENT)
        if experiment is None:
            # MLflow's default is an absolute path, which would go stale when the results folder moves.
            location = f"mlflow-artifacts:/{EXPERIMENT}" if self.is_local else None
            return self._client.create_experiment(
                EXPERIMENT, location, {"mlflow.experimentKind": "custom_model_development"}
            )
        if experiment.lifecycle_stage == "deleted":
            self._client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _search(self, condition: str = f"tags.`{_RUN_ID}` != ''") -> Iterator[Run]:
        token = None
        while True:
            page = self._client.search_runs([self._experiment], condition, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _mirror(self, folder: RunFolder, run: Run | None) -> None:
        self._mirror_training(folder, run)
        if folder.evaluations_file.exists() and (run := self._find(folder)):
            self._mirror_evaluations(folder.evaluations(), run)

    def _mirror_evaluations(self, evaluations: Sequence[Evaluation], run: Run) -> None:
        for each in evaluations:
            tag = RunTag(_EVALUATION + digest_of(each.dataset)[:8], json.dumps(asdict(each)))
            if run.data.tags.get(tag.key) != tag.value:
                figures = {f"eval_{each.dataset}_qwk": each.qwk, f"eval_{each.dataset}_f1": each.f1}
                metrics = [Metric(_legal(key), value, _milliseconds(each.ended), 0) for key, value in figures.items()]
                self._client.log_batch(run.info.run_id, metrics, tags=[tag])

    def _find(self, folder: RunFolder) -> Run | None:
        return next(self._search(f"tags.`{_RUN_ID}` = '{folder.spec.run_id}'"), None)

    def _mirror_training(self, folder: RunFolder, run: Run | None) -> None:
        state = folder.state()
        tags = run.data.tags if run else {}
        if run and state is State.QUEUED and self.is_local:  # its folder was deleted, and it is planned afresh
            self._client.delete_run(run.info.run_id)
        if state is State.QUEUED:
            return
        history = folder.history()
        progress = {
            _STATE: str(state),
            _EPOCHS: str(len(history)),
            _FIRST_EPOCH_ENDED: str(history[0].ended) if history else "",
            _LAYOUT: _LAYOUT_VERSION,
        }
        if progress.items() <= tags.items():
            return
        is_same_training = state is State.DONE and tags.get(_FIRST_EPOCH_ENDED) == progress[_FIRST_EPOCH_ENDED]
        if tags.get(_STATE) == State.DONE and not self.is_local and not is_same_training:
            return  # somebody else has finished it
        logged = int(tags.get(_EPOCHS, 0))
        if run and logged and (logged > len(history) or tags[_FIRST_EPOCH_ENDED] != progress[_FIRST_EPOCH_ENDED]):
            self._client.delete_run(run.info.run_id)  # the folder started over
            run, logged = None, 0
        mlflow_id = (run or self._create(folder, history)).info.run_id

        # An epoch's rows carry its own time, and MLflow drops exact repeats: an interrupted sync adds none twice.
        metrics = [metric for epoch in history[logged:] for metric in _epoch_metrics(epoch)]
        if state is State.DONE:
            ended = _milliseconds(history[-1].ended)
            metrics += [Metric(key, value, ended, 0) for key, value in _final_values(folder).items()]
        facts = {**(folder.read(folder.environment_file) or {}), "failure": (folder.failure() or "")[:1000]}
        if "git_commit" in facts:
            facts["mlflow.source.git.commit"] = facts["git_commit"].removesuffix("-dirty")
        changed = [RunTag(key, str(value)) for key, value in facts.items() if str(value) != tags.get(key, "")]
        self._client.log_batch(mlflow_id, metrics, _params(folder.spec), changed)
        if state is State.RUNNING:
            self._client.update_run(mlflow_id, _STATUS[state])
        else:
            self._client.set_terminated(
                mlflow_id, _STATUS[state], _milliseconds(history[-1].ended) if history else None
            )
        self._client.log_batch(mlflow_id, tags=[RunTag(key, value) for key, value in progress.items()])

    def _create(self, folder: RunFolder, history: Sequence[Epoch]) -> Run:
        started = _milliseconds(history[0].ended - history[0].seconds) if history else None
        tags = {_RUN_ID: folder.run_id, _SPEC: json.dumps(asdict(folder.spec))}
        run = self._client.create_run(self._experiment, started, tags, folder.spec.label)
        dataset = Dataset(folder.spec.dataset, folder.spec.data_digest[:16], "local", "{}")
        self._client.log_inputs(run.info.run_id, [DatasetInput(dataset, [])])
        return run


def synced_runs(store: Store) -> tuple[Tracker, list[FinishedRun]]:
    """Raises `InputError` unless a run has finished."""
    store.require_runs()
    tracker = Tracker(store)
    tracker.sync_all()
    if runs := tracker.finished_runs():
        return tracker, runs
    raise InputError(f"No run in {store.path} has finished yet. `bench status` shows how far they are.")


def _set_aside_if_damaged(database: Path) -> None:
    """The next sync rebuilds it from the folders."""
    try:
        with closing(sqlite3.connect(database)) as connection:
            # This fails if the file is shorter than its header says.
            connection.execute("SELECT count(*) FROM sqlite_master")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise InputError(f"{database} cannot be opened ({error}). Check its permissions.") from None
        database.replace(database.with_name("mlflow.damaged.db"))


def _params(spec: RunSpec) -> list[Param]:
    values = {
        **spec.description.settings,
        **{key: getattr(spec, key) for key in ("method", "backbone", "dataset", "seed", "profile", "protocol")},
        **{key: getattr(spec, key) for key in ("method_version", "pipeline_version", "data_digest")},
        "synthetic": spec.description.synthetic,
    }
    if spec.tune:  # what is drawn has no one value
        values = {"tune": spec.tune, **values, **{axis.key: "tuned" for axis in spec.search_space}}
    return [Param(_legal(key), show(value)) for key, value in values.items()]


def _epoch_metrics(epoch: Epoch) -> list[Metric]:
    values = {
        "train_loss": sum(epoch.losses.values()),
        **{f"train_loss_{term}": value for term, value in epoch.losses.items()},
        **{f"val_{name}": value for name, value in epoch.metrics.items()},
    }
    return [Metric(_legal(key), value, _milliseconds(epoch.ended), epoch.epoch) for key, value in values.items()]


def _final_values(folder: RunFolder) -> dict[str, float]:
    """Under keys of their own, since MLflow shows a curve's last value and not its best."""
    values = {**folder.read(folder.result_file), "diverged_fits": folder.diverged_fits()}
    if images := folder.reported_images():
        values["reported_images"] = images
    names = [prefix + metric for prefix in ("", SELECT, DEFAULT) for metric in ("qwk", "f1")]
    for rule, chosen in folder.chosen_by_rule().items():
        figures = {"epoch": chosen.epoch, **{name: chosen.metrics[name] for name in names if name in chosen.metrics}}
        values |= {_chosen_key(name, rule): value for name, value in figures.items()}
    return values


def _chosen_key(metric: str, rule: Rule) -> str:
    return metric if rule is Rule.PAPER else f"{metric}_{rule}"


def _legal(key: str) -> str:
    return re.sub(r"[^\w-]", "_", key)[:200]


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
