"""A finished run as a model: loading its weights, reading photographs as it was trained to see them, and grading."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from drbench.core.backbones import backbone_card
from drbench.core.fits import chosen_fits
from drbench.core.spec import PIPELINE_VERSION, WEIGHTS
from drbench.core.system import cache_folder, expand_home
from drbench.errors import InputError, Problems
from drbench.inference.sets import Calibrated, Ranges, calibrate, vote
from drbench.results.folder import RunFolder, load_arrays
from drbench.results.store import Store, corrections_file
from drbench.training.assembly import Assembly, method_class
from drbench.training.backbones import Hidden
from drbench.training.caches import CHUNK_ROWS, hidden_of
from drbench.training.device import Compute, generators_restored, is_out_of_memory, require_device
from drbench.training.grader import Grader
from drbench.training.pretrained import backbone_files, method_files
from drbench.training.trainer import image_keys
from drbench_datasets.caches import remembered_sha256
from drbench_datasets.crop import as_prepared, network_input
from drbench_datasets.errors import DataError, abridged
from drbench_datasets.fundus import UNCHECKED, could_be_fundus
from drbench_datasets.images import Pixels, Warn, find_photographs, is_blank, own_depth
from drbench_datasets.parallel import on_all_cores
from drbench_methods import Method, Prediction


@dataclass(frozen=True)
class Reader:
    """How a file becomes a network's input."""

    preparation: str
    suffixes: tuple[str, ...]
    bit_depth: int
    preprocess: str
    size: int
    crop_version: int = UNCHECKED
    takes: Literal["stored", "any", "fundus"] = "stored"
    """A dataset's stored images are read as in training. New pictures must not be blank, and perhaps be of a fundus."""

    @classmethod
    def of_photographs(cls, folder: RunFolder, crop: bool, check_fundus: bool) -> "Reader":
        about, recipe = folder.spec.description, folder.spec.recipe
        fundus = (load_arrays(corrections_file(folder), ["fundus"]) or {}).get("fundus", about.fundus)
        preparation, suffixes = about.preparation if crop else "uncropped", tuple(about.suffixes)
        # The first crop cut up pictures that are no fundus, and a model that learnt from those expects it.
        version = UNCHECKED if about.crop_version == 1 and not fundus else about.crop_version
        reader = cls(preparation, suffixes, about.bit_depth, recipe.preprocess, recipe.image_size, version)
        return replace(reader, takes="fundus" if check_fundus and fundus and about.recognisable else "any")


class Ungraded(DataError):
    """A picture that can be read, but whose grade would mean nothing."""

    def __init__(self, path: Path, problem: str, remedy: str = "") -> None:
        super().__init__(f"{path} gets no grade, since it is {problem}.{remedy}")
        self.path, self.problem = path, problem


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    sha256: str
    """The digest of the file that a dataset would hold."""


@dataclass(frozen=True)
class Photograph:
    path: Path
    pictures: dict[Reader, Picture]


@dataclass(frozen=True)
class Graded:
    path: Path
    grade: int
    score: float
    probabilities: tuple[float, ...] | None = None
    """The probability of each grade, if every run's method gives them."""
    grade_range: tuple[int, int] | None = None
    """The lowest and the highest grade of its conformal set, if that was asked for."""


def row_of(result: Graded | Ungraded, columns: Sequence[str]) -> list[object]:
    """The values for `Predictor.columns`, after the path."""
    if isinstance(result, Ungraded):
        return [*[None] * (len(columns) - 2), result.problem]
    numbers = [result.grade, result.score, *(result.grade_range or ()), *(result.probabilities or ())]
    return [*numbers[: len(columns) - 2], None]


class Network(nn.Module):
    """A run as one plain module from pixels to a prediction. `predict`, `explain` and `export` all use it."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, graders: Sequence[Grader], normalisation: Sequence[float]) -> None:
        """There is a grader for each split of the run. They share the frozen part of the backbone."""
        super().__init__()
        self.graders = list(graders)
        self.compute = graders[0].compute
        # A frozen backbone keeps its network out of its submodules, and an export must find every tensor.
        self.parts = nn.ModuleList([graders[0].backbone.model, *graders])
        mean, deviation = (255 * torch.tensor(normalisation, device=self.compute.device)).chunk(2)
        self.register_buffer("mean", mean.clone())
        self.register_buffer("deviation", deviation.clone())
        self.eval()

    def forward(self, pixels: Tensor, keys: Tensor) -> Prediction:
        """`pixels` are [N, H, W, 3], from 0 to 255. `keys` are those of `Features`."""
        return combine(self.by_split(self.hidden(pixels), keys))

    def hidden(self, pixels: Tensor) -> Hidden:
        images = ((pixels.float() - self.mean) / self.deviation).permute(0, 3, 1, 2)
        return hidden_of(self.graders[0].backbone, images, self.compute)

    def by_split(self, hidden: Hidden, keys: Tensor) -> list[Prediction]:
        return [grader.predict(grader.features(hidden, keys)) for grader in self.graders]


class Predictor:
    """Grades photographs with its runs, each of which counts once, however many models it has.

    Each run sees a photograph with its own crop, preprocessing and size. It is a research tool, and not for diagnosis.
    """

    def __init__(self, runs: Sequence["TrainedModel"]) -> None:
        self._runs = runs

    @property
    def runs(self) -> Sequence["TrainedModel"]:
        return self._runs

    def columns(self, probabilities: bool = False, sets: float | None = None) -> list[str]:
        """The columns of `predict`. Raises `InputError` if probabilities are asked of a method that has none."""
        columns = ["path", "grade", "score", *(() if sets is None else ("lowest_grade", "highest_grade"))]
        if not probabilities:
            return [*columns, "problem"]
        refusal = "which gives no probabilities. Ask for none, or use a method that has them, such as corn or ce."
        if lacking := [run.spec for run in self.runs if not run.has_probabilities]:
            raise InputError(*(f"The run {spec.run_id} is of {spec.method}, {refusal}" for spec in lacking))
        grades = range(self.runs[0].spec.description.num_grades)
        return [*columns, *(f"probability_{grade}" for grade in grades), "problem"]

    def predict(
        self,
        paths: str | PathLike[str] | Iterable[str | PathLike[str]],
        *,
        crop: bool = True,
        check_fundus: bool = True,
        probabilities: bool = False,
        sets: float | None = None,
    ) -> pd.DataFrame:
        """`path`, `grade` and `score` for photographs or folders of them. Raises `DataError` if one is unreadable.

        A picture that is blank, or no fundus when the runs were trained on those, has a `problem` and no grade.
        `probabilities` adds a column for each grade. `sets=0.9` adds `lowest_grade` and `highest_grade`: a range that
        is calibrated to hold the true grade for 90% of images like the validation images.
        """
        columns = self.columns(probabilities, sets)
        paths = [paths] if isinstance(paths, str | PathLike) else paths
        results = list(self.stream(paths, crop=crop, check_fundus=check_fundus, sets=sets))
        if problems := [str(each) for each in results if not isinstance(each, Graded | Ungraded)]:
            raise DataError(*abridged(problems, "unreadable images"))
        rows = [(str(each.path), *row_of(each, columns)) for each in results if isinstance(each, Graded | Ungraded)]
        if ungraded := [str(each) for each in results if isinstance(each, Ungraded)]:
            warnings.warn("\n".join(abridged(ungraded, "such pictures")), stacklevel=2)
        types: dict[str, Any] = {"grade": "Int64", "score": float} if ungraded else {"problem": float}
        return pd.DataFrame(rows, columns=columns).astype(types)

    def stream(
        self,
        paths: Iterable[str | PathLike[str]],
        *,
        crop: bool = True,
        check_fundus: bool = True,
        sets: float | None = None,
        warn: Warn = warnings.warn,
    ) -> Iterator[Graded | DataError]:
        """Grade photographs with one batch in memory at a time. Without `crop`, they are taken as already cropped.

        `warn` hears of image files that are skipped.
        """
        calibrated = [] if sets is None else [calibrate(run.folder, sets) for run in self.runs]
        found = find_photographs(map(expand_home, paths), warn)
        readers = [Reader.of_photographs(run.folder, crop, check_fundus) for run in self.runs]
        return self.grade_files(found, readers, calibrated)

    def grade_files(
        self, found: Iterator[Path | DataError], readers: Sequence[Reader], calibrated: Sequence[Calibrated] = ()
    ) -> Iterator[Graded | DataError]:
        """Grade files in batches, with one reader for each run. If each run is calibrated, they get ranges too."""
        read, size = partial(read_photograph, readers=readers), CHUNK_ROWS[self.runs[0].network.compute.device.type]
        while batch := list(on_all_cores(read, list(itertools.islice(found, size)))):
            if images := [each for each in batch if isinstance(each, Photograph)]:
                pairs = zip(self.runs, readers, strict=True)
                by_run = [run.by_split([image.pictures[reader] for image in images]) for run, reader in pairs]
                ranges = vote([*map(Calibrated.ranges_of, calibrated, by_run)]) if calibrated else None
                graded = graded_rows([image.path for image in images], combine([*map(combine, by_run)]), ranges)
            yield from (each if isinstance(each, DataError) else next(graded) for each in batch)


class TrainedModel(Predictor):
    """The model of one finished run."""

    def __init__(self, folder: RunFolder, assembly: Assembly, graders: Sequence[Grader]) -> None:
        """There is a grader for each split of the run."""
        self.folder = folder
        self.spec = folder.spec
        self.assembly = assembly
        self.network = Network(graders, assembly.card.normalisation)
        self.graders = list(graders)
        self.grader = self.graders[0]

    @property
    def runs(self) -> Sequence["TrainedModel"]:
        return [self]

    @cached_property
    def has_probabilities(self) -> bool:
        """Whether the method gives probabilities. It does not declare that, so it is shown a black picture."""
        size = self.spec.recipe.image_size
        with generators_restored():  # a plugin may sample, and its scores must not depend on this question
            return self.run_on([Picture(np.zeros((size, size, 3), np.uint8), "0")]).probabilities is not None

    def run_on(self, pictures: Sequence[Picture]) -> Prediction:
        return combine(self.by_split(pictures))

    @torch.no_grad()
    def by_split(self, pictures: Sequence[Picture]) -> list[Prediction]:
        pixels = torch.from_numpy(np.stack([each.pixels for each in pictures])).to(self.network.compute.device)
        keys = torch.from_numpy(image_keys(each.sha256 for each in pictures))
        return self.network.by_split(self.network.hidden(pixels), keys)


def load_models(
    store: Store,
    prefixes: Sequence[str],
    device: str,
    plugins: Sequence[Path],
    weights: Sequence[Path],
    float32: bool = False,
) -> Predictor:
    """Load runs by prefixes of their ids, as one model. A run that is named twice counts once."""
    problems, folders, models = Problems(), {}, []
    for prefix in prefixes:
        with problems.collect():
            folder = store.find(prefix)
            folders[folder.run_id] = folder
    problems.raise_any()
    scales = {run_id: folder.spec.description.num_grades for run_id, folder in folders.items()}
    if len(set(scales.values())) > 1:
        listed = ", ".join(f"{run_id} has {grades}" for run_id, grades in scales.items())
        raise InputError(f"These runs have different numbers of grades: {listed}. Average only those of one scale.")
    require_device(device)
    for folder in folders.values():
        with problems.collect():
            models.append(load_model(folder, device, plugins, weights, float32))
    problems.raise_any()
    return models[0] if len(models) == 1 else Predictor(models)


def load_model(
    folder: RunFolder, device: str, plugins: Sequence[Path], weights: Sequence[Path], float32: bool = False
) -> TrainedModel:
    """Rebuild a finished run's model from its folder and the pretrained files.

    `weights` are such files, or folders of them, that are no longer where the run found them.
    """
    spec, who = folder.spec, f"The run {folder.run_id}"
    if not folder.is_done():
        raise InputError(f"{who} is {folder.state()}. Finish it with `bench run` first.")
    if spec.description.imported:
        raise InputError(f"{who} holds imported predictions, and no model. Name a run that was trained here.")
    if folder.is_unpacked():
        raise InputError(f"{who} came from a pack, which has no weights. Delete {folder.path}, and train it here.")
    if not all(file.exists() for file in folder.weights_files):
        raise InputError(f"{who} has no weights. Delete {folder.path}, and train it again without --no-weights.")
    kind = method_class(spec, plugins)
    if kind is None and folder.source_file.exists():
        raise InputError(
            f"{who} needs the method {spec.method} as it was then. Give that file with --plugin. "
            f"{folder.source_file} is a copy of it, beside copies of its helpers. drbench never runs them unasked."
        )
    version = folder.environment().get("version.drbench", "that trained it")
    if kind is None or spec.pipeline_version != PIPELINE_VERSION:
        raise InputError(f"{who} needs another version of {spec.method} or of the pipeline. Use drbench {version}.")
    trained = [_read_weights(file) for file in folder.weights_files]
    is_all_trained = spec.recipe.trainable_blocks == "all" and not spec.recipe.lora
    keys = [key for key in spec.weights if key != WEIGHTS or not is_all_trained]
    assembly = Assembly.of(spec, kind, {key: _pretrained_file(folder, kind, key, weights) for key in keys})
    trials = [assembly.for_trial(fit.settings, fit.grade_counts) for fit in chosen_fits(folder.fits()).values()]
    if len(trials) != len(trained):
        raise InputError(f"{folder.fits_file} is damaged or missing. Restore it, or delete the folder and train again.")
    with generators_restored():  # building a model seeds them, and they are the caller's
        backbone = assembly.backbone(pretrained=not is_all_trained)
        compute = Compute.on(device, "float32" if float32 else spec.recipe.precision)
        parts = zip(trials, [backbone, *(backbone.twin() for _ in trained[1:])], trained, strict=True)
        try:
            graders = [trial.grader(own, compute, kept) for trial, own, kept in parts]
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{who} cannot be rebuilt: {error}. Train it again, or use drbench {version}.") from None
    return TrainedModel(folder, assembly, graders)


def read_photograph(path: Path | DataError, readers: Sequence[Reader]) -> Photograph | DataError:
    """Read a file as each of the readers sees it. Readers that crop alike share one crop."""
    if isinstance(path, DataError):
        return path
    prepared, pictures = cache(as_prepared), {}
    for reader in dict.fromkeys(readers):
        depth = reader.bit_depth if reader.takes == "stored" else own_depth(path, reader.bit_depth)
        try:
            source, pixels, sha256 = prepared(path, reader.preparation, reader.suffixes, depth, reader.crop_version)
        except DataError as error:
            return error
        if reader.takes != "stored" and is_blank(source):
            return Ungraded(path, "blank")
        if reader.takes == "fundus" and not could_be_fundus(source):
            return Ungraded(path, "no fundus photograph", " If it is one, give --no-check-fundus.")
        pictures[reader] = Picture(network_input(pixels, reader.preprocess, reader.size), sha256)
    return Photograph(path, pictures)


def combine(predictions: Sequence[Prediction]) -> Prediction:
    """Join predictions into the lower median grade, the mean score and, if all have them, the mean probabilities."""
    if len(predictions) == 1:
        return predictions[0]
    grade = torch.stack([each.grade for each in predictions]).sort(dim=0).values[(len(predictions) - 1) // 2]
    probabilities = [each.probabilities for each in predictions if each.probabilities is not None]
    score = _mean([each.score for each in predictions])
    return Prediction(grade, score, _mean(probabilities) if len(probabilities) == len(predictions) else None)


def graded_rows(paths: Sequence[Path], prediction: Prediction, ranges: Ranges | None = None) -> Iterator[Graded]:
    given = prediction.probabilities
    probabilities = [None] * len(paths) if given is None else [*map(tuple, given.tolist())]
    ends = [None] * len(paths) if ranges is None else [*map(tuple, ranges.T.tolist())]
    return map(Graded, paths, prediction.grade.tolist(), prediction.score.tolist(), probabilities, ends)


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.double() for each in tensors]).mean(dim=0)  # a plugin's may be whole numbers


def _read_weights(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except SafetensorError:
        raise InputError(f"{file} is damaged. Restore it, or delete the folder and train again.") from None


def _pretrained_file(folder: RunFolder, kind: type[Method], key: str, given: Sequence[Path]) -> Path:
    def candidates() -> Iterator[Path]:
        for path in given:
            yield from sorted(path.iterdir()) if path.is_dir() else [path]
        yield Path(folder.job().weights[key])
        setting = key.removesuffix("_config")
        if setting not in folder.spec.description.overrides:
            yield _from_hub(folder, kind, setting)[key]

    for path in candidates():
        if path.is_file() and remembered_sha256(path, cache_folder()) == folder.spec.weights[key]:
            return path
    raise InputError(
        f"The run {folder.run_id} needs the pretrained file that was at {folder.job().weights[key]}, whose SHA-256 "
        f"begins with {folder.spec.weights[key][:12]}. Give it with --weights."
    )


def _from_hub(folder: RunFolder, kind: type[Method], setting: str) -> dict[str, Path]:
    remedy = "give the file with --weights"
    if setting == WEIGHTS:
        return backbone_files(backbone_card(folder.spec.backbone), None, remedy)
    return method_files(folder.spec.method, setting, getattr(kind.Config(), setting), kind.pretrained[setting], remedy)
