"""Writes each photograph's map, and an overlay of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from drbench.errors import InputError
from drbench.folder import save_arrays
from drbench.inference.attribution import Map, attribute
from drbench.inference.model import Graded, TrainedModel, graded_rows
from drbench.inference.reading import Reader, read_photograph
from drbench.locations import expand_home
from drbench_datasets.crop import CROP_SIDE
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import fold
from drbench_datasets.images import Pixels, save
from drbench_datasets.photographs import Warn, find_photographs

_COLOUR = np.array([0, 220, 220])  # no fundus has cyan in it
_MOST_OPACITY = 0.6
_DETAIL_GAIN = 4
_FULL_TINT = 0.998  # the quantile of a map's magnitudes that gets it


def photographs_to_explain(paths: Iterable[Path], out: Path, warn: Warn) -> list[Path | DataError]:
    """Raises `InputError` if an overlay would replace another, or a picture that is no overlay."""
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


def overlay_file(photograph: Path, out: Path) -> Path:
    return out / f"{photograph.stem}.png"


def explain(
    model: TrainedModel, photographs: Sequence[Path | DataError], out: Path, crop: bool, warn: Warn
) -> Iterator[Graded | DataError]:
    """Yields each photograph's grade once its two files are written."""
    seen = Reader.of_photographs(model.spec, crop)
    shown = replace(seen, size=max(seen.size, CROP_SIDE))
    for path in photographs:
        if isinstance(photograph := read_photograph(path, [seen, shown]), DataError):
            yield photograph
            continue
        for warning in photograph.warnings:
            warn(warning)
        if not np.isfinite(shares := attribute(model, photograph.pictures[seen])).all():
            yield DataError(f"{path} has no map, since the score's gradient is not finite there.")
            continue
        if not (shares > 0).any():
            warn(f"No part of {path} raised the score, so its overlay shows nothing.")
        file = overlay_file(photograph.path, out)
        save_arrays(file.with_suffix(".npy"), shares)
        save(overlay(photograph.pictures[shown].pixels, shares), file)
        yield from graded_rows([photograph.path], model.run_on([photograph.pictures[seen]]))


def overlay(pixels: Pixels, shares: Map) -> Pixels:
    """Cyan where the score was raised. The tint carries the picture's detail, so as not to hide the lesion below."""
    raised = cv2.resize(shares, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC).clip(min=0)
    full = max(float(np.quantile(np.abs(shares), _FULL_TINT)), 1e-12)
    opacity = _MOST_OPACITY * (raised / full).clip(max=1)[..., None]
    green = pixels[..., 1].astype(np.float32)
    tint = _COLOUR + _DETAIL_GAIN * (green - cv2.GaussianBlur(green, (0, 0), len(green) / 64))[..., None]
    return np.rint(pixels + opacity * (tint - pixels)).clip(0, 255).astype(np.uint8)
