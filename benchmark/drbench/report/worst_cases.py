"""The images that most seeds and methods get most wrong. Nothing else in a report shows or names an image."""

import io
import math
import warnings
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from drbench.core.wording import Tell, count
from drbench.errors import InputError
from drbench.report.formats import to_csv
from drbench.report.grid import Comparison
from drbench.report.sheet import slug
from drbench.report.subgroups import data_roots
from drbench.results.store import Store
from drbench.results.summarising import image_columns
from drbench_datasets.files import FileFinder
from drbench_datasets.images import decode
from drbench_datasets.root import Root

FOLDER = "worst-cases"
SHOWN = 24

_COLUMNS = 4
_SIDE, _CAPTION, _GAP, _HEADING = 3.2, 0.55, 0.1, 0.8  # inches
_DPI = 160  # gives each picture GDRBench's 512 pixels
_LONGEST_NAME = 48


def worst_case_files(comparisons: Sequence[Comparison], warn: Tell) -> dict[str, bytes]:
    """A sheet and a list for each comparison and dataset. The images are in `--data`, or where the runs found them."""
    study = comparisons[0].study
    files, store = {}, Store(study.results)
    for comparison in comparisons:
        for dataset, title in comparison.datasets.items():
            folders = [[store.folder(run.run_id) for run in cell.runs] for cell in comparison.cells_on(dataset)]
            predicted = [[found for each in own if (found := image_columns(each, study.reading))] for own in folders]
            used, wanted = sum(map(len, predicted)), sum(map(len, folders))
            if used < wanted:
                warn(
                    f"The worst cases of {title} leave out {wanted - used:,} of {count(wanted, 'run')}, whose "
                    "predictions are not here."
                )
            if not used:
                continue
            cases = rank_cases([own for own in predicted if own])
            roots = data_roots(study.data, [each for own in folders for each in own])
            shown = cases.head(SHOWN)
            heading = f"The worst cases of {title}, over {count(used, 'run')} ({comparison.name})"
            name = f"{FOLDER}/{comparison.name}-{slug(dataset)}"
            files[f"{name}.png"] = _case_sheet(shown, _image_files(list(shown.image), roots, title), heading)
            files[f"{name}.csv"] = to_csv(cases).encode()
    if not files:
        raise InputError(
            f"--worst-cases needs each image's predictions, and no run in {store.path} has them: a pack holds none. "
            "Give it where the runs were trained."
        )
    return files


def rank_cases(by_method: Sequence[Sequence[dict[str, np.ndarray]]]) -> pd.DataFrame:
    """List the images that any run gets wrong, the worst first. A run gives `image`, `truth`, `grade` and `score`."""
    runs = [run for own in by_method for run in own]
    scored = reduce(np.intersect1d, (run["image"] for run in runs))  # an older run may not know which to leave out
    runs = [{name: column[np.isin(run["image"], scored)] for name, column in run.items()} for run in runs]
    truth, grades = runs[0]["truth"], np.stack([run["grade"] for run in runs])
    shares = [1 / len(own) for own in by_method for _ in own]  # a method with more seeds has no more say
    scores = np.average([run["score"] for run in runs], 0, shares)
    columns = {
        "image": runs[0]["image"],
        "truth": truth,
        "grade": np.sort(grades, axis=0)[(len(runs) - 1) // 2],
        "score": scores,
        "error": np.average(np.abs(grades - truth), 0, shares).round(12),
        "wrong_runs": (grades != truth).sum(axis=0),
        "runs": len(runs),
    }
    ranked = pd.DataFrame(columns).iloc[np.lexsort((-np.abs(scores - truth), -columns["error"]))]
    return ranked[ranked.wrong_runs > 0].reset_index(drop=True)


def _image_files(names: Sequence[str], roots: Sequence[Path], title: str) -> list[Path]:
    lacking = []
    for images in (Root(root).images for root in roots):
        found = dict(zip(names, map(FileFinder(images).find, names), strict=True))
        if all(found.values()):
            return [*filter(None, found.values())]
        lacking += [images / name for name in names if not found[name]]
    raise InputError(
        f"The worst cases of {title} need its images, and {lacking[0]} is missing. Give its root as --data."
    )


def _case_sheet(cases: pd.DataFrame, files: Sequence[Path], heading: str) -> bytes:
    """Draw rows of `rank_cases` with their images, as a PNG file."""
    width = _COLUMNS * (_SIDE + _GAP) + _GAP
    height = _HEADING + math.ceil(len(files) / _COLUMNS) * (_SIDE + _CAPTION)
    advice = "Check these labels first. Pass this sheet on only if the dataset's licence allows it."
    pixels, png = round(_SIDE * _DPI), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about a character that the font lacks
        figure = Figure((width, height), dpi=_DPI)

        def write(text: str, x: float, y: float, size: float) -> None:
            figure.text(x / width, 1 - y / height, " ".join(text.split()), va="top", size=size, parse_math=False)

        write(heading, _GAP, 0.12, 15)
        write(advice if files else "No run gets an image wrong.", _GAP, 0.45, 10)
        for index, (case, file) in enumerate(zip(cases.to_dict("records"), files, strict=True)):
            left, top = _GAP + index % _COLUMNS * (_SIDE + _GAP), _HEADING + index // _COLUMNS * (_SIDE + _CAPTION)
            picture = ImageOps.pad(Image.fromarray(decode(file, min_side=pixels)), (pixels, pixels))
            figure.figimage(np.asarray(picture), round(left * _DPI), round((height - top - _SIDE) * _DPI))
            grades = f"true {case['truth']}, predicted {case['grade']}; wrong in {case['wrong_runs']} of {case['runs']}"
            write(grades, left, top + _SIDE + 0.05, 10.5)
            name = case["image"] if len(case["image"]) <= _LONGEST_NAME else f"…{case['image'][-_LONGEST_NAME:]}"
            write(name, left, top + _SIDE + 0.25, 8)
        figure.savefig(png, format="png", dpi=_DPI)
    return png.getvalue()
