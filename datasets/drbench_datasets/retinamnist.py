"""RetinaMNIST: real fundus images, small enough to download without a sign-up."""

import hashlib
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from drbench_datasets.cards import CARDS, GRADE_FOLDERS
from drbench_datasets.downloads import download
from drbench_datasets.errors import DataError
from drbench_datasets.images import Pixels, save
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.prepare import Prepared, require_not_synthetic
from drbench_datasets.root import Root, folder_name
from drbench_datasets.split_lists import Entry

CARD = CARDS["retinamnist"]
URL = "https://zenodo.org/records/10519652/files/retinamnist.npz?download=1"
MD5 = "bd4c0672f1bba3e3a89f0e4e876791e4"

_FILE = "retinamnist.npz"
_SPLITS = {"train": "train", "val": "crossval", "test": "test"}


def prepare_retinamnist(source: Path | None, root: Root, cache: Path, progress: Progress = silent) -> Prepared:
    """`source` is the file or its folder; without one it is downloaded."""
    require_not_synthetic(root, CARD)
    if source is None:
        source = download(URL, cache / "downloads" / _FILE, "md5", MD5, "download it yourself and give it with --from")
    path = source / _FILE if source.is_dir() else source
    if not path.is_file():
        raise DataError(f"There is no {path}. Point --from at {_FILE}, or leave it out to download the file.")
    pictures, images = _read(path), root.images
    list(on_all_cores(lambda pair: save(pair[1], images / pair[0].name), pictures, f"Writing {CARD.title}", progress))
    entries = [entry for entry, _ in pictures]
    root.register(replace(CARD, preparation="uncropped"), entries)
    warnings = CARD.count_differences(entries)
    if hashlib.md5(path.read_bytes()).hexdigest() != MD5:
        warnings.append(f"{path} is not the official 28-pixel file: its checksum differs.")
    return Prepared(entries, warnings=warnings)


def _read(path: Path) -> list[tuple[Entry, Pixels]]:
    pictures = []
    try:
        with np.load(path) as arrays:
            for theirs, split in _SPLITS.items():
                images, grades = arrays[f"{theirs}_images"], arrays[f"{theirs}_labels"].ravel()
                if images.dtype != np.uint8 or images.shape[3:] != (3,) or not np.isin(grades, range(5)).all():
                    raise ValueError("it does not hold colour images with grades 0 to 4")
                for index, (pixels, grade) in enumerate(zip(images, map(int, grades), strict=True)):
                    name = f"{folder_name(CARD.name)}/{GRADE_FOLDERS[grade]}/{theirs}-{index:04}.png"
                    pictures.append((Entry(name, grade, split), pixels))
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is not a whole RetinaMNIST file ({error}). Download it again.") from None
    return pictures
