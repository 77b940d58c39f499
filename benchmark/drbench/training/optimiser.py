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


class _AdamW(torch.optim.AdamW):
    grad_scale: Tensor

    @torch.no_grad()
    def plain_step(self) -> None:
        """Call the kernel that `step` calls, without its checks and hooks, which take longer on a small model."""
        for group in self.param_groups:
            parameters = [each for each in group["params"] if each.grad is not None]
            if not parameters:
                continue
            for new in (each for each in parameters if not self.state[each]):
                zeros = {key: torch.zeros_like(new) for key in ("exp_avg", "exp_avg_sq")}
                self.state[new] = {"step": new.new_zeros((), dtype=torch.float32), **zeros}
            means, squares, steps = ([self.state[each][key] for each in parameters] for key in _ADAM_STATE)
            torch._foreach_add_(steps, 1)
            torch._fused_adamw_(
                *(parameters, [each.grad for each in parameters], means, squares, [], steps),
                **{key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                grad_scale=self.grad_scale,
            )


class _Sgd(torch.optim.SGD):
    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, momentum=0.9, **options)
        for group in groups:  # the fused step fails on a parameter whose first gradient comes later than the others'
            self.state |= {each: {"momentum_buffer": torch.zeros_like(each)} for each in group["params"]}

    def plain_step(self) -> None:
        self.step()


_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")
_ALGORITHMS = {"adamw": _AdamW, "sgd": _Sgd}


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
        self.algorithm: Any = _ALGORITHMS[recipe.optimiser](options, lr=recipe.lr, fused=True)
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
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        # The fused step divides the gradients by this as it reads them, which clips them without a pass of its own.
        self.algorithm.grad_scale = norm.float().add_(1e-6).div_(MAX_GRADIENT_NORM).clamp_(min=1)
        if self._scaler.is_enabled():
            self._scaler.step(self.algorithm)
            self._scaler.update()
        else:
            self.algorithm.plain_step()
        for parameter in self._parameters:
            parameter.grad = None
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
    shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
    return recipe.lr * shares[recipe.schedule]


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
