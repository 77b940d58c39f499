"""The layers that all methods share between the backbone and the head."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_SMALLEST_DEVIATION = 0.01  # of the mean one, so that a channel that was constant in training cannot explode later


class Neck(nn.Module):
    """Standardises each channel if asked to. Then, if it has a `width`, one trained layer and a GELU follow."""

    shift: Tensor | None
    scale: Tensor

    def __init__(self, dim: int, width: int, standardises: bool) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(dim) if standardises else None)
        self.register_buffer("scale", torch.ones(dim) if standardises else None)
        self.linear = nn.Linear(dim, width) if width else None

    def standardise_on(self, batches: Iterable[Tensor]) -> None:
        """Each batch is [..., dim]."""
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
        return features if self.linear is None else F.gelu(self.linear(features))
