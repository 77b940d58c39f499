"""A ViT block for the class token alone.

With one query per head, the key and value projections need not be applied to every token. They fold into the query
and the output: score_j = (W_kᵀq)·x_j and out = W_v(Σ_j a_j x_j) + b_v. The key's bias adds the same to every score,
which the softmax ignores. LayerNorm's scale and shift fold likewise, so the tokens enter only standardised.
"""

from typing import Any

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F


def can_fold(block: nn.Module) -> bool:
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
    """The block's first LayerNorm without its scale and shift."""
    return F.layer_norm(tokens, tokens.shape[-1:], eps=block.norm1.eps)


def class_token_block(block: Any, class_token: Tensor, standardised: Tensor) -> Tensor:
    """`block(tokens)[:, 0]` from `tokens[:, 0]` and `standardise(block, tokens)`."""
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
