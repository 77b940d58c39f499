"""Grading by similarity to a learned prompt for each grade."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, SearchSpace, Task
from drbench_methods.clipdr.losses import clipdr_loss
from drbench_methods.clipdr.smoothing import Smoothing
from drbench_methods.clipdr.text_tower import TextTower, load_clip
from drbench_methods.softmax import softmax_decode

_CONTEXT_LENGTH = 10


class ClipDr(Method):
    """Similarity to learned prompts in CLIP's frozen text tower, falling on both sides of the true grade."""

    name = "clipdr"
    title = "CLIP-DR"
    pretrained: ClassVar[Mapping[str, tuple[str, ...]]] = {"text_weights": ("model.safetensors", "pytorch_model.bin")}
    search_space: ClassVar[SearchSpace] = {"smoothing": [False, True]}

    @dataclass(frozen=True)
    class Config(Method.Config):
        text_weights: str = "openai/clip-vit-base-patch16"
        smoothing: bool = False

    config: Config

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        clip = load_clip(None if task.stand_ins else task.weights["text_weights"])
        self.tower = TextTower(clip, _CONTEXT_LENGTH + 1)
        self.project = _image_projection(clip, task)
        self.context = nn.Parameter(0.02 * torch.randn(_CONTEXT_LENGTH, self.tower.width))
        self.grade_vectors = nn.Parameter(0.02 * torch.randn(task.num_grades, 1, self.tower.width))
        self.smoothing = Smoothing(task.num_grades)

    def similarities(self, features: Features) -> Tensor:
        prompts = torch.cat([self.context.expand(self.task.num_grades, -1, -1), self.grade_vectors], dim=1)
        cosines = F.normalize(self.project(features.pooled)) @ F.normalize(self.tower(prompts)).T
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


def _image_projection(clip: Any, task: Task) -> nn.Linear:
    """CLIP's own for the features of CLIP's image tower, and a new layer for any others."""
    is_clips_tower = "_clip_" in task.backbone and task.backbone.endswith(".openai")
    if task.stand_ins or not (is_clips_tower and task.raw_features):
        return nn.Linear(task.dim, clip.config.projection_dim)
    if (
        clip.visual_projection.in_features != task.dim
        or f"patch{clip.config.vision_config.patch_size}_" not in task.backbone
    ):
        raise ValueError("this image tower belongs to another CLIP model than text_weights; name the matching one")
    return clip.visual_projection
