"""Activation checkpointing: what a run does when memory runs out. A smaller batch would be another method."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from drbench.training.backbones import Backbone


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has a class of its own only for a GPU's memory."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def recompute_activations(backbone: Backbone) -> None:
    """Keep only each trained block's input, and run the block again in the backward pass."""
    for block in backbone.trained_blocks():
        block.forward = partial(
            checkpoint,
            block.forward,
            use_reentrant=False,
            context_fn=lambda block=block: (nullcontext(), _fixed_statistics(block)),
        )


@contextmanager
def _fixed_statistics(block: nn.Module) -> Iterator[None]:
    """Batch norms must not count a batch twice."""
    norms = [each for each in block.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
