"""Every finished run that a results folder, or a tracking server, has to offer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from drbench.errors import InputError
from drbench.store import RunFolder, State, Store
from drbench.study import Study
from drbench.summary.loading import load_summary
from drbench.summary.record import FinishedRun
from drbench.versions import Standing, standing, without_usual_weights


@dataclass(frozen=True)
class Results:
    runs: list[FinishedRun]
    standing: Standing
    unfinished: list[RunFolder] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """About runs that are left out, or that exist twice."""


def tracking_server() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def finished_run(folder: RunFolder) -> FinishedRun:
    """Its summary, with the settings that are paths as they were given."""
    run, about = load_summary(folder), folder.spec.description
    about = replace(run.spec.description, settings=about.settings, overrides=about.overrides)
    return replace(run, spec=replace(run.spec, description=about))


def local_runs(store: Store) -> tuple[list[FinishedRun], list[RunFolder], list[str]]:
    """The finished runs, the unfinished folders, and a warning for each folder that cannot be used."""
    (folders, warnings), runs = store.survey(), []
    for folder in folders:
        try:
            if damage := folder.damage():
                warnings.append(f"{folder.spec.label} is left out: {damage}")
            elif folder.is_done():
                runs.append(finished_run(folder))
        except InputError as error:
            warnings.append(f"{folder.spec.label} is left out: {error}")
    return runs, [folder for folder in folders if not folder.is_done()], warnings


def read_results(store: Store, study: Study | None = None) -> Results:
    """Those of the study, or all. Raises `InputError` unless there is one."""
    runs, unfinished, warnings = local_runs(store)
    if tracking_server():
        from drbench.tracking import Tracker  # takes seconds

        tracker = Tracker(store)
        tracker.sync_all()
        runs = _merged(runs, tracker.finished_runs(runs, warnings.append), warnings)
    if not runs:
        if warnings:
            raise InputError(*warnings)
        store.require_runs()
        raise InputError(f"No run in {store.path} has finished yet. `bench status` shows how far they are.")
    specs = without_usual_weights([run.spec for run in runs])
    runs = sorted((replace(run, spec=spec) for run, spec in zip(runs, specs, strict=True)), key=lambda run: run.run_id)
    waiting = [folder.spec for folder in unfinished]
    if study:
        study = study.among([*specs, *waiting])
        runs = _of_study(runs, study, store)
        unfinished = [folder for folder in unfinished if study.swept_in(folder.spec) is not None]
    timed = [(run.spec, run.asked or run.ended) for run in runs]
    found = standing(timed, waiting, store.requested(), (study or Study()).is_edited)
    return Results(runs, found, unfinished, warnings)


def standing_in(store: Store, folders: Sequence[RunFolder]) -> Standing:
    """As the report would find it for these folders, without making their summaries."""

    def time_of(folder: RunFolder) -> float:
        if folder.is_unpacked():
            run = load_summary(folder)
            return run.asked or run.ended
        return folder.history()[-1].ended

    finished = [folder for folder in folders if folder.state() is State.DONE]
    timed = zip(without_usual_weights([folder.spec for folder in finished]), map(time_of, finished), strict=True)
    return standing(timed, [folder.spec for folder in folders if not folder.is_done()], store.requested())


def _merged(own: list[FinishedRun], theirs: list[FinishedRun], warnings: list[str]) -> list[FinishedRun]:
    """A run counts once: as it is here, or else as it was last trained."""
    found = {run.run_id: run for run in own}
    for run in sorted(theirs, key=lambda run: -run.ended):
        if not (kept := found.setdefault(run.run_id, run)).has_numbers_of(run):
            which = "the later one" if kept.mlflow_id else "the one in the results folder"
            warnings.append(
                f"The server has a training of {run.spec.label} ({run.run_id}) with other numbers, as its run "
                f"{run.mlflow_id}. The report takes {which}."
            )
    return list(found.values())


def _of_study(runs: list[FinishedRun], study: Study, store: Store) -> list[FinishedRun]:
    roles = ((run, study.swept_in(run.spec)) for run in runs)
    own = [replace(run, swept=swept) if study.path else run for run, swept in roles if swept is not None]
    if own:
        return own
    if study.path:
        raise InputError(f"No finished run in {store.path} belongs to {study.path}. Give it to `bench run --study`.")
    methods = ", ".join(sorted({run.spec.method for run in runs}))
    raise InputError(f"None of these --methods has a finished run in {store.path}. Choose from: {methods}.")
