"""Any other timm model as a backbone. Its blocks are its stages, such as a ResNet's `layer1` to `layer4`."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from drbench.spec import TrainableBlocks
from drbench.training.backbones.base import Backbone, Hidden

_STAGE = re.compile(r"(layer|layers_|stages_|stage|s)\d+")
_LIST_OF_STAGES = re.compile(r"stages|blocks|layers")


class StagedBackbone(Backbone):
    def __init__(self, model: Any, trainable_blocks: TrainableBlocks, needs_tokens: bool, example: Tensor) -> None:
        super().__init__(model, trainable_blocks, needs_tokens)
        called, is_chain = _trace(model, example)
        self._is_channels_first = getattr(model, "output_fmt", "NCHW") == "NCHW"
        self._before: list[Callable[[Tensor], Tensor]] = []
        self._after: list[Callable[[Tensor], Tensor]] = [model.forward_features]
        if trainable_blocks == "all":
            return
        steps, stages = _flatten(called) if is_chain else ([], [])
        first = self._first_trained(len(stages))
        if stages:
            split = [*stages, stages[-1] + 1][first]
            self._before, self._after = list(steps[:split]), list(steps[split:])
            self._freeze(steps[:split])
        else:  # it cannot be cut, so only the pooling head can train on a frozen rest
            self._before, self._after = self._after, []
            self._freeze([module for _, module in called])
            for embedding in model.parameters(recurse=False):
                embedding.requires_grad_(False)

    @property
    def hidden_kind(self) -> str:
        return f"{super().hidden_kind}, channels last"

    def run_frozen(self, images: Tensor) -> Hidden:
        for step in self._before:
            images = step(images)
        # Convolutions are fastest with the channels last in memory, and a cache keeps only the order of the axes.
        return (images.permute(0, 2, 3, 1) if self._is_reordered(images) else images,)

    def forward(self, hidden: Hidden) -> tuple[Tensor, Tensor | None]:
        (features,) = hidden
        if self._is_reordered(features):
            features = features.permute(0, 3, 1, 2)
        for step in self._after:
            features = step(features)
        patches = self._on_grid(self._tokens(features)) if self.needs_tokens else None
        return self.model.forward_head(features, pre_logits=True), patches

    def _tokens(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            return features[:, getattr(self.model, "num_prefix_tokens", 0) :]
        return features.flatten(2).mT if self._is_channels_first else features.flatten(1, 2)

    def _is_reordered(self, hidden: Tensor) -> bool:
        return self.has_frozen_part and self._is_channels_first and hidden.ndim == 4


def _trace(model: Any, example: Tensor) -> tuple[list[tuple[str, nn.Module]], bool]:
    """The children that compute the features, in order, and whether each simply feeds the next."""
    names = {module: name for name, module in model.named_children()}
    calls: list[tuple[nn.Module, tuple[Any, ...], Any]] = []
    hooks = [child.register_forward_hook(lambda *call: calls.append(call)) for child in names]
    with torch.no_grad():
        features = model.eval().forward_features(example)
    for hook in hooks:
        hook.remove()
    links = [(None, (), example), *calls, (None, (features,), None)]
    is_chain = all(len(after[1]) == 1 and after[1][0] is before[2] for before, after in pairwise(links))
    lists = [(name, child) for child, name in names.items() if isinstance(child, nn.ModuleList)]  # never called whole
    return [(names[module], module) for module, _, _ in calls] + ([] if is_chain else lists), is_chain


def _flatten(chain: list[tuple[str, nn.Module]]) -> tuple[list[nn.Module], list[int]]:
    """The chain's steps, and the positions of the stages among them."""
    steps: list[nn.Module] = []
    stages: list[int] = []
    for name, module in chain:
        is_list = type(module) is nn.Sequential and bool(_LIST_OF_STAGES.fullmatch(name))
        for step in module.children() if is_list else [module]:
            if is_list or _STAGE.fullmatch(name):
                stages.append(len(steps))
            steps.append(step)
    return steps, stages
