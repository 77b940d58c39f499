"""The GPU path without a GPU: tensors that have a device and a type, but no values."""

import re
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from drbench.core.backbones import BACKBONES
from drbench.core.catalogue import PROFILES
from drbench.errors import DeviceError
from drbench.plan.models import assembly_of
from drbench.plan.runs import resolve
from drbench.training.assembly import outline_backbone
from drbench.training.caches import run_frozen
from drbench.training.device import Compute, require_device
from drbench_methods import Estimator
from drbench_methods.mse import Mse
from drbench_methods.registry import registry

BATCH = 6
WITH_A_LOSS = [name for name, each in registry().items() if not issubclass(each.method, Estimator)]
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


@pytest.fixture
def cuda_is_said_to_exist(monkeypatch):
    """Otherwise autocast switches itself off."""
    monkeypatch.setattr(FakeTensorMode, "avoid_device_init", not torch.cuda.is_available())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def grader_of(method, backbone="tiny", *, kind=None, **settings):
    profile = PROFILES["smoke" if backbone == "tiny" else "paper"]
    card = BACKBONES[backbone]
    if not card.convolutional:  # more of the same block would only take time
        card = replace(card, options={**card.options, "depth": 3})
    assembly = assembly_of(resolve(registry()[method], card, profile, {"smoothing": True, **settings}))
    assembly = replace(assembly, kind=kind or assembly.kind)
    outline = outline_backbone(assembly.card, assembly.recipe, needs_tokens=assembly.kind.needs_tokens)
    return assembly.grader(outline, Compute(torch.device("meta"), torch.float32)), assembly.recipe.image_size


@contextmanager
def on_fake_gpu(grader, dtype):
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in {*grader.modules(), *grader.backbone.model.modules()}:
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
                        is_parameter = isinstance(tensor, nn.Parameter)
                        tensors[name] = nn.Parameter(fake, requires_grad=False) if is_parameter else fake
        grader.compute = Compute(torch.device("cuda", 0), dtype)
        yield


def loss_of(grader, size, keys):
    device = grader.compute.device
    hidden = run_frozen(grader.backbone, torch.empty(BATCH, 3, size, size, device=device), grader.compute)
    grades = torch.empty(BATCH, dtype=torch.long, device=device)
    grader.train().method.start_epoch(3)
    terms = grader.loss(grader.features_in_views(hidden, keys), grades[:: grader.method.training_views])
    return hidden, torch.stack([term.float() for term in terms.values()]).sum()


def go_through(grader, size, dtype):
    keys = torch.arange(BATCH)
    with on_fake_gpu(grader, dtype):
        hidden, loss = loss_of(grader, size, keys)
        features = grader.eval().features(hidden, keys)
        if grader.method.needs_training_features:
            grader.method.set_training_features(features.pooled, torch.empty(BATCH, dtype=torch.long, device="cuda"))
        prediction = grader.predict(features)
    assert loss.is_cuda and features.pooled.dtype == torch.float32
    assert prediction.grade.is_cuda and prediction.score.is_cuda and prediction.score.shape == (BATCH,)


def assert_backward_reaches_the_backbone(grader, size, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    loss_of(grader, size, torch.arange(BATCH))[1].backward()
    assert all(each.grad is not None for each in grader.backbone.parameters() if each.requires_grad)
    assert any(each.grad is not None for each in grader.parameters())


@HALVES
@pytest.mark.parametrize("method", WITH_A_LOSS)
def test_every_method_trains_and_predicts_on_the_device(cuda_is_said_to_exist, method, dtype):
    go_through(*grader_of(method, trainable_blocks=1, sampling_steps=2), dtype)


@HALVES
@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize(("method", "blocks"), [("dodr", "all"), ("dodr", 1), ("ord2seq", "none")])
def test_every_backbone_runs_on_the_device(cuda_is_said_to_exist, backbone, method, blocks, dtype):
    go_through(*grader_of(method, backbone, trainable_blocks=blocks, neck=32), dtype)


@pytest.mark.parametrize("method", WITH_A_LOSS)
def test_every_method_has_a_backward_pass_that_reads_no_value(method, monkeypatch):
    assert_backward_reaches_the_backbone(*grader_of(method, trainable_blocks=2), monkeypatch)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_has_one_too(backbone, monkeypatch):
    assert_backward_reaches_the_backbone(*grader_of("dodr", backbone), monkeypatch)


class LeavesATensorOnTheCpu(Mse):
    def loss(self, features, grades):
        return {"mse": ((self.score(features) - grades) * torch.ones(len(grades))).mean()}


class WaitsForTheGpu(Mse):
    def loss(self, features, grades):
        return {"mse": self.score(features).mean() / grades.max().item()}


@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [(LeavesATensorOnTheCpu, RuntimeError, "cpu"), (WaitsForTheGpu, DataDependentOutputException, "_local_scalar")],
)
def test_planted_faults_are_caught(cuda_is_said_to_exist, kind, error, words):
    with pytest.raises(error, match=words):
        go_through(*grader_of("mse", kind=kind), torch.bfloat16)


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="this torch builds no kernels of its own")
def test_a_gpu_that_has_been_tried_has_no_kernel_that_needs_a_compiler():
    """Training, predicting, explaining, the doctor and `bench speed` all begin with `require_device`."""

    def kernels_in_python():
        dumps = {name: torch._C._dispatch_dump(name) for name in torch._C._dispatch_get_all_op_names()}
        return [name for name in dumps if re.search(r"^CUDA: .*_native/", dumps[name], re.MULTILINE) and "aten" in name]

    torch.backends.python_native.enable_dispatch_keys("CUDA")
    assert "aten::bmm" in kernels_in_python() or not torch.backends.python_native.triton.available
    with suppress(DeviceError):
        require_device("cuda")
    assert not kernels_in_python()
