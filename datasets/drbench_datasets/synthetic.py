"""Fundus-like pictures whose lesions grow in number with the grade. For demonstrations and tests only."""

import zlib
from dataclasses import replace

import cv2
import numpy as np

from drbench_datasets.cards import GRADE_FOLDERS
from drbench_datasets.errors import DataError
from drbench_datasets.images import Pixels, save
from drbench_datasets.root import Root, folder_name
from drbench_datasets.split_lists import Entry

_SIDE = 128
_CENTRE = np.array([_SIDE / 2, _SIDE / 2])
_RADIUS = _SIDE / 2 - 1


def generate(root: Root, name: str, *, train: int = 400, crossval: int = 150) -> None:
    """Write a dataset that is marked as synthetic. The same arguments give the same pictures."""
    card = root.card(name)
    folder = folder_name(name)
    if not card.synthetic and (root.split_lists(name) or (root.images / folder).exists()):
        raise DataError(f"{root.path} already holds a real {name}. Choose another root with --data.")
    card = replace(card, synthetic=True, preparation="uncropped")
    root.register(card, [])  # marked first, so that an interrupted run leaves nothing that looks real
    entries = []
    for split, count in {"train": train, "crossval": crossval}.items():
        for index in range(count):
            grade = index % len(GRADE_FOLDERS)
            entry = Entry(f"{folder}/{GRADE_FOLDERS[grade]}/{split}-{index:05}.png", grade, split)
            save(draw_fundus(grade, np.random.default_rng(zlib.crc32(entry.name.encode()))), root.images / entry.name)
            entries.append(entry)
    root.register(card, entries)


def draw_fundus(grade: int, rng: np.random.Generator) -> Pixels:
    rows, columns = np.mgrid[:_SIDE, :_SIDE]
    distance = np.hypot(columns - _CENTRE[0], rows - _CENTRE[1]) / _RADIUS
    tint = np.array([195, 95, 45]) * rng.uniform(0.92, 1.08) + rng.normal(0, 3, 3)
    canvas = (tint * (1 - 0.3 * distance[..., None] ** 2)).astype(np.uint8)

    def spot(centre: np.typing.ArrayLike, radius: float, colour: tuple[int, int, int]) -> None:
        cv2.circle(canvas, np.rint(centre).astype(int).tolist(), round(radius), colour, cv2.FILLED, cv2.LINE_AA)

    def somewhere() -> np.typing.ArrayLike:
        angle = rng.uniform(0, 2 * np.pi)
        return _CENTRE + 0.85 * _RADIUS * np.sqrt(rng.uniform()) * np.array([np.cos(angle), np.sin(angle)])

    optic_disc = _CENTRE + np.array([rng.choice([-0.55, 0.55]) * _RADIUS, rng.normal(0, 3)])
    for heading in rng.uniform(0, 2 * np.pi, 7):
        turns = heading + np.cumsum(rng.normal(0, 0.25, 12))
        vessel = optic_disc + np.cumsum(7 * np.stack([np.cos(turns), np.sin(turns)], axis=1), axis=0)
        cv2.polylines(canvas, [vessel.astype(np.int32)], False, (140, 45, 30), 1, cv2.LINE_AA)
    spot(optic_disc, 8, (245, 200, 130))

    severity = max(0.0, grade + rng.normal(0, 0.2))  # neighbouring grades overlap a little, as real ones do
    for _ in range(round(8 * severity)):
        spot(somewhere(), rng.uniform(2.5, 4), (80, 12, 12))  # haemorrhages
    for _ in range(round(6 * severity)):
        spot(somewhere(), rng.uniform(2.5, 4), (250, 235, 120))  # exudates

    noisy = canvas + rng.normal(0, 2, canvas.shape)
    return np.where(distance[..., None] <= 1, noisy, 0).clip(0, 255).astype(np.uint8)
