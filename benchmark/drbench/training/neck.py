"""The layers between the backbone and the head. On a frozen backbone they are most of a step's work."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_SMALLEST_DEVIATION = 0.01  # of the mean one, so that a channel that was constant in training cannot explode later
_LARGEST_KEPT_MASK = 1 << 15  # values, so that all that are kept take at most 130 MB


class Neck(nn.Module):
    """The layers that all methods share between the backbone and the head.

    It standardises each channel if asked to. Then, if it has a `width`, one trained layer and a GELU follow.
    """

    shift: Tensor | None
    scale: Tensor

    def __init__(self, dim: int, width: int, standardises: bool) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(dim) if standardises else None)
        self.register_buffer("scale", torch.ones(dim) if standardises else None)
        self.linear = nn.Linear(dim, width) if width else None
        self.uses_onednn = False
        """Only for training on cached features, since that operation can be neither exported nor explained."""

    def standardise_on(self, batches: Iterable[Tensor]) -> None:
        """Take each channel's mean and deviation from batches of the shape [..., dim]."""
        sums, count = torch.zeros(2, 1, dtype=torch.float64, device=self.scale.device), 0
        for batch in batches:
            rows = batch.flatten(0, -2).double()
            sums, count = sums + torch.stack([rows.sum(dim=0), rows.square().sum(dim=0)]), count + len(rows)
        mean, mean_square = sums / count
        deviation = (mean_square - mean**2).clamp(min=0).sqrt()
        deviation = deviation.maximum(_SMALLEST_DEVIATION * deviation.mean()).clamp(min=1e-6)
        self.shift, self.scale = (-mean / deviation).float(), (1 / deviation).float()

    def forward(self, features: Tensor) -> Tensor:
        if self.shift is not None:
            features = torch.addcmul(self.shift, features, self.scale)
        if self.linear is None:
            return features
        if self.uses_onednn:
            return F.gelu(_OneDnnLinear.apply(features, self.linear.weight, self.linear.bias))
        return F.gelu(self.linear(features))


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer on constant inputs. PyTorch's usual library, MKL, leaves AVX-512 unused on AMD's processors."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        of_weight = torch.ops.mkldnn._linear_pointwise(gradient.T, ctx.saved_tensors[0].T, None, "none", [], "")
        return None, of_weight, gradient.sum(dim=0)


def dropped(features: Tensor, share: float) -> Tensor:
    """Dropout, with the draws of `F.dropout`. They take a CPU as long as the neck does, and all folds make the same."""
    if not (share and features.is_cpu and features.numel() <= _LARGEST_KEPT_MASK):
        return F.dropout(features, share)
    factors, state = _draw_mask(torch.get_rng_state().numpy().tobytes(), features.shape, share)
    torch.set_rng_state(state)
    return features * factors


@lru_cache(maxsize=1024)
def _draw_mask(generator_state: bytes, shape: torch.Size, share: float) -> tuple[Tensor, Tensor]:
    """What dropout multiplies by when the generator is in this state, and the state that it leaves."""
    return F.dropout(torch.ones(shape), share), torch.get_rng_state()
