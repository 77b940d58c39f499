"""Finds the image file of each label."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath

from drbench_datasets.errors import DataError, abridged
from drbench_datasets.files import fold
from drbench_datasets.image_index import ImageIndex
from drbench_datasets.label_values import split_named_in
from drbench_datasets.labels import Label, LabelTable
from drbench_datasets.sheets import naming_the_encoding


@naming_the_encoding()
def match_labels(table: LabelTable, index: ImageIndex) -> tuple[dict[Path, Label], LabelTable]:
    """Each image's label, in the order of the paths, so that the order of the rows does not matter.

    The table comes back with notes and warnings on the matching.
    """
    labelled: dict[Path, Label] = {}
    problems, moved = [], []
    for label in table.labels:
        try:
            path = label.file or _find(label, index)
        except DataError as error:
            problems.append(f"{label.origin}: {error}")
            continue
        first = labelled.setdefault(path, label)
        problems += _contradictions(label, first, path, index)
        if _differing_folder(label.image, path, index):
            moved.append(f"{label.image} as {path}")
    if problems:
        other_columns = (warning for warning in table.warnings if "--image-column" in warning)
        raise DataError(*abridged(problems, "faulty rows"), *other_columns)
    notes, warnings = list(table.notes), list(table.warnings)
    if repeats := len(table.labels) - len(labelled):
        notes.append(f"{repeats:,} rows repeat an earlier one, and count once.")
    if (unlisted := len(index.paths) - len(labelled)) and not table.labels[0].file:
        notes.append(f"{unlisted:,} images under {index.folder} have no grade in the table, and are left out.")
    if moved:
        warnings.append(f"{len(moved):,} paths were found in folders of other names, such as {moved[0]}.")
    ordered = dict(sorted(labelled.items(), key=lambda item: item[0].parts))
    return ordered, replace(table, notes=notes, warnings=warnings)


def _contradictions(label: Label, first: Label, path: Path, index: ImageIndex) -> list[str]:
    if label is first:
        return []
    folders = [PureWindowsPath(fold(each.image)).parent for each in (label, first)]
    are_foreign = all(_is_foreign(each.image) for each in (label, first))
    is_moved = any(_differing_folder(each.image, path, index) for each in (label, first))
    if folders[0] != folders[1] and (is_moved or (are_foreign and folders[0].name != folders[1].name)):
        return [f"{label.origin}: {label.image} and {first.image} both end like {path}. Correct the rows or --images."]
    return [
        f"{label.origin}: {label.image} has {fact} {here} here and {fact} {there} in {first.origin}. "
        + (
            f"Keep the right one in {label.graded_by}."
            if fact == "grade" and label.graded_by
            else "Keep the right one."
        )
        for fact in ("grade", "split", "patient")
        if (here := getattr(label, fact)) != (there := getattr(first, fact))
    ]


def _is_foreign(name: str) -> bool:
    """Whether it starts anywhere but in the folder of images."""
    written = PureWindowsPath(name)
    return bool(written.anchor) or ".." in written.parts or "://" in name or name.startswith(("~/", "~\\"))


def _below_folder(name: str, index: ImageIndex) -> str:
    """A path of this machine that leads into the folder, from there on; any other as it is."""
    written = PureWindowsPath(name)
    if (written.root or ".." in written.parts) and not written.drive and "\0" not in name:
        path, folder = (index.folder / written.as_posix()).resolve(), index.folder.resolve()
        if path.is_relative_to(folder):
            return path.relative_to(folder).as_posix()
    return name


def _differing_folder(name: str, path: Path, index: ImageIndex) -> str | None:
    """The last folder of the name that is not the image's own."""
    theirs = PureWindowsPath(fold(_below_folder(name, index))).parts[:-1]
    pairs = zip(index.folders_of(path)[::-1], theirs[::-1], strict=False) if theirs else ()
    return next((written for ours, written in pairs if ours != written), None)


def _find(label: Label, index: ImageIndex) -> Path:
    name = _below_folder(label.image, index)
    found = index.named(name)
    if not found:
        index.require_readable_format(name)
    try:
        if not found and _is_foreign(name):
            raise DataError(f"{name} leaves the folder {index.folder}, and no image there ends like it.")
        path = index.only(_in_own_split(found, label.split, index), label.image)
        # A match in another folder counts only for a path from another machine whose folder does not exist here.
        folder = _differing_folder(name, path, index)
        if folder and (not _is_foreign(name) or folder in index.folder_names or not index.ends_uniquely(name, path)):
            raise DataError(f"there is no image {label.image} under {index.folder}, only {path}.")
    except DataError as error:
        raise DataError(f"{error} Correct the row or --images.") from None
    return path


def _in_own_split(found: list[Path], split: str | None, index: ImageIndex) -> list[Path]:
    """Numbering may restart in each split's folder. Test images may be standing in for validation images."""
    if len(found) > 1 and split:
        for wanted in (split, "test") if split == "crossval" else (split,):
            folders = (path.relative_to(index.folder).parts[:-1] for path in found)
            if own := [p for p, names in zip(found, folders, strict=True) if wanted in map(split_named_in, names)]:
                return own
    return found
