"""The backbones that `--backbone` names. Building them is the business of `drbench.training`."""

from dataclasses import dataclass, field, replace
from typing import Any

from drbench.errors import unknown
from drbench.spec import TrainableBlocks

TIMM_PREFIX = "timm:"
DEFAULT_BACKBONE = "vit-b16"


@dataclass(frozen=True)
class BackboneCard:
    name: str
    title: str
    summary: str
    architecture: str
    """timm's name for it."""
    options: dict[str, Any] = field(default_factory=dict)
    repository: str | None = None
    """Where the weights are on the Hugging Face hub. Without one, they are random."""
    file: str = "model.safetensors"
    layout: str = "timm"
    """How the checkpoint names its tensors."""
    norm_epsilon: float | None = None
    patch_grid: int | None = None
    """Patches along a side, where the patch size follows the image size."""
    trainable_blocks: TrainableBlocks = "all"


_TINY = BackboneCard(
    "tiny",
    "Tiny ViT",
    "A three-block ViT with random weights, for demonstrations and tests.",
    "vit_tiny_patch16_224",
    {"embed_dim": 48, "depth": 3, "num_heads": 3},
    patch_grid=8,
)

BACKBONES = {
    card.name: card
    for card in (
        BackboneCard(
            "vit-b16",
            "ViT-B/16",
            "ViT-B/16, pretrained on ImageNet.",
            "vit_base_patch16_224",
            repository="google/vit-base-patch16-224",
            layout="transformers",
            norm_epsilon=1e-12,
        ),
        _TINY,
    )
}


def backbone_card(name: str) -> BackboneCard:
    if name.casefold().startswith(TIMM_PREFIX):
        return _timm_card(name[len(TIMM_PREFIX) :])
    if name.casefold() not in BACKBONES:
        raise unknown("backbone", name, [*BACKBONES, f"{TIMM_PREFIX}NAME"])
    return BACKBONES[name.casefold()]


def stand_in(card: BackboneCard) -> BackboneCard:
    """A tiny random network under the card's name."""
    return replace(_TINY, name=card.name, title=card.title, trainable_blocks=card.trainable_blocks)


def _timm_card(name: str) -> BackboneCard:
    import timm  # takes seconds, which the other backbones' planning need not pay

    architecture, _, tag = name.partition(".")
    tagged = timm.list_pretrained(f"{architecture}.*") if timm.is_model(architecture) else []
    if not timm.is_model(architecture) or (tag and name not in tagged):
        raise unknown("timm model", name, tagged or timm.list_models(), listed=bool(tagged))
    # The default weights of a bare name can change between timm's releases, so the run is named by the tag.
    config = timm.get_pretrained_cfg(name)
    pinned = f"{architecture}.{config.tag}" if config and config.tag else architecture
    return BackboneCard(
        TIMM_PREFIX + pinned,
        pinned,
        "From timm.",
        pinned,
        repository=(config and config.hf_hub_id) or f"timm/{pinned}",
    )
