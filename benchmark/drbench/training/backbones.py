"""Pretrained networks, split into a frozen part that runs once and a trained part that runs every step."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from drbench.core.spec import Recipe, TrainableBlocks
from drbench.errors import InputError

Hidden = tuple[Tensor, ...]
"""What the frozen part hands to the trained part; just the normalised images if nothing is frozen."""

_ATTENTION = re.compile("Attention|Attn")

_STAGE = re.compile(r"(layer|layers_|stages_|stage|s)\d+")
_LIST_OF_STAGES = re.compile(r"stages|blocks|layers")


class Backbone(nn.Module):
    """A timm model whose last `trainable_blocks` blocks, and all that follows them, are trained."""

    def __init__(self, model: nn.Module, trainable_blocks: TrainableBlocks, needs_tokens: bool, grid: int = 0) -> None:
        super().__init__()
        self.model: Any = model
        self.trainable_blocks = trainable_blocks
        self.needs_tokens = needs_tokens
        self.token_grid = grid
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
        """Give `hidden` a cache's types: `dtype` for the bulk, which is the first part, and float32 for statistics."""
        return hidden[0].to(dtype), *hidden[1:]

    def forward(self, hidden: Hidden) -> tuple[Tensor, Tensor | None]:
        """Compute the pooled feature and, if `needs_tokens`, the patch tokens."""
        raise NotImplementedError

    def twin(self) -> Self:
        """A copy that trains apart from this backbone, and shares its frozen parameters."""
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


class CachedFeatures(Backbone):
    """All that training needs of a frozen backbone once its features are cached. It has no weights to load."""

    def __init__(self, needs_tokens: bool) -> None:
        super().__init__(nn.Identity(), "none", needs_tokens)

    def forward(self, hidden: Hidden) -> tuple[Tensor, Tensor | None]:
        return hidden[0], hidden[1] if self.needs_tokens else None

    def twin(self) -> Self:
        return self


class FrozenBackbone(CachedFeatures):
    """A backbone of which nothing trains, so that its features themselves are cached."""

    def __init__(self, headless: Backbone) -> None:
        """`headless` has `trainable_blocks=0`, which leaves only its final norm and pooling to freeze."""
        super().__init__(headless.needs_tokens)
        self.token_grid = headless.token_grid
        self._halves = headless.run_frozen, headless.forward
        # The network is no submodule: it must stay in eval mode, and is no part of what a fit saves.
        del self.model
        self.__dict__["model"] = headless.model.requires_grad_(False).eval()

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
        """Let `to` reach the network, although that is no submodule."""
        self.model._apply(fn)
        return self


class VitBackbone(Backbone):
    """timm's VisionTransformer as a backbone."""

    def __init__(self, model: VisionTransformer, recipe: Recipe, needs_tokens: bool) -> None:
        super().__init__(model, recipe.trainable_blocks, needs_tokens, recipe.token_grid)
        self._split = self._first_trained(len(model.blocks))
        foldable = model.global_pool == "token" and model.attn_pool is None and can_fold(model.blocks[-1])
        self._class_token_only = foldable and not needs_tokens
        # Where only the last block trains, its tokens' statistics are constant: the cache holds them standardised.
        self._cached_standardised = foldable and recipe.trainable_blocks == 1
        if self.has_frozen_part:
            self._freeze([model.patch_embed, model.pos_drop, model.norm_pre, *model.blocks[: self._split]])
            for embedding in model.parameters(recurse=False):
                embedding.requires_grad_(False)

    @property
    def hidden_kind(self) -> str:
        if self._cached_standardised:
            return f"{super().hidden_kind}, standardised"
        return "class token" if self.trainable_blocks == 0 and self._class_token_only else super().hidden_kind

    def run_frozen(self, images: Tensor) -> Hidden:
        if not self.has_frozen_part:
            return (images,)
        tokens = self._run_blocks(self._embed(images), 0, self._split)
        if not self._cached_standardised:
            return (tokens,)
        # The statistics let a method that needs patch tokens share this cache.
        last = self.model.blocks[-1]
        variance, mean = torch.var_mean(tokens.float(), dim=-1, keepdim=True, correction=0)
        return standardise(last, tokens), mean, (variance + last.norm1.eps).sqrt()

    def forward(self, hidden: Hidden) -> tuple[Tensor, Tensor | None]:
        model = self.model
        if self._cached_standardised:
            standardised, mean, deviation = hidden
            if self._class_token_only:
                class_token = standardised[:, 0] * deviation[:, 0] + mean[:, 0]
                tokens = class_token_block(model.blocks[-1], class_token, standardised)[:, None]
            else:
                tokens = self._run_blocks(standardised * deviation + mean, self._split, len(model.blocks))
        else:
            tokens = hidden[0].float() if self.has_frozen_part else self._embed(hidden[0])
            tokens = self._run_blocks(tokens, self._split, len(model.blocks))
        tokens = model.norm(tokens)
        # A mean-pooled ViT has its final norm after the pooling, as `fc_norm`; in others that is the identity.
        patches = self._on_grid(model.fc_norm(tokens[:, model.num_prefix_tokens :])) if self.needs_tokens else None
        return model.forward_head(tokens, pre_logits=True), patches

    def _embed(self, images: Tensor) -> Tensor:
        model = self.model
        return model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))

    def _run_blocks(self, tokens: Tensor, start: int, stop: int) -> Tensor:
        blocks = self.model.blocks
        for index in range(start, stop):
            block = blocks[index]
            if self._class_token_only and index == len(blocks) - 1:
                return class_token_block(block, tokens[:, 0], standardise(block, tokens))[:, None]
            tokens = block(tokens)
        return tokens


class StagedBackbone(Backbone):
    """Any other timm model as a backbone. Its blocks are its stages, such as a ResNet's `layer1` to `layer4`."""

    def __init__(self, model: Any, recipe: Recipe, needs_tokens: bool) -> None:
        super().__init__(model, recipe.trainable_blocks, needs_tokens, recipe.token_grid)
        called, is_chain = _trace(model, torch.zeros(1, 3, recipe.image_size, recipe.image_size))
        self._is_channels_first = getattr(model, "output_fmt", "NCHW") == "NCHW"
        self._before: list[Callable[[Tensor], Tensor]] = []
        self._after: list[Callable[[Tensor], Tensor]] = [model.forward_features]
        if not self.has_frozen_part:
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


class LowRankUpdate(nn.Module):
    """LoRA's W + BA (Hu et al., ICLR 2022), with α = r. B starts at zero, and so the network starts as it was.

    It parametrises a weight and wraps no layer, since `class_token_block` reads `qkv.weight` directly.
    """

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.down = nn.Parameter(weight.new_zeros(rank, inputs))
        self.up = nn.Parameter(weight.new_zeros(outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def adapted(backbone: Backbone, name: str, rank: int) -> Backbone:
    """Add LoRA's updates, unless `rank` is 0. Afterwards nothing trains but those."""
    if not rank:
        return backbone
    attentions = (each for each in backbone.modules() if _ATTENTION.search(type(each).__name__))
    children = (child for each in attentions for child in each.children())
    layers = [child for child in children if type(child) is nn.Linear and child.weight.requires_grad]
    refusal = f"lora={rank} cannot go with {name} at trainable_blocks={backbone.trainable_blocks}"
    if not layers:
        raise InputError(f"{refusal}: lora adapts the attention of trainable blocks, and it has none.")
    if rank > (width := max(min(layer.weight.shape) for layer in layers)):
        raise InputError(f"{refusal}: lora must be at most the attention's width, {width}, not {rank}.")
    backbone.requires_grad_(False)
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", LowRankUpdate(layer.weight, rank))
    return backbone


def draw_updates(backbone: Backbone, seed: int) -> None:
    """Draw LoRA's updates from a generator of their own, so that the head starts as it would without them."""
    generator = torch.Generator().manual_seed(seed)
    for update in (each for each in backbone.modules() if isinstance(each, LowRankUpdate)):
        nn.init.kaiming_uniform_(update.down, a=5**0.5, generator=generator)


def can_fold(block: nn.Module) -> bool:
    """Whether `class_token_block` can compute this block."""
    if type(block) is not Block or type(block.attn) is not Attention:
        return False
    attention = block.attn
    extras = (attention.q_norm, attention.k_norm, attention.norm)
    return (
        isinstance(block.norm1, nn.LayerNorm)
        and block.norm1.bias is not None
        and all(isinstance(extra, nn.Identity) for extra in extras)
        and getattr(attention, "gate", None) is None
        and attention.attn_drop.p == 0
    )


def standardise(block: Any, tokens: Tensor) -> Tensor:
    """Apply the block's first LayerNorm without its scale and shift."""
    return F.layer_norm(tokens, tokens.shape[-1:], eps=block.norm1.eps)


def class_token_block(block: Any, class_token: Tensor, standardised: Tensor) -> Tensor:
    """Compute `block(tokens)[:, 0]` from `tokens[:, 0]` and `standardise(block, tokens)`.

    With one query per head, the key and value projections need not be applied to every token. They fold into the query
    and the output: score_j = (W_kᵀq)·x_j and out = W_v(Σ_j a_j x_j) + b_v. The key's bias adds the same to every score,
    which the softmax ignores. LayerNorm's scale and shift fold likewise, so the tokens enter only standardised.
    """
    attention, scale, shift = block.attn, block.norm1.weight, block.norm1.bias
    batch, _, dim = standardised.shape
    heads = attention.num_heads
    w_query, w_key, w_value = attention.qkv.weight.chunk(3)
    b_query, _, b_value = (None, None, None) if attention.qkv.bias is None else attention.qkv.bias.chunk(3)

    query = F.linear(block.norm1(class_token), w_query, b_query).view(batch, heads, -1) * attention.scale
    probe = torch.einsum("bhe,hed->bhd", query, w_key.view(heads, -1, dim)) * scale
    weights = (standardised @ probe.mT).mT.softmax(dim=-1)
    mixed = (weights @ standardised) * scale + shift
    values = torch.einsum("bhd,hed->bhe", mixed, w_value.view(heads, -1, dim)).reshape(batch, -1)
    attended = attention.proj_drop(attention.proj(values if b_value is None else values + b_value))

    token = class_token + block.drop_path1(block.ls1(attended))
    return token + block.drop_path2(block.ls2(block.mlp(block.norm2(token))))


def _trained_blocks(module: nn.Module) -> Iterator[nn.Module]:
    lists = nn.Sequential | nn.ModuleList
    for child in module.children():
        if isinstance(module, lists) and not isinstance(child, lists) and list(child.children()):
            if any(parameter.requires_grad for parameter in child.parameters()):
                yield child
        else:
            yield from _trained_blocks(child)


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
