"""Turns the rows of a user's tables into labels, and finds the image file that each label names."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile
from pathlib import Path, PureWindowsPath

from drbench_datasets.adding.columns import Layout
from drbench_datasets.adding.labels import (
    ABSENT,
    NO,
    SPLIT_WORDS,
    YES,
    Label,
    LabelTable,
    TableOptions,
    as_list,
    checked_table,
    key_of,
    read_class_folders,
    split_named_in,
    splits_named_in,
)
from drbench_datasets.adding.sheets import BINARY_SPREADSHEETS, find_header
from drbench_datasets.errors import DataError, Faults
from drbench_datasets.files import fold
from drbench_datasets.images import ImageIndex


def read_labels(tables: Sequence[Path], images: Path, options: TableOptions, skip: Path) -> LabelTable:
    """Reads the tables or, without any, the class folders in `images`, leaving out the folder `skip`."""
    if tables:
        return read_label_tables(tables, options)
    columns = {fold(name) for role, name in options.columns.items() if role != "grade"}  # that one names a level
    if options.sheet or options.encoding or options.keep or columns - {"none"}:
        raise DataError("Columns, --sheet and --encoding belong to a table. Give it with --labels.")
    return read_class_folders(images, options, skip=skip)


def read_label_tables(paths: Sequence[Path], options: TableOptions | None = None) -> LabelTable:
    """Reads one table, or one for each split, in which case each table's name tells its split."""
    options = options or TableOptions()
    scale = options.scale
    labels, sources, notes = list[Label](), [], []
    for path in paths:
        rows = _Rows(path, find_header(path, options), options.columns, scale, options.keep)
        own, own_notes = rows.read()
        if len(paths) > 1 and "split" not in rows.indices and "split" not in options.columns:
            split = _split_of_list(path)
            own = [replace(label, split=split) for label in own]
            own_notes.append(f"Its images go to {split}.")
        labels += own
        sources.append(f"{rows.graded_by} of {path}")
        notes += [f"{path}: {note}" if len(paths) > 1 else note for note in own_notes]
    table = checked_table(" and ".join(sources), labels, scale, notes, [])
    _require_all_patients_or_none(labels)
    return table


def _split_of_list(path: Path) -> str:
    if split := split_named_in(path.stem) or split_named_in(path.parent.name):
        return split
    raise DataError(
        f"With several --labels each is one split, and the name of {path} does not say which. Put train, val or test "
        "in it; or give --split-column none to join the tables and have them split."
    )


def _require_all_patients_or_none(labels: Sequence[Label]) -> None:
    nameless = [label for label in labels if not label.patient]
    if nameless and any(label.patient is not None for label in labels):
        raise DataError(
            f"{nameless[0].origin}: no patient is named here, or in {len(nameless) - 1:,} more rows, so a patient's "
            "images could be split. Fill in every row (unmerge any cells), or use --patient-column none."
        )


class _Rows(Layout):
    """Turns a table's rows into labels."""

    @cached_property
    def graded_by(self) -> str:
        return f"the column{'s' if len(self.indices['grade']) > 1 else ''} {self.headers('grade')}"

    def read(self) -> tuple[list[Label], list[str]]:
        """Returns the labels, and notes on how they were read."""
        labels, problems, left_out, unmarked = list[Label](), Faults(), [], 0
        for line, cells in self.header.rows():
            if (errors := self.errors(line, cells)) and any(cells[index] for index in self.indices["image"]):
                problems += errors
                continue
            with problems.at(origin := f"{self.path}, line {line}"):
                found = list(self._labels(cells, origin))
                labels += filter(None, found)
                if None in found:
                    left_out.append(line)
                elif "gradable" in self.indices and key_of(self._cell(cells, "gradable")) in ABSENT:
                    unmarked += 1
        problems.raise_any("faulty rows")
        notes = ["Columns: " + ", ".join(f"{role} is {self.headers(role)}" for role in self.indices) + "."]
        if left_out:
            lines = ", ".join(map(str, left_out[:10])) + (", …" if len(left_out) > 10 else "")
            notes.append(f"{len(left_out):,} ungradable or ungraded rows are left out (lines {lines}).")
        if unmarked:
            notes.append(f"{unmarked:,} rows have a grade and nothing in {self.headers('gradable')}, and are kept.")
        return labels, [*notes, *self.notes]

    def _cell(self, cells: Sequence[str], role: str) -> str:
        return cells[self.indices[role][0]] if role in self.indices else ""

    def _labels(self, cells: Sequence[str], origin: str) -> Iterator[Label | None]:
        """Yields a label for each image of the row, or None for an image that is left out."""
        if any(cells[len(self.header.cells) :]):
            raise DataError("the row has more cells than the header. Put a cell with a separator in quotation marks.")
        images, grades = [cells[index] for index in self.indices["image"]], self.indices["grade"]
        hides_errors = self.path.suffix.lower() in BINARY_SPREADSHEETS and "empty" not in self.scale.codes
        is_paired = len(images) == len(grades) and not self.classes
        for position, image in enumerate(images):
            text = cells[grades[position]] if is_paired else self._one_grade_among(cells, grades)
            if image and not text and hides_errors:
                raise DataError(
                    "the grade is empty or an error such as #N/A, which drbench cannot tell apart in this format. Save "
                    "the table as .xlsx or CSV, or leave such rows out with --ungradable empty."
                )
            if self.scale.is_ungradable(text) or not self._is_gradable(self._cell(cells, "gradable")):
                yield None
                continue
            if (grade := self.scale.grade(text)) is None:
                raise DataError(
                    f"the grade '{text[:50]}' is not on the scale of {self.graded_by}. Correct it, list the scale in "
                    "order with --grades, or leave such rows out with --ungradable."
                    + (f" In those lists, write it as {as_list([text[:50]])}." if "," in text else "")
                )
            if not image:
                raise DataError(f"the row has a grade but no image, in {self.graded_by}. Correct or remove it.")
            split, patient = self._split(cells), self._patient(cells, images)
            yield Label(image, grade, split, patient, origin, self.graded_by, kept=self.kept(cells) or None)

    def _one_grade_among(self, cells: Sequence[str], indices: Sequence[int]) -> str:
        absent = ABSENT - self.scale.declared.keys()
        filled = {index: key for index in indices if (key := key_of(cells[index])) not in absent}
        if not self.classes:
            if len(set(filled.values())) > 1:
                raise DataError(
                    f"{self.graded_by} give one image two grades. If the table has two eyes in a row, name both "
                    "images with --image-column A,B, or make one row per image."
                )
            return next((cells[index] for index in filled), "")
        marked = [self.classes[index] for index, key in filled.items() if key not in NO]
        if filled and (len(marked) != 1 or not set(filled.values()) <= YES | NO):
            raise DataError(
                f"with one column per class, exactly one of {self.graded_by} must be 1 and the others 0. Correct the "
                "row, or name the column that marks it in --grades or --ungradable."
            )
        return marked[0] if marked else ""

    def _is_gradable(self, mark: str) -> bool:
        if (passes := self.scale.passes(mark, self.headers("gradable"))) is not None:
            return passes
        raise DataError(
            f"'{mark[:50]}' in the column {self.headers('gradable')} is neither yes nor no. Correct it, leave "
            "such rows out with --ungradable, or use --gradable-column none."
        )

    def _split(self, cells: Sequence[str]) -> str | None:
        split = self._cell(cells, "split")
        if "split" in self.indices and fold(split) not in SPLIT_WORDS:
            raise DataError(
                f"the split '{split[:50]}' in the column {self.headers('split')} is not train, val or test. "
                "Correct it, or use --split-column none. For folds, `bench run --protocol cv` draws its own."
            )
        return SPLIT_WORDS.get(fold(split))

    def _patient(self, cells: Sequence[str], images: Sequence[str]) -> str | None:
        """Returns the row's patient, or "" for a blank cell. Without that column, a row's two eyes are one patient."""
        if "patient" not in self.indices:
            return fold(max(images)) if len(images) > 1 else None
        patient = key_of(self._cell(cells, "patient"))
        return "" if patient in ABSENT or (patient in self.scale.codes and patient.startswith("#")) else patient


def match_labels(table: LabelTable, index: ImageIndex) -> tuple[dict[Path, Label], LabelTable]:
    """Finds each label's image, and sorts them by path, so that the order of the rows does not matter.

    The table comes back with notes on the matching.
    """
    labelled: dict[Path, Label] = {}
    problems, moved = Faults(), []
    for label in table.labels:
        with problems.at(label.origin):
            path = label.file or _find(label, index)
            problems += _contradictions(label, labelled.setdefault(path, label), path, index)
            if _differing_folder(label.image, path, index):
                moved.append(f"{label.image} as {path}")
    other_columns = [note for note in table.notes if "--image-column" in note]
    problems.raise_any("faulty rows", *other_columns)
    notes = [note for note in table.notes if note not in other_columns]
    if repeats := len(table.labels) - len(labelled):
        notes.append(f"{repeats:,} rows repeat an earlier one, and count once.")
    if (unlisted := len(index.paths) - len(labelled)) and not table.labels[0].file:
        notes.append(f"{unlisted:,} images under {index.folder} have no grade in the table, and are left out.")
    if moved:
        notes.append(f"{len(moved):,} paths are not quite those of the one image that they fit, as in {moved[0]}.")
    ordered = dict(sorted(labelled.items(), key=lambda item: item[0].parts))
    return ordered, replace(table, notes=notes)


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
        f"Keep the right one{f' in {label.graded_by}' if fact == 'grade' else ''}."
        for fact in ("grade", "split", "patient", "kept")
        if (here := getattr(label, fact)) != (there := getattr(first, fact))
    ]


def _is_foreign(name: str) -> bool:
    """Whether the path starts anywhere but in the folder of images."""
    written = PureWindowsPath(name)
    return bool(written.anchor) or ".." in written.parts or "://" in name or name.startswith(("~/", "~\\"))


def _below_folder(name: str, index: ImageIndex) -> str:
    """Makes a path relative to the folder of images if it leads there, and returns any other path unchanged."""
    written = PureWindowsPath(name)
    if (written.root or ".." in written.parts) and not written.drive and "\0" not in name:
        path, folder = (index.folder / written.as_posix()).resolve(), index.folder.resolve()
        if path.is_relative_to(folder):
            return path.relative_to(folder).as_posix()
    return name


def _differing_folder(name: str, path: Path, index: ImageIndex) -> str | None:
    """Returns the last folder in the name that differs from the image's own folder at that depth."""
    theirs = PureWindowsPath(fold(_below_folder(name, index))).parts[:-1]
    pairs = zip(index.folders_of(path)[::-1], theirs[::-1], strict=False) if theirs else ()
    return next((written for ours, written in pairs if ours != written), None)


def _omits_folders(name: str, path: Path, index: ImageIndex) -> bool:
    """Whether the name has folders of the image, in order, and no others after those of another machine."""
    folders = [fold(index.folder.absolute().name), *index.folders_of(path)]
    written = PureWindowsPath(fold(name)).parts[:-1]
    if _is_foreign(name):
        written = tuple(dropwhile(lambda folder: folder not in index.folder_names, written))
    remaining = iter(folders)
    return bool(written) and all(folder in remaining for folder in written)


def _find(label: Label, index: ImageIndex) -> Path:
    name = _below_folder(label.image, index)
    found = index.named(name)
    if not found:
        index.require_readable_format(name)
    if len(found) > 1 or any(_differing_folder(name, path, index) for path in found):
        fitting = [path for path in index.named(PureWindowsPath(name).name) if _omits_folders(name, path, index)]
        found = [path for path in fitting if not _differing_folder(name, path, index)] or fitting or found
    try:
        if not found and _is_foreign(name):
            raise DataError(f"{name} leaves the folder {index.folder}, and no image there ends like it.")
        path = index.only(_in_own_split(found, label.split, index), label.image)
        # A match in another folder counts only for a path from another machine whose folder does not exist here.
        folder = None if _omits_folders(name, path, index) else _differing_folder(name, path, index)
        if folder and (not _is_foreign(name) or folder in index.folder_names or not index.ends_uniquely(name, path)):
            raise DataError(f"there is no image {label.image} under {index.folder}, only {path}.")
    except DataError as error:
        raise DataError(f"{error} Correct the row or --images.") from None
    return path


def _in_own_split(found: list[Path], split: str | None, index: ImageIndex) -> list[Path]:
    """Prefers the images in the split's own folder, since numbering may restart in each."""
    if len(found) > 1 and split:
        for wanted in (split, "test") if split == "crossval" else (split,):  # test images may serve for validation
            if own := [path for path in found if wanted in splits_named_in(str(path.relative_to(index.folder).parent))]:
                return own
    return found
