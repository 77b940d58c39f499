"""Makes a dataset of a user's own images and their labels."""

import filecmp
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from drbench_datasets.bit_depth import find_bit_depth
from drbench_datasets.cards import CARDS, GRADE_FOLDERS, Card
from drbench_datasets.contact_sheet import Cropped
from drbench_datasets.crop import crop_file, looks_like_fundus
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import FileFinder, fold
from drbench_datasets.handover import Handover, is_staging
from drbench_datasets.image_index import ImageIndex
from drbench_datasets.images import Pixels, decode, is_rescaled, pixel_digest, save
from drbench_datasets.label_matching import match_labels
from drbench_datasets.label_values import MAX_GRADES
from drbench_datasets.labels import Label, LabelTable
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.patients import eye_warnings, with_patients
from drbench_datasets.prepare import Prepared, copy_whole, crop_warnings, show_crops
from drbench_datasets.root import Root
from drbench_datasets.split_checks import split_warnings
from drbench_datasets.split_lists import Entry, read_split_lists
from drbench_datasets.splitting import choose_groups, linked_groups

_NAME = re.compile(r'(?![ .])[^/\\,:"\x00-\x1f]{1,60}(?<![ .])')
_JUDGED_IMAGES = 25


@dataclass(frozen=True)
class AddOptions:
    crop: bool = True
    validation_share: float = 0.2
    seed: int = 0
    replace: bool = False
    patient_pattern: str | None = None
    fundus: bool | None = None
    """Whether the images are fundus photographs. If None, a sample of them decides."""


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
    _require_own_name(card)
    handover, is_new = Handover(root.path, card.name), card.name not in root.names()
    may_replace = (handover.finish() and is_new) or options.replace  # what a killed command began blocks nothing
    folder = _free_folder(card, root, images, may_replace)
    labelled, table = match_labels(table, ImageIndex(images, "--images", skip=root.images))
    if options.patient_pattern is not None:
        labelled = with_patients(labelled, images, options.patient_pattern)
    bit_depth, notes, warnings = find_bit_depth(list(labelled), progress)
    card = replace(card, bit_depth=bit_depth)

    with handover.staging(folder if folder.is_dir() else root.images) as staging:
        added = _bring(labelled, images, staging / "new", card, progress)
        splits = _splits(added, options)
        card = replace(
            card, fundus=_show_fundus(list(labelled), bit_depth) if options.fundus is None else options.fundus
        )
        with handover.exclusive():
            folder = _free_folder(card, root, images, may_replace)  # another command may have taken it meanwhile
            entries = [
                Entry(f"{folder.name}/{image.name}", image.grade, split, patient=image.patient)
                for image, split in zip(added, splits, strict=True)
            ]
            moves, retired = {image.crop.result: folder / image.name for image in added}, _listed(card, root, folder)
            _require_no_loss(moves, retired)
            patients = {entry.name: entry.patient for entry in entries if entry.patient}
            handover.commit(staging, retired, moves, root.registration(card, entries, patients))
            crops = [replace(image.crop, result=folder / image.name) for image in added]
            sheet_notes = show_crops(crops, root, card)

    if added[0].split is None:
        together = (
            "a patient's images, and identical images," if patients else "identical images (no patients are named)"
        )
        notes.append(f"The split is stratified, has the seed {options.seed}, and keeps {together} on one side.")
    if options.fundus is None and card.num_grades == len(GRADE_FOLDERS):
        notes.append(
            "The images look like fundus photographs, and get measures of retinopathy. If not, give --no-fundus."
            if card.fundus
            else "The images do not look like fundus photographs. If they are, say so with --fundus."
        )
    if not patients:
        warnings += eye_warnings(list(labelled))
    warnings += [*split_warnings(entries), *crop_warnings(crops)]
    return Prepared(entries, [*table.notes, *notes, *sheet_notes], [*table.warnings, *warnings])


def _require_own_name(card: Card) -> None:
    if not _NAME.fullmatch(card.title) or card.name == "all":
        raise DataError(f"'{card.title}' cannot name a dataset. Use up to 60 characters, without / \\ , : or \".")
    if card.name in CARDS:
        raise DataError(
            f"{card.name} is the name of a public dataset with official splits. Choose another, such as my-{card.name}."
        )


def _free_folder(card: Card, root: Root, images: Path, may_replace: bool) -> Path:
    folder = FileFinder(root.images).find(card.name) or root.images / card.name
    if folder.is_symlink() and not folder.is_dir():
        raise DataError(f"{folder} is a link that leads to no folder. Repair or remove it.")
    # A link to an empty folder was made for it, on another disk.
    is_empty = all(map(is_staging, folder.iterdir())) if folder.is_symlink() else not folder.exists()
    if is_empty and not root.split_lists(card.name):
        return folder
    if not root.has_card(card.name) or images.resolve().is_relative_to(folder.resolve()):
        raise DataError(f"{folder} or its lists exist, and are not drbench's to replace. Choose another name.")
    if root.has(card.name) and not may_replace:
        raise DataError(f"{root.path} already has {card.name}. Choose another name, or give --replace.")
    return folder


def _listed(card: Card, root: Root, folder: Path) -> list[Path]:
    """The images of the dataset that is replaced. Whatever else is in its folder is the user's."""
    finder = FileFinder(root.images)
    entries, _ = read_split_lists(root.split_lists(card.name), MAX_GRADES)
    paths = dict.fromkeys(finder.find(entry.name) for entry in entries)
    return [path for path in paths if path and path.is_relative_to(folder) and path.is_file()]


def _require_no_loss(moves: Mapping[Path, Path], retired: Sequence[Path]) -> None:
    ours = {fold(str(path)) for path in retired}
    problems = [
        f"{target} is not one of the dataset's images, and would be overwritten. Move it away."
        for source, target in moves.items()
        if fold(str(target)) not in ours and target.exists() and not filecmp.cmp(source, target, shallow=False)
    ]
    if problems:
        raise DataError(*abridged(problems, "such files"))


def _bring(labelled: Mapping[Path, Label], images: Path, staging: Path, card: Card, progress: Progress) -> list[_Image]:
    crop = card.preparation != "uncropped"

    def bring(source: Path) -> _Image | str:
        label, is_copied = labelled[source], not (crop or is_rescaled(source, card.bit_depth))
        name = _stored_name(source.relative_to(images), is_copied)
        try:
            if is_copied:
                pixels, result = decode(source), copy_whole(source, staging / name)
            else:
                pixels, result = _convert(source, staging / name, crop, card.bit_depth)
        except DataError as error:
            return f"{label.origin}: {error}"
        return _Image(name, label.grade, label.split, label.patient, pixel_digest(pixels), result)

    outcomes = list(on_all_cores(bring, list(labelled), f"Adding {card.title}", progress))
    if problems := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        raise DataError(*abridged(problems, "unreadable images"))
    added, sources = [outcome for outcome in outcomes if isinstance(outcome, _Image)], dict[str, Path]()
    for image in added:
        if (first := sources.setdefault(image.name, image.crop.source)) != image.crop.source:
            raise DataError(f"{first} and {image.crop.source} would both be stored as {image.name}. Rename one.")
    return added


def _stored_name(relative: Path, is_copied: bool) -> str:
    name = relative.as_posix()
    if not name.isprintable() or "\\" in name:  # a line of a split list could not hold it
        name = hashlib.sha256(bytes(relative)).hexdigest()[:16] + relative.suffix
    return name if is_copied or relative.suffix.lower() in (".jpg", ".jpeg", ".png") else f"{name}.png"


def _convert(source: Path, target: Path, crop: bool, bit_depth: int) -> tuple[Pixels, Cropped]:
    if not crop:
        save(pixels := decode(source, bit_depth=bit_depth), target)
        return pixels, Cropped(source, target)
    cropped = crop_file(source, enlarge=False, bit_depth=bit_depth)
    save(cropped.pixels, target)
    return cropped.pixels, Cropped(source, target, cropped.found_disc, cut_content=cropped.cut_content)


def _show_fundus(paths: Sequence[Path], bit_depth: int) -> bool:
    """Whether most of a sample are fundus photographs, judged before the crop gives every picture a black border."""
    sample = paths[:: -(-len(paths) // _JUDGED_IMAGES)]
    votes = on_all_cores(lambda path: looks_like_fundus(decode(path, min_side=128, bit_depth=bit_depth)), sample)
    return sum(votes) > len(sample) / 2


def _splits(images: list[_Image], options: AddOptions) -> list[str]:
    if images[0].split:
        return [str(image.split) for image in images]
    held = choose_groups(
        linked_groups(images), [image.grade for image in images], options.validation_share, options.seed
    )
    if not 0 < len(held) < len(images):
        raise DataError("There are too few patients or distinct images to split. Add more, or add a split column.")
    return ["crossval" if index in held else "train" for index in range(len(images))]
