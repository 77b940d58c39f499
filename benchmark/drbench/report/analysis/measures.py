"""The former place of `drbench.summary.measures`."""

from drbench.summary.measures import REFERABLE_FROM, measures

__all__ = ["REFERABLE_FROM", "measures"]
