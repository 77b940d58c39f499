"""Cross-attention for a few queries and many tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class FewQueryAttention(nn.MultiheadAttention):
    """The same function as its parent, without projecting every token to a key and a value.

    The key's projection is applied to the queries instead, and the value's to the attended sums.
    """

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        """Batch first, and without masks."""
        (batch, count, width), heads = query.shape, self.num_heads
        w_query, w_key, w_value = self.in_proj_weight.chunk(3)
        b_query, _key_bias_cancels, b_value = self.in_proj_bias.chunk(3)
        queries = F.linear(query, w_query, b_query).view(batch, count, heads, -1) * self.head_dim**-0.5
        probes = torch.einsum("bqhe,hed->bqhd", queries, w_key.view(heads, -1, width)).flatten(1, 2)
        weights = F.dropout((probes @ key.mT).softmax(dim=-1), self.dropout, self.training)
        mixed = (weights @ value).view(batch, count, heads, width)
        kept = weights.sum(dim=-1).view(batch, count, heads, 1)  # not 1 after dropout
        values = torch.einsum("bqhd,hed->bqhe", mixed, w_value.view(heads, -1, width)) + kept * b_value.view(heads, -1)
        return self.out_proj(values.flatten(2)), None
