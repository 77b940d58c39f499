"""What the trainer needs from a backbone."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from drbench.spec import TrainableBlocks

Hidden = tuple[Tensor, ...]
"""What the frozen part hands to the trained part; just the normalised images if nothing is frozen."""


class Backbone(nn.Module):
    """A timm model whose last `trainable_blocks` blocks, and all that follows them, are trained."""

    def __init__(self, model: nn.Module, trainable_blocks: TrainableBlocks, needs_tokens: bool) -> None:
        super().__init__()
        self.model: Any = model
        self.trainable_blocks = trainable_blocks
        self.needs_tokens = needs_tokens
        self.token_grid = 0
        """If it is above 0, the patch tokens are averaged down to at most this many on a side."""
        self._frozen: Sequence[nn.Module] = ()

    @property
    def has_frozen_part(self) -> bool:
        return self.trainable_blocks != "all"

    @property
    def hidden_kind(self) -> str:
        """Names what `run_frozen` returns. Runs that agree on it, and on the weights, share a cache."""
        return f"before the last {self.trainable_blocks}"

    def run_frozen(self, images: Tensor) -> Hidden:
        raise NotImplementedError

    def narrow(self, hidden: Hidden, dtype: torch.dtype) -> Hidden:
        """As a cache holds it: the bulk, which is the first part, in `dtype`, and statistics in float32."""
        return hidden[0].to(dtype), *hidden[1:]

    def forward(self, hidden: Hidden) -> tuple[Tensor, Tensor | None]:
        """The pooled feature and, if `needs_tokens`, the patch tokens."""
        raise NotImplementedError

    def twin(self) -> Self:
        """One that trains apart from this one, and shares its frozen parameters."""
        frozen = {id(parameter): parameter for parameter in self.parameters() if not parameter.requires_grad}
        return copy.deepcopy(self, frozen)

    def trained_blocks(self) -> list[nn.Module]:
        """The repeated units that train, such as a ViT's blocks or a ResNet's bottlenecks."""
        return list(_trained_blocks(self.model))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()  # keeps batch-norm statistics fixed, without which the output could not be cached
        return self

    def _on_grid(self, tokens: Tensor) -> Tensor:
        side, grid = math.isqrt(tokens.shape[1]), self.token_grid
        if not 0 < grid < side:
            return tokens
        # Adaptive pooling would count some patches twice, and has no deterministic gradient on a GPU.
        patches = torch.eye(side, dtype=tokens.dtype, device=tokens.device)
        shares = patches[:, None].expand(-1, grid, -1).reshape(grid, side, side).mean(dim=1)
        return torch.einsum("ir,jc,brcd->bijd", shares, shares, tokens.unflatten(1, (side, side))).flatten(1, 2)

    def _first_trained(self, depth: int) -> int:
        if isinstance(self.trainable_blocks, str):
            return 0 if self.trainable_blocks == "all" else depth
        if self.trainable_blocks > depth:
            raise ValueError(f"trainable_blocks must be at most {depth}, or all, not {self.trainable_blocks}")
        return depth - self.trainable_blocks

    def _freeze(self, modules: Sequence[nn.Module]) -> None:
        self._frozen = tuple(modules)
        for module in modules:
            module.requires_grad_(False).eval()


def _trained_blocks(module: nn.Module) -> Iterator[nn.Module]:
    lists = nn.Sequential | nn.ModuleList
    for child in module.children():
        if isinstance(module, lists) and not isinstance(child, lists) and list(child.children()):
            if any(parameter.requires_grad for parameter in child.parameters()):
                yield child
        else:
            yield from _trained_blocks(child)
