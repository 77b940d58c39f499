"""CLIP's frozen text tower, fed with learned prompts instead of words."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

_START, _FULL_STOP, _END = 49406, 269, 49407


def load_clip(weights: Path | None) -> Any:
    """A transformers `CLIPModel` from a checkpoint that lies beside its `config.json`, or else a tiny random one."""
    try:
        from transformers import CLIPConfig, CLIPModel
        from transformers.utils import logging
    except ImportError:
        raise ValueError("it needs the clip extra: run pip install '.[clip]' in drbench's folder") from None
    if weights is None:
        tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        return CLIPModel(CLIPConfig(text_config=tower, vision_config=tower, projection_dim=32))
    logging.disable_progress_bar()
    try:
        loaded: Any = CLIPModel.from_pretrained(
            weights.parent,
            use_safetensors=weights.suffix == ".safetensors",
            dtype=torch.float32,
            output_loading_info=True,
        )
    except Exception as error:  # each format and each mismatch fails in a way of its own
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{weights} is not a whole CLIP checkpoint in the transformers format ({cause})") from None
    clip, loading = loaded
    if strays := sorted([*loading["missing_keys"], *loading["unexpected_keys"]]):
        raise ValueError(f"{weights} is not a CLIP checkpoint: {len(strays)} tensors do not match, such as {strays[0]}")
    if clip.config.text_config.vocab_size <= _END:
        raise ValueError(f"{weights} does not have CLIP's vocabulary")
    return clip


class TextTower(nn.Module):
    token_ids: Tensor

    def __init__(self, clip: Any, prompt_length: int) -> None:
        super().__init__()
        self.transformer = clip.text_model
        self.projection = clip.text_projection
        self.logit_scale = clip.logit_scale
        self.width: int = self.projection.in_features
        self.register_buffer(
            "token_ids", torch.tensor([_START, *[0] * prompt_length, _FULL_STOP, _END]), persistent=False
        )
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, prompts: Tensor) -> Tensor:
        """[K, prompt_length, width] → [K, joint size]."""

        def insert_prompts(_module: nn.Module, _ids: Any, embedded: Tensor) -> Tensor:
            return torch.cat([embedded[:, :1], prompts, embedded[:, -2:]], dim=1)

        # The model takes ids only, so the prompts replace the placeholders on their way out of its token table.
        with self.transformer.embeddings.token_embedding.register_forward_hook(insert_prompts):
            states = self.transformer(input_ids=self.token_ids.expand(len(prompts), -1)).last_hidden_state
        return self.projection(states[:, -1])
