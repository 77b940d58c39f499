"""GDRBench's crop (mask to the fundus disc, crop to it, pad to a square and resize), and the steps that use it."""

import hashlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from drbench_datasets.cards import CROP_SIDE, CROP_VERSION, Card
from drbench_datasets.files import sha256_of, write_bytes
from drbench_datasets.fundus import UNCHECKED, isolate_disc
from drbench_datasets.images import FULL_DEPTH, Pixels, decode, encode, is_blank, is_rescaled, own_depth, resize, save
from drbench_datasets.root import Root

_DECODE_SIDE = 640  # a reduced JPEG with this short side nearly always holds a disc of CROP_SIDE or more

_COLUMNS, _ROWS = 4, 6
_THUMBNAIL, _CAPTION, _GAP = 180, 20, 12
_SHEET_COLOUR = "#56606b"  # unlike both black and white backgrounds


@dataclass(frozen=True)
class Crop:
    pixels: Pixels
    found_disc: bool
    """Without a disc, the picture was kept whole."""
    source_side: int
    source: Pixels


def crop_file(path: Path, *, enlarge: bool = True, bit_depth: int = FULL_DEPTH, version: int = CROP_VERSION) -> Crop:
    crop = crop_fundus(decode(path, min_side=_DECODE_SIDE, bit_depth=bit_depth), enlarge=enlarge, version=version)
    if crop.source_side < CROP_SIDE and min(crop.source.shape[:2]) >= _DECODE_SIDE:  # perhaps reduced too far
        return crop_fundus(decode(path, bit_depth=bit_depth), enlarge=enlarge, version=version)
    return crop


def crop_fundus(pixels: Pixels, *, enlarge: bool = True, version: int = CROP_VERSION) -> Crop:
    isolated = isolate_disc(pixels, version)
    fundus = pixels if isolated is None else isolated
    height, width = fundus.shape[:2]
    side = max(width, height)
    square = np.zeros((side, side, 3), np.uint8)
    left, top = (side - width) // 2, (side - height) // 2
    square[top : top + height, left : left + width] = fundus
    return Crop(resize(square, CROP_SIDE if enlarge else min(side, CROP_SIDE)), isolated is not None, side, pixels)


def green_clahe(pixels: Pixels) -> Pixels:
    """Applies the stage-aware paper's steps. It gives no values, so the filter's size and CLAHE's are ours."""
    fundus = isolate_disc(pixels, UNCHECKED, trim=False)  # the ids of its runs stand for this version
    green = cv2.medianBlur(np.ascontiguousarray((pixels if fundus is None else fundus)[..., 1]), 3)
    return np.dstack([cv2.createCLAHE(clipLimit=2, tileGridSize=(8, 8)).apply(green)] * 3)


PREPROCESSORS: dict[str, Callable[[Pixels], Pixels]] = {"none": lambda pixels: pixels, "green-clahe": green_clahe}


def network_input(pixels: Pixels, preprocess: str, size: int) -> Pixels:
    """Applies the steps that `--set preprocess=` names, and resizes the result."""
    return resize(PREPROCESSORS[preprocess](pixels), size)


def as_prepared(
    path: Path, preparation: str, suffixes: Sequence[str], bit_depth: int = FULL_DEPTH, version: int = CROP_VERSION
) -> tuple[Pixels, Pixels, str]:
    """Returns a new photograph's own pixels, and the pixels and SHA-256 that it would have in such a dataset."""
    if preparation == "uncropped":
        pixels = decode(path, bit_depth=bit_depth)
        digest = hashlib.sha256(encode(pixels, ".png")).hexdigest() if is_rescaled(path, bit_depth) else sha256_of(path)
        return pixels, pixels, digest
    crop = crop_file(path, enlarge=preparation != "unenlarged", bit_depth=bit_depth, version=version)
    # Training images were saved after the crop, and a JPEG's losses can tip a grade.
    saved = encode(crop.pixels, path.suffix if path.suffix.lower() in suffixes else suffixes[0])
    return crop.source, decode(io.BytesIO(saved)), hashlib.sha256(saved).hexdigest()


@dataclass(frozen=True, slots=True)
class StoredImage:
    source: Path
    result: Path
    preparation: str
    """What was done to it, in the words of `Card.preparation`."""
    blank: bool
    lacks_disc: bool = False


def store_image(
    source: Path, target: Path, preparation: str, bit_depth: int = FULL_DEPTH
) -> tuple[Pixels, StoredImage]:
    """Writes an image into a dataset with that preparation. Returns its pixels before compression, and a record."""
    bit_depth = own_depth(source, bit_depth)
    if preparation != "uncropped":
        crop = crop_file(source, enlarge=preparation != "unenlarged", bit_depth=bit_depth)
        save(crop.pixels, target)
        if not preparation and crop.source_side < 0.8 * CROP_SIDE:
            preparation = "enlarged"
        return crop.pixels, StoredImage(source, target, preparation, is_blank(crop.source), not crop.found_disc)
    pixels = decode(source, bit_depth=bit_depth)
    if is_rescaled(source, bit_depth):
        save(pixels, target)
    else:
        write_bytes(target, source.read_bytes(), durable=False)
    return pixels, StoredImage(source, target, preparation, is_blank(pixels))


def write_contact_sheet(crops: Sequence[StoredImage], root: Root, card: Card) -> str:
    """Draws a sample before and after the crop, and returns a note. Those kept whole take up to the first half."""
    whole = [crop for crop in crops if crop.lacks_disc]
    first = whole[: _COLUMNS * _ROWS // 2]
    others = [crop for crop in crops if crop not in first]
    spread = np.linspace(0, len(others), min(len(others), _COLUMNS * _ROWS - len(first)), endpoint=False)
    shown = first + [others[int(index)] for index in spread]
    width, height = 2 * _THUMBNAIL + 2 * _GAP, _THUMBNAIL + _CAPTION + _GAP
    sheet = Image.new("RGB", (_COLUMNS * width + _GAP, -(-len(shown) // _COLUMNS) * height + _GAP), _SHEET_COLOUR)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for index, crop in enumerate(shown):
        left, top = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        for offset, file in ((0, crop.source), (_THUMBNAIL + 4, crop.result)):
            picture = Image.fromarray(decode(file, min_side=_THUMBNAIL, bit_depth=card.bit_depth))
            sheet.paste(ImageOps.pad(picture, (_THUMBNAIL, _THUMBNAIL), color=_SHEET_COLOUR), (left + offset, top))
        caption = crop.source.name[-32:] + (": kept whole" if crop.lacks_disc else "")
        draw.text((left, top + _THUMBNAIL + 3), caption, "yellow" if crop.lacks_disc else "white", font)
    path = root.path / "contact-sheets" / f"{card.name}.jpg"
    save(np.asarray(sheet), path)
    counted = f"{len(whole):,} of {len(crops):,} images show no disc on a plain background, and are kept whole. "
    return f"{counted if whole else ''}{path} shows a sample before and after."
