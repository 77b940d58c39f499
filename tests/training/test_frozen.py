import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from drbench.api import load_run
from drbench.core.backbones import BACKBONES
from drbench.core.catalogue import PROFILES
from drbench.core.spec import Recipe
from drbench.plan.models import method_of
from drbench.plan.runs import resolve
from drbench.training.assembly import build_backbone
from drbench.training.grader import Neck
from drbench.training.pretrained import backbone_files
from drbench_datasets.dataset import load_dataset
from drbench_methods import Estimator
from drbench_methods.registry import registry
from support import FROZEN, plain_image, predictions, train_here

NETWORKS = [name for name, each in registry().items() if not issubclass(each.method, Estimator)]


def test_the_head_sees_the_networks_features_standardised_on_the_training_images_and_through_the_neck(places):
    [folder] = train_here(places, "mse", *FROZEN, protocol="holdout")
    stored, weights = predictions(folder), load_file(folder.weights_file)
    samples = {sample.name: sample for sample in load_dataset(places.root, "aptos", places.cache).samples}
    trained_on = samples.keys() - {*stored["image"], *stored["select_image"]}
    network = build_backbone(BACKBONES["tiny"], Recipe(image_size=32), None).model.eval().requires_grad_(False)
    train, test = (
        network(torch.stack([plain_image(samples[name], False) for name in names]))
        for names in (trained_on, stored["image"])
    )
    standardised = (test - train.mean(0)) / train.std(0, correction=0)
    hidden = F.gelu(F.linear(standardised, weights["neck.linear.weight"], weights["neck.linear.bias"]))
    scores = F.linear(hidden, weights["method.head.weight"], weights["method.head.bias"])[:, 0]
    np.testing.assert_allclose(stored["score"][folder.chosen().epoch - 1], scores, atol=1e-3)
    assert not any(name.startswith("backbone") for name in weights)
    [features] = places.cache.glob("prefixes/*/*.bin")
    assert features.stat().st_size == 2 * 55 * 48 * 4


@pytest.mark.parametrize("name", NETWORKS)
def test_every_method_trains_the_neck_and_grades_as_it_reported(places, name):
    [folder] = train_here(places, name, *FROZEN, "precision=mixed", backbones=None)
    stored, model = predictions(folder), load_run(folder.run_id, places.store.path)
    graded = model.predict(places.root.images / image for image in stored["image"])
    np.testing.assert_allclose(graded.score, stored["score"][folder.chosen().epoch - 1], atol=0.1)
    untrained, needs_tokens = model.assembly.grader(model.grader.backbone, model.grader.compute), name == "ord2seq"
    neck = "token_neck" if needs_tokens else "neck"
    assert not torch.equal(*(getattr(each, neck).linear.bias for each in (untrained, model.grader)))
    assert len(list(places.cache.glob("prefixes/*/*.bin"))) == 1 + needs_tokens


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("backbone", ["dinov2-s", "dinov2-b"])
def test_the_profile_freezes_the_backbone_under_every_method(name, backbone):
    variant = resolve(registry()[name], BACKBONES[backbone], PROFILES["frozen"], {})
    assert (variant.recipe.trainable_blocks, variant.recipe.epochs, variant.recipe.lr) == ("none", 30, 1e-3)
    assert method_of(variant, 5, None).task.dim == 256


def test_a_channel_that_was_constant_in_training_does_not_explode():
    neck, train = Neck(2, 0, standardises=True), torch.stack([torch.randn(100), torch.zeros(100)], dim=1)
    neck.standardise_on(train.split(30))
    assert neck(train)[:, 0].std(correction=0) == pytest.approx(1) and neck(torch.ones(1, 2)).abs().max() < 300


@pytest.mark.hub
def test_dinov2_gives_the_features_of_timms_own_model():
    import timm

    card, images = BACKBONES["dinov2-s"], torch.randn(2, 3, 224, 224)
    ours = build_backbone(card, Recipe(trainable_blocks="none"), backbone_files(card, None)["weights"])
    theirs = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224, num_classes=0).eval()
    with torch.no_grad():
        torch.testing.assert_close(ours(ours.run_frozen(images))[0], theirs(images), atol=1e-3, rtol=1e-3)
