"""What a grid will cost: its disk space, each run's arithmetic and caches."""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from joblib import cpu_count
from rich.filesize import decimal

from drbench.core.spec import WEIGHTS, Recipe
from drbench.errors import InputError
from drbench.launch.devices import Slot
from drbench.launch.launcher import Task
from drbench.plan.checks import ReadyRun
from drbench.plan.models import assembly_of, method_of, outline_of, trained_size
from drbench.plan.runs import PlannedRun, Variant
from drbench.results.folder import RunFolder
from drbench.training.caches import Caches, cached_views, hidden_columns
from drbench.training.grader import feature_shapes, task_for
from drbench.training.speedups import frozen_flops, training_flops
from drbench_datasets.caches import ArrayCache
from drbench_datasets.cards import GRADE_FOLDERS, read_table_text
from drbench_datasets.protocols import FOLDS, HOLDOUT_SHARE, protocol_of, sources_of
from drbench_datasets.root import Root

Counts = Callable[[str], tuple[int, int]]

_BOOKKEEPING = 10**6  # the arithmetic that would take as long as handling one image does
_LIGHT_STEP = 2e10  # floating-point operations, which take a GPU less time than Python takes to ask for them
_BYTES_OF_A_LIGHT_RUN = 3.5e9  # on a GPU: its context, and the backbone while it builds a cache
_MAX_JOBS_ON_A_GPU = 4  # their kernels take turns


class Workload:
    """The unfinished runs of a grid, with the arithmetic and the caches that each needs."""

    def __init__(self, runs: Sequence[ReadyRun]) -> None:
        self._caches: dict[object, Caches] = {}
        self.costs: dict[RunFolder, int] = {}
        """Each run's floating-point operations, roughly."""
        for run in runs:
            flops = flops_per_image(run.variant, run.dataset.card.num_grades)
            epoch = flops * shown_images(run.spec.recipe, len(run.dataset.samples))
            self.costs[run.folder] = epoch * run.spec.recipe.epochs * run.spec.fit_count
        self.runs = sorted(runs, key=lambda run: -self.costs[run.folder])
        """The longest run comes first, so that none is left to finish alone."""

    def tasks(self) -> list[Task]:
        return [Task(run.folder, partial(self._missing_caches, run)) for run in self.runs]

    def caches_on(self, run: ReadyRun, slot: Slot) -> Caches:
        """The caches that the run reads in that slot. Runs that share them get the same object."""
        variant, recipe, digest = run.variant, run.variant.recipe, run.spec.weights.get(WEIGHTS, "")
        dtype = slot.dtype(recipe.precision)
        key = run.spec.dataset, *run.spec.others, outline_of(variant), digest, recipe.preprocess, recipe.augment, dtype
        if key not in self._caches:
            self._caches[key] = assembly_of(variant).caches(run.dataset, digest, dtype, Path(run.job.cache))
        return self._caches[key]

    def caches_to_write(self, slots: Iterable[Slot], folder: Path) -> list[ArrayCache]:
        """The caches that are still missing. Raises `InputError` if they would not fit into `folder`."""
        plans = (self.caches_on(run, slot) for slot in set(slots) if not slot.found.problem for run in self.runs)
        needed = {cache.folder: cache for plan in plans for cache in plan.to_write()}
        size, free = sum(cache.bytes_to_write() for cache in needed.values()), shutil.disk_usage(folder).free
        if size > free:
            raise InputError(
                f"The caches need {decimal(size)} in {folder}, which has {decimal(free)} free. "
                "Free some space, run fewer datasets at once, or point DRBENCH_CACHE at a larger disk."
            )
        return list(needed.values())

    def _missing_caches(self, run: ReadyRun, slot: Slot) -> set[Path]:
        return {cache.folder for cache in self.caches_on(run, slot).to_write()}


def estimate(runs: Sequence[PlannedRun], root: Root, slot: Slot, keep_weights: bool) -> tuple[int, int]:
    """The bytes that the caches and the results will take, by the split lists, or else by the datasets' cards."""
    counts, sizes = cache(partial(image_counts, root)), cache(_sizes)
    caches: dict[object, int] = {}
    results = 0
    for run in runs:
        variant, recipe, (_, predicted, tested) = run.variant, run.variant.recipe, split_sizes(run, counts)
        parameters, dim, view_bytes = sizes(variant, root.card(run.dataset).num_grades, slot)
        for name in () if variant.backbone.features else (run.dataset, *run.others):
            caches[name, recipe.image_size, recipe.preprocess] = sum(counts(name)) * 3 * recipe.image_size**2
        caches |= {key: views * sum(counts(name)) * view_bytes for key, name, views in prefix_caches(run)}
        per_image = recipe.epochs * (6 + 4 * root.card(run.dataset).num_grades) * (2 if variant.tune else 1)
        results += 4 * dim * tested + per_image * predicted
        if keep_weights:
            results += 4 * parameters * protocol_of(run.protocol).split_count
    return sum(caches.values()), results


def split_sizes(run: PlannedRun, counts: Counts) -> tuple[int, int, int]:
    """How many images the run's splits together train on, predict after each epoch, and test on."""
    train, others = counts(run.dataset)
    if protocol_of(run.protocol).has_folds:
        held = round((train + others) * (FOLDS - 1) * HOLDOUT_SHARE)
        return (train + others) * (FOLDS - 1) - held, train + others + held, train + others
    sources = sources_of(run.protocol, run.dataset, run.others)
    train, validation = (sum(counts(name)[part] for name in sources) for part in (0, 1))
    targets = sum(sum(counts(name)) for name in (run.dataset, *run.others) if name not in sources)
    return train, validation + targets, targets or others


def shown_images(recipe: Recipe, train: float) -> int:
    """How many images an epoch shows, for a training set of that size."""
    used = max(1, round(train * recipe.train_fraction))
    return used * max(1, math.ceil(recipe.min_epoch_steps / math.ceil(used / recipe.batch_size)))


def prefix_caches(run: PlannedRun) -> Iterator[tuple[object, str, int]]:
    """For each of the run's caches of frozen layers: a key by which runs share it, its dataset, and its views."""
    variant, recipe, outline = run.variant, run.variant.recipe, outline_of(run.variant)
    key = variant.backbone.name, variant.weights, outline.hidden_kind, recipe.image_size, recipe.preprocess
    for name in (run.dataset, *run.others) if outline.has_frozen_part and not variant.backbone.features else ():
        yield (*key, recipe.precision, cached_views(recipe), name), name, cached_views(recipe)


def default_slots(slots: list[Slot], runs: Iterable[PlannedRun | ReadyRun], jobs: int | None) -> list[Slot]:
    """Unless `jobs` is given, let light runs share each GPU, as far as the cores and its memory allow."""
    if jobs or slots[0].gpu is None or not all(is_light(run.variant) for run in runs):
        return slots
    counts = range(2, min(_MAX_JOBS_ON_A_GPU, cpu_count() // len(slots)) + 1)
    every = slots + [slot for count in counts for slot in slots if count * _BYTES_OF_A_LIGHT_RUN <= slot.found.free]
    return [replace(slot, threads=max(1, cpu_count() // len(every))) for slot in every]


def is_light(variant: Variant) -> bool:
    return flops_per_image(variant) * variant.recipe.batch_size < _LIGHT_STEP


@cache
def flops_per_image(variant: Variant, num_grades: int = len(GRADE_FOLDERS)) -> int:
    """The arithmetic that one image costs in one epoch, in the backbone and above it."""
    outline, size = outline_of(variant), variant.recipe.image_size
    frozen = frozen_flops(outline, size) if variant.recipe.augment == "strong" else 0
    _, num_tokens, _ = feature_shapes(outline, size)
    method = method_of(variant, num_grades, files=None)
    # Every protocol predicts about one image in five, at a third of a training pass.
    passes = 3 * method.loss_passes + method.predict_passes / FOLDS
    head = round(2 * passes * trained_size(variant, num_grades)[1] * max(1, num_tokens))
    return _BOOKKEEPING + method.training_views * (frozen + training_flops(outline, size) + head)


def _sizes(variant: Variant, num_grades: int, slot: Slot) -> tuple[int, int, int]:
    """The number of trained parameters, the pooled feature's length, and a cached view's bytes."""
    outline, recipe = outline_of(variant), variant.recipe
    trained = sum(trained_size(variant, num_grades))
    dtype = slot.dtype(recipe.precision)
    columns = hidden_columns(outline, recipe.image_size, dtype) if outline.has_frozen_part else ()
    return trained, task_for(outline, recipe, num_grades).dim, sum(column.nbytes for column in columns)


def image_counts(root: Root, name: str) -> tuple[int, int]:
    """The number of a dataset's training images, and of all its others."""
    counts = {split: sum(by_grade) for split, by_grade in root.card(name).counts.items()}
    for split, path in root.split_lists(name).items():
        counts[split] = sum(bool(line.strip()) for line in read_table_text(path).split("\n"))
    return counts.pop("train", 0), sum(counts.values())
