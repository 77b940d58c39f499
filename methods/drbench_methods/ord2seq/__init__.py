"""Ord2Seq. Wang, Cheng, Chen, Chen, Chen and Wu, ICCV 2023 (arXiv 2307.09004)."""

from drbench_methods.ord2seq.method import Ord2Seq
from drbench_methods.ord2seq.tree import LabelTree, balanced_tree, ord2seq_loss

__all__ = ["LabelTree", "Ord2Seq", "balanced_tree", "ord2seq_loss"]
