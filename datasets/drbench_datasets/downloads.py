"""Small public files, downloaded once and checked against stored digests."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from drbench_datasets.cards import Card
from drbench_datasets.errors import DataError
from drbench_datasets.files import atomic
from drbench_datasets.root import folder_name

SPLITS_URL = "https://raw.githubusercontent.com/chehx/DGDR/74fe127a6e5b097089003dbcbbf618730960501f/GDRBench/splits"

_TIMEOUT_SECONDS = 30


def download(url: str, target: Path, algorithm: str, digest: str, instead: str) -> Path:
    """`instead` tells the user how to do without the download."""
    if target.exists() and hashlib.new(algorithm, target.read_bytes()).hexdigest() == digest:
        return target
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise DataError(f"{url} cannot be downloaded ({error}). Check your connection, or {instead}.") from None
    if hashlib.new(algorithm, content).hexdigest() != digest:
        raise DataError(f"What {url} sent does not have the expected checksum. Try again, or {instead}.")
    with atomic(target) as scratch:
        scratch.write_bytes(content)
    return target


def download_split_lists(card: Card, cache: Path) -> Path:
    """The folder that now holds the dataset's official lists."""
    folder = cache / "downloads"
    for split, digest in card.digests.items():
        file = f"{folder_name(card.name)}_{split}.txt"
        download(f"{SPLITS_URL}/{file}", folder / file, "sha256", digest, "give a folder that holds it with --splits")
    return folder
