"""Tells the logger `drbench` what a grid is doing, for programs that have no terminal to draw on."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from drbench.schedule.launcher import Outcome
from drbench.schedule.remaining import Remaining
from drbench_datasets.parallel import Progress, silent

logger = logging.getLogger("drbench")


class LogObserver:
    def note(self, message: str) -> None:
        logger.info("%s", message)

    def warn(self, message: str) -> None:
        logger.warning("%s", message)

    def checking(self) -> AbstractContextManager[Progress]:
        return nullcontext(silent)

    def training(self, remaining: Remaining) -> AbstractContextManager[Self]:
        return nullcontext(self)

    def show(self, active: object) -> None:
        """A log has no place for progress bars."""

    def ended(self, outcome: Outcome) -> None:
        is_troubled = outcome.failure or outcome.folder.diverged_fits()
        logger.log(logging.WARNING if is_troubled else logging.INFO, "%s", outcome)
