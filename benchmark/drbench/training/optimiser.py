"""The optimiser and the schedule of the learning rate, which all methods share."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from drbench.core.spec import Recipe
from drbench.training.device import Compute
from drbench_methods import Method

MAX_GRADIENT_NORM = 1.0
_MOMENTUM = 0.9


class Optimiser:
    """AdamW or SGD, with clipped gradients and a scheduled learning rate."""

    def __init__(self, model: nn.Module, recipe: Recipe, total_steps: int, compute: Compute) -> None:
        groups = _parameter_groups(model)
        self._parameters = [parameter for group in groups.values() for parameter in group]
        self._multipliers = [multiplier for multiplier, _ in groups]
        options = [
            {"params": group, "weight_decay": recipe.weight_decay if decays else 0.0}
            for (_, decays), group in groups.items()
        ]
        self.algorithm: torch.optim.Optimizer
        if recipe.optimiser == "sgd":
            self.algorithm = torch.optim.SGD(options, lr=recipe.lr, momentum=_MOMENTUM)
        else:
            self.algorithm = torch.optim.AdamW(options, lr=recipe.lr, fused=True)
        self._scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.dtype == torch.float16)
        self._recipe = recipe
        self._total_steps = total_steps
        self.steps = 0

    @property
    def progress(self) -> float:
        return self.steps / self._total_steps

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._total_steps

    def step(self, loss: Tensor) -> None:
        lr = scheduled_lr(self._recipe, self.steps, self._total_steps)
        for group, multiplier in zip(self.algorithm.param_groups, self._multipliers, strict=True):
            group["lr"] = lr * multiplier
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self.algorithm)
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        self._scaler.step(self.algorithm)
        self._scaler.update()
        self.algorithm.zero_grad()
        self.steps += 1

    def state_dict(self) -> dict[str, Any]:
        name = self._recipe.optimiser
        return {name: self.algorithm.state_dict(), "scaler": self._scaler.state_dict(), "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(state[self._recipe.optimiser])
        if state["scaler"]:  # empty if the run began on a device that needs no loss scaling
            self._scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]


def scheduled_lr(recipe: Recipe, step: int, total_steps: int) -> float:
    """The rate of a step, counting from 0. It rises to `lr` over the warm-up, and follows the schedule from there."""
    warmup = round(recipe.warmup * total_steps)
    if step < warmup:
        return recipe.lr * (step + 1) / warmup
    done = (step - warmup) / max(1, total_steps - warmup)
    return (
        recipe.lr * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[recipe.schedule]
    )


def _parameter_groups(model: nn.Module) -> dict[tuple[float, bool], list[nn.Parameter]]:
    """The trained parameters by their multiple of the learning rate, and by whether they decay."""
    multipliers, spared = dict[nn.Parameter, float](), set[nn.Parameter]()
    for method in (each for each in model.children() if isinstance(each, Method)):
        for name in sorted(method.lr_multipliers, key=len):  # a parameter's own name wins over its module's
            multipliers |= dict.fromkeys(_parameters_named(method, name), method.lr_multipliers[name])
        spared.update(*(_parameters_named(method, name) for name in method.without_weight_decay))
    groups: dict[tuple[float, bool], list[nn.Parameter]] = defaultdict(list, {(1, True): [], (1, False): []})
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owner = model.get_submodule(name.rpartition(".")[0])
            is_norm = parameter.ndim == 1 and "norm" in type(owner).__name__.lower()
            decays = not (is_norm or name.endswith("bias") or parameter in spared)
            groups[multipliers.get(parameter, 1), decays].append(parameter)
    return groups


def _parameters_named(method: Method, name: str) -> list[nn.Parameter]:
    parameters = dict(method.named_parameters(remove_duplicate=False))
    if found := [parameter for own, parameter in parameters.items() if f"{own}.".startswith(f"{name}.")]:
        return found
    raise ValueError(f"'{name}' is neither a submodule nor one of the parameters {', '.join(parameters)}")
