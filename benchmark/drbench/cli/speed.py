"""`bench speed`."""

from typing import Annotated, Any

import typer
from rich.filesize import decimal

from drbench.cli import output
from drbench.cli.options import Device, Json
from drbench.errors import unknown
from drbench.locations import cache_folder
from drbench.settings import split_list

_HEADINGS = ["case", "ratio (range)", "per epoch", "images/s", "plain", "memory", "plain", "caching", "compiling"]


def speed(
    cases: Annotated[
        str, typer.Option(metavar="LIST", help="Any of retfound, vit-b16, stage-aware and frozen.")
    ] = "retfound,vit-b16,stage-aware",
    device: Device = "auto",
    rounds: Annotated[int, typer.Option(min=1, max=50, metavar="N", help="Timed epochs on each side.")] = 5,
    smoke: Annotated[bool, typer.Option("--smoke", help="Use tiny stand-ins, which checks only the command.")] = False,
    json: Json = False,
) -> None:
    """Time drbench's training against a plain PyTorch loop. Downloads nothing, and takes some minutes."""
    from drbench.schedule.gpus import first_slot, usable
    from drbench.speed.cases import CASES
    from drbench.speed.comparison import compare_cases

    names = split_list(cases.casefold()) or (cases,)
    if strays := [name for name in names if name not in CASES]:
        raise unknown("case", strays[0], CASES)
    [slot], results = usable([first_slot(device, output.warn)], output.warn), []
    output.note(f"Timing {', '.join(names)} on {slot.name}. Other work on the machine disturbs this.")
    for result in compare_cases(names, slot, rounds, cache_folder(), stand_ins=smoke):
        output.note(f"{result['case']}: {result['speedup']:.2f} times the plain loop's speed")
        results.append(result)
    if json:
        output.print_json(results)
        return
    output.print_grid(_HEADINGS, map(_row, results))
    first = results[0]
    remarks = [f"{first['device']}, {first['number_type']}, the median of {output.count(rounds, 'round')}."]
    if whole := [result for result in results if result["case"] != "frozen"]:
        remarks.append(
            f"Whole networks take batches of {whole[0]['batch_size']}. Their ratio counts caching and compiling, "
            f"spread over {whole[0]['epochs']} epochs; the numbers per epoch and per second do not."
        )
    remarks += [
        f"In frozen, a run's fits on {result['images']:,} images take {result['time_ratio']:.2f} times as long as a "
        "bare loop on the same features in memory."
        for result in results
        if result["case"] == "frozen"
    ]
    if smoke:
        remarks.append("The networks are tiny stand-ins.")
    output.say(" ".join(remarks))


def _row(result: dict[str, Any]) -> list[str]:
    return [
        result["case"],
        "{speedup:.2f} ({speedup_min:.2f} to {speedup_max:.2f})".format_map(result),
        f"{result['speedup_per_epoch']:.2f}",
        *(f"{result[key]:,.1f}" for key in ("images_per_second", "plain_images_per_second")),
        *(decimal(result[key]) for key in ("peak_memory", "plain_peak_memory")),
        *(f"{result[key]:.1f} s" for key in ("caching_seconds", "compiling_seconds")),
    ]
