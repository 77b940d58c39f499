"""`bench speed`: times drbench and a plain loop in turns, so that both meet the same machine."""

import multiprocessing
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from drbench.errors import InputError
from drbench.launch.devices import Slot
from drbench.tools.speed_cases import CASES, SIDES, SMALLEST_BATCH, Measures, Side, Trial, make_trial, serve
from drbench_datasets.protocols import make_splits


def compare_cases(
    names: Sequence[str], slot: Slot, rounds: int, cache: Path, *, stand_ins: bool = False
) -> Iterator[dict[str, Any]]:
    """Time each case on both sides, and yield its figures. Raises `InputError` at the end if any has failed."""
    failures = []
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix="speed-") as folder:  # on the disk that real caches go to
        # Both sides get a worker's environment, and nothing compiled earlier.
        os.environ.update(slot.environment(), TORCHINDUCTOR_CACHE_DIR=f"{folder}/compiled")
        for name, case in [(each, case) for each in names for case in CASES[each]]:
            trial = make_trial(case, slot.device, Path(folder), stand_ins=stand_ins)
            try:
                figures = _compare(trial, rounds, case.profile)
                yield {"case": name, "method": case.method, "stand_ins": stand_ins, **figures}
            except (ConnectionError, EOFError, MemoryError):
                failures.append(f"{name} ({case.method}) ran out of memory, or failed as shown above.")
    if failures:
        raise InputError(*failures, "Choose other --cases, or another --device.")


def _compare(trial: Trial, rounds: int, profile: str) -> dict[str, Any]:
    """Time both sides. If either runs out of memory, both start again with half the batch."""
    images, recipe = len(trial.dataset.indices("train")), trial.assembly.recipe
    try:
        ours, plain = _take_turns(SIDES[profile], trial, rounds)
    except MemoryError:
        if recipe.batch_size <= SMALLEST_BATCH:
            raise
        shutil.rmtree(trial.cache, ignore_errors=True)  # or caching would seem to take no time
        halved = trial.assembly.for_trial({"batch_size": recipe.batch_size // 2})
        return _compare(replace(trial, assembly=halved), rounds, profile)
    about = {"images": images, "batch_size": recipe.batch_size}
    if profile == "frozen":  # a round is a whole run
        images = recipe.epochs * sum(len(split.train) for split in make_splits(trial.dataset, "cv", 0))
    return {**about, **summarise(ours, plain, images, recipe.epochs)}


def summarise(ours: Measures, plain: Measures, images: int, epochs: int) -> dict[str, Any]:
    """Compare two sides. Our one-off costs are spread over a run's `epochs`; the plain loop's start is not counted."""
    (warm_up, *our_rounds), (_, *plain_rounds) = ours.seconds, plain.seconds
    our_epoch, plain_epoch = statistics.median(our_rounds), statistics.median(plain_rounds)
    compiling = max(0.0, warm_up - our_epoch) if ours.compiled else 0.0
    share = (ours.caching_seconds + compiling) / epochs
    rounds = list(zip(our_rounds, plain_rounds, strict=True))
    ratios = [theirs / (own + share) for own, theirs in rounds]
    return {
        "speedup": statistics.median(ratios),
        "time_ratio": 1 / statistics.median(ratios),
        "speedup_min": min(ratios),
        "speedup_max": max(ratios),
        "speedup_per_epoch": statistics.median(theirs / own for own, theirs in rounds),
        "rounds": len(rounds),
        "seconds": sum(our_rounds),
        "epochs": epochs,
        "caching_seconds": ours.caching_seconds,
        "compiling_seconds": compiling,
        "images_per_second": images / our_epoch,
        "plain_images_per_second": images / plain_epoch,
        "peak_memory": ours.peak_memory,
        "plain_peak_memory": plain.peak_memory,
        "trained_parameters": ours.trained_parameters,
        "plain_trained_parameters": plain.trained_parameters,
        "device": ours.device,
        "number_type": ours.number_type,
    }


def _take_turns(makers: Sequence[Callable[[Trial], Side]], trial: Trial, rounds: int) -> list[Measures]:
    with ExitStack() as stack:
        sides, latest = [stack.enter_context(_process(make, trial)) for make in makers], {}
        for epoch in range(1, rounds + 2):  # the first is a warm-up
            for side in sides if epoch % 2 else reversed(sides):
                side.send(epoch)
                latest[side] = _answer(side)
    return [latest[side] for side in sides]


@contextmanager
def _process(make: Callable[[Trial], Side], trial: Trial) -> Iterator[Connection]:
    """Start one side in a process of its own, so that its peak of memory is its own."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=serve, args=(make, trial, there))
    process.start()
    there.close()
    try:
        _answer(here)  # it is ready, and leaves the machine to the other side
        yield here
        here.send(0)
        process.join()
    finally:
        process.kill()
        process.join()  # only then is its memory free


def _answer(connection: Connection) -> Measures:
    if isinstance(answer := connection.recv(), MemoryError):
        raise answer
    return answer
