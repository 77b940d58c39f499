"""What `--set preprocess=` does to an image before it is resized."""

from collections.abc import Callable

import cv2
import numpy as np

from drbench_datasets.crop import isolate_fundus
from drbench_datasets.images import Pixels, resize


def green_clahe(pixels: Pixels) -> Pixels:
    """The stage-aware paper's steps. It gives no values, so the filter's size and CLAHE's settings are ours."""
    fundus, _ = isolate_fundus(pixels, trim=False)
    green = cv2.medianBlur(np.ascontiguousarray(fundus[..., 1]), 3)
    return np.dstack([cv2.createCLAHE(clipLimit=2, tileGridSize=(8, 8)).apply(green)] * 3)


PREPROCESSORS: dict[str, Callable[[Pixels], Pixels]] = {"none": lambda pixels: pixels, "green-clahe": green_clahe}


def network_input(pixels: Pixels, preprocess: str, size: int) -> Pixels:
    return resize(PREPROCESSORS[preprocess](pixels), size)
