"""Which runs are current, when a method's code, the weights or the data have changed between them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from drbench.core.catalogue import PROFILES
from drbench.core.settings import Value, differences
from drbench.core.spec import WEIGHTS, RunSpec
from drbench.results import migrate
from drbench.results.store import Request
from drbench_datasets.files import fold


@dataclass(frozen=True)
class Standing:
    """The ids of the cells that are not plainly current."""

    superseded: set[str]
    """Left out of the tables: the weights or the data differ, or a later version has the same row and seeds."""
    replaced: set[str]
    """Those of them whose row and seeds another cell fills."""
    other_version: set[str]
    """Shown in marked rows: the method's code is not the current one, and nothing takes their place."""
    outdated_data: set[str]
    """Shown, although other data or weights were asked for later, since none of those runs has finished."""


def standing(
    finished: Iterable[tuple[RunSpec, float]],
    unfinished: Iterable[RunSpec],
    requests: Mapping[str, Request],
    is_edited: Callable[[RunSpec], bool] = lambda spec: False,
) -> Standing:
    """Decide which cells the tables show. Each finished run comes with the time at which it was last asked for.

    Real images beat generated ones, and what this results folder was asked for beats what was copied into it.
    `is_edited` says that a run's plugin is known to have other code now.
    """
    requested = {cell_id: request.time for cell_id, request in requests.items() if request.time}
    specs: dict[str, RunSpec] = {}
    seeds, times = defaultdict(set), defaultdict[str, float](float)
    for spec, time in finished:
        specs[spec.cell_id] = spec
        seeds[spec.cell_id].add(spec.seed)
        times[spec.cell_id] = max(times[spec.cell_id], time)
    waiting = {spec.cell_id: spec for spec in unfinished if spec.cell_id in requested}

    def recency(spec: RunSpec) -> tuple[bool, float, str]:
        return spec.cell_id in requested, requested.get(spec.cell_id, times[spec.cell_id]), spec.cell_id

    latest: dict[object, object] = {}
    for spec in sorted({**waiting, **specs}.values(), key=recency, reverse=True):
        latest = {
            **{(part, spec.description.synthetic): each for part, each in _shared_versions(spec).items()},
            **latest,
        }
        if not is_edited(spec):
            latest.setdefault(fold(spec.method), spec.method_version)

    found, shown = Standing(set(), set(), set(), set()), defaultdict[object, dict[object, object]](dict)
    rows: dict[object, dict[str, set[int]]] = defaultdict(dict)
    by_claim = sorted(
        specs.values(), key=lambda each: (not each.description.synthetic, not is_edited(each), recency(each))
    )
    for spec in reversed(by_claim):
        table, versions = table_of(spec), _shared_versions(spec)
        method = spec.method, spec.is_plugin  # a plugin and a built-in method of one name never replace each other
        row = rows[table, method, spec.backbone, spec.dataset, tuple(sorted(spec.description.overrides.items()))]
        is_current = latest.get(fold(spec.method)) == spec.method_version
        is_covered = any(seeds[spec.cell_id] <= taken for taken in row.values())
        is_in_the_way = spec.method_version in row or (is_covered and not is_current)
        if is_in_the_way or any(shown[table].get(part, version) != version for part, version in versions.items()):
            found.superseded.add(spec.cell_id)
            if is_covered:
                found.replaced.add(spec.cell_id)
            continue
        shown[table].update(versions)
        row[spec.method_version] = seeds[spec.cell_id]
        if not is_current:
            found.other_version.add(spec.cell_id)
        if any(latest[part, spec.description.synthetic] != version for part, version in versions.items()):
            found.outdated_data.add(spec.cell_id)
    return found


def table_of(spec: RunSpec) -> tuple[str, str, int, tuple[str, ...]]:
    """What the runs that share a table have in common."""
    return spec.profile, spec.protocol, spec.tune, spec.domains


def short_version(spec: RunSpec) -> str:
    """The method's version for a listing, in which a plugin's digest is cut short."""
    number, _, digest = spec.method_version.partition("+")
    return f"{number}+{digest[:7]}" if digest else number


def with_comparable_overrides(specs: Collection[RunSpec]) -> list[RunSpec]:
    """The specs with the overrides that tell their rows apart, which depend on the other runs."""
    return _with_earlier_defaults(_without_usual_weights(specs))


def earlier_defaults(spec: RunSpec) -> dict[str, Value]:
    """A run's values of the settings that its profile has gained since, where they differ from the profile's."""
    if spec.profile not in PROFILES or spec.description.imported:
        return {}
    usual = PROFILES[spec.profile].settings
    shared = differences({key: spec.settings[key] for key in usual if key not in spec.description.settings}, usual)
    return shared | migrate.implied_own_settings(spec)


def _with_earlier_defaults(specs: Collection[RunSpec]) -> list[RunSpec]:
    """Beside later runs, a run from before its profile gained a setting shows that it has another value of it."""
    known = {
        (table_of(spec), key) for spec in specs if not spec.description.imported for key in spec.description.settings
    }
    found = []
    for spec in specs:
        about = spec.description
        earlier = {key: value for key, value in earlier_defaults(spec).items() if (table_of(spec), key) in known}
        about = replace(about, overrides=about.overrides | earlier, settings=about.settings | earlier)
        found.append(replace(spec, description=about) if earlier else spec)
    return found


def _without_usual_weights(specs: Collection[RunSpec]) -> list[RunSpec]:
    """A file that was given by its path is no override, if other runs have the same file without asking."""

    def files(spec: RunSpec, *, asked: bool) -> dict[str, object]:
        owner = {key: spec.backbone if key == WEIGHTS else spec.method for key in spec.weights}
        keys = (key for key in spec.weights if (key in spec.description.overrides) == asked)
        return {key: (owner[key], key, spec.weights[key]) for key in keys}

    usual = {file for spec in specs for file in files(spec, asked=False).values()}
    found = []
    for spec in specs:
        if idle := {key for key, file in files(spec, asked=True).items() if file in usual}:
            overrides = {key: value for key, value in spec.description.overrides.items() if key not in idle}
            spec = replace(spec, description=replace(spec.description, overrides=overrides))
        found.append(spec)
    return found


def _shared_versions(spec: RunSpec) -> dict[object, object]:
    """What all methods in a table must have in common."""
    data: dict[object, object] = {("data", spec.protocol, spec.dataset, spec.domains): spec.data_digest}
    if spec.description.imported:  # it owes nothing to our weights or pipeline
        return data
    return {
        **data,
        ("weights", spec.profile, spec.backbone, spec.description.overrides.get(WEIGHTS)): spec.weights.get(WEIGHTS),
        ("normalisation", spec.profile, spec.backbone): tuple(spec.normalisation),
        ("pipeline",): spec.pipeline_version,
    }
