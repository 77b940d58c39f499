"""Which of a table's columns could be its grades."""

import statistics
from collections.abc import Collection, Sequence

from drbench_datasets.column_kinds import (
    HEADERS,
    NO_GRADE_HEADER,
    OTHER_SUBJECT_HEADER,
    SCALE_HEADER,
    VAGUE_GRADE_HEADER,
    Column,
)
from drbench_datasets.label_values import YES


def grade_candidates(columns: Sequence[Column], declared: Collection[str]) -> tuple[list[Column], list[Column]]:
    """The columns that could be meant, and others to warn about. `declared` is the scale of `--grades`."""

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


def class_columns(columns: Sequence[Column]) -> list[Column]:
    """The longest run of yes-or-no columns of which most rows mark one, and none marks two."""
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
    is_named_so = column.is_named(VAGUE_GRADE_HEADER) or column.is_named(SCALE_HEADER)
    has_levels = column.holds_few_values and len(column.distinct) > 2
    is_explained = column.is_named(NO_GRADE_HEADER) or column.looks_like("patient")
    return (column.holds_a_scale or (is_named_so and has_levels)) and not is_explained


def _is_rival(column: Column, chosen: Column) -> bool:
    """Whether it is as likely to be the grade as `chosen`, whose header names a grade."""
    names_a_scale = column.is_named(SCALE_HEADER) and not column.is_named(NO_GRADE_HEADER)
    if names_a_scale and not _pairs(column, chosen):  # the other eye's
        return True
    if not _is_unexplained_scale(column):
        return False
    if chosen.is_named(OTHER_SUBJECT_HEADER):
        return True
    if len(chosen.distinct) <= 2:
        return names_a_scale or column.is_named(VAGUE_GRADE_HEADER) or _is_summarised_by(column, chosen)
    is_coarser = len(set(_pairs(chosen, column))) == len(chosen.distinct) > len(column.distinct)
    return names_a_scale and column.holds_a_scale and not (is_coarser or chosen.is_named(SCALE_HEADER))


def _pairs(first: Column, second: Column) -> list[tuple[str, str]]:
    return [(ours, theirs) for ours, theirs in zip(first.keys, second.keys, strict=True) if ours and theirs]


def _says_the_same(column: Column, chosen: Column) -> bool:
    """A copy of the grades, or their names."""
    pairs = set(_pairs(column, chosen))
    is_one_to_one = len(pairs) == len(column.distinct) == len(chosen.distinct)
    return is_one_to_one and all(ours == theirs or not ours.isdecimal() for ours, theirs in pairs)


def _is_summarised_by(scale: Column, flag: Column) -> bool:
    """As grades are by `referable`: wholly, or but for a few rows."""
    pairs = _pairs(scale, flag)
    if len(set(pairs)) == len(dict(pairs)):
        return True
    numbers = [(int(grade), mark == pairs[0][1]) for grade, mark in pairs if len(grade) == 1 and grade.isdecimal()]
    try:
        return abs(statistics.correlation([grade for grade, _ in numbers], [mark for _, mark in numbers])) > 0.5
    except statistics.StatisticsError:
        return False
