"""RETFound's weights are gated, so these tests write checkpoints in its key layouts."""

import argparse
import http.server
import threading
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from drbench.core.backbones import BACKBONES
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.training.assembly import build_backbone, outline_backbone
from drbench.training.checkpoints import open_checkpoint
from support import bench


def checkpoint(name, dim, depth, make=torch.randn):
    is_dino = name == "retfound"
    patch, grid = (14, 37) if is_dino else (16, 14)
    layers = {"attn.qkv": (3 * dim, dim), "attn.proj": (dim, dim), "mlp.fc1": (4 * dim, dim), "mlp.fc2": (dim, 4 * dim)}
    layers = {
        f"blocks.{n}.{key}": shape
        for n in range(depth)
        for key, shape in {**layers, "norm1": (dim,), "norm2": (dim,)}.items()
    }
    layers |= {"patch_embed.proj": (dim, 3, patch, patch), "norm": (dim,)}
    shapes = {"cls_token": (1, 1, dim), "pos_embed": (1, 1 + grid**2, dim), "mask_token": (1, dim)}
    for key, shape in layers.items():
        shapes |= {f"{key}.weight": shape, f"{key}.bias": shape[:1]}
    if is_dino:
        shapes |= {f"blocks.{n}.ls{m}.gamma": (dim,) for n in range(depth) for m in (1, 2)}
        return {
            "teacher": {"dino_head.mlp.0.weight": make((2, 2)), **{f"backbone.{k}": make(s) for k, s in shapes.items()}}
        }
    shapes |= {"decoder_pos_embed": (1, 197, 8), "decoder_blocks.0.norm1.weight": (8,)}
    return {
        "model": {key: make(shape) for key, shape in shapes.items()},
        "args": argparse.Namespace(lr=1),
        "epoch": 800,
    }


def small(name):
    card = BACKBONES[name]
    return replace(card, options={**card.options, "embed_dim": 16, "depth": 3, "num_heads": 2})


@pytest.mark.parametrize("name", ["retfound", "retfound-mae"])
def test_a_full_size_checkpoint_fits_its_own_architecture_only(tmp_path, name):
    torch.save(checkpoint(name, 1024, 24, torch.zeros(()).expand), tmp_path / "w.pth")
    for other in ("retfound", "retfound-mae", "vit-b16"):
        model = outline_backbone(BACKBONES[other], Recipe()).model
        if other == name:
            tensors = open_checkpoint(BACKBONES[other], tmp_path / "w.pth", model).tensors
            assert tensors.keys() == model.state_dict().keys()
        else:
            with pytest.raises(InputError, match=f"not fit {other}"):
                open_checkpoint(BACKBONES[other], tmp_path / "w.pth", model)


def test_dinov2_takes_the_teacher_and_resizes_positions_without_antialiasing(tmp_path):
    stored = checkpoint("retfound", 16, 3)
    torch.save(stored, tmp_path / "w.pth")
    model = build_backbone(small("retfound"), Recipe(), tmp_path / "w.pth").model
    table = stored["teacher"]["backbone.pos_embed"]
    resized = F.interpolate(table[:, 1:].mT.reshape(1, 16, 37, 37), (16, 16), mode="bicubic").flatten(2).mT
    torch.testing.assert_close(model.pos_embed, torch.cat([table[:, :1], resized], dim=1))
    assert torch.equal(model.blocks[2].ls2.gamma, stored["teacher"]["backbone.blocks.2.ls2.gamma"])


def test_mae_pools_the_patch_tokens_under_a_new_norm(tmp_path):
    stored = checkpoint("retfound-mae", 16, 3)
    torch.save(stored, tmp_path / "w.pth")
    backbone = build_backbone(small("retfound-mae"), Recipe(trainable_blocks=2), tmp_path / "w.pth")
    images = torch.randn(2, 3, 224, 224)
    expected = F.layer_norm(backbone.model.forward_features(images)[:, 1:].mean(dim=1), (16,), eps=1e-6)
    torch.testing.assert_close(backbone(backbone.run_frozen(images))[0], expected, atol=1e-4, rtol=0)
    assert torch.equal(backbone.model.pos_embed, stored["model"]["pos_embed"])


@pytest.mark.parametrize(("blocks", "expected"), [(0, 3073), (2, 3073 + 2 * 12_598_272)])
def test_two_blocks_are_trained_and_zero_gives_the_released_codes_count(blocks, expected):
    outline = outline_backbone(BACKBONES["retfound"], Recipe(trainable_blocks=blocks))
    head = 1024 + 1
    assert head + sum(each.numel() for each in outline.parameters() if each.requires_grad) == expected
    assert BACKBONES["retfound"].trainable_blocks == 2


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401 if "RETFound" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "RETFound" in self.path else "RepoNotFound")
        self.end_headers()


def test_weights_that_cannot_be_had_say_how_to_get_them(generated, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
        command = ("run", "--methods", "clipdr", "--backbone", "retfound", "--data", generated.path)
        said = bench(*command, status=2, cwd=tmp_path).stderr
        hub.shutdown()
    assert "ask for access at https://huggingface.co/YukunZhou/RETFound_dinov2_meh" in said
    assert "--set retfound.weights=FILE" in said and "--set clipdr.text_weights=DIR" in said
