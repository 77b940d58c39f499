"""Three other ways to run the trained blocks: compiled, with a faster backward pass on a CPU, or in less memory."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
import torch._functorch.config
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from drbench.core.spec import Recipe
from drbench.training.backbones import Backbone
from drbench.training.device import Compute, generators_restored, is_out_of_memory

logger = logging.getLogger(__name__)

_WORTHWHILE_FLOPS = 1e16  # see docs/machines.md
_BACKEND = "inductor"


@cache
def training_flops(outline: Backbone, image_size: int) -> int:
    """The arithmetic of the trained part for one image. The backward pass costs twice the forward pass."""
    with torch.no_grad():
        hidden = outline.eval().run_frozen(torch.zeros(1, 3, image_size, image_size, device="meta"))
        with FlopCounterMode(display=False) as counter:
            outline(hidden)
    return 3 * counter.get_total_flops()


@cache
def frozen_flops(outline: Backbone, image_size: int) -> int:
    """The arithmetic of the frozen part for one image."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        outline.eval().run_frozen(torch.zeros(1, 3, image_size, image_size, device="meta"))
    return counter.get_total_flops()


def is_worthwhile(outline: Backbone, recipe: Recipe, images: int, compute: Compute) -> bool:
    """Whether a run is long enough to repay compiling."""
    if recipe.lora:  # each adapted layer has a class of its own, so the blocks could not share a graph
        return False
    return compute.is_gpu and training_flops(outline, recipe.image_size) * images * recipe.epochs >= _WORTHWHILE_FLOPS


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
        """Let the trained blocks compile at their first step, and say whether any of them can."""
        blocks = [block for block in backbone.trained_blocks() if type(block) is Block]
        for block in blocks:
            block.forward = partial(self._forward, block, batch_size)  # type: ignore[method-assign]
        return bool(blocks)

    def outcome(self) -> dict[str, object]:
        """What a run's environment records."""
        return {"compiled": False, "compile_failure": self.failure} if self.failure else {"compiled": self.was_used}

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
            with suppress(AttributeError):  # torch 2.9 has no such switch, and relies on `_try_once`
                torch._functorch.config.force_non_lazy_backward_lowering = True
            self._compiled = torch.compile(_traced_forward, dynamic=False, backend=_BACKEND)
        if (kind := (tokens.dtype, tokens.requires_grad)) not in self._tried:
            self._try_once(block, tokens.detach().requires_grad_(tokens.requires_grad))
            self._tried.add(kind)
        output, is_compiled = self._compiled(block, tokens)
        self.was_used |= is_compiled
        return output

    def _try_once(self, block: Block, tokens: Tensor) -> None:
        """Run a forward and a backward pass, since some kernels fail only as they are first launched."""
        with generators_restored():
            output, _ = self._compiled(block, tokens)
            with torch.autocast(tokens.device.type, enabled=False):
                torch.autograd.grad(output, [each for each in block.parameters() if each.requires_grad], output)


def quicken_backward(backbone: Backbone, compute: Compute) -> None:
    """Replace two backward passes that are slow in bfloat16 on a CPU. The forward pass stays the same, bit for bit."""
    if not compute.is_gpu and compute.dtype == torch.bfloat16:
        for block in (each for each in backbone.trained_blocks() if type(each) is Block):
            block.forward = partial(_forward, block)  # type: ignore[method-assign]


def recompute_activations(backbone: Backbone) -> None:
    """Keep only each trained block's input, and run the block again in the backward pass.

    This is what a run does when memory runs out, since a smaller batch would be another method.
    """
    for block in backbone.trained_blocks():
        block.forward = partial(
            checkpoint,
            block.forward,
            use_reentrant=False,
            context_fn=lambda block=block: (nullcontext(), _fixed_statistics(block)),
        )


@contextmanager
def _fixed_statistics(block: nn.Module) -> Iterator[None]:
    """Hold the batch norms' statistics still, so that they do not count a batch twice."""
    with ExitStack() as stack:
        for norm in (each for each in block.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)):
            stack.callback(setattr, norm, "momentum", norm.momentum)
            norm.momentum = 0.0
        yield


def _traced_forward(block: Block, tokens: Tensor) -> tuple[Tensor, bool]:
    """Run the block, and say whether that was compiled. PyTorch may decline to compile it, and says nothing then."""
    return Block.forward(block, tokens), torch.compiler.is_compiling()


def _forward(block: Block, tokens: Tensor) -> Tensor:
    with _OwnBackward() if torch.is_grad_enabled() else nullcontext():
        return Block.forward(block, tokens)


class _OwnBackward(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func is F.linear and args[2] is not None:
            return _Linear.apply(*(each.bfloat16() for each in args))
        if func is F.scaled_dot_product_attention and not any(options.values()):
            return _Attention.apply(*(each.bfloat16() for each in args))
        return func(*args, **options)


class _Linear(torch.autograd.Function):
    """A linear layer whose backward pass copies a factor of the weight's gradient.

    A product is several times slower if its left factor is transposed in memory.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return F.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        of_inputs, of_weight, of_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            gradient @ weight if of_inputs else None,
            _transposed_times(rows, inputs.flatten(0, -2)) if of_weight else None,
            rows.sum(dim=0) if of_bias else None,
        )


def _transposed_times(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left.T @ right`, by copying the smaller of the two."""
    if left.shape[1] <= right.shape[1]:
        return left.T.contiguous() @ right
    return (right.T.contiguous() @ left).T


class _Attention(torch.autograd.Function):
    """Attention with an unfused backward pass, since the fused one takes seven times as long as the forward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        by_image = map(_attention_gradients, gradient, *ctx.saved_tensors)  # one image's scores stay in the cache
        return tuple(torch.stack(parts) for parts in zip(*by_image, strict=True))


def _attention_gradients(*tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's offset is subtracted inside the product, and so before the result is rounded to bfloat16."""
    gradient, query, key, value, output, log_sums = (each.contiguous() for each in tensors)
    scale = query.shape[-1] ** -0.5
    weights = torch.baddbmm(-log_sums.bfloat16()[..., None], query, key.mT, alpha=scale).softmax(dim=-1)
    means = (gradient.float() * output).sum(dim=-1, keepdim=True)
    of_scores = torch.baddbmm(-means.bfloat16(), gradient, value.mT).mul_(weights)
    return scale * (of_scores @ key), scale * (of_scores.mT @ query), weights.mT @ gradient
