"""Finds the pictures that are copies of one another: identical, or resized, saved again, flipped or turned.

All fundus photographs have the same outline and shading, so only finer detail is compared. It is sampled on rings
around the picture's centre, where a turn is a shift and a flip is a reversal. A perceptual hash proposes pairs, and
the detail itself decides.
"""

import base64
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image

from drbench_datasets.caches import Array
from drbench_datasets.cards import Sample
from drbench_datasets.images import Pixels

_RINGS, _ANGLES, _HASH_BYTES = 16, 96, 32
_VIEW_BYTES = _HASH_BYTES + _RINGS * _ANGLES // 4  # two bits for each sample
_TURNS = np.linspace(0, 2 * np.pi, _ANGLES, endpoint=False)
_GRID = 63.5 + np.linspace(10, 56, _RINGS) * np.array([np.cos(_TURNS), np.sin(_TURNS)], np.float32)[..., None]
_FLAT = 0.05  # grey levels; a picture with less detail is a copy only of an identical one

_SORTINGS, _NEIGHBOURS, _HASH_DISTANCE = 96, 8, 76
_LIKELY, _CERTAIN = 0.6, 0.8
_LARGEST_LIKELY_GROUP = 20  # so that no chain of mistakes can swallow a dataset
_FEW = 5


def fingerprint(pixels: Pixels) -> str:
    """Returns the hash and the detail of each view of the picture, as text. It is empty for a flat picture."""
    import imagehash  # a worker reads fingerprints from the cache, and may lack this

    grey, shrink, packed = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), min(1, 256 / max(pixels.shape)), b""
    grey = cv2.resize(grey, [max(1, round(side * shrink)) for side in grey.shape[::-1]], interpolation=cv2.INTER_AREA)
    for frame in _frames(grey):
        view = cv2.warpAffine(grey.astype(np.float32), frame, (128, 128), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        band = cv2.GaussianBlur(view, (0, 0), 1.75) - cv2.GaussianBlur(view, (0, 0), 3.5)
        detail = cv2.remap(band, _GRID[0].astype(np.float32), _GRID[1].astype(np.float32), cv2.INTER_LINEAR)
        detail -= np.median(detail, axis=0)
        if (usual := np.median(abs(detail))) > _FLAT:
            # No turn or flip changes the amplitudes of a ring's harmonics.
            amplitudes = abs(np.fft.rfft(detail.clip(-5 * usual, 5 * usual), axis=0))[1:17]
            picture = Image.fromarray((255 * amplitudes / amplitudes.max()).astype(np.uint8))
            bits = imagehash.phash(picture, hash_size=16, highfreq_factor=1).hash
            packed += np.packbits(bits).tobytes() + np.packbits([detail > 0, abs(detail) > usual]).tobytes()
    return base64.b64encode(packed).decode()


def _frames(grey: Array) -> list[Array]:
    """Returns affine maps from a square of 128 pixels to the middle of the content, whatever margin it has.

    The first undoes a squashing. The second holds where a turn has cut off corners, and is omitted if it is the same.
    """
    content = (grey > max(4, 0.12 * np.percentile(grey[::4, ::4], 90))).astype(np.uint8)
    outline = max(cv2.findContours(content, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len, default=None)
    if outline is None or (moments := cv2.moments(hull := cv2.convexHull(outline)))["m00"] < 1000:
        return []
    centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    spreads, axes = np.linalg.eigh([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
    centre, radius = cv2.minEnclosingCircle(hull)
    if np.mean(np.linalg.norm(outline[:, 0] - centre, axis=1) > 0.98 * radius - 1) < 0.25:  # it is no part of a disc
        centre, radius = centroid.tolist(), cv2.pointPolygonTest(hull, centroid.tolist(), measureDist=True)
    shapes = [(2 * axes * np.sqrt(spreads / moments["m00"]) @ axes.T, centroid), (radius * np.eye(2), centre)]
    frames = [np.c_[shape * 0.88 / 64, middle - shape.sum(axis=1) * 0.88 * 63.5 / 64] for shape, middle in shapes]
    return frames[: 1 if np.ptp([np.c_[each] for each in shapes], axis=0).max() <= 0.01 * radius else 2]


def originals(images: Sequence[Sample]) -> list[int]:
    """Gives each image the index of the first among its copies, which may be its own."""
    family, first = families(frozenset(image.fingerprint for image in images)), dict[str, int]()
    for commonest, count in Counter(family.get(each.fingerprint) for each in images).most_common(1):
        # Most of a dataset, with several grades, is no one photograph. Such pictures are merely alike, as drawings are.
        grades = {each.grade for each in images if family.get(each.fingerprint) == commonest}
        if count > max(len(images) / 2, _FEW) and len(grades) > 2:
            family = {own: root for own, root in family.items() if root != commonest}
    return [first.setdefault(family.get(each.fingerprint, each.pixel_digest), n) for n, each in enumerate(images)]


@lru_cache(maxsize=32)
def families(fingerprints: frozenset[str]) -> dict[str, str]:
    """Maps each fingerprint to the one that stands for all of its copies. An empty one has none."""
    from scipy.cluster.hierarchy import DisjointSet  # a slow import, which most commands need not pay

    packed = {each: base64.b64decode(each) for each in sorted(fingerprints) if each}
    owners = [each for each, content in packed.items() for _ in range(len(content) // _VIEW_BYTES)]
    views = np.frombuffer(b"".join(packed.values()), np.uint8).reshape(-1, _VIEW_BYTES)
    pairs, joined = _candidates(views[:, :_HASH_BYTES]), DisjointSet(packed)
    chunks = np.array_split(pairs, 1 + len(pairs) // 256)
    likeness = np.concatenate([_likeness(views[chunk, _HASH_BYTES:]) for chunk in chunks])
    for index in np.argsort(-likeness, kind="stable")[: np.count_nonzero(likeness > _LIKELY)]:
        pair = [owners[view] for view in pairs[index]]
        if likeness[index] > _CERTAIN or sum(map(joined.subset_size, pair)) <= _LARGEST_LIKELY_GROUP:
            joined.merge(*pair)
    return {each: joined[each] for each in packed}


def _candidates(hashes: Array) -> Array:
    """Returns the pairs of near hashes that are neighbours when sorted by some random bits, in about linear time."""
    bits, words, found = np.unpackbits(hashes, axis=1), hashes.copy().view(np.uint64).T, []
    for chosen in np.random.RandomState(0).randint(8 * _HASH_BYTES, size=(_SORTINGS, 32)):
        order = np.packbits(bits.take(chosen, axis=1)).view(">u4").argsort(kind="stable")
        ordered = words.take(order, axis=1)
        for step in range(1, _NEIGHBOURS + 1):
            distances = np.bitwise_count(ordered[:, step:] ^ ordered[:, :-step]).sum(axis=0, dtype=np.int16)
            near = distances <= _HASH_DISTANCE
            found.append(np.sort([order[:-step][near], order[step:][near]], axis=0))
    return np.unique(np.hstack(found).T, axis=0)


def _likeness(pairs: Array) -> Array:
    """Scores pairs of packed details, from 0 for strangers to 1 for the same picture.

    Two knees or two drawn shapes correlate because of their common form, but about as well if one is flipped. So
    the score is how much of the way to a perfect match the better side gains on the other, each at its best turn.
    """
    is_bright, is_strong = np.moveaxis(np.unpackbits(pairs, axis=2).reshape(-1, 2, 2, _ANGLES, _RINGS), 2, 0)
    levels = (2 * is_bright.astype(np.float32) - 1) * (1 + 2 * is_strong) / np.float32(np.sqrt(5 * _ANGLES * _RINGS))
    one, other = np.moveaxis(np.fft.rfft(levels, axis=2), 1, 0)
    spectra = [(one * side).sum(axis=2) for side in (other, other.conj())]
    worse, better = np.sort(2 * np.fft.irfft(spectra, 2 * _ANGLES).max(axis=2), axis=0)
    return np.asarray((better - worse) / np.maximum(1 - worse, 0.4))
