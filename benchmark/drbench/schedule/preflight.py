"""Finds everything that would stop a run before any run starts, and gives each run its id."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from drbench.errors import InputError, Problems
from drbench.schedule.assignments import WEIGHTS
from drbench.schedule.grid import PlannedRun, Variant
from drbench.settings import changed_values
from drbench.spec import Description, RunSpec
from drbench.store import Job, RunFolder, Store
from drbench.training.pretrained import locate, own_file
from drbench_datasets.dataset import Dataset, load_dataset
from drbench_datasets.memo import remembered_sha256
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.root import Root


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


def check(
    runs: Sequence[PlannedRun], places: Places, *, keep_weights: bool = True, progress: Progress = silent
) -> list[ReadyRun]:
    """Raises `InputError` with all problems together. Writes nothing to the results folder."""
    problems = Problems()
    with problems.collect():
        if places.store.path.exists() and not places.store.path.is_dir():
            raise InputError(f"{places.store.path} is a file. Give a folder with --results.")
        places.store.folders()
    datasets = {}
    for name in dict.fromkeys(run.dataset for run in runs):
        with problems.collect():
            datasets[name] = load_dataset(places.root, name, places.cache, progress)
    files = _locate_weights([run.variant for run in runs], problems)

    ready: dict[str, ReadyRun] = {}
    unproven = []
    for run in runs:
        if (weights := files.get(id(run.variant))) is None:
            continue
        if run.dataset in datasets:
            paths = {key: str(path) for key, path in weights.items()}
            job = Job(str(places.root.path.absolute()), str(places.cache.absolute()), paths, keep_weights)
            digests = {key: remembered_sha256(path, places.cache) for key, path in weights.items()}
            spec = _spec(run, datasets[run.dataset], digests)
            ready[spec.run_id] = ReadyRun(
                run.variant, datasets[run.dataset], spec, job, places.store.folder(spec.run_id)
            )
            if ready[spec.run_id].folder.is_done():
                continue
        unproven.append((run.variant, weights))
    if unproven:
        from drbench.schedule.rehearsal import rehearse  # imports timm, which a finished grid need not wait for

        rehearse(unproven, problems)
    problems.raise_any()
    return list(ready.values())


def _locate_weights(variants: Sequence[Variant], problems: Problems) -> dict[int, dict[str, Path]]:
    """The pretrained files of each variant that has them all, by the variant's `id`."""
    found: dict[tuple[str, str | None], dict[str, Path]] = {}
    for source, variant in {(v.backbone.name, v.weights): v for v in variants}.items():
        card = variant.backbone
        with problems.collect():
            if variant.weights:
                found[source] = {WEIGHTS: own_file(variant.weights, owner=card.name)}
            elif card.repository and not variant.profile.stand_ins:
                setting = f"{card.name}.{WEIGHTS}"
                found[source] = {WEIGHTS: locate(card.repository, card.file, owner=card.name, setting=setting)}
            else:
                found[source] = {}
    return {id(v): found[v.backbone.name, v.weights] for v in variants if (v.backbone.name, v.weights) in found}


def _spec(run: PlannedRun, dataset: Dataset, digests: dict[str, str]) -> RunSpec:
    variant, card = run.variant, dataset.card
    fingerprints = {key: digest[:8] for key, digest in digests.items()}
    description = Description(
        method_title=variant.method.preset.title,
        backbone_title=variant.backbone.title,
        dataset_title=card.title,
        num_grades=card.num_grades,
        synthetic=card.synthetic,
        settings={**variant.settings, WEIGHTS: "random", **fingerprints},
        overrides={**variant.overrides, **({WEIGHTS: fingerprints[WEIGHTS]} if variant.weights else {})},
    )
    return RunSpec(
        method=variant.name,
        backbone=variant.backbone.name,
        dataset=run.dataset,
        seed=run.seed,
        profile=variant.profile.name,
        protocol="paper",
        recipe=variant.recipe,
        config=changed_values(variant.config),
        method_version=str(variant.method.method.version),
        weights=digests,
        data_digest=dataset.digest,
        description=description,
    )
