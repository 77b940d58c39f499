"""`bench doctor`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.options import Data, Json, Plugins, Results
from drbench.locations import DATA, RESULTS, cache_folder

if TYPE_CHECKING:
    from drbench.doctor.devices import Diagnosis


def doctor(
    devices: Annotated[str, typer.Option(metavar="auto|cpu|0,1", help="auto is every GPU, or else the CPU.")] = "auto",
    data: Data = DATA,
    results: Results = RESULTS,
    plugins: Plugins = None,
    json: Json = False,
) -> None:
    """Show what this machine has, and try every method on each device. Needs no data, network or MLflow."""
    from drbench.doctor import facts
    from drbench.doctor.devices import examine
    from drbench.schedule.devices import make_slots
    from drbench.schedule.gpus import driver_report, warn_of_unseen_gpus
    from drbench.training.plugins import all_methods
    from drbench_datasets.root import Root

    known: dict[str, Any] = {
        "versions": facts.versions(),
        "driver": driver_report(),
        "disks": facts.disks({"data": data, "results": results, "caches": cache_folder()}),
        "weights": facts.weights_at_hand(),
        "datasets": facts.datasets_at_hand(Root(data)),
    }
    if not json:
        _show_facts(known)
    all_methods(plugins or ())
    slots = make_slots(devices, 1)
    warn_of_unseen_gpus(devices, slots[0], output.warn)
    output.note(f"Trying every method on {', '.join(slot.name for slot in slots)}. That takes a minute or a few.")
    diagnoses = examine(slots, plugins or ())
    if json:
        output.print_json({**known, "devices": [asdict(each) for each in diagnoses]})
    else:
        for each in diagnoses:
            _show_diagnosis(each)
    if any(each.finding.problem for each in diagnoses):
        raise typer.Exit(2)
    if any(each.faults for each in diagnoses):
        raise typer.Exit(1)


def _show_facts(known: dict[str, Any]) -> None:
    weights = known["weights"]
    lines = {
        **known["versions"],
        "NVIDIA driver": "; ".join(known["driver"]),
        **{f"disk for {each['for']}": f"{decimal(each['free'])} free in {each['folder']}" for each in known["disks"]},
        "cached weights": ", ".join(name for name in weights if weights[name]),
        "not downloaded": ", ".join(name for name in weights if not weights[name]),
        "datasets": ", ".join(f"{name} ({state})" for name, state in known["datasets"].items()),
    }
    for name, value in lines.items():
        output.say(f"{name:18}{value or 'none'}")


def _show_diagnosis(diagnosis: "Diagnosis") -> None:
    found = diagnosis.finding
    if found.problem:
        output.say(f"\n{diagnosis.device} cannot be used. {found.problem}", "red")
        return
    memory = f", {decimal(found.free)} of {decimal(found.total)} free" if found.total else ""
    output.say(f"\n{diagnosis.device} ({found.name}{memory}; mixed precision is {found.number_type})")
    failed = Counter(check.name for check in diagnosis.faults)
    for name, tried in Counter(check.name for check in diagnosis.checks).items():
        output.say(f"  {name:22}{tried - failed[name]} of {tried} passed", "red" if failed[name] else "")
    for check in diagnosis.faults:
        output.say(f"  {check.method}, {check.name}: {check.fault}", "red")
