"""Tests each method against the baseline. `bench report` and `drbench.api.compare` share this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from drbench.core.catalogue import METHODS
from drbench.core.settings import Value, show, values_of
from drbench.core.spec import NO_FILE, SHARED_KEYS, WEIGHTS, RunSpec
from drbench.errors import unknown
from drbench.plan.study import DEFAULT_BASELINE, Study
from drbench.report.grid import METRICS, CellRuns, Comparison, RowKey, comparisons_of
from drbench.report.paper import layout_for
from drbench.report.statistics import ALPHA, Difference, average, average_on_shared_images, holm, paired_difference
from drbench.results.reading import Results, read_results
from drbench.results.resampling import Floats
from drbench.results.store import Store
from drbench_datasets.files import fold


@dataclass(frozen=True)
class Judgement:
    """One difference, with its tests after the correction for its family."""

    difference: Difference
    p: float = math.nan
    """The p-value of a difference, after Holm's correction. One seed gives none."""
    p_equivalence: float = math.nan
    """The p-value of equivalence within the margin, corrected likewise."""

    @property
    def within_margin(self) -> bool:
        return self.p_equivalence < ALPHA

    @property
    def verdict(self) -> str:
        if self.p < ALPHA:
            return "better" if self.difference.estimate > 0 else "worse"
        return "equivalent" if self.within_margin else "cannot tell"


@dataclass(frozen=True)
class Contrast:
    """One row against the baseline, on each dataset and on their average."""

    row: RowKey
    baseline: RowKey
    by_dataset: dict[str, dict[str, Difference]]
    """The row's difference from the baseline, by dataset and metric."""
    seeds: dict[str, int]
    inequality: str
    """The shared settings in which the two rows differ. A verdict names them, since they may be its cause."""
    judgements: dict[tuple[str | None, str], Judgement] = field(default_factory=dict)
    """The tests, by dataset (None is the average over the datasets) and metric."""
    shared_resamples: dict[str, dict[str, Floats]] = field(default_factory=dict, compare=False)
    """Where the datasets' runs share test images: by dataset and metric, the difference on each resample."""

    @property
    def averaged(self) -> list[str]:
        """The datasets of the average. One with a single seed has no interval, and would leave it without one."""
        return [name for name, seeds in self.seeds.items() if seeds > 1] or list(self.seeds)

    @property
    def left_out(self) -> list[str]:
        return [name for name in self.seeds if name not in self.averaged]

    @property
    def fewest_seeds(self) -> int:
        return min(self.seeds[name] for name in self.averaged)

    def overall(self, metric: str) -> Difference:
        differences = [self.by_dataset[name][metric] for name in self.averaged]
        if not self.shared_resamples:
            return average(differences)
        return average_on_shared_images(differences, [self.shared_resamples[name][metric] for name in self.averaged])

    def verdict(self, metric: str) -> str:
        return self.judgements[None, metric].verdict


@dataclass(frozen=True)
class Verdicts:
    """A comparison, and each of its rows against the baseline."""

    comparison: Comparison
    contrasts: list[Contrast]
    baseline: str

    @property
    def cells(self) -> list[CellRuns]:
        """The cells of the rows that are tested against the baseline."""
        return self.comparison.cells_of(each.row for each in self.contrasts)

    @property
    def averaged_titles(self) -> list[str]:
        """The titles of the datasets that any contrast averages over."""
        averaged = {name for contrast in self.contrasts for name in contrast.averaged}
        return [title for name, title in self.comparison.datasets.items() if name in averaged]


def judge(study: Study) -> tuple[Results, list[Verdicts]]:
    """Read the study's runs, arrange them in comparisons, and test each row against the baseline."""
    named = study.named_methods
    baseline = study.baseline or (named[0] if named and DEFAULT_BASELINE not in named else DEFAULT_BASELINE)
    if named and fold(baseline) not in named:
        study = replace(study, methods=(baseline, *named))
    results = read_results(study)
    if not results.knows_plugins:  # the title may be meant for a plugin of that name
        study = replace(study, titles={name: title for name, title in study.titles.items() if name not in METHODS})
    methods = {fold(run.spec.method): run.spec.method for run in results.runs}
    if fold(baseline) not in (DEFAULT_BASELINE, *methods, *(named if study.file else ())):
        raise unknown("baseline among the finished runs", baseline, sorted({DEFAULT_BASELINE, *methods}))
    if not study.file and (strays := [name for name in named if name not in methods]):
        known = sorted({each.spec.method for each in Store(study.results).folders()})
        raise unknown("method among the finished runs", strays[0], known)
    baseline, comparisons = methods.get(fold(baseline), baseline), comparisons_of(results, study, layout_for)
    return results, [Verdicts(each, _contrasts(each, baseline), baseline) for each in comparisons]


def judge_family(differences: Sequence[Difference], margin: float) -> list[Judgement]:
    """Test the differences that have an interval, with one Holm correction for difference and one for equivalence."""
    testable = [each for each in differences if each.interval]
    p_values = holm([each.p_value for each in testable]), holm([each.equivalence_p(margin) for each in testable])
    corrected = zip(*p_values, strict=True)
    return [Judgement(each, *next(corrected)) if each.interval else Judgement(each) for each in differences]


def _contrasts(comparison: Comparison, baseline: str) -> list[Contrast]:
    """A contrast for each row that shares a backbone, data and seeds with the baseline."""
    found, margin = [], comparison.study.margin / 100
    for row in comparison.rows:
        if row.method == baseline or (other := _baseline_of(row, comparison, baseline)) is None:
            continue
        by_dataset, seeds, resampled = {}, {}, {}
        for dataset in comparison.datasets:
            cells = comparison.cells.get((row, dataset)), comparison.cells.get((other, dataset))
            if cells[0] and cells[1] and (paired := _paired(cells[0], cells[1])):
                by_dataset[dataset], seeds[dataset], resampled[dataset] = paired
        if by_dataset:
            shared = resampled if comparison.protocol.pools_targets else {}
            inequality = _inequality(*(comparison.cells[key, next(iter(seeds))].spec for key in (row, other)))
            found.append(Contrast(row, other, by_dataset, seeds, inequality, shared_resamples=shared))
    for name in (None, *comparison.datasets):
        family = [each for each in found if name is None or name in each.by_dataset]
        for metric in METRICS:
            differences = [each.by_dataset[name][metric] if name else each.overall(metric) for each in family]
            for contrast, judgement in zip(family, judge_family(differences, margin), strict=True):
                contrast.judgements[name, metric] = judgement
    return found


def _baseline_of(row: RowKey, comparison: Comparison, baseline: str) -> RowKey | None:
    """The baseline's row on the same backbone whose shared settings are closest."""

    def distance(other: RowKey) -> tuple[int, bool, int]:
        differing = set(row.overrides) ^ set(other.overrides)
        return sum(name in SHARED_KEYS for name, _ in differing), bool(other.version), len(differing)

    rows = [other for other in comparison.all_rows if (other.method, other.backbone) == (baseline, row.backbone)]
    return min(rows, key=distance, default=None)


def _inequality(spec: RunSpec, other: RunSpec) -> str:
    """Name the shared settings in which two runs differ, with both values."""

    def shared(run: RunSpec) -> dict[str, Value]:
        values = values_of(run.recipe)
        tuned = [key for key in values if run.is_drawn(key) and key not in run.description.own_settings]
        return {**values, **dict.fromkeys(tuned, "tuned"), WEIGHTS: run.settings.get(WEIGHTS, NO_FILE)}

    ours, theirs = shared(spec), shared(other)
    return ", ".join(f"{key}={show(ours[key])} against {show(theirs[key])}" for key in ours if ours[key] != theirs[key])


def _paired(cell: CellRuns, other: CellRuns) -> tuple[dict[str, Difference], int, dict[str, Floats]] | None:
    """The differences by metric, the number of seeds, and the seeds' mean difference on each resample."""
    ours, theirs = cell.evidence_by_seed, other.evidence_by_seed
    if not (seeds := [seed for seed in ours if seed in theirs]):
        return None
    by_seed = np.array([np.subtract(ours[seed].tested, theirs[seed].tested) for seed in seeds])
    resampled = np.mean([ours[seed].resampled - theirs[seed].resampled for seed in seeds], axis=0)
    differences = dict(zip(METRICS, map(paired_difference, by_seed.T, resampled), strict=True))
    return differences, len(seeds), dict(zip(METRICS, resampled, strict=True))
