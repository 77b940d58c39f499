"""Finds everything that would stop a run before any run starts, and gives each run its id."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from drbench.commits import commit_of
from drbench.errors import InputError, Problems
from drbench.schedule.grid import PlannedRun, Variant
from drbench.settings import changed_values
from drbench.spec import WEIGHTS, Description, RunSpec
from drbench.store import Job, RunFolder, Store
from drbench.training.pretrained import backbone_files, cached_only, method_files
from drbench_datasets.audit import departures_of, warnings_about
from drbench_datasets.cards import GRADE_FOLDERS
from drbench_datasets.dataset import Dataset, load_dataset
from drbench_datasets.domains import join, parts_of, shared_images
from drbench_datasets.memo import remembered_sha256
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import data_digest, make_splits, sources_of, split_count
from drbench_datasets.root import Root

_MAX_COMMAND_LENGTH = 1000  # a spec must fit into one MLflow tag


@dataclass(frozen=True)
class Places:
    root: Root
    store: Store
    cache: Path


@dataclass(frozen=True)
class ReadyRun:
    variant: Variant
    dataset: Dataset
    spec: RunSpec
    job: Job
    folder: RunFolder

    def enqueue(self) -> None:
        source = self.variant.method.source
        self.folder.enqueue(self.spec, self.job, source.text if source else None)


@dataclass(frozen=True)
class _Data:
    dataset: Dataset
    digest: str
    warnings: list[str]
    departures: list[str]
    main_source: Dataset
    """New photographs are prepared as its images were."""


def check(
    runs: Sequence[PlannedRun],
    places: Places,
    *,
    keep_weights: bool = True,
    compile: str = "auto",
    deterministic: bool = False,
    command: str = "",
    progress: Progress = silent,
    note: Callable[[str], None] = lambda message: None,
    rehearses: bool = True,
) -> list[ReadyRun]:
    """Raises `InputError` with all problems together. Writes nothing to the results folder."""
    problems = Problems()
    with problems.collect():
        if places.store.path.exists() and not places.store.path.is_dir():
            raise InputError(f"{places.store.path} is a file. Give a folder with --results.")
        places.store.folders()
    datasets = _load_data(runs, places, problems, progress)
    files = _locate_files(dict.fromkeys(run.variant for run in runs), problems)
    digest = cache(lambda path: remembered_sha256(path, places.cache))

    commits = cache(commit_of)
    ready: dict[str, ReadyRun] = {}
    unproven, unsplit = [], {}
    for run in runs:
        if (weights := files.get(run.variant)) is None:
            continue
        if data := datasets.get(_data_key(run)):
            spec = _spec(run, data, {key: digest(path) for key, path in weights.items()}, command)
            folder, job = places.store.folder(spec.run_id), _job(run.variant, weights, places, keep_weights, commits)
            job = replace(job, compile=compile, deterministic=deterministic)
            ready[spec.run_id] = ReadyRun(run.variant, data.dataset, spec, job, folder)
            if folder.is_done() and not folder.damage():
                continue
            unsplit[run.dataset, run.protocol, run.seed if split_count(run.protocol) > 1 else 0] = data.dataset
        unproven.append((run.variant, data.dataset.card.num_grades if data else len(GRADE_FOLDERS), weights))
    for (_, protocol, seed), dataset in unsplit.items():
        with problems.collect():
            make_splits(dataset, protocol, seed)
    if unproven and rehearses:
        from drbench.schedule.rehearsal import rehearse  # imports timm, which a finished grid need not wait for

        rehearse(unproven, problems, note)
    problems.raise_any()
    return list(ready.values())


def known_ids(runs: Sequence[PlannedRun], places: Places) -> list[str | None]:
    """None for a run whose data or weights are missing. It downloads nothing, and refuses nothing."""
    datasets = _load_data(runs, places, Problems(), silent)
    with cached_only():
        files = _locate_files(dict.fromkeys(run.variant for run in runs) if datasets else (), Problems())
    digest, ids = cache(lambda path: remembered_sha256(path, places.cache)), list[str | None]()
    for run in runs:
        data, weights = datasets.get(_data_key(run)), files.get(run.variant)
        ids.append(
            _spec(run, data, {key: digest(path) for key, path in weights.items()}, "").run_id
            if data and weights is not None
            else None
        )
    return ids


def _data_key(run: PlannedRun) -> tuple[str, ...]:
    return run.protocol, run.dataset, *run.others


def _load_data(
    runs: Sequence[PlannedRun], places: Places, problems: Problems, progress: Progress
) -> dict[tuple[str, ...], _Data]:
    keys, loaded, found = dict.fromkeys(map(_data_key, runs)), {}, {}
    for name in dict.fromkeys(name for _, *names in keys for name in names):
        with problems.collect():
            loaded[name] = load_dataset(places.root, name, places.cache, progress)
    for protocol, *names in (key for key in keys if loaded.keys() >= set(key[1:])):
        with problems.collect():
            found[protocol, *names] = _data_of(protocol, *(loaded[name] for name in names))
    return found


def _data_of(protocol: str, first: Dataset, *others: Dataset) -> _Data:
    dataset, sources = join(first, others), sources_of(protocol, first, others)
    warnings, departures = shared_images(dataset), []
    for part in (first, *others):
        warnings += warnings_about(part, with_splits=protocol != "cv" and any(part is each for each in sources))
        departures += departures_of(part)
    largest = max(sources, key=lambda source: len(source.samples))
    return _Data(dataset, data_digest(dataset, protocol), warnings, departures, largest)


def _locate_files(variants: Iterable[Variant], problems: Problems) -> dict[Variant, dict[str, Path]]:
    """The pretrained files of each variant that has them all."""

    @cache
    def find(locate: Callable[..., dict[str, Path]], *arguments: object) -> dict[str, Path] | None:
        with problems.collect():
            return locate(*arguments)
        return None

    found = {}
    for variant in variants:
        sources: list[tuple[Any, ...]] = [(backbone_files, variant.backbone, variant.weights)]
        for key, names in variant.method.method.pretrained.items():
            sources.append((method_files, variant.name, key, variant.settings[key], tuple(names)))
        parts = [] if variant.profile.stand_ins else [find(*source) for source in sources]
        if None not in parts:
            found[variant] = {key: path for part in parts if part for key, path in part.items()}
    return found


def _job(
    variant: Variant, weights: dict[str, Path], places: Places, keep_weights: bool, commits: Callable[[Path], str]
) -> Job:
    source = variant.method.source
    return Job(
        data=str(places.root.path.absolute()),
        cache=str(places.cache.absolute()),
        weights={key: str(path) for key, path in weights.items()},
        keep_weights=keep_weights,
        plugin=str(source.path) if source and not source.installed else None,
        user_commit=commits(source.path.parent if source and not source.installed else Path.cwd()),
    )


def _spec(run: PlannedRun, data: _Data, digests: dict[str, str], command: str) -> RunSpec:
    variant, card = run.variant, data.dataset.card
    # Pretrained files count by their content, and not by where they are.
    files = {
        key: digests[key][:8] if key in digests else "random" for key in (WEIGHTS, *variant.method.method.pretrained)
    }
    overrides = {**variant.overrides, **({WEIGHTS: variant.weights} if variant.weights else {})}
    description = Description(
        method_title=variant.method.preset.title,
        backbone_title=variant.backbone.title,
        dataset_title=card.title,
        num_grades=card.num_grades,
        synthetic=card.synthetic,
        settings={**variant.settings, **files},
        overrides={key: files.get(key, value) for key, value in overrides.items() if digests or key not in files},
        command=command[:_MAX_COMMAND_LENGTH],
        data_warnings=data.warnings,
        data_departures=data.departures,
        preparation=data.main_source.card.preparation,
        bit_depth=data.main_source.card.bit_depth,
        fundus=all(part.card.fundus for part in parts_of(data.dataset)),
        suffixes=data.main_source.suffixes,
        splits=split_count(run.protocol),
        preset_backbone=variant.method.preset.backbone,
        other_titles=[part.card.title for part in parts_of(data.dataset)[1:]],
    )
    return RunSpec(
        method=variant.name,
        backbone=variant.backbone.name,
        dataset=run.dataset,
        seed=run.seed,
        profile=variant.profile.name,
        protocol=run.protocol,
        recipe=variant.recipe,
        config={key: value for key, value in changed_values(variant.config).items() if key not in files},
        method_version=variant.method.version,
        weights=digests,
        data_digest=data.digest,
        description=description,
        tune=variant.tune,
        search_space=variant.search_space,
        normalisation=variant.network.own_normalisation,
        others=list(run.others),
    )
