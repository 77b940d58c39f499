"""Images with their grades: what the words in cells and folder names mean, and the labels of class folders."""

import re
import shlex
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from drbench_datasets.cards import GRADE_FOLDERS, whole_number
from drbench_datasets.errors import DataError
from drbench_datasets.files import fold
from drbench_datasets.images import ImageIndex, is_lfs_pointer, unread_problem

MAX_GRADES = 101

ABSENT = frozenset({"", "-", "–", "—", "?", "#n/a", "n/a", "na", "nan", "null"})
YES = frozenset({"1", "true", "t", "yes", "y"})
NO = frozenset({"0", "false", "f", "no", "n"})
FIT = frozenset({"gradable", "gradeable", "readable", "adequate", "sufficient", "acceptable", "usable"}).union(
    {"ok", "pass", "good", "excellent"}
)
UNFIT = frozenset(
    {"unreadable", "inadequate", "insufficient", "unacceptable", "unusable", "reject", "rejected", "fail"}
)
UNGRADABLE = re.compile(r"(un|non|not)[ _-]?grade?able")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["crossval", "dev", "val", "valid", "validation"], "crossval"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_NUMBERED = re.compile(r"(\d+)[ ._-]*[^\W\d].*|[^\W\d]\D*?(\d+)\D*")


def key_of(text: str) -> str:
    """Returns a key that is equal for all spellings of one value, such as `2` and `2.0`."""
    number = whole_number(text)
    return fold(text.strip()) if number is None else str(number)


def words_of(name: str) -> str:
    """Splits a header or a file's name into lower-case words, joined by spaces."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name[:200])
    return re.sub(r"[\W_]+", " ", fold(words)).strip()


def split_named_in(name: str) -> str | None:
    """Returns the split that a name such as `trainLabels` or `b. Testing Set` names, if there is just one."""
    words = (word.removesuffix("set") for word in re.split(r"[ \d]+", words_of(name)))
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


class Scale:
    """Reads grades as `--grades` and `--ungradable` define them."""

    def __init__(self, grades: Sequence[str] = (), ungradable: Sequence[str] = ()) -> None:
        self.declared = {key_of(name): grade for grade, name in enumerate(grades)}
        self.codes = set(map(key_of, ungradable))

    def is_ungradable(self, text: str) -> bool:
        key = key_of(text)
        return key not in self.declared and (key in ABSENT or key in self.codes or bool(UNGRADABLE.fullmatch(key)))

    def grade(self, text: str) -> int | None:
        """Returns the grade that the text means, or None if it is not on the scale."""
        grade = self.declared.get(key_of(text)) if self.declared else whole_number(text)
        return grade if grade is not None and 0 <= grade < MAX_GRADES else None

    def understands(self, text: str) -> bool:
        return self.is_ungradable(text) or self.grade(text) is not None or key_of(text).isdigit()


@dataclass(frozen=True)
class TableOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    """The columns that the user chose, by role, each as a header or as a number from 1."""
    sheet: str | None = None
    grades: Sequence[str] = ()
    """The scale from mildest to worst, where it is not 0, 1, 2 and so on."""
    ungradable: Sequence[str] = ()
    encoding: str | None = None
    keep: str = ""
    """The list of further columns to keep on the dataset's card."""

    @property
    def scale(self) -> Scale:
        return Scale(self.grades, self.ungradable)


@dataclass(frozen=True, slots=True)
class Label:
    image: str
    grade: int
    split: str | None
    patient: str | None
    origin: str
    graded_by: str = ""
    """Where the grade stands, such as `the column 'level'`."""
    file: Path | None = None
    """The image's file, if it is known already, as it is in a class folder."""
    kept: Mapping[str, str] | None = None
    """Its cells in the columns to keep."""


@dataclass(frozen=True)
class LabelTable:
    labels: list[Label]
    num_grades: int
    notes: list[str]
    warnings: list[str] = field(default_factory=list)


def checked_table(source: str, labels: list[Label], scale: Scale, notes: list[str], warnings: list[str]) -> LabelTable:
    """Checks the labels' scale and splits as a whole. `source` tells messages where the grades stand."""
    num_grades = _count_grades(source, labels, len(scale.declared))
    if unused := sorted(set(range(num_grades)) - {label.grade for label in labels}):
        missing = " or ".join(map(str, unused))
        notes = [*notes, f"No image has the grade {missing} in {source}. If the scale is another, give --grades."]
    if not scale.declared and num_grades == len(GRADE_FOLDERS) + 1:
        warnings = [
            *warnings,
            f"The grades in {source} run from 0 to 5. If 5 means ungradable, as in DDR, give --ungradable 5; "
            "if it is a grade, --grades 0,1,2,3,4,5 says so.",
        ]
    splits = {label.split for label in labels}
    if splits != {None} and ("train" not in splits or len(splits) < 2):
        raise DataError(
            f"The splits of {source} need training images and validation or test images. "
            "To have them split, use --split-column none."
        )
    if splits == {"train", "test"}:
        notes = [*notes, "There are no validation rows, so the test rows take their place, as in GDRBench."]
        labels = [replace(label, split="crossval") if label.split == "test" else label for label in labels]
    return LabelTable(labels, num_grades, notes, warnings)


def _count_grades(source: str, labels: Sequence[Label], declared: int) -> int:
    used = {label.grade for label in labels}
    if len(used) < 2:
        raise DataError(f"Images of at least two grades are needed, and there are {len(used)} in {source}.")
    if declared:
        return declared
    count = max(used) + 1
    unused = sorted(set(range(count)) - used)
    if unused == [0]:
        raise DataError(
            f"There is no grade 0 in {source}, so the scale may start at 1. Say which it is, with "
            f"--grades {','.join(map(str, sorted(used)))} or --grades {','.join(map(str, range(count)))}."
        )
    # A gap in a long scale is more likely a code such as 9 or 99 than a grade that nobody has.
    if unused and count > len(GRADE_FOLDERS):
        first = next(label for label in labels if label.grade == max(used))
        raise DataError(
            f"{first.origin}: the grade {first.grade} is off the scale of {first.graded_by}, since no image has the "
            f"grade {unused[-1]}. Correct it, list the scale with --grades, or leave such images out with "
            f"--ungradable {first.grade}."
        )
    return count


def read_class_folders(folder: Path, options: TableOptions | None = None, *, skip: Path | None = None) -> LabelTable:
    """Takes grades from `CLASS/image` or `SPLIT/CLASS/image`. `skip` is our own output, which may lie inside."""
    options = options or TableOptions()
    paths, warnings = _images(ImageIndex(folder, "--images", skip=skip))
    places = {path: path.relative_to(folder).parts[:-1] for path in paths}
    while len({parts[:1] for parts in places.values()}) == 1 and all(len(parts) > 1 for parts in places.values()):
        places = {path: parts[1:] for path, parts in places.items()}  # an archive's own top folder
    splits = _splits(folder, {parts[0] for parts in places.values() if parts})
    depth = 1 if splits else 0
    classes = {path: parts[depth] for path, parts in places.items() if len(parts) > depth}
    if not classes:
        raise DataError(f"{folder} has no class folders with images in them. Give a table of grades with --labels.")
    if loose := [path for path in paths if path not in classes]:
        warnings.append(f"{len(loose):,} images are in no class folder, and are left out, such as {loose[0]}.")

    scale = options.scale
    grades = _grades(folder, sorted(set(classes.values()), key=fold), scale)
    if fold(options.columns.get("split", "")) == "none":
        splits = {}
    labels = [
        Label(path.name, grades[name], splits.get(places[path][0]), None, str(path.parent), "the class folders", path)
        for path, name in classes.items()
        if name in grades
    ]
    order = ", ".join(f"{grades[name]} is '{name}'" for name in sorted(grades, key=grades.__getitem__))
    notes = [f"Grades, from the folders: {order}."]
    if left_out := len(classes) - len(labels):
        notes.append(f"{left_out:,} ungradable images are left out.")
    return checked_table(f"the class folders of {folder}", labels, scale, notes, warnings)


def _images(index: ImageIndex) -> tuple[list[Path], list[str]]:
    """Returns the readable images, and a warning for each kind of file that only seems to be one."""
    pointers = list(filter(is_lfs_pointer, index.paths))
    paths = sorted(set(index.paths) - set(pointers))
    remarks = [
        f"{len(files):,} files are left out, since they cannot be read: {unread_problem(files[0])}"
        for files in (pointers, index.unread())
        if files
    ]
    if not paths:
        raise DataError(f"{index.folder} holds no image that drbench reads.", *remarks)
    return paths, remarks


def _splits(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Maps each top folder's name to its split. The result is empty if the top folders are the classes."""
    splits = {name: split for name in sorted(names) if (split := split_named_in(name))}
    if splits and (len(splits) < len(names) or len(set(splits.values())) < len(splits)):
        raise DataError(
            f"{folder} has the folders {', '.join(sorted(names))[:300]}, where there may be one each for train, val "
            "and test. Move the others out of it."
        )
    return splits


def _grades(folder: Path, names: Sequence[str], scale: Scale) -> dict[str, int]:
    """Maps each class folder's name to its grade, and leaves out the ungradable ones."""

    def spellings(name: str) -> list[str]:
        numbered = _NUMBERED.fullmatch(name)
        return [name, numbered[1] or numbered[2]] if numbered else [name]

    graded = [name for name in names if not any(map(scale.is_ungradable, spellings(name)))]
    grades = {
        name: grade for name in graded for each in spellings(name)[::-1] if (grade := scale.grade(each)) is not None
    }
    keys = list(dict.fromkeys(map(key_of, graded)))
    if len(grades) == len(graded) and len(set(grades.values())) == len(keys):
        return grades
    if not scale.declared and set(keys) <= set(GRADE_FOLDERS):
        return {name: GRADE_FOLDERS.index(key_of(name)) for name in graded}
    # Names that were made to sort, such as a_none and b_mild. Any others would put `mild` before `none`.
    if not scale.declared and string.ascii_lowercase.startswith("".join(key[0] for key in keys)):
        return {name: keys.index(key_of(name)) for name in graded}
    strays = ", ".join(name for name in graded if name not in grades)[:300]
    problem = f"--grades lacks {strays}" if scale.declared and strays else "their names do not give their order"
    raise DataError(
        f"{folder} has the class folders {shlex.quote(','.join(graded)[:300])}, and {problem}. List them from mildest "
        "to worst with --grades, and any to leave out with --ungradable; or give a table with --labels."
    )
