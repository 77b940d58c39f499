"""Ordinal grading methods. Each is a head, a loss and a decoder; the losses also work in any training loop."""

from drbench_methods.base import Features, Method, Prediction, Preset, Range, Task
from drbench_methods.estimator import Estimator

__all__ = ["Estimator", "Features", "Method", "Prediction", "Preset", "Range", "Task"]
