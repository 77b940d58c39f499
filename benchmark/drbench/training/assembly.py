"""The one builder of models and caches, for the checks before a grid, training, inference and `bench speed`."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from drbench.core.backbones import IMAGENET, BackboneCard, backbone_card, network_of
from drbench.core.catalogue import PROFILES
from drbench.core.settings import Value, build, changed, field_names
from drbench.core.sources import source_digest
from drbench.core.spec import PIPELINE_VERSION, WEIGHTS, Recipe, RunSpec
from drbench.errors import InputError
from drbench.results import migrate
from drbench.training.backbones import Backbone, FrozenBackbone, StagedBackbone, VitBackbone, adapted, draw_updates
from drbench.training.caches import Caches, cached_views, hidden_columns
from drbench.training.checkpoints import open_checkpoint
from drbench.training.device import Compute, seed_generators
from drbench.training.given_features import GivenFeatures, GivenOutline
from drbench.training.grader import Grader, feature_shapes, task_for
from drbench.training.neck import Neck
from drbench.training.plugins import all_methods
from drbench_datasets.caches import ArrayCache
from drbench_datasets.dataset import Dataset, ImageCache
from drbench_datasets.files import digest_of, fold
from drbench_datasets.protocols import parts_of
from drbench_methods import Method
from drbench_methods.registry import registry

SHAPING_KEYS = ("image_size", "trainable_blocks", "lora", "token_grid")


@dataclass(frozen=True)
class Assembly:
    """All that is needed to build a run's backbone, method and caches."""

    kind: type[Method]
    config: Any
    card: BackboneCard
    """The network that is really built, which may be a stand-in."""
    recipe: Recipe
    num_grades: int
    files: Mapping[str, Path] = field(default_factory=dict)
    """The pretrained files, by the keys of `RunSpec.weights`."""
    stand_ins: bool = False
    seed: int = 0
    grade_counts: tuple[int, ...] = ()
    neck_counts_as_backbone: bool = False

    @classmethod
    def of(cls, spec: RunSpec, kind: type[Method], files: Mapping[str, Path]) -> "Assembly":
        stand_ins, config = PROFILES[spec.profile].stand_ins, build(kind.Config, spec.config)
        card = network_of(backbone_card(spec.backbone), stand_ins)
        card = replace(card, features=card.features and files.get(WEIGHTS))
        card = replace(card, normalisation=tuple(spec.normalisation or IMAGENET))  # as it was when the run was planned
        assembly = cls(kind, config, card, spec.recipe, spec.description.num_grades, files, stand_ins, spec.seed)
        return replace(assembly, neck_counts_as_backbone=migrate.neck_counts_as_backbone(spec))

    def for_trial(self, drawn: Mapping[str, Value], grade_counts: Iterable[int] = ()) -> "Assembly":
        """The assembly of one fit, with its drawn settings and its number of training images in each grade."""
        own = {key: value for key, value in drawn.items() if key in field_names(self.config)}
        shared = {key: value for key, value in drawn.items() if key not in own}
        recipe, config = changed(self.recipe, shared), changed(self.config, own)
        return replace(self, recipe=recipe, config=config, grade_counts=tuple(grade_counts))

    @property
    def outline(self) -> Backbone:
        """The backbone's shapes, without values. Assemblies that have the same shapes share it."""
        shape = Recipe(**{key: getattr(self.recipe, key) for key in SHAPING_KEYS})
        return _shared_outline(self.card, shape, needs_tokens=self.kind.needs_tokens)

    def backbone(self, *, pretrained: bool = True) -> Backbone:
        """Build the backbone. Without `pretrained` its weights are random, for trained ones to replace."""
        if self.card.features:
            raise InputError(
                f"This run was trained on the features in {self.card.title}, and has no network that could look at an "
                "image. drbench.api.predictions gives its results for the test images."
            )
        card = self.card if pretrained else replace(self.card, repository=None)
        weights = self.files.get(WEIGHTS) if pretrained else None
        backbone = build_backbone(card, self.recipe, weights, needs_tokens=self.kind.needs_tokens)
        draw_updates(backbone, self.seed)
        return backbone

    def method(self) -> Method:
        task = task_for(self.outline, self.recipe, self.num_grades)
        task = replace(task, frozen_backbone=task.fixed_features) if self.neck_counts_as_backbone else task
        task = replace(task, seed=self.seed, backbone=self.card.name, weights=self.files, stand_ins=self.stand_ins)
        return self.kind(replace(task, grade_counts=self.grade_counts or (1,) * self.num_grades), self.config)

    def necks(self) -> list[Neck]:
        """Build a neck for the pooled features and, if needed, one for the tokens. They share what fits."""
        dim, _, token_dim = feature_shapes(self.outline, self.recipe.image_size)
        standardises = self.recipe.trainable_blocks == "none"
        if not (standardises or self.recipe.neck):
            return []
        necks = [Neck(inputs, self.recipe.neck, standardises) for inputs in (dim, token_dim) if inputs]
        if dim == token_dim:
            necks[1].linear = necks[0].linear
        return necks

    def grader(self, backbone: Backbone, compute: Compute, trained: Mapping[str, Tensor] | None = None) -> Grader:
        """Build the whole model, with the tensors that a fit `trained`, or else as it is before the first step."""
        feature_shapes(self.outline, self.recipe.image_size)  # remembered now, so that they cost no seeded draws
        seed_generators(self.seed, epoch=0)
        neck, token_neck, *_ = *self.necks(), None, None  # first, so that all methods start from the same one
        grader = Grader(backbone, self.method(), self.recipe.dropout, compute, neck, token_neck, self.recipe.decode)
        if trained is not None:
            grader.load_trained_state(dict(trained))
        return grader

    def caches(self, dataset: Dataset, weights_digest: str, dtype: torch.dtype, folder: Path) -> Caches:
        card, recipe, outline = self.card, self.recipe, self.outline
        if card.features:
            return GivenFeatures(images=(), file=card.features, dataset=dataset)
        size, views = recipe.image_size, cached_views(recipe)
        images = [ImageCache(part, size, recipe.preprocess, PIPELINE_VERSION, folder) for part in parts_of(dataset)]
        network = [card.architecture, card.options, card.layout, card.norm_epsilon, weights_digest]

        def prefix_of(own: ImageCache) -> ArrayCache:
            key = digest_of([own.key, network + card.own_normalisation, outline.hidden_kind, str(dtype), views])[:16]
            title, rows = f"the frozen layers of {card.name} on {own.dataset.card.title}", len(own.dataset.samples)
            return ArrayCache(folder / "prefixes" / key, title, views * rows, hidden_columns(outline, size, dtype))

        prefixes = [*map(prefix_of, images)] if outline.has_frozen_part else []
        return Caches(images, prefixes, card.normalisation, keeps_images=recipe.augment == "strong")


def method_class(spec: RunSpec, plugins: Iterable[Path]) -> type[Method] | None:
    """The run's method, or None if it is not at hand in the run's own version."""
    # A plugin may hide a built-in method of its name. Their versions always differ.
    for known in (all_methods(plugins), registry()):
        if not (registered := known.get(fold(spec.method))):
            continue
        file_alone = registered.source and f"{registered.method.version}+{source_digest(registered.source.text)}"
        if spec.method_version in (registered.version, file_alone):  # such an id says nothing about helpers
            return registered.method
    return None


def build_backbone(card: BackboneCard, recipe: Recipe, weights: Path | None, *, needs_tokens: bool = False) -> Backbone:
    """Build a backbone from the file `weights`, or with fixed random values if its card names no repository."""
    if weights is None and card.repository:
        raise ValueError(f"{card.name} is pretrained, so it needs its weights")
    backbone = _assemble(card, recipe, needs_tokens)
    if weights:
        backbone.model.load_state_dict(open_checkpoint(card, weights, backbone.model).tensors)
    else:
        _randomise(backbone.model)
    return adapted(backbone, card.name, recipe.lora)


def outline_backbone(card: BackboneCard, recipe: Recipe, *, needs_tokens: bool = False) -> Backbone:
    """Build a backbone with shapes but no values, which costs no memory."""
    if card.features:
        return GivenOutline(card.features)
    with torch.device("meta"):
        return adapted(_assemble(card, recipe, needs_tokens), card.name, recipe.lora)


_shared_outline = cache(outline_backbone)


def _assemble(card: BackboneCard, recipe: Recipe, needs_tokens: bool) -> Backbone:
    if recipe.trainable_blocks == "none":
        return FrozenBackbone(_assemble(card, replace(recipe, trainable_blocks=0), needs_tokens))
    size = recipe.image_size
    try:
        model = _create_model(card, size)
        if type(model) is not VisionTransformer:
            return StagedBackbone(model, recipe, needs_tokens)
        if size % (multiple := card.patch_grid or model.patch_embed.patch_size[0]):
            raise ValueError(f"image_size must be a multiple of {multiple}, not {size}")
        return VitBackbone(model, recipe, needs_tokens)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:  # timm reports a bad size with any of these
        raise InputError(f"The backbone {card.name} cannot be built: {error}. Change that with --set.") from None


def _create_model(card: BackboneCard, size: int) -> Any:
    options = dict(card.options)
    config = timm.get_pretrained_cfg(card.architecture)
    if config and config.fixed_input_size:
        options["img_size"] = size
    if card.patch_grid:
        options["patch_size"] = size // card.patch_grid
    model = timm.create_model(card.architecture, pretrained=False, num_classes=0, **options)
    for module in model.modules():
        if card.norm_epsilon and isinstance(module, nn.LayerNorm):
            module.eps = card.norm_epsilon
    return model


@torch.no_grad()
def _randomise(model: nn.Module) -> None:
    # Runs share the frozen part's cache, so these values depend on no seed and no version of torch or timm.
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            spread = parameter[0].numel() ** -0.5 if name.endswith("weight") else 0.02
            values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, spread, parameter.shape)
            parameter.copy_(torch.from_numpy(values))
        else:
            parameter.fill_(0 if name.endswith("bias") else 1)
