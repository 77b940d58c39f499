"""The one image decoder. Every picture that drbench reads passes through it."""

import hashlib
import io
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from drbench_datasets.errors import DataError
from drbench_datasets.files import atomic
from drbench_datasets.image_formats import unread_problem

Pixels = NDArray[np.uint8]
"""An RGB picture, [height, width, 3]."""

FULL_DEPTH = 16
MAX_MEGAPIXELS = 200

_DAMAGE = (OSError, SyntaxError, ValueError)  # Pillow raises all three for damaged files

Image.MAX_IMAGE_PIXELS = MAX_MEGAPIXELS * 1_000_000  # Pillow warns above this, and refuses only above twice as many


def decode(path: Path | io.BytesIO, *, min_side: int | None = None, bit_depth: int = FULL_DEPTH) -> Pixels:
    """Decode the whole file, upright. With `min_side`, a JPEG may come out reduced, but no smaller than that.

    `bit_depth` is the number of bits that a 16-bit file uses. It leaves 8-bit files alone.
    """
    try:
        with Image.open(path) as image:
            _require_bounded(image)
            if min_side:
                image.draft(None, (min_side, min_side))
            rescales = bit_depth < FULL_DEPTH and _has_16_bits(image)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_as_rgb(_in_8_bits(_values(image, path), bit_depth) if rescales else image))
    except Image.DecompressionBombError:
        raise DataError(f"{path} has more than {MAX_MEGAPIXELS} megapixels. Scale it down.") from None
    except UnidentifiedImageError:
        problem = unread_problem(path) if isinstance(path, Path) else None
        raise DataError(problem or f"{path} is not an image. Copy it again from its source.") from None
    except _DAMAGE as error:
        raise DataError(f"{path} cannot be decoded ({error}). Copy it again from its source.") from None


def brightest_value(path: Path) -> int | None:
    """Of a 16-bit file. None for any other, and for one that `decode` will refuse."""
    with suppress(Image.DecompressionBombError, *_DAMAGE), Image.open(path) as image:
        if _has_16_bits(image):
            _require_bounded(image)
            image.load()
            return int(_values(image, path).max())
    return None


def is_rescaled(path: Path, bit_depth: int) -> bool:
    """Whether `decode` rescales this file to that depth."""
    if bit_depth < FULL_DEPTH:
        with suppress(Image.DecompressionBombError, *_DAMAGE), Image.open(path) as image:
            return _has_16_bits(image)
    return False


def _require_bounded(image: Image.Image) -> None:
    if image.width * image.height > MAX_MEGAPIXELS * 1_000_000:
        raise Image.DecompressionBombError


def _has_16_bits(image: ImageFile.ImageFile) -> bool:
    """Before it is loaded: Pillow keeps only the high byte of colours, and then forgets that there were two."""
    return image.mode.startswith("I") or (image.format in ("PNG", "TIFF") and ";16" in str(image.tile[:1]))


def _values(image: Image.Image, path: Path | io.BytesIO) -> NDArray[np.integer]:
    """All 16 bits of a loaded image."""
    if image.mode.startswith("I"):
        return np.asarray(image).clip(0, 65535)
    content = path.getvalue() if isinstance(path, io.BytesIO) else path.read_bytes()
    colours = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if colours is None:
        raise ValueError("its 16-bit colours are in an unknown layout")
    return np.asarray(colours[..., ::-1], np.uint16)


def _in_8_bits(values: NDArray[np.integer], bit_depth: int) -> Image.Image:
    return Image.fromarray((values >> (bit_depth - 8)).clip(0, 255).astype(np.uint8))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no defined range")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        image = _in_8_bits(np.asarray(image), FULL_DEPTH)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def is_blank(pixels: Pixels) -> bool:
    """One flat colour, give or take a sensor's noise."""
    step = 1 + min(pixels.shape[:2]) // 64
    return bool(pixels[::step, ::step].std(axis=(0, 1)).max() < 2)


def pixel_digest(pixels: Pixels) -> str:
    """Equal for identical pictures, whatever their files' format or metadata."""
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:32]


def resize(pixels: Pixels, side: int) -> Pixels:
    """The recipe's antialiased bilinear resize to a square."""
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR))


def save(pixels: Pixels, path: Path) -> None:
    """Write in the format that the suffix names."""
    with atomic(path, durable=False) as scratch:
        scratch.write_bytes(encode(pixels, path.suffix))


def encode(pixels: Pixels, suffix: str) -> bytes:
    """A JPEG keeps its full colour resolution."""
    buffer, kind = io.BytesIO(), Image.registered_extensions()[suffix.lower()]
    Image.fromarray(pixels).save(buffer, kind, quality=95, subsampling=0, compress_level=1)
    return buffer.getvalue()
