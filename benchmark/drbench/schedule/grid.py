"""Expands what a user asked for into runs. Needs neither data nor weights."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from drbench.backbones import DEFAULT_BACKBONE, BackboneCard, backbone_card
from drbench.errors import InputError, Problems, unknown
from drbench.profiles import PROFILES, Profile
from drbench.schedule.assignments import WEIGHTS, Assignment, parse_assignment, split_list
from drbench.settings import Value, build, differences, values_of
from drbench.spec import Recipe
from drbench_datasets.cards import CARDS, PAPER_DATASETS
from drbench_datasets.files import fold
from drbench_datasets.root import Root
from drbench_methods.registry import Registered, registry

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


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Grid:
    runs: list[PlannedRun]
    warnings: list[str]


def expand(request: Request, root: Root) -> Grid:
    """Raises `InputError` with every name and value that is wrong."""
    known, problems = registry(), Problems()

    def each(items: Iterable[str], parse: Callable[[str], Parsed]) -> list[Parsed]:
        parsed = []
        for item in items:
            with problems.collect():
                parsed.append(parse(item))
        return parsed

    def listed(flag: str, text: str | None, everything: Iterable[str] = ()) -> list[str]:
        if text is not None and not split_list(text):
            problems.add(f"{flag} is empty. Give one or more, separated by commas.")
        groups = (list(everything) or [item] if fold(item) == "all" else [item] for item in split_list(text or ""))
        return list(itertools.chain.from_iterable(groups))

    if request.methods is None:
        problems.add("Say what to train with --methods, such as --methods dodr,corn. `bench list` shows the choices.")
    dataset_names = {name: name for name in (*CARDS, *root.names())}
    methods = each(listed("--methods", request.methods, known), _chooser("method", known))
    datasets = each(listed("--datasets", request.datasets, PAPER_DATASETS), _chooser("dataset", dataset_names))
    backbones = each(listed("--backbone", request.backbones), backbone_card)
    seeds = each(listed("--seeds", request.seeds), _seed)
    profiles = each([request.profile], _chooser("profile", PROFILES))
    assignments = each(request.assignments, lambda text: parse_assignment(text, known))
    problems.raise_any()

    pairs = [
        (method, backbone)
        for method in methods
        for backbone in backbones or [backbone_card(method.preset.backbone or DEFAULT_BACKBONE)]
    ]
    datasets, seeds = list(dict.fromkeys(datasets or PAPER_DATASETS)), list(dict.fromkeys(seeds))
    sweeps = [_sweep(assignments, method, backbone.name) for method, backbone in pairs]
    if (size := len(datasets) * len(seeds) * sum(math.prod(map(len, sweep.values())) for sweep in sweeps)) > MAX_RUNS:
        raise InputError(f"This grid has {size:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values or seeds.")
    variants: dict[object, Variant] = {}
    for (method, backbone), sweep in zip(pairs, sweeps, strict=True):
        for values in _combinations(sweep):
            with problems.collect():
                variant = resolve(method, backbone, profiles[0], values)
                variants[variant.name, backbone.name, variant.weights, *variant.settings.values()] = variant
    problems.raise_any()

    warnings = [
        f"--set {assignment.target} has no effect on these methods and backbones."
        for assignment in assignments
        if not any(assignment.reaches(method, backbone.name) for method, backbone in pairs)
    ]
    if profiles[0].stand_ins and any(assignment.key.endswith(WEIGHTS) for assignment in assignments):
        warnings.append(f"The {profiles[0].name} profile uses random stand-ins, and reads no weights.")
    return Grid(
        [PlannedRun(v, dataset, seed) for dataset in datasets for v in variants.values() for seed in seeds], warnings
    )


def resolve(method: Registered, backbone: BackboneCard, profile: Profile, flags: Mapping[str, Value]) -> Variant:
    """Later wins: backbone, profile, preset, flags."""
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


def _sweep(assignments: Sequence[Assignment], method: Registered, backbone: str) -> dict[str, tuple[str, ...]]:
    """A scoped assignment beats a general one, and a later one an earlier one."""
    ordered = sorted(assignments, key=lambda assignment: assignment.scope is not None)
    return {assignment.key: assignment.values for assignment in ordered if assignment.reaches(method, backbone)}


def _combinations(sweep: Mapping[str, Sequence[str]]) -> Iterator[dict[str, str]]:
    return (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))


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
