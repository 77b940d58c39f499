"""Ord2Seq. Wang, Cheng, Chen, Chen, Chen and Wu, ICCV 2023 (arXiv 2307.09004).

A Transformer that walks the label tree while attending to the patch tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from drbench_methods.base import Features, Method, Prediction, Range, SearchSpace, Task
from drbench_methods.parts import Bounded, Count, PositiveCount, expected_grade, full_precision

Partitions = Sequence[Sequence[Sequence[int]]]
"""For each depth from 1, the nodes from left to right, each as its grades."""

_LEAVES = [[0], [1], [2], [3], [4]]
CODE_TREES: dict[str, Partitions] = {
    "pvt": [[[0], [1, 2, 3, 4]], [[0], [1, 2], [3, 4]], _LEAVES],
    "vgg": [[[0, 1, 2], [3, 4]], [[0, 1], [2], [3], [4]], _LEAVES],
}
_START_TOKEN = 14

_HEADS = 8


class Ord2Seq(Method):
    """A Transformer decoder narrows the grades down through a binary tree."""

    name = "ord2seq"
    title = "Ord2Seq"
    needs_tokens = True
    mixed_precision = True
    profiles: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "laptop": {"encoder_depth": 0},
        "frozen": {"encoder_depth": 0, "decoder_depth": 2, "transformer_width": 128, "token_grid": 7},
        "smoke": {"encoder_depth": 1, "decoder_depth": 1, "transformer_width": 32},
    }
    search_space: ClassVar[SearchSpace] = {"alpha": Range(0, 1)}

    @dataclass(frozen=True)
    class Config(Bounded):
        alpha: Annotated[float, Range(0, 1)] = 0.3
        tree: Literal["paper", "pvt", "vgg"] = "paper"
        encoder_depth: Count = 6
        decoder_depth: PositiveCount = 6
        transformer_width: int = 512

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.transformer_width < 1 or self.transformer_width % _HEADS:
                raise ValueError(f"transformer_width must be a multiple of {_HEADS}, not {self.transformer_width}")

    config: Config

    def __init__(self, task: Task, config: Any = None) -> None:
        super().__init__(task, config)
        config, width = self.config, self.config.transformer_width
        if task.num_tokens < 2:
            raise ValueError("it attends to patch tokens, and this backbone gives only one; raise image_size")
        if config.tree in CODE_TREES and task.num_grades != 5:
            raise ValueError(f"the tree {config.tree} is for five grades, not {task.num_grades}; use tree=paper")
        self.tree = LabelTree(CODE_TREES.get(config.tree) or balanced_tree(task.num_grades))
        layer: dict[str, Any] = {"d_model": width, "nhead": _HEADS, "dim_feedforward": 4 * width, "batch_first": True}
        self.encoder = nn.Sequential(
            nn.Linear(task.token_dim, width),
            *(nn.TransformerEncoderLayer(**layer) for _ in range(config.encoder_depth)),
            nn.LayerNorm(width),
        )
        decoder_layer = nn.TransformerDecoderLayer(**layer)
        decoder_layer.multihead_attn = FewQueryAttention(width, _HEADS, decoder_layer.dropout.p, batch_first=True)
        self.decoder = nn.TransformerDecoder(decoder_layer, config.decoder_depth, nn.LayerNorm(width))
        self.classifiers = nn.ModuleList(nn.Linear(width, task.num_grades) for _ in range(self.tree.steps))
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)
        self.embedding = nn.Embedding(self.tree.start_token + 1, width)
        if task.start_at_grades:  # each output starts at the share of the images for which its target is 1
            targets, states = self.tree.targets(torch.arange(task.num_grades)).double(), replace(task, dim=width)
            self.classifiers = nn.ModuleList(map(states.linear_head, (task.shares @ targets).logit()))

    def logits(self, path: Tensor, memory: Tensor) -> Tensor:
        """[B, t] tokens → [t, B, K]."""
        causal = nn.Transformer.generate_square_subsequent_mask(path.shape[1], path.device)
        if torch.is_autocast_enabled(memory.device.type):  # once, and not for each product of each layer
            memory = memory.to(torch.get_autocast_dtype(memory.device.type))
        states = self.decoder(self.embedding(path), memory, tgt_mask=causal, tgt_is_causal=True)
        return torch.stack([self.classifiers[step](state) for step, state in enumerate(states.unbind(dim=1))])

    def loss(self, features: Features, grades: Tensor) -> dict[str, Tensor]:
        logits = self.logits(self.tree.input_tokens(grades), self.encoder(features.tokens))
        return {"tree": ord2seq_loss(logits, self.tree.targets(grades), alpha=self.config.alpha)}

    def predict(self, features: Features) -> Prediction:
        memory = self.encoder(features.tokens)
        node = torch.ones(memory.shape[0], self.task.num_grades, dtype=torch.bool, device=memory.device)
        for step in range(self.tree.steps):
            # Every grade that is left shares the path so far.
            logits = self.logits(self.tree.input_tokens(lowest_grade(node))[:, : step + 1], memory)[-1]
            node = self.tree.descend(step, node, logits)
        return Prediction(lowest_grade(node), expected_grade(logits.float().softmax(dim=1)))


@full_precision
def ord2seq_loss(logits: Tensor, targets: Tensor, *, alpha: float = 0.3) -> Tensor:
    """[steps, B, K] twice → scalar. Grades that the true path has already ruled out are damped by `alpha`."""
    terms = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
    if alpha < 1:
        still_open = torch.cat([torch.ones_like(targets[:1]), targets[:-1]])
        terms = terms.where(still_open, -torch.log1p(-alpha * logits.sigmoid()))
    return terms.mean(dim=(1, 2)).sum()


class LabelTree(nn.Module):
    """The binary tree whose leaves are the grades, and the targets and decisions along it."""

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


def balanced_tree(num_grades: int) -> Partitions:
    """Each node gives the lower half of its grades, rounded down, to its left child. For five, the paper's tree."""
    depths = [[list(range(num_grades))]]
    while len(depths[-1]) < num_grades:
        halves = [half for node in depths[-1] for half in (node[: len(node) // 2], node[len(node) // 2 :])]
        depths.append([half for half in halves if half])
    return depths[1:]


def lowest_grade(node: Tensor) -> Tensor:
    return node.int().argmax(dim=1)


class FewQueryAttention(nn.MultiheadAttention):
    """Cross-attention for a few queries and many tokens, which projects no token to a key or a value.

    It computes the same function as its parent. The key's projection is applied to the queries instead, and the value's
    to the attended sums.
    """

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        """Attend with the batch first, and without masks."""
        (batch, count, width), heads = query.shape, self.num_heads
        w_query, w_key, w_value = self.in_proj_weight.chunk(3)
        b_query, _key_bias_cancels, b_value = self.in_proj_bias.chunk(3)
        queries = F.linear(query, w_query, b_query).view(batch, count, heads, -1) * self.head_dim**-0.5
        probes = torch.einsum("bqhe,hed->bqhd", queries, w_key.view(heads, -1, width)).flatten(1, 2)
        weights = F.dropout((probes @ key.mT).softmax(dim=-1), self.dropout, self.training)
        mixed = (weights @ value).view(batch, count, heads, width)
        kept = weights.sum(dim=-1).view(batch, count, heads, 1)  # not 1 after dropout
        values = torch.einsum("bqhd,hed->bqhe", mixed, w_value.view(heads, -1, width)) + kept * b_value.view(heads, -1)
        return self.out_proj(values.flatten(2)), None
