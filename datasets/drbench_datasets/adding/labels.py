"""Images with their grades: what the words in cells and folder names mean, and the labels of class folders."""

import csv
import re
import shlex
import string
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from drbench_datasets.cards import GRADE_FOLDERS, whole_number
from drbench_datasets.errors import DataError
from drbench_datasets.files import fold
from drbench_datasets.images import ImageIndex, is_lfs_pointer, unread_problem
from drbench_datasets.root import SPLITS

MAX_GRADES = 101

ABSENT = frozenset({"", "-", "–", "—", "?", "#n/a", "n/a", "na", "nan", "null"})
YES = frozenset({"1", "true", "t", "yes", "y"})
NO = frozenset({"0", "false", "f", "no", "n"})
_FIT = re.compile(r"grade?able|readable|adequate|sufficient|acceptable|usable|ok|pass|good|excellent")
_UNFIT = re.compile(r"un(readable|acceptable|usable)|in(adequate|sufficient)|reject(ed)?|fail")
UNGRADABLE = re.compile(r"(un|non|not)[ _-]?grade?able")
NEGATED_HEADER = rf".*\b({UNGRADABLE.pattern}|unreadable|unusable|reject(ed)?|excluded?)\b.*"
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "trainvalid", "trainvalidation"], "train"),
    **dict.fromkeys(["crossval", "dev", "val", "valid", "validation"], "crossval"),
    **dict.fromkeys(["test", "testing"], "test"),
}

PATIENT_CODE = re.compile(r"(p|pt|pat|patient|sub|subj|subject)[ _-]?\d+")
SEVERITY_WORDS = re.compile(r"mild|moderate|severe|prolifer|pdr")

_NUMBERED = re.compile(r"(\d+)[ ._-]*[^\W\d].*|[^\W\d]\D*?(\d+)\D*")


def key_of(text: str) -> str:
    """Returns a key that is equal for all spellings of one value, such as `2` and `2.0`."""
    number = whole_number(text)
    return fold(text.strip()) if number is None else str(number)


def words_of(name: str) -> str:
    """Splits a header or a file's name into lower-case words, joined by spaces."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name[:200])
    return re.sub(r"[\W_]+", " ", fold(words)).strip()


def splits_named_in(name: str) -> set[str]:
    """Returns the splits that a name such as `trainLabels` or `b. Testing Set` names."""
    words = (word.removesuffix("set") for word in re.split(r"[ \d]+", words_of(name)))
    return {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}


def split_named_in(name: str) -> str | None:
    """Returns the one split that the name stands for. Training and validation images together are for training."""
    splits = splits_named_in(name)
    return "train" if splits == {"train", "crossval"} else splits.pop() if len(splits) == 1 else None


def read_list(text: str) -> list[str]:
    """Reads a flag's list as a row of CSV, so that an item in quotation marks may hold a comma."""
    cells = (cell.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for cell in row)
    return list(dict.fromkeys(filter(None, cells)))


def as_list(items: Iterable[str]) -> str:
    """Writes a list as it must be typed after a flag."""
    return shlex.quote(",".join(f'"{item}"' if "," in item else item for item in items))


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

    def passes(self, mark: str, header: str) -> bool | None:
        """Reads a mark of gradability, and returns None if it is none. Yes means no under a header like `rejected`."""
        key = key_of(mark)
        if key in YES or key in NO:
            return (key in YES) != bool(re.fullmatch(NEGATED_HEADER, words_of(header)))
        if key in self.codes or _UNFIT.fullmatch(key) or UNGRADABLE.fullmatch(key):
            return False
        return True if key in ABSENT or _FIT.fullmatch(key) else None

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
    is_declared: bool = False
    """Whether `--grades` gave the scale."""


def checked_table(source: str, labels: list[Label], scale: Scale, notes: list[str], warnings: list[str]) -> LabelTable:
    """Checks the labels' scale and splits as a whole. `source` tells messages where the grades stand."""
    num_grades = _count_grades(source, labels, len(scale.declared))
    if unused := " or ".join(map(str, sorted(set(range(num_grades)) - {label.grade for label in labels}))):
        notes = [*notes, f"No image has the grade {unused} in {source}. If the scale is another, give --grades."]
    splits = {label.split for label in labels}
    if splits != {None} and ("train" not in splits or len(splits) < 2):
        raise DataError(
            f"The splits of {source} need training images and validation or test images. "
            "To have them split, use --split-column none."
        )
    if splits == {"train", "test"}:
        notes = [*notes, "There are no validation rows, so the test rows take their place, as in GDRBench."]
        labels = [replace(label, split="crossval") if label.split == "test" else label for label in labels]
    return LabelTable(labels, num_grades, notes, warnings, bool(scale.declared))


def require_usable_splits(labels: Sequence[Label], table: LabelTable, *causes: str) -> None:
    """Asks if the training images lack a grade, or another split lacks grades that ten of its images should have."""
    grades = {split: Counter(each.grade for each in labels if each.split == split) for split in SPLITS}
    totals = Counter(label.grade for label in labels)
    if len(totals) < 2 or (labels[0].split and not (grades["train"] and grades["crossval"])):
        raise DataError(*causes, "Too few images are left to train and validate on two grades. Add more.")
    for split, own in grades.items():
        lacking = sorted(totals.keys() - own.keys())
        expected = own.total() * sum(totals[grade] for grade in lacking) / max(1, len(labels) - own.total())
        if own and lacking and (split == "train" or expected >= 10) and not table.is_declared:
            raise DataError(
                *causes,
                f"No image of the split {split} has the grade {' or '.join(map(str, lacking))}, which the others have, "
                "so their labels may be on different scales. Correct them, or confirm the scale with "
                f"--grades {as_list(map(str, range(table.num_grades)))}.",
            )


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
    """Takes grades from one level of folders, and any splits from another. `skip` is our own output."""
    options = options or TableOptions()
    paths, warnings = _images(ImageIndex(folder, "--images", skip=skip))
    levels: dict[int, dict[Path, str]] = {}
    for path in paths:
        for level, name in enumerate(path.relative_to(folder).parts[:-1], 1):
            levels.setdefault(level, {})[path] = name
    # A level of one name, such as an archive's own top folder, tells nothing.
    levels = {level: names for level, names in levels.items() if len(set(names.values())) > 1}
    splits: dict[Path, str | None] = {}
    for level, own in list(levels.items()):
        if _are_splits(folder, set(own.values()), is_top=level == min(levels) and not splits):
            splits = splits or {path: split_named_in(name) for path, name in own.items()}
            del levels[level]
    if not levels:
        raise DataError(f"{folder} has no class folders with images in them. Give a table of grades with --labels.")
    classes = levels[_level_of_grades(folder, levels, options)]
    classes = {path: name for path, name in classes.items() if path in splits or not splits}
    if loose := [path for path in paths if path not in classes]:
        warnings.append(f"{len(loose):,} images are in no class folder, and are left out, such as {loose[0]}.")

    scale, names = options.scale, sorted(set(classes.values()), key=fold)
    if (grades := _grades(names, scale)) is None:
        strays = [name for name in names if _grades([name], scale) is None] if scale.declared else []
        problem = f"--grades lacks {', '.join(strays)[:300]}" if strays else "their names do not give their order"
        raise DataError(
            f"{folder} has the class folders {as_list(names[:30])}, and {problem}. List them from mildest to worst "
            "with --grades, and any to leave out with --ungradable; or give a table with --labels."
        )
    splits = {} if fold(options.columns.get("split", "")) == "none" else splits
    labels = [
        Label(path.name, grades[name], splits.get(path), None, str(path.parent), "the class folders", path)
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


def _are_splits(folder: Path, names: Collection[str], *, is_top: bool) -> bool:
    splits = set(map(split_named_in, names))
    if is_top and any(splits) and (None in splits or len(splits) < len(names)):
        raise DataError(
            f"{folder} has the folders {', '.join(sorted(names))[:300]}, where there may be one each for train, val "
            "and test. Move the others out of it."
        )
    return None not in splits


def _level_of_grades(folder: Path, levels: Mapping[int, Mapping[Path, str]], options: TableOptions) -> int:
    """Returns the level that the user chose, or else the only one that can hold the grades."""
    scale, chosen, top = options.scale, options.columns.get("grade", ""), levels[min(levels)]
    names = {n: sorted(set(own.values()), key=fold) for n, own in levels.items() if len(own) > len(top) / 2}
    ordered = {n: set(grades.values()) for n in names if (grades := _grades(names[n], scale))}
    # The numbers of patients have gaps, or say what they are.
    found = [
        n
        for n, grades in ordered.items()
        if (scale.declared or max(grades) <= max(len(grades) + 1, len(GRADE_FOLDERS)))
        and not all(PATIENT_CODE.fullmatch(fold(name)) for name in names[n])
    ]
    if scale.declared:
        found = [n for n in found if scale.declared.keys() & map(key_of, names[n])] or found
    else:  # words are rivals if they tell of severity, or if the numbers are too many to be a usual scale
        is_long = any(len(ordered[n]) > len(GRADE_FOLDERS) for n in found)
        found += [n for n in names.keys() - ordered if is_long or SEVERITY_WORDS.search(fold(" ".join(names[n])))]
    if chosen in set(map(str, names)):
        return int(chosen)
    if len(found) < 2 and not chosen:
        return min(found or [n for n in names if len(names[n]) <= MAX_GRADES] or names)
    shown = " or ".join(f"--grade-column {n} (for {as_list(names[n][:8])})" for n in sorted(names if chosen else found))
    raise DataError(f"The grades could be at several levels of the folders in {folder}. Choose one with {shown}.")


def _grades(names: Sequence[str], scale: Scale) -> dict[str, int] | None:
    """Maps each gradable class folder's name to its grade. Returns None if the names do not give their order."""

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
    return None
