"""A backbone, any neck, a method and a decoder as one trainable model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench.core.spec import Decode, Recipe
from drbench.training.backbones import Backbone, Hidden
from drbench.training.device import Compute
from drbench_datasets.caches import Array
from drbench_methods import Features, Method, Prediction, Task
from drbench_methods.numerics import expected_grade

_SMALLEST_DEVIATION = 0.01  # of the mean one, so that a channel that was constant in training cannot explode later

NEED_PROBABILITIES = ("argmax", "median", "mean")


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
        return features if self.linear is None else F.gelu(self.linear(features))


class Decoder(nn.Module):
    """Replaces a prediction's grade by a rule that is not the method's own. The score and the probabilities stay."""

    cuts: Tensor | None

    def __init__(self, rule: Decode, num_grades: int) -> None:
        super().__init__()
        self.rule = rule
        self.register_buffer("cuts", torch.arange(num_grades - 1) + 0.5 if rule == "thresholds" else None)

    def forward(self, prediction: Prediction) -> Prediction:
        if self.rule == "native":
            return prediction
        if self.cuts is not None:
            return replace(prediction, grade=(prediction.score.float()[:, None] >= self.cuts).sum(dim=1))
        assert prediction.probabilities is not None
        return replace(prediction, grade=self._from_probabilities(prediction.probabilities.float()))

    def fit(self, scores: Array, truth: Array) -> Array:
        """Take the best cuts for these images, and return them."""
        assert self.cuts is not None
        cuts = best_cuts(scores, truth, len(self.cuts) + 1)
        self.cuts.copy_(torch.from_numpy(cuts))
        return cuts

    def _from_probabilities(self, probabilities: Tensor) -> Tensor:
        if self.rule == "argmax":
            return probabilities.argmax(dim=1)
        if self.rule == "median":
            return (probabilities.cumsum(dim=1)[:, :-1] < 0.5).sum(dim=1)
        return Prediction.from_score(expected_grade(probabilities), probabilities.shape[1]).grade


class Grader(nn.Module):
    def __init__(
        self,
        backbone: Backbone,
        method: Method,
        dropout: float,
        compute: Compute,
        neck: Neck | None = None,
        token_neck: Neck | None = None,
        decode: Decode = "native",
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.token_neck = token_neck
        self.method = method
        self.decoder = Decoder(decode, method.task.num_grades)
        self.dropout = dropout
        self.compute = compute
        self.to(compute.device)

    def standardise_on(self, batches: Callable[[], Iterable[Hidden]]) -> None:
        """Let the necks that standardise take their statistics from these images."""
        for part, neck in enumerate((self.neck, self.token_neck)):
            if neck is not None and neck.shift is not None:
                neck.standardise_on(self.backbone(hidden)[part] for hidden in batches())

    def features(self, hidden: Hidden, keys: Tensor) -> Features:
        with self.compute.autocast():
            pooled, tokens = self.backbone(hidden)
            if self.token_neck is not None:
                tokens = self.token_neck(tokens)
        pooled = pooled.float() if self.neck is None else self.neck(pooled.float())
        if tokens is not None:
            tokens = F.dropout(tokens.float(), self.dropout, self.training)
        return Features(F.dropout(pooled, self.dropout, self.training), keys, tokens)

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        with self.compute.autocast(self.method.mixed_precision):
            return self.method.loss(features, grades)

    def predict(self, features: Features) -> Prediction:
        with self.compute.autocast(self.method.mixed_precision):
            prediction = self.method.predict(features)
        return self.decoder(prediction)

    def trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def is_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self.trained_parameters())

    def trained_state(self) -> dict[str, Tensor]:
        """All that training can change. The frozen parameters come from the pretrained files."""
        frozen = self._frozen_names()
        return {name: tensor for name, tensor in self.state_dict().items() if name not in frozen}

    def load_trained_state(self, state: dict[str, Any]) -> None:
        missing, unexpected = self.load_state_dict(state, strict=False)
        if strays := (set(missing) - self._frozen_names()) | set(unexpected):
            raise ValueError(f"the saved weights do not fit the model: {', '.join(sorted(strays)[:5])}")

    def _frozen_names(self) -> set[str]:
        return {name for name, tensor in self.named_parameters(remove_duplicate=False) if not tensor.requires_grad}


def count_trained(model: nn.Module) -> int:
    """The number of values in the parameters that train."""
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


@cache
def feature_shapes(outline: Backbone, image_size: int) -> tuple[int, int, int]:
    """The pooled feature's length, the number of tokens, and a token's length."""
    with torch.no_grad():
        pooled, tokens = outline.eval()(outline.run_frozen(torch.zeros(1, 3, image_size, image_size, device="meta")))
    num_tokens, token_dim = (0, 0) if tokens is None else tokens.shape[1:]
    return pooled.shape[-1], num_tokens, token_dim


def task_for(outline: Backbone, recipe: Recipe, num_grades: int) -> Task:
    """The part of a task that follows from shapes."""
    dim, num_tokens, token_dim = feature_shapes(outline, recipe.image_size)
    if recipe.neck:
        return Task(recipe.neck, num_grades, num_tokens, recipe.neck if num_tokens else 0, raw_features=False)
    blocks = recipe.trainable_blocks
    task = Task(dim, num_grades, num_tokens, token_dim)
    return replace(task, frozen_backbone=blocks in (0, "none"), raw_features=blocks != "none")


def grades_by(cuts: Array, scores: Array) -> Array:
    return np.searchsorted(cuts, scores, side="right").astype(np.int16)


def best_cuts(scores: Array, truth: Array, num_grades: int) -> Array:
    """The cuts with the highest QWK that any cuts have, each halfway between two of the float32 scores.

    1 − QWK is N/D, where N = Σ(y − p)² and D = Σ(y − ȳ)² + Σ(p − ȳ)² are both sums over images. For a given ratio r,
    N − rD is thus minimised by each cut alone, and repeating that with the new ratio ends at the least one
    (Dinkelbach, Management Science 1967).
    """
    values, positions = np.unique(scores, return_inverse=True)
    above = np.nextafter(values, np.inf, dtype=np.float32)
    places = np.concatenate([values[:1], np.maximum(values[:-1] / 2 + values[1:] / 2, above[:-1]), above[-1:]])
    # The number and the grades' sum of the images from each place upwards.
    counts, sums = (np.append(np.bincount(positions, each)[::-1].cumsum()[::-1], 0) for each in (None, truth))
    steps, mean = 2 * np.arange(1, num_grades)[:, None] - 1, truth.mean()

    def cuts_for(ratio: float) -> Array:
        return np.sort(places[(((1 - ratio) * steps + 2 * ratio * mean) * counts - 2 * sums).argmin(axis=1)])

    def ratio_of(cuts: Array) -> float:
        grades = grades_by(cuts, scores)
        spread = ((truth - mean) ** 2).sum() + ((grades - mean) ** 2).sum()
        return float(((truth - grades) ** 2).sum() / spread) if spread else 0.0

    cuts = cuts_for(0)
    while ratio_of(better := cuts_for(min(ratio_of(cuts), 1))) < ratio_of(cuts):
        cuts = better
    return cuts
