"""A Transformer that walks the label tree while attending to the patch tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from drbench_methods.base import Features, Method, Prediction, Range, SearchSpace, Task
from drbench_methods.numerics import expected_grade, require_at_least
from drbench_methods.ord2seq.attention import FewQueryAttention
from drbench_methods.ord2seq.tree import CODE_TREES, LabelTree, balanced_tree, lowest_grade, ord2seq_loss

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
    class Config(Method.Config):
        alpha: float = 0.3
        tree: Literal["paper", "pvt", "vgg"] = "paper"
        encoder_depth: int = 6
        decoder_depth: int = 6
        transformer_width: int = 512

        def __post_init__(self) -> None:
            require_at_least(0, encoder_depth=self.encoder_depth)
            require_at_least(1, decoder_depth=self.decoder_depth)
            if not 0 <= self.alpha <= 1:
                raise ValueError(f"alpha must be between 0 and 1, not {self.alpha}")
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
