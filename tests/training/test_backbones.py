import copy
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from drbench.core.backbones import BACKBONES, BackboneCard, backbone_card
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.training.assembly import build_backbone, outline_backbone
from drbench.training.pretrained import backbone_files

TINY = BACKBONES["tiny"]


def random_card(architecture, **options):
    return BackboneCard(architecture, architecture, "", architecture, options)


def tiny_with(**options):
    return replace(TINY, options={**TINY.options, **options})


NETWORKS = {
    "vit": TINY,
    "vit-layer-scale-registers": tiny_with(init_values=0.5, reg_tokens=2),
    "vit-no-qkv-bias": tiny_with(qkv_bias=False),
    "vit-mean-pooled": tiny_with(global_pool="avg"),
    "vit-qk-norm": tiny_with(qk_norm=True),
    "resnet": random_card("resnet10t"),
    "convnext": random_card("convnext_atto"),
    "efficientnet": random_card("test_efficientnet"),
}


@pytest.mark.parametrize("needs_tokens", [False, True])
@pytest.mark.parametrize("blocks", [0, 1, 2, "all"])
@pytest.mark.parametrize("network", NETWORKS)
def test_the_rewrites_give_the_plain_outputs_and_gradients(network, blocks, needs_tokens):
    backbone = build_backbone(
        NETWORKS[network], Recipe(image_size=64, trainable_blocks=blocks), None, needs_tokens=needs_tokens
    ).train()
    with torch.no_grad():  # norms that do nothing and biases of zero would hide a wrong fold
        for parameter in backbone.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    plain, images = copy.deepcopy(backbone.model), torch.randn(4, 3, 64, 64)

    with torch.no_grad():
        hidden = backbone.run_frozen(images)
    pooled, tokens = backbone(hidden)
    plain_map = plain.forward_features(images)
    expected = plain.forward_head(plain_map, pre_logits=True)
    torch.testing.assert_close(pooled, expected, rtol=1e-4, atol=1e-4)
    if needs_tokens:
        is_vit = network.startswith("vit")
        plain_tokens = plain.fc_norm(plain_map[:, plain.num_prefix_tokens :]) if is_vit else plain_map.flatten(2).mT
        torch.testing.assert_close(tokens, plain_tokens, rtol=1e-4, atol=1e-4)
        pooled, expected = pooled.sin().sum() + tokens.sin().mean(), expected.sin().sum() + plain_tokens.sin().mean()
    if not expected.requires_grad:
        assert blocks == 0 and not pooled.requires_grad
        return
    pooled.sin().sum().backward()
    expected.sin().sum().backward()
    for (name, ours), theirs in zip(backbone.model.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad is not None) == (theirs.grad is not None) == ours.requires_grad, name
        if ours.requires_grad:
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4 * (1 + theirs.grad.abs().max()))


def test_the_last_block_of_vit_b16_costs_a_hundredth_of_the_plain_one():
    def flops(needs_tokens):
        outline = outline_backbone(BACKBONES["vit-b16"], Recipe(trainable_blocks=1), needs_tokens=needs_tokens)
        hidden = outline.run_frozen(torch.zeros(1, 3, 224, 224, device="meta"))
        with FlopCounterMode(display=False) as counter:
            outline(hidden)
        return counter.get_total_flops()

    assert flops(False) < flops(True) / 100


@pytest.mark.parametrize(("blocks", "expected"), [(0, 1536), (1, 7_087_872 + 1536), ("all", 85_798_656)])
def test_trainable_blocks_trains_what_it_says(blocks, expected):
    outline = outline_backbone(BACKBONES["vit-b16"], Recipe(trainable_blocks=blocks))
    assert sum(parameter.numel() for parameter in outline.parameters() if parameter.requires_grad) == expected


def test_frozen_batch_norms_keep_their_statistics():
    backbone = build_backbone(NETWORKS["resnet"], Recipe(image_size=64, trainable_blocks=1), None).train()
    before = copy.deepcopy(backbone.model.state_dict())
    backbone(backbone.run_frozen(torch.randn(4, 3, 64, 64)))
    changed = {key for key, value in backbone.model.state_dict().items() if not torch.equal(value, before[key])}
    assert {key.split(".")[0] for key in changed} == {"layer4"}


def test_a_network_that_cannot_be_cut_trains_whole_or_not_at_all():
    card = random_card("eva02_tiny_patch14_224")
    frozen = build_backbone(card, Recipe(image_size=28, trainable_blocks=0), None)
    assert {name.split(".")[1] for name, each in frozen.named_parameters() if each.requires_grad} == {"fc_norm"}
    with pytest.raises(InputError, match="trainable_blocks must be at most 0, or all"):
        outline_backbone(card, Recipe(image_size=28, trainable_blocks=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("norm.bias"), "1 missing, such as norm.bias"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "1 unexpected, such as extra"),
        (lambda tensors: tensors.update({"norm.bias": torch.ones(3)}), "1 of another shape, such as norm.bias"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_an_error(tmp_path, change, message):
    tensors = build_backbone(TINY, Recipe(image_size=32), None).model.state_dict()
    change(tensors)
    save_file(tensors, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=message):
        build_backbone(TINY, Recipe(image_size=32), tmp_path / "w.safetensors")


class Payload:
    def __reduce__(self):
        return print, ("unpickled",)


def test_a_checkpoint_runs_no_code(tmp_path, capsys):
    torch.save({"model": Payload()}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="only tensors are unpickled"):
        build_backbone(TINY, Recipe(image_size=32), tmp_path / "w.pth")
    assert "unpickled" not in capsys.readouterr().out


def test_timm_names_are_pinned_to_a_tag_and_typos_get_a_suggestion():
    assert backbone_card("timm:resnet18") == backbone_card("timm:resnet18.a1_in1k")
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        backbone_card("timm:resnett18")
    with pytest.raises(InputError, match=r"Did you mean 'resnet18\.a1_in1k'"):
        backbone_card("timm:resnet18.a1_in1")


def from_hub(card):
    return backbone_files(card, None)["weights"]


@pytest.mark.hub
def test_vit_b16_gives_the_features_of_the_transformers_model():
    from transformers import ViTModel

    card, images = BACKBONES["vit-b16"], torch.randn(2, 3, 224, 224)
    theirs = ViTModel.from_pretrained(card.repository, add_pooling_layer=False).eval()
    ours = build_backbone(card, Recipe(trainable_blocks=1), from_hub(card)).eval()
    with torch.no_grad():
        expected = theirs(images).last_hidden_state[:, 0]
        torch.testing.assert_close(ours(ours.run_frozen(images))[0], expected, rtol=0, atol=5e-5)


@pytest.mark.hub
def test_a_timm_backbone_has_its_pretrained_weights():
    card, images = backbone_card("timm:resnet18"), torch.randn(2, 3, 64, 64)
    theirs = timm.create_model("resnet18").eval()
    theirs.load_state_dict(load_file(from_hub(card)))
    ours = build_backbone(card, Recipe(image_size=64), from_hub(card)).eval()
    torch.testing.assert_close(ours((images,))[0], theirs.forward_head(theirs.forward_features(images), True))
