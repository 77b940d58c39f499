"""The rules for choosing the epoch to report, as pure functions of a run's curves."""

from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Rule(StrEnum):
    PAPER = "paper"
    CODE = "code"
    LAST = "last"


DESCRIPTIONS = {
    Rule.PAPER: "the epoch with the best sum of min-max scaled QWK and F1",
    Rule.CODE: "the epoch with the best (QWK + 1)/2 + F1",
    Rule.LAST: "the last epoch",
}


def choose_epoch(qwk: ArrayLike, f1: ArrayLike, rule: Rule | str = Rule.PAPER) -> int:
    """The chosen epoch, counting from 1; the earliest on a tie."""
    kappas, f1s = np.asarray(qwk, np.float64), np.asarray(f1, np.float64)
    if Rule(rule) is Rule.LAST:
        return len(kappas)
    merits = _scaled(kappas) + _scaled(f1s) if rule == Rule.PAPER else merit(kappas, f1s)
    # Only the front's weights are kept, and rounding must not let another epoch tie with it.
    return max(pareto_front(kappas, f1s), key=lambda epoch: round(merits[epoch - 1], 12))


def choose_epochs(qwk: NDArray[np.floating], f1: NDArray[np.floating], rule: Rule) -> NDArray[np.int64]:
    """`choose_epoch` for each column of [epochs, curves], but for ties closer than rounding."""
    if rule is Rule.LAST:
        return np.full(qwk.shape[1], len(qwk))
    merits = _scaled(qwk) + _scaled(f1) if rule is Rule.PAPER else merit(qwk, f1)
    return merits.round(12).argmax(axis=0) + 1


def has_selection_bias(protocol: str, rule: Rule) -> bool:
    """Whether the reported images choose the epoch."""
    return protocol == "paper" and rule is not Rule.LAST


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
