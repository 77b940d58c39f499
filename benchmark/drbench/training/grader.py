"""A backbone, any neck, a method and a decoder as one trainable model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench.core.decoders import FITTED, Decode, fit_cuts, grades_by, grades_from, severity_for
from drbench.core.fits import SELECT
from drbench.core.spec import Recipe
from drbench.training.backbones import Backbone, Hidden
from drbench.training.device import Compute
from drbench.training.neck import Neck, dropped
from drbench_datasets.caches import Array
from drbench_methods import Features, Method, Prediction, Task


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
    average: "Grader | None"
    """The moving average of all that trains, for a method that asks for one."""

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
        self._unsaved = {
            name
            for part in ("backbone", *(f"method.{name}" for name in method.pretrained_parts))
            for name, tensor in self.get_submodule(part).named_parameters(part, remove_duplicate=False)
            if not tensor.requires_grad
        }
        self.average = None
        if method.averaging_decay:
            shared = {id(tensor): tensor for tensor in map(self.get_parameter, self._unsaved)}
            self.average = copy.deepcopy(self, {**shared, id(backbone): backbone.twin()}).requires_grad_(False).eval()
            self._unsaved |= {f"average.{name}" for name in self._unsaved}
            vars(method)["averaged_method"] = self.average.method  # as no submodule, so that it is saved once

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.average:
            self.average.eval()
        return self

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        method = self.method
        vars(method)["training_progress"] = progress  # a module's own way of setting it is slow
        self._update_average(1 - method.averaging_decay)
        method.after_optimiser_step()

    def _update_average(self, weight: float) -> None:
        """Move the average's parameters by `weight` towards the trained ones. It takes the buffers as they are."""
        if self.average:
            own = dict(chain(self.named_parameters(remove_duplicate=False), self.named_buffers(remove_duplicate=False)))
            for name, tensor in (*self.average.named_parameters(), *self.average.named_buffers()):  # tied ones once
                if own[name].requires_grad:
                    tensor.lerp_(own[name].detach(), weight)
                elif name not in self._unsaved:
                    tensor.copy_(own[name])

    def standardise_on(self, batches: Callable[[], Iterable[Hidden]]) -> None:
        """Let the necks that standardise take their statistics from these images."""
        for part, neck in enumerate((self.neck, self.token_neck)):
            if neck is not None and neck.shift is not None:
                neck.standardise_on(self.backbone(hidden)[part] for hidden in batches())
        self._update_average(0)

    def features_in_views(self, hidden: Hidden, keys: Tensor) -> Features:
        """The features of a training batch, in which each image has a row for each of the method's views."""
        features, count = self.features(hidden, keys), self.method.training_views
        if count == 1:
            return features
        views = tuple(_rows_of(features, slice(view, None, count)) for view in range(count))
        return replace(views[0], views=views)

    def features(self, hidden: Hidden, keys: Tensor) -> Features:
        with self.compute.autocast(self.token_neck is not None or self.backbone.trainable_blocks != "none"):
            pooled, tokens = self.backbone(hidden)
            if self.token_neck is not None:
                tokens = self.token_neck(tokens)
        pooled = pooled.float() if self.neck is None else self.neck(pooled.float())
        if tokens is not None:
            tokens = F.dropout(tokens.float(), self.dropout, self.training)
        averaged = self.average.features(hidden, keys) if self.average else None
        return Features(dropped(pooled, self.dropout) if self.training else pooled, keys, tokens, averaged=averaged)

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
        """All that training can change. The rest comes from the pretrained files."""
        return {name: tensor for name, tensor in self.state_dict().items() if name not in self._unsaved}

    def load_trained_state(self, state: dict[str, Any]) -> None:
        missing, unexpected = self.load_state_dict(state, strict=False)
        frozen = {name for name, tensor in self.named_parameters(remove_duplicate=False) if not tensor.requires_grad}
        if strays := (set(missing) - frozen) | set(unexpected):
            raise ValueError(f"the saved weights do not fit the model: {', '.join(sorted(strays)[:5])}")


def _rows_of(features: Features, rows: slice) -> Features:
    tokens = None if features.tokens is None else features.tokens[rows]
    averaged = features.averaged and _rows_of(features.averaged, rows)
    return Features(features.pooled[rows], features.keys[rows], tokens, averaged=averaged)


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
        dim, token_dim = recipe.neck, recipe.neck if num_tokens else 0
    return Task(
        dim,
        num_grades,
        num_tokens,
        token_dim,
        frozen_backbone=recipe.trainable_blocks in (0, "none"),
        raw_features=not recipe.neck and recipe.trainable_blocks != "none",
        has_neck=recipe.neck > 0,
        start_at_grades=recipe.start == "grades",
    )
