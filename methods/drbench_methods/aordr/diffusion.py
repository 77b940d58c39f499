"""Gaussian diffusion of one scalar, with a cosine schedule and a learned variance. All of it is in float64."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TRAINING_TIMES = 1000


class Diffusion(nn.Module):
    """The training schedule or, with fewer `steps`, the schedule that keeps that many of its times for sampling."""

    times: Tensor
    beta: Tensor
    alpha_bar: Tensor
    clean_weight: Tensor
    noisy_weight: Tensor
    log_posterior_variance: Tensor

    def __init__(self, steps: int = TRAINING_TIMES) -> None:
        super().__init__()
        level = (
            torch.cos((torch.linspace(0, 1, TRAINING_TIMES + 1, dtype=torch.float64) + 0.008) / 1.008 * math.pi / 2)
            ** 2
        )
        times = torch.tensor([round(step * (TRAINING_TIMES - 1) / (steps - 1)) for step in range(steps)])
        alpha_bar = (level[1:] / level[:-1]).clamp(min=0.001).cumprod(dim=0)[times]
        before = F.pad(alpha_bar[:-1], (1, 0), value=1)
        beta = 1 - alpha_bar / before
        variance = beta * (1 - before) / (1 - alpha_bar)
        tables = {
            "times": times,
            "beta": beta,
            "alpha_bar": alpha_bar,
            "clean_weight": beta * before.sqrt() / (1 - alpha_bar),
            "noisy_weight": (1 - before) * (1 - beta).sqrt() / (1 - alpha_bar),
            "log_posterior_variance": torch.cat([variance[1:2], variance[1:]]).log(),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def add_noise(self, clean: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        return self.alpha_bar[step].sqrt() * clean + (1 - self.alpha_bar[step]).sqrt() * noise

    def losses(self, clean: Tensor, noisy: Tensor, step: Tensor, estimate: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's squared error, which trains the estimate, and variational bound in bits, which trains `v`."""
        mean = self._posterior_mean(estimate.detach(), noisy, step)
        log_variance, true_log_variance = self._log_variance(v, step), self.log_posterior_variance[step]
        # Each branch sees only its own rows' variances, or an overflow in the other would spoil the gradient.
        later, first = (log_variance.where(rows, true_log_variance) for rows in (step > 0, step == 0))
        miss = self._posterior_mean(clean, noisy, step) - mean
        kl = 0.5 * (later - true_log_variance - 1 + (true_log_variance - later).exp() + miss**2 * (-later).exp())
        upper, lower = (_normal_cdf((clean - mean + edge) * (-first / 2).exp()) for edge in (1 / 255, -1 / 255))
        likelihood = torch.where(clean > 0.5, 1, upper) - lower
        return (clean - estimate) ** 2, kl.where(step > 0, -likelihood.clamp(min=1e-12).log()) / math.log(2)

    def sample(
        self, denoise: Callable[[Tensor, Tensor], Tensor], start: Tensor, noise: Tensor, *, clip_variance: bool = True
    ) -> Tensor:
        """`denoise` maps values [B] and a time [1] to [B, 2]. `noise` is [steps, B]; its first row has no effect."""
        values = start
        for step in reversed(range(len(self.times))):
            estimate, v = denoise(values, self.times[step, None]).double().unbind(dim=1)
            values = self._posterior_mean(estimate, values, step)
            if step:
                values = (
                    values + (self._log_variance(v.clamp(-1, 1) if clip_variance else v, step) / 2).exp() * noise[step]
                )
        return values

    def _posterior_mean(self, clean: Tensor, noisy: Tensor, step: Tensor | int) -> Tensor:
        return self.clean_weight[step] * clean + self.noisy_weight[step] * noisy

    def _log_variance(self, v: Tensor, step: Tensor | int) -> Tensor:
        return (1 + v) / 2 * self.beta[step].log() + (1 - v) / 2 * self.log_posterior_variance[step]


def _normal_cdf(z: Tensor) -> Tensor:
    z = z.clamp(-20, 20)  # the tanh is exactly ±1 out there, and the cube could overflow
    return 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))
