"""Checkpoints as training code saves them."""

import argparse
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

from drbench.core.backbones import BACKBONES
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.plan.checks import check
from drbench.training.assembly import outline_backbone
from drbench.training.checkpoints import open_checkpoint
from support import grid_of

SMALL = {"embed_dim": 16, "depth": 2, "num_heads": 2}
NAMES = ["resnet50", "vit-b16", "dinov2-s", "retfound", "retfound-mae"]


def small(name):
    card = BACKBONES[name]
    if card.convolutional:
        return replace(card, architecture="resnet10t", options={"channels": (8, 8, 8, 8)})
    return replace(card, options={**card.options, **SMALL})


def fine_tuned(name):
    """With a head, and with values that differ from tensor to tensor."""
    card = small(name)
    size = {} if card.convolutional else {"img_size": 224}
    state = timm.create_model(card.architecture, num_classes=5, **card.options, **size).state_dict()
    return {key: torch.randn_like(each) if each.is_floating_point() else each for key, each in state.items()}


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


@pytest.fixture
def load(tmp_path):
    def load_saved(name, stored):
        torch.save(stored, tmp_path / "w.pth")
        return open_checkpoint(small(name), tmp_path / "w.pth", outline_backbone(small(name), Recipe()).model)

    return load_saved


WRAPPERS = {
    "bare": lambda own, other: own,
    "parallel and compiled": lambda own, other: under("_orig_mod.module.", own),
    "lightning": lambda own, other: {"state_dict": under("model.", own), "optimizer_states": [{0: torch.ones(1)}]},
    "script": lambda own, other: {"model_ema": other, "model": own, "args": argparse.Namespace(lr=1), "epoch": 3},
    "own head": lambda own, other: {"net": {**under("encoder.", own), "mlp.0.weight": torch.ones(1)}},
    "distilled": lambda own, other: {"student": under("backbone.", other), "teacher": under("backbone.", own)},
}


@pytest.mark.parametrize("name", NAMES)
def test_the_backbone_is_found_however_it_was_wrapped(load, name):
    own, other = fine_tuned(name), fine_tuned(name)
    expected = {key: tensor for key, tensor in own.items() if not key.startswith(("head.", "fc."))}
    for wrap in WRAPPERS.values():
        torch.testing.assert_close(load(name, wrap(own, other)).tensors, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_tensor_is_an_error_even_beside_a_whole_copy(load, name):
    own, other = fine_tuned(name), fine_tuned(name)
    del own[lost := [key for key in own if key.endswith("bias")][-2]]
    for wrap in WRAPPERS.values():
        with pytest.raises(InputError, match=f"1 missing, such as {lost}"):
            load(name, wrap(own, other))


def test_what_was_dropped_is_said_and_two_nameless_copies_are_refused(load):
    own = fine_tuned("resnet50")
    said = load("resnet50", WRAPPERS["lightning"](own, own)).describe(Path("w.pth"))
    assert said.endswith("tensors under 'state_dict.model.', and dropped 3: state_dict.model.fc, optimizer_states.")
    with pytest.raises(InputError, match=r"twice, under 'left\.' and under 'rite\.'"):
        load("resnet50", {"left": own, "rite": fine_tuned("resnet50")})


def test_the_check_before_a_grid_passes_that_on(places, tmp_path):
    tiny, said = BACKBONES["tiny"], []
    state = timm.create_model(tiny.architecture, num_classes=5, img_size=32, patch_size=4, **tiny.options).state_dict()
    torch.save({"model": state}, tmp_path / "w.pth")
    settings = ("image_size=32", f"weights={tmp_path / 'w.pth'}")
    grid = grid_of("mse", "aptos", backbones="tiny", seeds="0", assignments=settings)
    check(grid.runs, places, grid.study, note=said.append)
    assert len(said) == 1 and said[0].endswith("dropped 2: model.head.")


def test_dinov2s_training_code_groups_its_blocks(load):
    own = fine_tuned("dinov2-s")
    chunked = {key.replace("blocks.", "blocks.0."): tensor for key, tensor in own.items()}
    loaded = load("dinov2-s", {"teacher": under("backbone.", {**chunked, "mask_token": torch.ones(1, 16)})})
    assert torch.equal(loaded.tensors["blocks.1.ls2.gamma"], own["blocks.1.ls2.gamma"])


@pytest.mark.parametrize(("name", "family", "patch"), [("vit-b16", "ViT", 16), ("dinov2-s", "Dinov2", 14)])
def test_a_classifier_of_transformers_gives_its_own_features(load, name, family, patch):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = getattr(transformers, f"{family}Config")(**sizes, patch_size=patch, initializer_range=0.3)
    theirs, images = (
        getattr(transformers, f"{family}ForImageClassification")(config).eval(),
        torch.randn(1, 3, 224, 224),
    )
    ours = outline_backbone(small(name), Recipe()).model.eval()
    ours.load_state_dict(load(name, theirs.state_dict()).tensors, assign=True)
    torch.testing.assert_close(ours(images), theirs.base_model(images).last_hidden_state[:, 0], atol=1e-4, rtol=0)
