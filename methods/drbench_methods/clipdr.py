"""CLIP-DR. Yu et al., MICCAI 2024 (arXiv 2407.04068).

Grading by similarity to a learned prompt for each grade.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, SearchSpace, Task
from drbench_methods.numerics import full_precision, masked_mean
from drbench_methods.softmax import softmax_decode

_TARGET_SHARPNESS = 10
_RANK_OFFSETS = 3

# Smoothing's weights for the neighbouring grades, and the momentum of its statistics.
KERNEL = (0.1862506917, 0.2052476800, 0.2170032566, 0.2052476800, 0.1862506917)
_MOMENTUM = 0.9

_START, _FULL_STOP, _END = 49406, 269, 49407  # in CLIP's vocabulary

_CONTEXT_LENGTH = 10


class ClipDr(Method):
    """Similarity to learned prompts in CLIP's frozen text tower, falling on both sides of the true grade."""

    name = "clipdr"
    title = "CLIP-DR"
    pretrained_parts = ("tower",)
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


class TextTower(nn.Module):
    """CLIP's frozen text tower, fed with learned prompts instead of words."""

    token_ids: Tensor

    def __init__(self, clip: Any, prompt_length: int) -> None:
        super().__init__()
        self.transformer = clip.text_model
        self.projection = clip.text_projection
        self.logit_scale = clip.logit_scale
        self.width: int = self.projection.in_features
        self.register_buffer(
            "token_ids", torch.tensor([_START, *[0] * prompt_length, _FULL_STOP, _END]), persistent=False
        )
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, prompts: Tensor) -> Tensor:
        """[K, prompt_length, width] → [K, joint size]."""

        def insert_prompts(_module: nn.Module, _ids: Any, embedded: Tensor) -> Tensor:
            return torch.cat([embedded[:, :1], prompts, embedded[:, -2:]], dim=1)

        # The model takes ids only, so the prompts replace the placeholders on their way out of its token table.
        with self.transformer.embeddings.token_embedding.register_forward_hook(insert_prompts):
            states = self.transformer(input_ids=self.token_ids.expand(len(prompts), -1)).last_hidden_state
        return self.projection(states[:, -1])


def load_clip(weights: Path | None) -> Any:
    """A transformers `CLIPModel` from a checkpoint that lies beside its `config.json`, or else a tiny random one."""
    try:
        from transformers import CLIPConfig, CLIPModel
        from transformers.utils import logging
    except ImportError:
        raise ValueError("it needs the clip extra: run pip install '.[clip]' in drbench's folder") from None
    if weights is None:
        tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        return CLIPModel(CLIPConfig(text_config=tower, vision_config=tower, projection_dim=32))
    logging.disable_progress_bar()
    try:
        loaded: Any = CLIPModel.from_pretrained(
            weights.parent,
            use_safetensors=weights.suffix == ".safetensors",
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # each format and each mismatch fails in a way of its own
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{weights} is not a whole CLIP checkpoint in the transformers format ({cause})") from None
    clip, loading = loaded
    if strays := sorted([*loading["missing_keys"], *loading["unexpected_keys"]]):
        raise ValueError(f"{weights} is not a CLIP checkpoint: {len(strays)} tensors do not match, such as {strays[0]}")
    if clip.config.text_config.vocab_size <= _END:
        raise ValueError(f"{weights} does not have CLIP's vocabulary")
    return clip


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


def _image_projection(clip: Any, task: Task) -> nn.Linear:
    """CLIP's own projection for the features of CLIP's image tower, and a new layer for any others."""
    is_clips_tower = "_clip_" in task.backbone and task.backbone.endswith(".openai")
    if task.stand_ins or not (is_clips_tower and task.raw_features):
        return nn.Linear(task.dim, clip.config.projection_dim)
    if (
        clip.visual_projection.in_features != task.dim
        or f"patch{clip.config.vision_config.patch_size}_" not in task.backbone
    ):
        raise ValueError("this image tower belongs to another CLIP model than text_weights; name the matching one")
    return clip.visual_projection
