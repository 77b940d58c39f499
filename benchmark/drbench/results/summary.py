"""A finished run's summary: all that the report needs of it, and nothing about single images or its author.

A run folder, a pack and MLflow all hold this one record. It is validated wherever it is read.
"""

import base64
import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, TypeAdapter, ValidationError, with_config
from pydantic_core import from_json, to_json

from drbench.core.decoders import Decode
from drbench.core.fits import COSTS, DEFAULT, SELECT, Evaluation, Reading, Rule, latest_evaluations
from drbench.core.settings import Value, public_value
from drbench.core.spec import RunSpec, fewest_swept
from drbench.errors import InputError
from drbench.results import migrate
from drbench.results.migrate import SUMMARY_FORMAT
from drbench_datasets.protocols import protocol_of

REFERABLE_FROM = 2
SCREENED_GRADES = (REFERABLE_FROM, 3)
"""Screening asks whether an image has one of these grades or more."""
DOMAIN_MEASURES = ("qwk", "accuracy", "f1", "probability_auc", "score_auc")
"""What the tables of `dg` and `esdg` show."""
RESAMPLED_METRICS = ("qwk", "f1", "mae", "accuracy")
"""Those that get a verdict."""
CURVES = ("train_loss", "test_qwk", "test_f1")
# Stored summaries have a value for each of the next five, so a change needs a new SUMMARY_FORMAT.
RESAMPLES = 1000
SPECIFICITIES = range(70, 100)
"""In percent: those for which a summary has an operating point."""
FALSE_POSITIVE_RATES = np.linspace(0, 1, 41) ** 2
"""Where a summary has the ROC curve. They are closest where it is steep."""
LEVEL = 0.9
"""The share of images whose range of grades should hold the true one."""
REFERRED = range(0, 51, 5)
"""In percent: the shares of referred images for which a summary has the QWK of the rest."""
FRACTION_STEPS = 32_000
"""Arrays of numbers between −1 and 1 are stored as whole multiples of its inverse."""

_MAX_ARRAY_BYTES = 1 << 22
_COUNTS = ("reported_images", "diverged_fits", "epoch", "epoch_code", "epoch_last")


def packed_array(array: NDArray[Any]) -> list[object]:
    stored = array.astype("<i4") if array.dtype.kind == "i" else np.rint(array * FRACTION_STEPS).astype("<i2")
    return [len(stored), base64.b64encode(zlib.compress(stored.tobytes())).decode()]


def _unpacked(stored: Any, shape: tuple[int, ...] = (), *, are_counts: bool = False) -> NDArray[Any]:
    try:
        rows, text = stored
        content = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_ARRAY_BYTES)
        array = np.frombuffer(content, "<i4" if are_counts else "<i2").reshape(shape or (rows, rows))
    except (TypeError, zlib.error):
        raise ValueError("it is no packed array") from None
    if array.min() < (0 if are_counts else -FRACTION_STEPS) or not (are_counts or array.max() <= FRACTION_STEPS):
        raise ValueError("a value is out of range")
    return array.astype(np.int64) if are_counts else array / FRACTION_STEPS


def _counts(*shape: int) -> PlainValidator:
    return PlainValidator(partial(_unpacked, shape=shape, are_counts=True))


def _fractions(*shape: int) -> PlainValidator:
    return PlainValidator(partial(_unpacked, shape=shape))


_PACKED = PlainSerializer(packed_array)
Fraction = Annotated[float, Field(ge=-1.001, le=1.001)]  # with room for the rounding of 32-bit sums
Share = Annotated[float, Field(ge=0, le=1)]
Estimate = tuple[Fraction, Fraction, Fraction]
"""A value, and the ends of its 95% interval over resampled patients."""


@dataclass(frozen=True)
class OperatingPoints:
    """A threshold's results on the test images, for each of `SPECIFICITIES`."""

    correct: Annotated[NDArray[np.integer], _counts(2, len(SPECIFICITIES)), _PACKED]
    """[positives and negatives, points]: how many are called rightly."""
    limits: Annotated[NDArray[np.floating], _fractions(2, 2, len(SPECIFICITIES)), _PACKED]
    """[sensitivity and specificity, low and high, points]."""
    is_optimistic: bool
    """Whether the test images fixed the thresholds."""


@dataclass(frozen=True)
class Screening:
    """How well the score finds the images, or the patients, of some grade or more."""

    positives: Annotated[int, Field(gt=0)]
    negatives: Annotated[int, Field(gt=0)]
    auc: Estimate
    roc: Annotated[NDArray[np.floating], _fractions(len(FALSE_POSITIVE_RATES)), _PACKED]
    """The sensitivity at each of `FALSE_POSITIVE_RATES`."""
    points: OperatingPoints | None
    """None if the validation images of a split have no negative."""

    def at(self, specificity: int) -> tuple[Estimate, Estimate] | None:
        """The sensitivity and the specificity on the test images, at the point that was fixed for this percent."""
        if self.points is None:
            return None
        index = SPECIFICITIES.index(specificity)
        values = self.points.correct[:, index] / (self.positives, self.negatives)
        first, second = ((value, *ends) for value, ends in zip(values, self.points.limits[:, :, index], strict=True))
        return first, second


@dataclass(frozen=True)
class Calibration:
    ranked_probability_score: Estimate
    error: Estimate
    bins: list[tuple[int, int, float]]
    """By the probability of the likeliest grade: the images, how many have that grade, and that probability's sum."""


@dataclass(frozen=True)
class Referral:
    """What a run's ranges at `LEVEL`, and the referral of its least certain images, achieve on the test images."""

    coverage: Share
    coverage_by_grade: dict[int, Share]
    """By true grade, for those that occur."""
    size: Annotated[float, Field(ge=1)]
    """The mean number of grades in a range."""
    qwk: Annotated[
        list[Annotated[float, Field(ge=-1, le=1)]], Field(min_length=len(REFERRED), max_length=len(REFERRED))
    ]
    """The QWK of the images that are kept, for each of `REFERRED`."""


@dataclass(frozen=True)
class Evidence:
    """What the predictions show under one reading."""

    confusion: Annotated[NDArray[np.integer], _counts(), _PACKED]
    measures: dict[str, float]
    score_quantiles: dict[int, tuple[float, float, float, float, float]]
    """By true grade: the 5th, 25th, 50th, 75th and 95th percentiles."""
    tested: tuple[Fraction, ...]
    """The first two or all of `RESAMPLED_METRICS`, never at an epoch that the same images chose. See `estimate`."""
    resampled: Annotated[NDArray[np.floating], _fractions(-1, RESAMPLES), _PACKED]
    """[metrics, resamples]: the same, on resamples that all runs on the same data share."""
    optimism: tuple[float, float] | None
    """How much the choice of the epoch on the test images raises QWK and F1."""
    screening: dict[str, Screening] = field(default_factory=dict)
    """By `screening_key`."""
    calibration: Calibration | None = None
    targets: dict[str, dict[str, Fraction]] = field(default_factory=dict)
    """Where several targets are pooled, the `DOMAIN_MEASURES` of each alone."""
    referral: Referral | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The epoch, and QWK and F1 by their prefixes. Empty for the reading that the summary's own metrics have."""
    decode: Decode = "native"
    """The decoder that was applied, which is the run's own if it lacks what the reading's needs."""
    keeps_epochs: bool = False
    """Whether it was read from packed predictions, whose epochs were chosen under the run's own decoder."""

    def estimate(self, metric: str) -> tuple[float, NDArray[np.floating]] | None:
        """The value that a verdict rests on, and its resamples. None if the summary lacks them."""
        if (index := RESAMPLED_METRICS.index(metric)) >= len(self.tested):
            return None
        unit = len(self.confusion) - 1 if metric == "mae" else 1
        return unit * self.tested[index], unit * self.resampled[index]


@with_config(ConfigDict(strict=True, allow_inf_nan=False))
@dataclass(frozen=True)
class Summary:
    """One finished run, as the report, packs and MLflow know it."""

    run_id: str
    spec: Annotated[RunSpec, PlainSerializer(RunSpec.to_dict)]
    metrics: dict[str, float]
    """The costs, and under each rule the results that training recorded, which are those as published."""
    ended: float
    environment: dict[str, str]
    curves: dict[str, list[float]]
    """Each of `CURVES`, and the numbers of their epochs as `epoch`."""
    first_epoch_ended: float = 0.0
    """Tells two trainings of one id apart."""
    evidence: dict[str, Evidence] = field(default_factory=dict)
    """By `key_of` a reading. Empty if the predictions were not at hand."""
    seen_images: Annotated[int, Field(ge=0)] | None = None
    """How many test images have a copy or their patient among the run's other images. None if that is not known."""
    clusters: str = ""
    """The digest of which images are resampled together."""
    knows_patients: bool = False
    trials: list[tuple[int, dict[str, Value]]] = field(default_factory=list)
    """If it is tuned, each split's chosen trial and its settings."""
    evaluations: list[Evaluation] = field(default_factory=list)
    swept: list[str] | None = None
    """The settings whose sweep it was asked for; none if it was asked for as a row. None if that is not recorded."""
    asked: float = 0.0
    """When it was last asked for, where it came from."""
    made_from: str = ""
    """In a cached summary, the digest of the files that it was made from."""

    @property
    def diverged_fits(self) -> int:
        return int(self.metrics.get("diverged_fits", 0))

    def chosen(self, metric: str, rule: Rule) -> float:
        return self.metrics[chosen_key(metric, rule)]

    def key_of(self, reading: Reading) -> str:
        """With separate validation images and nothing to leave out, the published way is the unbiased one."""
        return (reading.published if has_validation(self.spec) and self.seen_images == 0 else reading).key

    def has(self, reading: Reading) -> bool:
        return self.key_of(reading) in self.evidence

    def read(self, reading: Reading) -> Evidence | None:
        """The evidence of this reading, or else of the nearest one. The report marks a row that lacks its own."""
        keys = (self.key_of(each) for each in (reading, reading.native, reading.native.published))
        return next((self.evidence[key] for key in keys if key in self.evidence), None)

    def value(self, metric: str, reading: Reading) -> float:
        """The epoch, or QWK or F1 with any prefix, as the tables show it."""
        found, is_biased = self.read(reading), not (has_validation(self.spec) or reading.as_published)
        if found and metric in found.metrics:
            return found.metrics[metric]
        if found and is_biased and metric in RESAMPLED_METRICS:
            return found.tested[RESAMPLED_METRICS.index(metric)]
        return self.chosen(metric, reading.rule)

    def left_out(self, reading: Reading) -> int | None:
        """How many test images `read` leaves out. None if it may count some that it should leave out."""
        if reading.as_published or self.seen_images == 0:
            return 0
        return self.seen_images if self.has(reading) or self.has(reading.native) else None

    def has_numbers_of(self, other: "Summary") -> bool:
        return all(self.chosen(key, rule) == other.chosen(key, rule) for key in ("epoch", "qwk", "f1") for rule in Rule)

    def merged_with(self, arriving: "Summary") -> "Summary":
        """The one rule for two summaries of a run that have the same numbers.

        The arriving measures replace these if they are of the same training and no fewer. Their readings, what
        `bench eval` found and what the run was asked for add up.
        """
        is_update = arriving.first_epoch_ended == self.first_epoch_ended and arriving._detail() >= self._detail()
        merged = arriving if is_update or (arriving.evidence and not self.evidence) else self
        has_same_images = (self.seen_images, self.clusters) == (merged.seen_images, merged.clusters)
        return replace(
            merged,
            evidence=dict(sorted(((self.evidence if has_same_images else {}) | merged.evidence).items())),
            evaluations=latest_evaluations([*self.evaluations, *arriving.evaluations]),
            swept=fewest_swept(self.swept, arriving.swept),
            asked=max(self.asked, arriving.asked),
        )

    def to_text(self) -> str:
        """JSON with a line for each field, so that version control shows what changed."""
        stored = {"summary_format": SUMMARY_FORMAT, **_SCHEMA.dump_python(self, mode="json", warnings=False)}
        lines = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in stored.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_text(cls, text: bytes, origin: object) -> "Summary":
        """Raises `InputError`, with the name of the `origin`, for anything but a whole and plausible summary."""
        try:
            stored = from_json(text.decode("utf-8-sig"))
            if stored["summary_format"] > SUMMARY_FORMAT:
                raise InputError("it is from a newer drbench; upgrade to read it")
            RunSpec.from_dict(stored["spec"])  # names a setting that this release lacks
            run = _SCHEMA.validate_json(to_json(migrate.summary(stored)))
            run._check()
        except InputError as error:
            raise InputError(f"{origin} cannot be read: {error}.") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = _cause(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
            raise InputError(
                f"{origin} is damaged, or is no summary of a run ({cause[:200]}). Get it again from its source."
            ) from None
        return run

    def _detail(self) -> tuple[bool, int]:
        sizes = (len(each.measures) + len(each.screening) for each in self.evidence.values())
        return bool(self.evidence) and self.seen_images is not None, max(sizes, default=0)

    def _check(self) -> None:
        """What the types alone do not say. Raises `ValueError`, or `KeyError` for a missing number."""
        spec, grades = self.spec, self.spec.description.num_grades
        ranges: dict[str, tuple[float, float]] = {"epoch": (1, spec.recipe.epochs)}
        for prefix in (each for each in ("", SELECT, DEFAULT) if not each or f"{each}qwk" in self.metrics):
            ranges |= {f"{prefix}qwk": (-1, 1), f"{prefix}f1": (0, 1)}
        # A score may have any scale, and so any squared error.
        limits = {"spearman": (-1, 1), "mae": (0, grades), "macro_mae": (0, grades), "mse": (0, np.inf)}
        numbers = [(key, self.chosen(key, rule), *ranges[key]) for key in ranges for rule in Rule]
        numbers += [(key, self.metrics[key], 0, 1e18) for key in COSTS]
        numbers += [
            (f"test_{key}", value, *ranges[key]) for key in ("qwk", "f1") for value in self.curves[f"test_{key}"]
        ]
        numbers += [(key, getattr(each, key), *ranges[key]) for each in self.evaluations for key in ("qwk", "f1")]
        if self.evidence and not self.read(Reading()):
            raise ValueError("its evidence lacks the default rule")
        for each in self.evidence.values():
            numbers += [(key, value, *ranges[key]) for key, value in each.metrics.items() if key in ranges]
            numbers.append(("the number of tested metrics", len(each.tested), 2, len(each.resampled)))
            numbers.append(("the confusion's size", len(each.confusion), grades, grades))
            numbers += [(key, value, *limits.get(key, (0, 1))) for key, value in each.measures.items()]
            numbers += [("optimism", value, -2, 2) for value in each.optimism or ()]
        for key, value, low, high in numbers:
            if not low - 1e-9 <= value <= high + 1e-9:
                raise ValueError(f"{key} is {value:g}, and must be from {low:g} to {high:g}")
        if odd := [key for key in _COUNTS if self.metrics.get(key, 0) % 1 or self.metrics.get(key, 0) < 0]:
            raise ValueError(f"{odd[0]} is {self.metrics[odd[0]]:g}, and must be a whole number")
        if self.run_id != spec.run_id or not re.fullmatch(r"[\w-]+", spec.profile + spec.protocol):  # they name files
            raise ValueError("its id, profile or protocol is not that of a run")
        if len(spec.others) != len(spec.description.other_titles):
            raise ValueError("its datasets and their titles differ in number")
        if not self.curves["epoch"] or any(len(self.curves[key]) != len(self.curves["epoch"]) for key in CURVES):
            raise ValueError("its curves differ in length")


_SCHEMA = TypeAdapter(Summary)


def _cause(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


def has_validation(spec: RunSpec) -> bool:
    """Whether the run has predictions for separate validation images."""
    return protocol_of(spec.protocol).has_validation and not spec.description.imported


def public_spec(spec: RunSpec) -> RunSpec:
    """The spec without what could name its author or her machine. It keeps its id, even where a setting was a path."""
    about = spec.description
    settings, overrides = without_paths(about.settings), without_paths(about.overrides)
    about = replace(about, command="", settings=settings, overrides=overrides, suffixes=[], swept=None)
    config = without_paths(spec.config)
    space = [replace(axis, values=[*map(public_value, axis.values)]) for axis in spec.search_space]
    is_same_id = (config, space) == (spec.config, spec.search_space)
    known_id = spec.known_cell_id if is_same_id else spec.cell_id
    return replace(spec, description=about, config=config, search_space=space, known_cell_id=known_id)


def public_environment(facts: Mapping[str, object]) -> dict[str, str]:
    """The facts without the Slurm job, and without the commit of the user's repository, which a search would find."""
    public = re.compile(r"(earlier\.)?(device|number_type|git_commit|version\..*)")
    return {key: str(value) for key, value in facts.items() if public.fullmatch(key)}


def without_paths(values: Mapping[str, Value]) -> dict[str, Value]:
    return {key: public_value(value) for key, value in values.items()}


def chosen_key(metric: str, rule: Rule) -> str:
    return metric if rule is Rule.PAPER else f"{metric}_{rule}"


def screening_key(from_grade: int, *, by_patient: bool) -> str:
    return f"{'patients' if by_patient else 'images'}_{from_grade}"
