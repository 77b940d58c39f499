"""How fast the crop is, and how `add`, `audit` and caching scale. Run with `make benchmark-data`."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from drbench_datasets.crop import crop_file, crop_fundus
from drbench_datasets.images import decode, resize, save
from drbench_datasets.parallel import on_all_cores
from drbench_datasets.prepare import draw_fundus
from support import BENCH, measure

CACHE_IMAGES = """
from pathlib import Path
from drbench_datasets.dataset import load_dataset
from drbench_datasets.dataset import ImageCache
from drbench_datasets.root import Root
ImageCache(load_dataset(Root(Path("data")), "many", Path("cache")), 224, "none", 1, Path("cache")).open()
"""


def crop_speed(folder, photograph=None):
    if photograph is None:
        disc = resize(draw_fundus(3, np.random.default_rng(0)), 3400)[276:-276]
        save(np.pad(disc, ((0, 0), (444, 444), (0, 0))), photograph := folder / "full-size.jpg")
    rates = {}
    for name, crop in {"drbench": crop_file, "full decoding": lambda path: crop_fundus(decode(path))}.items():
        started = time.perf_counter()
        list(on_all_cores(lambda n, crop=crop: save(crop(photograph).pixels, folder / f"{n}.jpg"), range(100)))
        rates[name] = 100 / (time.perf_counter() - started)
    print(f"crop: {rates['drbench']:.1f} images/s, {rates['drbench'] / rates['full decoding']:.1f} times full decoding")


def costs(count, folder):
    templates = [draw_fundus(grade, np.random.default_rng(grade)) for grade in range(5)]

    def write(index):
        pixels = templates[index % 5].copy()
        pixels[56:72, 56:72] = np.random.default_rng(index).integers(256, size=(16, 16, 3))
        save(pixels, folder / f"photos/{index}.jpg")

    list(on_all_cores(write, range(count)))
    (folder / "labels.csv").write_text(
        "image,grade,patient\n" + "".join(f"{n},{n % 5},{n // 2}\n" for n in range(count))
    )
    commands = {
        "add": [BENCH, "data", "add", "many", "--labels", "labels.csv", "--images", "photos"],
        "audit": [BENCH, "data", "audit", "many"],
        "caching": [sys.executable, "-P", "-c", CACHE_IMAGES],
    }
    return {step: measure(command, folder) for step, command in commands.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        crop_speed(Path(scratch), *map(Path, sys.argv[1:]))
        few, many = (costs(count, Path(scratch, str(count))) for count in (5_000, 50_000))
    for step, (seconds, memory) in many.items():
        ratio = seconds / few[step][0]
        print(f"{step}: {few[step][0]:.1f} s for 5,000, {seconds:.1f} s for 50,000, ratio {ratio:.1f}, {memory:.0f} MB")
