"""From a card to a backbone."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from drbench.backbones import BackboneCard
from drbench.errors import InputError
from drbench.spec import Recipe
from drbench.training.backbones.base import Backbone
from drbench.training.backbones.checkpoints import read_checkpoint
from drbench.training.backbones.frozen import FrozenBackbone
from drbench.training.backbones.lora import adapt
from drbench.training.backbones.staged import StagedBackbone
from drbench.training.backbones.vit import VitBackbone


def build_backbone(card: BackboneCard, recipe: Recipe, weights: Path | None, *, needs_tokens: bool = False) -> Backbone:
    """With the tensors of the file `weights`, or with fixed random ones for a card that has no pretrained weights."""
    if weights is None and card.repository:
        raise ValueError(f"{card.name} is pretrained, so it needs its weights")
    backbone = _assemble(card, recipe, needs_tokens)
    if weights:
        backbone.model.load_state_dict(read_checkpoint(card, weights, backbone.model))
    else:
        _randomise(backbone.model)
    return _adapted(backbone, card, recipe)


def outline_backbone(card: BackboneCard, recipe: Recipe, *, needs_tokens: bool = False) -> Backbone:
    """A backbone with shapes but no values, which costs no memory."""
    with torch.device("meta"):
        return _adapted(_assemble(card, recipe, needs_tokens), card, recipe)


def _adapted(backbone: Backbone, card: BackboneCard, recipe: Recipe) -> Backbone:
    try:
        if recipe.lora:
            adapt(backbone, recipe.lora)
    except ValueError as error:
        raise InputError(
            f"lora={recipe.lora} cannot go with {card.name} at trainable_blocks={recipe.trainable_blocks}: {error}."
        ) from None
    return backbone


def _assemble(card: BackboneCard, recipe: Recipe, needs_tokens: bool) -> Backbone:
    if recipe.trainable_blocks == "none":
        return FrozenBackbone(_assemble(card, replace(recipe, trainable_blocks=0), needs_tokens))
    backbone = _split_model(card, recipe, needs_tokens)
    backbone.token_grid = recipe.token_grid
    return backbone


def _split_model(card: BackboneCard, recipe: Recipe, needs_tokens: bool) -> Backbone:
    size = recipe.image_size
    try:
        model = _create_model(card, size)
        if type(model) is not VisionTransformer:
            return StagedBackbone(model, recipe.trainable_blocks, needs_tokens, torch.zeros(1, 3, size, size))
        if size % (multiple := card.patch_grid or model.patch_embed.patch_size[0]):
            raise ValueError(f"image_size must be a multiple of {multiple}, not {size}")
        return VitBackbone(model, recipe.trainable_blocks, needs_tokens)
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
