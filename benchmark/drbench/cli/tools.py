"""The commands that show what a machine has: `bench list`, `bench doctor` and `bench speed`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.options import Data, Device, Devices, Json, Plugins, Results, option, switch
from drbench.core.backbones import BACKBONES, TIMM_PREFIX
from drbench.core.catalogue import PROFILES, SUITES
from drbench.core.settings import describe, split_list, values_of
from drbench.core.spec import Recipe
from drbench.core.system import DATA, RESULTS, cache_folder
from drbench.core.wording import count
from drbench.errors import unknown
from drbench_datasets.cards import CARDS, Card
from drbench_datasets.protocols import FOLDS
from drbench_datasets.root import Root

if TYPE_CHECKING:
    from drbench.tools.doctor import Diagnosis


def list_choices(data: Data = DATA, plugins: Plugins = None) -> None:
    """Show the methods, backbones, datasets, profiles and suites."""
    from drbench.training.plugins import all_methods, name_notes

    methods = all_methods(plugins or ())
    rows = (
        [name, each.preset.summary, describe(each.preset.settings or values_of(each.method.Config()))]
        for name, each in methods.items()
    )
    output.print_grid(["Methods", "", "settings"], rows)
    for note in name_notes(methods.values()):
        output.say(note)
    backbones = [[card.name, card.summary, card.repository or "random"] for card in BACKBONES.values()]
    backbones.append([f"{TIMM_PREFIX}NAME", "Any model of timm.", "timm's"])
    output.print_grid(["Backbones", "", "weights"], backbones)
    root = Root(data)
    cards = [root.card(name) for name in dict.fromkeys([*CARDS, *root.names()])]
    rows = ([card.name, card.title, _readiness(root, card)] for card in cards)
    output.print_grid(["Datasets", "", f"in {data}"], rows)
    output.say("`bench data card NAME` shows a dataset's licence, citation and counts.")
    rows = ([each.name, each.summary, describe(each.settings or values_of(Recipe()))] for each in PROFILES.values())
    output.print_grid(["Profiles", "", "settings"], rows)
    output.print_grid(["Suites", ""], ([suite.name, suite.summary] for suite in SUITES.values()))


def _readiness(root: Root, card: Card) -> str:
    if not root.has(card.name):
        return f"{card.source}\n{card.obtain}\n{card.prepare_command}" if card.source else "a split list is missing"
    if missing := root.count_missing(card.name):
        return f"{count(missing, 'image')} missing: see bench data audit"
    return "ready (synthetic)" if card.synthetic else "ready"


def doctor(
    devices: Devices = "auto",
    data: Data = DATA,
    results: Results = RESULTS,
    plugins: Plugins = None,
    json: Json = False,
) -> None:
    """Show what this machine has, and try every method on each device. Needs no data, network or MLflow."""
    from drbench.launch.devices import make_slots
    from drbench.tools.doctor import examine, machine_facts
    from drbench.training.plugins import all_methods

    known = machine_facts(data, results)
    if not json:
        _show_facts(known)
    all_methods(plugins or ())
    slots = make_slots(devices, warn=output.warn)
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


_TITLE = "{case} ({method}, batch {batch_size})"
_HEADINGS = ["case", "ratio (range)", "per epoch", "images/s", "plain", "memory", "plain", "caching", "compiling"]


def speed(
    cases: Annotated[
        str, option("LIST", "Any of retfound, vit-b16, stage-aware and frozen.")
    ] = "retfound,vit-b16,stage-aware",
    device: Device = "auto",
    rounds: Annotated[int, option("N", "Timed epochs, or runs in frozen.", min=1, max=50)] = 5,
    smoke: Annotated[bool, switch("--smoke", "Use tiny stand-ins, which checks only the command.")] = False,
    json: Json = False,
) -> None:
    """Time drbench's training against a plain PyTorch loop. Downloads nothing, and takes some minutes."""
    from drbench.launch.devices import first_slot, usable
    from drbench.tools.speed import compare_cases
    from drbench.tools.speed_cases import CASES

    names = split_list(cases.casefold()) or (cases,)
    if strays := [name for name in names if name not in CASES]:
        raise unknown("case", strays[0], CASES)
    [slot], results = usable([first_slot(device, output.warn)], output.warn), []
    output.note(f"Timing {', '.join(names)} on {slot.name}. Other work on the machine disturbs this.")
    try:
        for result in compare_cases(names, slot, rounds, cache_folder(), stand_ins=smoke):
            output.note(f"{_TITLE.format_map(result)}: {result['speedup']:.2f} times the plain loop's speed")
            results.append(result)
    finally:  # the finished cases are shown, whatever becomes of the others
        if results:
            (output.print_json if json else _show_speeds)(results)


def _show_speeds(results: list[dict[str, Any]]) -> None:
    output.print_grid(_HEADINGS, map(_row, results))
    first, rounds = results[0], results[0]["rounds"]
    remarks = [f"{first['device']}, {first['number_type']}, the median of {count(rounds, 'round')}."]
    if whole := [result for result in results if result["case"] != "frozen"]:
        remarks.append(f"Only the first ratio counts caching and compiling, spread over {whole[0]['epochs']} epochs.")
    remarks += [
        f"{rounds * FOLDS} fits of {result['method']} on {result['images']:,} images take {result['seconds']:.1f} s, "
        f"or {result['time_ratio']:.2f} times as long as a bare loop on the same features in memory."
        for result in results
        if result["case"] == "frozen"
    ]
    if first["stand_ins"]:
        remarks.append("The networks are tiny stand-ins.")
    output.say(" ".join(remarks))


def _row(result: dict[str, Any]) -> list[str]:
    return [
        _TITLE.format_map(result),
        "{speedup:.2f} ({speedup_min:.2f} to {speedup_max:.2f})".format_map(result),
        f"{result['speedup_per_epoch']:.2f}",
        *(f"{result[key]:,.1f}" for key in ("images_per_second", "plain_images_per_second")),
        *(decimal(result[key]) for key in ("peak_memory", "plain_peak_memory")),
        *(f"{result[key]:.1f} s" for key in ("caching_seconds", "compiling_seconds")),
    ]
