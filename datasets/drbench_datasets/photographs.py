"""Makes new photographs like the images of a prepared dataset."""

import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from drbench_datasets.crop import crop_file
from drbench_datasets.errors import DataError
from drbench_datasets.files import sha256_of
from drbench_datasets.image_index import images_under
from drbench_datasets.images import IMAGE_SUFFIXES, Pixels, decode, encode


def find_photographs(paths: Iterable[Path]) -> Iterator[Path | DataError]:
    """The files, and the images under the folders, one by one."""
    for path in paths:
        if not path.is_dir():
            yield path if path.is_file() else DataError(f"{path} is neither a file nor a folder. Correct the path.")
            continue
        faults: list[OSError] = []
        found = None
        for found in images_under(path, on_error=faults.append):
            yield found
        yield from (DataError(f"{fault.filename} cannot be listed ({fault.strerror}).") for fault in faults)
        if not (found or faults):
            yield DataError(f"{path} holds no image. They end in {', '.join(sorted(IMAGE_SUFFIXES))}.")


def as_prepared(path: Path, preparation: str, suffixes: Sequence[str]) -> tuple[Pixels, str]:
    """The pixels and the SHA-256 that it would have in a dataset with that preparation and those kinds of file."""
    if preparation == "uncropped":
        return decode(path), sha256_of(path)
    # Training images were saved after the crop, and a JPEG's losses can tip a grade.
    suffix = path.suffix if path.suffix.lower() in suffixes else suffixes[0]
    saved = encode(crop_file(path, enlarge=preparation != "unenlarged").pixels, suffix)
    return decode(io.BytesIO(saved)), hashlib.sha256(saved).hexdigest()
