"""Expands what a user asked for into runs. Needs neither data nor weights."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from drbench.backbones import DEFAULT_BACKBONE, BackboneCard, backbone_card, network_of
from drbench.errors import InputError, Problems, unknown
from drbench.profiles import PROFILES, Profile
from drbench.schedule.assignments import Assignment, parse_assignment
from drbench.settings import Value, build, differences, split_list, values_of
from drbench.spec import WEIGHTS, Recipe
from drbench.suites import SUITES, Suite, SuiteCell
from drbench.training.plugins import all_methods
from drbench_datasets.cards import CARDS, PAPER_DATASETS
from drbench_datasets.files import fold
from drbench_datasets.protocols import PROTOCOLS
from drbench_datasets.root import Root
from drbench_methods.registry import Registered

MAX_RUNS = 100_000

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Request:
    """The flags of `bench run`, as typed."""

    methods: str | None = None
    datasets: str | None = None
    backbones: str | None = None
    seeds: str = "0,1,2"
    profile: str = "paper"
    assignments: Sequence[str] = ()
    suite: str | None = None
    plugins: Sequence[Path] = ()
    protocol: str = "paper"


@dataclass(frozen=True, eq=False)
class Variant:
    """A method on a backbone, with every setting resolved."""

    method: Registered
    backbone: BackboneCard
    profile: Profile
    recipe: Recipe
    config: Any
    weights: str | None
    """The user's own file for the backbone."""

    @property
    def name(self) -> str:
        return self.method.preset.name

    @property
    def network(self) -> BackboneCard:
        return network_of(self.backbone, self.profile.stand_ins)

    @property
    def settings(self) -> dict[str, Value]:
        return {**values_of(self.recipe), **values_of(self.config)}

    @property
    def overrides(self) -> dict[str, Value]:
        return differences(self.settings, resolve(self.method, self.backbone, self.profile, {}).settings)


@dataclass(frozen=True)
class PlannedRun:
    variant: Variant
    dataset: str
    seed: int
    protocol: str = "paper"


@dataclass(frozen=True)
class Grid:
    runs: list[PlannedRun]
    warnings: list[str]


@dataclass(frozen=True)
class _Choices:
    """A request whose names have been looked up."""

    known: dict[str, Registered]
    methods: list[Registered]
    backbones: list[str]
    datasets: list[str]
    seeds: list[int]
    profile: Profile
    suite: Suite | None
    assignments: list[Assignment]


def expand(request: Request, root: Root) -> Grid:
    """Raises `InputError` with every name and value that is wrong."""
    choices = _look_up(request, root)
    cells = [(choices.known[fold(cell.method)], backbone_card(cell.backbone), cell) for cell in _cells(choices)]
    sweeps = [
        {**{key: (value,) for key, value in cell.settings}, **_sweep(choices.assignments, method, backbone.name)}
        for method, backbone, cell in cells
    ]
    size = len(choices.datasets) * len(choices.seeds) * sum(math.prod(map(len, sweep.values())) for sweep in sweeps)
    if size > MAX_RUNS:
        raise InputError(f"This grid has {size:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values or seeds.")
    variants: dict[object, Variant] = {}
    problems = Problems()
    for (method, backbone, _), sweep in zip(cells, sweeps, strict=True):
        for values in itertools.product(*sweep.values()):
            with problems.collect():
                variant = resolve(method, backbone, choices.profile, dict(zip(sweep, values, strict=True)))
                variants[variant.name, backbone.name, variant.weights, *variant.settings.values()] = variant
    problems.raise_any()
    runs = itertools.product(choices.datasets, variants.values(), choices.seeds)
    return Grid(
        [PlannedRun(variant, name, seed, request.protocol) for name, variant, seed in runs],
        _warnings(choices, variants.values()),
    )


def dataset_names(text: str, root: Root) -> list[str]:
    """What `--datasets` names."""
    names, known = _listed("--datasets", text, PAPER_DATASETS), dict.fromkeys([*CARDS, *root.names()])
    if strays := [name for name in names if fold(name) not in known]:
        raise InputError(*(str(unknown("dataset", name, known)) for name in strays))
    return list(dict.fromkeys(map(fold, names)))


def _listed(flag: str, text: str, everything: Iterable[str]) -> list[str]:
    if not split_list(text):
        raise InputError(f"{flag} is empty. Give one or more, separated by commas.")
    groups = (list(everything) or [item] if fold(item) == "all" else [item] for item in split_list(text))
    return list(itertools.chain.from_iterable(groups))


def _look_up(request: Request, root: Root) -> _Choices:
    known, problems = all_methods(request.plugins), Problems()

    def each(items: Iterable[str], parse: Callable[[str], Parsed]) -> list[Parsed]:
        parsed = []
        for item in items:
            with problems.collect():
                parsed.append(parse(item))
        return parsed

    def listed(flag: str, text: str | None, everything: Iterable[str] = ()) -> list[str]:
        with problems.collect():
            return [] if text is None else _listed(flag, text, everything)
        return []

    if request.methods is None and request.suite is None:
        problems.add(
            "Say what to train, such as --methods dodr,corn or --suite table1. `bench list` shows the choices."
        )
    methods = each(listed("--methods", request.methods, known), _chooser("method", known))
    datasets = []
    with problems.collect():
        datasets = [] if request.datasets is None else dataset_names(request.datasets, root)
    backbones = [card.name for card in each(listed("--backbone", request.backbones), backbone_card)]
    seeds = each(listed("--seeds", request.seeds), _seed)
    profiles = each([request.profile], _chooser("profile", PROFILES))
    if request.protocol not in PROTOCOLS:
        problems.add(*unknown("protocol", request.protocol, PROTOCOLS).problems)
    suites = each([] if request.suite is None else [request.suite], _chooser("suite", SUITES))
    assignments = each(request.assignments, lambda text: parse_assignment(text, known))
    problems.raise_any()
    suite = suites[0] if suites else None
    datasets = datasets or list(suite.datasets if suite else PAPER_DATASETS)
    return _Choices(known, methods, backbones, datasets, list(dict.fromkeys(seeds)), profiles[0], suite, assignments)


def _cells(choices: _Choices) -> list[SuiteCell]:
    suite = choices.suite
    presets = [method.preset for method in choices.methods]
    if suite is None:
        return [
            SuiteCell(preset.name, backbone)
            for preset in presets
            for backbone in choices.backbones or [preset.backbone or DEFAULT_BACKBONE]
        ]
    presets = presets or [choices.known[name].preset for name in dict.fromkeys(cell.method for cell in suite.cells)]
    cells = [
        cell
        for preset in presets
        for cell in suite.cells_of(preset.name, choices.backbones or ([preset.backbone] if preset.backbone else []))
    ]
    if not cells:
        raise InputError(f"The suite {suite.name} has none of these methods on these backbones. Leave out --suite.")
    return cells


def _warnings(choices: _Choices, variants: Collection[Variant]) -> list[str]:
    warnings = [
        f"--set {assignment.target} has no effect on these methods and backbones."
        for assignment in choices.assignments
        if not any(assignment.reaches(variant.method, variant.backbone.name) for variant in variants)
    ]
    if choices.profile.stand_ins and any(assignment.key.endswith(WEIGHTS) for assignment in choices.assignments):
        warnings.append(f"The {choices.profile.name} profile uses random stand-ins, and reads no weights.")
    return warnings


def resolve(method: Registered, backbone: BackboneCard, profile: Profile, flags: Mapping[str, Value]) -> Variant:
    """Later wins: backbone, profile, preset, and the values from a suite and the flags."""
    values = {
        "trainable_blocks": backbone.trainable_blocks,
        **profile.settings,
        **method.method.profiles.get(profile.name, {}),
        **method.preset.settings,
        **flags,
    }
    try:
        recipe = build(Recipe, values)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    try:
        config = build(method.method.Config, values)
    except ValueError as error:
        raise InputError(f"{method.preset.name}: {error}.") from None
    weights = str(values[WEIGHTS]) if WEIGHTS in values and not profile.stand_ins else None
    return Variant(method, backbone, profile, recipe, config, weights)


def _sweep(assignments: Sequence[Assignment], method: Registered, backbone: str) -> dict[str, Sequence[Value]]:
    """A scoped assignment beats a general one, and a later one an earlier one."""
    ordered = sorted(assignments, key=lambda assignment: assignment.scope is not None)
    return {assignment.key: assignment.values for assignment in ordered if assignment.reaches(method, backbone)}


def _chooser(kind: str, choices: Mapping[str, Parsed]) -> Callable[[str], Parsed]:
    def choose(name: str) -> Parsed:
        if fold(name) not in choices:
            raise unknown(kind, name, choices)
        return choices[fold(name)]

    return choose


def _seed(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InputError(f"--seeds takes whole numbers from 0 to 999,999,999, such as 0,1,2, not '{text}'.")
    return int(text)
