"""Ordinal grading methods. Each is a head, a loss and a decoder; the losses also work in any training loop."""

from drbench_methods.base import Features, Method, Prediction, Preset, Range, Task

__all__ = ["Features", "Method", "Prediction", "Preset", "Range", "Task"]
