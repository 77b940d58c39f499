"""Reads a checkpoint safely and renames its tensors for timm."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from drbench.backbones import BackboneCard
from drbench.errors import InputError

Tensors = dict[str, Tensor]

_FROM_TRANSFORMERS = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"encoder\.layer\.(\d+)\.layernorm_before": r"blocks.\1.norm1",
    r"encoder\.layer\.(\d+)\.attention\.attention": r"blocks.\1.attn",
    r"encoder\.layer\.(\d+)\.attention\.output\.dense": r"blocks.\1.attn.proj",
    r"encoder\.layer\.(\d+)\.layernorm_after": r"blocks.\1.norm2",
    r"encoder\.layer\.(\d+)\.intermediate\.dense": r"blocks.\1.mlp.fc1",
    r"encoder\.layer\.(\d+)\.output\.dense": r"blocks.\1.mlp.fc2",
    r"layernorm": "norm",
}


def read_checkpoint(card: BackboneCard, path: Path, model: Any) -> Tensors:
    """Exactly the tensors that `model` has, in their shapes. Anything else is an `InputError`."""
    stored = _read(path)
    remedy = f"It is not a {card.title} checkpoint in the layout of {card.repository or 'timm'}."
    try:
        tensors = _LAYOUTS[card.layout](stored, model)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} does not fit {card.name} ({type(error).__name__}: {error}). {remedy}") from None
    expected = model.state_dict()
    faults = {
        "missing": [key for key in expected if key not in tensors and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in tensors if key not in expected],
        "of another shape": [
            key for key in expected if key in tensors and getattr(tensors[key], "shape", None) != expected[key].shape
        ],
    }
    if found := [f"{len(keys)} {fault}, such as {keys[0]}" for fault, keys in faults.items() if keys]:
        raise InputError(f"The tensors in {path} do not fit {card.name}: {'; '.join(found)}. {remedy}")
    return tensors


def _read(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format fails in ways of its own
        unsafe = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        cause = (
            f"it holds a {unsafe[1]}, and only tensors are unpickled" if unsafe else "it is damaged or no checkpoint"
        )
        raise InputError(f"{path} cannot be read: {cause}. Get the file again, or save its tensors alone.") from None


def _from_timm(stored: Tensors, model: Any) -> Tensors:
    # The model's module knows its older key names, and resizes position tables.
    adapt = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    classifiers = model.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{name}." for name in ([classifiers] if isinstance(classifiers, str) else classifiers))
    return _without(adapt(stored, model) if adapt else stored, heads)


def _from_transformers(stored: Tensors, model: Any) -> Tensors:
    tensors = {}
    for key, tensor in stored.items():
        key = key.removeprefix("vit.")
        for theirs, ours in _FROM_TRANSFORMERS.items():
            key = re.sub(rf"^{theirs}\b", ours, key)
        tensors[key] = tensor
    for key in [key for key in tensors if ".attn.query." in key]:
        parts = [tensors.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        tensors[key.replace("query", "qkv")] = torch.cat(parts)
    return _from_timm(_without(tensors, ("classifier.", "pooler.")), model)


def _from_dinov2(stored: dict[str, Any], model: Any) -> Tensors:
    teacher = {
        key.removeprefix("backbone."): tensor
        for key, tensor in stored["teacher"].items()
        if key.startswith("backbone.")
    }
    return _with_resized_positions(_without(teacher, ("mask_token",)), model)


def _from_mae(stored: dict[str, Any], model: Any) -> Tensors:
    encoder = _without(stored["model"], ("mask_token", "decoder_", "norm."))
    # The mean of the patch tokens gets a new norm, which starts as the identity.
    new_norm = {"fc_norm.weight": torch.ones(model.num_features), "fc_norm.bias": torch.zeros(model.num_features)}
    return _with_resized_positions({**new_norm, **encoder}, model)


def _with_resized_positions(tensors: Tensors, model: Any) -> Tensors:
    """Bicubic without antialiasing, as in RETFound's code; timm's own default antialiases."""
    positions = resample_abs_pos_embed(tensors["pos_embed"], list(model.patch_embed.grid_size), antialias=False)
    return {**tensors, "pos_embed": positions}


def _without(tensors: Tensors, prefixes: tuple[str, ...]) -> Tensors:
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(prefixes)}


_LAYOUTS: dict[str, Callable[[Any, Any], Tensors]] = {
    "timm": _from_timm,
    "transformers": _from_transformers,
    "dinov2": _from_dinov2,
    "mae": _from_mae,
}
