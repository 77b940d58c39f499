"""Makes a dataset of a user's own images and their labels."""

import filecmp
import hashlib
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from drbench_datasets.adding.kept import by_column, describe_columns
from drbench_datasets.adding.labels import MAX_GRADES, Label, LabelTable, key_of
from drbench_datasets.adding.tables import match_labels
from drbench_datasets.cards import CARDS, GRADE_FOLDERS, Card, Entry, read_split_lists
from drbench_datasets.crop import StoredImage, crop_warnings, looks_like_fundus, store_image, write_contact_sheet
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import FileFinder, fold
from drbench_datasets.images import ImageIndex, decode, find_bit_depth, is_rescaled, pixel_digest
from drbench_datasets.parallel import Progress, on_all_cores, silent
from drbench_datasets.prepare import Prepared
from drbench_datasets.root import AtomicUpdate, Root, is_staging
from drbench_datasets.splitting import choose_groups, linked_groups

_NAME = re.compile(r'(?![ .])[^/\\,:"\x00-\x1f]{1,60}(?<![ .])')
_JUDGED_IMAGES = 25
_FEW_IMAGES, _FEW_PATIENTS = 30, 10

_EYE = "(?:left|right|od|os|l|r)"
_EYE_PATTERNS = (
    rf"^(.+?)[_ .-]{_EYE}(?:$|[^a-z])",
    rf"^(.*\d){_EYE}(?:$|[^a-z])",
    rf"^{_EYE}[_ .-](.+)",
)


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
    """Its path below the dataset's folder."""
    grade: int
    split: str | None
    patient: str | None
    pixel_digest: str
    crop: StoredImage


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
    if options.patient_pattern is not None:
        labelled = _with_patients(labelled, images, options.patient_pattern)
    bit_depth, notes, warnings = find_bit_depth(list(labelled), progress)
    card = replace(card, bit_depth=bit_depth)

    with update.staging(folder if folder.is_dir() else root.images) as staging:
        added = _store_images(labelled, images, staging / "new", card, progress)
        splits = _splits(added, options)
        card = replace(
            card, fundus=_show_fundus(list(labelled), bit_depth) if options.fundus is None else options.fundus
        )
        with update.exclusive():
            folder = _free_folder(card, root, images, may_replace)  # another command may have taken it meanwhile
            entries = [
                Entry(f"{folder.name}/{image.name}", image.grade, split, patient=image.patient)
                for image, split in zip(added, splits, strict=True)
            ]
            moves = {image.crop.result: folder / image.name for image in added}
            retired = _replaced_images(card, root, folder)
            _require_no_loss(moves, retired)
            patients = {entry.name: entry.patient for entry in entries if entry.patient}
            columns = by_column({f"{folder.name}/{each.name}": labelled[each.crop.source].kept or {} for each in added})
            update.commit(staging, retired, moves, root.registration(card, entries, patients, columns))
            crops = [replace(image.crop, result=folder / image.name) for image in added]
            sheet_note = write_contact_sheet(crops, root, card)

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
    notes += describe_columns(columns, len(entries))
    if not patients:
        warnings += eye_warnings(list(labelled))
    warnings += [*_split_warnings(entries), *crop_warnings(crops)]
    return Prepared(entries, [*table.notes, *notes, sheet_note], [*table.warnings, *warnings])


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
    problems = [
        f"{target} is not one of the dataset's images, and would be overwritten. Move it away."
        for source, target in moves.items()
        if fold(str(target)) not in ours and target.exists() and not filecmp.cmp(source, target, shallow=False)
    ]
    if problems:
        raise DataError(*abridged(problems, "such files"))


def _store_images(
    labelled: Mapping[Path, Label], images: Path, staging: Path, card: Card, progress: Progress
) -> list[_Image]:
    def bring(source: Path) -> _Image | str:
        label, is_copied = labelled[source], card.preparation == "uncropped" and not is_rescaled(source, card.bit_depth)
        name = _stored_name(source.relative_to(images), is_copied)
        try:
            pixels, result = store_image(source, staging / name, card.preparation, card.bit_depth)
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


def _with_patients(labelled: Mapping[Path, Label], folder: Path, pattern: str) -> dict[Path, Label]:
    """Names each patient by the pattern's first group, or its whole match, in the file's name or else its path."""
    try:
        expression = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise DataError(f"--patient-pattern {shlex.quote(pattern)} is no regular expression: {error}.") from None
    named, problems = {}, []
    for path, label in labelled.items():
        texts = (path.stem, path.name, path.relative_to(folder).as_posix())
        match = next(filter(None, map(expression.search, texts)), None)
        if patient := match and next(filter(None, match.groups() or [match[0]]), None):
            named[path] = replace(label, patient=key_of(patient))
        else:
            problems.append(f"--patient-pattern finds no patient in {path}. Correct the pattern or the name.")
    if problems:
        raise DataError(*abridged(problems, "such names"))
    return named


def eye_warnings(paths: Sequence[Path]) -> list[str]:
    """Warns if many names differ only in the eye, for a dataset that names no patients."""
    for pattern in _EYE_PATTERNS:
        expression, by_patient = re.compile(pattern, re.IGNORECASE), defaultdict(list)
        for stem in dict.fromkeys(path.stem for path in paths):
            if match := expression.search(stem):
                by_patient[key_of(match[1])].append(stem)
        pairs = [stems for stems in by_patient.values() if len(stems) > 1]
        if pairs and sum(map(len, by_patient.values())) >= len(paths) / 10:
            return [
                f"Names such as {pairs[0][0]} and {pairs[0][1]} look like one patient's, but no patients are named, so "
                f"a split can separate them. To keep them together, give --patient-pattern {shlex.quote(pattern)}."
            ]
    return []


def _split_warnings(entries: Sequence[Entry]) -> list[str]:
    """Warns of patients on both sides of the split, and of a validation split that is too small."""
    warnings, splits = [], defaultdict(set)
    for entry in entries:
        if entry.patient:
            splits[entry.patient].add(entry.split)
    if shared := [patient for patient, own in splits.items() if len(own) > 1]:
        warnings.append(
            f"{len(shared):,} of {len(splits):,} patients are on both sides of the given split, such as {shared[0]}, "
            "so results will look better than they are. --split-column none splits by patient."
        )
    validation = [entry for entry in entries if entry.split == "crossval"]
    patients = {entry.patient for entry in validation if entry.patient}
    lacking = sorted({entry.grade for entry in entries} - {entry.grade for entry in validation})
    if len(validation) < _FEW_IMAGES or 0 < len(patients) < _FEW_PATIENTS or lacking:
        size = f"images: {len(validation):,}" + (f", patients: {len(patients):,}" if patients else "")
        gaps = f", none of grade {' or '.join(map(str, lacking))}" if lacking else ""
        warnings.append(
            f"The validation set is too small to mean much ({size}{gaps}). Add images, or run with --protocol cv."
        )
    return warnings
