"""The binary tree whose leaves are the grades, and the loss and decisions along it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.numerics import full_precision

Partitions = Sequence[Sequence[Sequence[int]]]
"""For each depth from 1, the nodes from left to right, each as its grades."""

_LEAVES = [[0], [1], [2], [3], [4]]
CODE_TREES: dict[str, Partitions] = {
    "pvt": [[[0], [1, 2, 3, 4]], [[0], [1, 2], [3, 4]], _LEAVES],
    "vgg": [[[0, 1, 2], [3, 4]], [[0, 1], [2], [3], [4]], _LEAVES],
}
_START_TOKEN = 14


def balanced_tree(num_grades: int) -> Partitions:
    """Each node gives the lower half of its grades, rounded down, to its left child. For five, the paper's tree."""
    depths = [[list(range(num_grades))]]
    while len(depths[-1]) < num_grades:
        depths.append(
            [half for node in depths[-1] for half in (node[: len(node) // 2], node[len(node) // 2 :]) if half]
        )
    return depths[1:]


class LabelTree(nn.Module):
    node_ids: Tensor
    """[steps, K]: the id of the node that holds each grade at each depth."""

    def __init__(self, partitions: Partitions) -> None:
        super().__init__()
        ids = iter(range(sum(map(len, partitions))))
        rows = [[each for node in nodes for each in [next(ids)] * len(node)] for nodes in partitions]
        self.register_buffer("node_ids", torch.tensor(rows), persistent=False)
        self.steps = len(partitions)
        self.start_token = max(_START_TOKEN, sum(map(len, partitions[:-1])))

    def input_tokens(self, grades: Tensor) -> Tensor:
        """[B, steps]: the start token, then the true path without its leaf."""
        return F.pad(self.node_ids[:-1, grades].T, (1, 0), value=self.start_token)

    def targets(self, grades: Tensor) -> Tensor:
        """[steps, B, K]: the grades that share the true grade's node."""
        return self.node_ids[:, grades, None] == self.node_ids[:, None]

    def descend(self, step: int, node: Tensor, logits: Tensor) -> Tensor:
        """From the grades of the current nodes, as a mask [B, K], to those of the child with the higher mean."""
        ids = self.node_ids[step]
        left = node & (ids == ids[lowest_grade(node)][:, None])
        right = node & ~left
        wide = logits.double().sigmoid()
        left_mean, right_mean = ((wide * child).sum(dim=1) / child.sum(dim=1).clamp(min=1) for child in (left, right))
        return torch.where((right_mean > left_mean)[:, None], right, left)


def lowest_grade(node: Tensor) -> Tensor:
    return node.int().argmax(dim=1)


@full_precision
def ord2seq_loss(logits: Tensor, targets: Tensor, *, alpha: float = 0.3) -> Tensor:
    """[steps, B, K] twice → scalar. Grades that the true path has already ruled out are damped by `alpha`."""
    terms = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
    if alpha < 1:
        still_open = torch.cat([torch.ones_like(targets[:1]), targets[:-1]])
        terms = terms.where(still_open, -torch.log1p(-alpha * logits.sigmoid()))
    return terms.mean(dim=(1, 2)).sum()
