"""What a seed draws: the labels, and each epoch's images and views. No method enters, so comparisons are paired."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from drbench.core.spec import Recipe, Sampler
from drbench.training.backbones import Backbone, Hidden
from drbench.training.caches import DIHEDRAL_VIEWS, Flips, ImageFeed, Indices, run_frozen, to_device
from drbench.training.device import Compute
from drbench_datasets.dataset import Dataset
from drbench_datasets.protocols import Split
from drbench_datasets.splitting import linked_groups

_POWERS: dict[Sampler, float] = {"sqrt": 0.5, "balanced": 1.0}

RANGES = {
    "angle": (-math.pi, math.pi),
    "flip": (-1.0, 1.0),
    "area": (0.7, 1.0),
    "log_aspect": (math.log(3 / 4), math.log(4 / 3)),
    "across": (-1.0, 1.0),
    "down": (-1.0, 1.0),
    "brightness": (0.8, 1.2),
    "contrast": (0.8, 1.2),
    "saturation": (0.8, 1.2),
    "hue": (-0.02 * math.tau, 0.02 * math.tau),  # more would turn haemorrhages into exudates' yellow
}


def with_fraction(split: Split, dataset: Dataset, fraction: float, seed: int) -> Split:
    """The split with that share of its training and of its validation images, and with all its test images."""
    if fraction == 1:
        return split
    validation = split.validation and _share_of(split.validation, dataset, fraction, seed)
    return replace(split, train=_share_of(split.train, dataset, fraction, seed), validation=validation)


def _share_of(images: Sequence[int], dataset: Dataset, fraction: float, seed: int) -> list[int]:
    """Whole patients, in one order for every fraction, until each worst grade has its share. Each keeps a patient."""
    turns = np.random.default_rng([seed, 0, 4]).random(len(dataset.samples))
    by_grade = defaultdict(list)
    for places in linked_groups([dataset.samples[index] for index in images]):
        group = [images[place] for place in places]
        by_grade[max(dataset.samples[index].grade for index in group)].append(group)
    kept: list[int] = []
    for groups in by_grade.values():
        wanted, taken = fraction * sum(map(len, groups)), 0
        for group in sorted(groups, key=lambda group: turns[group[0]]):
            if taken and taken + len(group) / 2 > wanted:
                break
            kept += group
            taken += len(group)
    return sorted(kept)


def noisy_grades(dataset: Dataset, share: float, seed: int) -> Indices:
    """Each image's grade, moved to a neighbour with the probability `share`. A larger share moves the same and more."""
    grades = np.array([sample.grade for sample in dataset.samples])
    chance, direction = np.random.default_rng([seed, 0, 5]).random((2, len(grades)))
    goes_up = (grades == 0) | ((direction < 0.5) & (grades < dataset.card.num_grades - 1))
    return grades + (chance < share) * np.where(goes_up, 1, -1)


def epoch_order(seed: int, epoch: int, count: int) -> tuple[Indices, Flips]:
    """Draw an epoch's order of `count` images, and which of them are flipped."""
    rng = np.random.default_rng([seed, epoch])
    return rng.permutation(count), rng.random(count) < 0.5


def draw_epoch(
    recipe: Recipe, seed: int, epoch: int, train: Indices, grades: Indices, count: int = 1
) -> tuple[Indices, Indices]:
    """Draw as many images as `train` has, and [images, count] views. `grades` are those of the whole dataset.

    An image's first view is the same for every `count`, and its views differ as far as the augmentation has enough.
    """
    order, flips = epoch_order(seed, epoch, len(train))
    if recipe.sampler != "shuffle":
        weights = np.bincount(grades[train])[grades[train]] ** -_POWERS[recipe.sampler]
        order = np.random.default_rng([seed, epoch, 2]).choice(len(train), len(train), p=weights / weights.sum())
    images = train[order]
    if recipe.augment != "dihedral":
        return images, (flips[:, None] + np.arange(count)) % (2 if recipe.augment == "flip" else 1)
    first = (draws_by_image(seed, epoch, images, 1) * DIHEDRAL_VIEWS).astype(np.int64)
    others = 1 + draws_by_image(seed, epoch, images, DIHEDRAL_VIEWS - 1, view=1).argsort(axis=1)
    return images, (first + np.pad(others, ((0, 0), (1, 0)))[:, np.arange(count) % DIHEDRAL_VIEWS]) % DIHEDRAL_VIEWS


def draws_by_image(seed: int, epoch: int, images: Indices, count: int, view: int = 0) -> np.ndarray:
    """Draw [images, count] evenly from 0 to 1. A row does not depend on which other images are drawn, or when."""
    return np.random.default_rng([seed, epoch, 3, view]).random((images.max() + 1, count))[images]


@dataclass(frozen=True)
class StrongAugmentation:
    """`augment=strong`: any rotation, a flip, a resized crop and colour jitter, for a whole batch on its device.

    No view comes twice, so the frozen layers run at every step.
    """

    images: ImageFeed
    backbone: Backbone
    compute: Compute

    def batches(self, images: Indices, seed: int, epoch: int, size: int, count: int = 1) -> Iterator[Hidden]:
        """Batches of `size` rows, in which each image has `count` rows in a row."""
        drawn = np.hstack([draws_by_image(seed, epoch, images, len(RANGES), view) for view in range(count)])
        draws = to_device(drawn.reshape(-1, len(RANGES)).astype("float32"), self.compute.device)
        batches = self.images.rows.batches(images.repeat(count), size)
        for (pixels,), batch_draws in zip(batches, draws.split(size), strict=True):
            yield run_frozen(self.backbone, self.images.normalised(augmented(pixels, batch_draws)), self.compute)


def augmented(pixels: Tensor, draws: Tensor) -> Tensor:
    """Augment pixels [B, H, W, 3] from 0 to 255, by a row of draws from 0 to 1 for each image."""
    from kornia import enhance  # nothing else in training needs it

    drawn = {name: low + (high - low) * row for (name, (low, high)), row in zip(RANGES.items(), draws.T, strict=True)}
    images = pixels.permute(0, 3, 1, 2) / 255
    grid = F.affine_grid(_placement(drawn), list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, align_corners=False)
    images = enhance.adjust_brightness_accumulative(images, drawn["brightness"])
    images = enhance.adjust_contrast_with_mean_subtraction(images, drawn["contrast"])
    images = enhance.adjust_saturation_with_gray_subtraction(images, drawn["saturation"])
    return 255 * enhance.adjust_hue(images, drawn["hue"]).permute(0, 2, 3, 1)


def _placement(drawn: dict[str, Tensor]) -> Tensor:
    """The matrices [B, 2, 3] that lead from a point of the result, through the crop and the rotation, to the image."""
    width, height = ((drawn["area"] * (sign * drawn["log_aspect"]).exp()).sqrt().clamp(max=1) for sign in (1, -1))
    zero, cos, sin = torch.zeros_like(width), drawn["angle"].cos(), drawn["angle"].sin()
    crop = [
        width.copysign(drawn["flip"]),
        zero,
        (1 - width) * drawn["across"],
        zero,
        height,
        (1 - height) * drawn["down"],
    ]
    return torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2) @ torch.stack(crop, dim=1).view(-1, 2, 3)
