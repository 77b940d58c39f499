"""Groups finished runs into cells, whose runs differ in seed alone, and cells into rows."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from drbench.profiles import PROFILES
from drbench.selection import Rule
from drbench.settings import Value, describe
from drbench.spec import WEIGHTS, RunSpec
from drbench.tracking import FinishedRun
from drbench_datasets.cards import PAPER_DATASETS
from drbench_datasets.protocols import has_selecting_images

METRICS = {"qwk": "QWK", "f1": "F1"}
FULL_SEEDS = 3
MARKS = {"vit-b16": "†", "retfound": "‡"}
BASELINES = {
    "mse": "MSE",
    "corn": "CORN",
    "poes": "POEs",
    "gol": "GOL",
    "ord2seq": "Ord2Seq",
    "clipdr": "CLIP-DR",
    "aordr": "AOR-DR",
}
ABLATIONS = {"dodr-no-dir": "w/o Dir.", "dodr-no-fc": "w/o FC", "dodr-no-msd": "w/o MSD"}

Overrides = tuple[tuple[str, Value], ...]


@dataclass(frozen=True)
class RowKey:
    method: str
    backbone: str
    overrides: Overrides = ()

    def order(self) -> tuple[object, ...]:
        """The paper's: its baselines, then any other method, then the ablations and D-ODR."""
        methods = [*BASELINES, None, *ABLATIONS, "dodr"]
        position = methods.index(self.method if self.method in methods else None)
        values = [(name, isinstance(value, str), value) for name, value in self.overrides]
        return position, self.method, backbone_order(self.backbone), values


def backbone_order(name: str) -> tuple[int, str]:
    return [*MARKS, name].index(name), name


@dataclass(frozen=True, eq=False)
class Cell:
    runs: tuple[FinishedRun, ...]
    """In the order of their seeds."""

    @property
    def spec(self) -> RunSpec:
        return self.runs[0].spec

    @cached_property
    def row(self) -> RowKey:
        spec = self.spec
        return RowKey(spec.method, spec.backbone, tuple(sorted(spec.description.overrides.items())))

    def values(self, metric: str, rule: Rule) -> list[float]:
        return [run.chosen(metric, rule) for run in self.runs]

    def mean(self, metric: str, rule: Rule) -> float:
        return statistics.fmean(self.values(metric, rule))


@dataclass
class Comparison:
    """The cells that may share a table: one profile, one protocol, one number of trials."""

    profile: str
    protocol: str
    rule: Rule
    cells: dict[tuple[RowKey, str], Cell]
    """By row and dataset."""
    superseded: list[Cell] = field(default_factory=list)
    """Older versions of the cells, from before a method, its weights or the data changed."""
    tune: int = 0

    @property
    def name(self) -> str:
        name = self.profile if self.protocol == "paper" else f"{self.profile}-{self.protocol}"
        return f"{name}-tune{self.tune}" if self.tune else name

    @property
    def has_selection_bias(self) -> bool:
        """Whether the reported images chose the epoch."""
        return not has_selecting_images(self.protocol) and self.rule is not Rule.LAST

    @cached_property
    def datasets(self) -> dict[str, str]:
        """Titles by name, the paper's first."""
        about = {dataset: cell.spec.description for (_, dataset), cell in self.cells.items()}
        synthetic = {dataset for (_, dataset), cell in self.cells.items() if cell.spec.description.synthetic}
        names = (name for name in (*PAPER_DATASETS, *sorted(about)) if name in about)
        return {name: about[name].dataset_title + (" (synthetic)" if name in synthetic else "") for name in names}

    @cached_property
    def backbones(self) -> dict[str, str]:
        titles = {key.backbone: cell.spec.description.backbone_title for (key, _), cell in self.cells.items()}
        return {name: titles[name] for name in sorted(titles, key=backbone_order)}

    @cached_property
    def method_titles(self) -> dict[str, str]:
        stored = {key.method: cell.spec.description.method_title for (key, _), cell in self.cells.items()}
        return {**stored, **BASELINES, "dodr": "D-ODR", **{name: f"D-ODR {title}" for name, title in ABLATIONS.items()}}

    @cached_property
    def all_rows(self) -> list[RowKey]:
        return sorted({key for key, _ in self.cells}, key=RowKey.order)

    @cached_property
    def rows(self) -> list[RowKey]:
        """Without the rows that vary one setting of another row on the same datasets: those are a sweep's."""
        return [key for key in self.all_rows if not self._is_swept(key)]

    @cached_property
    def shared_overrides(self) -> dict[str, dict[str, Value]]:
        """For each backbone, the overrides that all of its rows have."""
        return {
            name: dict(set.intersection(*(set(key.overrides) for key in self.all_rows if key.backbone == name)))
            for name in self.backbones
        }

    def cells_on(self, dataset: str) -> list[Cell]:
        return [self.cells[key, dataset] for key in self.rows if (key, dataset) in self.cells]

    def detail(self, key: RowKey, *, with_backbone: bool = True) -> str:
        """What sets a row apart beyond its method and its mark."""
        own = {name: value for name, value in key.overrides if name not in self.shared_overrides[key.backbone]}
        parts = [describe(own)] if own else []
        if with_backbone and key.backbone not in MARKS and len(self.backbones) > 1:
            parts.insert(0, self.backbones[key.backbone])
        return f" ({', '.join(parts)})" if parts else ""

    def label(self, key: RowKey) -> str:
        return self.method_titles[key.method] + MARKS.get(key.backbone, "") + self.detail(key)

    @cached_property
    def conditions(self) -> str:
        """For every caption."""
        legend = [f"{title} ({MARKS[name]})" if name in MARKS else title for name, title in self.backbones.items()]
        text = f"Backbone: {', '.join(legend)}. Profile: {self.profile}; protocol: {self.protocol}."
        if self.tune:
            text += f" Every method is given {self.tune} trials."
        for backbone, shared in self.shared_overrides.items():
            if shared:
                text += f" All runs on {self.backbones[backbone]} have {describe(shared)}."
        if any(cell.spec.description.synthetic for cell in self.cells.values()):
            text += " Data marked synthetic are generated images, and say nothing about real ones."
        if self._has_stand_ins:
            text += " Every pretrained network is a tiny random stand-in, so this is no measurement of the methods."
        return text

    @property
    def warning(self) -> str:
        """What a figure must say even without its caption."""
        synthetic = any(cell.spec.description.synthetic for cell in self.cells.values())
        caveats = {"synthetic data": synthetic, "random stand-in networks": self._has_stand_ins}
        return ", ".join(caveat for caveat, applies in caveats.items() if applies)

    @property
    def _has_stand_ins(self) -> bool:
        return self.profile in PROFILES and PROFILES[self.profile].stand_ins

    def _is_swept(self, key: RowKey) -> bool:
        family = [other for other in self.all_rows if (other.method, other.backbone) == (key.method, key.backbone)]
        common = set.intersection(*(set(other.overrides) for other in family))
        centre = RowKey(key.method, key.backbone, tuple(sorted(common)))
        covered = all((centre, name) in self.cells for name in self.datasets if (key, name) in self.cells)
        return covered and len(key.overrides) == len(common) + 1


def compare(runs: Iterable[FinishedRun], rule: Rule, requested: Mapping[str, float]) -> list[Comparison]:
    """`requested` has the time at which each cell was last asked for."""
    by_cell = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.spec.cell_id, run.spec.seed)):
        by_cell[run.spec.cell_id].append(run)
    by_setting = defaultdict(list)
    for cell in map(Cell, map(tuple, by_cell.values())):
        by_setting[cell.spec.profile, cell.spec.protocol, cell.spec.tune].append(cell)
    settings = sorted(by_setting, key=lambda key: ([*PROFILES, key[0]].index(key[0]), key[1] != "paper", key))
    return [
        Comparison(profile, protocol, rule, *_newest(by_setting[profile, protocol, tune], requested), tune)
        for profile, protocol, tune in settings
    ]


def _newest(cells: Sequence[Cell], requested: Mapping[str, float]) -> tuple[dict[tuple[RowKey, str], Cell], list[Cell]]:
    """Keep one version of each method's code, each backbone's weights and each dataset: the last one asked for."""

    def recency(cell: Cell) -> float:
        return requested.get(cell.spec.cell_id) or max(run.ended for run in cell.runs)

    current: dict[object, object] = {}
    newest, superseded = {}, []
    for cell in sorted(cells, key=recency, reverse=True):
        spec = cell.spec
        versions = {
            ("cell", cell.row, spec.dataset): spec.cell_id,
            ("code", spec.method): spec.method_version,
            ("weights", spec.backbone, spec.description.overrides.get(WEIGHTS)): spec.weights.get(WEIGHTS),
            ("data", spec.dataset): spec.data_digest,
            ("pipeline",): spec.pipeline_version,
        }
        if all(current.get(part, version) == version for part, version in versions.items()):
            current.update(versions.items())
            newest[cell.row, spec.dataset] = cell
        else:
            superseded.append(cell)
    return newest, superseded
