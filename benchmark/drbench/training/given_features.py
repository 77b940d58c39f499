"""`--backbone features:FILE.npz`: the user's own features take the place of a frozen backbone and its cache."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
from torch import Tensor

from drbench.errors import InputError
from drbench.training.backbones import Backbone, CachedFeatures, Hidden
from drbench.training.caches import Caches, Feed, PrefixFeed, place_rows
from drbench.training.device import Compute
from drbench_datasets.caches import Array
from drbench_datasets.dataset import Dataset
from drbench_datasets.errors import abridged
from drbench_datasets.files import fold
from drbench_datasets.images import name_key
from drbench_datasets.parallel import Progress, silent


class GivenOutline(CachedFeatures):
    """Has the shapes of a backbone that would give the file's features."""

    def __init__(self, file: Path) -> None:
        super().__init__(needs_tokens=False)
        self._dim = _read(file)[1].shape[1]

    def run_frozen(self, images: Tensor) -> Hidden:
        return (images.new_zeros(len(images), self._dim),)


@dataclass(frozen=True, kw_only=True)
class GivenFeatures(Caches):
    """Nothing is cached, and every view of an image has the same features."""

    file: Path
    dataset: Dataset

    def open(self, backbone: Backbone, compute: Compute, progress: Progress = silent, *, resident: bool = True) -> Feed:
        return PrefixFeed(place_rows([features_of(self.file, self.dataset)], compute, resident), num_images=0)


def features_of(file: Path, dataset: Dataset) -> Array:
    """A row for each image of the dataset. Raises `InputError` unless each has one of its own, which is finite."""
    (names, features), namesakes = _read(file), defaultdict(list)
    for row, name in enumerate(names):
        namesakes[name_key(name)].append(row)
    taken: dict[int, str] = {}
    problems = [f"has the name {name} {times} times" for name, times in Counter(names).items() if times > 1]
    for image in (sample.name for sample in dataset.samples):
        likeness = {row: fit for row in namesakes[name_key(image)] if (fit := _likeness(names[row], image))}
        row, *rivals = [row for row in likeness if likeness[row] == max(likeness.values())] or [-1]
        if row < 0:
            problems.append(f"lacks the image {image}")
        elif other := next((names[rival] for rival in rivals if names[rival] != names[row]), None):
            problems.append(f"has both {names[row]} and {other} for {image}")
        elif taken.setdefault(row, image) != image:
            problems.append(f"has only {names[row]} for both {taken[row]} and {image}")
        elif not np.isfinite(features[row]).all():
            problems.append(f"has a NaN or an infinite value for {names[row]}")
    if problems:
        advice = "Give each image one row of finite numbers, under the name that it has in the split lists."
        raise InputError(*abridged([f"{file} {each}." for each in problems], "faulty images"), advice)
    return features[list(taken)]


def _likeness(name: str, image: str) -> tuple[int, bool] | None:
    """How well a name fits an image whose file has the same stem. None unless one path is the end of the other."""
    ours, theirs = (PureWindowsPath(fold(each)) for each in (name, image))
    agree = [one == other for one, other in zip(ours.parts[-2::-1], theirs.parts[-2::-1], strict=False)]
    return (len(agree), ours.name == theirs.name) if all(agree) else None


def _read(file: Path) -> tuple[list[str], Array]:
    try:
        with np.load(file) as stored:  # it refuses pickled objects, which could run any code
            names, features = stored["image"].astype(str), stored["features"].astype(np.float32)
        if names.ndim != 1 or features.ndim != 2 or len(names) != len(features) or not features.size:
            raise ValueError(f"image has the shape {names.shape}, and features {features.shape}")
    except Exception as error:  # damage surfaces as any of a dozen errors
        raise InputError(
            f"{file} is no features file ({str(error).partition('. ')[0]}). Save a name and a row for each image, with "
            "np.savez(FILE, image=np.array(names, dtype=str), features=rows)."
        ) from None
    return names.tolist(), features
