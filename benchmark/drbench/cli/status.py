"""`bench status`."""

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from drbench.cli import output
from drbench.cli.options import Json, Results
from drbench.errors import InputError
from drbench.locations import RESULTS
from drbench.schedule.slurm.queue import SlurmJob, in_queue
from drbench.settings import describe

if TYPE_CHECKING:
    from drbench.store import RunFolder
    from drbench.versions import Standing

_MARKS = ("unpacked", "superseded", "other_version")


def status(results: Results = RESULTS, json: Json = False) -> None:
    """Show which runs are queued, running, interrupted, failed or done."""
    from drbench.store import Store

    folders, problems = Store(results).survey()
    for problem in problems:
        output.warn(problem)
    records = run_records(folders)
    if json:
        output.print_json(records)
        return
    if not records:
        output.say(f"There are no runs in {results}.")
        return
    output.print_grid(
        ["run", "method", "version", "backbone", "dataset", "seed", "state", "epochs", "QWK"], map(_row, records)
    )
    for record in records:
        if record["damage"]:
            output.say(f"{record['run_id']} is damaged: {record['damage']}", "red")
        if record["failure"]:
            output.say(f"{record['run_id']} failed: {record['failure']}\n  Log: {record['log']}", "red")
    states = Counter(record["state"] for record in records)
    output.say(", ".join(f"{number:,} {state}" for state, number in states.items()))


def run_records(folders: "list[RunFolder]") -> list[dict[str, Any]]:
    from drbench.results import standing_in
    from drbench.store import Store

    if not folders:
        return []
    try:
        queued = in_queue(folders)
    except InputError as error:
        output.warn(f"Runs that wait in Slurm's queue may show as interrupted. {error}")
        queued = set()
    store = Store(folders[0].path.parents[1])
    found = standing_in(store, store.folders())
    return [_record(folder, folder in queued, found) for folder in folders]


def _record(folder: "RunFolder", is_queued: bool, found: "Standing") -> dict[str, Any]:
    from drbench.store import State
    from drbench.summary.loading import load_summary
    from drbench.versions import short_version

    spec, state, job = folder.spec, folder.state(), SlurmJob.of(folder)
    epochs, fits, diverged = 0, 0, 0
    with suppress(InputError):  # a worker starts again without them, and a finished run is marked as damaged
        epochs, fits, diverged = len(folder.history()), len(folder.fits()), folder.diverged_fits()
    if is_queued and state is State.INTERRUPTED:
        state = State.QUEUED
    chosen = {}
    if state is State.DONE:
        chosen = load_summary(folder).metrics if folder.is_unpacked() else folder.chosen().metrics
        epochs, fits = spec.recipe.epochs if folder.is_unpacked() else epochs, spec.fit_count
    return {
        "run_id": folder.run_id,
        **{key: getattr(spec, key) for key in ("method", "backbone", "dataset", "seed", "profile", "protocol")},
        "overrides": spec.description.overrides,
        "state": str(state),
        "epochs_done": epochs,
        "epochs": spec.recipe.epochs,
        "qwk": chosen.get("qwk"),
        "f1": chosen.get("f1"),
        "failure": folder.failure() if state is State.FAILED else None,
        "log": str(folder.log_file),
        "slurm_job": job and job.id,
        "tune": spec.tune,
        "fits_done": fits,
        "fits": spec.fit_count,
        "diverged_fits": int(chosen.get("diverged_fits", diverged)),
        "version": short_version(spec),
        "superseded": state is State.DONE and spec.cell_id in found.superseded,
        "other_version": spec.cell_id in found.other_version,
        "data_digest": spec.data_digest,
        "unpacked": folder.is_unpacked(),
        "damage": folder.damage(),
    }


def _row(record: dict[str, Any]) -> list[object]:
    scale = [record[key] for key in ("profile", "protocol") if record[key] != "paper"]
    trials = f"{record['tune']} trials" if record["tune"] else ""
    details = ", ".join(filter(None, [*scale, trials, describe(record["overrides"])]))
    job = f" (job {record['slurm_job']})" if record["slurm_job"] and record["state"] != "done" else ""
    progress = "{fits_done}/{fits} fits" if record["fits"] > 1 else "{epochs_done}/{epochs}"
    if record["diverged_fits"]:
        progress += ", {diverged_fits} diverged"
    return [
        record["run_id"],
        f"{record['method']} ({details})" if details else record["method"],
        *(record[key] for key in ("version", "backbone", "dataset", "seed")),
        ", ".join([record["state"] + job, *(mark.replace("_", " ") for mark in _MARKS if record[mark])]),
        progress.format_map(record),
        "" if record["qwk"] is None else f"{record['qwk']:.3f}",
    ]
