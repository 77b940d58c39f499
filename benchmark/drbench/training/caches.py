"""The two caches of a run: decoded images, and the frozen part's output for both views of each."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from drbench.backbones import BackboneCard
from drbench.spec import PIPELINE_VERSION, Recipe
from drbench.training.backbones import Backbone, Hidden
from drbench.training.device import Compute
from drbench.training.feed import Feed, ImageFeed, PrefixFeed, Rows, as_array
from drbench_datasets.array_cache import Array, ArrayCache, Column
from drbench_datasets.dataset import Dataset
from drbench_datasets.files import digest_of
from drbench_datasets.image_cache import ImageCache
from drbench_datasets.parallel import Progress, silent

_CHUNK_ROWS = {"cpu": 8, "cuda": 128}  # a CPU is fastest while a batch stays in its own cache
_RESIDENT_SHARE = 0.4  # of a GPU's free memory; the rest is for training


def hidden_columns(outline: Backbone, image_size: int, dtype: torch.dtype) -> tuple[Column, ...]:
    """What one view takes in the prefix cache."""
    with torch.no_grad():
        hidden = _narrow(outline.run_frozen(torch.zeros(1, 3, image_size, image_size, device="meta")), dtype)
    return tuple(
        Column(tuple(part.shape[1:]), as_array(torch.zeros(1, dtype=part.dtype)).dtype.name) for part in hidden
    )


def _narrow(hidden: Hidden, dtype: torch.dtype) -> Hidden:
    """The first part is the bulk, and is kept in the run's number type; statistics stay in float32."""
    return hidden[0].to(dtype), *hidden[1:]


@dataclass(frozen=True)
class Caches:
    images: ImageCache
    prefix: ArrayCache | None

    @classmethod
    def plan(
        cls,
        dataset: Dataset,
        card: BackboneCard,
        weights_digest: str,
        recipe: Recipe,
        outline: Backbone,
        dtype: torch.dtype,
        folder: Path,
    ) -> "Caches":
        images = ImageCache(dataset, recipe.image_size, recipe.preprocess, PIPELINE_VERSION, folder)
        if not outline.has_frozen_part:
            return cls(images, None)
        network = [card.architecture, card.options, card.layout, card.norm_epsilon, weights_digest]
        key = digest_of([images.key, network, outline.hidden_kind, str(dtype)])[:16]
        prefix = ArrayCache(
            folder / "prefixes" / key,
            f"the frozen layers of {card.name} on {dataset.card.title}",
            len(dataset.samples) + len(dataset.indices("train")),
            hidden_columns(outline, recipe.image_size, dtype),
        )
        return cls(images, prefix)

    def to_write(self) -> list[ArrayCache]:
        if self.prefix and self.prefix.is_whole():
            return []
        return [cache for cache in (self.images.array, self.prefix) if cache and not cache.is_whole()]

    def open(self, backbone: Backbone, compute: Compute, progress: Progress = silent) -> Feed:
        """Build whatever is missing, with `backbone` on the device."""
        if self.prefix is None:
            return ImageFeed(_rows([self.images.open(progress)], compute))
        num_images = len(self.images.dataset.samples)
        source = ImageFeed(Rows([self.images.open(progress)], compute.device)) if self.to_write() else None

        @torch.no_grad()
        def run_frozen(rows: range) -> list[Array]:
            assert source is not None
            flips, images = np.divmod(np.array(rows), num_images)
            [(batch,)] = source.batches(images, flips.astype(bool), len(rows))
            return [as_array(part) for part in _narrow(backbone.run_frozen(batch), compute.dtype)]

        with compute.autocast():
            arrays = self.prefix.open(run_frozen, _CHUNK_ROWS[compute.device.type], progress)
        return PrefixFeed(_rows(list(arrays), compute), num_images)


def _rows(arrays: list[Array], compute: Compute) -> Rows:
    free = torch.cuda.mem_get_info(compute.device)[0] if compute.is_gpu else 0
    return Rows(arrays, compute.device, int(_RESIDENT_SHARE * free))
