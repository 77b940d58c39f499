"""GDRBench's crop (mask to the fundus disc, crop to it, pad to a square and resize), and the steps that use it."""

import hashlib
import io
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from drbench_datasets.cards import Card
from drbench_datasets.files import atomic, sha256_of
from drbench_datasets.images import (
    FULL_DEPTH,
    Pixels,
    Warn,
    brightest_value,
    decode,
    depth_warning,
    encode,
    is_blank,
    is_rescaled,
    no_warnings,
    resize,
    save,
)
from drbench_datasets.root import Root

CROP_SIDE = 512

_DECODE_SIDE = 640  # a reduced JPEG with this short side nearly always holds a disc of CROP_SIDE or more
_SEARCH_SIDE = 512
_GLANCE_SIDE = 128
_DARK = 48  # a background up to this level cannot be told from the disc's own shadows
_RIM_TOLERANCE = 1.5  # pixels
_HALO = np.ones((17, 17), np.uint8)  # a JPEG rings for up to a block of 8 pixels around the rim
_LOST_SHARE = 0.05  # of all that differs from the background; burnt-in text and a notch come to less

_DOUBTS = {
    "no disc found": "no round disc was found, so the crop may have blacked out parts of them",
    "content cut": "the crop cut away content outside the disc",
}

Points = NDArray[np.float64]

_COLUMNS, _ROWS = 4, 6
_THUMBNAIL, _CAPTION, _GAP = 180, 20, 12
_SHEET_COLOUR = "#56606b"  # unlike both black and white backgrounds


@dataclass(frozen=True)
class Crop:
    pixels: Pixels
    found_disc: bool
    """Without a disc, the largest region that differs from the background was kept."""
    source_side: int
    cut_content: bool = False
    was_blank: bool = False

    @property
    def doubt(self) -> str:
        if not self.found_disc:
            return "no disc found"
        return "content cut" if self.cut_content else ""


def crop_file(path: Path, *, enlarge: bool = True, bit_depth: int = FULL_DEPTH) -> Crop:
    crop = crop_fundus(reduced := decode(path, min_side=_DECODE_SIDE, bit_depth=bit_depth), enlarge=enlarge)
    maybe_reduced_too_far = crop.source_side < CROP_SIDE and min(reduced.shape[:2]) >= _DECODE_SIDE
    return crop_fundus(decode(path, bit_depth=bit_depth), enlarge=enlarge) if maybe_reduced_too_far else crop


def crop_fundus(pixels: Pixels, *, enlarge: bool = True) -> Crop:
    fundus, found_disc, cut_content = _isolate_fundus(pixels, trim=True)
    height, width = fundus.shape[:2]
    side = max(width, height)
    square = np.zeros((side, side, 3), np.uint8)
    left, top = (side - width) // 2, (side - height) // 2
    square[top : top + height, left : left + width] = fundus
    resized = resize(square, CROP_SIDE if enlarge else min(side, CROP_SIDE))
    return Crop(resized, found_disc, side, cut_content, was_blank=not found_disc and is_blank(pixels))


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


def _isolate_fundus(pixels: Pixels, trim: bool) -> tuple[Pixels, bool, bool]:
    """Blacks out all but the fundus and, with `trim`, cuts the picture down to it.

    Also returns whether a disc was found, and whether more than a plain background was removed.
    """
    height, width = pixels.shape[:2]
    shrink = max(1.0, max(height, width) / _SEARCH_SIDE)
    size = (max(1, round(width / shrink)), max(1, round(height / shrink)))
    small = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    background = _background(small)
    if background is None or (outline := _outline(content := _content(small, background))) is None:
        return pixels, False, False

    def in_source(points: Points) -> NDArray[np.int32]:
        return np.rint((points + 0.5) * (width / size[0], height / size[1]) - 0.5).astype(np.int32)

    visible = np.zeros((height, width), np.uint8)
    cv2.fillConvexPoly(visible, cv2.convexHull(in_source(outline)), 255)
    keep = visible
    if circle := _fit_circle(outline, size):
        keep = np.zeros_like(visible)
        cv2.circle(keep, in_source(circle[0]).tolist(), round(circle[1] * shrink), 255, cv2.FILLED)
    if background.max() > _DARK:
        keep &= visible
    fundus = np.asarray(cv2.bitwise_and(pixels, pixels, mask=keep), np.uint8)
    # Where the disc fades into a dark background, keep what detail there is and remove only the background's level.
    cv2.subtract(fundus, np.append(background, 0), dst=fundus, mask=keep & ~visible)
    left, top, width, height = cv2.boundingRect(keep) if trim else (0, 0, width, height)
    kept = cv2.dilate(cv2.resize(keep, size, interpolation=cv2.INTER_NEAREST), _HALO)
    lost = content & (kept == 0)
    cut_content = np.count_nonzero(lost) > _LOST_SHARE * np.count_nonzero(content)
    return fundus[top : top + height, left : left + width], circle is not None, bool(cut_content)


def _background(pixels: Pixels) -> Points | None:
    """Returns the corners' colour if it is a black, grey or white. The median outvotes text in one corner."""
    n = max(1, min(pixels.shape[:2]) // 40)
    corners = np.concatenate([pixels[:n, :n], pixels[:n, -n:], pixels[-n:, :n], pixels[-n:, -n:]])
    colour = np.median(corners.reshape(-1, 3), axis=0)
    return colour if np.ptp(colour) <= 24 else None


def _content(pixels: Pixels, background: Points) -> Pixels:
    """Returns a mask that is 1 where the picture differs from the background, thin lines aside."""
    red, green, blue = cv2.split(cv2.absdiff(pixels, np.full_like(pixels, background)))
    difference = np.maximum(np.maximum(red, green), blue)
    # High enough to ignore the glow around a bright disc, low enough to keep the rim of a dim one.
    threshold = max(5.0, 0.12 * float(np.percentile(difference[::4, ::4], 90)))
    region = cv2.morphologyEx((difference > threshold).astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    return np.asarray(region, np.uint8)


def _outline(region: Pixels) -> Points | None:
    """Returns the boundary of the largest part of the region, as (x, y) points."""
    contours, _ = cv2.findContours(region, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    largest = max(contours, key=cv2.contourArea, default=None)
    if largest is None or cv2.contourArea(largest) < 0.02 * region.size:
        return None
    return largest.reshape(-1, 2).astype(np.float64)


def _fit_circle(outline: Points, size: tuple[int, int]) -> tuple[Points, float] | None:
    """Fits the circle that most of the outline lies on, ignoring the frame's edge, notches and shadows (RANSAC)."""
    rim = outline[((outline > 0) & (outline < np.subtract(size, 1))).all(axis=1)]
    if len(rim) < 32:
        return None
    centres, radii = _circles_through(rim[np.random.RandomState(0).randint(len(rim), size=(96, 3))])
    sparse = rim[:: 1 + len(rim) // 256]
    support = (np.abs(np.linalg.norm(sparse - centres[:, None], axis=2) - radii[:, None]) < _RIM_TOLERANCE).sum(axis=1)
    best = np.argmax(np.where(radii < max(size), support, 0))  # a straight edge is a circle of endless radius
    centre, radius = centres[best], radii[best]
    for _ in range(2):
        on_rim = np.abs(np.linalg.norm(rim - centre, axis=1) - radius) < _RIM_TOLERANCE
        if on_rim.mean() < 0.3:
            return None
        (centre,), (radius,) = _circles_through(rim[on_rim][None])
    cut_off = np.linalg.norm(outline - centre, axis=1) > 1.02 * radius + _RIM_TOLERANCE
    return None if cut_off.mean() > 0.1 else (centre, float(radius))


def _circles_through(points: Points) -> tuple[Points, Points]:
    """Fits a circle to each set of points in [sets, points, 2] by least squares. Returns centres and radii."""
    design = np.concatenate([2 * points, np.ones_like(points[..., :1])], axis=2)
    solution = (np.linalg.pinv(design) @ (points**2).sum(axis=2, keepdims=True))[..., 0]
    centres = solution[:, :2]
    return centres, np.sqrt(np.maximum(solution[:, 2] + (centres**2).sum(axis=1), 0))


def green_clahe(pixels: Pixels) -> Pixels:
    """Applies the stage-aware paper's steps. It gives no values, so the filter's size and CLAHE's are ours."""
    fundus, _, _ = _isolate_fundus(pixels, trim=False)
    green = cv2.medianBlur(np.ascontiguousarray(fundus[..., 1]), 3)
    return np.dstack([cv2.createCLAHE(clipLimit=2, tileGridSize=(8, 8)).apply(green)] * 3)


PREPROCESSORS: dict[str, Callable[[Pixels], Pixels]] = {"none": lambda pixels: pixels, "green-clahe": green_clahe}


def network_input(pixels: Pixels, preprocess: str, size: int) -> Pixels:
    """Applies the steps that `--set preprocess=` names, and resizes the result."""
    return resize(PREPROCESSORS[preprocess](pixels), size)


def as_prepared(
    path: Path, preparation: str, suffixes: Sequence[str], bit_depth: int = FULL_DEPTH, warn: Warn = no_warnings
) -> tuple[Pixels, str]:
    """Returns the pixels and SHA-256 that a new photograph would have in a dataset that was prepared this way."""
    if (peak := brightest_value(path)) and (warning := depth_warning(path, peak, bit_depth)):
        warn(warning)
    crop = None
    if preparation == "uncropped":
        pixels = decode(path, bit_depth=bit_depth)
        digest = hashlib.sha256(encode(pixels, ".png")).hexdigest() if is_rescaled(path, bit_depth) else sha256_of(path)
    else:
        crop = crop_file(path, enlarge=preparation != "unenlarged", bit_depth=bit_depth)
        # Training images were saved after the crop, and a JPEG's losses can tip a grade.
        saved = encode(crop.pixels, path.suffix if path.suffix.lower() in suffixes else suffixes[0])
        pixels, digest = decode(io.BytesIO(saved)), hashlib.sha256(saved).hexdigest()
    if is_blank(pixels) or (crop and crop.was_blank):
        warn(f"{path} is blank, so its grade means nothing.")
    elif crop and crop.doubt:
        fault = "has content outside its disc, which the crop cuts away" if crop.found_disc else "shows no fundus disc"
        warn(f"{path} {fault}. --no-crop grades it whole.")
    return pixels, digest


@dataclass(frozen=True, slots=True)
class StoredImage:
    source: Path
    result: Path
    preparation: str
    """What was done to it, in the words of `Card.preparation`."""
    blank: bool
    doubt: str = ""
    """A key of `_DOUBTS`, if the crop may have gone wrong."""


def store_image(
    source: Path, target: Path, preparation: str, bit_depth: int = FULL_DEPTH
) -> tuple[Pixels, StoredImage]:
    """Writes an image into a dataset with that preparation. Returns its pixels before compression, and a record."""
    if preparation != "uncropped":
        crop = crop_file(source, enlarge=preparation != "unenlarged", bit_depth=bit_depth)
        save(crop.pixels, target)
        if not preparation and crop.source_side < 0.8 * CROP_SIDE:
            preparation = "enlarged"
        return crop.pixels, StoredImage(source, target, preparation, crop.was_blank, crop.doubt)
    pixels = decode(source, bit_depth=bit_depth)
    if is_rescaled(source, bit_depth):
        save(pixels, target)
    else:
        with atomic(target, durable=False) as scratch:
            shutil.copyfile(source, scratch)
    return pixels, StoredImage(source, target, preparation, is_blank(pixels))


def write_contact_sheet(crops: Sequence[StoredImage], root: Root, card: Card) -> str:
    """Draws a sample before and after the crop, and returns a note. Doubtful crops take up to the first half."""
    doubtful = [crop for crop in crops if crop.doubt][: _COLUMNS * _ROWS // 2]
    others = [crop for crop in crops if crop not in doubtful]
    spread = np.linspace(0, len(others), min(len(others), _COLUMNS * _ROWS - len(doubtful)), endpoint=False)
    shown = doubtful + [others[int(index)] for index in spread]
    width, height = 2 * _THUMBNAIL + 2 * _GAP, _THUMBNAIL + _CAPTION + _GAP
    sheet = Image.new("RGB", (_COLUMNS * width + _GAP, -(-len(shown) // _COLUMNS) * height + _GAP), _SHEET_COLOUR)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, crop in enumerate(shown):
        left, top = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        for offset, file in ((0, crop.source), (_THUMBNAIL + 4, crop.result)):
            picture = Image.fromarray(decode(file, min_side=_THUMBNAIL, bit_depth=card.bit_depth))
            sheet.paste(ImageOps.pad(picture, (_THUMBNAIL, _THUMBNAIL), color=_SHEET_COLOUR), (left + offset, top))
        caption = crop.source.name[-32:] + (f": {crop.doubt}" if crop.doubt else "")
        draw.text((left, top + _THUMBNAIL + 3), caption, "yellow" if crop.doubt else "white", font)
    path = root.path / "contact-sheets" / f"{card.name}.jpg"
    save(np.asarray(sheet), path)
    return f"{path} shows a sample before and after."


def crop_warnings(crops: Sequence[StoredImage]) -> list[str]:
    return [
        f"In {len(found):,} of {len(crops):,} images, such as {found[0].source}, {fault}. Look at the contact sheet; "
        "--no-crop keeps images whole, and is right for all but fundus photographs."
        for doubt, fault in _DOUBTS.items()
        if (found := [crop for crop in crops if crop.doubt == doubt])
    ]
