"""Makes a dataset of a user's own images and their labels."""

import filecmp
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from drbench_datasets.adding.kept import by_column, describe_columns
from drbench_datasets.adding.labels import MAX_GRADES, Label, LabelTable, require_usable_splits
from drbench_datasets.adding.patients import with_patients
from drbench_datasets.adding.tables import match_labels
from drbench_datasets.cards import CARDS, GRADE_FOLDERS, Card, Entry, Sample, read_split_lists
from drbench_datasets.copies import fingerprint
from drbench_datasets.crop import StoredImage, store_image, write_contact_sheet
from drbench_datasets.errors import DataError, Faults
from drbench_datasets.files import FileFinder, fold
from drbench_datasets.fundus import could_be_fundus, looks_like_fundus
from drbench_datasets.images import ImageIndex, Pixels, decode, find_bit_depth, is_blank, is_rescaled, pixel_digest
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.prepare import Prepared
from drbench_datasets.protocols import FOLDS
from drbench_datasets.root import AtomicUpdate, Root, is_staging
from drbench_datasets.splitting import choose_groups, linked_groups

_NAME = re.compile(r'(?![ .])[^/\\,:"\x00-\x1f]{1,60}(?<![ .])')
_FEW_IMAGES, _FEW_PATIENTS = 30, 10


@dataclass(frozen=True)
class AddOptions:
    crop: bool = True
    validation_share: float = 0.2
    seed: int = 0
    replace: bool = False
    patient_pattern: str | None = None
    """With `none`, the names are not searched for families either."""
    fundus: bool | None = None
    """Whether the images are fundus photographs. If None, a sample of them decides."""


def add_dataset(
    title: str, table: LabelTable, images: Path, root: Root, options: AddOptions, progress: Progress = silent
) -> Prepared:
    """Stores the labelled images as a dataset, with a split. The root changes only once all have been read."""
    card = Card(fold(title), title, table.num_grades, preparation="unenlarged" if options.crop else "uncropped")
    _require_own_name(card)
    update, is_new = AtomicUpdate(root.path, card.name), card.name not in root.names()
    may_replace = (update.finish() and is_new) or options.replace  # what a killed command began blocks nothing
    folder = _free_folder(card, root, images, may_replace)
    labelled, table = match_labels(table, ImageIndex(images, "--images", skip=root.images))
    require_usable_splits(list(labelled.values()), table)
    labelled, patient_notes = with_patients(labelled, images, options.patient_pattern)
    bit_depth, notes = find_bit_depth(list(labelled), progress)
    share = partial(_share, list(labelled), bit_depth)
    looks = share(looks_like_fundus, 25) > 0.5
    recognisable = looks or bool(options.fundus and share(could_be_fundus, 300) == 1)
    fundus = looks if options.fundus is None else options.fundus
    card = replace(card, bit_depth=bit_depth, fundus=fundus, recognisable=recognisable)
    is_in_doubt = card.num_grades == len(GRADE_FOLDERS) + 1 and not table.is_declared and options.fundus is not False
    if is_in_doubt and (fundus or share(could_be_fundus, 25) > 0.8):
        raise DataError(
            "The grades run from 0 to 5, and those of retinopathy end at 4. If 5 is a code, as for ungradable "
            "photographs in DDR, give --ungradable 5. If it is a grade, give --grades 0,1,2,3,4,5."
        )

    with update.staging(folder if folder.is_dir() else root.images) as staging:
        stored = _store_images(labelled, images, staging / "new", card, progress)
        added = [image for image in stored if not image.blank]
        if blank := [image.path for image in stored if image.blank]:
            notes.append(f"{len(blank):,} blank images are left out, such as {blank[0]}.")
            require_usable_splits([labelled[image.path] for image in added], table, notes[-1])
        splits = _splits(added, options)
        with update.exclusive():
            folder = _free_folder(card, root, images, may_replace)  # another command may have taken it meanwhile
            entries = [
                Entry(f"{folder.name}/{image.name}", image.grade, split, patient=image.patient)
                for image, split in zip(added, splits, strict=True)
            ]
            moves = {stored[image].result: folder / image.name for image in added}
            retired = _replaced_images(card, root, folder)
            _require_no_loss(moves, retired)
            patients = {entry.name: entry.patient for entry in entries if entry.patient}
            columns = by_column({f"{folder.name}/{each.name}": labelled[each.path].kept or {} for each in added})
            update.commit(staging, retired, moves, root.registration(card, entries, patients, columns))
            crops = [replace(stored[image], result=folder / image.name) for image in added]
            sheet_note = write_contact_sheet(crops, root, card)

    if not added[0].split:
        together = "a patient's images, and copies," if patients else "copies (no patients are named)"
        notes.append(f"The split is stratified, has the seed {options.seed}, and keeps {together} on one side.")
    if options.fundus is None and card.num_grades == len(GRADE_FOLDERS):
        notes.append(
            "The images look like fundus photographs, and get measures of retinopathy. If not, give --no-fundus."
            if card.fundus
            else "The images do not look like fundus photographs. If they are, say so with --fundus."
        )
    notes += describe_columns(columns, len(entries))
    warnings = [*table.warnings, *_too_few_to_validate(added, splits)]
    return Prepared(entries, [*table.notes, *patient_notes, *notes, sheet_note], warnings)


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


def _replaced_images(card: Card, root: Root, folder: Path) -> list[Path]:
    """Lists the images of the dataset that is replaced. Whatever else is in its folder is the user's."""
    finder = FileFinder(root.images)
    entries, _ = read_split_lists(root.split_lists(card.name), MAX_GRADES)
    paths = dict.fromkeys(finder.find(entry.name) for entry in entries)
    return [path for path in paths if path and path.is_relative_to(folder) and path.is_file()]


def _require_no_loss(moves: Mapping[Path, Path], retired: Sequence[Path]) -> None:
    ours = {fold(str(path)) for path in retired}
    Faults(
        f"{target} is not one of the dataset's images, and would be overwritten. Move it away."
        for source, target in moves.items()
        if fold(str(target)) not in ours and target.exists() and not filecmp.cmp(source, target, shallow=False)
    ).raise_any("such files")


def _store_images(
    labelled: Mapping[Path, Label], images: Path, staging: Path, card: Card, progress: Progress
) -> dict[Sample, StoredImage]:
    """The samples have their sources' paths, their names below the dataset's folder, and no checksums yet."""

    def bring(source: Path) -> tuple[Sample, StoredImage] | str:
        label, is_copied = labelled[source], card.preparation == "uncropped" and not is_rescaled(source, card.bit_depth)
        name = _stored_name(source.relative_to(images), is_copied)
        try:
            pixels, stored = store_image(source, staging / name, card.preparation, card.bit_depth)
        except DataError as error:
            return f"{label.origin}: {error}"
        facts: dict[str, Any] = {"sha256": "", "pixel_digest": pixel_digest(pixels), "fingerprint": fingerprint(pixels)}
        return Sample(name, source, label.grade, label.split or "", label.patient, blank=stored.blank, **facts), stored

    outcomes = list(on_all_cores(bring, list(labelled), f"Adding {card.title}", progress))
    Faults(outcome for outcome in outcomes if isinstance(outcome, str)).raise_any("unreadable images")
    added, sources = dict(outcome for outcome in outcomes if not isinstance(outcome, str)), dict[str, Path]()
    for image in added:
        if (first := sources.setdefault(image.name, image.path)) != image.path:
            raise DataError(f"{first} and {image.path} would both be stored as {image.name}. Rename one.")
    return added


def _stored_name(relative: Path, is_copied: bool) -> str:
    name = relative.as_posix()
    if not name.isprintable() or "\\" in name:  # a line of a split list could not hold it
        name = hashlib.sha256(bytes(relative)).hexdigest()[:16] + relative.suffix
    return name if is_copied or relative.suffix.lower() in (".jpg", ".jpeg", ".png") else f"{name}.png"


def _share(paths: Sequence[Path], bit_depth: int, test: Callable[[Pixels], bool], count: int) -> float:
    """Returns the share of up to `count` pictures that pass the test, before the crop gives each a black border."""

    def judge(path: Path) -> bool | None:
        with suppress(DataError):  # storing it will name its row
            return None if is_blank(pixels := decode(path, min_side=128, bit_depth=bit_depth)) else test(pixels)
        return None

    votes = Counter(on_all_cores(judge, paths[:: -(-len(paths) // count)]))
    return votes[True] / max(1, votes[True] + votes[False])


def _splits(images: list[Sample], options: AddOptions) -> list[str]:
    if images[0].split:
        return [image.split for image in images]
    grades, groups = [image.grade for image in images], linked_groups(images)
    held = choose_groups(groups, grades, options.validation_share, options.seed)
    trained = {grade for index, grade in enumerate(grades) if index not in held}
    for group in groups:  # training needs every grade, even if one patient has all its images
        if not (own := {grades[index] for index in group}) <= trained:
            held, trained = held - set(group), trained | own
    if not held:
        raise DataError("There are too few patients or distinct images to split. Add more, or add a split column.")
    return ["crossval" if index in held else "train" for index in range(len(images))]


def _too_few_to_validate(images: Sequence[Sample], splits: Sequence[str]) -> list[str]:
    validation = [image for image, split in zip(images, splits, strict=True) if split == "crossval"]
    patients = {image.patient for image in validation if image.patient}
    lacking = sorted({image.grade for image in images} - {image.grade for image in validation})
    if len(validation) >= _FEW_IMAGES and not 0 < len(patients) < _FEW_PATIENTS and not lacking:
        return []
    size = f"images: {len(validation):,}" + (f", patients: {len(patients):,}" if patients else "")
    gaps = f", none of grade {' or '.join(map(str, lacking))}" if lacking else ""
    groups = linked_groups(images)
    holders = Counter(grade for group in groups for grade in {images[index].grade for index in group})
    remedy = ", or run with --protocol cv" if len(groups) >= 2 * FOLDS and min(holders.values()) >= FOLDS else ""
    return [f"The validation set is small ({size}{gaps}), so its results are uncertain. Add images{remedy}."]
