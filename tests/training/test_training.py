import math
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import cohen_kappa_score

from drbench.core.backbones import BACKBONES
from drbench.core.fits import chosen_epoch
from drbench.core.spec import Recipe
from drbench.results.folder import State
from drbench.training import saving, trainer
from drbench.training.assembly import Assembly, build_backbone
from drbench.training.device import Compute, seed_generators
from drbench.training.draws import epoch_order
from drbench.training.worker import work
from drbench_datasets.dataset import load_dataset
from drbench_methods.aordr import AorDr
from drbench_methods.dodr import odr_loss
from drbench_methods.mse import Mse
from drbench_methods.ord2seq import Ord2Seq
from support import interrupt_after, plain_image, plan, predictions, train_here

TINY = BACKBONES["tiny"]


def caches_for(places, recipe, dtype=torch.float32, card=TINY, weights="", name="aptos", needs_tokens=False):
    assembly = Assembly(Ord2Seq if needs_tokens else Mse, None, card, recipe, num_grades=5)
    return assembly.caches(load_dataset(places.root, name, places.cache), weights, dtype, places.cache)


@pytest.mark.parametrize("blocks", [0, 1, 2, "all"])
def test_a_whole_run_equals_the_plain_loop(places, blocks):
    """The recipe written out with files, torchvision and the whole network, sharing only the data order."""
    [folder] = train_here(
        places, "dodr", f"trainable_blocks={blocks}", "batch_size=16", "weight_decay=0.5", "start=random"
    )
    samples = load_dataset(places.root, "aptos", places.cache).samples
    model = build_backbone(TINY, Recipe(image_size=32), None).model
    if blocks != "all":
        model.requires_grad_(False)
        torch.nn.ModuleList([*model.blocks[3 - blocks :], model.norm]).requires_grad_()
    seed_generators(0, 0)
    head = torch.nn.Linear(48, 1)
    trained = [each for each in (*model.parameters(), *head.parameters()) if each.requires_grad]
    groups = [
        {"params": [p for p in trained if (p.ndim > 1) == decay], "weight_decay": 0.5 * decay} for decay in (1, 0)
    ]
    optimiser = torch.optim.AdamW(groups, lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / 6)
    for epoch in (1, 2):
        order, flips = epoch_order(0, epoch, 40)
        for batch in (slice(0, 16), slice(16, 32), slice(32, 40)):
            images = [plain_image(samples[i], flip) for i, flip in zip(order[batch], flips[batch], strict=True)]
            grades = torch.tensor([samples[i].grade for i in order[batch]])
            features = model(torch.stack(images))
            scores = head(features)[:, 0]
            optimiser.zero_grad()
            (((scores - grades) ** 2).mean() + odr_loss(features, scores, grades)).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1)
            optimiser.step()
            schedule.step()
        expected = head(model(torch.stack([plain_image(sample, False) for sample in samples[40:]])))[:, 0]
        np.testing.assert_allclose(predictions(folder)["score"][epoch - 1], expected.detach(), atol=1e-4)


@pytest.mark.parametrize("blocks", [1, "all"])
def test_the_caches_give_both_views_of_the_files(places, blocks):
    recipe = Recipe(image_size=32, trainable_blocks=blocks)
    caches, backbone = caches_for(places, recipe), build_backbone(TINY, recipe, None)
    images, flips = np.array([3, 3, 39, 54]), np.array([False, True, True, False])
    [hidden] = caches.open(backbone, Compute.on("cpu", "float32")).batches(images, flips, 4)
    samples = caches.images[0].dataset.samples
    plain = torch.stack([plain_image(samples[i], flip) for i, flip in zip(images, flips, strict=True)])
    torch.testing.assert_close(hidden, backbone.run_frozen(plain), rtol=1e-4, atol=1e-4)


def test_a_cache_is_shared_exactly_where_its_content_is_the_same(places):
    recipe = Recipe(image_size=32, trainable_blocks=1)
    same = [caches_for(places, recipe), caches_for(places, replace(recipe, lr=1, epochs=3), needs_tokens=True)]
    others = [
        caches_for(places, recipe, name="ddr"),
        caches_for(places, recipe, torch.bfloat16),
        caches_for(places, recipe, weights="other"),
        caches_for(places, replace(recipe, image_size=64)),
        caches_for(places, replace(recipe, trainable_blocks=2)),
        caches_for(places, replace(recipe, trainable_blocks=0)),
        caches_for(places, replace(recipe, trainable_blocks=0), needs_tokens=True),
    ]
    assert same[0].prefixes == same[1].prefixes
    assert len({caches.prefixes[0].folder for caches in same + others}) == 1 + len(others)


def test_data_order_changes_with_seed_and_epoch_and_half_the_images_flip():
    orders = [epoch_order(seed, epoch, 2000) for seed in (0, 1) for epoch in (1, 2)]
    assert len({order.tobytes() for order, _ in orders}) == len({flips.tobytes() for _, flips in orders}) == 4
    assert all(sorted(order) == list(range(2000)) and 0.45 < flips.mean() < 0.55 for order, flips in orders)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_dodr_with_lambda_zero_is_exactly_mse(places, precision):
    mse, dodr = train_here(places, "mse,dodr", "lambda=0", f"precision={precision}", "trainable_blocks=1")
    assert np.array_equal(predictions(mse)["score"], predictions(dodr)["score"])


def test_a_finished_folder_holds_every_epochs_predictions_and_the_chosen_epochs_model(places):
    [folder] = train_here(places, "corn", "epochs=12", "trainable_blocks=1", "lr=0.03", "batch_size=8", "start=random")
    stored, history = predictions(folder), folder.history()
    chosen = chosen_epoch(history).epoch
    assert chosen < 12 and not folder.work.exists()
    assert stored["probabilities"].shape == (12, 15, 5) and stored["image"][0] == "APTOS/nodr/crossval-00000.png"
    for epoch, grades in zip(history, stored["grade"], strict=True):
        expected = cohen_kappa_score(stored["truth"], grades, labels=range(5), weights="quadratic")
        assert epoch.metrics["qwk"] == pytest.approx(expected)
    weights = load_file(folder.weights_file)
    logits = torch.from_numpy(np.load(folder.features_file)) @ weights["method.head.weight"].T
    scores = (logits + weights["method.head.bias"]).sigmoid().cumprod(1).sum(1)
    np.testing.assert_allclose(scores, stored["score"][chosen - 1], atol=1e-5)
    assert sum(map(torch.numel, weights.values())) == folder.read(folder.environment_file)["trained_parameters"]


def test_no_weights_keeps_all_else(places):
    [folder] = train_here(places, keep_weights=False)
    assert not folder.weights_file.exists() and folder.features_file.exists()


@pytest.mark.parametrize(
    ("stop", "damaged"), [(2, ""), (4, ""), (2, "resume.pt"), (2, "weights-*"), (2, "predictions-1*"), (2, "gone")]
)
def test_a_resumed_run_equals_an_undisturbed_one_bit_for_bit(places, monkeypatch, stop, damaged):
    settings = ("dodr", "epochs=4", "dropout=0.2")
    [folder] = train_here(places, *settings)
    expected, weights = predictions(folder)["score"], folder.weights_file.read_bytes()
    shutil.rmtree(folder.path)

    plan(places, *settings)
    interrupt_after(stop, folder, monkeypatch)
    before = folder.history()
    assert folder.state() is State.INTERRUPTED and len(before) == stop
    if damaged == "gone":
        (folder.work / "resume.pt").unlink()
    elif damaged:
        path = next(folder.work.glob(damaged))
        path.write_bytes(path.read_bytes()[:100])
    assert work(folder, "cpu") == 0
    assert (folder.history()[:stop] == before) != bool(damaged)  # the same times: not trained again
    assert np.array_equal(predictions(folder)["score"], expected) and folder.weights_file.read_bytes() == weights


def test_a_run_of_format_1_that_had_moved_its_final_files_is_not_trained_again(places, monkeypatch):
    [run] = plan(places)
    interrupt_after(2, folder := run.folder, monkeypatch)
    before = folder.history()
    for kind, final in {"weights": folder.weights_file, "features": folder.features_file}.items():
        next(folder.work.glob(f"{kind}-{chosen_epoch(before).epoch}.*")).replace(final)
    weights = folder.weights_file.read_bytes()
    assert work(folder, "cpu") == 0 and folder.history() == before and folder.weights_file.read_bytes() == weights


def test_a_run_that_began_without_weights_has_them_if_it_is_resumed_with(places, monkeypatch):
    [run] = plan(places, keep_weights=False)
    interrupt_after(2, run.folder, monkeypatch)
    assert train_here(places)[0].weights_file.exists() and run.folder.is_done()


def test_training_goes_on_while_a_save_hangs_and_the_chosen_weights_stay_the_same(places, monkeypatch):
    [folder] = train_here(places, "dodr", "epochs=6")
    expected, weights = predictions(folder)["score"], folder.weights_file.read_bytes()
    shutil.rmtree(folder.path)
    save, record, trained = torch.save, saving.FitSaver.record, threading.Event()

    def record_and_stop_at_the_fifth(self, row, validation):
        record(self, row, validation)
        if row.epoch == 5:
            trained.set()
            raise KeyboardInterrupt

    plan(places, "dodr", "epochs=6")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", lambda *arguments: trained.wait(60) and save(*arguments))
        patch.setattr(saving.FitSaver, "record", record_and_stop_at_the_fifth)
        work(folder, "cpu")
    assert len(folder.history()) == 1  # as it was when that save began
    assert work(folder, "cpu") == 0 and len(folder.history()) == 6
    assert np.array_equal(predictions(folder)["score"], expected) and folder.weights_file.read_bytes() == weights


def test_a_head_that_samples_predicts_in_one_batch_what_it_would_in_many(places, monkeypatch):
    predict, sizes, scores = AorDr.predict, [], []
    monkeypatch.setattr(AorDr, "predict", lambda self, batch: sizes.append(len(batch.keys)) or predict(self, batch))
    for size in (4096, 4):
        monkeypatch.setattr(trainer, "_SAMPLING_BATCH_SIZE", size)
        [folder] = train_here(places, "aordr", "epochs=1", "batch_size=4")
        scores.append(predictions(folder)["score"])
        shutil.rmtree(folder.path)
    assert sizes == [15, 4, 4, 4, 3]
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_a_diverging_run_fails_with_the_cause(places):
    [run] = plan(places, "mse", "lr=1e30")
    assert work(run.folder, "cpu") == 1
    assert run.folder.state() is State.FAILED and "try a lower lr" in run.folder.failure()
    assert all(math.isfinite(epoch.losses["mse"]) for epoch in run.folder.history())


def test_data_that_changed_after_planning_is_refused(places):
    [run] = plan(places)
    shutil.copy(places.root.images / "DDR/nodr/train-00000.png", places.root.images / "APTOS/nodr")
    assert work(run.folder, "cpu") == 1
    assert "aptos has changed since this run was planned" in run.folder.failure()
