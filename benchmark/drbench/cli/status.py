"""`bench status`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from drbench.cli import output
from drbench.cli.options import Json, Results
from drbench.errors import InputError
from drbench.locations import RESULTS
from drbench.schedule.slurm.queue import SlurmJob, in_queue
from drbench.settings import describe

if TYPE_CHECKING:
    from drbench.store import RunFolder


def status(results: Results = RESULTS, json: Json = False) -> None:
    """Show which runs are queued, running, interrupted, failed or done."""
    from drbench.store import Store

    records = run_records(Store(results).folders())
    if json:
        output.print_json(records)
        return
    if not records:
        output.say(f"There are no runs in {results}.")
        return
    output.print_grid(["run", "method", "backbone", "dataset", "seed", "state", "epochs", "QWK"], map(_row, records))
    for record in records:
        if record["failure"]:
            output.say(f"{record['run_id']} failed: {record['failure']}\n  Log: {record['log']}", "red")
    states = Counter(record["state"] for record in records)
    output.say(", ".join(f"{number:,} {state}" for state, number in states.items()))


def run_records(folders: "list[RunFolder]") -> list[dict[str, Any]]:
    try:
        queued = in_queue(folders)
    except InputError as error:
        output.warn(f"Runs that wait in Slurm's queue may show as interrupted. {error}")
        queued = set()
    return [_record(folder, folder in queued) for folder in folders]


def _record(folder: "RunFolder", is_queued: bool) -> dict[str, Any]:
    from drbench.store import State

    spec, state, history, job = folder.spec, folder.state(), folder.history(), SlurmJob.of(folder)
    if is_queued and state is State.INTERRUPTED:
        state = State.QUEUED
    chosen = folder.chosen().metrics if state is State.DONE else {}
    return {
        "run_id": folder.run_id,
        **{key: getattr(spec, key) for key in ("method", "backbone", "dataset", "seed", "profile", "protocol")},
        "overrides": spec.description.overrides,
        "state": str(state),
        "epochs_done": len(history),
        "epochs": spec.recipe.epochs,
        "qwk": chosen.get("qwk"),
        "f1": chosen.get("f1"),
        "failure": folder.failure() if state is State.FAILED else None,
        "log": str(folder.log_file),
        "slurm_job": job and job.id,
        "tune": spec.tune,
        "fits_done": spec.fit_count if state is State.DONE else len(folder.fits()),
        "fits": spec.fit_count,
        "diverged_fits": folder.diverged_fits(),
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
        *(record[key] for key in ("backbone", "dataset", "seed")),
        record["state"] + job,
        progress.format_map(record),
        "" if record["qwk"] is None else f"{record['qwk']:.3f}",
    ]
