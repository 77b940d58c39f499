"""Reads the finished runs of a results folder or a pack, and of any server. It writes nothing but cached summaries."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from drbench.core.fits import DEFAULT_READING, Reading
from drbench.core.system import tracking_server
from drbench.errors import InputError
from drbench.plan.cells import Cell, Membership
from drbench.plan.study import Study
from drbench.results import migrate
from drbench.results.folder import RunFolder, State
from drbench.results.loading import private_summary
from drbench.results.store import Store
from drbench.results.summary import Summary
from drbench.results.versions import Standing, standing, with_comparable_overrides


@dataclass(frozen=True)
class Results:
    runs: list[Summary]
    standing: Standing
    cells: list[Cell] = field(default_factory=list)
    """What a study file asks for."""
    unfinished: list[RunFolder] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """About runs that are left out, or that exist twice."""
    knows_plugins: bool = True
    """False while one of the study's plugins has no run, since it may then define any name."""


def read_results(study: Study, readings: Sequence[Reading] = ()) -> Results:
    """The runs of a study file, or else those of the study's methods, or else all. Raises `InputError` for none.

    Without `readings`, their summaries have what the study's report needs.
    """
    readings = readings or (study.reading, study.reading.shared, study.reading.native.published, DEFAULT_READING)
    store, runs = Store(study.results), []
    (folders, warnings), requests = store.survey(), store.requests()
    for folder in (folder for folder in folders if folder.is_done()):
        try:
            runs.append(private_summary(folder, requests, readings))
        except InputError as error:
            warnings.append(f"{folder.spec.label} is left out: {error}")
    if not folders:
        from drbench.results.archives import packed_files, read_packed  # imports SciPy

        packed = (read_packed(file, readings).run for file in packed_files(store.path, "[0-9a-f]" * 16))
        runs = [*{run.run_id: run for run in packed}.values()]
    if tracking_server():
        from drbench.tracking.tracker import server_summaries  # importing MLflow takes seconds

        runs = _with_server(runs, server_summaries(store, warnings.append), warnings)
    if not runs:
        if warnings:
            raise InputError(*warnings)
        store.require_runs()
        raise InputError(f"No run in {store.path} has finished yet. `bench status` shows how far they are.")
    specs = with_comparable_overrides([run.spec for run in runs])
    sweeps = migrate.inferred_sweeps([(spec, run.swept) for spec, run in zip(specs, runs, strict=True)])
    runs = [replace(run, spec=spec, swept=swept) for run, spec, swept in zip(runs, specs, sweeps, strict=True)]
    unfinished = [folder for folder in folders if not folder.is_done()]
    waiting = [folder.spec for folder in unfinished]
    members = Membership(study, [*specs, *waiting], recorded_helpers(folders))
    own = [replace(run, swept=swept) for run in runs if (swept := members.swept(run.spec, run.swept)) is not None]
    if not own and study.file:
        raise InputError(f"No finished run in {store.path} belongs to {study.file}. Give it to `bench run --study`.")
    if not own:
        methods = ", ".join(sorted({spec.method for spec in specs}))
        raise InputError(f"None of these --methods has a finished run in {store.path}. Choose from: {methods}.")
    found = standing([(run.spec, run.asked or run.ended) for run in own], waiting, requests, members.is_edited)
    unfinished = [folder for folder in unfinished if members.swept(folder.spec) is not None]
    warnings += [
        f"No run came from {plugin.name}. Until one does, the name of a built-in method means that method, under its "
        "own title."
        for plugin in members.plugins_without_runs
    ]
    own.sort(key=lambda run: run.run_id)
    return Results(own, found, members.cells, unfinished, warnings, knows_plugins=not members.plugins_without_runs)


def standing_in(store: Store, folders: Sequence[RunFolder]) -> Standing:
    """The standing that the report would find for these folders, without making their summaries."""

    def time_of(folder: RunFolder) -> float:
        if folder.is_unpacked():
            run = folder.packed_summary()
            return run.asked or run.ended
        return folder.history()[-1].ended

    finished = [folder for folder in folders if folder.state() is State.DONE]
    timed = zip(with_comparable_overrides([folder.spec for folder in finished]), map(time_of, finished), strict=True)
    return standing(timed, [folder.spec for folder in folders if not folder.is_done()], store.requests())


def recorded_helpers(folders: Iterable[RunFolder]) -> dict[str, list[Path]]:
    """The helper files that the runs' plugins were found to import, by the digest of their code."""
    found = {}
    for folder in (folder for folder in folders if folder.spec.is_plugin):
        with suppress(InputError, TypeError):  # an unpacked run has no job
            found[folder.spec.plugin_digest] = [*map(Path, folder.job().helpers)]
    return found


def _with_server(own: list[Summary], theirs: Mapping[str, Summary], warnings: list[str]) -> list[Summary]:
    """A run counts once: as it is here, or else as it was last trained. `theirs` are by their ids in MLflow."""
    here = {run.run_id: run for run in own}
    found = dict(here)
    for mlflow_id, run in sorted(theirs.items(), key=lambda pair: -pair[1].ended):
        if (kept := found.setdefault(run.run_id, run)).has_numbers_of(run):
            is_same_training = kept.first_epoch_ended == run.first_epoch_ended  # then the folder is the fresher
            found[run.run_id] = run.merged_with(kept) if is_same_training else kept.merged_with(run)
        else:
            which = "the one in the results folder" if run.run_id in here else "the later one"
            warnings.append(
                f"The server has a training of {run.spec.label} ({run.run_id}) with other numbers, as its run "
                f"{mlflow_id}. The report takes {which}."
            )
    return list(found.values())
