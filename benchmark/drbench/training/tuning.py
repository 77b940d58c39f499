"""What `--tune` searches, and the settings of each trial."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.quasirandom import SobolEngine

from drbench.core.settings import Value, changed, field_names, parse_value
from drbench.core.spec import SHARED_KEYS, Axis, Recipe
from drbench.errors import InputError, unknown
from drbench.training.plugins import place_of
from drbench_methods import Range
from drbench_methods.registry import Registered

_DIGITS = 3


def search_space(method: Registered, config: Any, usual_lr: float, fixed: Collection[str]) -> list[Axis]:
    """The shared and the method's own settings to tune, less the `fixed` ones. Raises `InputError` for a bad one."""
    shared = {
        "lr": Range(_rounded(usual_lr / 10), _rounded(usual_lr * 10), log=True),
        "weight_decay": Range(1e-4, 1, log=True),
        "dropout": Range(0, 0.5),
    }
    # Numbered before any is left out, so that an ablation gets the draws of its whole method.
    axes = [_axis(Recipe(), key, values, number) for number, (key, values) in enumerate(shared.items())]
    axes = [axis for axis in axes if axis.key not in field_names(config)]  # the method's own setting hides it
    try:
        for number, (key, values) in enumerate(_declared(method).items(), len(shared)):
            axes.append(_axis(config, key, values, number))
    except Exception as error:  # a plugin's Config may refuse a value in any way
        cause = str(error) if isinstance(error, InputError | ValueError) else f"its Config raised {error!r}"
        raise InputError(f"{place_of(method, error)} has a bad search_space: {cause.rstrip('.')}.") from None
    return [axis for axis in axes if axis.key not in fixed]


def draw_trials(space: Sequence[Axis], count: int) -> dict[int, dict[str, Value]]:
    """The drawn settings by trial: none for trial 0. A trial that would repeat an earlier one is left out."""
    trials: dict[int, dict[str, Value]] = {0: {}}
    if space and count > 1:
        # The sequence begins with a corner and the centre of the space. Trial 0 stands in for both.
        points = SobolEngine(1 + max(axis.dimension for axis in space)).draw(count + 1)[2:].tolist()
        for trial, point in enumerate(points, 1):
            drawn = {axis.key: _value_at(axis, point[axis.dimension]) for axis in space}
            if drawn not in trials.values():
                trials[trial] = drawn
    return trials


def _declared(method: Registered) -> Mapping[str, Any]:
    space: Any = method.method.search_space
    if not isinstance(space, Mapping):
        raise ValueError('it must be a dict, such as {"delta": Range(0.1, 10, log=True)}')
    own = [key for key in field_names(method.method.Config) if key not in method.method.pretrained]
    declared = {str(key).rstrip("_"): values for key, values in space.items()}
    for key in declared:
        if key not in own and key in (*SHARED_KEYS, *method.method.pretrained):
            raise ValueError(f"{key} is not the method's to tune. Leave it out, or vary it with --set")
        if key not in own:
            raise unknown("setting", key, own, listed=bool(own))
    return declared


def _axis(settings: Any, key: str, declared: object, dimension: int) -> Axis:
    if isinstance(declared, list) and declared:
        axis = Axis(key, dimension, "choice", [parse_value(type(settings), key, value) for value in declared])
    elif isinstance(declared, Range):
        ends: list[Any] = [parse_value(type(settings), key, end) for end in (declared.low, declared.high)]
        if any(isinstance(end, bool | str) for end in ends):
            raise ValueError(f"{key} is no number, so give a list of its values")
        if not ends[0] < ends[1] or (declared.log and ends[0] <= 0):
            raise ValueError(f"the Range of {key} must go from low to high, and lie above 0 if it has log=True")
        axis = Axis(key, dimension, "log" if declared.log else "linear", ends)
    else:
        raise ValueError(f"give {key} a Range(low, high) or a list of values, not {declared!r}")
    for value in axis.values:
        changed(settings, {key: value})
    return axis


def _value_at(axis: Axis, position: float) -> Value:
    if axis.scale == "choice":
        return axis.values[int(position * len(axis.values))]
    low, high = map(float, axis.values)
    value = low * math.pow(high / low, position) if axis.scale == "log" else low + position * (high - low)
    if all(isinstance(end, int) for end in axis.values):
        return round(value)
    # Short numbers read well, but a narrow range needs its digits.
    return _rounded(value, _DIGITS + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low)))))


def _rounded(value: float, digits: int = _DIGITS) -> float:
    return float(f"{value:.{digits}g}")
