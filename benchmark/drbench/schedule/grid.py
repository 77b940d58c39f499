"""Expands what a user asked for into runs. Needs neither data nor weights."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from drbench.backbones import DEFAULT_BACKBONE, LATER_BACKBONES, backbone_card
from drbench.errors import InputError, Problems
from drbench.schedule.assignments import Assignment
from drbench.schedule.choices import MAX_RUNS as MAX_RUNS
from drbench.schedule.choices import Choices, look_up, require_selecting_images
from drbench.schedule.choices import Parsed as Parsed
from drbench.schedule.choices import dataset_names as dataset_names
from drbench.schedule.request import Request as Request
from drbench.schedule.variants import Variant as Variant
from drbench.schedule.variants import resolve as resolve
from drbench.schedule.variants import tuned
from drbench.settings import Value, field_names
from drbench.spec import LATER_KEYS, WEIGHTS
from drbench.suites import SuiteCell
from drbench.training.plugins import all_methods, name_notes
from drbench_datasets.files import fold
from drbench_datasets.root import Root
from drbench_methods.registry import Registered

_SLOW_TO_PLAN = 2000  # runs


@dataclass(frozen=True)
class PlannedRun:
    variant: Variant
    dataset: str
    seed: int
    protocol: str = "paper"
    others: tuple[str, ...] = ()

    @property
    def record(self) -> dict[str, Any]:
        """As a dry run lists it."""
        variant = self.variant
        names = {"method": variant.name, "backbone": variant.backbone.name, "dataset": self.dataset, "seed": self.seed}
        return {**names, "settings": variant.settings, **({"others": list(self.others)} if self.others else {})}


@dataclass(frozen=True)
class Grid:
    runs: list[PlannedRun]
    warnings: list[str]


def expand(request: Request, root: Root, note: Callable[[str], None] = lambda message: None) -> Grid:
    """Raises `InputError` with every name and value that is wrong."""
    known = all_methods(request.plugins)
    choices = look_up(request, root, {name: field_names(each.method.Config) for name, each in known.items()})
    cells = [(known[fold(cell.method)], backbone_card(cell.backbone), cell) for cell in _cells(choices, known)]
    sweeps = [
        {**{key: (value,) for key, value in cell.settings}, **_sweep(choices.assignments, method, backbone.name)}
        for method, backbone, cell in cells
    ]
    size = len(choices.datasets) * len(choices.seeds) * sum(math.prod(map(len, sweep.values())) for sweep in sweeps)
    if size > MAX_RUNS:
        raise InputError(f"This grid has {size:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values or seeds.")
    if size >= _SLOW_TO_PLAN:
        note(f"Planning {size:,} runs.")
    variants: dict[object, Variant] = {}
    problems = Problems()
    for (method, backbone, _), sweep in zip(cells, sweeps, strict=True):
        assigned = _sweep(choices.assignments, method, backbone.name)
        swept = tuple(key for key, values in sweep.items() if len(values) > 1 or key not in assigned)
        for values in itertools.product(*sweep.values()):
            with problems.collect():
                flags = dict(zip(sweep, values, strict=True))
                variant = tuned(resolve(method, backbone, choices.profile, flags), flags, request.tune)
                if variant.recipe.decode == "thresholds":
                    require_selecting_images(request.protocol, "decode=thresholds has nothing to fit its cuts on")
                key = variant.name, backbone.name, variant.weights, variant.pinned, *variant.settings.values()
                if key not in variants or len(swept) < len(variants[key].swept):
                    variants[key] = replace(variant, swept=swept)
    problems.raise_any()
    runs = itertools.product(choices.datasets, variants.values(), choices.seeds)
    return Grid(
        [PlannedRun(variant, name, seed, request.protocol, choices.datasets[name]) for name, variant, seed in runs],
        _warnings(choices, variants.values()),
    )


def _cells(choices: Choices, known: Mapping[str, Registered]) -> list[SuiteCell]:
    suite = choices.suite
    presets = [known[name].preset for name in choices.methods]
    if suite is None:
        return [
            SuiteCell(preset.name, backbone)
            for preset in presets
            for backbone in choices.backbones or [preset.backbone or DEFAULT_BACKBONE]
        ]
    presets = presets or [known[name].preset for name in dict.fromkeys(cell.method for cell in suite.cells)]
    cells = [
        cell
        for preset in presets
        for cell in suite.cells_of(preset.name, choices.backbones or ([preset.backbone] if preset.backbone else []))
    ]
    if not cells:
        raise InputError(f"The suite {suite.name} has none of these methods on these backbones. Leave out --suite.")
    return cells


def _warnings(choices: Choices, variants: Collection[Variant]) -> list[str]:
    warnings = [
        f"--set {assignment.target} has no effect on these methods and backbones."
        for assignment in choices.assignments
        if not any(assignment.reaches(variant.method, variant.backbone.name) for variant in variants)
    ]
    warnings += name_notes({variant.name: variant.method for variant in variants}.values())
    if choices.profile.stand_ins and any(assignment.key.endswith(WEIGHTS) for assignment in choices.assignments):
        warnings.append(f"The {choices.profile.name} profile uses random stand-ins, and reads no weights.")
    for variant in variants:
        name = variant.name
        for key in field_names(variant.config).keys() & LATER_KEYS:
            warnings.append(
                f"{name} has its own setting {key}, so --set {key} means that one. Other methods get the shared one "
                f"by name, as in --set mse.{key}=VALUE."
            )
        defining = variant.method.preset.settings.keys() & variant.overrides.keys()
        for each in (each for each in choices.assignments if each.key in defining and each.scope != fold(name)):
            parent = variant.method.method.name
            warnings.append(
                f"--set {each.target} also replaces the {each.key} that makes {name} what it is, so it may now equal "
                f"{parent}. To spare it, name the method, as in --set {parent}.{each.key}={each.values[0]}."
            )
        if fold(name) in LATER_BACKBONES:
            warnings.append(f"{name} is also the name of a backbone, so --set {name}.KEY reaches both.")
        if variant.tune and not variant.search_space:
            warnings.append(f"--tune has nothing to draw for {name}, since all that it would tune is fixed.")
    return list(dict.fromkeys(warnings))


def _sweep(assignments: Sequence[Assignment], method: Registered, backbone: str) -> dict[str, Sequence[Value]]:
    """A scoped assignment beats a general one, and a later one an earlier one."""
    ordered = sorted(assignments, key=lambda assignment: assignment.scope is not None)
    return {assignment.key: assignment.values for assignment in ordered if assignment.reaches(method, backbone)}
