"""Finds the disc of a fundus photograph, and tells such photographs from other pictures."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from drbench_datasets.cards import CROP_VERSION
from drbench_datasets.images import Pixels, resize

UNCHECKED = 0
"""The crop's version 1 as it was released, which kept the largest region of any picture and blacked out the rest."""

_SEARCH_SIDE = 512
_GLANCE_SIDE = 128
_DARK = 48  # a background up to this level cannot be told from the disc's own shadows
_UNLIT = 28  # in the darkest photograph of DeepDRiD, a tenth of the pixels are above 34
_RIM_TOLERANCE = 1.5  # pixels
# What may lie outside the disc, as shares of its area: burnt-in text and a notch, and the faint glow around it.
_MOST_MARKS, _MOST_GLOW = 0.01, 0.1

Points = NDArray[np.float64]


class _Ellipse(NamedTuple):
    centre: Points
    radius: float
    stretch: Points
    """The factors for x and y that make it a circle of that radius."""
    support: float
    """The share of the rim that lies on it."""


def isolate_disc(pixels: Pixels, version: int = CROP_VERSION, trim: bool = True) -> Pixels | None:
    """Blacks out all but the disc and, with `trim`, cuts the picture down to it.

    Returns None if there is no disc, or if that would remove more than a plain background.
    """
    height, width = pixels.shape[:2]
    shrink = max(1.0, max(height, width) / _SEARCH_SIDE)
    size = (max(1, round(width / shrink)), max(1, round(height / shrink)))
    small = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    background = _background(small)
    if background is None or (outline := _outline(_content(small, background))) is None:
        return None

    def in_source(points: Points) -> NDArray[np.int32]:
        return np.rint((points + 0.5) * (width / size[0], height / size[1]) - 0.5).astype(np.int32)

    keep = visible = np.zeros((height, width), np.uint8)
    cv2.fillConvexPoly(visible, cv2.convexHull(in_source(outline)), 255)
    circle = _fit(outline, size, circle=True)
    ellipse = _fit(outline, size) if version > 1 else None
    # An ellipse must fit far better, since it can also follow the edge of a shadow.
    if ellipse and ellipse.support > 0.2 + (circle.support if circle else 0.2):
        keep, axes = np.zeros_like(visible), 2 * shrink * ellipse.radius / ellipse.stretch
        cv2.ellipse(keep, (in_source(ellipse.centre).tolist(), axes.tolist(), 0), 255, cv2.FILLED)
    elif circle:
        keep = np.zeros_like(visible)
        cv2.circle(keep, in_source(circle.centre).tolist(), round(circle.radius * shrink), 255, cv2.FILLED)
    elif version != UNCHECKED and not _is_rounded(outline, size):
        return None
    if version != UNCHECKED and _is_grey(small) and all(fit.support < 0.5 for fit in (circle, ellipse) if fit):
        return None  # the edge of a limb in a radiograph fits this well by chance
    if background.max() > _DARK:
        keep &= visible
    if version != UNCHECKED and not _is_alone(small, background, cv2.resize(keep, size) > 0):
        return None
    fundus = np.asarray(cv2.bitwise_and(pixels, pixels, mask=keep), np.uint8)
    # Where the disc fades into a dark background, keep what detail there is and remove only the background's level.
    cv2.subtract(fundus, np.append(background, 0), dst=fundus, mask=keep & ~visible)
    left, top, width, height = cv2.boundingRect(keep) if trim else (0, 0, width, height)
    return fundus[top : top + height, left : left + width]


def looks_like_fundus(pixels: Pixels) -> bool:
    """Whether it shows one reddish, rounded region on a plain background. Many copies are squashed or cut."""
    small = resize(pixels, _GLANCE_SIDE)
    background = _background(small)
    if background is None or (outline := _outline(content := _content(small, background))) is None:
        return False
    points = outline.astype(np.int32)
    area, hull = cv2.contourArea(points), cv2.contourArea(cv2.convexHull(points))
    red, green, blue = np.median(small[content > 0], axis=0)
    return bool(0.9 * hull < area < 0.98 * np.ptp(points, axis=0).prod() and red > max(green, 1.2 * blue))


def could_be_fundus(pixels: Pixels) -> bool:
    """Whether it may be a fundus photograph of any kind: in colour or grey, filtered, or cut from inside the disc."""
    small, middle = resize(pixels, 64).astype(np.float32), np.s_[16:48, 16:48]
    (red, green, blue), corners = small[middle].transpose(2, 0, 1), small[::63, ::63]
    is_red = np.mean(red > 1.05 * np.maximum(green, blue)) > 0.65
    light, detail = np.percentile(small.max(axis=2), 90), np.abs(cv2.blur(small, (3, 3)) - cv2.blur(small, (7, 7)))
    if light < _UNLIT or (detail if is_red and light > _DARK else detail[middle]).max() < 3:
        return False  # a lens cap, or stray light
    is_smooth = np.abs(green - cv2.blur(green, (3, 3))).mean() < 0.04 * red.mean()
    is_retinal = red.mean() > 1.3 * green.mean() or corners.mean() < _UNLIT  # unlike a tinted radiograph
    # A radiograph of low contrast comes close to a filtered photograph, but has neither colour nor grey corners.
    limit = 10 if _is_grey(small) and np.median(np.abs(corners - 128)) > 24 else 24
    if (is_red and is_smooth and is_retinal) or _is_filtered(small, limit) or _is_filtered(small[middle], limit):
        return True
    gains = (1, 4) if light < 160 else (1,)  # the rim of a dim picture may need brightening
    return any(isolate_disc(np.minimum(pixels, 255 // gain) * np.uint8(gain)) is not None for gain in gains)


def _is_grey(pixels: Pixels | NDArray[np.float32]) -> bool:
    return bool(np.ptp(pixels[::4, ::4], axis=2).mean() < 1)


def _is_filtered(pixels: NDArray[np.float32], limit: int) -> bool:
    """Whether it is a middle grey with a few lighter and darker marks, which is what Ben Graham's filter leaves."""
    usual, ends = np.median(np.abs(pixels - 128)), np.percentile(pixels - 128, [0.1, 99.9]) * (-1, 1)
    return bool(usual < limit and ends.max() > 5.5 * usual and ends.min() > 2 * usual)


def _background(pixels: Pixels) -> Points | None:
    """Returns the corners' colour if it is a black, grey or white. The median outvotes text in one corner."""
    n = max(1, min(pixels.shape[:2]) // 40)
    corners = np.concatenate([pixels[:n, :n], pixels[:n, -n:], pixels[-n:, :n], pixels[-n:, -n:]])
    colour = np.median(corners.reshape(-1, 3), axis=0)
    return colour if np.ptp(colour) <= 24 else None


def _contrast(pixels: Pixels, background: Points) -> tuple[Pixels, float]:
    """Returns each pixel's difference from the background, and the least difference that counts."""
    red, green, blue = cv2.split(cv2.absdiff(pixels, np.full_like(pixels, background)))
    difference = np.maximum(np.maximum(red, green), blue)
    # High enough to ignore the glow around a bright disc, low enough to keep the rim of a dim one.
    return difference, max(5.0, 0.12 * float(np.percentile(difference[::4, ::4], 90)))


def _content(pixels: Pixels, background: Points) -> Pixels:
    """Returns a mask that is 1 where the picture differs from the background, thin lines aside."""
    difference, threshold = _contrast(pixels, background)
    region = cv2.morphologyEx((difference > threshold).astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    return np.asarray(region, np.uint8)


def _is_alone(pixels: Pixels, background: Points, disc: NDArray[np.bool_]) -> bool:
    """Whether the disc stands out, with only plain background around it."""
    if not disc.any() or (background.max() > _DARK and np.abs(np.median(pixels[disc], axis=0) - background).max() < 32):
        return False  # after Ben Graham's filter, the retina is as grey as the corners
    difference, threshold = _contrast(pixels, background)
    halo = np.ones((3 + max(disc.shape) // 128 * 2,) * 2, np.uint8)  # the rim is blurred, and a JPEG rings around it
    outside = difference[cv2.dilate(disc.astype(np.uint8), halo) == 0]
    marks, glow = (np.count_nonzero(outside > level) / disc.sum() for level in (threshold, max(5, threshold / 2)))
    return bool(marks <= _MOST_MARKS and glow <= _MOST_GLOW)


def _outline(region: Pixels) -> Points | None:
    """Returns the boundary of the largest part of the region, as (x, y) points."""
    contours, _ = cv2.findContours(region, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    largest = max(contours, key=cv2.contourArea, default=None)
    if largest is None or cv2.contourArea(largest) < 0.02 * region.size:
        return None
    return largest.reshape(-1, 2).astype(np.float64)


def _is_rounded(outline: Points, size: tuple[int, int]) -> bool:
    """Whether nearly all of the outline is close to an ellipse, as when a glow on one side blurs the rim."""
    loose = _fit(outline, size, tolerance=0.012 * max(size))
    return loose is not None and loose.support > 0.8


def _fit(
    outline: Points, size: tuple[int, int], circle: bool = False, tolerance: float = _RIM_TOLERANCE
) -> _Ellipse | None:
    """Fits the ellipse that most of the outline lies on, ignoring the frame's edge, notches and shadows (RANSAC)."""
    rim = outline[((outline > 0) & (outline < np.subtract(size, 1))).all(axis=1)]
    if len(rim) < 32:
        return None
    drawn = np.random.RandomState(0).randint(len(rim), size=(96, 3 if circle else 4))
    centres, radii, stretches = _ellipses_through(rim[drawn], circle)
    offsets = (rim[:: 1 + len(rim) // 256] - centres[:, None]) * stretches[:, None]
    support = (np.abs(np.linalg.norm(offsets, axis=2) - radii[:, None]) < tolerance).sum(axis=1)
    best = np.argmax(np.where(radii < max(size), support, 0))  # a straight edge is a circle of endless radius
    centre, radius, stretch = centres[best], radii[best], stretches[best]
    for _ in range(2):
        on_rim = np.abs(np.linalg.norm((rim - centre) * stretch, axis=1) - radius) < tolerance
        if on_rim.mean() < 0.3:
            return None
        (centre,), (radius,), (stretch,) = _ellipses_through(rim[on_rim][None], circle)
    cut_off = np.linalg.norm((outline - centre) * stretch, axis=1) > 1.02 * radius + tolerance
    return None if cut_off.mean() > 0.1 else _Ellipse(centre, float(radius), stretch, on_rim.mean())


def _ellipses_through(points: Points, circle: bool) -> tuple[Points, Points, Points]:
    """Fits an upright ellipse to each set in [sets, points, 2] by least squares. Returns centres, radii, stretches."""
    terms = [2 * points, np.ones_like(points[..., :1]), *([] if circle else [-(points[..., 1:] ** 2)])]
    solution = (np.linalg.pinv(np.concatenate(terms, axis=2)) @ (points**2).sum(axis=2, keepdims=True))[..., 0]
    weights = (1 + solution[:, 3:].sum(axis=1, keepdims=True) * (0, 1)).clip(0.25, 4)  # of x² and y²
    centres = solution[:, :2] / weights
    return centres, np.sqrt(np.maximum(solution[:, 2] + (weights * centres**2).sum(axis=1), 0)), np.sqrt(weights)
