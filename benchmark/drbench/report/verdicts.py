"""Tests each method against the baseline. `bench report` and `drbench.api.compare` share this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.stats import rankdata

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
    difference: Difference
    p: float = math.nan
    """The p-value of a difference, after Holm's correction. One seed gives none."""
    p_equivalence: float = math.nan
    """The p-value of its lying within the margin, corrected likewise."""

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
    row: RowKey
    baseline: RowKey
    by_dataset: dict[str, dict[str, Difference]]
    """By dataset and metric."""
    seeds: dict[str, int]
    unequal: dict[str, tuple[Value, Value]] = field(default_factory=dict)
    """The shared settings in which the two rows differ, with the row's value and then the baseline's."""
    judgements: dict[tuple[str | None, str], Judgement] = field(default_factory=dict)
    """By dataset, or None for their average, and by metric."""
    shared_resamples: dict[str, dict[str, Floats]] = field(default_factory=dict, compare=False)
    """Where the datasets' runs share test images: by dataset and metric, the difference on each resample."""

    @property
    def averaged(self) -> list[str]:
        """A dataset with one seed has no interval, and would leave the average without one."""
        return [name for name, seeds in self.seeds.items() if seeds > 1] or list(self.seeds)

    @property
    def inequality(self) -> str:
        """What a verdict must add, since it then compares more than two methods."""
        return ", ".join(f"{key}={show(ours)} against {show(theirs)}" for key, (ours, theirs) in self.unequal.items())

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


def judge_family(differences: Sequence[Difference], margin: float) -> list[Judgement]:
    """Holm's correction runs over those that can be tested: once for a difference, and once for equivalence."""
    testable = [each for each in differences if each.interval]
    p_values = holm([each.p_value for each in testable]), holm([each.equivalence_p(margin) for each in testable])
    corrected = zip(*p_values, strict=True)
    return [Judgement(each, *next(corrected)) if each.interval else Judgement(each) for each in differences]


def contrasts(comparison: Comparison, baseline: str) -> list[Contrast]:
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
            unequal = _unequal_settings(*(comparison.cells[key, next(iter(seeds))].spec for key in (row, other)))
            found.append(Contrast(row, other, by_dataset, seeds, unequal, shared_resamples=shared))
    for name in (None, *comparison.datasets):
        family = [each for each in found if name is None or name in each.by_dataset]
        for metric in METRICS:
            differences = [each.by_dataset[name][metric] if name else each.overall(metric) for each in family]
            for contrast, judgement in zip(family, judge_family(differences, margin), strict=True):
                contrast.judgements[name, metric] = judgement
    return found


def mean_ranks(comparison: Comparison, metric: str) -> dict[RowKey, float]:
    """Each row's mean rank among the rows of its backbone, over the datasets that all of them have. 1 is the best."""
    ranks: dict[RowKey, float] = {}
    for backbone in comparison.backbones:
        rows = [row for row in comparison.rows if row.backbone == backbone]
        if complete := common_datasets(comparison, rows):
            means = [[-comparison.cells[row, name].mean(metric) for row in rows] for name in complete]
            ranks.update(zip(rows, rankdata(means, axis=1).mean(axis=0).tolist(), strict=True))
    return ranks


def common_datasets(comparison: Comparison, rows: Sequence[RowKey]) -> list[str]:
    return [name for name in comparison.datasets if all((row, name) in comparison.cells for row in rows)]


def _baseline_of(row: RowKey, comparison: Comparison, baseline: str) -> RowKey | None:
    """The baseline's row on the same backbone whose shared settings are closest."""

    def distance(other: RowKey) -> tuple[int, bool, int]:
        differing = set(row.overrides) ^ set(other.overrides)
        return sum(name in SHARED_KEYS for name, _ in differing), bool(other.version), len(differing)

    rows = [other for other in comparison.all_rows if (other.method, other.backbone) == (baseline, row.backbone)]
    return min(rows, key=distance, default=None)


def _unequal_settings(spec: RunSpec, other: RunSpec) -> dict[str, tuple[Value, Value]]:
    def shared(run: RunSpec) -> dict[str, Value]:
        own, weights = run.description.own_settings, run.settings.get(WEIGHTS, NO_FILE)
        values = values_of(run.recipe).items()
        return {key: "tuned" if run.is_drawn(key) and key not in own else each for key, each in values} | {
            WEIGHTS: weights
        }

    ours, theirs = shared(spec), shared(other)
    return {key: (ours[key], theirs[key]) for key in ours if ours[key] != theirs[key]}


def _paired(cell: CellRuns, other: CellRuns) -> tuple[dict[str, Difference], int, dict[str, Floats]] | None:
    """The differences by metric, the number of seeds, and the seeds' mean difference on each resample."""
    ours, theirs = (
        {run.spec.seed: run.evidence[each.rule] for run in each.runs if run.evidence} for each in (cell, other)
    )
    if not (seeds := [seed for seed in ours if seed in theirs]):
        return None
    by_seed = np.array([np.subtract(ours[seed].tested, theirs[seed].tested) for seed in seeds])
    resampled = np.mean([ours[seed].resampled - theirs[seed].resampled for seed in seeds], axis=0)
    differences = dict(zip(METRICS, map(paired_difference, by_seed.T, resampled), strict=True))
    return differences, len(seeds), dict(zip(METRICS, resampled, strict=True))


@dataclass(frozen=True)
class Verdicts:
    """A comparison, and each of its rows against the baseline."""

    comparison: Comparison
    contrasts: list[Contrast]
    baseline: str

    @property
    def margin(self) -> float:
        """In points."""
        return self.comparison.study.margin

    @property
    def conditions(self) -> str:
        """The conditions of the rows that are compared."""
        return self.comparison.conditions_of(self.comparison.cells_of(each.row for each in self.contrasts))


def judge(study: Study) -> tuple[Results, list[Verdicts]]:
    named = study.named_methods
    baseline = study.baseline or (named[0] if named and DEFAULT_BASELINE not in named else DEFAULT_BASELINE)
    if named and fold(baseline) not in named:
        study = replace(study, methods=(baseline, *named))
    results = read_results(study)
    methods = {fold(run.spec.method): run.spec.method for run in results.runs}
    if fold(baseline) not in (DEFAULT_BASELINE, *methods, *(named if study.file else ())):
        raise unknown("baseline among the finished runs", baseline, sorted({DEFAULT_BASELINE, *methods}))
    if not study.file and (strays := [name for name in named if name not in methods]):
        known = sorted({each.spec.method for each in Store(study.results).folders()})
        raise unknown("method among the finished runs", strays[0], known)
    baseline, comparisons = methods.get(fold(baseline), baseline), comparisons_of(results, study, layout_for)
    return results, [Verdicts(each, contrasts(each, baseline), baseline) for each in comparisons]
