"""CLIP-DR. Yu et al., MICCAI 2024 (arXiv 2407.04068).

Grading by similarity to a learned prompt for each grade.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, SearchSpace, Task
from drbench_methods.clip_text import TextTower, load_clip
from drbench_methods.parts import full_precision, masked_mean, softmax_decode

_TARGET_SHARPNESS = 10
_RANK_OFFSETS = 3

# Smoothing's weights for the neighbouring grades, and the momentum of its statistics.
KERNEL = (0.1862506917, 0.2052476800, 0.2170032566, 0.2052476800, 0.1862506917)
_MOMENTUM = 0.9

_CONTEXT_LENGTH = 10


class ClipDr(Method):
    """Similarity to learned prompts in CLIP's frozen text tower, falling on both sides of the true grade."""

    name = "clipdr"
    title = "CLIP-DR"
    pretrained_parts = ("tower",)
    pretrained: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "text_weights": ("open_clip_model.safetensors", "model.safetensors", "pytorch_model.bin")
    }
    search_space: ClassVar[SearchSpace] = {"smoothing": [False, True]}

    @dataclass(frozen=True)
    class Config(Method.Config):
        text_weights: str = "timm/vit_base_patch16_clip_224.openai"
        smoothing: bool = False

    config: Config

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        if task.stand_ins:
            self.tower = TextTower(width=32, heads=2, layers=2, joint_size=24, mlp_width=128, activation="quick_gelu")
            self.project = nn.Linear(task.dim, 24)
        else:
            self.tower, own, patch = load_clip(task.weights["text_weights"], task.weights["text_weights_config"])
            self.project = _image_projection(task, self.tower.text_projection.shape[1], own, patch)
        width = len(self.tower.text_projection)
        self.context = nn.Parameter(0.02 * torch.randn(_CONTEXT_LENGTH, width))
        self.grade_vectors = nn.Parameter(0.02 * torch.randn(task.num_grades, 1, width))
        self.smoothing = Smoothing(task.num_grades)

    def similarities(self, features: Features) -> Tensor:
        texts = self.tower(self.context, self.grade_vectors)
        cosines = F.normalize(self.project(features.pooled)) @ F.normalize(texts).T
        return self.tower.logit_scale.exp() * cosines

    def start_epoch(self, epoch: int) -> None:
        self.smoothing.start_epoch(epoch)

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        similarities = self.similarities(features)
        if self.config.smoothing and self.training:
            similarities = self.smoothing(similarities, grades)
        return clipdr_loss(similarities, grades)

    def predict(self, features: Features) -> Prediction:
        return softmax_decode(self.similarities(features))


@full_precision
def clipdr_loss(similarities: Tensor, grades: Tensor) -> dict[str, Tensor]:
    """CLIP-DR's three loss terms, from the similarities [B, K] between images and grades, and the true grades [B]."""
    is_true = grades[:, None] == torch.arange(similarities.shape[1], device=grades.device)
    log_target = (_TARGET_SHARPNESS * is_true.to(similarities.dtype)).log_softmax(dim=0)
    divergence = (log_target.exp() * (log_target - similarities.log_softmax(dim=0))).sum(dim=0)
    return {
        "cross_entropy": F.cross_entropy(similarities, grades),
        "kl": masked_mean(divergence, is_true.any(dim=0)),
        "rank": _rank_loss(similarities, grades),
    }


class Smoothing(nn.Module):
    """Moves each row of similarities from its own grade's statistics to those smoothed over neighbouring grades.

    It needs the true grade, so it is for training only.
    """

    running: Tensor
    """[2, K, K]: the mean and variance of each column, for each true grade."""
    snapshot: Tensor
    blend: Tensor

    def __init__(self, num_grades: int) -> None:
        super().__init__()
        means = torch.zeros(num_grades, num_grades)
        self.register_buffer("running", torch.stack([means, torch.ones_like(means)]))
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
        updated = kept * self.running + (1 - kept) * torch.stack([mean, variance])
        self.running = torch.where(count > 0, updated, self.running)


def _rank_loss(similarities: Tensor, grades: Tensor) -> Tensor:
    """Each grade near the true one must beat its outer neighbour, and the zeros that stand in for all other grades."""
    num_grades = similarities.shape[1]
    scale = torch.arange(num_grades, device=grades.device)
    padded = F.pad(similarities, (1, 1))
    others = similarities.new_zeros(*similarities.shape, num_grades - 2)
    total = similarities.new_zeros(())
    for direction, outer in ((1, padded[:, 2:]), (-1, padded[:, :-2])):
        terms = torch.cat([similarities[..., None], outer[..., None], others], dim=2).logsumexp(dim=2) - similarities
        offset = direction * (scale - grades[:, None])
        total = total + (terms * ((offset >= 0) & (offset < _RANK_OFFSETS))).sum()
    return total / len(grades)


def _image_projection(task: Task, joint_size: int, weight: Tensor, patch: int) -> nn.Linear:
    """CLIP's own projection for the features of CLIP's image tower, and a new layer for any others."""
    is_clips_tower = "_clip_" in task.backbone and task.backbone.endswith(".openai")
    if not (is_clips_tower and task.raw_features):
        return nn.Linear(task.dim, joint_size)
    if weight.shape[1] != task.dim or f"patch{patch}_" not in task.backbone:
        raise ValueError("this image tower belongs to another CLIP model than text_weights; name the matching one")
    projection = nn.Linear(task.dim, joint_size, bias=False, device="meta")
    projection.load_state_dict({"weight": weight.clone()}, assign=True)
    return projection
