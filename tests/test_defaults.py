"""A run's id holds only what differs from the defaults, so a changed default would reuse old results under it.

To change one of these, raise the method's `version` or `PIPELINE_VERSION` with it.
"""

from drbench.core.settings import values_of
from drbench.core.spec import PIPELINE_VERSION, Recipe
from drbench.training.optimiser import MAX_GRADIENT_NORM
from drbench_datasets.protocols import FOLDS, HOLDOUT_SHARE
from drbench_methods.registry import registry

DODR = {"lambda": 1.0, "k": 25, "hops": 3, "directed": True, "reverse_penalty": False}
METHODS = {
    ("aordr", "1"): {
        "sampling_steps": 100,
        "clip_variance": True,
        "denoiser_width": 1024,
        "denoiser_blocks": 3,
        "repeats": 4,
        "vb_weight": 1.0,
        "isolate_variance": False,
    },
    ("clipdr", "1"): {"text_weights": "timm/vit_base_patch16_clip_224.openai", "smoothing": False},
    ("corn", "1"): {},
    **{(name, "1"): DODR for name in ("dodr", "dodr-no-dir", "dodr-no-fc", "dodr-no-msd")},
    ("gol", "1"): {"neighbours": 16, "tolerance": 1, "metric_margin": 0.25, "pairs_per_group": 32},
    ("mse", "1"): {},
    ("ord2seq", "1"): {"alpha": 0.3, "tree": "paper", "encoder_depth": 6, "decoder_depth": 6, "transformer_width": 512},
    ("poes", "1"): {"draws": 50, "triplet_margin": 5.0, "kl_weight": 1e-4, "ordinal_weight": 1e-4, "draw_dropout": 0.5},
    ("stage-aware", "1"): {},
    **{(name, "1"): {} for name in ("ce", "orcnn", "binomial", "kappa", "emd", "ridge", "logistic")},
    **{(name, "1"): {"threshold_lr": 1.0} for name in ("coral", "clm")},
    ("rnc", "1"): {"temperature": 2.0},
    ("focal", "1"): {"gamma": 2.0},
    ("sord", "1"): {"label_sharpness": 1.0},
    ("cdwce", "1"): {"distance_power": 2.0},
    ("meanvar", "1"): {"mean_weight": 0.2, "variance_weight": 0.05},
}


def test_the_recipe():
    assert (PIPELINE_VERSION, MAX_GRADIENT_NORM, FOLDS, HOLDOUT_SHARE) == (1, 1.0, 5, 0.15)
    assert values_of(Recipe()) == {
        "epochs": 100,
        "lr": 1e-4,
        "batch_size": 128,
        "weight_decay": 1e-4,
        "image_size": 224,
        "trainable_blocks": "all",
        "preprocess": "none",
        "dropout": 0.0,
        "precision": "mixed",
        "neck": 0,
        "augment": "flip",
        "sampler": "shuffle",
        "lora": 0,
        "decode": "native",
        "token_grid": 0,
        "start": "random",
        "min_epoch_steps": 0,
        "optimiser": "adamw",
        "schedule": "linear",
        "warmup": 0.0,
        "train_fraction": 1.0,
        "label_noise": 0.0,
    }


def test_every_method():
    assert {(name, each.version): values_of(each.method.Config()) for name, each in registry().items()} == METHODS
