"""How many copies are found among the real images in the given folders, and how the search scales.

Run it with `PYTHONPATH=tests python -P tests/benchmarks/copies.py FOLDER...`. Without a folder, it only times.
"""

import base64
import io
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from drbench_datasets import copies
from drbench_datasets.crop import crop_fundus
from drbench_datasets.fundus import looks_like_fundus
from drbench_datasets.images import IMAGE_SUFFIXES, decode, files_under

SAMPLE = 100
RNG, SMOOTH = np.random.default_rng(0), Image.Resampling.BILINEAR
EDITS = {
    "half size": lambda image: image.resize((image.width // 2, image.height // 2), SMOOTH),
    "squashed": lambda image: image.resize((256, 192) if image.width == image.height else (224, 224), SMOOTH),
    "flipped or turned by right angles": lambda image: image.transpose(RNG.integers(7)),
    "turned up to 15°": lambda image: image.rotate(RNG.uniform(-15, 15), SMOOTH),
    "turned by any angle": lambda image: image.rotate(RNG.uniform(0, 360), SMOOTH),
}


def random_fingerprints(count):
    return [base64.b64encode(RNG.bytes(2 * copies._VIEW_BYTES)).decode() for _ in range(count)]


def recall(folder):
    """Each edit's copies are sought apart from the others', so that none is found by way of another copy."""
    paths = [path for path in files_under(folder) if path.suffix.lower() in IMAGE_SUFFIXES]
    sample = paths[:: len(paths) // SAMPLE][:SAMPLE]
    is_fundus = np.mean([looks_like_fundus(decode(path)) for path in sample]) > 0.5

    def fingerprint(file):
        return copies.fingerprint(crop_fundus(decode(file), enlarge=False).pixels if is_fundus else decode(file))

    def edited(path, edit):
        edit(Image.fromarray(decode(path))).save(file := io.BytesIO(), "JPEG", quality=70)
        return fingerprint(file)

    own = {path: fingerprint(path) for path in paths}
    made = {name: [edited(path, edit) for path in sample] for name, edit in EDITS.items()}
    crowd = random_fingerprints(90_000 - len(paths))
    for name, others in [*((name, []) for name in EDITS), ("half size", crowd)]:
        family = copies.families(frozenset([*own.values(), *made[name], *others]))
        found = sum(
            family.get(own[path], path) == family.get(each) for path, each in zip(sample, made[name], strict=True)
        )
        print(f"{folder.name}, among {len(family):,}, {name}: {found} of {SAMPLE}", flush=True)


for folder in sys.argv[1:]:
    recall(Path(folder))
for count in () if sys.argv[1:] else (11_250, 22_500, 45_000, 90_000):
    fingerprints, start = frozenset(random_fingerprints(count)), time.process_time()
    copies.families(fingerprints)
    print(f"{count:,} random fingerprints: {time.process_time() - start:.1f} s of CPU")
