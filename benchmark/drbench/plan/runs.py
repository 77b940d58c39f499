"""Resolves a study's cells against the methods' classes. It imports torch, but needs neither data nor weights."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from drbench.core.backbones import TIMM_PREFIX, BackboneCard, backbone_card, network_of
from drbench.core.catalogue import PROFILES, TRAINING_KEYS, MethodCard, Profile
from drbench.core.decoders import FITTED
from drbench.core.settings import Value, build, differences, field_names, values_of
from drbench.core.spec import WEIGHTS, Axis, Recipe
from drbench.core.wording import Tell, ignore
from drbench.errors import InputError, Problems
from drbench.plan.cells import Cell, check_names, expand, reaches, require_validation
from drbench.plan.study import Assignment, Study
from drbench.training.plugins import all_methods, name_notes, place_of
from drbench.training.tuning import search_space
from drbench_datasets.cards import GRADE_FOLDERS
from drbench_datasets.files import fold
from drbench_datasets.protocols import protocol_of, require_one_scale
from drbench_datasets.root import Root
from drbench_methods import Estimator, Task
from drbench_methods.registry import Registered

_SLOW_TO_PLAN = 2000  # runs


@dataclass(frozen=True, eq=False)
class Variant:
    """A cell's method and backbone as real classes and cards, with every setting resolved."""

    method: Registered
    backbone: BackboneCard
    profile: Profile
    recipe: Recipe
    config: Any
    weights: str | None
    """The user's own file for the backbone."""
    tune: int = 0
    search_space: list[Axis] = field(default_factory=list)
    pinned: tuple[str, ...] = ()
    """The settings that would be drawn, had a flag or a suite not fixed them."""
    swept: tuple[str, ...] = ()
    """The settings whose sweep it belongs to. Without any, it is a row of its own."""

    @property
    def name(self) -> str:
        return self.method.preset.name

    @property
    def network(self) -> BackboneCard:
        return network_of(self.backbone, self.profile.stand_ins)

    @cached_property
    def settings(self) -> dict[str, Value]:
        return {**values_of(self.recipe), **values_of(self.config)}

    @cached_property
    def overrides(self) -> dict[str, Value]:
        """A pinned setting counts even at its default, since that too sets a tuned run apart."""
        settings, usual = self.settings, resolve(self.method, self.backbone, self.profile, {}).settings
        return {**differences(settings, usual), **{key: settings[key] for key in self.pinned}}


def resolve(method: Registered, backbone: BackboneCard, profile: Profile, flags: Mapping[str, Value]) -> Variant:
    """A later source of a setting wins: backbone, profile, preset, and then the suite and the flags."""
    preset = {key: value for key, value in method.preset.settings.items() if key not in profile.binding}
    values = {**method.method.profiles.get(profile.name, {}), **preset, **flags}
    shared = {key: value for key, value in values.items() if key not in field_names(method.method.Config)}
    depth = {"trainable_blocks": backbone.trainable_blocks}
    shared = {**depth, **profile.settings, **(depth if backbone.features else {}), **shared}
    if issubclass(method.method, Estimator):
        shared = {key: value for key, value in shared.items() if key not in TRAINING_KEYS}
        shared |= {"trainable_blocks": "none", "augment": "none"}
    try:
        recipe = build(Recipe, shared)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    try:
        config = build(method.method.Config, values)
    except ValueError as error:
        raise InputError(f"{method.preset.name}: {error}.") from None
    if issubclass(method.method, Estimator):
        recipe = replace(recipe, epochs=_count_candidates(method, method.method, config))
    if backbone.features:
        _refuse_what_needs_images(method, backbone, recipe, values)
    weights = str(values[WEIGHTS]) if WEIGHTS in values and not profile.stand_ins else None
    return Variant(method, backbone, profile, recipe, config, weights)


def _count_candidates(method: Registered, kind: type[Estimator], config: Any) -> int:
    try:
        if count := len(kind(Task(1, len(GRADE_FOLDERS)), config).candidates()):
            return count
        raise ValueError("the list is empty")
    except Exception as error:
        raise InputError(f"{place_of(method, error, 'candidates')} gives no list of candidates: {error!r}.") from None


def _refuse_what_needs_images(method: Registered, card: BackboneCard, recipe: Recipe, given: Collection[str]) -> None:
    needs_images = {
        "patch tokens": method.method.needs_tokens,
        **{key: key in given for key in ("image_size", WEIGHTS)},
        "trainable_blocks": recipe.trainable_blocks != "none",
        "augment": recipe.augment not in ("flip", "none"),
        "preprocess": recipe.preprocess != "none",
        "lora": recipe.lora,
    }
    if needs := [name for name, applies in needs_images.items() if applies]:
        raise InputError(
            f"{card.title} holds one row of features for each image, so {method.preset.name} cannot have its "
            f"{' or '.join(needs)}. Leave that method or setting out, or choose another --backbone."
        )


@dataclass(frozen=True)
class PlannedRun:
    """A run that lacks only the digests of its data and weights, and so its id."""

    variant: Variant
    dataset: str
    seed: int
    protocol: str
    others: tuple[str, ...] = ()


def plan_runs(study: Study, root: Root, note: Tell = ignore, warn: Tell = ignore) -> list[PlannedRun]:
    """Raises `InputError` with every name and value that is wrong."""
    known = all_methods(study.plugins)
    cards = {name: card_of(each) for name, each in known.items()}
    check_names(study, cards, root)
    study = _with_timm_tags(study)
    cells = expand(study, cards, root.names())
    if len(cells) * len(study.seeds) >= _SLOW_TO_PLAN:
        note(f"Planning {len(cells) * len(study.seeds):,} runs.")
    domains = {name: _others(cell, root) for name, cell in {cell.dataset: cell for cell in cells}.items()}
    variants: dict[object, Variant] = {}
    problems = Problems()
    for cell in (cell for cell in cells if cell.dataset == cells[0].dataset):  # every dataset has the same
        with problems.collect():
            variant = _variant(cell, known[fold(cell.method.name)])
            key = variant.name, variant.backbone.name, variant.weights, variant.pinned, *variant.settings.values()
            if key not in variants or len(variant.swept) < len(variants[key].swept):
                variants[key] = variant
    problems.raise_any()
    for warning in dict.fromkeys(_warnings(study, cards, variants.values())):
        warn(warning)
    runs = itertools.product(domains, variants.values(), study.seeds)
    return [PlannedRun(variant, name, seed, study.protocol, domains[name]) for name, variant, seed in runs]


def card_of(method: Registered) -> MethodCard:
    settings, preset = tuple(field_names(method.method.Config)), method.preset
    fixed, is_plugin = TRAINING_KEYS if issubclass(method.method, Estimator) else (), method.source is not None
    return MethodCard(preset.name, settings, backbone=preset.backbone, is_plugin=is_plugin, fixed=fixed)


def _with_timm_tags(study: Study) -> Study:
    def tagged(each: Assignment) -> Assignment:
        return replace(each, scope=backbone_card(each.scope).name) if each.scope.startswith(TIMM_PREFIX) else each

    backbones = tuple(name if (card := backbone_card(name)).features else card.name for name in study.backbone)
    return replace(study, backbone=backbones, settings=tuple(map(tagged, study.settings)))


def _others(cell: Cell, root: Root) -> tuple[str, ...]:
    if not protocol_of(cell.protocol).spans_datasets:
        return ()
    if not cell.others:
        raise InputError(
            f"--protocol {cell.protocol} tests on other datasets than it trains on. Name two or more in --datasets."
        )
    names = {cell.dataset, *cell.others, *filter(root.has, cell.optional_targets)}
    with (problems := Problems()).collect():
        require_one_scale([root.card(name) for name in names])
    problems.raise_any()
    return tuple(sorted(names - {cell.dataset}))


def _variant(cell: Cell, method: Registered) -> Variant:
    profile = PROFILES[cell.profile]
    variant = replace(resolve(method, backbone_card(cell.backbone), profile, cell.settings), swept=cell.swept)
    if variant.recipe.decode in FITTED:
        require_validation(cell.protocol, f"decode={variant.recipe.decode} has nothing to fit its cuts on")
    if not cell.tune:
        return variant
    fixed = [*method.preset.settings, *cell.method.fixed]
    space = search_space(method, variant.config, build(Recipe, profile.settings).lr, fixed)
    pinned = tuple(axis.key for axis in space if axis.key in cell.settings)
    drawn = [axis for axis in space if axis.key not in pinned]
    return replace(variant, tune=cell.tune, search_space=drawn, pinned=pinned)


def _warnings(study: Study, cards: Mapping[str, MethodCard], variants: Collection[Variant]) -> Iterator[str]:
    pairs = dict.fromkeys((cards[fold(each.name)], each.backbone.name) for each in variants)
    for assignment in study.settings:
        if not any(reaches(assignment, card, backbone, cards, [card for card, _ in pairs]) for card, backbone in pairs):
            yield f"--set {assignment.target} has no effect on these methods and backbones."
    yield from name_notes({variant.name: variant.method for variant in variants}.values())
    if PROFILES[study.profile].stand_ins and any(each.key.endswith(WEIGHTS) for each in study.settings):
        yield f"The {study.profile} profile uses random stand-ins, and reads no weights."
    for variant in variants:
        name, parent = variant.name, variant.method.method.name
        defining = variant.method.preset.settings.keys() & variant.overrides.keys()
        for each in (each for each in study.settings if each.key in defining and each.scope != fold(name)):
            yield (
                f"--set {each.target} also replaces the {each.key} that makes {name} what it is, so it may now equal "
                f"{parent}. To spare it, name the method, as in --set {parent}.{each.key}={each.values[0]}."
            )
        if variant.tune and not (variant.search_space or issubclass(variant.method.method, Estimator)):
            yield f"--tune has nothing to draw for {name}, since all that it would tune is fixed."
