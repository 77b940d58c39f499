"""Similarity-matrix smoothing. It needs the true grade, so it is for training only."""

import numpy as np
import torch
from torch import Tensor, nn

from drbench_methods.numerics import full_precision

KERNEL = (0.1862506917, 0.2052476800, 0.2170032566, 0.2052476800, 0.1862506917)
_MOMENTUM = 0.9


class Smoothing(nn.Module):
    """Moves each row of similarities from its own grade's statistics to those smoothed over neighbouring grades."""

    running: Tensor
    """[2, K, K]: the mean and variance of each column, for each true grade."""
    snapshot: Tensor
    blend: Tensor

    def __init__(self, num_grades: int) -> None:
        super().__init__()
        self.register_buffer(
            "running", torch.stack([torch.zeros(num_grades, num_grades), torch.ones(num_grades, num_grades)])
        )
        self.register_buffer("snapshot", self.running.clone(), persistent=False)
        reflected = np.pad(np.eye(num_grades), ((2, 2), (0, 0)), mode="reflect")
        blend = sum(weight * reflected[shift : shift + num_grades] for shift, weight in enumerate(KERNEL))
        self.register_buffer("blend", torch.tensor(blend), persistent=False)
        self._first_epoch = True

    def start_epoch(self, epoch: int) -> None:
        self._first_epoch = epoch == 1
        self.snapshot = self.running.clone()

    def smoothed(self) -> Tensor:
        return self.blend.to(self.snapshot.dtype) @ self.snapshot

    @full_precision
    def forward(self, similarities: Tensor, grades: Tensor) -> Tensor:
        self._absorb(similarities.detach(), grades)
        if self._first_epoch:
            return similarities
        (mean, variance), (smooth_mean, smooth_variance) = self.snapshot[:, grades], self.smoothed()[:, grades]
        usable = (variance > 0).all(dim=1, keepdim=True) & (variance.sum(dim=1, keepdim=True) >= 1e-10)
        ratio = (smooth_variance / variance.where(usable, 1)).clamp(0.5, 2)
        return torch.where(usable, (similarities - mean) * ratio.sqrt() + smooth_mean, similarities)

    def _absorb(self, similarities: Tensor, grades: Tensor) -> None:
        members = (torch.arange(len(self.blend), device=grades.device)[:, None] == grades).to(similarities.dtype)
        count = members.sum(dim=1, keepdim=True)
        mean = members @ similarities / count.clamp(min=1)
        variance = members @ (similarities - mean[grades]) ** 2 / (count - 1).clamp(min=1)
        kept = 0 if self._first_epoch else _MOMENTUM
        self.running = torch.where(
            count > 0, kept * self.running + (1 - kept) * torch.stack([mean, variance]), self.running
        )
