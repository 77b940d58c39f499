import io

import numpy as np
import pandas as pd
import pytest
import torch

from drbench.api import load_run
from drbench.errors import InputError
from drbench.inference.explanation import attribute, baseline_of, overlay
from drbench.inference.model import Picture
from drbench_datasets.images import decode
from drbench_methods import Prediction
from drbench_methods.registry import registry
from support import EXAMPLE, FROZEN, command, photograph, plan, train_here

REFUSED = {"gol": "no gradient", "aordr": "samples", "ridge": "outside PyTorch", "logistic": "outside PyTorch"}


def explained(places, folder, out, *arguments, status=0):
    return command("explain", folder.run_id, *arguments, "--results", places.store.path, "--out", out, status=status)


def assert_drawn(places, folder, tmp_path):
    eye = photograph(tmp_path / "left.eye.jpg", 0, 3)
    printed = pd.read_csv(io.StringIO(explained(places, folder, tmp_path / "maps", eye)))
    pd.testing.assert_frame_equal(printed, load_run(folder.run_id, places.store.path).predict(eye))
    shares = np.load(tmp_path / "maps/left.eye.npy")
    assert shares.shape == (32, 32) and shares.dtype == np.float32 and shares.any()
    assert decode(tmp_path / "maps/left.eye.png").shape == (512, 512, 3)


@pytest.mark.parametrize("method", registry())
def test_every_method_is_explained_or_refused_with_the_reason(places, tmp_path, method):
    [folder] = train_here(places, method, *FROZEN, "epochs=1")
    if method in REFUSED:
        said = explained(places, folder, tmp_path / "maps", photograph(tmp_path / "eye.png", 0), status=2)
        assert f"of {method} cannot be explained" in said and REFUSED[method] in said
        assert not (tmp_path / "maps").exists()
    else:
        assert_drawn(places, folder, tmp_path)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        (("corn", "trainable_blocks=1", "lora=2", "decode=thresholds"), {"protocol": "cv"}),
        (("stage-aware", "precision=mixed"), {"backbones": None}),
        (("ce", "trainable_blocks=all"), {}),
    ],
    ids=["cv", "resnet", "all"],
)
def test_the_gradient_passes_through_frozen_and_trained_parts(places, tmp_path, settings, flags):
    [folder] = train_here(places, *settings, "epochs=1", **flags)
    assert_drawn(places, folder, tmp_path)


def test_a_map_shows_the_spot_that_raised_the_score_and_adds_up_to_the_rise(places):
    [folder] = train_here(places, "mse", *FROZEN, "epochs=1")
    model, pixels = load_run(folder.run_id, places.store.path), np.full((224, 224, 3), 100, np.uint8)
    pixels[50:54, 160:164] = pixels[170:174, 40:44] = pixels[110:114, 110:114] = 200

    def score(images):
        return ((images[:, 48:56, 158:166] ** 2).mean((1, 2, 3)) - images[:, 168:176, 38:46].mean((1, 2, 3))) / 100

    model.network.forward = lambda images, keys: Prediction.from_score(score(images), 5)
    shares = attribute(model, Picture(pixels, "0"))
    peak, trough = (np.unravel_index(each, shares.shape) for each in (shares.argmax(), shares.argmin()))
    assert np.abs(np.subtract([peak, trough], [(52, 162), (172, 42)])).max() <= 2 and not shares[112, 112]
    sharp, blurred = score(torch.from_numpy(np.stack([pixels, baseline_of(pixels.astype(np.float32))])))
    assert shares.sum() == pytest.approx(float(sharp - blurred), rel=1e-3)
    changed = (overlay(pixels, shares) != pixels).any(axis=-1)
    assert changed[52, 162] and not changed[100:].any()


def test_no_picture_is_replaced_and_an_unreadable_one_stops_no_other(places, tmp_path):
    [folder], out = train_here(places, "mse", *FROZEN, "epochs=1"), tmp_path / "maps"
    first, second, other = (photograph(tmp_path / name, 0) for name in ("a/eye.png", "b/EYE.jpg", "c/eye.jpg"))
    before = first.read_bytes()
    assert "would both be drawn as" in explained(places, folder, out, first, second, status=2)
    for given in (first, other):
        assert "would replace the picture" in explained(places, folder, first.parent, given, status=2)
    assert "takes a folder" in explained(places, folder, first, second, status=2)
    assert "takes one run" in command("explain", "a,b", first, "--out", out, status=2)
    assert first.read_bytes() == before and not out.exists()
    explained(places, folder, out, tmp_path / "absent.png", first, first.parent, status=2)
    assert sorted(each.name for each in out.iterdir()) == ["eye.npy", "eye.png"]
    assert len(explained(places, folder, out, first, "--no-crop").splitlines()) == 2


def test_a_tilde_that_names_no_user_is_part_of_every_files_name(places, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~mine.py").write_text(EXAMPLE)
    photograph(tmp_path / "~eye.png", 0)
    [folder] = train_here(places, "mse", "epochs=1")
    flags = folder.run_id, "~eye.png", "--results", places.store.path, "--plugin", "~mine.py"
    assert "~eye.png" in command("predict", *flags)
    command("explain", *flags, "--out", "maps")
    assert (tmp_path / "maps/~eye.npy").exists()
    with pytest.raises(InputError, match="~lost"):
        plan(places, "mse", "weights=~lost.safetensors", profile="paper")
