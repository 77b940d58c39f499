"""Moves batches from the caches to the device."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from drbench.training.backbones import Hidden
from drbench_datasets.array_cache import Array

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Indices = NDArray[np.int64]
Flips = NDArray[np.bool_]

_UPLOAD_BYTES = 256 << 20
_PREFETCHED_BATCHES = 2


def as_tensor(array: Array) -> Tensor:
    """numpy has no bfloat16, so caches hold its bits as uint16."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def as_array(tensor: Tensor) -> Array:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def to_device(array: Array, device: torch.device) -> Tensor:
    """Without making the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Rows:
    """Rows of memory maps: kept on a GPU if they fit in `budget` bytes, otherwise read ahead of their use."""

    def __init__(self, arrays: Sequence[Array], device: torch.device, budget: int = 0) -> None:
        self.arrays = [np.asarray(array) for array in arrays]  # np.memmap's own indexing is slow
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

    def _upload(self, array: Array) -> Tensor:
        resident = torch.empty(array.shape, dtype=as_tensor(np.array(array[:1])).dtype, device=self.device)
        step = max(1, _UPLOAD_BYTES // array[0].nbytes)
        for start in range(0, len(array), step):
            resident[start : start + step] = as_tensor(np.array(array[start : start + step]))
        return resident


class ImageFeed:
    """Decoded images, flipped and normalised on the device."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._mean = 255 * torch.tensor(IMAGENET_MEAN, device=rows.device)
        self._std = 255 * torch.tensor(IMAGENET_STD, device=rows.device)

    def batches(self, images: Indices, flips: Flips, size: int) -> Iterator[Hidden]:
        flipped = to_device(flips, self.rows.device).view(-1, 1, 1, 1).split(size)
        for (pixels,), flip in zip(self.rows.batches(images, size), flipped, strict=True):
            pixels = torch.where(flip, pixels.flip(2), pixels)
            yield (pixels.float().sub_(self._mean).div_(self._std).permute(0, 3, 1, 2),)


@dataclass(frozen=True)
class PrefixFeed:
    """The frozen part's output: a row for each image, and then one for each image flipped."""

    rows: Rows
    num_images: int

    def batches(self, images: Indices, flips: Flips, size: int) -> Iterator[Hidden]:
        return self.rows.batches(images + flips * self.num_images, size)


Feed = ImageFeed | PrefixFeed
