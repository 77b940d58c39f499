"""Builds each model without its values, to learn whether it can be built and how large it is."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from drbench.backbones import BackboneCard, stand_in
from drbench.errors import Problems
from drbench.schedule.assignments import WEIGHTS
from drbench.schedule.grid import Variant
from drbench.training.backbones import Backbone, outline_backbone
from drbench.training.backbones.checkpoints import read_checkpoint

_outlines: dict[object, Backbone] = {}


def network_of(variant: Variant) -> BackboneCard:
    return stand_in(variant.backbone) if variant.profile.stand_ins else variant.backbone


def outline_of(variant: Variant) -> Backbone:
    recipe, needs_tokens = variant.recipe, variant.method.method.needs_tokens
    key = (variant.backbone.name, variant.profile.stand_ins, recipe.image_size, recipe.trainable_blocks, needs_tokens)
    if key not in _outlines:
        _outlines[key] = outline_backbone(network_of(variant), recipe, needs_tokens=needs_tokens)
    return _outlines[key]


def rehearse(variants: Iterable[tuple[Variant, Mapping[str, Path]]], problems: Problems) -> None:
    """Note each variant that cannot be built, or whose checkpoint does not fit."""
    read = set()
    for variant, files in variants:
        with problems.collect():
            outline = outline_of(variant)
            checkpoint = (variant.backbone.name, variant.recipe.image_size, files.get(WEIGHTS))
            if WEIGHTS in files and checkpoint not in read:
                read.add(checkpoint)
                read_checkpoint(variant.backbone, files[WEIGHTS], outline.model)
