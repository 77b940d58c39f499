"""Works out which cells a study means, and which stored runs fill them. It needs neither torch nor data."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from drbench.core.backbones import BACKBONES, DEFAULT_BACKBONE, FEATURES_PREFIX, TIMM_PREFIX, backbone_card
from drbench.core.catalogue import METHODS, PROFILES, SUITES, MethodCard, Suite, SuiteRow
from drbench.core.settings import means, public_value
from drbench.core.sources import BY_VERSION, name_digest, runs_of_todays_code
from drbench.core.spec import NO_FILE, SHARED_KEYS, WEIGHTS, RunSpec
from drbench.core.system import cache_folder, expand_home
from drbench.errors import InputError, Problems, unknown
from drbench.plan.study import MAX_RUNS, Assignment, Study
from drbench_datasets.caches import remembered_sha256
from drbench_datasets.cards import CARDS, PAPER_DATASETS
from drbench_datasets.files import fold
from drbench_datasets.protocols import GDRBENCH, GDRBENCH_DOMAINS, GDRBENCH_TARGETS, PROTOCOLS, protocol_of
from drbench_datasets.root import Root


@dataclass(frozen=True)
class Cell:
    """One method, backbone, dataset and combination of settings. Its runs differ only in their seed."""

    method: MethodCard
    backbone: str
    dataset: str
    profile: str
    protocol: str
    tune: int
    """The number of trials, or 0 if it is not tuned."""
    settings: Mapping[str, str]
    """The values that a suite or `--set` gives, as they were written."""
    swept: tuple[str, ...]
    """The settings whose sweep it belongs to. Without any, it is a row of the tables."""
    seeds: tuple[int, ...]
    others: tuple[str, ...] = ()
    """For a protocol across datasets, the further ones that its runs train or test on."""
    optional_targets: tuple[str, ...] = ()
    """Datasets that its runs also test on, as far as the data root has them."""

    def holds(self, spec: RunSpec) -> bool:
        """Whether a stored run is one of this cell's, in any version of its code, weights and data."""
        return (
            (fold(spec.method), spec.dataset) == (fold(self.method.name), self.dataset)
            and (spec.profile, spec.protocol, spec.tune) == (self.profile, self.protocol, self.tune)
            and (spec.is_plugin or not self.method.is_plugin)
            and _names_backbone(self.backbone, spec.backbone)
            and set(self.others) <= set(spec.others) <= {*self.others, *self.optional_targets}
            and spec.description.overrides.keys() <= self.settings.keys()
            and all(_has_value(spec, key, text) for key, text in self.settings.items() if key in spec.settings)
            and spec.seed in self.seeds
        )


def expand(study: Study, methods: Mapping[str, MethodCard], datasets: Collection[str]) -> list[Cell]:
    """The study's cells, given the methods by lower-case name and the names of the datasets that exist.

    A method or dataset that is not among them is taken at its word, since a report may lack all of its runs.
    """
    suite, protocol = SUITES.get(study.suite or ""), protocol_of(study.protocol)
    in_suite = [row.method for row in suite.rows] if suite else []
    asked = (name for each in map(fold, study.methods or in_suite) for name in (methods if each == "all" else [each]))
    cards = [methods.get(name, MethodCard(name)) for name in dict.fromkeys(asked)]
    rows = [(card, row) for card in cards for row in _rows(card, study, suite)]
    if suite and not rows:
        raise InputError(f"The suite {suite.name} has none of these methods on these backbones. Leave out --suite.")

    names = dataset_names(study.datasets or (suite.datasets if suite else PAPER_DATASETS), datasets)
    is_gdrbench = GDRBENCH in map(fold, study.datasets) and GDRBENCH not in datasets
    targets = GDRBENCH_TARGETS if protocol.pools_targets and is_gdrbench else ()
    sweeps = [_sweep(study, methods, cards, card, row) for card, row in rows]
    size = len(names) * len(study.seeds) * sum(math.prod(map(len, values.values())) for values, _ in sweeps)
    if size > MAX_RUNS:
        raise InputError(f"This grid has {size:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values or seeds.")

    tune = study.tune if study.tune and study.tune > 1 else 0  # the only trial would be the default
    cells = []
    for name, ((card, row), (values, swept)) in itertools.product(names, list(zip(rows, sweeps, strict=True))):
        others = tuple(sorted(set(names) - {name})) if protocol.spans_datasets else ()
        for combination in itertools.product(*values.values()):
            settings = dict(zip(values, combination, strict=True))
            scale = study.profile, study.protocol, tune
            cells.append(Cell(card, row.backbone, name, *scale, settings, swept, study.seeds, others, targets))
    return cells


def dataset_names(asked: Iterable[str], existing: Collection[str]) -> list[str]:
    """The datasets that these names stand for. A user's own dataset named gdrbench wins over the group."""
    groups = {"all": PAPER_DATASETS, **({} if GDRBENCH in existing else {GDRBENCH: GDRBENCH_DOMAINS})}
    return list(dict.fromkeys(each for name in map(fold, asked) for each in groups.get(name, [name])))


def reaches(
    assignment: Assignment, card: MethodCard, backbone: str, known: Collection[str], asked: Iterable[MethodCard]
) -> bool:
    """Whether the assignment sets something of this method on this backbone.

    A plugin's own name or setting wins over drbench's. So a scope among the `known` methods is no backbone, and a key
    that one of the `asked` methods has for itself is not the shared one.
    """
    key, scope = assignment.key, assignment.scope
    if key in card.fixed and key not in card.settings:
        return False
    if scope in known:
        return scope == fold(card.name) and (key in card.settings or key in SHARED_KEYS)
    is_shared = key in SHARED_KEYS and not any(key in each.settings for each in asked)
    is_in_scope = not scope or _names_backbone(scope, backbone) or _names_backbone(backbone, scope)
    return is_in_scope and (is_shared or key in card.settings)


def check_names(study: Study, methods: Mapping[str, MethodCard], root: Root) -> None:
    """Raises `InputError` with every name in the study that is not known, and every wish that cannot be met."""
    problems, suite = Problems(), SUITES.get(study.suite or "")
    if not (study.methods or study.suite):
        problems.add("Say what to train, such as --methods dodr,corn or --suite table1. `bench list` has the choices.")
    for name in study.methods:
        if fold(name) not in (*methods, "all"):
            problems.add(str(unknown("method", name, methods)))
    problems.attempt(require_datasets, study.datasets, root)
    files: dict[str, Path | None] = {}
    for name in study.backbone:
        with problems.collect():
            card = backbone_card(name)
            if card.features and not card.features.is_file():
                raise InputError(f"{card.features} is not a file. Correct the path in --backbone.")
            if files.setdefault(card.name, card.features) != card.features:
                raise InputError(f"Two files in --backbone would both be called {card.title} in tables. Rename one.")
    for kind, known in {"profile": [*PROFILES], "protocol": [*PROTOCOLS], "suite": [*SUITES]}.items():
        if getattr(study, kind) not in (None, *known):
            problems.add(str(unknown(kind, getattr(study, kind), known)))
    if study.tune:
        problems.attempt(require_validation, study.protocol, "--tune has nothing to select on")
    asked = [name for name in study.named_methods if name in methods]
    asked = asked or ([row.method for row in suite.rows] if suite else list(methods))
    for assignment in study.settings:
        problems.attempt(_check_assignment, assignment, methods, asked)
    problems.raise_any()


def require_datasets(asked: Iterable[str], root: Root) -> list[str]:
    known = dict.fromkeys([*CARDS, *root.names()])
    if strays := [name for name in dataset_names(asked, known) if name not in known]:
        raise InputError(*(str(unknown("dataset", name, [*known, GDRBENCH])) for name in strays))
    return dataset_names(asked, known)


def require_validation(protocol: str, complaint: str) -> None:
    if not protocol_of(protocol).has_validation:
        raise InputError(
            f"{complaint}: under the protocol {protocol}, the validation images are the test images. "
            "Add --protocol cv or --protocol holdout."
        )


class Membership:
    """Tells a study's stored runs from others. What its plugins define is read from the runs, never from their text."""

    def __init__(
        self, study: Study, specs: Collection[RunSpec], helpers: Mapping[str, Sequence[Path]] | None = None
    ) -> None:
        """`helpers` are the local files that the runs' plugins imported, by the digest of their code."""
        self._study = study
        self._files = set(map(name_digest, study.plugins))
        self._todays, self._defined = set[str](), set[str]()
        self.plugins_without_runs = []
        for plugin in study.plugins:
            runs = runs_of_todays_code(plugin, specs, helpers or {})
            self._todays |= {spec.cell_id for spec in runs}
            runs = runs or [spec for spec in specs if spec.description.plugin_file == name_digest(plugin)]
            self._defined |= {fold(spec.method) for spec in runs}
            if not (runs or any(spec.is_plugin and not spec.description.plugin_file for spec in specs)):
                self.plugins_without_runs.append(plugin)
        datasets = {name for spec in specs for name in (spec.dataset, *spec.others)}
        self.cells = expand(study, self._cards(specs), datasets) if study.file else []
        self._cells_by_name = defaultdict(list)
        for cell in self.cells:
            self._cells_by_name[fold(cell.method.name), cell.dataset].append(cell)

    def swept(self, spec: RunSpec, recorded: list[str] | None = None) -> list[str] | None:
        """The settings that the study sweeps for this run, or None if the run is not one of its own."""
        if not self._study.file:
            named = self._study.named_methods
            return None if named and fold(spec.method) not in named else recorded or []
        if spec.description.imported:  # no study can train it, so it joins those that share its table
            tables = ((cell.dataset, cell.profile, cell.protocol, cell.tune) for cell in self.cells)
            return [] if (spec.dataset, spec.profile, spec.protocol, spec.tune) in tables else None
        cells = [] if self._is_foreign(spec) else self._cells_by_name[fold(spec.method), spec.dataset]
        return min((list(cell.swept) for cell in cells if cell.holds(spec)), key=len, default=None)

    def is_edited(self, spec: RunSpec) -> bool:
        """Whether the run has other code than the study's plugins now have for its method."""
        is_ours = spec.description.plugin_file in self._files or fold(spec.method) in self._defined
        return is_ours and spec.plugin_digest not in ("", BY_VERSION) and spec.cell_id not in self._todays

    def _is_foreign(self, spec: RunSpec) -> bool:
        """Whether it is a run of another study's plugin, which has the name of a built-in method."""
        is_ours = spec.description.plugin_file in ("", *self._files) or spec.cell_id in self._todays
        return fold(spec.method) in METHODS and not is_ours

    def _cards(self, specs: Collection[RunSpec]) -> dict[str, MethodCard]:
        cards = dict(METHODS)
        for spec in sorted(specs, key=lambda spec: spec.cell_id in self._todays):  # today's code goes last
            name, about = fold(spec.method), spec.description
            if spec.is_plugin and not self._is_foreign(spec):
                known = cards[name].settings if name in cards and spec.cell_id not in self._todays else ()
                settings, is_plugin = tuple(dict.fromkeys([*known, *about.own_settings])), name in self._defined
                fixed = tuple(about.fixed_settings)
                cards[name] = MethodCard(spec.method, settings, "", about.preset_backbone, is_plugin, fixed)
        return cards


def missing_runs(cells: Iterable[Cell], specs: Iterable[RunSpec]) -> list[str]:
    """Each method and dataset for which `specs` lack a seed, a backbone or a swept value of these cells."""
    stored, wanted, lacking = defaultdict(list), defaultdict(list), []
    for spec in specs:
        stored[fold(spec.method), spec.dataset].append(spec)
    for cell in cells:
        wanted[fold(cell.method.name), cell.dataset].append(cell)
    for (method, dataset), own in wanted.items():
        candidates = stored[method, dataset]
        held = [frozenset((spec.cell_id, spec.seed) for spec in candidates if cell.holds(spec)) for cell in own]
        distinct = [*set(filter(None, held)), *(runs for runs in held if not runs)]  # sweeps may share a cell
        if not any(held):
            lacking.append(f"{method} on {dataset}")
        elif number := sum(len(own[0].seeds) - len({seed for _, seed in runs}) for runs in distinct):
            lacking.append(f"{method} on {dataset} ({number:,} of its runs)")
    return lacking


def _rows(card: MethodCard, study: Study, suite: Suite | None) -> list[SuiteRow]:
    names = (name if name.startswith((TIMM_PREFIX, FEATURES_PREFIX)) else fold(name) for name in study.backbone)
    backbones = list(dict.fromkeys(names)) or ([card.backbone] if card.backbone else [])
    if suite:
        return suite.rows_of(fold(card.name), backbones)
    return [SuiteRow(card.name, backbone) for backbone in backbones or [DEFAULT_BACKBONE]]


def _sweep(
    study: Study, known: Collection[str], asked: Sequence[MethodCard], card: MethodCard, row: SuiteRow
) -> tuple[dict[str, tuple[str, ...]], tuple[str, ...]]:
    """The values of each setting, and the swept ones. A scoped assignment beats a general one, and both the suite."""
    ordered = sorted(study.settings, key=lambda each: bool(each.scope))
    assigned = {each.key: each.values for each in ordered if reaches(each, card, row.backbone, known, asked)}
    values = {**{key: (str(value),) for key, value in row.settings if key not in card.fixed}, **assigned}
    return values, tuple(key for key in values if len(values[key]) > 1 or key not in assigned)


def _check_assignment(assignment: Assignment, methods: Mapping[str, MethodCard], asked: Iterable[str]) -> None:
    scope, key = assignment.scope, assignment.key
    if scope.startswith(TIMM_PREFIX):
        backbone_card(scope)
    elif scope not in ("", *methods, *BACKBONES):
        raise unknown("method or backbone", scope, [*methods, *BACKBONES])
    if scope in methods:
        if key not in (offered := dict.fromkeys([*SHARED_KEYS, *methods[scope].settings])):
            raise unknown(f"setting of {scope}", key, offered)
    elif key not in SHARED_KEYS and not any(key in card.settings for card in methods.values()):
        own = (each for name in asked for each in methods[name].settings)
        raise unknown("setting", key, dict.fromkeys([*SHARED_KEYS, *own]))


def _names_backbone(name: str, backbone: str) -> bool:
    """A timm model's bare name stands for any of its tags, since only timm knows its default."""
    if name.startswith(FEATURES_PREFIX):
        return backbone_card(name).name == backbone
    name, backbone = fold(name), fold(backbone)
    return name in (backbone, backbone.partition(".")[0])


def _has_value(spec: RunSpec, key: str, text: str) -> bool:
    if spec.is_drawn(key):
        return False
    if key not in spec.weights:
        value = spec.settings[key]
        is_stand_in = key.endswith(WEIGHTS) and value == NO_FILE  # the smoke profile reads no weights
        return is_stand_in or means(text, value) or public_value(text) == value
    if (file := expand_home(text)).is_file():
        return remembered_sha256(file, cache_folder()) == spec.weights[key]
    # Without the file, as after unpacking, the run only knows that it was given one.
    return key in spec.description.overrides or key != WEIGHTS
