"""The regression baseline."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, Task


class Mse(Method):
    """One linear score, trained with the squared error and rounded to a grade."""

    name = "mse"
    title = "MSE"

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.head = nn.Linear(task.dim, 1)

    def score(self, features: Features) -> Tensor:
        return self.head(features.pooled).squeeze(1)

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        scores = self.score(features)
        return {"mse": F.mse_loss(scores, grades.to(scores.dtype))}

    def predict(self, features: Features) -> Prediction:
        return Prediction.from_score(self.score(features), self.task.num_grades)
