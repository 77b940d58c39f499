"""Decides which column of a label table holds the image, grade, split and patient, or asks the user."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from drbench_datasets.adding.labels import NEGATED_HEADER, NO, SPLIT_WORDS, YES, Scale, as_list, key_of, words_of
from drbench_datasets.adding.sheets import (
    ANY_NAME,
    EYE_IMAGE_HEADER,
    HEADERS,
    SCALE_HEADER,
    Column,
    Header,
    indices_named,
)
from drbench_datasets.errors import DataError
from drbench_datasets.files import fold

_OPTIONAL = ("split", "patient", "gradable")
_SHOWN_COLUMNS = 20
_ERROR_VALUE = re.compile(r"#(n/[ad]|nv|[^\W\d][\w/ ]*[!?])|err:\d+", re.IGNORECASE)

_OTHER_SUBJECT_HEADER = (
    r".*(educat|income|social|activity|pain|glaucoma|cataract|hypertens|kidney|renal|hba1c|glucose|insulin|blur|noise|"
    r"zoom|exposure|confiden|\b(age|amd|ckd|bmi|diabetes)\b).*"
)
"""Matches a header that is the level of something that is seldom the task, as in `education level`."""
_VAGUE_GRADE_HEADER = r".*(score|scale|grad(e|ing)|rating|category|severity|retinopathy|\bdr\b).*"
_NO_GRADE_HEADER = (
    r".*(dme|edema|macul|quality|grade?ab|confiden|duration|hospital|clinic|camera|device|cent(er|re)|\b(age|sex|gender|"
    r"ethnicity|race|site|visit|view|field|split|k?fold|batch|year|month|day|count|index|id)s?\b).*"
)
_FITNESS_HEADER = rf".*(grade?ab|readab|assessab|evaluab|usable|adequa|\b(qc|iqa?)\b).*|{NEGATED_HEADER}"
_FOLD_HEADER = r".*(split|subset|partition|\b(k?folds?|set|usage|train(ing)?|val(id(ation)?)?|test|holdout)\b).*"
_NO_PHOTOGRAPH_HEADER = r".*(mask|seg|thumb|overlay|annotation|report).*"
_LEFT_HEADER, _RIGHT_HEADER = r".*\b(left|l|os|le)\b.*", r".*\b(right|r|od|re)\b.*"


class Layout:
    """Which columns of a table hold what. Raises `DataError` with a question where it is in doubt."""

    def __init__(
        self, path: Path, header: Header, named: Mapping[str, str], scale: Scale, keep: str = "", *, graded: bool = True
    ) -> None:
        self.header, self.path, self.scale, self._columns = header, path, scale, header.columns()
        self._where = f"{path}, line {header.line}" if header.line else str(path)
        self._chosen: dict[str, list[Column]] = {}
        self.classes: dict[int, str] = {}
        """The class that each column marks, in a table with one column for each class."""
        self.notes: list[str] = []
        self._choose(named, graded)
        self.indices = {role: [each.index for each in self._chosen[role]] for role in HEADERS if self._chosen.get(role)}
        """The columns of each role that the table has. There are several for two eyes, or one for each class."""
        self._kept = self._named("keep", keep) if keep else []  # last, so that keeping a column changes no role

    def kept(self, cells: Sequence[str]) -> dict[str, str]:
        """Returns a row's cells in the columns to keep, by the words of their headers."""
        return {words_of(each.header) or f"column {each.index + 1}": cells[each.index] for each in self._kept}

    def errors(self, line: int, cells: Sequence[str]) -> list[str]:
        """Returns a problem for each used cell of a row that holds a spreadsheet's error, such as #N/A."""
        return [
            f"{self.path}, line {line}: the cell {_letters(each.index)}{line}, in the column '{each.header}', holds "
            f"{cell} in place of a value. Correct it, or have a spreadsheet program compute and save the table."
            + (f" To leave such rows out, give --ungradable {as_list([cell])}." if role == "grade" else "")
            for role, columns in {**self._chosen, "keep": self._kept}.items()
            for each in columns
            if _ERROR_VALUE.fullmatch(cell := cells[each.index]) and key_of(cell) not in self.scale.codes
        ]

    def headers(self, role: str) -> str:
        names = [f"'{self.header.cells[index]}'" for index in self.indices.get(role, [])]
        return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

    def _choose(self, named: Mapping[str, str], graded: bool) -> None:
        for role, name in named.items():
            self._chosen[role] = [] if role in _OPTIONAL and fold(name) == "none" else self._named(role, name)
        if "image" not in named:
            self._chosen["image"] = self._image()
        for role in (role for role in _OPTIONAL if role not in named):
            self._chosen[role] = self._optional(role)
        if "grade" not in named:
            self._chosen["grade"] = self._grade() if graded else []
        images, grades = len(self._chosen["image"]), len(self._chosen["grade"])
        if images > 1 and grades not in (0, 1, images) and not self.classes:
            raise DataError(f"{self._where}: give a --grade-column for each --image-column, or one for all of them.")
        unfilled = {role for role in _OPTIONAL if role not in named and not self._chosen[role]}
        self.notes += [
            f"{column} is not read as a split, which holds train, val and test and no fold numbers. "
            "`bench run --protocol cv` draws its own folds."
            for column in self._free
            if "split" in unfilled and column.is_named(_FOLD_HEADER) and column.holds_few_values
        ]
        if "patient" in unfilled and (found := [column for column in self._free if column.may_name_patients]):
            raise self._doubt("patient", found, [column for column in found if all(column.keys)])
        if "gradable" in unfilled and (found := list(filter(self._rejects, self._free))):
            usable = [each for each in found if all(self.scale.passes(cell, "") is not None for cell in each.cells)]
            raise self._doubt("gradable", found, usable)

    def _doubt(self, role: str, found: Sequence[Column], usable: Sequence[Column]) -> DataError:
        flags = " or ".join(f"{_flag(role)} {choice}" for choice in [*(each.index + 1 for each in usable), "none"])
        return DataError(f"{self._where}: {' or '.join(map(str, found))} may be the {role} column. Give {flags}.")

    def _rejects(self, column: Column) -> bool:
        """Whether the column seems to call an image ungradable that has a grade."""
        unread = set() if column.is_named(_FITNESS_HEADER) and column.holds_yes_or_no else YES | NO | self.scale.codes
        return not column.is_named(r".*(dme|edema|macul).*") and any(
            key_of(cell) not in unread
            and self.scale.passes(cell, column.header) is False
            and not all(self.scale.is_ungradable(grade.cells[row]) for grade in self._chosen["grade"])
            for row, cell in enumerate(column.cells)
        )

    @property
    def _free(self) -> list[Column]:
        taken = {column.index for columns in self._chosen.values() for column in columns}
        return [column for column in self._columns if column.index not in taken]

    def _named(self, role: str, name: str) -> list[Column]:
        parts = indices_named(name, self.header.cells)
        if not parts or (len(parts) > 1 and role in _OPTIONAL):
            there = ", ".join(filter(None, self.header.cells))[:1000]
            raise DataError(f"{self._where}: there is no column '{name}', only {there}. Correct {_flag(role)}.")
        return [self._only(role, [self._columns[index] for index in part]) for part in parts]

    def _only(self, role: str, candidates: Sequence[Column]) -> Column:
        """Returns the one candidate. With none or several, it asks."""
        if len(candidates) == 1:
            return candidates[0]
        start = f"the {role}" if candidates else f"no column is named like the {role}, which"
        candidates = candidates or [column for column in self._free if column.values]
        shown = " or ".join(map(str, candidates[:_SHOWN_COLUMNS])) or "no other column"
        question = f"{self._where}: {start} could be in {shown}. Choose with {_flag(role)}."
        if role in ("image", "grade") and (eyes := _numbers_of_both_eyes(candidates)):
            question += f" If each eye has its own, give both: --{role}-column {eyes}."
        raise DataError(question)

    def _image(self) -> list[Column]:
        free = self._free
        files = [column for column in free if column.holds_file_names and not column.is_named(_NO_PHOTOGRAPH_HEADER)]
        named = [column for column in free if column.is_named(HEADERS["image"])]
        sided = [column for column in free if column.is_named(EYE_IMAGE_HEADER)] or files
        if not named and (eyes := _numbers_of_both_eyes(sided)):
            raise DataError(
                f"{self._where}: the table has two eyes in a row, in {' and '.join(map(str, sided))}. Give "
                f"--image-column {eyes} with their grades as --grade-column A,B, or make one row per image."
            )
        vague = [column for column in free if column.is_named(ANY_NAME)]
        chosen = self._only("image", named or vague or files)
        others = [column for column in files if _stems(column) != _stems(chosen)]
        # Where one row's number is another row's file, the wrong column would find images too.
        rivals = [column for column in others if set(_stems(column)) & set(_stems(chosen)) - {""}]
        if not (named or chosen.holds_file_names):
            chosen = self._only("image", [chosen, *rivals])
        self.notes += [f"{each} may name the images. If so, give --image-column {each.index + 1}." for each in others]
        return [chosen]

    def _optional(self, role: str) -> list[Column]:
        found = [column for column in self._free if column.is_named(HEADERS[role])]
        if role == "patient" and not found and len(self._chosen["image"]) > 1:
            found = [column for column in self._free if column.is_named("id")]
        if role == "split" and not found:
            found = [each for each in self._free if len(each.distinct) > 1 and {*each.keys} <= SPLIT_WORDS.keys()]
        return [self._only(role, found)] if found else []

    def _grade(self) -> list[Column]:
        free, declared = self._free, self.scale.declared
        candidates = _grade_candidates(free, declared)
        marks = [column for column in free if column.holds_yes_or_no]
        names = {words_of(name): name for name in [*declared, *self.scale.codes]}
        classes = [column for column in marks if words_of(column.header) in names]
        has_own_column = any(column.distinct & declared.keys() for column in candidates if column not in classes)
        if declared and not has_own_column and {*map(words_of, declared)} <= {words_of(c.header) for c in classes}:
            self.classes = {column.index: names[words_of(column.header)] for column in classes}
            return classes
        classes = _class_columns(free)
        if classes and all(column in classes and len(classes) > 2 for column in candidates):
            listed = as_list(column.header for column in classes)
            raise DataError(
                f"{self._where}: the table has one column per class. Name those columns from mildest to worst with "
                f"--grades, which takes a list such as {listed}; or choose a single one with --grade-column."
            )
        filled = [column for column in free if column.values]
        if not self.header.line and len(filled) == 1:
            return filled
        return [self._only("grade", candidates)]


def _letters(index: int) -> str:
    """Names a column as spreadsheets do."""
    return (_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _flag(role: str) -> str:
    return "--keep-columns" if role == "keep" else f"--{role}-column"


def _numbers_of_both_eyes(columns: Sequence[Column]) -> str:
    left, right = ([column for column in columns if column.is_named(side)] for side in (_LEFT_HEADER, _RIGHT_HEADER))
    return f"{left[0].index + 1},{right[0].index + 1}" if len(left) == len(right) == 1 and left != right else ""


def _stems(column: Column) -> list[str]:
    return [key_of(PureWindowsPath(cell).stem if column.holds_file_names else cell) for cell in column.cells]


def _grade_candidates(columns: Sequence[Column], declared: Collection[str]) -> list[Column]:
    """Returns the columns that could be the grade. `declared` is from `--grades`."""

    def fits(column: Column) -> bool:
        inside = sum(value in declared for value in column.values)
        return inside > len(column.values) / 2 if declared else bool(column.values)

    named = [column for column in columns if column.is_named(HEADERS["grade"])]
    scales = [column for column in columns if column.is_named(SCALE_HEADER) and fits(column)]
    found = list(filter(fits, named)) or scales or named
    others = [column for column in columns if found and column not in found and fits(column)]
    rivals = [column for column in others if _is_rival(column, found[0]) and not _says_the_same(column, found[0])]
    return sorted([*found, *rivals], key=lambda column: column.index)


def _class_columns(columns: Sequence[Column]) -> list[Column]:
    """Finds the longest run of yes-or-no columns of which most rows mark one, and none marks two."""
    columns = [column for column in columns if column.holds_yes_or_no]
    longest: list[Column] = []
    for start in range(len(columns)):
        marked: set[int] = set()
        for end in range(start, len(columns)):
            rows = {row for row, key in enumerate(columns[end].keys) if key in YES}
            if rows & marked:
                break
            marked |= rows
            if len(marked) >= 0.9 * len(columns[end].keys) and end - start >= max(1, len(longest)):
                longest = list(columns[start : end + 1])
    return longest


def _is_unexplained_scale(column: Column) -> bool:
    is_named_so = column.is_named(_VAGUE_GRADE_HEADER) or column.is_named(SCALE_HEADER)
    has_levels = column.holds_few_values and len(column.distinct) > 2
    is_explained = column.is_named(_NO_GRADE_HEADER) or column.may_name_patients
    return (column.holds_a_scale or (is_named_so and has_levels)) and not is_explained


def _is_rival(column: Column, chosen: Column) -> bool:
    """Whether it is as likely to be the grade as `chosen`, whose header names a grade."""
    names_a_scale = column.is_named(SCALE_HEADER) and not column.is_named(_NO_GRADE_HEADER)
    if names_a_scale and not _pairs(column, chosen):  # the other eye's
        return True
    if not _is_unexplained_scale(column):
        return False
    if chosen.is_named(_OTHER_SUBJECT_HEADER) or len(chosen.distinct) <= 2:
        return True
    is_coarser = len(set(_pairs(chosen, column))) == len(chosen.distinct) > len(column.distinct)
    return names_a_scale and column.holds_a_scale and not (is_coarser or chosen.is_named(SCALE_HEADER))


def _pairs(first: Column, second: Column) -> list[tuple[str, str]]:
    return [(ours, theirs) for ours, theirs in zip(first.keys, second.keys, strict=True) if ours and theirs]


def _says_the_same(column: Column, chosen: Column) -> bool:
    """Whether the column is a copy of the chosen grades, or holds their names."""
    pairs = set(_pairs(column, chosen))
    is_one_to_one = len(pairs) == len(column.distinct) == len(chosen.distinct)
    return is_one_to_one and all(ours == theirs or not ours.isdecimal() for ours, theirs in pairs)
