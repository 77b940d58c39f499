"""The network that estimates a clean bit from a noisy one, a time and a condition."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.numerics import full_precision

_EPSILON = 1e-6


def _linear(inputs: int, outputs: int, *, std: float | None = None) -> nn.Linear:
    """Xavier-uniform, unless `std` is given. The bias starts at zero."""
    layer = nn.Linear(inputs, outputs)
    if std is None:
        nn.init.xavier_uniform_(layer.weight)
    else:
        nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, _EPSILON)
        self.shift, self.scale, self.gate = (_linear(width, width, std=0) for _ in range(3))
        self.mlp_1, self.mlp_2 = (_linear(width, width) for _ in range(2))

    def forward(self, state: Tensor, guide: Tensor) -> Tensor:
        modulated = self.norm(state) * (1 + self.scale(guide)) + self.shift(guide)
        return state + self.gate(guide) * self.mlp_2(F.silu(self.mlp_1(modulated)))


class Denoiser(nn.Module):
    def __init__(self, condition_dim: int, width: int = 1024, blocks: int = 3, time_features: int = 256) -> None:
        super().__init__()
        self.time_1, self.time_2 = _linear(time_features, width, std=0.02), _linear(width, width, std=0.02)
        self.cond = _linear(condition_dim, width)
        self.input = _linear(1, width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(blocks))
        self.final_shift, self.final_scale = (_linear(width, width, std=0) for _ in range(2))
        self.output = _linear(width, 2, std=0)

    def forward(self, noisy: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """[B], [B] or [1], [B, D] → [B, 2]: the estimate, and the `v` that sets the variance."""
        dtype, half = self.output.weight.dtype, self.time_1.in_features // 2
        angles = time[:, None] * 10000 ** (-torch.arange(half, dtype=dtype, device=time.device) / half)
        when = self.time_2(F.silu(self.time_1(torch.cat([angles.cos(), angles.sin()], dim=1))))
        guide = F.silu(when + self.cond(condition))
        # The two scalar ends stay in float32: the likelihood resolves 1/255, and bfloat16 near 1 does not.
        state = full_precision(self.input.forward)(noisy[:, None].to(dtype))
        for block in self.blocks:
            state = block(state, guide)
        state = F.layer_norm(state, state.shape[1:], eps=_EPSILON) * (1 + self.final_scale(guide)) + self.final_shift(
            guide
        )
        return full_precision(self.output.forward)(state)
