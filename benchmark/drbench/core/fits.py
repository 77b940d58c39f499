"""The fits of a run, one for each split and trial, and the rules that choose among their epochs and trials."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drbench.core.decoders import Decode
from drbench.core.settings import Value


class Rule(StrEnum):
    PAPER = "paper"
    CODE = "code"
    LAST = "last"


DESCRIPTIONS = {
    Rule.PAPER: "the epoch with the best sum of min-max scaled QWK and F1",
    Rule.CODE: "the epoch with the best (QWK + 1)/2 + F1",
    Rule.LAST: "the last epoch",
}


@dataclass(frozen=True)
class Reading:
    """One way to get results from a run's stored predictions. No reading needs any training."""

    rule: Rule = Rule.PAPER
    decode: Decode = "native"
    """`native` keeps the grades that the run stored."""
    as_published: bool = False
    """The D-ODR paper's way: the test images may choose the epoch, and all of them count."""

    @property
    def shared(self) -> "Reading":
        """With the decoder under which methods are compared a second time."""
        return replace(self, decode="rescaled")

    @property
    def native(self) -> "Reading":
        return replace(self, decode="native")

    @property
    def published(self) -> "Reading":
        return replace(self, as_published=True)

    @property
    def key(self) -> str:
        """Its name in a summary."""
        decode = "" if self.decode == "native" else f"-{self.decode}"
        return f"{self.rule}{decode}{'' if self.as_published else '-unbiased'}"


DEFAULT_READING = Reading()
PACKED_READINGS = tuple(each for own in map(Reading, Rule) for each in (own, own.shared, own.published))
"""Those that a pack and MLflow hold."""


def choose_epoch(qwk: ArrayLike, f1: ArrayLike, rule: Rule | str = Rule.PAPER) -> int:
    """The chosen epoch, counting from 1; the earliest on a tie."""
    kappas, f1s = np.asarray(qwk, np.float64), np.asarray(f1, np.float64)
    if Rule(rule) is Rule.LAST:
        return len(kappas)
    merits = _scaled(kappas) + _scaled(f1s) if rule == Rule.PAPER else merit(kappas, f1s)
    # Only the front's weights are kept, and rounding must not let another epoch tie with it.
    return max(pareto_front(kappas, f1s), key=lambda epoch: round(merits[epoch - 1], 12))


def has_selection_bias(has_validation: bool, rule: Rule) -> bool:
    """Whether the test images choose the epoch."""
    return not has_validation and rule is not Rule.LAST


def merit(qwk: ArrayLike, f1: ArrayLike) -> NDArray[np.float64]:
    """The score of the rule `code`. Unlike that of `paper`, it compares across curves, and so it chooses trials."""
    return (np.asarray(qwk, np.float64) + 1) / 2 + np.asarray(f1, np.float64)


def pareto_front(qwk: ArrayLike, f1: ArrayLike) -> list[int]:
    """The epochs that `paper` or `code` could still choose, whatever later epochs bring."""
    kappas, f1s = np.asarray(qwk), np.asarray(f1)
    front, best_f1 = [], -np.inf
    for index in np.lexsort((-f1s, -kappas)):
        if f1s[index] > best_f1:
            front.append(int(index) + 1)
            best_f1 = f1s[index]
    return sorted(front)


def _scaled(series: NDArray[np.floating]) -> NDArray[np.floating]:
    spread = np.ptp(series, axis=0)
    return (series - series.min(axis=0)) / np.where(spread > 0, spread, 1)


SELECT = "select_"
"""Marks the metrics and predictions of the validation images that choose the epoch and the trial."""
DEFAULT = "default_"
"""Marks those of trial 0 in a tuned run."""
COSTS = ("seconds", "trained_parameters", "peak_memory")


@dataclass(frozen=True)
class Epoch:
    epoch: int
    losses: dict[str, float]
    metrics: dict[str, float]
    seconds: float
    ended: float
    logged: dict[str, float] = field(default_factory=dict)
    """The means of what the method logged."""


@dataclass(frozen=True)
class Fit:
    """One model that was trained to the end, or until it diverged, on one split with one trial's settings."""

    split: int
    trial: int
    settings: dict[str, Value]
    """What was drawn for the trial."""
    score: float | None
    """The validation score by which trials are chosen. None if it diverged."""
    seconds: float
    trained_parameters: int
    divergence: str = ""
    grade_counts: list[int] = field(default_factory=list)
    """How many of its training images have each grade."""


@dataclass(frozen=True)
class Chosen:
    """A run's result under one rule."""

    epochs: list[int]
    """The chosen epoch of each split."""
    metrics: dict[str, float]

    @property
    def epoch(self) -> int:
        """The lower median of the splits' epochs."""
        return sorted(self.epochs)[(len(self.epochs) - 1) // 2]


@dataclass(frozen=True)
class Evaluation:
    """A finished run's weights, scored by `bench eval` on a dataset's test images."""

    dataset: str
    title: str
    synthetic: bool
    data_digest: str
    data_departures: list[str]
    images: int
    qwk: float
    f1: float
    ended: float
    left_out_images: int | None = None
    """The images that were not scored, since the run has seen their copy or patient. None if that is not known."""


def latest_evaluations(evaluations: Iterable[Evaluation]) -> list[Evaluation]:
    """The latest one on each dataset. One on generated images never replaces one on real images."""
    ordered = sorted(evaluations, key=lambda each: (each.dataset, not each.synthetic, each.ended))
    return list({each.dataset: each for each in ordered}.values())


def public_name(metric: str) -> str:
    """An epoch's metric as MLflow and the log name it, which says what images it is of."""
    return f"validation_{metric.removeprefix(SELECT)}" if metric.startswith(SELECT) else f"test_{metric}"


def chosen_epoch(history: Sequence[Epoch], rule: Rule = Rule.PAPER) -> Epoch:
    return history[choose_epoch(*selection_curves(history), rule) - 1]


def selection_curves(history: Sequence[Epoch]) -> tuple[list[float], list[float]]:
    """QWK and F1 on the images that choose the epoch."""
    prefix = SELECT if f"{SELECT}qwk" in history[0].metrics else ""
    return [epoch.metrics[f"{prefix}qwk"] for epoch in history], [epoch.metrics[f"{prefix}f1"] for epoch in history]


def chosen_fits(fits: Iterable[Fit]) -> dict[int, Fit]:
    """By split, the trial with the best score, and the earliest on a tie. One that diverged is never chosen."""
    chosen: dict[int, Fit] = {}
    for fit in sorted((fit for fit in fits if fit.score is not None), key=lambda fit: (-(fit.score or 0), fit.trial)):
        chosen.setdefault(fit.split, fit)
    return dict(sorted(chosen.items()))
