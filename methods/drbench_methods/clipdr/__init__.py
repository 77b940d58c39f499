"""CLIP-DR. Yu et al., MICCAI 2024 (arXiv 2407.04068)."""

from drbench_methods.clipdr.losses import clipdr_loss
from drbench_methods.clipdr.method import ClipDr
from drbench_methods.clipdr.smoothing import Smoothing

__all__ = ["ClipDr", "Smoothing", "clipdr_loss"]
