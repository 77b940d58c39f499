"""Reads a table of predictions that were made elsewhere: for each image a grade, a score or probabilities."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from drbench.core.decoders import are_distributions
from drbench.errors import InputError
from drbench_datasets.adding.columns import Layout
from drbench_datasets.adding.labels import TableOptions
from drbench_datasets.adding.sheets import HEADERS, Column, Header, find_header, indices_named
from drbench_datasets.caches import Array
from drbench_datasets.cards import Sample
from drbench_datasets.errors import abridged
from drbench_datasets.files import fold
from drbench_datasets.images import name_key

_PREDICTION = r".*\b(pred(s|icted|ictions?)?|y ?hat|output)\b.*"
_TRUTH = r".*\b(true|truth|gt|actual|reference)\b.*"
_OUTPUT_HEADERS = {
    "probability": [r"((p|prob(s|a|ability|abilities)?|pred(iction)?|softmax) ?)?((class|grade|level) ?)?\d+"],
    "score": [r"(pred(icted|iction)? )?scores?"],
    "grade": [_PREDICTION, HEADERS["grade"]],
}
"""For each role, the patterns of its headers, the surest first."""


@dataclass(frozen=True)
class PredictionFile:
    path: Path
    images: dict[int, str]
    """The image that each row names, by the number of its line."""
    arrays: dict[str, Array]
    """By row: `grade`, `score` and any `probabilities`."""
    columns: str
    """Says which columns those came from."""
    is_named: bool
    """Whether the user named one of them."""
    warnings: list[str]

    def at(self, samples: Sequence[Sample], tested: Sequence[int]) -> dict[str, Array]:
        """The arrays in the order of the `tested` samples. Raises `InputError` unless each of them has one row."""
        namesakes, wanted, rows, lines = defaultdict(list), set(tested), dict[int, int](), list(self.images)
        for index, sample in enumerate(samples):
            namesakes[name_key(sample.name)].append(index)
        unknown, repeated = [], []
        for row, (line, name) in enumerate(self.images.items()):
            likeness = {n: (_shared_folders(name, samples[n].name), n in wanted) for n in namesakes[name_key(name)]}
            found = [index for index in likeness if likeness[index] == max(likeness.values())]
            found = [index for index in found if fold(samples[index].name).endswith(f"/{fold(name)}")] or found
            origin = f"{self.path}, line {line}: '{name[:200]}'"
            if not found or found[0] not in wanted:
                what = "is no test image of this protocol" if found else "is not in the dataset"
                unknown.append(f"{origin} {what}. Correct the row, or --dataset and --protocol.")
            elif len(found) > 1:
                unknown.append(f"{origin} could be {samples[found[0]].name} or {samples[found[1]].name}. Say which.")
            elif rows.setdefault(found[0], row) != row:
                repeated.append(f"{origin} repeats the image of line {lines[rows[found[0]]]}. Keep one row.")
        missing = [f"{self.path} lacks the test image {samples[index].name}." for index in tested if index not in rows]
        faults = {"unknown images": unknown, "repeated images": repeated, "missing images": missing}
        if problems := [each for kind, own in faults.items() for each in abridged(own, f"{kind} in {self.path}")]:
            raise InputError(*problems)
        return {name: array[[rows[index] for index in tested]] for name, array in self.arrays.items()}


def read_predictions(path: Path, options: TableOptions, num_grades: int) -> PredictionFile:
    """The options' columns may name the `image`, and name or rule out the `grade`, `score` and `probability`."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a CSV, TSV or Excel table of predictions.")
    named = {role: name for role, name in options.columns.items() if fold(name) != "none"}
    header = find_header(path, replace(options, columns=named))
    unused = dict.fromkeys(("split", "patient", "gradable"), "none")
    [image, *second_eye] = Layout(path, header, named | unused, options.scale, graded=False).indices["image"]
    if second_eye or not (rows := dict(header.rows())):
        raise InputError(f"{path} must have one row for each image, below its header.")
    outputs, values = _outputs(path, header, image, options.columns, num_grades), {}
    problems = [
        f"{path}, line {line}: the row has more cells than the header. Put quotation marks around a decimal comma."
        for line, cells in rows.items()
        if any(cells[len(header.cells) :])
    ]
    for role, columns in outputs.items():
        values[role] = np.column_stack([_numbers([cells[each.index] for cells in rows.values()]) for each in columns])
        is_valid, wanted = _checked(role, values[role], num_grades)
        problems += [
            f"{path}, line {line}: '{', '.join(cells[each.index][:30] for each in columns)}' must be {wanted}. "
            f"Correct it, or give another --{role}-column."
            for (line, cells), is_right in zip(rows.items(), is_valid, strict=True)
            if not is_right
        ]
    if problems:
        raise InputError(*abridged(problems, f"faulty rows in {path}"))
    used = "; ".join(f"{role} is {', '.join(repr(each.header) for each in own)}" for role, own in outputs.items())
    images = {line: cells[image] for line, cells in rows.items()}
    arrays, doubts = _completed(values, num_grades), _doubts(path, values, num_grades)
    would_mislead = arrays["score"].max() <= 1 or (len(values) == 1 and np.ptp(arrays["score"]) > num_grades)
    if doubts and would_mislead and "score" not in named:  # a weak model's scores are merely narrow
        raise InputError(f"{doubts[0]} To import them, name their column with --score-column.")
    return PredictionFile(path, images, arrays, used, bool(outputs.keys() & named), doubts)


def _outputs(path: Path, header: Header, image: int, named: Mapping[str, str], grades: int) -> dict[str, list[Column]]:
    """The columns of each role that the table has. It asks rather than take the true grades for predictions."""
    columns, roles = header.columns(), _OUTPUT_HEADERS.keys() & named
    found = {role: [columns[index] for index, *_ in indices_named(named[role], header.cells)] for role in roles}
    others = [each for each in columns if each.index != image and each.header and not each.is_named(_TRUTH)]
    for role in (role for role in _OUTPUT_HEADERS if role not in named):
        free = [each for each in others if not any(each in taken for taken in found.values())]
        matches = ([each for each in free if each.is_named(pattern)] for pattern in _OUTPUT_HEADERS[role])
        found[role] = next(filter(None, matches), free if role == "grade" and len(others) == 1 else [])
    if "probability" not in named:  # by the number in each header, whatever their order
        found["probability"].sort(key=lambda each: int("".join(filter(str.isdecimal, each.header))))
    if not (found := {role: own for role, own in found.items() if own}):
        raise InputError(
            f"{path} has no column named like a prediction, only {', '.join(header.cells)[:300]}. "
            "Name it with --grade-column, --score-column or --probability-column."
        )
    has_rivals = sum(np.isfinite(_numbers(each.cells)).all() for each in others) > 1
    for role, own in found.items():
        wanted = grades if role == "probability" else 1
        is_guess = role == "grade" and role not in named and not own[0].is_named(f"grade|{_PREDICTION}")
        if len(own) != wanted or (is_guess and has_rivals):
            raise InputError(
                f"{path}: the predicted {role} may be in {', '.join(map(str, own[:10]))}. Name "
                f"{'a column for each of the grades, in order,' if wanted > 1 else 'its column'} with "
                f"--{role}-column, or give --{role}-column none."
            )
    may_be_score = "grade" in found.keys() - named.keys() and "score" not in {*found, *named}
    if may_be_score and np.median(_numbers(found["grade"][0].cells) % 1) > 0:
        found["score"] = found.pop("grade")  # a regression's output, under a header such as `prediction`
    return found


def _numbers(cells: Sequence[str]) -> Array:
    """NaN stands for whatever is no finite number."""
    numbers = pd.to_numeric(np.array([cell.replace(",", ".").replace("−", "-") for cell in cells]), errors="coerce")
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _checked(role: str, values: Array, num_grades: int) -> tuple[Sequence[bool], str]:
    """Whether each row of values is valid, and what it must be."""
    if role == "probability":
        return [are_distributions(row[None]) for row in values], "probabilities that sum to 1"
    if role == "grade":
        return np.isin(values[:, 0], range(num_grades)).tolist(), f"a grade from 0 to {num_grades - 1}"
    return np.isfinite(values[:, 0]).tolist(), "a number"


def _completed(values: Mapping[str, Array], num_grades: int) -> dict[str, Array]:
    """A missing grade is the likeliest or else the rounded score, and a missing score the expected or given grade."""
    given, chances = {role: array[:, 0] for role, array in values.items()}, values.get("probability")
    if chances is not None:
        given = {"grade": chances.argmax(axis=1), "score": chances @ np.arange(num_grades), **given}
    score = given["score" if "score" in given else "grade"]
    grade = given.get("grade", score.round().clip(0, num_grades - 1)).astype(np.int16)
    return {"grade": grade, "score": score, **({} if chances is None else {"probabilities": chances})}


def _doubts(path: Path, values: Mapping[str, Array], num_grades: int) -> list[str]:
    """A confidence, or a score on another scale, would give poor numbers that say nothing about the model."""
    if "score" not in values or 0.3 < np.ptp(np.quantile(values["score"], (0.02, 0.98))) / (num_grades - 1) < 2:
        return []
    return [
        f"The scores in {path} do not seem to run from 0 to {num_grades - 1}. If they rise with the grade, "
        "`bench report --decode rescaled` reads them. If they are a confidence, give --score-column none."
    ]


def _shared_folders(name: str, other: str) -> int:
    ours, theirs = ({*PureWindowsPath(fold(each)).parts[:-1]} for each in (name, other))
    return len(ours & theirs)
