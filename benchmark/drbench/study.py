"""A study says which runs belong together, and how to report them. It needs neither torch nor data."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from drbench.dataset_groups import added_targets, expand_groups
from drbench.errors import InputError
from drbench.locations import cache_folder, expand_home
from drbench.plugin_text import BY_VERSION, texts_by_digest
from drbench.settings import means, parse_seeds, split_list
from drbench.spec import DEFAULT_BACKBONE, WEIGHTS, RunSpec
from drbench.suites import DEFAULT_SEEDS, SUITES, Suite, SuiteCell
from drbench.summary.anonymity import public_value
from drbench_datasets.cards import PAPER_DATASETS
from drbench_datasets.files import fold
from drbench_datasets.memo import remembered_sha256


@dataclass(frozen=True)
class Study:
    path: Path | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    """Of `bench run`, by name; lists as the text that their flags take."""
    assignments: Sequence[str] = ()
    plugins: Sequence[Path] = ()
    report: Mapping[str, Any] = field(default_factory=dict)
    """Flags of `bench report`."""
    titles: Mapping[str, str] = field(default_factory=dict)
    """By lower-case name."""
    existing_datasets: Collection[str] = ()
    """Those that runs show to exist, since it does not look into a data root."""

    @property
    def methods(self) -> list[str]:
        """In lower case and in order. Empty if it takes any."""
        names = [fold(name) for name in split_list(self.flags.get("methods", ""))]
        return [] if "all" in names else list(dict.fromkeys(names))

    @property
    def datasets(self) -> list[str]:
        names = self._named_datasets or (self._suite.datasets if self._suite else PAPER_DATASETS)
        return list(dict.fromkeys(expand_groups(names, self.existing_datasets)))

    @property
    def seeds(self) -> list[range]:
        return [parse_seeds(text) for text in split_list(self.flags.get("seeds", DEFAULT_SEEDS))]

    def narrowed(self, methods: str) -> "Study":
        if not split_list(methods):
            raise InputError("--methods is empty. Give one or more, separated by commas.")
        return replace(self, flags={**self.flags, "methods": methods})

    def among(self, specs: Iterable[RunSpec]) -> "Study":
        """With its datasets' names meaning what they meant when these runs were planned."""
        return replace(self, existing_datasets={name for spec in specs for name in (spec.dataset, *spec.others)})

    def is_edited(self, spec: RunSpec) -> bool:
        """Whether the run's method is named in one of its plugins, none of which has the run's text any more."""
        digest, names = spec.method_version.partition("+")[2], (f'"{spec.method}"', f"'{spec.method}'")
        is_named = any(name in text for name in names for text in self._plugin_texts.values())
        return is_named and digest not in ("", BY_VERSION, *self._plugin_texts)

    def missing(self, specs: Collection[RunSpec]) -> list[str]:
        """Each method and dataset for which `specs` lack a seed, a backbone or a swept value."""
        suite, seeds = self._suite, set[int]().union(*self.seeds)
        methods = self.methods or [cell.method for cell in (suite.cells if suite else specs)]
        lacking = []
        for method, dataset in itertools.product(dict.fromkeys(map(fold, methods)), self.among(specs).datasets):
            own = [spec for spec in specs if (fold(spec.method), spec.dataset) == (method, dataset)]
            if not own:
                lacking.append(f"{method} on {dataset}")
            elif count := sum(len(seeds - found) for found in self._seeds_by_cell(own)):
                lacking.append(f"{method} on {dataset} ({count:,} of its runs)")
        return lacking

    @property
    def _suite(self) -> Suite | None:
        return SUITES.get(fold(self.flags.get("suite", "")))

    @property
    def _named_datasets(self) -> tuple[str, ...]:
        return split_list(fold(self.flags.get("datasets", "")))

    @cached_property
    def _plugin_texts(self) -> dict[str, str]:
        return texts_by_digest(self.plugins)

    def _seeds_by_cell(self, own: Sequence[RunSpec]) -> Iterator[set[int]]:
        """For each backbone and combination of settings that it asks of one method."""
        for cell in dict.fromkeys(self._cells(own[0])):
            specs = [spec for spec in own if _backbone_meant(cell.backbone, spec) == spec.backbone]
            asked = {**{key: (str(value),) for key, value in cell.settings}, **self._assigned((specs or own)[0])}
            for values in itertools.product(*asked.values()):
                combination = {key: (value,) for key, value in zip(asked, values, strict=True)}
                yield {spec.seed for spec in specs if _has_settings(spec, combination)}

    def swept_in(self, spec: RunSpec) -> list[str] | None:
        """The settings that it sweeps for this run, or None if the run is not one of its own."""
        if self.methods and fold(spec.method) not in self.methods:
            return None
        if self.path is None:  # `--methods` alone asks nothing else of a run
            return []
        if not spec.is_plugin and self._has_plugin_named(spec.method):
            return None
        scale = fold(self.flags.get("profile", "paper")), self.flags.get("protocol", "paper"), self.flags.get("tune", 1)
        if scale != (spec.profile, spec.protocol, spec.tune or 1) or spec.dataset not in self.datasets:
            return None
        if spec.others and not self._has_domains(spec):
            return None
        if not any(spec.seed in seeds for seeds in self.seeds):
            return None
        asked, roles = self._assigned(spec), []
        for cell in self._cells(spec):
            values = {**{key: (str(value),) for key, value in cell.settings}, **asked}
            if cell.backbone == spec.backbone and _has_settings(spec, values):
                roles.append([key for key in values if len(values[key]) > 1 or key not in asked])
        return min(roles, key=len, default=None)

    def _has_domains(self, spec: RunSpec) -> bool:
        targets = added_targets(self._named_datasets, spec.protocol, self.existing_datasets)
        return set(self.datasets) <= set(spec.domains) <= {*self.datasets, *targets}

    def _has_plugin_named(self, method: str) -> bool:
        declaration = rf"""(^[ \t]*name\b[^=\n]*=|\bPreset\()\s*["']{re.escape(method)}["']"""
        return any(re.search(declaration, text, re.IGNORECASE | re.MULTILINE) for text in self._plugin_texts.values())

    def _cells(self, spec: RunSpec) -> list[SuiteCell]:
        backbones = [_backbone_meant(name, spec) for name in split_list(self.flags.get("backbone", ""))]
        if not backbones and (own := spec.description.preset_backbone or _SUITE_BACKBONES.get(spec.method)):
            backbones = [own]
        if not (suite := self._suite):
            return [SuiteCell(spec.method, backbone) for backbone in backbones or [DEFAULT_BACKBONE]]
        is_asked = "methods" in self.flags or any(cell.method == spec.method for cell in suite.cells)
        return suite.cells_of(spec.method, backbones) if is_asked else []

    def _assigned(self, spec: RunSpec) -> dict[str, tuple[str, ...]]:
        """A scoped assignment beats a general one, as when the runs were planned."""
        parsed = []
        for target, _, values in (text.partition("=") for text in self.assignments):
            scope, _, key = target.strip().rpartition(".")
            if key in spec.settings and (
                fold(scope) in ("", fold(spec.method)) or _backbone_meant(scope, spec) == spec.backbone
            ):
                parsed.append((bool(scope), key, split_list(values)))
        return {key: values for _, key, values in sorted(parsed, key=lambda each: each[0])}


_SUITE_BACKBONES = {cell.method: cell.backbone for cell in SUITES["stage-aware"].cells}  # format 1 does not record it


def _backbone_meant(name: str, spec: RunSpec) -> str:
    """A timm model's bare name stands for any of its tags, since only timm knows its default."""
    return spec.backbone if fold(name) in (fold(spec.backbone), fold(spec.backbone).partition(".")[0]) else fold(name)


def _has_settings(spec: RunSpec, asked: Mapping[str, Sequence[str]]) -> bool:
    if spec.description.overrides.keys() - asked.keys() or any(axis.key in asked for axis in spec.search_space):
        return False
    return all(any(_means(spec, key, text) for text in texts) for key, texts in asked.items() if key in spec.settings)


def _means(spec: RunSpec, key: str, text: str) -> bool:
    if key not in spec.weights:
        value = spec.settings[key]
        return key.endswith(WEIGHTS) or means(text, value) or public_value(text) == value  # stand-ins read no weights
    if (file := expand_home(text)).is_file():
        return remembered_sha256(file, cache_folder()) == spec.weights[key]
    # Without the file, as after unpacking, the run only knows that it was given one.
    return key in spec.description.overrides or key != WEIGHTS
