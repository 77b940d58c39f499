"""Mirrors run folders into MLflow, and reads finished runs back from it."""

import json
import logging
import os
import shutil
import sys
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Run, RunTag
from mlflow.exceptions import MlflowException
from sqlalchemy import Engine, event

from drbench.errors import InputError
from drbench.fits import Epoch
from drbench.locations import cache_folder
from drbench.spec import RunSpec
from drbench.store import Evaluation, RunFolder, State, Store
from drbench.summary.anonymity import public_environment, public_spec
from drbench.summary.loading import load_summary
from drbench.summary.record import FinishedRun
from drbench.tracking.artifacts import SUMMARY, artifacts_of
from drbench.tracking.database import NO_WAITING, insert_past_epochs, set_aside_if_damaged
from drbench.tracking.entities import (
    CURVES,
    EVALUATION,
    epoch_metrics,
    evaluation_tags,
    final_metrics,
    history_of,
    milliseconds,
    params_of,
)
from drbench.tracking.ui import become_server
from drbench_datasets.files import atomic, digest_of

logger = logging.getLogger(__name__)

EXPERIMENT = "drbench"

_RUN_ID = "drbench.run_id"
_SPEC = "drbench.spec"
_STATE = "drbench.state"
_EPOCHS = "drbench.epochs"
_FIRST_EPOCH_ENDED = "drbench.first_epoch_ended"
_SUMMARY = "drbench.summary"
"""The digest of the summary that was logged."""
_OWNER = "drbench.results_folder"
_ONE_BATCH = 500
_STATUS = {State.RUNNING: "RUNNING", State.INTERRUPTED: "KILLED", State.FAILED: "FAILED", State.DONE: "FINISHED"}


class Tracker:
    """The MLflow store of a results folder: SQLite inside it, unless `MLFLOW_TRACKING_URI` names a server."""

    def __init__(self, store: Store, *, waits_for_disk: bool = True) -> None:
        self.store = store
        self._waits_for_disk = waits_for_disk
        database = (store.path / "mlflow.db").resolve()
        local = f"sqlite:///{quote(database.as_posix(), safe='/:')}"
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or local
        self.is_local = self.uri == local
        self._owner = "" if self.is_local else _name_of(store)
        # Processes that create the database or the experiment at the same time crash.
        is_writable = self.is_local or os.access(store.path, os.W_OK)
        self._lock = FileLock((store.path if is_writable else cache_folder()) / ".mlflow.lock")
        with self._lock:
            unfinished = store.path / ".mlflow.creating"  # MLflow cannot open a database that it has half created
            if self.is_local:
                set_aside_if_damaged(database)
                if unfinished.exists() or not (database.exists() and database.stat().st_size):
                    unfinished.touch()
                    shutil.rmtree(store.path / "artifacts" / EXPERIMENT, ignore_errors=True)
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
            mirrors = defaultdict(list)
            for run in self._search():
                mirrors[run.data.tags[_RUN_ID]].append(run)
            for folder in reversed(self.store.folders()):  # a report that makes summaries meanwhile starts at the front
                self._mirror(folder, mirrors.pop(folder.run_id, []))
            for run_id, runs in mirrors.items() if self.is_local else ():  # a server also holds other people's runs
                for orphan in () if self.store.folder(run_id).path.exists() else runs:
                    self._delete(orphan)

    def sync(self, folders: Iterable[RunFolder]) -> None:
        with self._lock:
            for folder in folders:
                self._mirror(folder, list(self._search(f"tags.`{_RUN_ID}` = '{folder.spec.run_id}'")))

    def finished_runs(
        self, known: Iterable[FinishedRun] = (), warn: Callable[[str], None] = logger.warning
    ) -> list[FinishedRun]:
        """Every training but the `known` ones. An id that two people trained comes twice."""
        trainings, found = {(run.run_id, str(run.first_epoch_ended)) for run in known}, []
        for run in self._search(f"tags.`{_STATE}` = '{State.DONE}'"):
            if (run.data.tags[_RUN_ID], run.data.tags.get(_FIRST_EPOCH_ENDED)) not in trainings:
                try:
                    found.append(replace(self._summary_of(run), mlflow_id=run.info.run_id))
                except InputError as error:
                    warn(f"MLflow's run {run.info.run_name} is left out: {error}")
        return sorted(found, key=lambda run: run.run_id)

    def curve(self, run: FinishedRun, key: str) -> list[float]:
        points = {point.step: point.value for point in self._client.get_metric_history(run.mlflow_id, key)}
        return [points[epoch] for epoch in sorted(points)]

    def become_ui(self, host: str, port: int) -> NoReturn:
        """Replace this process with MLflow's server."""
        become_server(self.uri, self.store.path / "artifacts", host, port, self.ui_path())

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

    def _summary_of(self, run: Run) -> FinishedRun:
        tags, mlflow_id = run.data.tags, run.info.run_id
        if _SUMMARY in tags:
            return FinishedRun.from_text(self._summary_file(mlflow_id, tags[_SUMMARY]).read_bytes(), "its summary")
        # Format 1 logged no summary, so only the tables of metrics can show it.
        spec, ended = public_spec(RunSpec.from_dict(json.loads(tags[_SPEC]))), run.info.end_time / 1000
        found = FinishedRun(tags[_RUN_ID], spec, run.data.metrics, ended, public_environment(tags), mlflow_id)
        curves = {key: self.curve(found, key) for key in CURVES}
        evaluations = [Evaluation(**json.loads(text)) for key, text in tags.items() if key.startswith(EVALUATION)]
        return replace(
            found, curves={"epoch": [*range(1, len(curves["val_qwk"]) + 1)], **curves}, evaluations=evaluations
        )

    def _summary_file(self, mlflow_id: str, digest: str) -> Path:
        if self.is_local:
            return self._artifacts(mlflow_id) / SUMMARY
        file = cache_folder() / "summaries" / f"{digest_of([self.uri, mlflow_id, digest])[:32]}.json"
        if not file.exists():
            with tempfile.TemporaryDirectory() as scratch, atomic(file, durable=False) as target:
                try:
                    target.write_bytes(Path(self._client.download_artifacts(mlflow_id, SUMMARY, scratch)).read_bytes())
                except (MlflowException, OSError) as error:
                    raise InputError(f"its summary cannot be downloaded ({str(error)[:200]}).") from None
        return file

    def _artifacts(self, mlflow_id: str) -> Path:
        """Where `bench ui` serves the local store's from."""
        return self.store.path / "artifacts" / EXPERIMENT / mlflow_id / "artifacts"

    def _delete(self, run: Run) -> None:
        self._client.delete_run(run.info.run_id)
        if self.is_local:
            shutil.rmtree(self._artifacts(run.info.run_id).parent, ignore_errors=True)

    def _mirror(self, folder: RunFolder, candidates: Sequence[Run]) -> None:
        state = folder.state()
        try:
            summary = load_summary(folder) if state is State.DONE else None
            history = history_of(summary) if summary and folder.is_unpacked() else folder.history()
        except InputError:  # the report and `bench status` name what is damaged
            return
        first_ended = str(summary.first_epoch_ended if summary else history[0].ended if history else "")
        run = self._own(candidates, first_ended)
        tags = run.data.tags if run else {}
        if run and state is State.QUEUED and self.is_local:  # its folder was deleted, and it is planned afresh
            self._delete(run)
        if state in (State.QUEUED, State.DAMAGED) or (
            tags.get(_STATE) == State.DONE and not (summary or self.is_local)
        ):
            return  # a server keeps a finished run until another has finished in its place
        progress = {_STATE: str(state), _EPOCHS: str(len(history)), _FIRST_EPOCH_ENDED: first_ended}
        if summary:
            progress[_SUMMARY] = digest_of(summary.to_text())[:16]
        is_same_training = bool(first_ended) and tags.get(_FIRST_EPOCH_ENDED) == first_ended
        if progress.items() <= tags.items() or (is_same_training and folder.is_unpacked() and not self._is_ours(tags)):
            return
        logged = int(tags.get(_EPOCHS, 0))
        if run and logged and (logged > len(history) or not is_same_training):
            self._delete(run)  # the folder started over
            run, logged, tags = None, 0, {}
        mlflow_id = (run or self._create(folder, history)).info.run_id

        # An epoch's rows carry its own time, and MLflow drops exact repeats: an interrupted sync adds none twice.
        metrics = [metric for epoch in history[logged:] for metric in epoch_metrics(epoch)]
        if self.is_local:
            metrics = insert_past_epochs(self.store.path / "mlflow.db", mlflow_id, metrics, self._waits_for_disk)
        facts = {**folder.environment(), "failure": (folder.failure() or "")[:1000]}
        if summary:
            metrics += final_metrics(summary)
            facts = {**summary.environment, **facts, **evaluation_tags(summary.evaluations)}
            self._log_files(mlflow_id, artifacts_of(folder, summary))
        facts["mlflow.note.content"] = f"drbench run `{folder.run_id}`"
        if "git_commit" in facts:
            facts["mlflow.source.git.commit"] = facts["git_commit"].removesuffix("-dirty")
        changed = [RunTag(key, str(value)) for key, value in facts.items() if str(value) != tags.get(key, "")]
        if state is State.RUNNING:
            self._client.update_run(mlflow_id, _STATUS[state])
        else:
            ended = milliseconds(history[-1].ended) if history else None
            self._client.set_terminated(mlflow_id, _STATUS[state], ended)
        # The progress goes last, as the sign of a whole sync. The client sends a long batch's tags first.
        changed += [RunTag(key, value) for key, value in progress.items()]
        if len(metrics) > _ONE_BATCH or not self.is_local:
            self._client.log_batch(mlflow_id, metrics)
            metrics = []
        self._client.log_batch(mlflow_id, metrics, params_of(folder.spec), changed)

    def _own(self, candidates: Sequence[Run], first_ended: str) -> Run | None:
        """The mirror of this very training, or else of an earlier one in this results folder."""
        same = [run for run in candidates if first_ended and run.data.tags.get(_FIRST_EPOCH_ENDED) == first_ended]
        return next(iter(same or [run for run in candidates if self._is_ours(run.data.tags)]), None)

    def _is_ours(self, tags: dict[str, str]) -> bool:
        return self.is_local or tags.get(_OWNER) == self._owner

    def _log_files(self, mlflow_id: str, files: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            place = self._artifacts(mlflow_id) if self.is_local else Path(scratch)
            place.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (place / name).write_bytes(content)
            if not self.is_local:
                self._client.log_artifacts(mlflow_id, scratch)

    def _create(self, folder: RunFolder, history: Sequence[Epoch]) -> Run:
        started = milliseconds(history[0].ended - history[0].seconds) if history else None
        tags = {_RUN_ID: folder.run_id, _SPEC: json.dumps(folder.spec.to_dict()), _OWNER: self._owner}
        run = self._client.create_run(self._experiment, started, tags, f"{folder.spec.label} · {folder.run_id}")
        dataset = Dataset(folder.spec.dataset, folder.spec.data_digest[:16], "local", "{}")
        self._client.log_inputs(run.info.run_id, [DatasetInput(dataset, [])])
        return run


def mirror_or_exit(results: str) -> None:
    """For a process of its own. A new database holds nothing to lose, so its writes do not wait for the disk."""
    store = Store(Path(results))
    if is_new := not (store.path / "mlflow.db").exists():
        event.listen(Engine, "connect", lambda connection, _: connection.execute(NO_WAITING))
    try:
        Tracker(store, waits_for_disk=not is_new).sync_all()
    except Exception as error:
        sys.exit(str(error).partition("\n")[0])


def synced_runs(store: Store) -> tuple[Tracker, list[FinishedRun]]:
    """Raises `InputError` unless a run has finished."""
    store.require_runs()
    tracker = Tracker(store)
    tracker.sync_all()
    if runs := tracker.finished_runs():
        return tracker, runs
    raise InputError(f"No run in {store.path} has finished yet. `bench status` shows how far they are.")


def _name_of(store: Store) -> str:
    """A random one, by which a results folder knows its own runs on a server."""
    file = store.path / ".mlflow.name"
    with suppress(OSError):
        if not file.exists():
            file.write_text(uuid.uuid4().hex)
        return file.read_text()
    return uuid.uuid4().hex
