import shutil

import numpy as np
import pytest
import torch

from drbench.core.backbones import BACKBONES, BackboneCard
from drbench.core.spec import Recipe
from drbench.training import caches
from drbench.training.assembly import build_backbone
from drbench.training.device import Shortage, is_out_of_memory
from drbench.training.speedups import recompute_activations
from drbench.training.trainer import Trainer
from drbench.training.worker import work
from support import plan, predictions, train_here


def saved_tensors(on_save):
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: on_save(tensor) or tensor, lambda tensor: tensor)


@pytest.mark.parametrize("blocks", [2, "all"])
@pytest.mark.parametrize("architecture", [None, "resnet10t", "convnext_atto", "test_efficientnet"])
def test_checkpointing_keeps_less_and_changes_no_gradient_or_statistic(architecture, blocks):
    card = BackboneCard("", "", "", architecture) if architecture else BACKBONES["tiny"]
    usual, frugal = (
        build_backbone(card, Recipe(image_size=64, trainable_blocks=blocks), None).train() for _ in range(2)
    )
    hidden, kept = usual.run_frozen(torch.randn(4, 3, 64, 64)), []
    recompute_activations(frugal)
    for backbone in (usual, frugal):
        kept.append([])
        with saved_tensors(lambda tensor: kept[-1].append(tensor.nbytes * tensor.requires_grad * (not tensor.is_leaf))):
            pooled, _ = backbone(hidden)
        pooled.sin().sum().backward()
    assert sum(kept[1]) < 0.8 * sum(kept[0])
    for ours, theirs in zip(frugal.parameters(), usual.parameters(), strict=True):
        assert not ours.requires_grad or torch.equal(ours.grad, theirs.grad)
    for ours, theirs in zip(frugal.buffers(), usual.buffers(), strict=True):
        assert not ours.is_floating_point() or torch.equal(ours, theirs)


def limit_memory(monkeypatch, megabytes):
    """From the second epoch on, a step may keep only so much for its backward pass."""
    train_epoch = Trainer.train_epoch

    def limited_epoch(trainer, epoch, on_step):
        kept = []

        def keep(tensor):
            kept.append(tensor.nbytes)
            if epoch > 1 and sum(kept) > megabytes * 1e6:
                torch.empty(1 << 60, dtype=torch.uint8)

        with saved_tensors(keep):
            return train_epoch(trainer, epoch, kept.clear)

    monkeypatch.setattr(Trainer, "train_epoch", limited_epoch)


def test_out_of_memory_a_run_goes_on_with_checkpointing_and_the_same_batches(places, monkeypatch):
    [folder] = train_here(places, "dodr", "dropout=0.2")
    expected = predictions(folder)["score"]
    assert not folder.read(folder.environment_file)["activation_checkpointing"]
    shutil.rmtree(folder.path)
    limit_memory(monkeypatch, 8)
    train_here(places, "dodr", "dropout=0.2")
    assert folder.read(folder.environment_file)["activation_checkpointing"]
    assert np.array_equal(predictions(folder)["score"], expected)


def test_a_run_that_does_not_fit_even_then_fails_with_the_remedy(places, monkeypatch):
    limit_memory(monkeypatch, 0.01)
    [run] = plan(places)
    assert work(run.folder, "cpu") == 1
    assert "even with activation checkpointing" in run.folder.failure()
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB"),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("HIP error: out of memory"),
    ],
)
def test_every_kind_of_full_memory_is_recognised(error):
    assert is_out_of_memory(error)


def test_a_shortage_ends_when_other_programs_let_go(places, monkeypatch):
    [folder] = train_here(places, "dodr", "epochs=4")
    expected = predictions(folder)["score"]
    shutil.rmtree(folder.path)
    train_epoch, held, checkpointed = Trainer.train_epoch, [0.9], []

    def busy_epoch(trainer, epoch, on_step):
        checkpointed.append("forward" in vars(trainer.grader.backbone.trained_blocks()[0]))
        if len(checkpointed) == 1:
            raise torch.AcceleratorError("CUDA error: out of memory")
        held[0] = 0.9 if epoch < 2 else 0
        return train_epoch(trainer, epoch, on_step)

    monkeypatch.setattr(Trainer, "train_epoch", busy_epoch)
    monkeypatch.setattr(Shortage, "_share_held_by_others", lambda _: held[0])
    train_here(places, "dodr", "epochs=4")
    assert checkpointed == [False, True, True, False, False]
    assert not folder.environment()["activation_checkpointing"]
    assert np.array_equal(predictions(folder)["score"], expected)


@pytest.mark.parametrize("most", [2, 0])
def test_caching_halves_its_batch_until_it_fits(places, monkeypatch, most):
    [folder] = train_here(places, "mse", "trainable_blocks=1")
    expected, run_frozen, refused = predictions(folder)["score"], caches.run_frozen, []
    shutil.rmtree(folder.path)
    shutil.rmtree(places.cache)

    def in_little_memory(backbone, images, compute):
        if len(images) > most:
            refused.append(len(images))
            raise torch.AcceleratorError("CUDA error: out of memory")
        return run_frozen(backbone, images, compute)

    monkeypatch.setattr(caches, "run_frozen", in_little_memory)
    plan(places, "mse", "trainable_blocks=1")
    assert work(folder, "cpu") == (0 if most else 1)
    if most:
        assert refused == [8, 4] and not folder.environment()["activation_checkpointing"]
        np.testing.assert_allclose(predictions(folder)["score"], expected, atol=1e-4)
    else:
        assert refused[:4] == [8, 4, 2, 1] and "memory" in folder.failure()
