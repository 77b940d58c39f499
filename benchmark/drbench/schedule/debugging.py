"""`--debug`: one run in this process, and in a folder that is thrown away."""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from drbench.schedule.devices import Slot
from drbench.schedule.grid import PlannedRun
from drbench.schedule.launcher import Outcome
from drbench.schedule.preflight import Places, check
from drbench.store import Store
from drbench.training.run import train


def debug_run(planned: PlannedRun, places: Places, slot: Slot, compile: str, deterministic: bool) -> str:
    """Its result in a line. A plugin's own errors are passed on as they are."""
    logger, handler = logging.getLogger("drbench"), logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with tempfile.TemporaryDirectory(prefix="drbench-debug-") as scratch:
            # No rehearsal: it would stop at a breakpoint with made-up features, and hide an error's traceback.
            elsewhere = replace(places, store=Store(Path(scratch)))
            [run] = check(
                [planned], elsewhere, keep_weights=False, compile=compile, deterministic=deterministic, rehearses=False
            )
            run.enqueue()
            run.folder.work.mkdir()
            train(run.folder, slot.own_device)
            return str(Outcome(run.folder))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
