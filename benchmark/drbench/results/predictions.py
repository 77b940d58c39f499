"""A run's predictions for single images, as a table for its author."""

import numpy as np

from drbench.core.decoders import Array
from drbench.core.fits import Reading
from drbench.results.folder import RunFolder
from drbench.results.readings import read
from drbench.results.summarising import stored_predictions


def image_columns(folder: RunFolder, reading: Reading) -> dict[str, Array] | None:
    """A row for each test image that the reading counts, in its first division. None without named predictions."""
    if not (stored := stored_predictions(folder)) or "image" not in stored:
        return None
    division = read(stored, reading, folder.spec.description.num_grades)[0]
    test = division.test
    columns = {"image": stored["image"][test.rows], "truth": test.truth, "grade": test.grades, "score": test.scores}
    if test.probabilities is not None:
        columns |= {f"p{grade}": column for grade, column in enumerate(test.probabilities.T)}
    return columns | {"split": test.splits, "epoch": np.array(division.epochs)[test.splits]}
