"""The runs that differ only in their seed, and so fill one cell of a table."""

import statistics
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from drbench.core.fits import Reading
from drbench.core.settings import Value
from drbench.core.spec import RunSpec
from drbench.results.resampling import Floats
from drbench.results.summary import RESAMPLED_METRICS, Calibration, Evidence, Referral, Summary
from drbench.results.versions import short_version

METRICS = {"qwk": "QWK", "f1": "F1"}
SHARED = "shared_"
"""Before the name of a metric, it means that the runs are read by the decoder `rescaled`."""
FULL_SEEDS = 3
IMPORTED, OWN_GRADES, NOT_REREAD, LEAKED = "imported", "own grades", "not re-read", "leaked"

Overrides = tuple[tuple[str, Value], ...]


@dataclass(frozen=True)
class RowKey:
    method: str
    backbone: str
    overrides: Overrides = ()
    version: str = ""
    """The method's version, or empty for the current one."""


@dataclass(frozen=True, eq=False)
class CellRuns:
    """The finished runs of one cell, under one reading."""

    runs: tuple[Summary, ...]
    """The runs, in the order of their seeds."""
    reading: Reading
    is_other_version: bool = False

    @property
    def spec(self) -> RunSpec:
        return self.runs[0].spec

    @cached_property
    def row(self) -> RowKey:
        spec = self.spec
        overrides = tuple(sorted(spec.description.overrides.items()))
        return RowKey(spec.method, spec.backbone, overrides, short_version(spec) if self.is_other_version else "")

    @cached_property
    def evidence_by_seed(self) -> dict[int, Evidence]:
        """What each run's predictions show, if they were at hand when its summary was made."""
        return {run.spec.seed: found for run in self.runs if (found := run.read(self.reading))}

    @cached_property
    def estimates(self) -> dict[str, dict[int, Floats]]:
        """By metric, also with `SHARED`, and by seed: the value on the real images, and then on each resample."""
        with_shared = {}
        for run in self.runs:
            shared = self.reading.shared
            if run.seen_images == 0 and not run.has(shared):  # then a verdict's numbers are the same either way
                shared = replace(shared, as_published=False)
            if run.has(shared):
                with_shared[run.spec.seed] = run.evidence[run.key_of(shared)]
        return {
            prefix + metric: {seed: np.append(*own) for seed, run in runs.items() if (own := run.estimate(metric))}
            for prefix, runs in (("", self.evidence_by_seed), (SHARED, with_shared))
            for metric in RESAMPLED_METRICS
        }

    @cached_property
    def left_out(self) -> int:
        """How many test images its runs are known to leave out."""
        return max(run.left_out(self.reading) or 0 for run in self.runs)

    @cached_property
    def marks(self) -> list[str]:
        """How its numbers fall short of the reading, or come from elsewhere."""
        reading, decoders = self.reading, [each.decode for each in self.evidence]
        clean = [run for run in self.runs if run.seen_images != run.metrics.get("reported_images", -1)]
        marks = {
            IMPORTED: self.spec.description.imported,
            OWN_GRADES: reading.decode != "native" and decoders != [reading.decode] * len(self.runs),
            NOT_REREAD: any(run.left_out(reading) is None for run in clean),
            LEAKED: len(clean) < len(self.runs),
        }
        return [mark for mark, applies in marks.items() if applies]

    @property
    def evidence(self) -> list[Evidence]:
        return list(self.evidence_by_seed.values())

    @property
    def diverged_fits(self) -> int:
        return sum(run.diverged_fits for run in self.runs)

    @property
    def calibrations(self) -> list[Calibration]:
        return [run.calibration for run in self.evidence if run.calibration]

    @property
    def referrals(self) -> list[Referral]:
        return [run.referral for run in self.evidence if run.referral]

    def measured(self, key: str) -> list[float]:
        return [run.measures[key] for run in self.evidence if key in run.measures]

    def values(self, metric: str) -> list[float]:
        return [run.value(metric, self.reading) for run in self.runs]

    def mean(self, metric: str) -> float:
        return statistics.fmean(self.values(metric))
