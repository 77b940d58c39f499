"""`bench explain`'s maps against IDRiD's lesion masks. Run with `make benchmark-explain`.

It trains a frozen DINOv2-S run of `mse` on IDRiD, or takes a finished one: explain.py RESULTS RUN_ID.
"""

import copy
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from drbench import api
from drbench.inference.explanation import attribute, baseline_of, smoothed
from drbench.inference.model import Reader, TrainedModel, read_photograph
from drbench_datasets.images import decode
from support import REAL_DATA, command

LESIONS = REAL_DATA / "idrid-lesions"
DARK = 20  # up to this level a pixel is outside the disc


def trained_run(folder):
    data, results = folder / "data", folder / "results"
    command("data", "prepare", "idrid", "--from", REAL_DATA / "idrid", "--data", data)
    grid = {"backbone": "dinov2-s", "profile": "frozen", "protocol": "cv", "seeds": 0}
    return results, api.run("mse", "idrid", data=data, results=results, **grid).run_id[0]


def with_random_head(model, seed):
    """All that was trained is drawn anew. The backbone and the features' standardisation stay."""
    torch.manual_seed(seed)
    graders = copy.deepcopy(model.graders, {id(model.grader.backbone): model.grader.backbone})
    for layer in nn.ModuleList(graders).modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    return TrainedModel(model.folder, model.assembly, graders)


def local_contrast(picture):
    """How far each pixel is from the blurred copy, smoothed as a map is. It needs no model."""
    sharp = picture.pixels.astype(np.float32)
    return smoothed(np.abs(sharp - baseline_of(sharp)).sum(axis=-1))


def auc(shares, path):
    disc, lesions = decode(path).max(axis=-1) > DARK, decode(LESIONS / "masks" / f"{path.stem}.png")[..., 0] > 0
    return roc_auc_score(lesions[disc], cv2.resize(shares, disc.shape[::-1])[disc])


def measure(results, run_id):
    model, files = api.load_run(run_id, results), sorted((LESIONS / "images").iterdir())
    reader = Reader.of_photographs(model.folder, crop=False, check_fundus=True)
    pictures = [read_photograph(file, [reader]).pictures[reader] for file in files]
    maps = {
        "local contrast": lambda number: local_contrast(pictures[number]),
        "the run": lambda number: attribute(model, pictures[number]),
        "a random head": lambda number: attribute(with_random_head(model, number), pictures[number]),
    }
    print(f"{model.spec.label}, {model.network.compute.device_name}, {model.network.compute.dtype_name}")
    for name, map_of in maps.items():
        aucs, started = [], np.array([time.perf_counter(), time.process_time()])
        for number, file in enumerate(files):
            aucs.append(auc(map_of(number), file))
            print(f"{file.stem} {aucs[-1]:.3f}", file=sys.stderr)
        wall, cpu = ([time.perf_counter(), time.process_time()] - started) / len(files)
        error = np.std(aucs, ddof=1) / len(files) ** 0.5
        print(f"{name}: AUC {np.mean(aucs):.3f} ± {error:.3f}; {wall:.1f} s and {cpu:.1f} CPU s an image", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(*(sys.argv[1:] or trained_run(Path(scratch))))
