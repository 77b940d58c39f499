"""Pretrained networks, split into a frozen part that runs once and a trained part that runs every step."""

from drbench.training.backbones.base import Backbone, Hidden
from drbench.training.backbones.build import build_backbone, outline_backbone

__all__ = ["Backbone", "Hidden", "build_backbone", "outline_backbone"]
