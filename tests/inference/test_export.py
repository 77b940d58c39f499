import importlib.util
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from drbench.api import load_run
from drbench.core import backbones
from drbench.inference import export
from support import FROZEN, REPOSITORY, command, train_here


@pytest.fixture(autouse=True)
def one_block(monkeypatch):
    """Tracing takes seconds for each."""
    tiny = backbones.BACKBONES["tiny"]
    monkeypatch.setattr(backbones, "_TINY", replace(tiny, options={**tiny.options, "depth": 1}))


def exported(places, folder, *flags, status=0):
    file = places.cache.with_name("model.onnx")
    said = command("export", folder.run_id, "--results", places.store.path, "--out", file, *flags, status=status)
    assert file.exists() == (status == 0)
    return said if status else file


def assert_grades_alike(places, folder, file, plugins=()):
    files = sorted(places.root.images.glob("DDR/*/*"))[::4]
    model = load_run(folder.run_id, places.store.path, float32=True, plugins=plugins)
    expected = model.predict(files, crop=False, probabilities=model.has_probabilities)
    session = onnxruntime.InferenceSession(file)
    size = int(session.get_modelmeta().custom_metadata_map["image_size"])
    images = np.stack([Image.open(each).resize((size, size), Image.Resampling.BILINEAR) for each in files])
    grade, *numbers = session.run(None, {"image": images})
    assert grade.tolist() == expected.grade.tolist()
    np.testing.assert_allclose(np.column_stack(numbers), expected.iloc[:, 2:-1], atol=1e-4)
    return session


@pytest.mark.parametrize("method", ["clm", "orcnn", "poes", "gol", "ord2seq", "clipdr"])
def test_every_kind_of_head_grades_as_predict_does(places, method):
    [folder] = train_here(places, method, *FROZEN, "token_grid=3")
    assert_grades_alike(places, folder, exported(places, folder))


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        (("corn", *FROZEN, "decode=rescaled", "precision=mixed"), {"protocol": "cv"}),
        (("ce", "trainable_blocks=1", "lora=2", "lr=0.02", "decode=median"), {}),
        (("dodr", "trainable_blocks=1"), {"backbones": "resnet50"}),
        (("ce", "trainable_blocks=all", "decode=mean"), {}),
    ],
    ids=["cv", "lora", "resnet", "all"],
)
def test_the_settings_of_a_run_are_in_its_file(places, settings, flags):
    [folder] = train_here(places, *settings, **flags)
    file = exported(places, folder)
    session = assert_grades_alike(places, folder, file)
    [image], metadata = session.get_inputs(), session.get_modelmeta().custom_metadata_map
    assert (image.name, image.type, image.shape) == ("image", "tensor(uint8)", ["N", 32, 32, 3])
    outputs = [each.name for each in session.get_outputs()]
    assert outputs == ["grade", "score", "probabilities"][: 2 if settings[0] == "dodr" else 3]
    assert metadata["run_id"] == folder.run_id and metadata["crop"]
    assert str(REPOSITORY).encode() not in file.read_bytes()
    if flags.get("protocol") == "cv":
        shared = load_run(folder.run_id, places.store.path).grader.backbone.model.blocks[0].mlp.fc1.bias
        assert sum(list(each.dims) == [48, len(shared)] for each in onnx.load(file).graph.initializer) == 1


@pytest.mark.parametrize(
    ("score", "cause"),
    [
        ("score + (features.keys % 2) / 1e6", "checksum"),
        ("score + int(torch.compiler.is_exporting())", "differ from PyTorch's by 1"),
        ("score + torch.zeros(len(score))", "fixes the batch size"),
        ("score if score.sum() > 0 else -score", "ONNX cannot express"),
        ("score.round().long() + 0 * features.keys.shape[0]", None),
    ],
)
def test_a_plugin_is_exported_rightly_or_refused_by_name(places, tmp_path, score, cause):
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "import torch\nfrom drbench_methods import Prediction, mse\nclass Mine(mse.Mse):\n    name = 'mine'\n"
        "    def predict(self, features):\n        score = self.score(features)\n"
        f"        return Prediction(super().predict(features).grade, {score})\n"
    )
    [folder] = train_here(places, "mine", *FROZEN, plugins=[plugin])
    result = exported(places, folder, "--plugin", plugin, status=2 if cause else 0)
    if cause:
        assert "of mine cannot be exported" in result and cause in result
    else:
        assert_grades_alike(places, folder, result, [plugin])


def test_what_cannot_be_exported_says_why(places, monkeypatch):
    [sampling], [plain], [ridge] = (train_here(places, method, *FROZEN) for method in ("aordr", "mse", "ridge"))
    assert "of ridge cannot be exported" in exported(places, ridge, status=2)
    [enhanced] = train_here(places, "mse", *FROZEN, "preprocess=green-clahe")
    assert "of aordr cannot be exported: it draws noise" in exported(places, sampling, status=2)
    assert "preprocess=green-clahe" in exported(places, enhanced, status=2)
    given = "export", plain.run_id, "--results", places.store.path, "--out"
    assert "ends in .onnx" in command(*given, plain.weights_file, status=2)
    monkeypatch.setattr(export, "_MOST_BYTES", 1000)
    assert "one ONNX file holds" in exported(places, plain, status=2)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "needs the onnx extra" in exported(places, plain, status=2)
