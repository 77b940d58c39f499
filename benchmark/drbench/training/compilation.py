"""`torch.compile`, for the runs that are long enough to repay it."""

from functools import partial

import torch
from timm.models.vision_transformer import Block
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from drbench.spec import Recipe
from drbench.training.backbones import Backbone
from drbench.training.device import Compute

_WORTHWHILE_FLOPS = 1e16  # see docs/performance.md


def training_flops(outline: Backbone, image_size: int) -> int:
    """The arithmetic of the trained part for one image. The backward pass costs twice the forward pass."""
    with torch.no_grad():
        hidden = outline.eval().run_frozen(torch.zeros(1, 3, image_size, image_size, device="meta"))
        with FlopCounterMode(display=False) as counter:
            outline(hidden)
    return 3 * counter.get_total_flops()


def compile_if_worthwhile(backbone: Backbone, outline: Backbone, recipe: Recipe, images: int, compute: Compute) -> bool:
    """Whether it was. All blocks of a ViT share one compiled graph, so its depth adds nothing to the wait."""
    blocks = [block for block in backbone.trained_blocks() if type(block) is Block]
    if not (blocks and compute.is_gpu):
        return False
    if training_flops(outline, recipe.image_size) * images * recipe.epochs < _WORTHWHILE_FLOPS:
        return False
    torch._dynamo.config.suppress_errors = True  # without a compiler or on an old card, carry on uncompiled
    compiled = torch.compile(Block.forward, dynamic=False)

    def forward(block: Block, tokens: Tensor) -> Tensor:
        # The last short batch and validation would each cost another compilation, and gain little.
        is_usual = torch.is_grad_enabled() and len(tokens) == recipe.batch_size
        return (compiled if is_usual else Block.forward)(block, tokens)

    for block in blocks:
        block.forward = partial(forward, block)  # type: ignore[method-assign]
    return True
