"""Mirrors run folders into MLflow, and reads finished runs back from a server, all through MLflow's client."""

import json
import os
import shutil
import sqlite3
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from drbench.core.fits import Epoch
from drbench.core.system import cache_folder, tracking_server
from drbench.core.wording import Tell
from drbench.errors import InputError
from drbench.results import migrate
from drbench.results.folder import RunFolder, State
from drbench.results.loading import load_summary
from drbench.results.store import Request, Store
from drbench.results.summary import Summary, public_environment, public_spec
from drbench.tracking import entities
from drbench_datasets.files import digest_of, write_bytes

EXPERIMENT = "drbench"
_RUN_ID = "drbench.run_id"
_SPEC = "drbench.spec"
_STATE = "drbench.state"
_EPOCHS = "drbench.logged_epochs"
_FIRST_EPOCH_ENDED = "drbench.first_epoch_ended"
_SUMMARY = "drbench.summary"
"""The digest of the summary that was logged."""
_OWNER = "drbench.results_folder"
_STATUS = {State.RUNNING: "RUNNING", State.INTERRUPTED: "KILLED", State.FAILED: "FAILED", State.DONE: "FINISHED"}


def server_summaries(store: Store, warn: Tell) -> dict[str, Summary]:
    """The finished runs on the server of `MLFLOW_TRACKING_URI`, by their ids in MLflow. It writes nothing there."""
    if (uri := tracking_server()) == _local_uri(store):
        return {}
    try:
        client, found = MlflowClient(uri), {}
        if not (experiment := client.get_experiment_by_name(EXPERIMENT)):
            return {}
        runs = _search(client, experiment.experiment_id, f"tags.`{_STATE}` = '{State.DONE}'")
    except MlflowException as error:
        raise _unreachable(error, "Check or unset MLFLOW_TRACKING_URI") from None
    for run in runs:
        try:
            found[run.info.run_id] = _summary_of(client, run)
        except InputError as error:
            warn(f"MLflow's run {run.info.run_name} is left out: {error}")
    return found


class Tracker:
    """The MLflow store of a results folder: SQLite inside it, unless `MLFLOW_TRACKING_URI` names a server."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.uri = tracking_server() or _local_uri(store)
        self.is_local = self.uri == _local_uri(store)
        self._owner = "" if self.is_local else _name_of(store)
        # Processes that create the database or the experiment at the same time crash.
        is_writable = self.is_local or os.access(store.path, os.W_OK)
        self._lock = FileLock((store.path if is_writable else cache_folder()) / ".mlflow.lock")
        with self._lock, _whole_database(store) if self.is_local else nullcontext():
            try:
                self._client = MlflowClient(self.uri)
                self.experiment = self._open_experiment()
            except MlflowException as error:
                remedy = f"Delete {store.path / 'mlflow.db'} to rebuild it"
                raise _unreachable(error, remedy if self.is_local else "Check or unset MLFLOW_TRACKING_URI") from None

    def sync(self, folders: Sequence[RunFolder] | None = None, asked: Collection[str] = ()) -> None:
        """Make MLflow agree with these folders, or with all. Doing so twice changes nothing.

        A run that somebody deleted on a server is logged again only if its id is among those just `asked` for.
        """
        with self._lock:
            requests, mirrors = self.store.requests(), defaultdict(list)
            conditions = ["!= ''"] if folders is None else [f"= '{folder.run_id}'" for folder in folders]
            for condition in conditions:
                for run in _search(self._client, self.experiment, f"tags.`{_RUN_ID}` {condition}", ViewType.ALL):
                    if _is_active(run) or not (self.is_local or run.data.tags[_RUN_ID] in asked):
                        mirrors[run.data.tags[_RUN_ID]].append(run)
            for folder in self.store.folders() if folders is None else folders:
                self._mirror(folder, mirrors.pop(folder.run_id, []), requests)
            for run_id, runs in mirrors.items() if self.is_local else ():  # a server also holds other people's runs
                for orphan in () if self.store.folder(run_id).path.exists() else runs:
                    self._delete(orphan)

    def _open_experiment(self) -> str:
        experiment = self._client.get_experiment_by_name(EXPERIMENT)
        if experiment is None:
            # MLflow's default is an absolute path, which would go stale when the results folder moves.
            location = f"mlflow-artifacts:/{EXPERIMENT}" if self.is_local else None
            tags = {"mlflow.experimentKind": "custom_model_development"}
            try:
                return self._client.create_experiment(EXPERIMENT, location, tags)
            except MlflowException:  # another user of the server may have been quicker
                if not (experiment := self._client.get_experiment_by_name(EXPERIMENT)):
                    raise
        if experiment.lifecycle_stage == "deleted":
            # That restores every run in it too, and MLflow does not say which had been deleted one by one.
            deleted = _search(self._client, experiment.experiment_id, "", ViewType.ALL)
            self._client.restore_experiment(experiment.experiment_id)
            for run in deleted:
                self._delete(run)
        return str(experiment.experiment_id)

    def _delete(self, run: Run) -> None:
        self._client.delete_run(run.info.run_id)
        if self.is_local:
            shutil.rmtree(self._artifacts(run.info.run_id).parent, ignore_errors=True)

    def _mirror(self, folder: RunFolder, candidates: Sequence[Run], requests: Mapping[str, Request]) -> None:
        state = folder.state()
        try:
            summary = load_summary(folder, requests) if state is State.DONE else None
            history = entities.history_of(summary) if summary and folder.is_unpacked() else folder.history()
        except InputError:  # the report and `bench status` name what is damaged
            return
        first_ended = str(summary.first_epoch_ended if summary else history[0].ended if history else "")
        run = self._own(candidates, first_ended)
        tags = run.data.tags if run else {}
        if run and state is State.QUEUED and self.is_local:  # its folder was deleted, and it is planned afresh
            self._delete(run)
        if state in (State.QUEUED, State.DAMAGED) or (run and not _is_active(run)):
            return
        if tags.get(_STATE) == State.DONE and not (summary or self.is_local):
            return  # a server keeps a finished run until another has finished in its place
        progress = {_STATE: str(state), _EPOCHS: str(len(history)), _FIRST_EPOCH_ENDED: first_ended}
        progress |= {"failure": cause[:1000]} if (cause := folder.failure()) else {}
        progress |= {_SUMMARY: digest_of(summary.to_text())[:16]} if summary else {}
        is_same_training = tags.get(_FIRST_EPOCH_ENDED, "") in ("", first_ended)
        if progress.items() <= tags.items() or (run and folder.is_unpacked() and not self._is_ours(run)):
            return
        if run and (int(tags.get(_EPOCHS, 0)) > len(history) or not is_same_training):
            self._delete(run)  # the folder started over
            run = None
        run = run or self._create(folder, history)
        self._log(run, folder, state, history, summary)
        self._tag(run, folder, summary, progress)  # the progress goes last, as the sign of a whole sync

    def _log(self, run: Run, folder: RunFolder, state: State, history: list[Epoch], summary: Summary | None) -> None:
        mlflow_id, new = run.info.run_id, history[int(run.data.tags.get(_EPOCHS, 0)) :]
        # An epoch's rows carry its own time, and MLflow drops exact repeats: an interrupted sync adds none twice.
        metrics = [metric for epoch in new for metric in entities.epoch_metrics(epoch)]
        self._client.log_batch(mlflow_id, metrics + (entities.final_metrics(summary) if summary else []))
        if state is State.RUNNING:
            self._client.update_run(mlflow_id, _STATUS[state])
        else:
            self._log_files(mlflow_id, entities.artifacts_of(folder, summary))
            ended = entities.milliseconds(history[-1].ended) if history else None
            self._client.set_terminated(mlflow_id, _STATUS[state], ended)

    def _tag(self, run: Run, folder: RunFolder, summary: Summary | None, progress: dict[str, str]) -> None:
        facts = {**(summary.environment if summary else {}), **folder.environment(), "failure": ""}
        if "git_commit" in facts:
            facts["mlflow.source.git.commit"] = facts["git_commit"].removesuffix("-dirty")
        changed = {key: str(value) for key, value in facts.items() if str(value) != run.data.tags.get(key, "")}
        tags = [RunTag(*each) for each in (changed | progress).items()]
        self._client.log_batch(run.info.run_id, params=entities.params_of(folder.spec), tags=tags)

    def _own(self, candidates: Sequence[Run], first_ended: str) -> Run | None:
        """The mirror of this very training, even a deleted one, or else of an earlier one in this results folder."""
        same = [run for run in candidates if first_ended and run.data.tags.get(_FIRST_EPOCH_ENDED) == first_ended]
        ours = [run for run in candidates if _is_active(run) and self._is_ours(run)]
        return max(same or ours, key=_is_active, default=None)

    def _is_ours(self, run: Run) -> bool:
        return self.is_local or run.data.tags.get(_OWNER) == self._owner

    def _artifacts(self, mlflow_id: str) -> Path:
        """Where `bench ui` serves the local store's files from. The client could reach that only through a server."""
        return self.store.path / "artifacts" / EXPERIMENT / mlflow_id / "artifacts"

    def _log_files(self, mlflow_id: str, files: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            place = self._artifacts(mlflow_id) if self.is_local else Path(scratch)
            place.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (place / name).write_bytes(content)
            if not self.is_local:
                self._client.log_artifacts(mlflow_id, scratch)

    def _create(self, folder: RunFolder, history: Sequence[Epoch]) -> Run:
        started = entities.milliseconds(history[0].ended - history[0].seconds) if history else None
        tags = {_RUN_ID: folder.run_id, _SPEC: json.dumps(folder.spec.to_dict()), _OWNER: self._owner}
        tags["mlflow.note.content"] = f"drbench run `{folder.run_id}`"  # only now, since users write their own
        run = self._client.create_run(self.experiment, started, tags, entities.name_of(folder.spec))
        dataset = Dataset(folder.spec.dataset, folder.spec.data_digest[:16], "local", "{}")
        self._client.log_inputs(run.info.run_id, [DatasetInput(dataset, [])])
        return run


class Mirror:
    """Keeps MLflow in step while a command works. Its faults never stop that, since the folders hold everything."""

    def __init__(self, store: Store, warn: Tell) -> None:
        self._store = store
        self._warn = warn
        self._tracker: Tracker | None = None
        self._has_warned = False

    def sync(self, folders: Sequence[RunFolder] | None = None, asked: Collection[str] = ()) -> None:
        try:
            earlier, self._tracker = self._tracker, None  # after a fault, start afresh and catch up on everything
            tracker = earlier or Tracker(self._store)
            tracker.sync(folders if earlier else None, asked)
            self._tracker, self._has_warned = tracker, False
        except Exception as error:
            if not self._has_warned:
                cause = str(error).partition("\n")[0]
                self._warn(f"MLflow cannot be updated for now, and will catch up later: {cause}")
            self._has_warned = True


def _local_uri(store: Store) -> str:
    return f"sqlite:///{quote((store.path / 'mlflow.db').resolve().as_posix(), safe='/:')}"


def _unreachable(error: MlflowException, remedy: str) -> InputError:
    return InputError(f"MLflow cannot be opened: {error.message.splitlines()[0][:300]}. {remedy}.")


def _is_active(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == "active")


def _search(client: MlflowClient, experiment: str, condition: str, view: int = ViewType.ACTIVE_ONLY) -> list[Run]:
    page = client.search_runs([experiment], condition, view)
    runs = list(page)
    while page.token:
        runs += (page := client.search_runs([experiment], condition, view, page_token=page.token))
    return runs


def _summary_of(client: MlflowClient, run: Run) -> Summary:
    tags, mlflow_id = run.data.tags, run.info.run_id

    def curve(key: str) -> list[float]:
        points = {point.step: point.value for point in client.get_metric_history(mlflow_id, key)}
        return [points[epoch] for epoch in sorted(points)]

    if _SUMMARY not in tags:
        stored = migrate.summary_from_mlflow(tags, run.data.metrics, run.info.end_time / 1000, curve)
        found = Summary.from_text(json.dumps(stored).encode(), "its record")
        return replace(found, spec=public_spec(found.spec), environment=public_environment(found.environment))
    file = cache_folder() / "summaries" / f"{digest_of([client.tracking_uri, mlflow_id, tags[_SUMMARY]])[:32]}.json"
    if not file.exists():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                write_bytes(file, Path(client.download_artifacts(mlflow_id, entities.SUMMARY, scratch)).read_bytes())
            except (MlflowException, OSError) as error:
                raise InputError(f"its summary cannot be downloaded ({str(error)[:200]}).") from None
    return Summary.from_text(file.read_bytes(), "its summary")


@contextmanager
def _whole_database(store: Store) -> Iterator[None]:
    """MLflow cannot open a database that is damaged, or that it has half created. Then the block starts a new one."""
    database, unfinished = store.path / "mlflow.db", store.path / ".mlflow.creating"
    _set_aside_if_damaged(database)
    if unfinished.exists() or not (database.exists() and database.stat().st_size):
        unfinished.touch()
        shutil.rmtree(store.path / "artifacts" / EXPERIMENT, ignore_errors=True)
        for path in (database, database.with_name(f"{database.name}-journal")):
            path.unlink(missing_ok=True)
    yield
    unfinished.unlink(missing_ok=True)


def _set_aside_if_damaged(database: Path) -> None:
    """The next sync rebuilds it. MLflow's client would retry a damaged file for minutes, so SQLite is asked first."""
    try:
        with closing(sqlite3.connect(database)) as connection:
            if connection.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]:
                return
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise InputError(f"{database} cannot be opened ({error}). Check its permissions.") from None
    database.replace(database.with_name("mlflow.damaged.db"))


def _name_of(store: Store) -> str:
    """A random name, by which a results folder knows its own runs on a server."""
    file = store.path / ".mlflow.name"
    with suppress(OSError):
        if not file.exists():
            file.write_text(uuid.uuid4().hex)
        return file.read_text()
    return uuid.uuid4().hex
