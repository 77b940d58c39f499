"""Writes a public dataset into a root: from its publisher's files, from a download, or as a synthetic stand-in."""

import csv
import hashlib
import statistics
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from drbench_datasets.cards import CARDS, CROP_SIDE, GRADE_FOLDERS, Card, Entry, read_split_lists
from drbench_datasets.crop import StoredImage, store_image, write_contact_sheet
from drbench_datasets.errors import DataError, Faults
from drbench_datasets.files import FileFinder, fold
from drbench_datasets.images import ImageIndex, Pixels, decode, files_under, name_key, save
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.root import REQUIRED_SPLITS, Root, find_split_lists, folder_name

# Folders in which publishers keep other pictures under the same names.
_OTHER_PICTURES = ("mask", "lesion_seg", "lesion_det", "ultra-widefield", "groundtruth", "c. localization")

SPLITS_URL = "https://raw.githubusercontent.com/chehx/DGDR/74fe127a6e5b097089003dbcbbf618730960501f/GDRBench/splits"

_RETINAMNIST = CARDS["retinamnist"]
RETINAMNIST_URL = "https://zenodo.org/records/10519652/files/retinamnist.npz?download=1"
_RETINAMNIST_MD5 = "bd4c0672f1bba3e3a89f0e4e876791e4"
_RETINAMNIST_FILE = "retinamnist.npz"
_RETINAMNIST_SPLITS = {"train": "train", "val": "crossval", "test": "test"}

_SYNTHETIC_SIDE = 128
_CENTRE = np.array([_SYNTHETIC_SIDE / 2, _SYNTHETIC_SIDE / 2])
_RADIUS = _SYNTHETIC_SIDE / 2 - 1


@dataclass(frozen=True)
class Prepared:
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def prepare_public(
    card: Card, source: Path | None, splits: Path | None, root: Root, cache: Path, *, crop: bool, progress: Progress
) -> Prepared:
    """Prepares a public dataset, and downloads into `cache` what is not given and needs no sign-up."""
    if root.card(card.name).synthetic:
        raise DataError(f"{root.path} holds a synthetic {card.name}. Choose another root with --data.")
    if card is _RETINAMNIST:
        return prepare_retinamnist(source, root, cache, progress)
    if source is None:
        raise DataError(f"Give the images with --from DIR. They are at {card.source}. {card.obtain}")
    return prepare(card, source, splits or download_split_lists(card, cache), root, crop=crop, progress=progress)


def prepare(
    card: Card, source: Path, splits: Path, root: Root, *, crop: bool = True, progress: Progress = silent
) -> Prepared:
    """Brings the images that the lists name into `root`. Whole images that are already there are kept."""
    entries = _read_lists(card, splits)
    images, finder = root.images, FileFinder(root.images)
    present = [finder.find(entry.name) for entry in entries]
    whole = list(on_all_cores(_is_whole, present, f"Checking {card.title}", progress if any(present) else silent))
    folder = finder.find(card.name) or images / folder_name(card.name)
    todo = [(entry, path) for entry, path, kept in zip(entries, present, whole, strict=True) if not kept]
    sources = _match([entry for entry, _ in todo], card, ImageIndex(source, "--from", skip=images))

    def bring(job: tuple[tuple[Entry, Path | None], Path]) -> StoredImage | str:
        (entry, damaged), path = job
        target = damaged or folder.joinpath(*PurePosixPath(entry.name).parts[1:])
        try:
            if _is_from_bundle(entry, path):
                return replace(store_image(path, target, "uncropped")[1], preparation="")
            return store_image(path, target, "" if crop else "uncropped")[1]
        except DataError as error:
            return f"{entry.origin}: {error}"

    outcomes = list(on_all_cores(bring, list(zip(todo, sources, strict=True)), f"Preparing {card.title}", progress))
    Faults(outcome for outcome in outcomes if isinstance(outcome, str)).raise_any("unreadable images")
    crops = [outcome for outcome in outcomes if isinstance(outcome, StoredImage)]
    earlier = root.card(card.name) if any(whole) else card
    preparation = earlier.preparation or statistics.mode([crop.preparation for crop in crops] or [""])
    root.register(replace(card, preparation=preparation, crop_version=earlier.crop_version), entries)
    notes = [write_contact_sheet(crops, root, card)] if crops else []
    if column := card.kept_column and _published_column(card, entries, source):
        root.add_columns(card.name, {card.kept_column: column | root.columns(card.name).get(card.kept_column, {})})
        notes.append(f"The column '{card.kept_column}' is kept for {len(column):,} of {len(entries):,} images.")
    if kept := sum(whole):
        notes.append(f"{kept:,} images were there already and were kept. To prepare them afresh, delete {folder}.")
    return Prepared(entries, notes, card.count_differences(entries))


def _published_column(card: Card, entries: Sequence[Entry], source: Path) -> dict[str, str]:
    """Reads each image's value of `kept_column` from the tables that came with the images."""
    cells: dict[str, str] = {}
    for table in files_under(source):
        if table.suffix == ".csv" and not any(word in fold(table.name) for word in _OTHER_PICTURES):
            rows = csv.DictReader(table.read_text("utf-8-sig", "replace").splitlines())
            cells |= {name_key(row.get("image_id") or ""): cell for row in rows if (cell := row.get(card.kept_column))}
    keys = {entry.name: name_key(entry.name) for entry in entries}
    return {name: cell for name, key in keys.items() if (cell := cells.get(key, cells.get(card.aliases.get(key, ""))))}


def _read_lists(card: Card, splits: Path) -> list[Entry]:
    lists = find_split_lists(splits, card.name)
    if lacking := [f"{folder_name(card.name)}_{split}.txt" for split in REQUIRED_SPLITS if split not in lists]:
        raise DataError(f"{splits} has no {' or '.join(lacking)}. Point --splits at GDRBench's split lists.")
    entries, problems = read_split_lists(lists, card.num_grades)
    problems += [
        f"{entry.origin}: {entry.name} must be an image's name below {folder_name(card.name)}/. Correct the line."
        for entry in entries
        if not fold(entry.name).startswith(f"{card.name}/") or not PurePosixPath(entry.name).suffix
    ]
    problems.raise_any("faulty lines")
    return entries


def _is_whole(path: Path | None) -> bool:
    try:
        return path is not None and decode(path, min_side=1).size > 0
    except DataError:
        return False


def _in_listed_folder(entry: Entry, path: Path) -> bool:
    return fold(path.parent.name) == fold(PurePosixPath(entry.name).parent.name)


def _is_from_bundle(entry: Entry, path: Path) -> bool:
    """Whether the image comes from GDRBench's bundle, and so is cropped already."""
    return _in_listed_folder(entry, path) and decode(path).shape[:2] == (CROP_SIDE, CROP_SIDE)


def _match(entries: Sequence[Entry], card: Card, index: ImageIndex) -> list[Path]:
    other_datasets = CARDS.keys() - {card.name}

    def is_photograph(path: Path) -> bool:
        folders = index.folders_of(path)
        return other_datasets.isdisjoint(folders) and not any(
            word in each for word in _OTHER_PICTURES for each in folders
        )

    sources, problems = [], Faults()
    for entry in entries:
        stem = PurePosixPath(entry.name).stem
        named = list(filter(is_photograph, index.named(stem) or index.named(card.aliases.get(stem, stem))))
        found = [path for path in named if _in_listed_folder(entry, path)]
        if not found and card.name == "idrid":
            # Its numbering restarts in the testing set, and GDRBench adds `_train` where two names would collide.
            half = "train" if entry.split == "train" else "test"
            either = filter(is_photograph, index.named(stem.removesuffix("_train")))
            named = [path for path in either if half in fold(path.parent.name)]
        with problems.at(entry.origin):
            sources.append(index.only(found or named, stem))
    problems.raise_any("such images", f"Point --from at one whole copy of {card.title}.")
    return sources


def _download(url: str, target: Path, digest: str, instead: str) -> Path:
    """Downloads a file once and checks its digest, such as `md5:…`. `instead` tells the user how to do without it."""
    import pooch  # the machines that only train do not have it

    try:
        return Path(pooch.retrieve(url, digest, target.name, target.parent))
    except OSError as error:
        response = getattr(error, "response", None)
        cause = error if response is None else f"HTTP Error {response.status_code}"
        raise DataError(f"{url} cannot be downloaded ({cause}). Check your connection, or {instead}.") from None
    except ValueError:
        raise DataError(f"What {url} sent does not have the expected checksum. Try again, or {instead}.") from None


def download_split_lists(card: Card, cache: Path) -> Path:
    """Downloads the dataset's official lists, and returns the folder that holds them."""
    folder = cache / "downloads"
    for split, digest in card.digests.items():
        file = f"{folder_name(card.name)}_{split}.txt"
        _download(f"{SPLITS_URL}/{file}", folder / file, f"sha256:{digest}", "give its folder with --splits")
    return folder


def prepare_retinamnist(source: Path | None, root: Root, cache: Path, progress: Progress = silent) -> Prepared:
    """Prepares RetinaMNIST from `source`, which is its file or that file's folder, or else downloads it."""
    if source is None:
        target, instead = cache / "downloads" / _RETINAMNIST_FILE, "download it yourself and give it with --from"
        source = _download(RETINAMNIST_URL, target, f"md5:{_RETINAMNIST_MD5}", instead)
    path = source / _RETINAMNIST_FILE if source.is_dir() else source
    if not path.is_file():
        raise DataError(f"There is no {path}. Point --from at {_RETINAMNIST_FILE}, or leave it out to download that.")
    pictures, images = _read_retinamnist(path), root.images
    for done, (entry, pixels) in enumerate(pictures, 1):
        save(pixels, images / entry.name)
        progress(f"Writing {_RETINAMNIST.title}", done, len(pictures))
    entries = [entry for entry, _ in pictures]
    root.register(replace(_RETINAMNIST, preparation="uncropped"), entries)
    warnings = _RETINAMNIST.count_differences(entries)
    if hashlib.md5(path.read_bytes()).hexdigest() != _RETINAMNIST_MD5:
        warnings.append(f"{path} is not the official 28-pixel file: its checksum differs.")
    return Prepared(entries, warnings=warnings)


def _read_retinamnist(path: Path) -> list[tuple[Entry, Pixels]]:
    pictures = []
    try:
        with np.load(path) as arrays:
            for theirs, split in _RETINAMNIST_SPLITS.items():
                images, grades = arrays[f"{theirs}_images"], arrays[f"{theirs}_labels"].ravel()
                if images.dtype != np.uint8 or images.shape[3:] != (3,) or not np.isin(grades, range(5)).all():
                    raise ValueError("it does not hold colour images with grades 0 to 4")
                for index, (pixels, grade) in enumerate(zip(images, map(int, grades), strict=True)):
                    name = f"{folder_name(_RETINAMNIST.name)}/{GRADE_FOLDERS[grade]}/{theirs}-{index:04}.png"
                    pictures.append((Entry(name, grade, split), pixels))
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is not a whole RetinaMNIST file ({error}). Download it again.") from None
    return pictures


def generate(root: Root, name: str, *, train: int = 400, crossval: int = 150) -> None:
    """Writes a dataset that is marked as synthetic, for demonstrations. The same arguments give the same pictures."""
    card = root.card(name)
    folder = folder_name(name)
    if not card.synthetic and (root.split_lists(name) or (root.images / folder).exists()):
        raise DataError(f"{root.path} already holds a real {name}. Choose another root with --data.")
    card = replace(card, synthetic=True, preparation="uncropped")
    root.register(card, [])  # marked first, so that an interrupted run leaves nothing that looks real
    entries = []
    for split, count in {"train": train, "crossval": crossval}.items():
        for index in range(count):
            grade = index % len(GRADE_FOLDERS)
            entry = Entry(f"{folder}/{GRADE_FOLDERS[grade]}/{split}-{index:05}.png", grade, split)
            save(draw_fundus(grade, np.random.default_rng(zlib.crc32(entry.name.encode()))), root.images / entry.name)
            entries.append(entry)
    root.register(card, entries)


def draw_fundus(grade: int, rng: np.random.Generator) -> Pixels:
    """Draws a fundus-like picture whose lesions grow in number with the grade."""
    rows, columns = np.mgrid[:_SYNTHETIC_SIDE, :_SYNTHETIC_SIDE]
    distance = np.hypot(columns - _CENTRE[0], rows - _CENTRE[1]) / _RADIUS
    tint = np.array([195, 95, 45]) * rng.uniform(0.92, 1.08) + rng.normal(0, 3, 3)
    canvas = (tint * (1 - 0.3 * distance[..., None] ** 2)).astype(np.uint8)

    def spot(centre: np.typing.ArrayLike, radius: float, colour: tuple[int, int, int]) -> None:
        cv2.circle(canvas, np.rint(centre).astype(int).tolist(), round(radius), colour, cv2.FILLED, cv2.LINE_AA)

    def somewhere() -> np.typing.ArrayLike:
        angle = rng.uniform(0, 2 * np.pi)
        return _CENTRE + 0.85 * _RADIUS * np.sqrt(rng.uniform()) * np.array([np.cos(angle), np.sin(angle)])

    optic_disc = _CENTRE + np.array([rng.choice([-0.55, 0.55]) * _RADIUS, rng.normal(0, 3)])
    for heading in rng.uniform(0, 2 * np.pi, 7):
        turns = heading + np.cumsum(rng.normal(0, 0.25, 12))
        vessel = optic_disc + np.cumsum(7 * np.stack([np.cos(turns), np.sin(turns)], axis=1), axis=0)
        cv2.polylines(canvas, [vessel.astype(np.int32)], False, (140, 45, 30), 1, cv2.LINE_AA)
    spot(optic_disc, 8, (245, 200, 130))

    severity = max(0.0, grade + rng.normal(0, 0.2))  # neighbouring grades overlap a little, as real ones do
    for _ in range(round(8 * severity)):
        spot(somewhere(), rng.uniform(2.5, 4), (80, 12, 12))  # haemorrhages
    for _ in range(round(6 * severity)):
        spot(somewhere(), rng.uniform(2.5, 4), (250, 235, 120))  # exudates

    noisy = canvas + rng.normal(0, 2, canvas.shape)
    return np.where(distance[..., None] <= 1, noisy, 0).clip(0, 255).astype(np.uint8)
