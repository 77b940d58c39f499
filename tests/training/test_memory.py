import shutil

import numpy as np
import pytest
import torch

from drbench.backbones import BACKBONES, BackboneCard
from drbench.spec import Recipe
from drbench.training.backbones import build_backbone
from drbench.training.memory import is_out_of_memory, recompute_activations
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
