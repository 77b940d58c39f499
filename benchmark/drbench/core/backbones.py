"""The backbones that `--backbone` names. Building them is the business of `drbench.training`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from drbench.core.spec import TrainableBlocks
from drbench.core.system import expand_home
from drbench.errors import unknown

DEFAULT_BACKBONE = "vit-b16"
TIMM_PREFIX = "timm:"
FEATURES_PREFIX = "features:"
IMAGENET = (0.485, 0.456, 0.406, 0.229, 0.224, 0.225)


@dataclass(frozen=True)
class BackboneCard:
    name: str
    title: str
    summary: str
    architecture: str
    """timm's name for it."""
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    repository: str | None = None
    """Where the weights are on the Hugging Face hub. Without one, they are random."""
    file: str = "model.safetensors"
    gated: bool = False
    layout: str = "timm"
    """How the checkpoint names its tensors."""
    norm_epsilon: float | None = None
    patch_grid: int | None = None
    """Patches along a side, where the patch size follows the image size."""
    trainable_blocks: TrainableBlocks = "all"
    convolutional: bool = False
    normalisation: tuple[float, ...] = IMAGENET
    """The three means and then the three deviations of its input."""
    off_hub: str = ""
    """Why the weights cannot be downloaded from the repository."""
    features: Path | None = None
    """The user's file of features, which stands in for a network."""

    @property
    def own_normalisation(self) -> list[float]:
        """As ids and caches have it: empty for ImageNet's."""
        return [] if self.normalisation == IMAGENET else list(self.normalisation)


_TINY = BackboneCard(
    "tiny",
    "Tiny ViT",
    "A three-block ViT with random weights, for demonstrations and tests.",
    "vit_tiny_patch16_224",
    {"embed_dim": 48, "depth": 3, "num_heads": 3},
    patch_grid=8,
)

_TINY_RESNET = BackboneCard("", "", "", "resnet10t", {"channels": (32, 32, 48, 48), "output_stride": 8})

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
        BackboneCard(
            "retfound",
            "RETFound",
            "DINOv2 ViT-L/14, pretrained on retinal images. Gated.",
            "vit_large_patch14_dinov2",
            repository="YukunZhou/RETFound_dinov2_meh",
            file="RETFound_dinov2_meh.pth",
            gated=True,
            layout="dinov2",
            trainable_blocks=2,
        ),
        BackboneCard(
            "retfound-mae",
            "RETFound (MAE)",
            "MAE ViT-L/16, pretrained on retinal images. Gated.",
            "vit_large_patch16_224",
            {"global_pool": "avg"},
            repository="YukunZhou/RETFound_mae_natureCFP",
            file="RETFound_mae_natureCFP.pth",
            gated=True,
            layout="mae",
            trainable_blocks=2,
        ),
        BackboneCard(
            "dinov2-s",
            "DINOv2-S",
            "DINOv2 ViT-S/14, self-supervised on natural images.",
            "vit_small_patch14_dinov2",
            repository="timm/vit_small_patch14_dinov2.lvd142m",
        ),
        BackboneCard(
            "dinov2-b",
            "DINOv2-B",
            "DINOv2 ViT-B/14, self-supervised on natural images.",
            "vit_base_patch14_dinov2",
            repository="timm/vit_base_patch14_dinov2.lvd142m",
        ),
        BackboneCard(
            "resnet50",
            "ResNet-50",
            "ResNet-50, pretrained on ImageNet. Its blocks are its four stages.",
            "resnet50.a1_in1k",
            repository="timm/resnet50.a1_in1k",
            trainable_blocks=1,
            convolutional=True,
        ),
        _TINY,
    )
}


def backbone_card(name: str) -> BackboneCard:
    if name.casefold().startswith(TIMM_PREFIX):
        return _timm_card(name[len(TIMM_PREFIX) :])
    if name.startswith(FEATURES_PREFIX):
        file = expand_home(name.removeprefix(FEATURES_PREFIX)).absolute()
        return BackboneCard(FEATURES_PREFIX + file.name, file.name, "", "", trainable_blocks="none", features=file)
    if name.casefold() not in BACKBONES:
        raise unknown("backbone", name, [*BACKBONES, f"{TIMM_PREFIX}NAME", f"{FEATURES_PREFIX}FILE.npz"])
    return BACKBONES[name.casefold()]


def network_of(card: BackboneCard, stand_ins: bool) -> BackboneCard:
    """The card itself or, with `stand_ins`, a tiny random network under its name."""
    if card.features or not stand_ins:
        return card
    tiny = _TINY_RESNET if card.convolutional else _TINY
    return replace(tiny, name=card.name, title=card.title, trainable_blocks=card.trainable_blocks)


def _timm_card(name: str) -> BackboneCard:
    import timm  # takes seconds, which the other backbones' planning need not pay

    architecture, _, tag = name.partition(".")
    tagged = timm.list_pretrained(f"{architecture}.*") if timm.is_model(architecture) else []
    if not timm.is_model(architecture) or (tag and name not in tagged):
        raise unknown("timm model", name, tagged or timm.list_models(), listed=bool(tagged))
    # The default weights of a bare name can change between timm's releases, so the run is named by the tag.
    config = timm.get_pretrained_cfg(name)
    pinned = f"{architecture}.{config.tag}" if config and config.tag else architecture
    elsewhere = f"timm has them only at {config.url}" if config and config.url else "timm has none for it"
    return BackboneCard(
        TIMM_PREFIX + pinned,
        pinned,
        "From timm.",
        pinned,
        repository=(config and config.hf_hub_id) or f"timm/{pinned}",
        file=(config and config.hf_hub_filename) or BackboneCard.file,
        off_hub="" if config and config.hf_hub_id else elsewhere,
        convolutional=not (config and config.fixed_input_size),
        normalisation=tuple(map(float, (*config.mean, *config.std))) if config and len(config.mean) == 3 else IMAGENET,
    )
