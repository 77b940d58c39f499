"""How long a grid will take, from a few timed steps of its models with random weights and inputs."""

import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from drbench.core.fits import SELECT
from drbench.launch import costs
from drbench.launch.devices import Slot
from drbench.plan.models import assembly_of, outline_of
from drbench.plan.runs import PlannedRun, Variant
from drbench.training.assembly import outline_backbone
from drbench.training.backbones import Backbone
from drbench.training.caches import CHUNK_ROWS, PrefixFeed, as_array, place_rows, run_frozen
from drbench.training.device import Compute, require_device
from drbench.training.speedups import quicken_backward
from drbench.training.trainer import Trainer
from drbench_datasets.cards import GRADE_FOLDERS, Card, Sample
from drbench_datasets.dataset import Dataset
from drbench_datasets.protocols import protocol_of
from drbench_datasets.root import Root

_LONG_ENOUGH = 0.7  # seconds of one timing
_MOST_IMAGES = 2048
_SECONDS_AROUND_A_RUN = 1.0  # to open its data and to write its result


def grid_seconds(runs: Sequence[PlannedRun], cached: Collection[PlannedRun], root: Root, slots: list[Slot]) -> float:
    """The time until the last run ends. The frozen layers' output must first be cached for all but the `cached`."""
    counts = cache(partial(costs.image_counts, root))
    watches = {slot.found.name: Stopwatch(slot, counts) for slot in slots}
    times = {model: {run: watch.training(run) for run in runs} for model, watch in watches.items()}
    first, caching = slots[0], {}
    for run in (run for run in runs if run not in cached):
        for key, name, views in costs.prefix_caches(run):
            seconds = watches[first.found.name].view(run.variant, first.caching_threads)
            caching[key] = views * sum(counts(name)) * seconds
    builders = 1 if first.caching_threads else len({slot.gpu for slot in slots})
    ends = [max([*caching.values(), sum(caching.values()) / builders])] * len(slots)
    for run in sorted(runs, key=times[first.found.name].__getitem__, reverse=True):  # in the launcher's order
        free = ends.index(min(ends))
        ends[free] += times[slots[free].found.name][run]
    return max(ends)


class Stopwatch:
    """Times work in one slot, and each kind of work only once."""

    def __init__(self, slot: Slot, counts: costs.Counts) -> None:
        require_device(slot.own_device)
        self._slot, self._counts = slot, counts
        self._backbones: dict[Backbone, Backbone] = {}
        self._paces: dict[object, float] = {}

    def training(self, run: PlannedRun) -> float:
        """The seconds of a run whose caches are built."""
        variant, recipe, splits = run.variant, run.variant.recipe, protocol_of(run.protocol).split_count
        trained, predicted, _ = costs.split_sizes(run, self._counts)
        shown, flops = costs.shown_images(recipe, trained / splits), costs.flops_per_image(variant)
        # A heavy step's time follows its arithmetic, whatever the method, so that one timing does for them all.
        own = (variant.name, recipe.batch_size, flops, round(math.log(shown, 4))) if costs.is_light(variant) else ()
        most, share = min(shown, _MOST_IMAGES if own else 2 * recipe.batch_size), predicted / splits / shown
        if (key := (outline_of(variant), recipe.precision, recipe.augment == "strong", own)) not in self._paces:
            self._paces[key] = self._seconds_each(partial(self._epoch, variant, share), most) / flops
        uncached = self.view(variant) * variant.method.method.training_views if recipe.augment == "strong" else 0
        images = splits * (variant.tune or 1) * recipe.epochs * shown
        return _SECONDS_AROUND_A_RUN + images * (self._paces[key] * flops + uncached)

    def view(self, variant: Variant, threads: int = 0) -> float:
        """The seconds that the frozen layers take for one image."""

        def frozen_pass(count: int) -> Callable[[], object]:
            return partial(run_frozen, self._backbone(variant), _images(variant, count, compute.device), compute)

        compute = Compute.on(self._slot.own_device, variant.recipe.precision)
        if (key := (outline_of(variant), compute, threads)) not in self._paces:
            self._paces[key] = self._seconds_each(frozen_pass, CHUNK_ROWS[compute.device.type], threads)
        return self._paces[key]

    def _epoch(self, variant: Variant, predicted_share: float, count: int) -> Callable[[], object]:
        assembly, compute = assembly_of(variant), Compute.on(self._slot.own_device, variant.recipe.precision)
        shapes = run_frozen(assembly.outline, _images(variant, 1, torch.device("meta")), compute)
        noise = [torch.rand(count, *part.shape[1:]).to(part.dtype) for part in shapes]
        # Real features are correlated, and that slows an estimator's solver.
        rows = [as_array(part.cumsum(dim=1) if part.ndim == 2 else part) for part in noise]
        grader = assembly.grader(self._backbone(variant).twin(), compute)
        quicken_backward(grader.backbone, compute)
        feed = PrefixFeed(place_rows(rows, compute, resident=True), 0)
        recipe = replace(variant.recipe, min_epoch_steps=0)
        trainer = Trainer(grader, feed, without_files(count), np.arange(count), recipe, seed=0)
        parts = {SELECT: np.arange(max(1, round(count * predicted_share))) % count}
        return lambda: (trainer.train_epoch(recipe.epochs // 2 + 1), trainer.validate(parts))

    def _backbone(self, variant: Variant) -> Backbone:
        """Initialising a large network in earnest would take longer than timing it."""
        if (outline := outline_of(variant)) not in self._backbones:
            empty = outline_backbone(variant.network, variant.recipe, needs_tokens=outline.needs_tokens)
            self._backbones[outline] = empty.to_empty(device=self._slot.own_device)
            for each in (*empty.model.parameters(), *empty.model.buffers()):
                is_matrix = isinstance(each, torch.nn.Parameter) and each.ndim > 1
                each.data.uniform_(-0.02, 0.02) if is_matrix else each.data.fill_(1)
        return self._backbones[outline]

    def _seconds_each(self, prepare: Callable[[int], Callable[[], object]], most: int, threads: int = 0) -> float:
        """Time work on more and more images, each time after a warm-up, and give the seconds for one."""
        usual, compute, count = torch.get_num_threads(), Compute.on(self._slot.own_device), 2
        torch.set_num_threads(usual if "OMP_NUM_THREADS" in os.environ else threads or self._slot.threads)
        try:
            while True:
                (work := prepare(count))()
                started = clock(compute)
                work()
                if (seconds := clock(compute) - started) > _LONG_ENOUGH or count >= most:
                    return seconds / count
                count = min(most, count * 4)
        finally:
            torch.set_num_threads(usual)


def clock(compute: Compute) -> float:
    if compute.is_gpu:
        torch.cuda.synchronize(compute.device)
    return time.perf_counter()


def without_files(count: int) -> Dataset:
    """A dataset that has only names and grades, for work that starts from cached features."""
    names = (f"{index:015x}" for index in range(count))
    samples = (
        Sample(name, Path(name), index % len(GRADE_FOLDERS), "train", None, name, name, blank=False)
        for index, name in enumerate(names)
    )
    return Dataset(Card("speed", "speed", synthetic=True), tuple(samples))


def _images(variant: Variant, count: int, device: torch.device) -> torch.Tensor:
    size = variant.recipe.image_size
    return torch.rand(count, size, size, 3, device=device).permute(0, 3, 1, 2)
