"""CLIP's frozen text encoder, read from a checkpoint in open_clip's format."""

import json
import math
from functools import partial, reduce
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from timm.layers import get_act_fn
from torch import Tensor, nn

_START, _FULL_STOP, _END = 49406, 269, 49407  # in CLIP's vocabulary
_POSITIONS = 77
TORCH_NAMES = {"ln_1": "norm1", "ln_2": "norm2", "attn": "self_attn", "mlp.c_fc": "linear1", "mlp.c_proj": "linear2"}


class TextTower(nn.Module):
    """Encodes learned prompts in place of words. Its tensors are random, unless it comes from `load`."""

    def __init__(self, width: int, heads: int, layers: int, joint_size: int, activation: str = "quick_gelu") -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(_END + 1, width, _weight=0.02 * torch.randn(_END + 1, width))
        self.positional_embedding = nn.Parameter(0.01 * torch.randn(_POSITIONS, width))
        block = partial(nn.TransformerEncoderLayer, width, heads, 4 * width, dropout=0, norm_first=True)
        blocks = nn.ModuleList(block(activation=get_act_fn(activation)) for _ in range(layers))
        self.transformer = nn.ModuleDict({"resblocks": blocks})
        self.ln_final = nn.LayerNorm(width)
        self.text_projection = nn.Parameter(torch.randn(width, joint_size) / math.sqrt(width))
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.requires_grad_(False)

    @classmethod
    def load(cls, weights: Path, config: Path) -> Self:
        try:
            model = json.loads(config.read_bytes())["model_cfg"]
            text = {"width": 512, "heads": 8, "layers": 12, **model["text_cfg"]}  # open_clip's defaults
            if unknown := text.keys() - {"width", "heads", "layers", "context_length", "vocab_size"}:
                raise ValueError(f"its text encoder has {min(unknown)}, and CLIP's has not")
            activation = "quick_gelu" if model.get("quick_gelu") else "gelu"
            with torch.device("meta"):
                tower = cls(text["width"], text["heads"], text["layers"], model["embed_dim"], activation)
            with safe_open(weights, "pt") as file:
                names = [name for name in file.keys() if not name.startswith("visual.")]  # noqa: SIM118
                tower.load_state_dict({_renamed(name): file.get_tensor(name).float() for name in names}, assign=True)
        except (AssertionError, KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise ValueError(f"{weights} is not a whole CLIP checkpoint in open_clip's format ({cause})") from None
        return tower

    def forward(self, context: Tensor, endings: Tensor) -> Tensor:
        """[C, width], [K, E, width] → [K, joint size]. Sentence k is the context, ending k and a full stop."""
        words, count = self.token_embedding.weight, len(endings)
        shared = torch.cat([words[_START, None], context])
        own = torch.cat([endings, torch.stack([words[_FULL_STOP], words[_END]]).expand(count, -1, -1)], dim=1)
        first, length = len(shared), own.shape[1]
        # Attention is causal, so the sentences' common beginning is encoded once, in one row with all their endings.
        positions = self.positional_embedding[: first + length]
        state = torch.cat([shared + positions[:first], (own + positions[first:]).flatten(0, 1)])
        index = torch.arange(len(state), device=state.device)
        sentence = (index - first) // length
        hidden = (index > index[:, None]) | ((index >= first) & (sentence != sentence[:, None]))
        for block in self.transformer["resblocks"].children():
            state = block(state, hidden)
        return self.ln_final(state[first + length - 1 :: length]) @ self.text_projection


def _renamed(name: str) -> str:
    return reduce(lambda renamed, pair: renamed.replace(*pair), TORCH_NAMES.items(), name)
