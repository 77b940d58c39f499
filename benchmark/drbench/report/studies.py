"""The study files that ask for a report's runs. They name no path."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from drbench.report.cells import Comparison, RowKey
from drbench.settings import show, split_list
from drbench.spec import WEIGHTS
from drbench.study import Study
from drbench.summary.anonymity import public_value
from drbench_datasets.domains import GDRBENCH, GDRBENCH_DOMAINS

_LISTS = ("methods", "datasets", "backbone", "seeds")
_SINGLES = ("suite", "profile", "protocol", "tune")
_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?")

_Settings = tuple[tuple[str, tuple[str, ...]], ...]
"""The values that each setting takes."""


def given_study(study: Study, report: Mapping[str, object]) -> str:
    """Without what belongs to one machine. `report` has the flags that the report was made with."""
    flags: dict[str, Any] = {key: split_list(study.flags[key]) for key in _LISTS if key in study.flags}
    flags |= {key: study.flags[key] for key in _SINGLES if key in study.flags}
    if study.plugins:
        flags["plugins"] = [path.name for path in study.plugins]
    pairs = (text.partition("=") for text in study.assignments)
    titles = {name: title for name, title in study.titles.items() if name in (study.methods or study.titles)}
    settings = {key: split_list(values) for key, _, values in pairs}
    return _toml(flags, settings, {"report": report, "report.titles": titles})


def inferred_studies(comparison: Comparison) -> list[str]:
    """A study is a full grid, so runs that form none need several."""
    plugins = {cell.spec.method for cell in comparison.cells.values() if cell.spec.is_plugin}
    texts = []
    for (backbone, datasets, seeds), asked in _grids(comparison).items():
        studies: list[dict[str, _Settings]] = []
        for method, settings in asked:  # a method stands in a study once
            if not (free := [study for study in studies if method not in study]):
                studies.append({})
            (free or studies[-1:])[0][method] = settings
        for study in studies:
            flags = {"methods": list(study), "datasets": datasets, "backbone": backbone, "seeds": seeds}
            flags |= {"profile": comparison.profile, "protocol": comparison.protocol}
            tuned = {"tune": comparison.tune} if comparison.tune else {}
            files = {"plugins": ["FILE"]} if plugins & study.keys() else {}
            texts.append(_toml({**flags, **tuned, **files}, _scoped(study), {}))
    return texts


def datasets_flag(comparison: Comparison, wanted: Sequence[str]) -> tuple[str, ...]:
    """What `--datasets` must name for runs on these. Under `dg` and `esdg`, another set would give other runs."""
    asked = comparison.asked_datasets
    if len(asked) < len(comparison.domains):  # only this name adds targets that are no sources
        return (GDRBENCH, *(name for name in asked if name not in GDRBENCH_DOMAINS))
    return tuple(asked or wanted)


def _grids(comparison: Comparison) -> dict[tuple[str, tuple[str, ...], tuple[int, ...]], list[tuple[str, _Settings]]]:
    """By backbone, datasets and seeds: each method with its settings. The rows of a sweep come as one."""
    grids: dict[tuple[str, tuple[str, ...], tuple[int, ...]], list[tuple[str, _Settings]]] = defaultdict(list)
    sweeps: dict[Any, list[str]] = defaultdict(list)
    for row in (row for row in comparison.all_rows if not row.version):
        by_seeds: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for cell in comparison.cells_of([row]):
            by_seeds[tuple(run.spec.seed for run in cell.runs)].append(cell.spec.dataset)
        if comparison.domains:
            by_seeds = {tuple(sorted(set().union(*by_seeds))): []}
        for seeds, datasets in by_seeds.items():
            grid = row.backbone, datasets_flag(comparison, datasets), seeds
            if row in comparison.rows:
                grids[grid].append((row.method, _settings_of(row)))
            else:
                centres = (
                    other for other in comparison.rows if (other.method, other.backbone) == (row.method, row.backbone)
                )
                held = {pair for other in centres for pair in other.overrides}
                key, value = next((pair for pair in row.overrides if pair not in held), row.overrides[0])
                centre = replace(row, overrides=tuple(pair for pair in row.overrides if pair[0] != key))
                sweeps[grid, centre, key].append(show(value))
    for (grid, centre, key), values in sweeps.items():
        if len(values) == 1:  # alone, it would ask for a row of Table 1, which Holm's correction counts
            usual = [cell.spec.settings for cell in comparison.cells_of([centre])[:1]]
            values[:0] = [show(each[key]) for each in usual if key in each]
        grids[grid].append((centre.method, (*_settings_of(centre), (key, tuple(values)))))
    return grids


def _settings_of(row: RowKey) -> _Settings:
    return tuple((key, (show(value),)) for key, value in row.overrides)


def _scoped(study: Mapping[str, _Settings]) -> dict[str, Sequence[str]]:
    """What all methods share needs no method's name."""
    shared = set.intersection(*map(set, study.values()))
    return {
        key if (key, values) in shared else f"{method}.{key}": values
        for method, settings in study.items()
        for key, values in settings
    }


def _toml(
    flags: Mapping[str, object], settings: Mapping[str, Sequence[str]], tables: Mapping[str, Mapping[str, object]]
) -> str:
    lines = [f"{key} = {_value(value)}" for key, value in flags.items()]
    if settings:
        lines += ["", "[set]"]
    for key, values in settings.items():
        public = ["PATH" if key.endswith(WEIGHTS) or public_value(each) != each else each for each in values]
        written = ", ".join(each if _LITERAL.fullmatch(each) else _value(each) for each in public)
        lines.append(f"{_key(key)} = {written if len(values) == 1 else f'[{written}]'}")
    for name, table in tables.items():
        if table:
            lines += ["", f"[{name}]", *(f"{_key(key)} = {_value(value)}" for key, value in table.items())]
    return "\n".join(lines) + "\n"


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: object) -> str:
    """TOML reads JSON's numbers, lists and strings, once the character DEL is escaped too."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
