"""Decoders, augmentation, samplers, LoRA and the grid of tokens."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torchvision.transforms.v2 import functional as tv

from drbench import api
from drbench.core.backbones import BACKBONES, IMAGENET, backbone_card
from drbench.core.decoders import best_cuts, grades_by
from drbench.core.spec import Recipe, RunSpec
from drbench.errors import InputError, unknown
from drbench.metrics import qwk
from drbench.plan.checks import warnings_for
from drbench.training.assembly import Assembly, build_backbone
from drbench.training.backbones import LowRankUpdate
from drbench.training.caches import ImageFeed, Rows
from drbench.training.device import Compute
from drbench.training.draws import RANGES, augmented, draw_epoch, draws_by_image
from drbench.training.grader import Decoder
from drbench.training.pretrained import backbone_files
from drbench.training.worker import work
from drbench_methods import Prediction
from drbench_methods.mse import Mse
from support import EXAMPLE, FROZEN, interrupt_after, made_up_spec, plan, predictions, train_here


@pytest.mark.parametrize(
    ("rule", "grades"), [("native", [3, 3]), ("argmax", [0, 4]), ("median", [1, 3]), ("mean", [2, 2])]
)
def test_decoders(rule, grades):
    probabilities = torch.tensor([[0.4, 0.15, 0.05, 0.1, 0.3], [0.3, 0.05, 0.1, 0.1, 0.45]])
    own = Prediction(torch.tensor([3, 3]), torch.tensor([0.1, 0.2]), probabilities)
    decoded = Decoder(rule, 5)(own)
    assert decoded.grade.tolist() == grades and decoded.score is own.score


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-3, 4)), min_size=2, max_size=14))
def test_no_cuts_beat_the_fitted_ones(rows):
    truth, scores = np.array(rows).T
    scores = (scores + truth).astype(np.float32) / 3
    if len(set(truth)) > 1:
        candidates = itertools.combinations_with_replacement([*np.unique(scores), np.inf], 3)
        best = max(qwk(truth, grades_by(np.array(cuts), scores), 4) for cuts in candidates)
        assert qwk(truth, grades_by(best_cuts(scores, truth, 4), scores), 4) == pytest.approx(best)


def test_each_fold_fits_its_cuts_on_its_own_selecting_images_and_stores_them(places):
    [folder] = train_here(places, "mse", *FROZEN, "decode=thresholds", "epochs=3", protocol="cv")
    stored = predictions(folder)
    for split, (epoch, file) in enumerate(zip(folder.chosen().epochs, folder.weights_files, strict=True)):
        selecting, tested = stored["select_split"] == split, stored["split"] == split
        cuts = best_cuts(stored["select_score"][epoch - 1, selecting], stored["select_truth"][selecting], 5)
        assert np.array_equal(load_file(file)["decoder.cuts"], cuts)
        assert np.array_equal(stored["grade"][epoch - 1, tested], grades_by(cuts, stored["score"][epoch - 1, tested]))


@pytest.mark.parametrize(
    ("method", "settings", "flags", "reason"),
    [
        ("mse", ["decode=thresholds"], {}, "nothing to fit its cuts on"),
        ("dodr,ce", ["decode=median"], {}, "dodr gives only a score"),
        ("mse", ["lora=4", "trainable_blocks=none"], {}, "lora=4 cannot go with tiny"),
        ("mse", ["lora=4", "trainable_blocks=0"], {}, "has none"),
        ("mse", ["lora=4"], {"backbones": "resnet50"}, "cannot go with resnet50"),
        ("mse", ["lora=64"], {}, "at most the attention's width, 48"),
        ("mse", ["augment=heavy"], {}, "flip or none or dihedral or strong"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_any_run(places, method, settings, flags, reason):
    with pytest.raises(InputError, match=reason):
        plan(places, method, *settings, **flags)
    assert not places.store.path.exists()


def test_only_close_names_are_offered():
    assert "Did you mean" not in str(unknown("setting", "warmup", ["dropout", "lr", "margin"]))
    assert "Did you mean 'sampler'" in str(unknown("setting", "sampeler", ["dropout", "sampler"]))


@pytest.mark.parametrize(
    "settings",
    [
        ["augment=dihedral", "trainable_blocks=1"],
        ["augment=strong", "trainable_blocks=1", "sampler=sqrt"],
        ["augment=strong", *FROZEN, "decode=thresholds"],
        ["augment=strong", "lora=2", "decode=median"],
        ["augment=none", "sampler=balanced", "lora=2", "trainable_blocks=1"],
    ],
    ids=" ".join,
)
def test_a_run_with_options_resumes_exactly_and_predicts_what_it_reported(places, monkeypatch, settings):
    [plain] = train_here(places, "ce", *settings[1:], "epochs=3", protocol="holdout")
    [folder] = train_here(places, "ce", *settings, "epochs=3", protocol="holdout")
    expected = predictions(folder)
    assert not np.array_equal(expected["score"], predictions(plain)["score"])
    shutil.rmtree(folder.path)
    plan(places, "ce", *settings, "epochs=3", protocol="holdout")
    interrupt_after(1, folder, monkeypatch)
    assert work(folder, "cpu") == 0 and np.array_equal(predictions(folder)["score"], expected["score"])

    files, row = [places.root.images / name for name in expected["image"]], folder.chosen().epoch - 1
    found = api.load_run(folder.run_id, places.store.path).predict(files, crop=False)
    np.testing.assert_allclose(found["score"], expected["score"][row], atol=1e-4)
    assert found["grade"].tolist() == expected["grade"][row].tolist()


def test_the_eight_views_are_the_squares_symmetries_and_are_cached(places):
    pixels = np.random.default_rng(0).integers(0, 255, (1, 4, 4, 3), np.uint8)
    feed = ImageFeed(Rows([pixels], torch.device("cpu")))
    [(views,)] = feed.batches(np.zeros(8, int), np.arange(8), 8)
    symmetries = [torch.rot90(image, turns, (1, 2)) for image in (views[0], views[0].flip(2)) for turns in range(4)]
    assert all(sum(torch.equal(view, each) for view in views) == 1 for each in symmetries)

    [run] = plan(places, "mse", "augment=dihedral", "trainable_blocks=2")
    assembly, compute = Assembly.of(run.spec, Mse, {}), Compute.on("cpu", "float32")
    caches, backbone, images = (
        assembly.caches(run.dataset, "", compute.dtype, places.cache),
        assembly.backbone(),
        np.arange(8),
    )
    [(cached,)] = caches.open(backbone, compute).batches(images, images, 8)
    [(turned,)] = caches.open_images(compute).batches(images, images, 8)
    torch.testing.assert_close(cached, backbone.run_frozen(turned)[0], atol=1e-4, rtol=1e-4)


def test_an_images_draws_depend_on_seed_epoch_and_itself_alone():
    few, many = draws_by_image(1, 2, np.array([7, 3]), 4), draws_by_image(1, 2, np.arange(50), 4)
    assert np.array_equal(few, many[[7, 3]])
    assert not np.array_equal(few, draws_by_image(1, 3, np.array([7, 3]), 4))
    pixels, draws = torch.randint(255, (6, 16, 16, 3), dtype=torch.uint8), torch.rand(6, len(RANGES))
    torch.testing.assert_close(augmented(pixels, draws)[2:3], augmented(pixels[2:3], draws[2:3]), atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("drawn", "plain"),
    [
        ({}, lambda image: image),
        ({"flip": 0}, tv.horizontal_flip),
        ({"angle": 0.75}, lambda image: image.rot90(1, (1, 2))),
        ({"brightness": 0}, lambda image: tv.adjust_brightness(image, 0.8)),
        ({"contrast": 1}, lambda image: tv.adjust_contrast(image, 1.2)),
        ({"saturation": 0}, lambda image: tv.adjust_saturation(image, 0.8)),
        ({"hue": 1}, lambda image: tv.adjust_hue(image, 0.02)),
    ],
)
def test_strong_augmentation_does_what_torchvision_does(drawn, plain):
    pixels = torch.randint(255, (1, 16, 16, 3), dtype=torch.uint8)
    draws = {**dict.fromkeys(RANGES, 0.5), "flip": 1, "area": 1, **drawn}
    found = augmented(pixels, torch.tensor([list(draws.values())]))[0].permute(2, 0, 1) / 255
    torch.testing.assert_close(found, plain(pixels[0].permute(2, 0, 1) / 255), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("sampler", "share"), [("shuffle", 0.1), ("sqrt", 0.25), ("balanced", 0.5)])
def test_samplers_draw_a_rare_grade_as_often_as_they_say(sampler, share):
    grades, train = np.tile([0] * 9 + [4], 1000), np.arange(5000, 10_000)
    images, _ = draw_epoch(Recipe(sampler=sampler), 0, 1, train, grades)
    assert len(images) == len(train) and set(images) <= set(train)
    assert (grades[images] == 4).mean() == pytest.approx(share, abs=0.02)


WEIGHTED = """
class Weighted(Huber):
    name = "weighted"

    def predict(self, features):
        return Prediction.from_score(super().predict(features).score * 0 + sum(self.task.grade_counts), 5)
"""


def test_a_method_knows_its_training_grades_counts_also_when_it_is_loaded(places, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(EXAMPLE + WEIGHTED)
    [folder] = train_here(places, "weighted", plugins=[plugin], protocol="holdout")
    assert folder.fits()[0].grade_counts == [7] * 5 and (predictions(folder)["score"] == 35).all()
    model = api.load_run(folder.run_id, places.store.path, plugins=[plugin])
    assert model.grader.method.task.grade_counts == (7,) * 5


def test_a_plugins_own_setting_of_a_shared_name_stays_its_own(places, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(
        EXAMPLE.replace("delta: float", 'decode: str = "x"\n        delta: float')
    )
    [run] = plan(places, "mine", "decode=beam", plugins=[plugin])
    assert (run.spec.config["decode"], run.spec.recipe.decode) == ("beam", "native")


@pytest.mark.parametrize("blocks", [1, 2, "all"])
def test_lora_equals_the_plain_computation_in_outputs_and_gradients(blocks):
    recipe = Recipe(image_size=32, trainable_blocks=blocks)
    ours = build_backbone(BACKBONES["tiny"], replace(recipe, lora=3), None).double()
    plain = build_backbone(BACKBONES["tiny"], recipe, None).model.double()
    updates = {name: each for name, each in ours.model.named_modules() if isinstance(each, LowRankUpdate)}
    for name, update in updates.items():
        for factor in update.parameters():
            torch.nn.init.normal_(factor, std=0.1)
        plain.get_submodule(name.partition(".parametrizations")[0]).register_forward_hook(
            lambda _, inputs, output, update=update: output + inputs[0] @ update.down.T @ update.up.T
        )
    trained = [parameter for parameter in ours.parameters() if parameter.requires_grad]
    assert len(trained) == 2 * len(updates) == 4 * (3 if blocks == "all" else blocks)
    images, direction = torch.randn(3, 3, 32, 32), torch.randn(3, 48)
    outputs = ours.float()(ours.run_frozen(images))[0], plain.float()(images)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(output, trained, direction) for output in outputs)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_lora_run_stores_only_what_it_trained(places):
    [folder] = train_here(places, "mse", "lora=2", protocol="cv")
    for weights in map(load_file, folder.weights_files):
        assert {name.rpartition(".")[2] for name in weights if name.startswith("backbone")} == {"down", "up"}
        assert all(tensor.any() for tensor in weights.values())


def test_a_lora_run_starts_from_its_pretrained_file_and_needs_it_again(places, tmp_path):
    model = build_backbone(BACKBONES["tiny"], Recipe(image_size=32), None).model
    save_file({name: 1.1 * tensor for name, tensor in model.state_dict().items()}, own := tmp_path / "own.safetensors")
    [folder] = train_here(
        places, "mse", "lora=2", "image_size=32", "precision=float32", f"weights={own}", profile="paper"
    )
    stored, loaded = predictions(folder), api.load_run(folder.run_id, places.store.path)
    found = loaded.predict([places.root.images / name for name in stored["image"]], crop=False)
    np.testing.assert_allclose(found["score"], stored["score"][folder.chosen().epoch - 1], atol=1e-4)


def test_a_timm_model_gets_its_own_normalisation_and_an_old_run_keeps_imagenets(places):
    name = "timm:vit_base_patch16_clip_224.openai"
    card = backbone_card(name)
    assert card.normalisation[:3] == timm.data.OPENAI_CLIP_MEAN
    assert not any(each.own_normalisation for each in (backbone_card("timm:resnet18"), *BACKBONES.values()))
    old = made_up_spec(backbone=name)
    new = replace(old, normalisation=card.own_normalisation)
    assert "normalisation" not in old.to_dict() and RunSpec.from_dict(new.to_dict()).run_id == new.run_id != old.run_id
    frozen = (replace(spec, recipe=Recipe(trainable_blocks="none")) for spec in (old, new))
    [run] = plan(places)
    before, now = (Assembly.of(spec, Mse, {}).caches(run.dataset, "", torch.float32, places.cache) for spec in frozen)
    assert (before.normalisation, now.normalisation) == (IMAGENET, card.normalisation)
    assert before.prefixes[0].folder != now.prefixes[0].folder


def test_enlarging_and_uncached_layers_are_warned_of(places):
    assert not warnings_for(plan(places, "mse", "image_size=128", "augment=strong"))
    enlarged, uncached = warnings_for(plan(places, "mse", "image_size=256", "augment=strong", "trainable_blocks=2"))
    assert "which have 128 px" in enlarged and "times the arithmetic" in uncached


@pytest.mark.hub
@pytest.mark.parametrize("name", ["dinov2-s", "vit-b16"])
def test_a_pretrained_vit_at_448_px_gives_what_its_makers_library_gives(name):
    card, images = BACKBONES[name], torch.randn(1, 3, 448, 448)
    ours = build_backbone(
        card, Recipe(image_size=448, trainable_blocks=1), backbone_files(card, None)["weights"]
    ).eval()
    with torch.no_grad():
        if name == "vit-b16":
            from transformers import ViTModel

            theirs = ViTModel.from_pretrained(card.repository, add_pooling_layer=False).eval()
            expected = theirs(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
        else:
            expected = timm.create_model(card.architecture, pretrained=True, img_size=448, num_classes=0).eval()(images)
        pooled, _ = ours(ours.run_frozen(images))
    assert torch.cosine_similarity(pooled, expected) > 0.999


@pytest.mark.parametrize(
    ("name", "size", "blocks", "grid"), [("tiny", 32, 1, 3), ("tiny", 32, "none", 2), ("resnet50", 96, 0, 2)]
)
def test_a_token_on_the_grid_is_the_mean_of_its_area(name, size, blocks, grid):
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def features(token_grid):
        recipe = Recipe(image_size=size, trainable_blocks=blocks, token_grid=token_grid)
        backbone = build_backbone(replace(BACKBONES[name], repository=None), recipe, None, needs_tokens=True).eval()
        return backbone(backbone.run_frozen(images))

    (pooled, patches), (same, coarse) = features(0), features(grid)
    side = round(patches.shape[1] ** 0.5)
    enlarged = torch.nn.functional.interpolate(patches.mT.unflatten(2, (side, side)), scale_factor=grid)
    expected = torch.nn.functional.avg_pool2d(enlarged, side).flatten(2).mT
    assert side > grid and torch.equal(pooled, same) and torch.equal(features(side + 1)[1], patches)
    torch.testing.assert_close(coarse, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())


def test_each_grid_of_tokens_has_its_own_cache_and_predicts_as_it_trained(places):
    runs = train_here(places, "ord2seq", "trainable_blocks=none", "token_grid=0,2", "epochs=1")
    scores = [predictions(folder)["score"] for folder in runs]
    assert not np.allclose(*scores)
    for folder, trained in zip(runs, scores, strict=True):
        files = [places.root.images / name for name in predictions(folder)["image"]]
        graded = api.load_run(folder.run_id, places.store.path).stream(files, crop=False)
        np.testing.assert_allclose([each.score for each in graded], trained[0], atol=1e-4)
