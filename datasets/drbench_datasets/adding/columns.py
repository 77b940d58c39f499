"""Decides which column of a label table holds the image, grade, split and patient, or asks the user."""

import shlex
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from drbench_datasets.adding.labels import YES, Scale, key_of, words_of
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

_OPTIONAL = {"split": "a split", "patient": "a patient", "gradable": "a mark of gradability"}
_SHOWN_COLUMNS = 20

_OTHER_SUBJECT_HEADER = (
    r".*(educat|income|social|activity|pain|glaucoma|cataract|hypertens|kidney|renal|hba1c|glucose|insulin|blur|noise|"
    r"zoom|exposure|confiden|\b(age|amd|ckd|bmi|diabetes)\b).*"
)
"""Matches a header that is the level of something that is seldom the task, as in `education level`."""
_VAGUE_GRADE_HEADER = r".*(score|scale|grad(e|ing)|rating|category|severity|retinopathy|\bdr\b).*"
_NO_GRADE_HEADER = (
    r".*(dme|edema|macul|quality|grade?ab|confiden|duration|hospital|clinic|camera|device|cent(er|re)|\b(age|sex|gender|"
    r"ethnicity|race|site|visit|view|field|k?fold|batch|year|month|day|count|index|id)s?\b).*"
)
_NO_PHOTOGRAPH_HEADER = r".*(mask|seg|thumb|overlay|annotation|report).*"
_LEFT_HEADER, _RIGHT_HEADER = r".*\b(left|l|os|le)\b.*", r".*\b(right|r|od|re)\b.*"


class Layout:
    """Which columns of a table hold what. Raises `DataError` with a question where it is in doubt."""

    def __init__(
        self, path: Path, header: Header, named: Mapping[str, str], scale: Scale, keep: str = "", *, graded: bool = True
    ) -> None:
        self.header, self._scale, self._columns = header, scale, header.columns()
        self._where = f"{path}, line {header.line}" if header.line else str(path)
        self._chosen: dict[str, list[Column]] = {}
        self.classes: dict[int, str] = {}
        """The class that each column marks, in a table with one column for each class."""
        self.warnings: list[str] = []
        self._choose(named, graded)
        self.indices = {role: [each.index for each in self._chosen[role]] for role in HEADERS if self._chosen.get(role)}
        """The columns of each role that the table has. There are several for two eyes, or one for each class."""
        self._kept = self._named("keep", keep) if keep else []  # last, so that keeping a column changes no role

    def kept(self, cells: Sequence[str]) -> dict[str, str]:
        """Returns a row's cells in the columns to keep, by the words of their headers."""
        return {words_of(each.header) or f"column {each.index + 1}": cells[each.index] for each in self._kept}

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
        for role in _OPTIONAL:
            if role not in named and not (role == "patient" and self._chosen[role]):
                lookalikes = [column for column in self._free if column.looks_like(role)]
                self._warn_unused(lookalikes, _OPTIONAL[role], role)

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
        if len(candidates) == 1:
            return candidates[0]
        if not candidates:
            raise self._question(role, [column for column in self._free if column.values], "no column is named like")
        raise self._question(role, candidates)

    def _question(self, role: str, candidates: Sequence[Column], doubt: str = "") -> DataError:
        shown = " or ".join(map(str, candidates[:_SHOWN_COLUMNS])) or "no other column"
        start = f"{doubt} the {role}, which" if doubt else f"the {role}"
        question = f"{self._where}: {start} could be in {shown}. Choose with {_flag(role)}."
        if role in ("image", "grade") and (eyes := _numbers_of_both_eyes(candidates)):
            question += f" If each eye has its own, give both: --{role}-column {eyes}."
        return DataError(question)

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
        if rivals and not (named or chosen.holds_file_names):
            raise self._question("image", [chosen, *rivals])
        self._warn_unused(others, "the image", "image")
        return [chosen]

    def _optional(self, role: str) -> list[Column]:
        found = [column for column in self._free if column.is_named(HEADERS[role])]
        if role == "patient" and not found and len(self._chosen["image"]) > 1:
            found = [column for column in self._free if column.is_named("id")]
        return [self._only(role, found)] if found else []

    def _grade(self) -> list[Column]:
        free, declared = self._free, self._scale.declared
        candidates, doubts = _grade_candidates(free, declared)
        marks = [column for column in free if column.holds_yes_or_no]
        names = {words_of(name): name for name in [*declared, *self._scale.codes]}
        classes = [column for column in marks if words_of(column.header) in names]
        has_own_column = any(column.distinct & declared.keys() for column in candidates if column not in classes)
        if declared and not has_own_column and {*map(words_of, declared)} <= {words_of(c.header) for c in classes}:
            self.classes = {column.index: names[words_of(column.header)] for column in classes}
            return classes
        classes = _class_columns(free)
        if classes and all(column in classes and len(classes) > 2 for column in candidates):
            listed = shlex.quote(",".join(column.header for column in classes))
            raise DataError(
                f"{self._where}: the table has one column per class. Name those columns from mildest to worst with "
                f"--grades, which takes a list such as {listed}; or choose a single one with --grade-column."
            )
        filled = [column for column in free if column.values]
        if not self.header.line and len(filled) == 1:
            return filled
        chosen = self._only("grade", candidates)
        self._warn_unused(doubts, "a grade", "grade")
        return [chosen]

    def _warn_unused(self, columns: Sequence[Column], kind: str, role: str) -> None:
        for column in columns:
            name = shlex.quote(column.header) if column.header and not column.header.isdecimal() else column.index + 1
            self.warnings.append(
                f"{self._where}: {column} looks like {kind}, and is not used. To use it, give --{role}-column {name}."
            )


def _flag(role: str) -> str:
    return "--keep-columns" if role == "keep" else f"--{role}-column"


def _numbers_of_both_eyes(columns: Sequence[Column]) -> str:
    left, right = ([column for column in columns if column.is_named(side)] for side in (_LEFT_HEADER, _RIGHT_HEADER))
    return f"{left[0].index + 1},{right[0].index + 1}" if len(left) == len(right) == 1 and left != right else ""


def _stems(column: Column) -> list[str]:
    return [key_of(PureWindowsPath(cell).stem if column.holds_file_names else cell) for cell in column.cells]


def _grade_candidates(columns: Sequence[Column], declared: Collection[str]) -> tuple[list[Column], list[Column]]:
    """Returns the columns that could be the grade, and others to warn about. `declared` is from `--grades`."""

    def fits(column: Column) -> bool:
        inside = sum(value in declared for value in column.values)
        return inside > len(column.values) / 2 if declared else bool(column.values)

    named = [column for column in columns if column.is_named(HEADERS["grade"])]
    scales = [column for column in columns if column.is_named(SCALE_HEADER) and fits(column)]
    found = list(filter(fits, named)) or scales or named
    if not found:
        return [], []
    others = [
        column for column in columns if column not in found and fits(column) and not _says_the_same(column, found[0])
    ]
    rivals = [column for column in others if _is_rival(column, found[0])]
    doubts = [column for column in others if column not in rivals and _is_unexplained_scale(column)]
    return sorted([*found, *rivals], key=lambda column: column.index), doubts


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
    is_explained = column.is_named(_NO_GRADE_HEADER) or column.looks_like("patient")
    return (column.holds_a_scale or (is_named_so and has_levels)) and not is_explained


def _is_rival(column: Column, chosen: Column) -> bool:
    """Whether it is as likely to be the grade as `chosen`, whose header names a grade."""
    names_a_scale = column.is_named(SCALE_HEADER) and not column.is_named(_NO_GRADE_HEADER)
    if names_a_scale and not _pairs(column, chosen):  # the other eye's
        return True
    if not _is_unexplained_scale(column):
        return False
    if chosen.is_named(_OTHER_SUBJECT_HEADER):
        return True
    if len(chosen.distinct) <= 2:
        return names_a_scale or column.is_named(_VAGUE_GRADE_HEADER) or _is_summarised_by(column, chosen)
    is_coarser = len(set(_pairs(chosen, column))) == len(chosen.distinct) > len(column.distinct)
    return names_a_scale and column.holds_a_scale and not (is_coarser or chosen.is_named(SCALE_HEADER))


def _pairs(first: Column, second: Column) -> list[tuple[str, str]]:
    return [(ours, theirs) for ours, theirs in zip(first.keys, second.keys, strict=True) if ours and theirs]


def _says_the_same(column: Column, chosen: Column) -> bool:
    """Whether the column is a copy of the chosen grades, or holds their names."""
    pairs = set(_pairs(column, chosen))
    is_one_to_one = len(pairs) == len(column.distinct) == len(chosen.distinct)
    return is_one_to_one and all(ours == theirs or not ours.isdecimal() for ours, theirs in pairs)


def _is_summarised_by(scale: Column, flag: Column) -> bool:
    """Whether the flag follows from the scale in all or most rows, as `referable` does from the grade."""
    pairs = _pairs(scale, flag)
    if len(set(pairs)) == len(dict(pairs)):
        return True
    numbers = [(int(grade), mark == pairs[0][1]) for grade, mark in pairs if len(grade) == 1 and grade.isdecimal()]
    try:
        return abs(statistics.correlation([grade for grade, _ in numbers], [mark for _, mark in numbers])) > 0.5
    except statistics.StatisticsError:
        return False
