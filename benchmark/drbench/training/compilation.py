"""`torch.compile`, for the runs that are long enough to repay it."""

import logging
from contextlib import suppress
from functools import cache, partial

import torch
import torch._functorch.config
from timm.models.vision_transformer import Block
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from drbench.spec import Recipe
from drbench.training.backbones import Backbone
from drbench.training.device import Compute
from drbench.training.memory import is_out_of_memory
from drbench.training.repeatability import generators_restored

logger = logging.getLogger(__name__)

_WORTHWHILE_FLOPS = 1e16  # see docs/machines.md
_BACKEND = "inductor"


def training_flops(outline: Backbone, image_size: int) -> int:
    """The arithmetic of the trained part for one image. The backward pass costs twice the forward pass."""
    with torch.no_grad():
        hidden = outline.eval().run_frozen(torch.zeros(1, 3, image_size, image_size, device="meta"))
        with FlopCounterMode(display=False) as counter:
            outline(hidden)
    return 3 * counter.get_total_flops()


@cache
def frozen_flops(outline: Backbone, image_size: int) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        outline.eval().run_frozen(torch.zeros(1, 3, image_size, image_size, device="meta"))
    return counter.get_total_flops()


def is_worthwhile(outline: Backbone, recipe: Recipe, images: int, compute: Compute) -> bool:
    if recipe.lora:  # each adapted layer has a class of its own, so the blocks could not share a graph
        return False
    return compute.is_gpu and training_flops(outline, recipe.image_size) * images * recipe.epochs >= _WORTHWHILE_FLOPS


def compile_if_worthwhile(backbone: Backbone, outline: Backbone, recipe: Recipe, images: int, compute: Compute) -> bool:
    """Whether it will be tried."""
    return is_worthwhile(outline, recipe, images, compute) and Compiler().attach(backbone, recipe.batch_size)


class Compiler:
    """Compiles a ViT's trained blocks, and gives up for good at the first failure.

    All blocks share one graph, so the depth adds nothing to the wait.
    """

    def __init__(self) -> None:
        self.failure = ""
        self.was_used = False
        """Whether a training step has really gone through compiled code."""
        self._tried: set[tuple[torch.dtype, bool]] = set()

    def attach(self, backbone: Backbone, batch_size: int) -> bool:
        """Whether it has any block that can be compiled."""
        blocks = [block for block in backbone.trained_blocks() if type(block) is Block]
        for block in blocks:
            block.forward = partial(self._forward, block, batch_size)  # type: ignore[method-assign]
        return bool(blocks)

    def _forward(self, block: Block, batch_size: int, tokens: Tensor) -> Tensor:
        # The last short batch and validation would each cost another compilation, and gain little.
        if torch.is_grad_enabled() and len(tokens) == batch_size and not self.failure:
            try:
                return self._forward_compiled(block, tokens)
            except Exception as error:  # no compiler, an old card, or a fault of Inductor's
                if is_out_of_memory(error):
                    raise
                cause = getattr(error, "inner_exception", error)  # Dynamo wraps what its backend raises
                self.failure = f"{type(cause).__name__}: {cause}".strip().partition("\n")[0]
                logger.warning("Going on uncompiled, since compiling failed: %s", self.failure)
        return Block.forward(block, tokens)

    def _forward_compiled(self, block: Block, tokens: Tensor) -> Tensor:
        if not self._tried:
            # Otherwise the backward graph compiles inside the step's own backward pass, where nothing can be undone.
            with suppress(AttributeError):  # torch 2.9 has no such switch, and relies on `_rehearse`
                torch._functorch.config.force_non_lazy_backward_lowering = True
            self._compiled = torch.compile(_traced_forward, dynamic=False, backend=_BACKEND)
        if (kind := (tokens.dtype, tokens.requires_grad)) not in self._tried:
            self._rehearse(block, tokens.detach().requires_grad_(tokens.requires_grad))
            self._tried.add(kind)
        output, is_compiled = self._compiled(block, tokens)
        self.was_used |= is_compiled
        return output

    def _rehearse(self, block: Block, tokens: Tensor) -> None:
        """Some kernels fail only as they are first launched."""
        with generators_restored():
            output, _ = self._compiled(block, tokens)
            with torch.autocast(tokens.device.type, enabled=False):
                torch.autograd.grad(output, [each for each in block.parameters() if each.requires_grad], output)


def _traced_forward(block: Block, tokens: Tensor) -> tuple[Tensor, bool]:
    """PyTorch may also decide to run it as it is, and says nothing then."""
    return Block.forward(block, tokens), torch.compiler.is_compiling()
