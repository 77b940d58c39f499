"""The interface between the harness and a method."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    """What a method knows about the run that it is built for."""

    dim: int
    num_grades: int
    num_tokens: int = 0
    token_dim: int = 0
    seed: int = 0
    backbone: str = ""
    frozen_backbone: bool = False
    """Whether nothing in the backbone trains. A neck above it still may."""
    weights: Mapping[str, Path] = field(default_factory=dict)
    """The file that was found for each of the method's `pretrained` settings."""
    stand_ins: bool = False
    """Whether tiny random networks must replace the pretrained ones, as in the smoke profile."""
    raw_features: bool = True
    """Whether the features are the backbone's own, neither standardised nor passed through a neck."""
    grade_counts: tuple[int, ...] = ()
    """How many training images have each grade. In the checks before a grid, each has one."""
    has_neck: bool = False
    start_at_grades: bool = False
    """Whether a head should begin by predicting the training grades' distribution, as `start=grades` asks."""

    @property
    def fixed_features(self) -> bool:
        """Whether no trained layer below the head can move the features."""
        return self.frozen_backbone and not self.has_neck

    @property
    def shares(self) -> Tensor:
        """[num_grades], float64: each grade's share of the training images. A missing grade counts as one image."""
        counts = torch.tensor(self.grade_counts or (1,) * self.num_grades, dtype=torch.float64).clamp(min=1)
        return counts / counts.sum()

    def linear_head(self, start: Tensor, *, bias: bool = True) -> nn.Linear:
        """A layer with an output for each value of `start`. With `start_at_grades`, all images start at those."""
        layer = nn.Linear(self.dim, len(start), bias)
        if self.start_at_grades:
            nn.init.zeros_(layer.weight)
            if bias:
                layer.bias = nn.Parameter(start.float())
        return layer

    def score_head(self) -> nn.Linear:
        """A layer with one output, which starts at the mean grade."""
        return self.linear_head((self.shares * torch.arange(self.num_grades)).sum()[None])

    def logit_head(self) -> nn.Linear:
        """A layer with a logit for each grade, which start at the grades' shares."""
        return self.linear_head(self.shares.log())


@dataclass(frozen=True)
class Features:
    pooled: Tensor
    """[B, dim], float32."""
    keys: Tensor
    """[B], int64, on the CPU: one stable number per image, for seeding noise."""
    tokens: Tensor | None = None
    """[B, num_tokens, token_dim], for a method that sets `needs_tokens`."""
    views: tuple["Features", ...] = ()
    """In `loss`, for a method with several `training_views`: the batch in each. The fields above are the first."""
    averaged: "Features | None" = None
    """For a method with an `averaging_decay`: the same images through the averaged backbone and neck."""


@dataclass(frozen=True)
class Prediction:
    grade: Tensor
    """[B], int64, from 0 to num_grades − 1."""
    score: Tensor
    """[B], a continuous severity."""
    probabilities: Tensor | None = None
    """[B, num_grades]."""
    counts: Mapping[str, Tensor] = field(default_factory=dict)
    """Events worth logging, which the harness sums over a validation."""

    @classmethod
    def from_score(cls, score: Tensor, num_grades: int, probabilities: Tensor | None = None) -> "Prediction":
        """Take the nearest grade, halves to even."""
        return cls(score.round().clamp(0, num_grades - 1).long(), score, probabilities)


@dataclass(frozen=True)
class Preset:
    """A name for a method with certain settings, its own or the harness's."""

    name: str
    title: str
    summary: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    backbone: str | None = None


@dataclass(frozen=True)
class Range:
    """Where `--tune` draws a number from: evenly or, with `log`, evenly in its logarithm."""

    low: float
    high: float
    log: bool = False


SearchSpace = Mapping[str, Range | list[Any]]


class Method(nn.Module):
    """A head, a loss and a decoder. The harness owns the backbone, data order, optimiser and choice of epoch.

    A subclass that sets `name` is registered under it, and the first line of its docstring describes it.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    """Its name in tables, if that differs."""
    version: ClassVar[int] = 1
    """Raise it when results would change."""
    identified_by: ClassVar[Literal["text", "version"]] = "text"
    """A plugin's runs are named by its file's text and its `version`, or by that alone."""
    presets: ClassVar[tuple[Preset, ...]] = ()
    profiles: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The settings that a profile changes, by profile."""
    search_space: ClassVar[SearchSpace] = {}
    """What `--tune` draws for the method's own settings: from a `Range`, or from a list of values."""
    pretrained: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Settings that name a model, on the hub or in a folder, with the names its weights' file may have."""
    needs_tokens: ClassVar[bool] = False
    needs_training_features: ClassVar[bool] = False
    mixed_precision: ClassVar[bool] = False
    """Whether the head is large enough to gain from autocast. Otherwise it runs in float32."""
    pretrained_parts: ClassVar[tuple[str, ...]] = ()
    """The submodules that come from `pretrained` files. Their frozen parameters are not saved with a run."""
    training_views: int = 1
    """In how many augmented views `loss` gets each image, as `features.views`."""
    averaging_decay: float = 0
    """Above 0, the harness keeps a moving average of all that trains: `features.averaged` and `averaged_method`."""
    lr_multipliers: Mapping[str, float] = {}
    """The multiple of the learning rate for parameters or submodules, by their names."""
    without_weight_decay: Collection[str] = ()
    """The parameters or submodules that are spared weight decay, as biases and norms always are."""
    training_progress: float = 0
    """The share of the fit's optimiser steps that have been taken. The harness sets it."""
    averaged_method: "Method"
    """The averaged copy of this method, in eval mode. The harness sets it after `__init__`."""
    loss_passes: int = 1
    predict_passes: int = 1
    """How often `loss` and `predict` run the head for one image. A head that samples is given large batches."""

    @dataclass(frozen=True)
    class Config:
        """The settings that `--set` reaches. A trailing underscore is dropped, so `lambda_` is `lambda`.

        `__post_init__` raises `ValueError` for a value that is out of range.
        """

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__()
        self.task = task
        self.config = config or self.Config()
        self.logged_values: dict[str, list[Tensor | float]] = {}

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        """Named scalar terms, already weighted. The trainer sums and logs them."""
        raise NotImplementedError

    def predict(self, features: Features) -> Prediction:
        raise NotImplementedError

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number that is no loss term. The harness logs its mean over each epoch's calls."""
        self.logged_values.setdefault(name, []).append(
            value.detach().float().mean() if isinstance(value, Tensor) else value
        )

    def start_epoch(self, epoch: int) -> None:
        """Called before each epoch, counting from 1."""

    def after_optimiser_step(self) -> None:
        """Called after each step, without gradients."""

    def set_training_features(self, pooled: Tensor, grades: Tensor) -> None:
        """Called before each validation with the whole training set, if `needs_training_features`."""
