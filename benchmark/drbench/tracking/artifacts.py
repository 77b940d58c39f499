"""The files that a finished run has in MLflow."""

import csv
import io

import numpy as np

from drbench.store import RunFolder
from drbench.summary.record import FinishedRun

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
        # ./ keeps a spreadsheet from running a name such as =1+1, and keeps it a path.
        images = [name if name[:1].isalnum() else f"./{name}" for name in stored["image"].tolist()]
        columns = {
            "image": images,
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
