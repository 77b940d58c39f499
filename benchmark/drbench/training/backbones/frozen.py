"""A backbone of which nothing trains, so that its features themselves are cached."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from drbench.training.backbones.base import Backbone, Hidden


class CachedFeatures(Backbone):
    """All that training needs of a frozen backbone once its features are cached. It has no weights to load."""

    def __init__(self, needs_tokens: bool) -> None:
        super().__init__(nn.Identity(), "none", needs_tokens)

    def forward(self, hidden: Hidden) -> tuple[Tensor, Tensor | None]:
        return hidden[0], hidden[1] if self.needs_tokens else None

    def twin(self) -> Self:
        return self


class FrozenBackbone(CachedFeatures):
    def __init__(self, headless: Backbone) -> None:
        """`headless` has `trainable_blocks=0`, which leaves only its final norm and pooling to freeze."""
        super().__init__(headless.needs_tokens)
        self.token_grid = headless.token_grid
        self._halves = headless.run_frozen, headless.forward
        # The network is no submodule: it must stay in eval mode, and is no part of what a fit saves.
        del self.model
        vars(self)["model"] = headless.model.requires_grad_(False).eval()

    @property
    def hidden_kind(self) -> str:
        if not self.needs_tokens:
            return "pooled features"
        return "pooled features and tokens" + (f", {self.token_grid} on a side" if self.token_grid else "")

    def run_frozen(self, images: Tensor) -> Hidden:
        first, second = self._halves
        pooled, tokens = second(first(images))
        return (pooled.float(),) if tokens is None else (pooled.float(), tokens)

    def narrow(self, hidden: Hidden, dtype: torch.dtype) -> Hidden:
        return hidden[0], *(tokens.to(dtype) for tokens in hidden[1:])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to` calls."""
        self.model._apply(fn)
        return self
