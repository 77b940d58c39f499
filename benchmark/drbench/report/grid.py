"""Arranges cells in grids, with rows by method and columns by dataset."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from drbench.core.catalogue import PROFILES
from drbench.core.fits import Reading, Rule, has_selection_bias
from drbench.core.settings import Value, describe
from drbench.core.spec import UNKNOWN_BACKBONE, RunSpec, grades_retinopathy
from drbench.core.wording import in_words
from drbench.plan.cells import missing_runs
from drbench.plan.study import Study
from drbench.report.cells import IMPORTED, LEAKED, NOT_REREAD, CellRuns, RowKey
from drbench.results.reading import Results
from drbench.results.summary import Summary
from drbench.results.versions import table_of
from drbench_datasets.files import digest_of, fold
from drbench_datasets.protocols import GDRBENCH_DOMAINS, GDRBENCH_TARGETS, Protocol, protocol_of


@dataclass(frozen=True)
class Layout:
    """How the tables order, name and mark their rows and columns. What it does not mention follows by name."""

    methods: Sequence[str | None] = (None,)
    """The order of the rows. None stands for every method that is not named."""
    datasets: Sequence[str] = ()
    titles: Mapping[str, str] = field(default_factory=dict)
    """Titles for built-in methods, which replace those that the runs have."""
    marks: Mapping[str, str] = field(default_factory=dict)
    """The signs that stand for backbones, in their order."""
    ablations: Mapping[str, str] = field(default_factory=dict)
    """The whole method of each ablation."""
    is_fixed: bool = False
    """Whether the tables keep the rows and columns of a publication, even where nothing was run."""

    def row_order(self, key: RowKey) -> tuple[object, ...]:
        position = self.methods.index(key.method if key.method in self.methods else None)
        values = [(name, isinstance(value, str), value) for name, value in key.overrides]
        return position, key.method, self.backbone_order(key.backbone), key.version, values

    def backbone_order(self, name: str) -> tuple[int, str]:
        return [*self.marks, name].index(name), name


@dataclass
class Comparison:
    """The cells that may share a table: one profile, one protocol, one number of trials, one set of domains."""

    study: Study
    layout: Layout
    profile: str
    protocol: Protocol
    tune: int = 0
    cells: dict[tuple[RowKey, str], CellRuns] = field(default_factory=dict)
    """The current cells, by row and dataset."""
    superseded: list[CellRuns] = field(default_factory=list)
    """Older versions of the cells, from before a method, its weights or the data changed."""
    outdated: list[CellRuns] = field(default_factory=list)
    """The cells whose data or weights have changed since."""
    domains: dict[str, str] = field(default_factory=dict)
    """Under `dg` and `esdg`, the titles of all sources and targets by name."""
    has_sibling: bool = False
    """Whether another comparison differs from it in the domains alone."""
    missing: list[str] = field(default_factory=list)
    """What a study file asks for and has no current run of."""

    @property
    def rule(self) -> Rule:
        return self.study.select

    @property
    def reading(self) -> Reading:
        return self.study.reading

    def as_published(self) -> "Comparison":
        """The same grid, read as the D-ODR paper would."""
        study = replace(self.study, decode="native", as_published=True)
        cells = {key: replace(cell, reading=study.reading) for key, cell in self.cells.items()}
        return replace(self, study=study, cells=cells)

    @property
    def runs(self) -> list[Summary]:
        return [run for cell in self.cells.values() for run in cell.runs]

    @cached_property
    def marks(self) -> Mapping[str, str]:
        return self.layout.marks if self.layout.is_fixed or self.has_several_backbones else {}

    @property
    def name(self) -> str:
        name = self.profile if self.protocol.is_papers else f"{self.profile}-{self.protocol.name}"
        name = f"{name}-tune{self.tune}" if self.tune else name
        return f"{name}-{digest_of(list(self.domains))[:6]}" if self.has_sibling else name

    @property
    def has_selection_bias(self) -> bool:
        """Whether the tables show the epoch that the test images chose."""
        return self.is_cross_fitted and self.reading.as_published

    @property
    def is_cross_fitted(self) -> bool:
        """Whether the verdicts score each part of the test images at the epoch that the other parts choose."""
        return has_selection_bias(self.protocol.has_validation, self.rule)

    @cached_property
    def datasets(self) -> dict[str, str]:
        """The columns' titles by name, in the layout's order."""
        titles = {dataset: cell.spec.description.dataset_title for (_, dataset), cell in self.cells.items()}
        return self._as_columns(titles)

    @cached_property
    def asked_datasets(self) -> dict[str, str]:
        """Under `dg` and `esdg`, the columns of a full grid: the domains, less those that are only targets."""
        may_be_gdrbench = self.protocol.pools_targets and self.domains.keys() >= set(GDRBENCH_DOMAINS)
        only_targets = set(GDRBENCH_TARGETS) - self.datasets.keys() if may_be_gdrbench else set()
        return self._as_columns({name: title for name, title in self.domains.items() if name not in only_targets})

    def _as_columns(self, titles: Mapping[str, str]) -> dict[str, str]:
        synthetic = {dataset for (_, dataset), cell in self.cells.items() if cell.spec.description.synthetic}
        pooled = " → others" if self.protocol.pools_targets else ""
        names = (name for name in (*self.layout.datasets, *sorted(titles)) if name in titles)
        return {name: titles[name] + pooled + (" (synthetic)" if name in synthetic else "") for name in names}

    @cached_property
    def retinopathy_datasets(self) -> dict[str, str]:
        """The datasets for which measures such as referable disease mean something."""
        others = {name for (_, name), cell in self.cells.items() if not grades_retinopathy(cell.spec)}
        return {name: title for name, title in self.datasets.items() if name not in others}

    @cached_property
    def backbones(self) -> dict[str, str]:
        titles = {key.backbone: cell.spec.description.backbone_title for (key, _), cell in self.cells.items()}
        return {name: titles[name] for name in sorted(titles, key=self.layout.backbone_order)}

    @cached_property
    def has_several_backbones(self) -> bool:
        """Not counting those that only label imported rows."""
        return len({cell.spec.backbone for cell in self.cells.values() if not cell.spec.description.imported}) > 1

    @cached_property
    def main_backbone(self) -> str:
        """The one with the most cells."""
        return statistics.mode(cell.row.backbone for cell in self.cells_of(self.trained_rows or self.all_rows))

    @cached_property
    def trained_rows(self) -> list[RowKey]:
        return [key for key in self.all_rows if IMPORTED not in self._marks_of[key]]

    @cached_property
    def method_titles(self) -> dict[str, str]:
        cells = sorted(self.cells.values(), key=lambda cell: not cell.is_other_version)  # the current title wins
        specs = {cell.spec.method: cell.spec for cell in cells}
        own = {name: spec for name, spec in specs.items() if spec.is_plugin or name not in self.layout.titles}
        titles = {**self.layout.titles, **{name: spec.description.method_title for name, spec in own.items()}}
        return {name: self.study.titles.get(fold(name)) or title for name, title in titles.items()}

    @cached_property
    def all_rows(self) -> list[RowKey]:
        rows, named = sorted({key for key, _ in self.cells}, key=self.layout.row_order), self.study.named_methods
        return sorted(rows, key=lambda key: [*named, fold(key.method)].index(fold(key.method))) if named else rows

    @cached_property
    def rows(self) -> list[RowKey]:
        """The rows of the main tables. A swept value is left out where the run without that override exists too."""
        return [key for key in self.all_rows if not self._is_swept(key)]

    @cached_property
    def shared_overrides(self) -> dict[str, dict[str, Value]]:
        """For each backbone, the overrides that all of its rows have."""
        rows = {
            name: [set(key.overrides) for key in self.trained_rows if key.backbone == name] for name in self.backbones
        }
        return {name: dict(set.intersection(*own)) if own else {} for name, own in rows.items()}

    @cached_property
    def main_cells(self) -> list[CellRuns]:
        """The cells of `rows`, one dataset after another."""
        return [cell for name in self.datasets for cell in self.cells_on(name)]

    def rows_on(self, backbone: str) -> list[RowKey]:
        return [key for key in self.rows if key.backbone == backbone]

    def cells_of(self, rows: Iterable[RowKey]) -> list[CellRuns]:
        return [self.cells[key, name] for key in rows for name in self.datasets if (key, name) in self.cells]

    def cells_on(self, dataset: str) -> list[CellRuns]:
        return [self.cells[key, dataset] for key in self.rows if (key, dataset) in self.cells]

    def datasets_of(self, cells: Iterable[CellRuns]) -> dict[str, str]:
        """The titles, by name, of the datasets that any of these cells is on."""
        names = {cell.spec.dataset for cell in cells}
        return {name: title for name, title in self.datasets.items() if name in names}

    def common_datasets(self, rows: Sequence[RowKey]) -> list[str]:
        """The names of the datasets that all of these rows were run on."""
        return [name for name in self.datasets if all((row, name) in self.cells for row in rows)]

    def detail(self, key: RowKey, *, with_backbone: bool = True, in_full: bool = False) -> str:
        """What sets a row apart beyond its method and its mark. `in_full` adds the usual marks too."""
        own = {name: value for name, value in key.overrides if name not in self.shared_overrides[key.backbone]}
        parts = [describe(own)] if own else []
        if namesake := self._namesakes.get(key):
            parts.append(f"other version, plugin {key.version}" if namesake.is_plugin else "other version, built in")
        elif key.version:
            parts.append(f"other version, {key.version}")
        marks = self._marks_of[key]
        tells_apart = key.backbone != UNKNOWN_BACKBONE if IMPORTED in marks else self.has_several_backbones
        if with_backbone and key.backbone not in self.marks and tells_apart:
            parts.insert(0, self.backbones[key.backbone])
        parts += [mark for mark in marks if in_full or mark not in self._usual_marks]
        return f" ({', '.join(parts)})" if parts else ""

    def label(self, key: RowKey, *, in_full: bool = False, among: Sequence[RowKey] = ()) -> str:
        """Where it stands `among` rows of one backbone, it does not name that."""
        namesake, is_mixed = self._namesakes.get(key), {row.backbone for row in among} != {key.backbone}
        title = namesake.description.method_title if namesake else self.method_titles[key.method]
        return title + self.marks.get(key.backbone, "") + self.detail(key, with_backbone=is_mixed, in_full=in_full)

    @cached_property
    def _marks_of(self) -> dict[RowKey, list[str]]:
        found: dict[RowKey, list[str]] = defaultdict(list)
        for (key, _), cell in self.cells.items():
            found[key] = sorted({*found[key], *cell.marks})
        return found

    @cached_property
    def _usual_marks(self) -> set[str]:
        """Those that all rows have. For not re-read most are enough: a test pairs rows on the same images."""
        counts, rows = Counter(mark for row in self.all_rows for mark in self._marks_of[row]), len(self.all_rows)
        usual = {mark for mark, n in counts.items() if n == rows or (mark == NOT_REREAD and 2 * n > rows)}
        return usual - {IMPORTED, LEAKED}

    @cached_property
    def _namesakes(self) -> dict[RowKey, RunSpec]:
        """The rows of a plugin whose name now means a built-in method, and the reverse."""
        current = {(fold(key.method), cell.spec.is_plugin) for (key, _), cell in self.cells.items() if not key.version}
        marked = {key: cell.spec for (key, _), cell in self.cells.items() if key.version and IMPORTED not in cell.marks}
        return {key: spec for key, spec in marked.items() if (fold(key.method), not spec.is_plugin) in current}

    def conditions_of(self, cells: Iterable[CellRuns]) -> str:
        """The backbones, profile and protocol, for the caption of a table or a figure that shows these cells."""
        specs = [cell.spec for cell in cells]
        used = {spec.backbone for spec in specs if not spec.description.imported}
        backbones = {name: title for name, title in self.backbones.items() if name in used}
        legend = [f"{title} ({self.marks[name]})" if name in self.marks else title for name, title in backbones.items()]
        text = f"Backbone: {', '.join(legend)}. " if legend else ""
        text += f"Profile: {self.profile}; protocol: {self.protocol.name}"
        text += f", over {in_words([*self.domains.values()])}." if self.domains else "."
        if self.reading.decode != "native":
            text += f" Decoder: {self.reading.decode}."
        if self.reading.as_published:
            text += " Read as published."
        if self.tune:
            text += f" Every method is given {self.tune} trials."
        for backbone, title in backbones.items():
            if shared := self.shared_overrides[backbone]:
                text += f" All runs on {title} have {describe(shared)}."
        if any(spec.description.synthetic for spec in specs):
            text += " Data marked synthetic are generated images, and say nothing about real ones."
        if self.has_stand_ins:
            text += " Every pretrained network is a tiny random stand-in, so this is no measurement of the methods."
        return text

    @property
    def warning(self) -> str:
        """What a figure must say even without its caption."""
        synthetic = any(cell.spec.description.synthetic for cell in self.cells.values())
        caveats = {"synthetic data": synthetic, "random stand-in networks": self.has_stand_ins}
        return ", ".join(caveat for caveat, applies in caveats.items() if applies)

    @property
    def has_stand_ins(self) -> bool:
        return self.profile in PROFILES and PROFILES[self.profile].stand_ins

    def _is_swept(self, key: RowKey) -> bool:
        datasets = self.common_datasets([key])
        swept = min((run.swept or [] for name in datasets for run in self.cells[key, name].runs), key=len)
        centre = replace(key, overrides=tuple(pair for pair in key.overrides if pair[0] not in swept))
        return centre != key and all((centre, name) in self.cells for name in datasets)


def comparisons_of(results: Results, study: Study, layout_for: Callable[[Study, RunSpec], Layout]) -> list[Comparison]:
    """Group the runs into cells, and the cells into comparisons, in the order of the profiles."""
    by_cell, found = defaultdict(list), results.standing
    for run in sorted(results.runs, key=lambda run: (run.spec.cell_id, run.spec.seed)):
        by_cell[run.spec.cell_id].append(run)
    comparisons: dict[tuple[str, str, int, tuple[str, ...]], Comparison] = {}
    for cell_id, own in by_cell.items():
        cell, spec = CellRuns(tuple(own), study.reading, cell_id in found.other_version), own[0].spec
        if (key := table_of(spec)) not in comparisons:
            scale = spec.profile, protocol_of(spec.protocol), spec.tune
            domains = {name: spec.dataset_titles[name] for name in spec.domains}
            comparisons[key] = Comparison(study, layout_for(study, spec), *scale, domains=domains)
        if cell_id in found.superseded:
            comparisons[key].superseded.append(cell)
        else:
            comparisons[key].cells[cell.row, spec.dataset] = cell
        if cell_id in found.outdated_data:
            comparisons[key].outdated.append(cell)
    sets_of_domains = Counter(key[:-1] for key in comparisons)
    for key, comparison in comparisons.items():
        comparison.has_sibling = sets_of_domains[key[:-1]] > 1
        current = (run.spec for run in comparison.runs if run.spec.cell_id not in found.other_version)
        comparison.missing = missing_runs(results.cells, current)

    def order(key: tuple[str, str, int, tuple[str, ...]]) -> tuple[object, ...]:
        return [*PROFILES, key[0]].index(key[0]), not comparisons[key].protocol.is_papers, key

    return [comparisons[key] for key in sorted(comparisons, key=order)]
