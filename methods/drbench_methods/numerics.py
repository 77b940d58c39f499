"""Small helpers that the methods share."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def full_precision(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function in float32 or wider, even under autocast."""

    def widen(value: Any) -> Any:
        is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_half else value

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        device = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)).device
        with torch.autocast(device.type, enabled=False):
            return function(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})

    return wrapper


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the chosen values, or 0 if there are none. Indexing would make the host wait for a GPU."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def expected_grade(probabilities: Tensor) -> Tensor:
    return (probabilities * torch.arange(probabilities.shape[1], device=probabilities.device)).sum(dim=1)


def require_at_least(minimum: float, **settings: float) -> None:
    for name, value in settings.items():
        if value < minimum:
            raise ValueError(f"{name.rstrip('_')} must be at least {minimum}, not {value}")
