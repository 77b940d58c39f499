"""What a grid will cost: its disk space, each run's arithmetic and caches."""

import shutil
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path

from rich.filesize import decimal

from drbench.core.spec import WEIGHTS
from drbench.errors import InputError, Problems
from drbench.launch.devices import Slot, shared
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

_LIGHT_STEP = 2e10  # floating-point operations, which take a GPU less time than Python takes to ask for them


class Workload:
    """The unfinished runs of a grid, with the arithmetic and the caches that each needs."""

    def __init__(self, runs: Sequence[ReadyRun]) -> None:
        self._caches: dict[object, Caches] = {}
        self.costs: dict[RunFolder, int] = {}
        """Each run's floating-point operations, roughly."""
        for run in runs:
            images = len(run.dataset.samples) * run.spec.recipe.epochs * run.spec.fit_count
            self.costs[run.folder] = images * flops_per_image(run.variant, run.dataset.card.num_grades)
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
        plans = (self.caches_on(run, slot) for slot in set(slots) if not slot.problem for run in self.runs)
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
    counts = cache(lambda name: _counts(root, name))
    sizes: dict[Variant, tuple[int, int, int]] = {}
    problems = Problems()
    for run in runs:
        if run.variant not in sizes:
            with problems.collect():
                sizes[run.variant] = _sizes(run.variant, root.card(run.dataset).num_grades, slot)
    problems.raise_any()

    caches: dict[object, int] = {}
    results = 0
    for run in runs:
        variant, recipe, (train, others) = run.variant, run.variant.recipe, counts(run.dataset)
        parameters, dim, view_bytes = sizes[variant]
        for name in (run.dataset, *run.others):
            images = (name, recipe.image_size, recipe.preprocess)
            caches[images] = sum(counts(name)) * 3 * recipe.image_size**2
            prefix = (images, variant.backbone.name, variant.weights, outline_of(variant).hidden_kind, view_bytes)
            caches[prefix, cached_views(recipe)] = cached_views(recipe) * sum(counts(name)) * view_bytes
        tested = predicted = others
        if protocol_of(run.protocol).has_folds:
            tested = train + others
            predicted = round(tested * (1 + (FOLDS - 1) * HOLDOUT_SHARE))
        elif run.others:
            sources = sources_of(run.protocol, run.dataset, run.others)
            tested = sum(sum(counts(name)) for name in (run.dataset, *run.others) if name not in sources)
            predicted = tested + sum(counts(name)[1] for name in sources)
        per_image = recipe.epochs * (6 + 4 * root.card(run.dataset).num_grades) * (2 if variant.tune else 1)
        results += 4 * dim * tested + per_image * predicted
        if keep_weights:
            results += 4 * parameters * protocol_of(run.protocol).split_count
    return sum(caches.values()), results


def default_slots(slots: list[Slot], variants: Iterable[Variant]) -> list[Slot]:
    """Let runs share each GPU if they are all light."""
    steps = (flops_per_image(variant) * variant.recipe.batch_size for variant in variants)
    return shared(slots) if slots[0].gpu is not None and max(steps, default=0) < _LIGHT_STEP else slots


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
    return frozen + training_flops(outline, size) + head


def _sizes(variant: Variant, num_grades: int, slot: Slot) -> tuple[int, int, int]:
    """The number of trained parameters, the pooled feature's length, and a cached view's bytes."""
    outline, recipe = outline_of(variant), variant.recipe
    trained = sum(trained_size(variant, num_grades))
    dtype = slot.dtype(recipe.precision)
    columns = hidden_columns(outline, recipe.image_size, dtype) if outline.has_frozen_part else ()
    return trained, task_for(outline, recipe, num_grades).dim, sum(column.nbytes for column in columns)


def _counts(root: Root, name: str) -> tuple[int, int]:
    """The number of a dataset's training images, and of all its others."""
    counts = {split: sum(by_grade) for split, by_grade in root.card(name).counts.items()}
    counts |= {
        split: sum(map(bool, map(str.strip, read_table_text(path).split("\n"))))
        for split, path in root.split_lists(name).items()
    }
    return counts.pop("train", 0), sum(counts.values())
