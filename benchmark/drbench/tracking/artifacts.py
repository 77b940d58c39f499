"""The files that a finished run has in MLflow."""

import csv
import io

import numpy as np

from drbench.store import RunFolder
from drbench.summary.record import FinishedRun
from drbench.wording import path_for_csv

SUMMARY = "summary.json"


def artifacts_of(folder: RunFolder, run: FinishedRun) -> dict[str, bytes]:
    files = {SUMMARY: run.to_text().encode()}
    if folder.log_file.exists():
        files["log.txt"] = folder.log_file.read_bytes()
    stored = folder.predictions("image", "truth", "split", "grade", "score", "probabilities") or {}
    if stored.keys() >= {"image", "truth", "grade", "score"}:
        splits = stored.get("split", np.zeros(len(stored["truth"]), int))
        epochs = np.array(folder.chosen().epochs)[splits]
        at = epochs - 1, np.arange(len(splits))
        columns = {
            "image": [*map(path_for_csv, stored["image"].tolist())],
            "truth": stored["truth"],
            "grade": stored["grade"][at],
            "score": stored["score"][at],
        }
        if "probabilities" in stored:
            columns |= {f"p{grade}": column for grade, column in enumerate(stored["probabilities"][at].T)}
        columns |= {"split": splits, "epoch": epochs}
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([list(columns), *zip(*columns.values(), strict=True)])
        files["predictions.csv"] = text.getvalue().encode(errors="replace")
    return files
