"""Tries GPUs before a grid starts, each in a process of its own, so that the scheduler never holds or trips on one."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from drbench.errors import InputError
from drbench.schedule.devices import VISIBLE_DEVICES, Slot, make_slots

_PROBE = (sys.executable, "-P", "-m", "drbench.training.probe")
_SECONDS_FOR_AN_ANSWER = 180  # importing torch from a cold network disk can take minutes


@dataclass(frozen=True)
class Finding:
    problem: str = ""
    name: str = ""
    number_type: str = ""
    free: int = 0
    total: int = 0
    """Bytes of memory."""


def try_gpus(slots: Sequence[Slot]) -> dict[str, Finding]:
    """By the slots' names."""
    gpus = {slot.name: slot for slot in slots if slot.gpu is not None}
    with ThreadPoolExecutor(len(gpus) or 1) as pool:
        return dict(zip(gpus, pool.map(_try, gpus.values()), strict=True))


def problems_of(findings: dict[str, Finding]) -> list[str]:
    """A sentence for each cause, with the GPUs that it concerns."""
    names: dict[str, list[str]] = {}
    for name, finding in findings.items():
        if finding.problem:
            names.setdefault(finding.problem, []).append(name)
    return [f"{', '.join(gpus)} cannot be used. {problem}" for problem, gpus in names.items()]


def usable(slots: Sequence[Slot], warn: Callable[[str], None]) -> list[Slot]:
    """Those whose device works, each with its number type. Raises `InputError` if none does."""
    if not (findings := try_gpus(slots)):
        return list(slots)
    working = [replace(slot, half=found.number_type) for slot in slots if not (found := findings[slot.name]).problem]
    if not working:
        raise InputError(*(f"{problem} To do without a GPU, ask for the CPU." for problem in problems_of(findings)))
    for problem in problems_of(findings):
        warn(f"{problem} The others take its runs.")
    return working


def driver_report() -> list[str]:
    """A line for each card that NVIDIA's driver knows, or else the driver's complaint. Empty without a driver."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        return ["nvidia-smi does not answer"]
    lines = done.stdout.strip().splitlines()
    return lines[:1] if done.returncode else [line.replace(", ", ", driver ", 1) for line in lines]


def first_slot(devices: str, warn: Callable[[str], None], flag: str = "--device") -> Slot:
    """For work on one device. It is not tried here."""
    slot = make_slots(devices, 1, flag=flag)[0]
    warn_of_unseen_gpus(devices, slot, warn)
    return slot


def slot_to_plan_for(devices: str, warn: Callable[[str], None]) -> Slot:
    """A plan may be made for another machine, so this one's faults are only warnings."""
    slots = make_slots("cpu" if devices.strip().lower() == "cpu" else "auto", 1)
    try:
        return usable(slots, warn)[0]
    except InputError as error:
        for problem in error.problems:
            warn(problem)
        return slots[0]


def warn_of_unseen_gpus(devices: str, slot: Slot, warn: Callable[[str], None]) -> None:
    if devices.strip().lower() == "auto" and slot.gpu is None and (surprise := unseen_gpus()):
        warn(surprise)


def unseen_gpus() -> str | None:
    """Where PyTorch sees no GPU: why that may be a surprise."""
    import torch

    from drbench.training.probe import install_advice

    if not (cards := driver_report()):
        return None
    if hidden := [f"{name}={os.environ[name]!r}" for name in VISIBLE_DEVICES if name in os.environ]:
        remedy = f"{hidden[0]} may hide it"
    elif torch.version.cuda:
        remedy = "Have the driver repaired"
    else:
        remedy = f"This PyTorch is a build without CUDA: {install_advice('cu130')}"
    return f"PyTorch sees no GPU, so the CPU is used, although nvidia-smi says: {cards[0].rstrip('.')}. {remedy}."


def _try(slot: Slot) -> Finding:
    try:
        done = subprocess.run(
            _PROBE,
            capture_output=True,
            text=True,
            errors="replace",
            env=slot.environment(),
            timeout=_SECONDS_FOR_AN_ANSWER,
        )
        return Finding(**json.loads(done.stdout.splitlines()[-1]))
    except subprocess.TimeoutExpired:
        return Finding(f"It did not finish a small computation in {_SECONDS_FOR_AN_ANSWER} seconds.")
    except (IndexError, ValueError):
        last_words = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        return Finding(f"A small computation on it crashed ({last_words}). See what nvidia-smi says about it.")
