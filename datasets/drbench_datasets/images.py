"""Finds, decodes and writes image files. Every picture that drbench reads passes through `decode`."""

import hashlib
import io
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PureWindowsPath

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from drbench_datasets.errors import DataError
from drbench_datasets.files import fold, sha256_of, write_bytes
from drbench_datasets.parallel import Progress, on_all_cores, silent

Pixels = NDArray[np.uint8]
"""An RGB picture, [height, width, 3]."""

FULL_DEPTH = 16
MAX_MEGAPIXELS = 200
_DIM_BITS = 3  # a picture that leaves this many bits unused has at most 32 levels of 256

_DAMAGE = (OSError, SyntaxError, TypeError, ValueError)  # Pillow raises all of these for damaged files

Image.MAX_IMAGE_PIXELS = MAX_MEGAPIXELS * 1_000_000 // 2  # Pillow warns above this, and refuses above twice as many
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of malformed EXIF tags, which leave the pixels whole

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"})
UNREAD_FORMATS = {
    **dict.fromkeys([".dcm", ".dicom", ".dic", ".ima"], "DICOM"),
    **dict.fromkeys([".heic", ".heif", ".hif"], "HEIC"),
    **dict.fromkeys([".jp2", ".j2k", ".jpx"], "JPEG 2000"),
    **dict.fromkeys([".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"], "camera raw"),
    **dict.fromkeys([".nii", ".nii.gz"], "NIfTI"),
    **dict.fromkeys([".pbm", ".pgm", ".pnm"], "Netpbm"),
    **{f".{name}": name.upper() for name in ("avif", "e2e", "exr", "gif", "jfif", "jpe", "jxl", "mha", "nrrd", "psd")},
}

_LFS_POINTER = "Git LFS pointer"
_SIGNATURES = {
    "DICOM": (128, (b"DICM",)),
    "HEIC": (4, (b"ftyphei", b"ftyphev", b"ftypmif1")),
    _LFS_POINTER: (0, (b"version https://git-lfs",)),
}

Warn = Callable[[str], None]


def decode(path: Path | io.BytesIO, *, min_side: int | None = None, bit_depth: int = FULL_DEPTH) -> Pixels:
    """Decodes the whole file, upright. With `min_side`, a JPEG may come out reduced, but no smaller than that.

    `bit_depth` is the number of bits that a 16-bit file uses. It leaves 8-bit files alone.
    """
    try:
        with Image.open(path) as image:
            if min_side:
                image.draft(None, (min_side, min_side))
            rescales = bit_depth < FULL_DEPTH and _has_16_bits(image)
            image.load()
            with suppress(Exception):  # it turns the picture, and then writes back all tags, which may fail in any way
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
    """Returns a 16-bit file's largest value, or None for any other file and for one that `decode` will refuse."""
    with suppress(Image.DecompressionBombError, *_DAMAGE), Image.open(path) as image:
        if _has_16_bits(image):
            image.load()
            return int(_values(image, path).max())
    return None


def find_bit_depth(paths: Sequence[Path], progress: Progress = silent) -> tuple[int, list[str]]:
    """Finds how many bits the 16-bit files use, and returns it with notes.

    Exports from DICOM mostly use 10 or 12. One depth serves all files that it suits, so that they stay comparable.
    """
    candidates = [path for path in paths if path.suffix.lower() not in (".jpg", ".jpeg")]
    peaks = list(filter(None, on_all_cores(brightest_value, candidates, "Looking for 16-bit images", progress)))
    depth, notes = _depth_of(max(peaks)) if peaks else FULL_DEPTH, []
    if depth < FULL_DEPTH:
        notes.append(f"The 16-bit files hold {depth}-bit values, so {2**depth - 1:,} becomes white.")
    if dim := sum(_depth_of(peak, depth) != depth for peak in peaks):
        notes.append(
            f"{dim:,} of the 16-bit files use far fewer bits than the rest, and are scaled to their own range."
        )
    return depth, notes


def own_depth(path: Path, bit_depth: int) -> int:
    """Returns the dataset's bit depth, or the file's own if that one would clip it or leave it almost black."""
    return _depth_of(peak, bit_depth) if (peak := brightest_value(path)) else bit_depth


def _depth_of(peak: int, preferred: int = 0) -> int:
    if preferred - _DIM_BITS < (bits := peak.bit_length()) <= preferred:
        return preferred
    return max(8, bits) if bits < FULL_DEPTH - 1 else FULL_DEPTH  # 15 bits are a dim picture on the full range


def is_rescaled(path: Path, bit_depth: int) -> bool:
    """Whether a dataset of that depth holds this file with rescaled values."""
    return brightest_value(path) is not None and own_depth(path, bit_depth) < FULL_DEPTH


def _has_16_bits(image: ImageFile.ImageFile) -> bool:
    """Whether it has 16 bits a channel. Ask before loading it, when Pillow drops the low byte of colours."""
    return image.mode.startswith("I") or (image.format in ("PNG", "TIFF") and ";16" in str(image.tile[:1]))


def _values(image: Image.Image, path: Path | io.BytesIO) -> NDArray[np.integer]:
    """Returns a loaded image's values with all their 16 bits."""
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
    """Whether the picture is one flat colour, give or take a sensor's noise, of which a dark one has far more."""
    step = 1 + min(pixels.shape[:2]) // 64
    sample = resize(pixels, 32) if pixels[::step, ::step].mean() < 24 else pixels[::step, ::step]
    return bool(sample.std(axis=(0, 1)).max() < 2)


def pixel_digest(pixels: Pixels) -> str:
    """Returns a digest that is equal for identical pictures, whatever their files' format or metadata."""
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:32]


def resize(pixels: Pixels, side: int) -> Pixels:
    """Resizes to a square with the recipe's antialiased bilinear filter."""
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR))


def save(pixels: Pixels, path: Path) -> None:
    """Writes the picture in the format that the path's extension names."""
    write_bytes(path, encode(pixels, path.suffix), durable=False)


def encode(pixels: Pixels, suffix: str) -> bytes:
    """Returns the bytes of an image file with that extension. A JPEG keeps its full colour resolution."""
    buffer, kind = io.BytesIO(), Image.registered_extensions()[suffix.lower()]
    Image.fromarray(pixels).save(buffer, kind, quality=95, subsampling=0, compress_level=1)
    return buffer.getvalue()


def suffix_of(name: str) -> str:
    return ".nii.gz" if name.lower().endswith(".nii.gz") else os.path.splitext(name)[1].lower()  # noqa: PTH122


def is_image_name(name: str) -> bool:
    """Whether the name has the extension of an image, in a format that drbench reads or not."""
    return suffix_of(name) in IMAGE_SUFFIXES or suffix_of(name) in UNREAD_FORMATS


def is_lfs_pointer(path: Path) -> bool:
    return _format_by_content(path) == _LFS_POINTER


def unread_problem(path: Path) -> str | None:
    """Says what the file is and what to do, if it is an image that drbench cannot read or a Git LFS pointer."""
    kind = _format_by_content(path) or UNREAD_FORMATS.get(suffix_of(path.name))
    if kind == _LFS_POINTER:
        return f"{path} is a {kind}, and not an image. Fetch the image with `git lfs pull`."
    return kind and f"{path} exists, but drbench does not read {kind} files. Convert it to PNG."


def _format_by_content(path: Path) -> str | None:
    start = b""
    with suppress(OSError):
        if path.is_file():  # opening a pipe would wait for ever
            with path.open("rb") as file:
                start = file.read(132)
    return next((kind for kind, (offset, marks) in _SIGNATURES.items() if start.startswith(marks, offset)), None)


def files_under(
    folder: Path, *, skip: Path | None = None, on_error: Callable[[OSError], None] | None = None, hidden: bool = False
) -> Iterator[Path]:
    """Yields the files below a folder in a fixed order, following links, and without macOS's companion files."""
    unseen = "._" if hidden else "."
    seen = {skip.resolve()} - {folder.resolve()} if skip else set()
    for parent, children, files in os.walk(folder, onerror=on_error, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # also ends a loop of links
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith((unseen, "__MACOSX")))
        yield from (Path(parent, file) for file in sorted(files) if not file.startswith(unseen))


class ImageIndex:
    """Finds a user's image by its name, whatever its case, its extension and the folders around it."""

    def __init__(self, folder: Path, flag: str, *, skip: Path | None = None) -> None:
        """`flag` is the option that named the folder. `skip` is a folder of our own output that may lie inside it."""
        if not folder.is_dir():
            raise DataError(f"{folder} is not a folder. Point {flag} at the unpacked images.")
        self.folder = folder
        self.paths: list[Path] = []
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._other_files: dict[str, list[Path]] = defaultdict(list)
        for path in files_under(folder, skip=skip):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                self.paths.append(path)
                self._by_stem[_without_leading_zeros(fold(path.stem))].append(path)
            else:
                self._other_files[_without_leading_zeros(_stem(fold(path.name)))].append(path)

    def named(self, name: str) -> list[Path]:
        """Finds the images that `name` could mean, narrowed by as much of its folders and spelling as helps."""
        wanted = PureWindowsPath(fold(name))
        stem = wanted.stem if wanted.suffix in IMAGE_SUFFIXES else wanted.name
        if _without_leading_zeros(stem) not in self._by_stem:
            stem = _stem(wanted.name)  # a table may still name the files that were converted
        found = self._by_stem.get(_without_leading_zeros(stem), [])
        if len(found) < 2:
            return found
        found = [path for path in found if fold(path.stem) == stem] or found
        for depth, part in enumerate(reversed(wanted.parts[:-1]), 2):
            found = [path for path in found if [*map(fold, path.parts[-depth : -depth + 1])] == [part]] or found
        return [path for path in found if fold(path.suffix) == wanted.suffix] or found

    def ends_uniquely(self, name: str, path: Path) -> bool:
        """Whether no image in another folder shares as much of the end of `name` as `path` does."""
        folders = PureWindowsPath(fold(name)).parts[-2::-1]

        def shared(image: Path) -> int:
            pairs = zip(self.folders_of(image)[::-1], folders, strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        namesakes = self._by_stem[_without_leading_zeros(fold(path.stem))]
        return all(other.parent == path.parent or shared(other) < shared(path) for other in namesakes)

    def unread(self) -> list[Path]:
        """Lists the pictures in formats that drbench does not read."""
        return [path for paths in self._other_files.values() for path in paths if unread_problem(path)]

    def require_readable_format(self, name: str) -> None:
        """Raises `DataError` if a file of this name is there in a format that drbench does not read."""
        stem = _without_leading_zeros(_stem(PureWindowsPath(fold(name)).name))
        if problem := next(filter(None, map(unread_problem, self._other_files.get(stem, []))), None):
            raise DataError(problem)

    @cached_property
    def folder_names(self) -> set[str]:
        return {name for path in self.paths for name in self.folders_of(path)}

    def folders_of(self, path: Path) -> list[str]:
        return [fold(part) for part in path.relative_to(self.folder).parts[:-1]]

    def only(self, found: Sequence[Path], name: str) -> Path:
        """Returns the one image among `found`, or raises `DataError`. Copies of one file count as one."""
        if not found:
            self.require_readable_format(name)
            raise DataError(f"there is no image {name} under {self.folder}.")
        if len(found) > 1 and len(set(map(sha256_of, found))) > 1:
            raise DataError(f"{name} could mean {found[0]} or {found[1]}, which differ.")
        return found[0]


def name_key(name: str) -> str:
    """Returns what a table's name for an image shares with the stored file's, which may end in `.tif.png`."""
    return _without_leading_zeros(_stem(_stem(PureWindowsPath(fold(name)).name)))


def _stem(name: str) -> str:
    return name.removesuffix(suffix_of(name)) if is_image_name(name) else name


def _without_leading_zeros(stem: str) -> str:
    """Makes the name 007 equal to 7, which is what a spreadsheet turns it into."""
    return stem.lstrip("0") if stem.isdigit() else stem


def no_warnings(message: str) -> None:
    """The `Warn` that says nothing."""


def find_photographs(paths: Iterable[Path], warn: Warn = no_warnings) -> Iterator[Path | DataError]:
    """Yields the given files and the images under the given folders. `warn` is told of each that is skipped."""
    for path in paths:
        if not path.is_dir():
            yield path if path.is_file() else DataError(f"{path} is neither a file nor a folder. Correct the path.")
            continue
        faults: list[OSError] = []
        found = False
        for file in files_under(path, on_error=faults.append, hidden=True):
            if file.suffix.lower() not in IMAGE_SUFFIXES:
                if problem := unread_problem(file):
                    warn(f"{problem} It is skipped.")
            elif any(part.startswith(".") for part in file.relative_to(path).parts):
                warn(f"{file} is hidden, and is skipped. To grade it, give its own path.")
            else:
                found = True
                yield file
        yield from (DataError(f"{fault.filename} cannot be listed ({fault.strerror}).") for fault in faults)
        if not (found or faults):
            yield DataError(f"{path} holds no image. They end in {', '.join(sorted(IMAGE_SUFFIXES))}.")
