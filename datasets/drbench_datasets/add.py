"""Makes a dataset of a user's own label table and images."""

import hashlib
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from drbench_datasets.cards import CARDS, Card
from drbench_datasets.contact_sheet import Cropped
from drbench_datasets.crop import crop_file
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import FileFinder, fold
from drbench_datasets.image_index import ImageIndex
from drbench_datasets.images import decode, pixel_digest, save
from drbench_datasets.label_tables import Label, LabelTable
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.prepare import Prepared, copy_whole, show_crops
from drbench_datasets.root import Root
from drbench_datasets.split_lists import Entry
from drbench_datasets.splitting import choose_groups, linked_groups

_NAME = re.compile(r'(?![ .])[^/\\,:"\x00-\x1f]{1,60}(?<![ .])')


@dataclass(frozen=True)
class AddOptions:
    crop: bool = True
    validation_share: float = 0.2
    seed: int = 0
    replace: bool = False


@dataclass(frozen=True, slots=True)
class _Image:
    name: str
    """Below the dataset's folder."""
    grade: int
    split: str | None
    patient: str | None
    pixel_digest: str
    crop: Cropped


def add_dataset(
    title: str, table: LabelTable, images: Path, root: Root, options: AddOptions, progress: Progress = silent
) -> Prepared:
    """The root changes only once every image has been read."""
    card = Card(fold(title), title, table.num_grades, preparation="unenlarged" if options.crop else "uncropped")
    folder = FileFinder(root.images).find(card.name) or root.images / card.name
    _require_free(card, root, folder, images, options.replace)
    index = ImageIndex(images, "--images", skip=root.images)
    labelled, notes = _match(table, index)
    staging = root.images / f".adding-{card.name}"

    def bring(source: Path) -> _Image | str:
        label, name = labelled[source], _stored_name(source.relative_to(images), options.crop)
        try:
            digest, crop = _crop_or_copy(source, staging / name, options.crop)
        except DataError as error:
            return f"{label.origin}: {error}"
        return _Image(name, label.grade, label.split, label.patient, digest, replace(crop, result=folder / name))

    try:
        outcomes = list(on_all_cores(bring, list(labelled), f"Adding {title}", progress))
        if problems := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            raise DataError(*abridged(problems, "unreadable images"))
        added = [outcome for outcome in outcomes if isinstance(outcome, _Image)]
        splits = _splits(added, options)
        root.unregister(card.name)
        shutil.rmtree(folder, ignore_errors=True)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    entries = [
        Entry(f"{folder.name}/{image.name}", image.grade, split) for image, split in zip(added, splits, strict=True)
    ]
    patients = {entry.name: image.patient for entry, image in zip(entries, added, strict=True) if image.patient}
    root.register(card, entries, patients)
    if added[0].split is None:
        together = (
            "a patient's images, and identical images," if patients else "identical images (no patients are named)"
        )
        notes.append(f"The split is stratified, has the seed {options.seed}, and keeps {together} on one side.")
    return Prepared(entries, [*table.notes, *notes, *show_crops([image.crop for image in added], root, card)])


def _require_free(card: Card, root: Root, folder: Path, images: Path, may_replace: bool) -> None:
    if not _NAME.fullmatch(card.title) or card.name == "all":
        raise DataError(f"'{card.title}' cannot name a dataset. Use up to 60 characters, without / \\ , : or \".")
    if card.name in CARDS:
        raise DataError(
            f"{card.name} is the name of a public dataset with official splits. Choose another, such as my-{card.name}."
        )
    if not (folder.exists() or root.split_lists(card.name)):
        return
    if not root.has_card(card.name) or images.resolve().is_relative_to(folder.resolve()):
        raise DataError(f"{folder} or its lists exist, and are not drbench's to replace. Choose another name.")
    if not may_replace:
        raise DataError(f"{root.path} already has {card.name}. Choose another name, or give --replace.")


def _match(table: LabelTable, index: ImageIndex) -> tuple[dict[Path, Label], list[str]]:
    """Each image's label, in the order of the paths, so that the order of the rows does not matter."""
    labelled: dict[Path, Label] = {}
    problems = []
    for label in table.labels:
        try:
            path = _find(label.image, index)
        except DataError as error:
            problems.append(f"{label.origin}: {error} Correct the row or --images.")
            continue
        first = labelled.setdefault(path, label)
        for fact in ("grade", "split", "patient"):
            if (here := getattr(label, fact)) != (there := getattr(first, fact)):
                problems.append(
                    f"{label.origin}: {label.image} has {fact} {here} here and {fact} {there} in {first.origin}. "
                    "Keep the right one."
                )
    if problems:
        raise DataError(*abridged(problems, "faulty rows"))
    notes = []
    if repeats := len(table.labels) - len(labelled):
        notes.append(f"{repeats:,} rows repeat an earlier one, and count once.")
    if unlisted := len(index.paths) - len(labelled):
        notes.append(f"{unlisted:,} images under {index.folder} have no grade in the table, and are left out.")
    return dict(sorted(labelled.items(), key=lambda item: item[0].parts)), notes


def _find(name: str, index: ImageIndex) -> Path:
    written = PureWindowsPath(name)
    if written.anchor or ".." in written.parts:
        path = (index.folder / written.as_posix()).resolve()
        if written.drive or not path.is_relative_to(index.folder.resolve()):
            raise DataError(f"{name} leaves the folder {index.folder}.")
        written = PureWindowsPath(path.relative_to(index.folder.resolve()))
    path = index.only(index.named(written.as_posix()), name)
    # A name with folders must not fall back on a namesake in another folder.
    if any(
        ours != fold(theirs) for ours, theirs in zip(index.folders_of(path)[::-1], written.parts[-2::-1], strict=False)
    ):
        raise DataError(f"there is no image {name} under {index.folder}, only {path}.")
    return path


def _stored_name(relative: Path, crop: bool) -> str:
    name = relative.as_posix()
    if not name.isprintable() or "\\" in name:  # a line of a split list could not hold it
        name = hashlib.sha256(bytes(relative)).hexdigest()[:16] + relative.suffix
    return name if not crop or relative.suffix.lower() in (".jpg", ".jpeg", ".png") else f"{name}.png"


def _crop_or_copy(source: Path, target: Path, crop: bool) -> tuple[str, Cropped]:
    if not crop:
        return pixel_digest(decode(source)), copy_whole(source, target)
    cropped = crop_file(source, enlarge=False)
    save(cropped.pixels, target)
    return pixel_digest(cropped.pixels), Cropped(source, target, cropped.found_disc)


def _splits(images: list[_Image], options: AddOptions) -> list[str]:
    if images[0].split:
        return [str(image.split) for image in images]
    held = choose_groups(
        linked_groups(images), [image.grade for image in images], options.validation_share, options.seed
    )
    if not 0 < len(held) < len(images):
        raise DataError("There are too few patients or distinct images to split. Add more, or add a split column.")
    return ["crossval" if index in held else "train" for index in range(len(images))]
