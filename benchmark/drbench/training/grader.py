"""A backbone and a method as one trainable model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench.spec import Recipe
from drbench.training.backbones import Backbone, Hidden
from drbench.training.device import Compute
from drbench_methods import Features, Method, Prediction, Task


def task_for(outline: Backbone, recipe: Recipe, num_grades: int) -> Task:
    """The part of a task that follows from shapes."""
    size = recipe.image_size
    with torch.no_grad():
        pooled, tokens = outline.eval()(outline.run_frozen(torch.zeros(1, 3, size, size, device="meta")))
    num_tokens, token_dim = (0, 0) if tokens is None else tokens.shape[1:]
    return Task(pooled.shape[-1], num_grades, num_tokens, token_dim, frozen_backbone=recipe.trainable_blocks == 0)


class Grader(nn.Module):
    def __init__(self, backbone: Backbone, method: Method, dropout: float, compute: Compute) -> None:
        super().__init__()
        self.backbone = backbone
        self.method = method
        self.dropout = dropout
        self.compute = compute
        self.to(compute.device)

    def features(self, hidden: Hidden, keys: Tensor) -> Features:
        with self.compute.autocast():
            pooled, tokens = self.backbone(hidden)
        if tokens is not None:
            tokens = F.dropout(tokens.float(), self.dropout, self.training)
        return Features(F.dropout(pooled.float(), self.dropout, self.training), keys, tokens)

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        with self.compute.autocast(self.method.mixed_precision):
            return self.method.loss(features, grades)

    def predict(self, features: Features) -> Prediction:
        with self.compute.autocast(self.method.mixed_precision):
            return self.method.predict(features)

    def trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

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
