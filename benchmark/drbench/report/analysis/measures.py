"""The former place of `drbench.summary.measures`."""

from drbench.summary.measures import measures
from drbench.summary.retinopathy import REFERABLE_FROM

__all__ = ["REFERABLE_FROM", "measures"]
