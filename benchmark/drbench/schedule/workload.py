"""What each run will cost, and which caches it needs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from drbench.schedule.devices import Slot
from drbench.schedule.grid import Variant
from drbench.schedule.launcher import Task
from drbench.schedule.preflight import ReadyRun
from drbench.schedule.rehearsal import method_of, outline_of
from drbench.spec import WEIGHTS
from drbench.training.caches import Caches
from drbench.training.compilation import training_flops
from drbench.training.device import Compute


class Workload:
    def __init__(self, runs: Sequence[ReadyRun]) -> None:
        self._flops: dict[object, int] = {}
        self._caches: dict[object, Caches] = {}
        self.costs = {run.folder: self._cost(run) for run in runs}
        self.runs = sorted(runs, key=lambda run: -self.costs[run.folder])
        """The longest first, so that none is left to finish alone."""

    def tasks(self) -> list[Task]:
        return [Task(run.folder, partial(self._missing_caches, run)) for run in self.runs]

    def caches_on(self, run: ReadyRun, slot: Slot) -> Caches:
        return self.caches(run, Compute.on(slot.own_device, run.spec.recipe.precision).dtype)

    def caches(self, run: ReadyRun, dtype: torch.dtype) -> Caches:
        variant, digest = run.variant, run.spec.weights.get(WEIGHTS, "")
        outline = outline_of(variant)
        key = (run.spec.dataset, outline, digest, variant.recipe.preprocess, dtype)
        if key not in self._caches:
            folder = Path(run.job.cache)
            self._caches[key] = Caches.plan(
                run.dataset, variant.network, digest, variant.recipe, outline, dtype, folder
            )
        return self._caches[key]

    def _missing_caches(self, run: ReadyRun, slot: Slot) -> set[Path]:
        return {cache.folder for cache in self.caches_on(run, slot).to_write()}

    def _cost(self, run: ReadyRun) -> float:
        """In floating-point operations, roughly."""
        variant, recipe, outline = run.variant, run.spec.recipe, outline_of(run.variant)
        if outline not in self._flops:
            self._flops[outline] = training_flops(outline, recipe.image_size)
        if variant not in self._flops:
            self._flops[variant] = _head_flops(variant, run.dataset.card.num_grades)
        return (self._flops[outline] + self._flops[variant]) * len(run.dataset.samples) * recipe.epochs


def _head_flops(variant: Variant, num_grades: int) -> int:
    method = method_of(variant, num_grades, files=None)
    trained = sum(parameter.numel() for parameter in method.parameters() if parameter.requires_grad)
    return 6 * trained * max(1, method.task.num_tokens)
