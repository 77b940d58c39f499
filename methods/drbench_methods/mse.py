"""The regression baseline."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, Preset, Task


class Mse(Method):
    """One linear score, trained with the squared error and rounded to a grade."""

    name = "mse"
    title = "MSE"
    presets: ClassVar[tuple[Preset, ...]] = (
        Preset(
            "stage-aware",
            "Stage-aware",
            "MSE with dropout on a ResNet-50, which sees the contrast-enhanced green channel.",
            {"preprocess": "green-clahe", "dropout": 0.3, "trainable_blocks": 1},
            backbone="resnet50",
        ),
    )

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.head = task.score_head()

    def score(self, features: Features) -> Tensor:
        return self.head(features.pooled).squeeze(1)

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        scores = self.score(features)
        return {"mse": F.mse_loss(scores, grades.to(scores.dtype))}

    def predict(self, features: Features) -> Prediction:
        return Prediction.from_score(self.score(features), self.task.num_grades)
