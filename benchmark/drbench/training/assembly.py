"""The one builder of models and caches, for the checks before a grid, training, inference and `bench speed`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drbench.backbones import IMAGENET, BackboneCard, backbone_card, network_of
from drbench.profiles import PROFILES
from drbench.settings import Value, build, changed, field_names
from drbench.spec import WEIGHTS, Recipe, RunSpec
from drbench.training.backbones import Backbone, build_backbone, outline_backbone
from drbench.training.backbones.lora import draw_updates
from drbench.training.caches import Caches
from drbench.training.device import Compute
from drbench.training.grader import Grader, feature_shapes, task_for
from drbench.training.neck import Neck
from drbench.training.plugins import all_methods
from drbench.training.repeatability import seed_generators
from drbench_datasets.dataset import Dataset
from drbench_datasets.domains import parts_of
from drbench_datasets.files import fold
from drbench_methods import Method
from drbench_methods.registry import registry

_SHAPING_KEYS = ("image_size", "trainable_blocks", "lora", "token_grid")


def method_class(spec: RunSpec, plugins: Iterable[Path]) -> type[Method] | None:
    """None unless the method is at hand in the run's own version."""
    # A plugin may hide a built-in method of its name. Their versions always differ.
    for known in (all_methods(plugins), registry()):
        if (registered := known.get(fold(spec.method))) and registered.version == spec.method_version:
            return registered.method
    return None


@dataclass(frozen=True)
class Assembly:
    kind: type[Method]
    config: Any
    card: BackboneCard
    """Of the network that is really built, which may be a stand-in."""
    recipe: Recipe
    num_grades: int
    files: Mapping[str, Path] = field(default_factory=dict)
    """The pretrained files, by the keys of `RunSpec.weights`."""
    stand_ins: bool = False
    seed: int = 0
    grade_counts: tuple[int, ...] = ()

    @classmethod
    def of(cls, spec: RunSpec, kind: type[Method], files: Mapping[str, Path]) -> "Assembly":
        stand_ins, config = PROFILES[spec.profile].stand_ins, build(kind.Config, spec.config)
        card = network_of(backbone_card(spec.backbone), stand_ins)
        card = replace(card, normalisation=tuple(spec.normalisation or IMAGENET))  # as it was when the run was planned
        return cls(kind, config, card, spec.recipe, spec.description.num_grades, files, stand_ins, spec.seed)

    def for_trial(self, drawn: Mapping[str, Value], grade_counts: Iterable[int] = ()) -> "Assembly":
        own = {key: value for key, value in drawn.items() if key in field_names(self.config)}
        shared = {key: value for key, value in drawn.items() if key not in own}
        recipe, config = changed(self.recipe, shared), changed(self.config, own)
        return replace(self, recipe=recipe, config=config, grade_counts=tuple(grade_counts))

    @property
    def outline(self) -> Backbone:
        """The backbone's shapes, without values. Assemblies that have the same shapes share it."""
        shape = Recipe(**{key: getattr(self.recipe, key) for key in _SHAPING_KEYS})
        return _outline(self.card, shape, self.kind.needs_tokens)

    def backbone(self, *, pretrained: bool = True) -> Backbone:
        """Without `pretrained`, it has random weights, for timing or to be replaced by trained ones."""
        card = self.card if pretrained else replace(self.card, repository=None)
        weights = self.files.get(WEIGHTS) if pretrained else None
        backbone = build_backbone(card, self.recipe, weights, needs_tokens=self.kind.needs_tokens)
        draw_updates(backbone, self.seed)
        return backbone

    def method(self) -> Method:
        task = task_for(self.outline, self.recipe, self.num_grades)
        task = replace(task, seed=self.seed, backbone=self.card.name, weights=self.files, stand_ins=self.stand_ins)
        return self.kind(replace(task, grade_counts=self.grade_counts or (1,) * self.num_grades), self.config)

    def necks(self) -> list[Neck]:
        """One for the pooled features and, if the method needs them, one for the tokens. They share what fits."""
        dim, _, token_dim = feature_shapes(self.outline, self.recipe.image_size)
        standardises = self.recipe.trainable_blocks == "none"
        if not (standardises or self.recipe.neck):
            return []
        necks = [Neck(inputs, self.recipe.neck, standardises) for inputs in (dim, token_dim) if inputs]
        if dim == token_dim:
            necks[1].linear = necks[0].linear
        return necks

    def grader(self, backbone: Backbone, compute: Compute, trained: Mapping[str, Tensor] | None = None) -> Grader:
        """With the tensors that a fit trained, or else as it is before the first step."""
        feature_shapes(self.outline, self.recipe.image_size)  # remembered now, so that they cost no seeded draws
        seed_generators(self.seed, epoch=0)
        neck, token_neck, *_ = *self.necks(), None, None  # first, so that all methods start from the same one
        grader = Grader(backbone, self.method(), self.recipe.dropout, compute, neck, token_neck, self.recipe.decode)
        if trained is not None:
            grader.load_trained_state(dict(trained))
        return grader

    def caches(self, dataset: Dataset, weights_digest: str, dtype: torch.dtype, folder: Path) -> Caches:
        first, *further = (
            Caches.plan(part, self.card, weights_digest, self.recipe, self.outline, dtype, folder)
            for part in parts_of(dataset)
        )
        return replace(first, further=tuple(further))


@cache
def _outline(card: BackboneCard, recipe: Recipe, needs_tokens: bool) -> Backbone:
    return outline_backbone(card, recipe, needs_tokens=needs_tokens)
