"""A backbone, any neck, a method and a decoder as one trainable model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench.core.decoders import FITTED, Decode, fit_cuts, grades_by, grades_from, severity_for
from drbench.core.fits import SELECT
from drbench.core.spec import Recipe
from drbench.training.backbones import Backbone, Hidden
from drbench.training.device import Compute
from drbench_datasets.caches import Array
from drbench_methods import Features, Method, Prediction, Task

_SMALLEST_DEVIATION = 0.01  # of the mean one, so that a channel that was constant in training cannot explode later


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
        self.register_buffer("cuts", torch.arange(num_grades - 1) + 0.5 if rule in FITTED else None)

    def forward(self, prediction: Prediction) -> Prediction:
        if self.rule == "native":
            return prediction
        probabilities = None if prediction.probabilities is None else prediction.probabilities.float()
        if self.cuts is None:
            return replace(prediction, grade=grades_from(self.rule, probabilities).long())
        severities = severity_for(self.rule, prediction.score.float(), probabilities)
        return replace(prediction, grade=grades_by(self.cuts, severities))

    def refit(self, predicted: Mapping[str, dict[str, Array]], truth: Array) -> None:
        """Fit the cuts on the validation images, whose grades are `truth`, and grade every part with them."""
        assert self.cuts is not None
        severities = {
            prefix: severity_for(self.rule, arrays["score"], arrays.get("probabilities"))
            for prefix, arrays in predicted.items()
        }
        cuts = fit_cuts(self.rule, severities[SELECT], truth, len(self.cuts) + 1)
        self.cuts.copy_(torch.from_numpy(cuts))
        for prefix, arrays in predicted.items():
            arrays["grade"] = grades_by(cuts, severities[prefix]).astype(np.int16)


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
