"""The one image decoder. Every picture that drbench reads passes through it."""

import hashlib
import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from drbench_datasets.errors import DataError
from drbench_datasets.files import atomic

Pixels = NDArray[np.uint8]
"""An RGB picture, [height, width, 3]."""

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_MEGAPIXELS = 200

Image.MAX_IMAGE_PIXELS = MAX_MEGAPIXELS * 1_000_000  # Pillow warns above this, and refuses only above twice as many


def decode(path: Path | io.BytesIO, *, min_side: int | None = None) -> Pixels:
    """Decode the whole file, upright. With `min_side`, a JPEG may come out reduced, but no smaller than that."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_MEGAPIXELS * 1_000_000:
                raise Image.DecompressionBombError
            if min_side:
                image.draft(None, (min_side, min_side))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_as_rgb(image))
    except Image.DecompressionBombError:
        raise DataError(f"{path} has more than {MAX_MEGAPIXELS} megapixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise DataError(f"{path} is not an image. Copy it again from its source.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all three for damaged files
        raise DataError(f"{path} cannot be decoded ({error}). Copy it again from its source.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no defined range")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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
