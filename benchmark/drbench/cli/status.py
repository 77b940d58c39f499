"""`bench status`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from drbench.cli import output
from drbench.cli.options import RESULTS, Json, Results
from drbench.settings import describe

if TYPE_CHECKING:
    from drbench.store import RunFolder


def status(results: Results = RESULTS, json: Json = False) -> None:
    """Show which runs are queued, running, interrupted, failed or done."""
    from drbench.store import Store

    records = [run_record(folder) for folder in Store(results).folders()]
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


def run_record(folder: "RunFolder") -> dict[str, Any]:
    from drbench.store import State, chosen_epoch

    spec, state, history = folder.spec, folder.state(), folder.history()
    chosen = chosen_epoch(history).metrics if state is State.DONE else {}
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
    }


def _row(record: dict[str, Any]) -> list[object]:
    scale = [record[key] for key in ("profile", "protocol") if record[key] != "paper"]
    details = ", ".join(filter(None, [*scale, describe(record["overrides"])]))
    return [
        record["run_id"],
        f"{record['method']} ({details})" if details else record["method"],
        *(record[key] for key in ("backbone", "dataset", "seed", "state")),
        f"{record['epochs_done']}/{record['epochs']}",
        "" if record["qwk"] is None else f"{record['qwk']:.3f}",
    ]
