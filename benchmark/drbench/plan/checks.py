"""Finds everything that would stop a run before any run starts, and gives each run its id."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from drbench.core.settings import changed_values, field_names
from drbench.core.sources import name_digest
from drbench.core.spec import NO_FILE, WEIGHTS, Description, RunSpec
from drbench.core.system import DATA, cache_folder, commit_of
from drbench.core.wording import Tell, ignore
from drbench.errors import Problems
from drbench.plan.runs import PlannedRun, Variant, card_of
from drbench.plan.study import Study
from drbench.results.folder import Job, RunFolder
from drbench.results.store import Store
from drbench.training.pretrained import backbone_files, cached_only, method_files
from drbench_datasets.caches import remembered_sha256
from drbench_datasets.cards import GRADE_FOLDERS
from drbench_datasets.dataset import Dataset, departures_of, load_dataset, warnings_about
from drbench_datasets.files import digest_of
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import data_digest, join, make_splits, parts_of, protocol_of, shared_images, sources_of
from drbench_datasets.root import Root
from drbench_datasets.splitting import group_numbers

_MAX_COMMAND_LENGTH = 1000  # a spec must fit into one MLflow tag


@dataclass(frozen=True)
class Places:
    root: Root
    store: Store
    cache: Path

    @classmethod
    def of(cls, study: Study) -> "Places":
        return cls(Root(study.data or DATA), Store(study.results), cache_folder())


@dataclass(frozen=True)
class ReadyRun:
    """A run that has passed its checks, and has its id."""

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

    @cached_property
    def groups_digest(self) -> str:
        return digest_of(group_numbers(self.dataset.samples))


def check(
    runs: Sequence[PlannedRun],
    places: Places,
    study: Study,
    *,
    command: str = "",
    progress: Progress = silent,
    note: Tell = ignore,
    builds_models: bool = True,
    is_dry: bool = False,
) -> dict[PlannedRun, ReadyRun]:
    """Give each planned run its spec and folder, without writing there. Raises `InputError` with all problems.

    A dry run makes the same checks, but downloads nothing, and leaves out the runs whose data or weights are absent.
    """
    problems = Problems()
    if places.store.path.exists() and not places.store.path.is_dir():
        problems.add(f"{places.store.path} is a file. Give a folder with --results.")
    problems.attempt(places.store.folders)

    @cache
    def load(name: str) -> Dataset | None:
        is_wanted = not is_dry or places.root.has(name)
        return problems.attempt(load_dataset, places.root, name, places.cache, progress) if is_wanted else None

    @cache
    def data_of(protocol: str, *names: str) -> _Data | None:
        parts = [load(name) for name in names]
        return None if None in parts else problems.attempt(_data_of, protocol, *parts)

    datasets = {run: data_of(run.protocol, run.dataset, *run.others) for run in runs}
    with cached_only() if is_dry else nullcontext():
        files = _locate_files(dict.fromkeys(run.variant for run in runs), Problems() if is_dry else problems)
    digest, commits = cache(lambda path: remembered_sha256(path, places.cache)), cache(commit_of)
    ready, unproven, unsplit = {}, [], {}
    for run, data in datasets.items():
        weights = files.get(run.variant)
        if data and weights is not None:
            spec = _spec(run, data, {key: digest(path) for key, path in weights.items()}, command)
            folder, job = places.store.folder(spec.run_id), _job(run.variant, weights, places, study, commits)
            ready[run] = ReadyRun(run.variant, data.dataset, spec, job, folder)
            if folder.is_done() and not folder.damage():
                continue
        if data and run.variant.recipe.preprocess != "none":
            problems.add(*_cut_up_by(run.variant, data.dataset))
        if data:
            unsplit[run.dataset, run.protocol, run.seed if protocol_of(run.protocol).has_folds else 0] = data.dataset
        unproven.append((run.variant, data.dataset.card.num_grades if data else len(GRADE_FOLDERS), weights))
    for (_, protocol, seed), dataset in unsplit.items():
        problems.attempt(make_splits, dataset, protocol, seed)
    given = {(run.variant.backbone.features, run.spec.data_digest): run.dataset for run in ready.values()}
    for file, dataset in ((file, dataset) for (file, _), dataset in given.items() if file):
        from drbench.training.given_features import features_of  # imports timm

        problems.attempt(features_of, file, dataset)
    if unproven and builds_models:
        from drbench.plan.models import check_models  # imports timm, which a finished grid need not wait for

        check_models(unproven, problems, note)
    problems.raise_any()
    return ready


def _cut_up_by(variant: Variant, dataset: Dataset) -> Iterator[str]:
    for card in (part.card for part in parts_of(dataset) if not (part.card.fundus and part.card.recognisable)):
        yield (
            f"preprocess={variant.recipe.preprocess} masks all but the disc of a plain fundus photograph, and would "
            f"cut up the images of {card.title}. Give --set {variant.name}.preprocess=none."
        )


def _data_of(protocol: str, first: Dataset, *others: Dataset) -> _Data:
    dataset, sources = join(first, others), sources_of(protocol, first, others)
    warnings, departures = shared_images(dataset), []
    for part in (first, *others):
        has_splits = not protocol_of(protocol).has_folds and any(part is each for each in sources)
        warnings += warnings_about(part, with_splits=has_splits)
        departures += departures_of(part)
    largest = max(sources, key=lambda source: len(source.samples))
    return _Data(dataset, data_digest(dataset, protocol), warnings, departures, largest)


def _locate_files(variants: Iterable[Variant], problems: Problems) -> dict[Variant, dict[str, Path]]:
    """The pretrained files of each variant that has them all."""
    found, find = {}, cache(problems.attempt)
    for variant in variants:
        sources: list[tuple[Any, ...]] = [(backbone_files, variant.backbone, variant.weights)]
        for key, names in variant.method.method.pretrained.items():
            sources.append((method_files, variant.name, key, variant.settings[key], tuple(names)))
        parts: list[Any] = [] if variant.profile.stand_ins else [find(*source) for source in sources]
        if None not in parts:
            found[variant] = {key: path for part in parts for key, path in part.items()}
            found[variant] |= {WEIGHTS: variant.backbone.features} if variant.backbone.features else {}
    return found


def _job(variant: Variant, weights: dict[str, Path], places: Places, study: Study, commits: Callable[..., str]) -> Job:
    source = variant.method.source
    plugin = source.path if source and not source.installed else None
    return Job(
        data=str(places.root.path.absolute()),
        cache=str(places.cache.absolute()),
        weights={key: str(path) for key, path in weights.items()},
        keep_weights=not study.no_weights,
        plugin=str(plugin) if plugin else None,
        helpers=[*map(str, source.helpers)] if source else [],
        user_commit=commits(plugin.parent if plugin else Path.cwd()),
        compile=study.compile,
        deterministic=study.deterministic,
    )


def _spec(run: PlannedRun, data: _Data, digests: dict[str, str], command: str) -> RunSpec:
    variant, card, source = run.variant, data.dataset.card, run.variant.method.source
    cards, main = [part.card for part in parts_of(data.dataset)], data.main_source.card
    # Pretrained files count by their content, and not by where they are.
    files = {key: digests.get(key, NO_FILE)[:8] for key in (WEIGHTS, *variant.method.method.pretrained)}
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
        preparation=main.preparation,
        bit_depth=main.bit_depth,
        fundus=all(each.fundus for each in cards),
        recognisable=all(each.recognisable for each in cards),
        crop_version=main.crop_version,
        uncropped=[each.name for each in cards if each.preparation == "uncropped"],
        suffixes=data.main_source.suffixes,
        splits=protocol_of(run.protocol).split_count,
        preset_backbone=variant.method.preset.backbone,
        other_titles=[each.title for each in cards[1:]],
        own_settings=list(field_names(variant.config)),
        fixed_settings=list(card_of(variant.method).fixed),
        plugin_file=name_digest(source.path) if source and not source.installed else "",
        portable_digest=source.portable_digest if source else "",
        swept=list(variant.swept),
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
        groups_digest=data.groups_digest if variant.recipe.train_fraction < 1 else "",
    )


def warnings_for(runs: Sequence[ReadyRun]) -> list[str]:
    """What a user should hear about runs that can start, but may not do what she expects."""
    datasets = {run.spec.dataset: run.dataset for run in runs}
    warnings = [sentence for dataset in datasets.values() for sentence in shared_images(dataset)]
    for name, size in dict.fromkeys((run.spec.dataset, run.spec.recipe.image_size) for run in runs):
        own = parts_of(datasets[name])[0]
        if size > (side := statistics.median_low(sample.side for sample in own.samples)):
            warnings.append(f"image_size={size} only enlarges the images of {own.card.title}, which have {side} px.")
    for (_, recipe), variant in {(run.spec.backbone, run.spec.recipe): run.variant for run in runs}.items():
        if recipe.augment == "strong" and recipe.trainable_blocks != "all":
            cost = _uncached_cost(variant)
            warnings.append(f"augment=strong cannot train on cached frozen layers, so {cost}. augment=dihedral can.")
    return list(dict.fromkeys(warnings))


def _uncached_cost(variant: Variant) -> str:
    from drbench.plan.models import outline_of  # imports timm, which a finished grid need not wait for
    from drbench.training.speedups import frozen_flops, training_flops

    outline, size, backbone = outline_of(variant), variant.recipe.image_size, variant.backbone.name
    if trained := training_flops(outline, size):
        return f"a step on {backbone} costs about {1 + frozen_flops(outline, size) / trained:,.1f} times the arithmetic"
    return f"each epoch of each fit costs a pass through {backbone}, as caching one view does"
