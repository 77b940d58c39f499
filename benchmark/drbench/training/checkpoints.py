"""Reads a checkpoint in any of the layouts that people publish, and fits its tensors to a backbone."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from drbench.core.backbones import BackboneCard
from drbench.core.wording import count
from drbench.errors import InputError

Tensors = dict[str, Tensor]

_FROM_TRANSFORMERS = {
    r"embeddings\.(cls_token|mask_token)": r"\1",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"(?:encoder\.layer|layers)\.(\d+)": r"blocks.\1",
    r"(blocks\.\d+)\.layernorm_before": r"\1.norm1",
    r"(blocks\.\d+)\.attention\.(?:attention\.query|q_proj)": r"\1.attn.query",
    r"(blocks\.\d+)\.attention\.(?:attention\.key|k_proj)": r"\1.attn.key",
    r"(blocks\.\d+)\.attention\.(?:attention\.value|v_proj)": r"\1.attn.value",
    r"(blocks\.\d+)\.attention\.(?:output\.dense|o_proj)": r"\1.attn.proj",
    r"(blocks\.\d+)\.layernorm_after": r"\1.norm2",
    r"(blocks\.\d+)\.intermediate\.dense": r"\1.mlp.fc1",
    r"(blocks\.\d+)\.output\.dense": r"\1.mlp.fc2",
    r"(blocks\.\d+)\.layer_scale(\d)\.lambda1": r"\1.ls\2.gamma",
    r"layernorm": "norm",
}
_FROM_CHUNKS = {r"blocks\.\d+\.(\d+)": r"blocks.\1"}  # DINOv2's training code groups its blocks
_SPARE = re.compile(
    r"(\w+_)?(head|fc|classifier)s?\d*\.|(last_linear|pooler|projector|criterion|loss\w*|decoder)\.|decoder_"
    r"|(embeddings\.)?mask_token$"
)

_MISFITS = (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
_SECOND_COPY = re.compile(r"(?<![a-z])(ema|swa|averaged?|momentum|student|target|encoder_k)(?![a-z])")
_SHOWN_PARTS = 8


@dataclass(frozen=True)
class Checkpoint:
    """The tensors under one prefix of a file, taken as the backbone."""

    prefix: str
    tensors: Tensors
    dropped: list[str]
    faults: dict[str, list[str]]

    def describe(self, path: Path) -> str | None:
        """Say what was loaded and dropped, or give None if the file is the backbone and nothing else."""
        if not (self.prefix or self.dropped):
            return None
        where = f" under '{self.prefix}'" if self.prefix else ""
        parts = list(dict.fromkeys(map(self._part_of, self.dropped)))
        shown = ", ".join(parts[:_SHOWN_PARTS]) + (", …" if len(parts) > _SHOWN_PARTS else "")
        dropped = f"{len(self.dropped):,}: {shown}" if parts else "none"
        return f"From {path}, loaded the backbone's {count(len(self.tensors), 'tensor')}{where}, and dropped {dropped}."

    def _part_of(self, key: str) -> str:
        """The key's name, up to where it leaves the backbone's prefix."""
        shared = max(filter(self.prefix.startswith, _prefixes_of(key)), key=len)
        return shared + key.removeprefix(shared).partition(".")[0]


def open_checkpoint(card: BackboneCard, path: Path, model: Any) -> Checkpoint:
    """Find exactly the tensors that `model` has, in their shapes, or raise `InputError`.

    A wrapper's keys count as a prefix, like the `module.` of DataParallel.
    """
    stored, flat = _read(path)
    remedy = f"It is not a {card.title} checkpoint in the layout of {card.repository or 'timm'}."
    half = len(dict(model.named_parameters())) / 2
    sizes = Counter(prefix for key in flat for prefix in _prefixes_of(key))
    readings, failure = [], None
    for prefix in ["", *(prefix for prefix, size in sizes.items() if prefix and size > half)]:
        try:
            readings.append(_under(prefix, flat, card, model))
        except _MISFITS as error:
            failure = error
    copies = [each for each in readings if len(each.faults["missing"]) < half]
    if failure and not copies:
        raise InputError(f"{path} does not fit {card.name} ({type(failure).__name__}: {failure}). {remedy}")
    if copies:
        chosen = _choose(copies, stored, card, path, model)
    else:
        chosen = min(readings, key=lambda each: (len(each.faults["missing"]), len(each.prefix)))
    if found := [f"{len(keys)} {fault}, such as {keys[0]}" for fault, keys in chosen.faults.items() if keys]:
        where = f" under '{chosen.prefix}'" if chosen.prefix else ""
        raise InputError(f"The tensors{where} in {path} do not fit {card.name}: {'; '.join(found)}. {remedy}")
    return chosen


def _read(path: Path) -> tuple[Any, Tensors]:
    """Read a file without running its code: its content as it is stored, and all its tensors by their dotted names."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            is_pickle = path.suffix != ".safetensors"
            stored = torch.load(path, map_location="cpu", weights_only=True) if is_pickle else load_file(path)
        return stored, dict(_flattened(stored))
    except Exception as error:  # each format fails in ways of its own
        unsafe = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        cause = (
            f"it holds a {unsafe[1]}, and only tensors are unpickled" if unsafe else "it is damaged or no checkpoint"
        )
        raise InputError(f"{path} cannot be read: {cause}. Get the file again, or save its tensors alone.") from None


def _flattened(stored: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(stored, Tensor):
        yield name, stored
    elif isinstance(stored, Mapping | list | tuple):
        for key, value in stored.items() if isinstance(stored, Mapping) else enumerate(stored):
            yield from _flattened(value, f"{name}.{key}" if name else str(key))


def _prefixes_of(key: str) -> list[str]:
    return list(accumulate((f"{part}." for part in key.split(".")[:-1]), initial=""))


def _under(prefix: str, flat: Tensors, card: BackboneCard, model: Any) -> Checkpoint:
    own = {key.removeprefix(prefix): tensor for key, tensor in flat.items() if key.startswith(prefix)}
    expected = model.state_dict()
    tensors = {
        key: tensor
        for key, tensor in _in_timm_layout(own, card.layout, model).items()
        if key in expected or not _is_spare(key, card.layout, model)
    }
    used = set(map(id, tensors.values()))
    spare = {prefix + key for key in own if _is_spare(key, card.layout, model)}
    dropped = [key for key in flat if id(flat[key]) not in used and (key in spare or not key.startswith(prefix))]
    faults = {
        "missing": [key for key in expected if key not in tensors and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in tensors if key not in expected],
        "of another shape": [key for key in expected if key in tensors and tensors[key].shape != expected[key].shape],
    }
    return Checkpoint(prefix, tensors, dropped, faults)


def _choose(copies: list[Checkpoint], stored: Any, card: BackboneCard, path: Path, model: Any) -> Checkpoint:
    """Choose among copies such as a model and its moving average, by convention and never because one is incomplete."""
    distinct: list[Checkpoint] = []
    for copy in sorted(copies, key=lambda each: (sum(map(len, each.faults.values())), -len(each.prefix), each.prefix)):
        # timm strips some prefixes itself, so one copy can show under two.
        if not any(copy.prefix.startswith(each.prefix) or each.prefix.startswith(copy.prefix) for each in distinct):
            distinct.append(copy)
    timms_choice: set[int] = set()
    if len(distinct) > 1 and card.layout == "timm":
        with suppress(*_MISFITS):
            timms_choice = {id(tensor) for tensor in _adapted_by_timm(stored, model).values()}

    def rank(copy: Checkpoint) -> list[bool]:
        parts = copy.prefix.split(".")
        return [
            not timms_choice.isdisjoint(map(id, copy.tensors.values())),
            card.layout == "dinov2" and "teacher" in parts,
            not _SECOND_COPY.search(copy.prefix.lower()),
            parts[0] == "model",
            parts[0] == "state_dict",
        ]

    first, *others = sorted(distinct, key=rank, reverse=True)
    if others and rank(others[0]) == rank(first):
        raise InputError(
            f"{path} holds {card.name} twice, under '{first.prefix}' and under '{others[0].prefix}'. "
            "Save the one that you mean alone."
        )
    return first


def _in_timm_layout(tensors: Tensors, layout: str, model: Any) -> Tensors:
    """Rename a backbone's tensors for timm, from the layout of its makers' code."""
    if isinstance(model, VisionTransformer):
        tensors = _from_transformers(tensors) if "embeddings.cls_token" in tensors else _renamed(tensors, _FROM_CHUNKS)
    if layout == "mae" and not any(key.startswith("fc_norm.") for key in tensors):
        # Before fine-tuning, the mean of the patch tokens has no norm. Its new one starts as the identity.
        width = model.num_features
        tensors = {**tensors, "fc_norm.weight": torch.ones(width), "fc_norm.bias": torch.zeros(width)}
    return _with_resized_positions(tensors, model) if layout in ("dinov2", "mae") else _adapted_by_timm(tensors, model)


def _adapted_by_timm(stored: dict[str, Any], model: Any) -> Tensors:
    """Pass the tensors through the model's module, which knows its older key names and resizes position tables."""
    adapt = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    return adapt(dict(stored), model) if adapt else stored


def _is_spare(key: str, layout: str, model: Any) -> bool:
    """Whether a tensor that `model` lacks is a head's, or served only in pretraining."""
    classifiers = model.pretrained_cfg.get("classifier") or ()
    names = [classifiers] if isinstance(classifiers, str) else list(classifiers)
    if layout == "mae":
        names.append("norm")
    return bool(_SPARE.match(key)) or key.startswith(tuple(f"{name}." for name in names))


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    renamed = {}
    for key, tensor in tensors.items():
        for theirs, ours in names.items():
            key = re.sub(rf"^{theirs}\b", ours, key)
        renamed[key] = tensor
    return renamed


def _from_transformers(stored: Tensors) -> Tensors:
    tensors = _renamed(stored, _FROM_TRANSFORMERS)
    for key in [key for key in tensors if ".attn.query." in key]:
        parts = [tensors.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        tensors[key.replace("query", "qkv")] = torch.cat(parts)
    return tensors


def _with_resized_positions(tensors: Tensors, model: Any) -> Tensors:
    """Resize the position table bicubically without antialiasing, as RETFound's code does, unlike timm's default."""
    if "pos_embed" not in tensors:
        return tensors
    positions = resample_abs_pos_embed(tensors["pos_embed"], list(model.patch_embed.grid_size), antialias=False)
    return {**tensors, "pos_embed": positions}
