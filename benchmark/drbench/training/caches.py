"""A run's two caches, of decoded images and of the frozen layers' output, and the batches that are read from them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drbench.core.backbones import IMAGENET
from drbench.core.spec import Recipe
from drbench.training.backbones import Backbone, Hidden
from drbench.training.device import Compute, is_out_of_memory
from drbench_datasets.caches import Array, ArrayCache, Column
from drbench_datasets.dataset import ImageCache
from drbench_datasets.parallel import Progress, silent

Indices = NDArray[np.int64]
Flips = NDArray[np.bool_]
Views = Flips | Indices
"""0 is the image as it is. The others' bits stand for a flip left to right, one top to bottom, and a transpose."""

DIHEDRAL_VIEWS = 8

CHUNK_ROWS = {"cpu": 8, "cuda": 128}  # a CPU is fastest while a batch stays in its own cache
_RESIDENT_SHARE = 0.4  # of a GPU's free memory; the rest is for training

_UPLOAD_BYTES = 256 << 20
_PREFETCHED_BATCHES = 2
_TURNS: list[Callable[[Tensor], Tensor]] = [lambda x: x.flip(2), lambda x: x.flip(1), lambda x: x.transpose(1, 2)]


class Stacked:
    """The caches of several datasets, read as one array without being copied.

    Each part has all its images in the first view, then all in the second, and so on. So has the whole.
    """

    def __init__(self, parts: Sequence[Array], image_counts: Sequence[int]) -> None:
        self._parts = [np.asarray(part) for part in parts]
        self._starts = np.cumsum([0, *image_counts])
        self.shape = (sum(map(len, parts)), *parts[0].shape[1:])
        self.nbytes = sum(part.nbytes for part in parts)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Array:
        starts = self._starts
        views, images = np.divmod(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows, starts[-1])
        found = np.empty((len(images), *self.shape[1:]), self._parts[0].dtype)
        for part, start, stop in zip(self._parts, starts, starts[1:], strict=False):
            own = (start <= images) & (images < stop)
            found[own] = part[views[own] * (stop - start) + images[own] - start]
        return found


class Rows:
    """Rows of memory maps: kept on a GPU if they fit in `budget` bytes, otherwise read ahead of their use."""

    def __init__(self, arrays: Sequence[Array | Stacked], device: torch.device, budget: int = 0) -> None:
        # np.memmap's own indexing is slow.
        self.arrays = [array if isinstance(array, Stacked) else np.asarray(array) for array in arrays]
        self.device = device
        fits = device.type == "cuda" and sum(array.nbytes for array in arrays) <= budget
        self.resident = [self._upload(array) for array in arrays] if fits else None

    def batches(self, rows: Indices, size: int) -> Iterator[Hidden]:
        if self.resident:
            for batch in to_device(rows, self.device).split(size):
                yield tuple(tensor[batch] for tensor in self.resident)
            return
        batches = np.split(rows, range(size, len(rows), size))
        if self.device.type != "cuda":
            yield from (tuple(as_tensor(array[batch]) for array in self.arrays) for batch in batches)
            return
        with ThreadPoolExecutor(_PREFETCHED_BATCHES) as pool:
            ahead: deque[Future[Hidden]] = deque()
            for index in range(len(batches) + _PREFETCHED_BATCHES):
                if index < len(batches):
                    ahead.append(pool.submit(self._pinned, batches[index]))
                if index >= _PREFETCHED_BATCHES:
                    yield tuple(tensor.to(self.device, non_blocking=True) for tensor in ahead.popleft().result())

    def _pinned(self, rows: Indices) -> Hidden:
        return tuple(as_tensor(array[rows]).pin_memory() for array in self.arrays)

    def _upload(self, array: Array | Stacked) -> Tensor:
        resident = torch.empty(array.shape, dtype=as_tensor(np.array(array[:1])).dtype, device=self.device)
        step = max(1, _UPLOAD_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            resident[start : start + step] = as_tensor(np.array(array[start : start + step]))
        return resident


class ImageFeed:
    """Decoded images, turned and normalised on the device."""

    def __init__(self, rows: Rows, normalisation: Sequence[float] = IMAGENET) -> None:
        self.rows = rows
        self._mean, self._std = (255 * torch.tensor(normalisation, device=rows.device)).chunk(2)

    def batches(self, images: Indices, views: Views, size: int) -> Iterator[Hidden]:
        bits = (views[:, None] >> np.arange(len(_TURNS)) & 1).astype(bool)
        used, chosen = np.flatnonzero(bits.any(axis=0)), to_device(bits, self.rows.device).split(size)
        for (pixels,), batch_bits in zip(self.rows.batches(images, size), chosen, strict=True):
            for bit in used:
                pixels = torch.where(batch_bits[:, bit, None, None, None], _TURNS[bit](pixels), pixels)
            yield (self.normalised(pixels),)

    def normalised(self, pixels: Tensor) -> Tensor:
        """Normalise [B, H, W, 3] into [B, 3, H, W], with the channels still last in memory."""
        return pixels.contiguous().float().sub_(self._mean).div_(self._std).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class PrefixFeed:
    """The frozen part's output: a row for each image in the first view, then in the second, and so on."""

    rows: Rows
    num_images: int

    def batches(self, images: Indices, views: Views, size: int) -> Iterator[Hidden]:
        return self.rows.batches(images + views * self.num_images, size)


Feed = ImageFeed | PrefixFeed


@dataclass(frozen=True)
class Caches:
    """Where a run's decoded images and its frozen layers' output are cached. Nothing is written before `open`."""

    images: Sequence[ImageCache]
    """One for each of the run's datasets, which every protocol shares."""
    prefixes: Sequence[ArrayCache] = ()
    """The frozen layers' output for each of those, if any layer is frozen."""
    normalisation: tuple[float, ...] = IMAGENET
    keeps_images: bool = False
    """Whether training reads the images even where the frozen part's output is cached."""

    def to_write(self) -> list[ArrayCache]:
        """The caches that the run needs, and that are not whole yet."""
        pairs = zip_longest((each.array for each in self.images), self.prefixes)
        needed = (cache for images, prefix in pairs if self._reads_images(prefix) for cache in (images, prefix))
        return [cache for cache in needed if cache and not cache.is_whole()]

    def open(self, backbone: Backbone, compute: Compute, progress: Progress = silent, *, resident: bool = True) -> Feed:
        """Build whatever is missing, with `backbone` on the device. If `resident`, a GPU keeps what fits."""
        if not self.prefixes:
            return self.open_images(compute, progress, resident=resident)
        pairs = zip(self.images, self.prefixes, strict=True)
        columns = zip(*(self._open_prefix(*pair, backbone, compute, progress) for pair in pairs), strict=True)
        return PrefixFeed(place_rows([*map(self._joined, columns)], compute, resident), sum(self._image_counts))

    def open_images(self, compute: Compute, progress: Progress = silent, *, resident: bool = True) -> ImageFeed:
        images = self._joined([each.open(progress) for each in self.images])
        return ImageFeed(place_rows([images], compute, resident), self.normalisation)

    @property
    def _image_counts(self) -> list[int]:
        return [len(each.dataset.samples) for each in self.images]

    def _joined(self, arrays: Sequence[Array]) -> Array | Stacked:
        return Stacked(arrays, self._image_counts) if len(arrays) > 1 else arrays[0]

    def _reads_images(self, prefix: ArrayCache | None) -> bool:
        return self.keeps_images or not (prefix and prefix.is_whole())

    def _open_prefix(
        self, pixels: ImageCache, prefix: ArrayCache, backbone: Backbone, compute: Compute, progress: Progress
    ) -> Sequence[Array]:
        num_images = len(pixels.dataset.samples)
        # A batch's size can change how it is rounded. One must end here, or the results of known ids change.
        border = num_images + len(pixels.dataset.indices("train"))
        source, size = None, CHUNK_ROWS[compute.device.type]
        if self._reads_images(prefix):
            source = ImageFeed(Rows([pixels.open(progress)], compute.device), self.normalisation)

        def fill(rows: range) -> list[Array]:
            nonlocal size
            assert source is not None
            if (cut := border if border in rows[1:] else rows.start + size) in rows:
                halves = fill(range(rows.start, cut)), fill(range(cut, rows.stop))
                return [np.concatenate(parts) for parts in zip(*halves, strict=True)]
            views, images = np.divmod(np.array(rows), num_images)
            try:
                return [*map(as_array, run_frozen(backbone, next(source.batches(images, views, size))[0], compute))]
            except Exception as error:
                if len(rows) == 1 or not is_out_of_memory(error):
                    raise
            size = len(rows) // 2
            torch.cuda.empty_cache()  # outside the handler, whose traceback holds the tensors
            return fill(rows)

        return prefix.open(fill, size, progress)


def cached_views(recipe: Recipe) -> int:
    """Runs that need fewer than the usual two still share that cache."""
    return DIHEDRAL_VIEWS if recipe.augment == "dihedral" else 2


@cache  # tracing the frozen layers takes longer than a fit on their cached output
def hidden_columns(outline: Backbone, image_size: int, dtype: torch.dtype) -> tuple[Column, ...]:
    """The shapes and types that one view of one image takes in the cache of the frozen layers."""
    with torch.no_grad():
        hidden = outline.narrow(outline.run_frozen(torch.zeros(1, 3, image_size, image_size, device="meta")), dtype)
    return tuple(
        Column(tuple(part.shape[1:]), as_array(torch.zeros(1, dtype=part.dtype)).dtype.name) for part in hidden
    )


def hidden_of(backbone: Backbone, images: torch.Tensor, compute: Compute) -> Hidden:
    """What the trained part receives, just as a cache would hold it. A gradient can pass back to the images."""
    with compute.autocast():
        return backbone.narrow(backbone.run_frozen(images), compute.dtype) if backbone.has_frozen_part else (images,)


@torch.no_grad()
def run_frozen(backbone: Backbone, images: torch.Tensor, compute: Compute) -> Hidden:
    """Compute `hidden_of` without a gradient."""
    return hidden_of(backbone, images, compute)


def place_rows(arrays: Sequence[Array | Stacked], compute: Compute, resident: bool) -> Rows:
    """Open arrays for reading in batches. If `resident`, a GPU with enough free memory keeps them."""
    free = torch.cuda.mem_get_info(compute.device)[0] if compute.is_gpu and resident else 0
    return Rows(arrays, compute.device, int(_RESIDENT_SHARE * free))


def as_tensor(array: Array) -> Tensor:
    """Read a cache's array as a tensor. numpy has no bfloat16, so caches hold its bits as uint16."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def as_array(tensor: Tensor) -> Array:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def to_device(array: Array, device: torch.device) -> Tensor:
    """Copy an array to the device without making the host wait for a GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
