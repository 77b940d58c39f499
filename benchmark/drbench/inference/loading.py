"""Rebuilds a finished run's model from its folder and the pretrained files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from drbench.backbones import backbone_card
from drbench.errors import InputError, Problems
from drbench.fits import chosen_fits
from drbench.inference.model import Ensemble, TrainedModel
from drbench.locations import cache_folder
from drbench.spec import PIPELINE_VERSION, WEIGHTS, RunSpec
from drbench.store import RunFolder, Store
from drbench.training.assembly import Assembly, method_class
from drbench.training.device import Compute
from drbench.training.pretrained import backbone_files, method_files
from drbench.training.probe import require_device
from drbench.training.repeatability import generators_restored
from drbench_datasets.memo import remembered_sha256
from drbench_methods import Method


def load_models(
    store: Store,
    prefixes: Sequence[str],
    device: str,
    plugins: Sequence[Path],
    weights: Sequence[Path],
    float32: bool = False,
) -> TrainedModel | Ensemble:
    """A run that is named twice counts once."""
    problems, folders, models = Problems(), {}, []
    for prefix in prefixes:
        with problems.collect():
            folder = store.find(prefix)
            folders[folder.run_id] = folder
    problems.raise_any()
    _require_one_scale([folder.spec for folder in folders.values()])
    require_device(device)
    for folder in folders.values():
        with problems.collect():
            models.append(load_model(folder, device, plugins, weights, float32))
    problems.raise_any()
    return models[0] if len(models) == 1 else Ensemble(models)


def load_model(
    folder: RunFolder, device: str, plugins: Sequence[Path], weights: Sequence[Path], float32: bool = False
) -> TrainedModel:
    """`weights` are pretrained files, or folders of them, that are no longer where the run found them."""
    spec, who = folder.spec, f"The run {folder.run_id}"
    if not folder.is_done():
        raise InputError(f"{who} is {folder.state()}. Finish it with `bench run` first.")
    if folder.is_unpacked():
        raise InputError(f"{who} came from a pack, which has no weights. Delete {folder.path}, and train it here.")
    if not all(file.exists() for file in folder.weights_files):
        raise InputError(f"{who} has no weights. Delete {folder.path}, and train it again without --no-weights.")
    kind = method_class(spec, plugins)
    if kind is None and folder.source_file.exists():
        raise InputError(
            f"{who} needs the method {spec.method} as it was then. Give that file with --plugin. "
            f"{folder.source_file} is a copy of it, which drbench never runs unasked."
        )
    if kind is None or spec.pipeline_version != PIPELINE_VERSION:
        version = folder.environment().get("version.drbench", "that trained it")
        raise InputError(f"{who} needs another version of {spec.method} or of the pipeline. Use drbench {version}.")
    trained = [_read_weights(file) for file in folder.weights_files]
    is_all_trained = spec.recipe.trainable_blocks == "all" and not spec.recipe.lora
    keys = [key for key in spec.weights if key != WEIGHTS or not is_all_trained]
    assembly = Assembly.of(spec, kind, {key: _pretrained_file(folder, kind, key, weights) for key in keys})
    trials = [assembly.for_trial(fit.settings, fit.grade_counts) for fit in chosen_fits(folder.fits()).values()]
    trials = trials or ([] if spec.tune else [assembly] * len(trained))  # format 1 lists no fits
    if len(trials) != len(trained):
        raise InputError(f"{folder.fits_file} is damaged or missing. Restore it, or delete the folder and train again.")
    with generators_restored():  # building a model seeds them, and they are the caller's
        backbone = assembly.backbone(pretrained=not is_all_trained)
        compute = Compute.on(device, "float32" if float32 else spec.recipe.precision)
        backbones = [backbone, *(backbone.twin() for _ in trained[1:])]
        graders = [
            trial.grader(own, compute, tensors) for trial, own, tensors in zip(trials, backbones, trained, strict=True)
        ]
    return TrainedModel(spec, assembly, graders)


def _require_one_scale(specs: Sequence[RunSpec]) -> None:
    if len({spec.description.num_grades for spec in specs}) > 1:
        scales = ", ".join(f"{spec.run_id} has {spec.description.num_grades}" for spec in specs)
        raise InputError(f"These runs have different numbers of grades: {scales}. Average only those of one scale.")


def _read_weights(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except SafetensorError:
        raise InputError(f"{file} is damaged. Restore it, or delete the folder and train again.") from None


def _pretrained_file(folder: RunFolder, kind: type[Method], key: str, given: Sequence[Path]) -> Path:
    def candidates() -> Iterator[Path]:
        for path in given:
            yield from sorted(path.iterdir()) if path.is_dir() else [path]
        yield Path(folder.job().weights[key])
        setting = key.removesuffix("_config")
        if setting not in folder.spec.description.overrides:
            yield _from_hub(folder, kind, setting)[key]

    for path in candidates():
        if path.is_file() and remembered_sha256(path, cache_folder()) == folder.spec.weights[key]:
            return path
    raise InputError(
        f"The run {folder.run_id} needs the pretrained file that was at {folder.job().weights[key]}, whose SHA-256 "
        f"begins with {folder.spec.weights[key][:12]}. Give it with --weights."
    )


def _from_hub(folder: RunFolder, kind: type[Method], setting: str) -> dict[str, Path]:
    remedy = "give the file with --weights"
    if setting == WEIGHTS:
        return backbone_files(backbone_card(folder.spec.backbone), None, remedy)
    return method_files(folder.spec.method, setting, getattr(kind.Config(), setting), kind.pretrained[setting], remedy)
