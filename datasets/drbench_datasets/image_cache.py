"""A dataset decoded, preprocessed and resized once, into one uint8 array."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from drbench_datasets.array_cache import Array, ArrayCache, Column
from drbench_datasets.dataset import Dataset, Sample
from drbench_datasets.files import digest_of
from drbench_datasets.images import Pixels, decode
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.preprocess import network_input

_CHUNK_BYTES = 32 << 20


@dataclass(frozen=True)
class ImageCache:
    dataset: Dataset
    size: int
    preprocess: str
    pipeline_version: int
    cache: Path

    @property
    def key(self) -> str:
        return digest_of([self.dataset.digest, self.size, self.preprocess, self.pipeline_version])[:16]

    @property
    def array(self) -> ArrayCache:
        title = f"{self.dataset.card.title} images at {self.size} px"
        if self.preprocess != "none":
            title += f" with {self.preprocess}"
        column = Column((self.size, self.size, 3), "uint8")
        return ArrayCache(self.cache / "images" / self.key, title, len(self.dataset.samples), (column,))

    def open(self, progress: Progress = silent) -> Array:
        """[images, size, size, 3], in the dataset's order."""

        def compute(rows: range) -> list[Array]:
            return [np.stack(list(on_all_cores(self._load, self.dataset.samples[rows.start : rows.stop])))]

        array = self.array
        return array.open(compute, max(8, _CHUNK_BYTES // array.columns[0].nbytes), progress)[0]

    def _load(self, sample: Sample) -> Pixels:
        return network_input(decode(sample.path), self.preprocess, self.size)
