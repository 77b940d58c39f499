"""`bench speed`: times drbench and a plain loop in turns, so that both meet the same machine."""

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from drbench.errors import InputError
from drbench.launch.devices import Slot
from drbench.tools.speed_cases import (
    CASES,
    Setup,
    Side,
    Trial,
    bare_fits,
    make_trial,
    our_fits,
    our_side,
    plain_side,
    serve,
)
from drbench_datasets.protocols import make_splits


@dataclass(frozen=True)
class Timings:
    """What one side of a comparison took."""

    setup: Setup
    warm_up: float
    epochs: Sequence[float]
    """The seconds of each round after the warm-up."""
    peak_memory: int


def compare_cases(
    names: Sequence[str], slot: Slot, rounds: int, cache: Path, *, stand_ins: bool = False
) -> Iterator[dict[str, Any]]:
    """Time each case on both sides, and yield its figures."""
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix="speed-") as folder:  # on the disk that real caches go to
        # Both sides get a worker's environment, and nothing compiled earlier.
        os.environ.update(slot.environment(), TORCHINDUCTOR_CACHE_DIR=f"{folder}/compiled")
        for name, case in [(each, case) for each in names for case in CASES[each]]:
            trial = make_trial(case, slot.device, Path(folder), stand_ins=stand_ins)
            is_frozen = case.profile == "frozen"
            try:
                ours, plain = _take_turns((our_fits, bare_fits) if is_frozen else (our_side, plain_side), trial, rounds)
            except (ConnectionError, EOFError):
                raise InputError(
                    f"The case {name} died, probably for lack of memory. Leave it out of --cases."
                ) from None
            images, recipe = len(trial.dataset.indices("train")), trial.assembly.recipe
            about: dict[str, Any] = {"case": name, "method": case.method, "stand_ins": stand_ins}
            about |= {"images": images, "batch_size": recipe.batch_size}
            if is_frozen:  # a round is a whole run
                images = recipe.epochs * sum(len(split.train) for split in make_splits(trial.dataset, "cv", 0))
            yield {**about, **summarise(ours, plain, images, recipe.epochs)}


def summarise(ours: Timings, plain: Timings, images: int, epochs: int) -> dict[str, Any]:
    """Compare two sides. Our one-off costs are spread over a run's `epochs`; the plain loop's start is not counted."""
    our_epoch, plain_epoch = statistics.median(ours.epochs), statistics.median(plain.epochs)
    compiling = max(0.0, ours.warm_up - our_epoch) if ours.setup.compiled else 0.0
    share = (ours.setup.caching_seconds + compiling) / epochs
    rounds = list(zip(ours.epochs, plain.epochs, strict=True))
    ratios = [theirs / (own + share) for own, theirs in rounds]
    return {
        "speedup": statistics.median(ratios),
        "time_ratio": 1 / statistics.median(ratios),
        "speedup_min": min(ratios),
        "speedup_max": max(ratios),
        "speedup_per_epoch": statistics.median(theirs / own for own, theirs in rounds),
        "rounds": len(rounds),
        "seconds": sum(ours.epochs),
        "epochs": epochs,
        "caching_seconds": ours.setup.caching_seconds,
        "compiling_seconds": compiling,
        "images_per_second": images / our_epoch,
        "plain_images_per_second": images / plain_epoch,
        "peak_memory": ours.peak_memory,
        "plain_peak_memory": plain.peak_memory,
        "trained_parameters": ours.setup.trained_parameters,
        "plain_trained_parameters": plain.setup.trained_parameters,
        "device": ours.setup.device,
        "number_type": ours.setup.number_type,
    }


def _take_turns(makers: Sequence[Callable[[Trial], Side]], trial: Trial, rounds: int) -> tuple[Timings, Timings]:
    with ExitStack() as stack:
        sides = [stack.enter_context(_process(make, trial)) for make in makers]
        answers: list[list[tuple[float, int]]] = [[], []]
        for epoch in range(1, rounds + 2):  # the first is a warm-up
            for side in (0, 1) if epoch % 2 else (1, 0):
                connection, _ = sides[side]
                connection.send(epoch)
                answers[side].append(connection.recv())
    ours, plain = (
        Timings(setup, rows[0][0], [seconds for seconds, _ in rows[1:]], rows[-1][1])
        for (_, setup), rows in zip(sides, answers, strict=True)
    )
    return ours, plain


@contextmanager
def _process(make: Callable[[Trial], Side], trial: Trial) -> Iterator[tuple[Connection, Setup]]:
    """Start one side in a process of its own, so that its peak of memory is its own."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=serve, args=(make, trial, there))
    process.start()
    there.close()
    try:
        yield here, here.recv()
        here.send(0)
        process.join()
    finally:
        process.kill()
