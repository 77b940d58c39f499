"""Saliency maps: where a photograph raised a model's score, as an array and as a picture."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from captum.attr import IntegratedGradients
from numpy.typing import NDArray
from torch import Tensor

from drbench.core.system import expand_home
from drbench.errors import InputError
from drbench.inference.model import Graded, Picture, Reader, TrainedModel, graded_rows, read_photograph
from drbench.results.folder import save_arrays
from drbench.training.device import Compute, is_out_of_memory, require_device
from drbench.training.trainer import image_keys
from drbench_datasets.cards import CROP_SIDE
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import fold
from drbench_datasets.images import Pixels, Warn, find_photographs, save
from drbench_methods import Estimator

Map = NDArray[np.float32]
"""[H, W]: each pixel's share of the score, which is negative where it lowered it."""

_STEPS = 8
_STEPS_AT_ONCE = 4
_DARK = 20  # up to this level a pixel is outside the disc
# The deviations of two Gaussians, as shares of the picture's side.
_BASELINE_BLUR = 8 / 224
_SMOOTHING = 4 / 224

_COLOUR = np.array([0, 220, 220])  # no fundus has cyan in it
_MOST_OPACITY = 0.6
_DETAIL_GAIN = 4
_FULL_TINT = 0.998  # the quantile of a map's magnitudes that gets it


def needs_float32(device: str) -> bool:
    """Whether the device's mixed precision is float16, in which a single pixel's gradient would underflow."""
    require_device(device)
    return Compute.on(device).dtype == torch.float16


def require_explainable(model: TrainedModel) -> None:
    if isinstance(model.grader.method, Estimator):
        raise _refusal(model, "it predicts outside PyTorch, where no gradient follows")
    if model.grader.method.predict_passes > 1:
        raise _refusal(model, "it samples its score in many passes, whose jumps no gradient follows")
    size = model.spec.recipe.image_size
    pixels = torch.zeros(1, size, size, 3, device=model.network.compute.device, requires_grad=True)
    try:
        with torch.enable_grad():
            torch.autograd.grad(model.network(pixels, torch.zeros(1, dtype=torch.int64)).score.sum(), pixels)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(model, "its score has no gradient, as when it is a vote of neighbours") from error


def photographs_to_explain(paths: Iterable[Path], out: Path, warn: Warn) -> list[Path | DataError]:
    """Find the photographs. Raises `InputError` if an overlay would replace another, or some other picture."""
    found = find_photographs(map(expand_home, paths), warn)
    once = list({each.resolve() if isinstance(each, Path) else each: each for each in found}.values())
    files, by_stem = [each for each in once if isinstance(each, Path)], defaultdict(list)
    for file in files:
        by_stem[fold(file.stem)].append(file)
    problems = [
        f"{first} and {others[0]} would both be drawn as {overlay_file(first, out)}. Give each its own --out."
        for first, *others in by_stem.values()
        if others
    ]
    given = {file.resolve() for file in files}
    for overlay in (overlay_file(file, out) for file in files):
        if overlay.exists() and (overlay.resolve() in given or not overlay.with_suffix(".npy").exists()):
            problems.append(f"An overlay would replace the picture {overlay}. Give another folder with --out.")
    if out.exists() and not out.is_dir():
        problems.append(f"{out} is a file. --out takes a folder.")
    if problems:
        raise InputError(*abridged(problems, "clashes of names"))
    return once


def explain(
    model: TrainedModel, photographs: Sequence[Path | DataError], out: Path, seen: Reader, warn: Warn
) -> Iterator[Graded | DataError]:
    """Write each photograph's map and overlay, and then yield its grade."""
    shown = replace(seen, size=max(seen.size, CROP_SIDE))
    for path in photographs:
        if isinstance(photograph := read_photograph(path, [seen, shown]), DataError):
            yield photograph
            continue
        if not np.isfinite(shares := attribute(model, photograph.pictures[seen])).all():
            yield DataError(f"{path} has no map, since the score's gradient is not finite there.")
            continue
        if not (shares > 0).any():
            warn(f"No part of {path} raised the score, so its overlay shows nothing.")
        file = overlay_file(photograph.path, out)
        save_arrays(file.with_suffix(".npy"), shares)
        save(overlay(photograph.pictures[shown].pixels, shares), file)
        yield from graded_rows([photograph.path], model.run_on([photograph.pictures[seen]]))


def attribute(model: TrainedModel, picture: Picture) -> Map:
    """Map where a picture's fine detail raised a run's score.

    These are integrated gradients (Sundararajan, Taly and Yan, ICML 2017), from a blurred copy of the picture to the
    picture. Lesions are fine detail, so the copy is the same eye with less of them.
    """
    key = torch.from_numpy(image_keys([picture.sha256]))

    def score(pixels: Tensor) -> Tensor:
        return model.network(pixels, key.expand(len(pixels))).score

    sharp = picture.pixels.astype(np.float32)
    ends = (torch.from_numpy(each)[None].to(model.network.compute.device) for each in (sharp, baseline_of(sharp)))
    shares = IntegratedGradients(score).attribute(
        *ends, n_steps=_STEPS, method="riemann_middle", internal_batch_size=_STEPS_AT_ONCE
    )
    return smoothed(shares[0].sum(dim=-1).float().cpu().numpy())


def baseline_of(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Blur a picture within the disc alone. A blurred rim would be the largest change, and draw the map to itself."""
    inside = pixels.max(axis=-1) > _DARK
    weights = _blurred(inside.astype(np.float32), _BASELINE_BLUR).clip(min=1e-6)[..., None]
    return np.where(inside[..., None], _blurred(pixels * inside[..., None], _BASELINE_BLUR) / weights, pixels)


def smoothed(shares: Map) -> Map:
    return _blurred(shares, _SMOOTHING)


def overlay(pixels: Pixels, shares: Map) -> Pixels:
    """Tint cyan where the score was raised. The tint carries the picture's detail, so as not to hide a lesion."""
    raised = cv2.resize(shares, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC).clip(min=0)
    full = max(float(np.quantile(np.abs(shares), _FULL_TINT)), 1e-12)
    opacity = _MOST_OPACITY * (raised / full).clip(max=1)[..., None]
    green = pixels[..., 1].astype(np.float32)
    tint = _COLOUR + _DETAIL_GAIN * (green - cv2.GaussianBlur(green, (0, 0), len(green) / 64))[..., None]
    return np.rint(pixels + opacity * (tint - pixels)).clip(0, 255).astype(np.uint8)


def overlay_file(photograph: Path, out: Path) -> Path:
    return out / f"{photograph.stem}.png"


def _refusal(model: TrainedModel, reason: str) -> InputError:
    who = f"The run {model.spec.run_id} of {model.spec.method}"
    return InputError(f"{who} cannot be explained: {reason}. Explain a run of another method.")


def _blurred(values: NDArray[np.float32], share: float) -> NDArray[np.float32]:
    return np.asarray(cv2.GaussianBlur(values, (0, 0), share * len(values), borderType=cv2.BORDER_REFLECT), np.float32)
