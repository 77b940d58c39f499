"""Reads a run's stored predictions: which test images count, at which epoch, and through which decoder.

All of it is a pure function of the arrays, so any reading can be had for any run. docs/readings.md explains them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from drbench.core.decoders import (
    FITTED,
    NEED_PROBABILITIES,
    Array,
    Decode,
    are_distributions,
    fit_cuts,
    grades_by,
    grades_from,
    severity_for,
)
from drbench.core.fits import SELECT, Reading, Rule, choose_epoch
from drbench.metrics import macro_f1_of, qwk_of
from drbench.results.resampling import Floats, Integers, cross_fitting_parts


@dataclass(frozen=True)
class Graded:
    """Images, each at its own split's chosen epoch."""

    rows: Integers
    """Each one's place in the stored arrays."""
    truth: Integers
    grades: Integers
    scores: Floats
    probabilities: Floats | None
    splits: Integers
    models: Integers
    """A number that is shared by the images which the same weights graded."""
    patients: Array


@dataclass(frozen=True)
class Division:
    """The test images in splits, each with the validation images that chose its epoch and fitted its decoder."""

    test: Graded
    validation: Graded | None
    """None if the test images chose for themselves."""
    epochs: list[int]
    """By split, counting from 1."""


_Splits = Sequence[tuple[Integers, Integers]]
"""The rows of each split's test images, and of the images that choose for it."""


def read(stored: Mapping[str, Array], reading: Reading, num_grades: int) -> list[Division]:
    """A reading's divisions. Its metrics are the means over them."""
    return Reader(stored, num_grades).divisions(reading)


class Reader:
    """One run's predictions. It keeps what several readings have in common."""

    def __init__(self, stored: Mapping[str, Array], num_grades: int) -> None:
        self._stored, self._num_grades = stored, num_grades
        self._chooser = SELECT if f"{SELECT}truth" in stored else ""
        self._has_probabilities = "probabilities" in stored and are_distributions(stored["probabilities"])
        self._outputs: dict[tuple[str, Decode], Array] = {}
        self._curves: dict[tuple[Decode, bytes], tuple[Floats, Floats]] = {}

    def decoder_for(self, decode: Decode) -> Decode:
        """A run without probabilities keeps its own grades under a decoder that needs them."""
        return "native" if decode in NEED_PROBABILITIES and not self._has_probabilities else decode

    def divisions(self, reading: Reading, *, cross_fitted: bool = False) -> list[Division]:
        """One division if the validation images are separate, and otherwise several random ones of the test images.

        As published, the test images choose for themselves instead, unless `cross_fitted` asks otherwise.
        """
        stored, rule, decode = self._stored, reading.rule, self.decoder_for(reading.decode)
        rows = np.arange(len(stored["truth"]))
        if "seen" in stored and not reading.as_published:
            rows = rows[~stored["seen"]]
        if self._chooser:
            own, theirs = (self._column(prefix, "split", 0) for prefix in ("", SELECT))
            splits = [(rows[own[rows] == split], np.flatnonzero(theirs == split)) for split in np.unique(theirs)]
            return [self._division(splits, rule, decode)]
        if reading.as_published and not cross_fitted:
            return [self._division([(rows, rows)], rule, decode)]
        dealt = cross_fitting_parts(stored["group"])[:, rows]
        if not np.ptp(dealt, axis=1).all():  # there is nobody else to choose on, or to fit on
            return [self._division([(rows, rows)], Rule.LAST, "native" if decode in FITTED else decode)]
        by_part = ([(rows[parts == part], rows[parts != part]) for part in np.unique(parts)] for parts in dealt)
        return [self._division(splits, rule, decode) for splits in by_part]

    def _division(self, splits: _Splits, rule: Rule, decode: Decode) -> Division:
        epochs, tests, validations = [], [], []
        for number, (tested, choosing) in enumerate(splits):
            epochs.append(epoch := self._epoch(choosing, rule, decode))
            cuts = self._cuts(decode, self._output(self._chooser, decode)[epoch - 1, choosing], choosing)
            tests.append(self._graded("", tested, number, epoch, decode, cuts))
            validations.append(self._graded(self._chooser, choosing, number, epoch, decode, cuts))
        has_validation = self._chooser or len(splits) > 1
        return Division(_joined(tests), _joined(validations) if has_validation else None, epochs)

    def _epoch(self, choosing: Integers, rule: Rule, decode: Decode) -> int:
        epochs, size = len(self._stored["score"]), self._num_grades
        if rule is Rule.LAST or epochs == 1:
            return epochs
        if (key := (decode, choosing.tobytes())) not in self._curves:
            output = self._output(self._chooser, decode).take(choosing, axis=1)
            cuts, truth = self._cuts(decode, output, choosing), self._stored[f"{self._chooser}truth"][choosing]
            cells = (output if cuts is None else grades_by(cuts, output)) + size * truth.astype(int)
            confusions = np.stack([np.bincount(row, minlength=size**2) for row in cells]).reshape(-1, size, size)
            self._curves[key] = qwk_of(confusions), macro_f1_of(confusions)
        return choose_epoch(*self._curves[key], rule)

    def _cuts(self, decode: Decode, severities: Array, choosing: Integers) -> Array | None:
        truth = self._stored[f"{self._chooser}truth"][choosing]
        return fit_cuts(decode, severities, truth, self._num_grades) if decode in FITTED else None

    def _output(self, prefix: str, decode: Decode) -> Array:
        """By epoch and image: the grades, or for a fitted decoder the severities that it cuts."""
        if (prefix, decode) not in self._outputs:
            stored = self._stored
            probabilities = stored[f"{prefix}probabilities"] if self._has_probabilities else None
            if decode in FITTED:
                output = severity_for(decode, stored[f"{prefix}score"], probabilities).astype(np.float32)
            else:
                output = stored[f"{prefix}grade"] if decode == "native" else grades_from(decode, probabilities)
            self._outputs[prefix, decode] = output if decode in FITTED else output.astype(np.int16)
        return self._outputs[prefix, decode]

    def _graded(
        self, prefix: str, rows: Integers, split: int, epoch: int, decode: Decode, cuts: Array | None
    ) -> Graded:
        stored, output = self._stored, self._output(prefix, decode)[epoch - 1, rows]
        return Graded(
            rows,
            stored[f"{prefix}truth"][rows],
            output if cuts is None else grades_by(cuts, output),
            stored[f"{prefix}score"][epoch - 1, rows],
            stored[f"{prefix}probabilities"][epoch - 1, rows] if self._has_probabilities else None,
            np.full(len(rows), split),
            np.full(len(rows), split if self._chooser else epoch),
            self._column(prefix, "patient", "")[rows],
        )

    def _column(self, prefix: str, name: str, default: object) -> Array:
        return self._stored.get(prefix + name, np.full(len(self._stored[f"{prefix}truth"]), default))


def _joined(parts: list[Graded]) -> Graded:
    """The images of all splits, in their stored order."""
    order = np.concatenate([part.rows for part in parts]).argsort(kind="stable")
    columns = {field.name: [getattr(part, field.name) for part in parts] for field in fields(Graded)}
    joined = {name: None if own[0] is None else np.concatenate(own)[order] for name, own in columns.items()}
    return Graded(**joined)  # type: ignore[arg-type]
