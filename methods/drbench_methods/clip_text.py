"""CLIP's frozen text encoder, and the reading of CLIP's checkpoints."""

import json
import math
from functools import partial, reduce
from pathlib import Path

import torch
from safetensors.torch import load_file
from timm.layers import get_act_fn
from torch import Tensor, nn

_START, _FULL_STOP, _END = 49406, 269, 49407  # in CLIP's vocabulary
_POSITIONS = 77
TORCH_NAMES = {"ln_1": "norm1", "ln_2": "norm2", "attn": "self_attn", "mlp.c_fc": "linear1", "mlp.c_proj": "linear2"}
_FROM_TRANSFORMERS = {
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.embeddings.": "",
    "text_model.encoder.layers": "transformer.resblocks",
    "text_model.final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "vision_model.embeddings.patch_embedding": "visual.conv1",
    "vision_model": "visual",
}


class TextTower(nn.Module):
    """Encodes learned prompts in place of words. Its tensors are random, unless it comes from `load_clip`."""

    def __init__(self, width: int, heads: int, layers: int, joint_size: int, mlp_width: int, activation: str) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(_END + 1, width, _weight=0.02 * torch.randn(_END + 1, width))
        self.positional_embedding = nn.Parameter(0.01 * torch.randn(_POSITIONS, width))
        block = partial(nn.TransformerEncoderLayer, width, heads, mlp_width, dropout=0, norm_first=True)
        blocks = nn.ModuleList(block(activation=get_act_fn(activation)) for _ in range(layers))
        self.transformer = nn.ModuleDict({"resblocks": blocks})
        self.ln_final = nn.LayerNorm(width)
        self.text_projection = nn.Parameter(torch.randn(width, joint_size) / math.sqrt(width))
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.requires_grad_(False)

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


def load_clip(weights: Path, config: Path) -> tuple[TextTower, Tensor, int]:
    """CLIP's text encoder, and its image encoder's projection [joint size, width] and patch size, if that is a ViT."""
    try:
        settings = json.loads(config.read_bytes())
        is_pickle = weights.suffix != ".safetensors"
        stored = torch.load(weights, "cpu", weights_only=True) if is_pickle else load_file(weights)
        if "model_cfg" in settings:
            text = settings["model_cfg"]["text_cfg"]
            if unknown := text.keys() - {"width", "heads", "layers", "context_length", "vocab_size"}:
                raise ValueError(f"its text encoder has {min(unknown)}, and CLIP's has not")
            heads = text.get("heads", 8)
            activation = "quick_gelu" if settings["model_cfg"].get("quick_gelu") else "gelu"
        else:
            stored, text = _from_transformers(stored), settings["text_config"]
            heads, activation = text.get("num_attention_heads", 8), text.get("hidden_act", "quick_gelu")
        own = {_renamed(name, TORCH_NAMES): each.float() for name, each in stored.items() if "visual." not in name}
        width, joint_size = own["text_projection"].shape
        mlp_widths = [len(each) for name, each in own.items() if name.endswith("linear1.bias")]
        with torch.device("meta"):
            tower = TextTower(width, heads, len(mlp_widths), joint_size, mlp_widths[0], activation)
        tower.load_state_dict(own, assign=True)
        projection = stored.get("visual.proj", torch.empty(0, 0)).T.float().contiguous()
        return tower, projection, stored["visual.conv1.weight"].shape[-1] if projection.numel() else 0
    except Exception as error:  # each format and each mismatch fails in a way of its own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ValueError(f"{weights} is not a whole CLIP checkpoint ({cause})") from None


def _from_transformers(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as open_clip names and shapes them."""
    tensors = {_renamed(name, _FROM_TRANSFORMERS): each for name, each in stored.items() if "position_ids" not in name}
    for name in [name for name in tensors if "q_proj." in name and "visual." not in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    for ours, theirs in (("text_projection", "text_projection.weight"), ("visual.proj", "visual_projection.weight")):
        tensors[ours] = tensors.pop(theirs).T.contiguous()
    return tensors


def _renamed(name: str, parts: dict[str, str]) -> str:
    return reduce(lambda renamed, pair: renamed.replace(*pair), parts.items(), name)
