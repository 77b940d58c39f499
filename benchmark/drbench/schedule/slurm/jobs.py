"""What runs on a compute node. It writes only caches and run folders, and never MLflow's database."""

import logging
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from submitit.helpers import Checkpointable

from drbench.schedule.devices import Slot
from drbench.schedule.launcher import Launcher, Task
from drbench.store import RunFolder

logger = logging.getLogger(__name__)

_SLURMS_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)
_SECONDS_FOR_OWN_SIGNAL = 2


class BuildCaches(Checkpointable):  # submitit requeues only what is checkpointable
    def __call__(self, paths: Sequence[Path], slot: Slot) -> None:
        from drbench.training.run import build_caches

        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and a cache resumes from any moment
        for path in paths:
            try:
                build_caches(RunFolder(path), slot.device)
            except Exception:  # the runs that need this cache will meet the same fault, and fail with its cause
                logger.exception("The caches of %s cannot be built", path)


class Train(Checkpointable):
    def __call__(self, path: Path, slot: Slot) -> None:
        folder, launcher = RunFolder(path), Launcher([slot], interruptions=_SLURMS_SIGNALS)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        try:
            [outcome] = launcher.run([Task(folder)])
        finally:
            launcher.stop()
        if not folder.is_done():
            if not outcome.failure:  # Slurm signals every process, and this one may be the last to hear
                time.sleep(_SECONDS_FOR_OWN_SIGNAL)
            sys.exit(outcome.failure or 1)
