"""Tests rows against each other, in families of tests. `bench report` and `drbench.api.compare` share this."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from drbench.core.catalogue import METHODS
from drbench.core.settings import Value, show, values_of
from drbench.core.spec import NO_FILE, SHARED_KEYS, WEIGHTS, RunSpec
from drbench.errors import InputError, unknown
from drbench.plan.study import DEFAULT_BASELINE, Study
from drbench.report.cells import METRICS, SHARED, CellRuns, RowKey
from drbench.report.grid import Comparison, comparisons_of
from drbench.report.handicaps import Handicap, handicaps_in
from drbench.report.means import Sweep, sweeps
from drbench.report.paper import layout_for
from drbench.report.statistics import Difference, Judgement, average, difference_between, judge_family
from drbench.results.reading import Results, read_results
from drbench.results.store import Store
from drbench_datasets.files import fold

ERROR_METRICS = {"mae": "MAE", "accuracy": "Accuracy"}
TESTED_METRICS = METRICS | ERROR_METRICS
UNORDERED = "ce"
"""The method that shows what the order of the grades is worth, since it ignores it."""


@dataclass(frozen=True)
class Contrast:
    """One row minus another, on each dataset and on their average."""

    row: RowKey
    baseline: RowKey
    by_dataset: dict[str, dict[str, Difference]]
    """The differences by dataset and metric. A metric is absent if any of the runs lacks it."""
    seeds: dict[str, int]
    inequality: str
    """The shared settings in which two methods' rows differ. A verdict names them, since they may be its cause."""
    family: str
    """In words, the tests with which it is corrected."""
    handicaps: list[Handicap]
    """The signs that one of the two rows never had a fair chance."""
    judgements: dict[tuple[str | None, str], Judgement] = field(default_factory=dict)
    """The tests, by dataset (None is the average over the datasets) and metric."""

    @cached_property
    def averaged(self) -> list[str]:
        """The datasets of the average. One with a single seed has no interval, and would leave it without one."""
        return [name for name, own in self.by_dataset.items() if own["qwk"].seed_freedom] or list(self.seeds)

    @property
    def left_out(self) -> list[str]:
        return [name for name in self.seeds if name not in self.averaged]

    def handicaps_on(self, dataset: str | None) -> str:
        """In words, on a dataset, or for the average on any."""
        own = (each for each in self.handicaps if dataset in (None, each.dataset))
        return "; ".join(dict.fromkeys(f"{each.label} {each.sign}" for each in own))

    def seeds_on(self, dataset: str | None) -> int:
        """The number of seeds on a dataset, or for the average the fewest on any."""
        return min(self.seeds[name] for name in ([dataset] if dataset else self.averaged))


@dataclass(frozen=True)
class SweepTests:
    """The tests of one panel of Figure 2."""

    sweep: Sweep
    values: dict[RowKey, Value]
    between_values: list[Contrast]
    between_methods: list[Contrast]


@dataclass(frozen=True)
class Choice:
    """The rows that `METHOD[@BACKBONE][,KEY=VALUE...]` names."""

    method: str
    backbone: str = ""
    settings: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Choice":
        name, *settings = (part.strip() for part in text.split(","))
        method, _, backbone = name.partition("@")
        pairs = (each.partition("=") for each in settings)
        return cls(fold(method), fold(backbone), tuple((key.strip(), value.strip()) for key, _, value in pairs))

    @property
    def is_plain(self) -> bool:
        return not (self.backbone or self.settings)

    def rows(self, comparison: Comparison) -> list[RowKey]:
        """The rows that fit, the plainest first."""

        def fits(row: RowKey) -> bool:
            settings = comparison.cells_of([row])[0].spec.settings
            has_settings = all(key in settings and _is_value(text, settings[key]) for key, text in self.settings)
            return fold(row.method) == self.method and self.backbone in ("", fold(row.backbone)) and has_settings

        return sorted(filter(fits, comparison.all_rows), key=lambda row: (bool(row.version), len(row.overrides)))


@dataclass(frozen=True)
class Verdicts:
    """A comparison and its families of tests, each of which is computed when it is first asked for."""

    comparison: Comparison
    baseline_choice: Choice
    own_choice: Choice | None = None

    @cached_property
    def baseline_rows(self) -> list[RowKey]:
        return self.baseline_choice.rows(self.comparison)

    @property
    def baseline(self) -> str:
        """The baseline's method."""
        return self.baseline_rows[0].method if self.baseline_rows else self.baseline_choice.method

    @cached_property
    def handicaps(self) -> list[Handicap]:
        return list(handicaps_in(self.comparison))

    @cached_property
    def contrasts(self) -> list[Contrast]:
        """Each row minus the baseline."""
        return self.family("the rows against the baseline", self._opposite(self.baseline_choice))

    @cached_property
    def against_rivals(self) -> list[Contrast]:
        """The row of `--method` minus each other one."""
        found = self._opposite(self.own_choice, across_backbones=True) if self.own_choice else []
        return self.family("one method against its rivals", [(ours, rival) for rival, ours in found])

    @cached_property
    def against_unordered(self) -> list[Contrast]:
        """Each row minus cross-entropy, unless that is the baseline."""
        pairs = self._opposite(Choice(UNORDERED)) if self.baseline != UNORDERED else []
        return self.family("the rows against cross-entropy", pairs)

    @cached_property
    def pairs(self) -> list[Contrast]:
        """Each row minus each earlier one."""
        return self.family("all pairs of rows", every_pair(self.comparison.rows))

    @cached_property
    def settings(self) -> list[SweepTests]:
        return [self._sweep_tests(sweep) for sweep in sweeps(self.comparison)]

    @cached_property
    def grid(self) -> tuple[list[RowKey], list[str]]:
        """The rows and datasets of the largest full grid of two or more rows. Other means would not compare."""
        comparison, grids = self.comparison, []
        shared = {tuple(comparison.common_datasets(pair)) for pair in every_pair(comparison.rows)}
        for datasets in sorted(shared - {()}):
            rows = [row for row in comparison.rows if all((row, name) in comparison.cells for name in datasets)]
            grids.append((rows, list(datasets)))
        return max(grids, key=lambda grid: (len(grid[0]) * len(grid[1]), len(grid[1])), default=([], []))

    @cached_property
    def grid_pairs(self) -> list[Contrast]:
        """The pairs within `grid`, on which the ranks rest."""
        rows, datasets = self.grid
        if len(rows) * len(datasets) == len(self.comparison.main_cells):
            return self.pairs
        return self.family("all pairs of the ranked rows", every_pair(rows), datasets)

    def family(self, name: str, pairs: Iterable[tuple[RowKey, RowKey]], datasets: Sequence[str] = ()) -> list[Contrast]:
        """Test pairs of rows, with one correction for each dataset and metric. `datasets` limits them to some."""
        comparison = self.comparison
        contrasts = list(filter(None, (self._contrast(*pair, name, datasets) for pair in pairs)))
        for dataset, prefix, metric in itertools.product((None, *comparison.datasets), ("", SHARED), TESTED_METRICS):
            members, differences = [], []
            for contrast in contrasts:
                names = [dataset] if dataset else contrast.averaged
                parts = [part for name in names if (part := contrast.by_dataset.get(name, {}).get(prefix + metric))]
                if len(parts) == len(names):
                    members.append(contrast)
                    share_images = comparison.protocol.pools_targets
                    differences.append(parts[0] if dataset else average(parts, share_images=share_images))
            judged = judge_family(differences, comparison.study.margin / 100, lower_is_better=metric == "mae")
            for contrast, judgement in zip(members, judged, strict=True):
                contrast.judgements[dataset, prefix + metric] = judgement
        return contrasts

    def _contrast(self, row: RowKey, other: RowKey, family: str, datasets: Sequence[str]) -> Contrast | None:
        by_dataset: dict[str, dict[str, Difference]] = {}
        seeds = {}
        for dataset in datasets or self.comparison.common_datasets([row, other]):
            cells = self.comparison.cells[row, dataset], self.comparison.cells[other, dataset]
            ours, theirs = (cell.estimates for cell in cells)
            imported = [cell.spec.description.imported for cell in cells]
            our_seeds, their_seeds = list(ours["qwk"]), list(theirs["qwk"])
            if not any(imported):
                our_seeds = their_seeds = [seed for seed in our_seeds if seed in their_seeds]
            if our_seeds and their_seeds and cells[0].left_out == cells[1].left_out:  # else their images differ
                seeds[dataset], by_dataset[dataset] = min(len(our_seeds), len(their_seeds)), {}
                for key in ours:
                    if ours[key].keys() >= {*our_seeds} and theirs[key].keys() >= {*their_seeds}:
                        sides = [ours[key][n] for n in our_seeds], [theirs[key][n] for n in their_seeds]
                        by_dataset[dataset][key] = difference_between(*sides, imported)
        if not seeds:
            return None
        specs = (self.comparison.cells[key, next(iter(seeds))].spec for key in (row, other))
        found = [each for each in self.handicaps if each.row in (row, other) and each.dataset in seeds]
        return Contrast(row, other, by_dataset, seeds, _inequality(*specs), family, found)

    def _opposite(self, choice: Choice, *, across_backbones: bool = False) -> list[tuple[RowKey, RowKey]]:
        """Pair each row with the chosen row that it is tested against.

        A plain method stands for its row on the same backbone whose shared settings are closest. The backbone of an
        imported row is only a label.
        """
        comparison, chosen, found = self.comparison, choice.rows(self.comparison), []
        imported = {row for (row, _), cell in comparison.cells.items() if cell.spec.description.imported}
        for row in comparison.rows:
            candidates = [other for other in chosen if other.backbone == row.backbone]
            if across_backbones or not choice.is_plain or imported & {row, *chosen}:
                candidates = candidates or chosen
            if candidates and not (choice.is_plain and row in chosen):
                found.append((row, _closest(row, candidates) if choice.is_plain else candidates[0]))
        return [(row, other) for row, other in found if row != other]

    def _sweep_tests(self, sweep: Sweep) -> SweepTests:
        """Test each value against the default, or the first without one; and within a value, the methods."""
        values = sweep.rows(self.comparison)
        between_values, between_methods = [], []
        for row in values:
            line = [other for other in values if (other.method, other.version) == (row.method, row.version)]
            if row != (default := min(line, key=lambda other: other.overrides != sweep.held)):
                between_values.append((row, default))
            rivals = [other for other in values if values[other] == values[row]]
            if row != (baseline := min(rivals, key=lambda other: other.method != self.baseline)):
                between_methods.append((row, baseline))
        families = {"the values": between_values, "the methods at each value": between_methods}
        return SweepTests(sweep, values, *(self.family(f"{k} of {sweep.key}", own) for k, own in families.items()))


def judge(study: Study) -> tuple[Results, list[Verdicts]]:
    """Read the study's runs and arrange them in comparisons. Raises `InputError` for a row that none of them has."""
    named = study.named_methods
    default = named[0] if named and DEFAULT_BASELINE not in named else DEFAULT_BASELINE
    baseline = Choice.parse(study.baseline) if study.baseline else Choice(default)
    own = Choice.parse(study.method) if study.method else None
    if named and (added := [each.method for each in (baseline, own) if each and each.method not in named]):
        study = replace(study, methods=(*added, *named))
    results = read_results(study)
    if not results.knows_plugins:  # the title may be meant for a plugin of that name
        study = replace(study, titles={name: title for name, title in study.titles.items() if name not in METHODS})
    methods, awaited = {fold(run.spec.method) for run in results.runs}, named if study.file else []
    if baseline.method not in (DEFAULT_BASELINE, *methods, *awaited):
        raise unknown("baseline among the finished runs", baseline.method, sorted({DEFAULT_BASELINE, *methods}))
    if strays := [name for name in (*named, *([own.method] if own else [])) if name not in (*methods, *awaited)]:
        known = sorted({each.spec.method for each in Store(study.results).folders()})
        raise unknown("method among the finished runs", strays[0], known)
    comparisons = comparisons_of(results, study, layout_for)
    for flag, choice in {"--baseline": baseline, "--method": own}.items():
        if choice and not choice.is_plain and not any(map(choice.rows, comparisons)):
            rows = {_as_choice(row) for each in comparisons for row in Choice(choice.method).rows(each)}
            raise InputError(
                f"No finished row fits {flag}, which takes METHOD[@BACKBONE][,KEY=VALUE...]. "
                f"The rows of {choice.method} are: {'; '.join(sorted(rows)) or 'none'}."
            )
    return results, [Verdicts(each, baseline, own) for each in comparisons]


def every_pair(rows: Sequence[RowKey]) -> list[tuple[RowKey, RowKey]]:
    return [(later, earlier) for earlier, later in itertools.combinations(rows, 2)]


def cells_in(comparison: Comparison, contrasts: Iterable[Contrast]) -> list[CellRuns]:
    return comparison.cells_of(dict.fromkeys(row for each in contrasts for row in (each.row, each.baseline)))


def averaged_titles(comparison: Comparison, contrasts: Sequence[Contrast]) -> list[str]:
    """The titles of the datasets that any of the contrasts averages over."""
    return [title for name, title in comparison.datasets.items() if any(name in each.averaged for each in contrasts)]


def _closest(row: RowKey, candidates: Sequence[RowKey]) -> RowKey:
    def distance(other: RowKey) -> tuple[int, bool, int]:
        differing = set(row.overrides) ^ set(other.overrides)
        return sum(name in SHARED_KEYS for name, _ in differing), bool(other.version), len(differing)

    return min(candidates, key=distance)


def _as_choice(row: RowKey) -> str:
    return ",".join([f"{row.method}@{row.backbone}", *(f"{key}={show(value)}" for key, value in row.overrides)])


def _is_value(text: str, value: Value) -> bool:
    with suppress(ValueError):
        if float(text) == value:
            return True
    return fold(text) == fold(show(value))


def _inequality(spec: RunSpec, other: RunSpec) -> str:
    """Name the shared settings in which the runs of two methods differ, with both values."""

    def shared(run: RunSpec) -> dict[str, Value]:
        values = {"backbone": run.backbone, **values_of(run.recipe)}
        tuned = [key for key in values if run.is_drawn(key) and key not in run.description.own_settings]
        return {**values, **dict.fromkeys(tuned, "tuned"), WEIGHTS: run.settings.get(WEIGHTS, NO_FILE)}

    if spec.method == other.method or spec.description.imported or other.description.imported:
        return ""
    ours, theirs = shared(spec), shared(other)
    fixed = {*spec.description.fixed_settings, *other.description.fixed_settings}  # those are part of the method
    unequal = (key for key in ours if ours[key] != theirs[key] and key not in fixed)
    return ", ".join(f"{key}={show(ours[key])} against {show(theirs[key])}" for key in unequal)
