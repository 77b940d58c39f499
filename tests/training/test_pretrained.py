import errno
import random
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from drbench import api
from drbench.core.backbones import BACKBONES, backbone_card
from drbench.errors import InputError
from drbench.training import pretrained
from support import train_here


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "No space left on device"), RuntimeError("IO Error: No space left on device (os error 28)")],
)
def test_a_full_disk_is_not_called_a_lost_connection(monkeypatch, error):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(pretrained, "hf_hub_download", download)
    with pytest.raises(InputError, match=r"No space left on device.*HF_HOME"):
        pretrained.backbone_files(replace(BACKBONES["dinov2-b"], repository="nobody/nothing"), None)


def test_a_timm_tag_may_name_its_own_file(monkeypatch):
    config = replace(timm.get_pretrained_cfg("resnet18.a1_in1k"), hf_hub_id="lab/net", hf_hub_filename="own.bin")
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    monkeypatch.setattr(pretrained, "hf_hub_download", lambda repository, name, **_: f"{repository}/{name}")
    assert str(pretrained.backbone_files(backbone_card("timm:resnet18"), None)["weights"]) == "lab/net/own.bin"


@pytest.mark.parametrize(("url", "said"), [("https://example.org/a.pth", "only at https://example.org"), ("", "none")])
def test_a_timm_tag_without_weights_on_the_hub_says_so(monkeypatch, tmp_path, url, said):
    config = replace(timm.get_pretrained_cfg("resnet26.bt_in1k"), hf_hub_id=None, url=url)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    with pytest.raises(InputError, match=f"not on the hub.*{said}.*weights=FILE"):
        pretrained.backbone_files(backbone_card("timm:resnet26"), None)
    (own := tmp_path / "own.pth").touch()
    assert pretrained.backbone_files(backbone_card("timm:resnet26"), str(own)) == {"weights": own}


def test_loading_a_run_leaves_the_callers_generators_alone_and_refuses_a_device_that_is_not_there(places):
    [folder] = train_here(places, "poes")
    draws = []
    for loads in (False, True):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(5)
        if loads:
            api.load_run(folder.run_id, places.store.path)
        draws.append((torch.rand(1).item(), np.random.random(), random.random()))
    assert draws[0] == draws[1]
    for device in ("cuda:99", "gpu"):
        with pytest.raises(InputError):
            api.load_run(folder.run_id, places.store.path, device=device)
