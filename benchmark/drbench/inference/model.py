"""Trained models that grade photographs, alone or together. A research tool, not for diagnosis."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from drbench.errors import InputError
from drbench.inference.network import Network, combine
from drbench.inference.reading import Photograph, Picture, Reader, read_photograph
from drbench.locations import expand_home
from drbench.spec import RunSpec
from drbench.training.assembly import Assembly
from drbench.training.backbones import Hidden
from drbench.training.caches import CHUNK_ROWS
from drbench.training.grader import Grader
from drbench.training.repeatability import generators_restored
from drbench.training.trainer import image_keys
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.parallel import on_all_cores
from drbench_datasets.photographs import Warn, find_photographs, no_warnings
from drbench_methods import Prediction


@dataclass(frozen=True)
class Graded:
    path: Path
    grade: int
    score: float
    probabilities: tuple[float, ...] | None = None
    """Of each grade, if every run's method gives them."""


class Predictor:
    """Grades photographs with its runs, each of which counts once, however many models it has."""

    @property
    def runs(self) -> Sequence["TrainedModel"]:
        raise NotImplementedError

    def columns(self, probabilities: bool = False) -> list[str]:
        """Of `predict`. Raises `InputError` if probabilities are asked of a method that has none."""
        if not probabilities:
            return ["path", "grade", "score"]
        if lacking := [run.spec for run in self.runs if not run.has_probabilities]:
            raise InputError(
                *(
                    f"The run {spec.run_id} is of {spec.method}, which gives no probabilities. Ask for none, or use "
                    "a method that has them, such as corn or ce."
                    for spec in lacking
                )
            )
        return [*self.columns(), *(f"probability_{grade}" for grade in range(self.runs[0].spec.description.num_grades))]

    def predict(
        self,
        paths: str | PathLike[str] | Iterable[str | PathLike[str]],
        *,
        crop: bool = True,
        probabilities: bool = False,
    ) -> pd.DataFrame:
        """`path`, `grade` and `score` for photographs or folders of them. Raises `DataError` if one is unreadable.

        `probabilities` adds a column for each grade.
        """
        columns = self.columns(probabilities)
        results = list(self.stream([paths] if isinstance(paths, str | PathLike) else paths, crop=crop))
        if problems := [str(result) for result in results if isinstance(result, DataError)]:
            raise DataError(*abridged(problems, "unreadable images"))
        graded = (each for each in results if isinstance(each, Graded))
        rows = [(str(each.path), each.grade, each.score, *(each.probabilities or ())) for each in graded]
        return pd.DataFrame([row[: len(columns)] for row in rows], columns=columns)

    def stream(
        self, paths: Iterable[str | PathLike[str]], *, crop: bool = True, warn: Warn = warnings.warn
    ) -> Iterator[Graded | DataError]:
        """One batch is in memory at a time. Without `crop`, the images are taken as already cropped.

        `warn` hears of image files that are skipped, and of pictures that are blank or that the crop damages.
        """
        found = find_photographs(map(expand_home, paths), warn)
        return self._grade(found, [Reader.of_photographs(run.spec, crop) for run in self.runs], warn)

    def stream_stored(self, paths: Iterable[Path]) -> Iterator[Graded | DataError]:
        """A dataset's own files, which are read just as training reads them."""
        return self._grade(iter(paths), [Reader.of_stored(run.spec) for run in self.runs], no_warnings)

    def _grade(
        self, found: Iterator[Path | DataError], readers: Sequence[Reader], warn: Warn
    ) -> Iterator[Graded | DataError]:
        read, size = partial(read_photograph, readers=readers), CHUNK_ROWS[self.runs[0].network.compute.device.type]
        while batch := list(on_all_cores(read, list(itertools.islice(found, size)))):
            yield from (each for each in batch if isinstance(each, DataError))
            if images := [each for each in batch if isinstance(each, Photograph)]:
                for warning in (warning for image in images for warning in image.warnings):
                    warn(warning)
                pairs = zip(self.runs, readers, strict=True)
                joint = combine([run.run_on([image.pictures[reader] for image in images]) for run, reader in pairs])
                yield from graded_rows([image.path for image in images], joint)


class TrainedModel(Predictor):
    def __init__(self, spec: RunSpec, assembly: Assembly, graders: Sequence[Grader]) -> None:
        """There is a grader for each split of the run."""
        self.spec = spec
        self.assembly = assembly
        self.network = Network(graders, assembly.card.normalisation)
        self.graders = list(graders)
        self.grader = self.graders[0]

    @property
    def runs(self) -> Sequence["TrainedModel"]:
        return [self]

    @cached_property
    def has_probabilities(self) -> bool:
        """A method does not declare them, so it is shown a black picture."""
        size = self.spec.recipe.image_size
        with generators_restored():  # a plugin may sample, and its scores must not depend on this question
            return self.run_on([Picture(np.zeros((size, size, 3), np.uint8), "0")]).probabilities is not None

    @torch.no_grad()
    def run_on(self, pictures: Sequence[Picture]) -> Prediction:
        pixels = torch.from_numpy(np.stack([each.pixels for each in pictures])).to(self.network.compute.device)
        return self.network(pixels, torch.from_numpy(image_keys(each.sha256 for each in pictures)))

    @torch.no_grad()
    def grade_hidden(self, hidden: Hidden, digests: Sequence[str]) -> tuple[list[int], list[float]]:
        """The graders' lower median grade and mean score, from what a cache holds and the files' SHA-256."""
        prediction = self.network.from_hidden(hidden, torch.from_numpy(image_keys(digests)))
        return prediction.grade.tolist(), prediction.score.tolist()


class Ensemble(Predictor):
    """Several runs of one scale. Each sees the photograph with its own crop, preprocessing and size."""

    def __init__(self, runs: Sequence[TrainedModel]) -> None:
        self._runs = list(runs)

    @property
    def runs(self) -> Sequence[TrainedModel]:
        return self._runs


def graded_rows(paths: Sequence[Path], prediction: Prediction) -> Iterator[Graded]:
    given = prediction.probabilities
    probabilities = [None] * len(paths) if given is None else [*map(tuple, given.tolist())]
    return map(Graded, paths, prediction.grade.tolist(), prediction.score.tolist(), probabilities)
