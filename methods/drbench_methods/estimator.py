"""Methods that are scikit-learn estimators on the frozen features, and the two that set a floor for all others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drbench_methods.base import Features, Method, Prediction, Task
from drbench_methods.parts import expected_grade


class Estimator(Method):
    """A scikit-learn regressor or classifier on the backbone's frozen, standardised features.

    Each of its `candidates` takes the place of an epoch, so that they are chosen among as epochs are. A run stores the
    training features, and fits the chosen candidate again when it is loaded, since a pickle could run any code.
    """

    candidate: Tensor
    pooled: Tensor
    grades: Tensor

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        self.register_buffer("candidate", torch.tensor(0))
        self.register_buffer("pooled", torch.zeros(0))
        self.register_buffer("grades", torch.zeros(0))
        self._fitted: Any = None

    def candidates(self) -> Sequence[Any]:
        """Unfitted estimators, of which the validation images choose one. `--select last` takes the last."""
        raise NotImplementedError

    def fit(self, candidate: int, pooled: Tensor, grades: Tensor) -> None:
        estimator = self.candidates()[candidate]
        unseeded = [key for key, value in estimator.get_params().items() if "random_state" in key and value is None]
        estimator.set_params(**dict.fromkeys(unseeded, self.task.seed))
        self._fitted = estimator.fit(pooled.double().numpy(force=True), grades.numpy(force=True))
        self.candidate.fill_(candidate)
        self.pooled, self.grades = pooled.to(self.pooled.device), grades.to(self.grades.device)

    def predict(self, features: Features) -> Prediction:
        rows, num_grades = features.pooled.double().numpy(force=True), self.task.num_grades
        if not hasattr(self._fitted, "predict_proba"):
            return Prediction.from_score(features.pooled.new_tensor(self._fitted.predict(rows)), num_grades)
        probabilities = features.pooled.new_zeros(len(rows), num_grades)  # training may have lacked a grade
        probabilities[:, self._fitted.classes_.tolist()] = probabilities.new_tensor(self._fitted.predict_proba(rows))
        return Prediction(probabilities.argmax(dim=1), expected_grade(probabilities), probabilities)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.fit(int(state[f"{prefix}candidate"]), state[f"{prefix}pooled"], state[f"{prefix}grades"])


# Half decades, and last the middle one, for a reading that chooses nothing.
_PENALTIES = tuple(10 ** (half / 2) for half in (2, 3, 4, 5, 7, 8, 9, 6))


class Ridge(Estimator):
    """Ridge regression on the frozen features, rounded to a grade."""

    name = "ridge"
    title = "Ridge"

    def candidates(self) -> Sequence[Any]:
        from sklearn import linear_model  # no other method needs scikit-learn

        return [linear_model.Ridge(alpha=penalty) for penalty in _PENALTIES]


class Logistic(Estimator):
    """Multinomial logistic regression on the frozen features."""

    name = "logistic"
    title = "Logistic"

    def candidates(self) -> Sequence[Any]:
        from sklearn.linear_model import LogisticRegression

        return [LogisticRegression(C=10 / penalty, max_iter=1000) for penalty in _PENALTIES]
