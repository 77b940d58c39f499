"""Turns what formats 1 and 2 stored into today's records. No other module knows of those formats.

Format 1 is that of commit d09c2ec, and format 2 that of 7c89499. Finished runs are converted in memory and stay as
they are on disk. Functions here take and give what JSON holds, and their callers validate it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from drbench.core.fits import Epoch, Rule, chosen_epoch
from drbench.core.settings import Value
from drbench.core.sources import name_digest
from drbench.core.spec import SHARED_KEYS, RunSpec, grades_retinopathy
from drbench_datasets.cards import CARDS, presumed_fundus

FORMAT = 3
SUMMARY_FORMAT = 2
"""Raise it only if a field changes its meaning. A reader does without the fields that a summary lacks."""
OLD_SCRATCH = (".removing-*", ".unpacking-*")
"""The hidden folders that a killed `bench clean` or `bench unpack` left."""
OLD_CACHES = {"figures": "the figures of earlier reports"}

_CURVES = {"train_loss": "train_loss", "val_qwk": "test_qwk", "val_f1": "test_f1"}
_REFERABLE_MEASURES = ("sensitivity", "specificity", "auc")
_SECONDS_OF_WRITING_A_REPORT = 5
_LATER_SETTINGS: dict[str, dict[str, Value]] = {
    "aordr": {"isolate_variance": False},
    "clm": {"threshold_lr": 1.0},
    "coral": {"threshold_lr": 1.0},
}


def folder_spec(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The spec in the content of a run folder's `spec.json`."""
    if stored["format"] == FORMAT:
        return stored["spec"]
    spec, plugin = _spec(stored["spec"]), _field(folder / "job.json", "plugin")
    spec["description"]["swept"] = _field(folder / "asked.json", "swept")
    spec["description"]["plugin_file"] = name_digest(Path(plugin)) if plugin else ""
    return spec


def implied_chosen(stored_format: int, spec: RunSpec, history: Callable[[], list[Epoch]]) -> dict[str, Any] | None:
    """The content of a missing `chosen.json`, which a run of one fit did not write."""
    if stored_format == FORMAT or spec.fit_count > 1 or not (epochs := history()):
        return None
    chosen = {rule: chosen_epoch(epochs, rule) for rule in Rule}
    return {rule: {"epochs": [epoch.epoch], "metrics": epoch.metrics} for rule, epoch in chosen.items()}


def implied_fits(stored_format: int, result: Any) -> list[dict[str, Any]]:
    """The content of a missing `fits.json`. A finished run of format 1 had one fit, and listed none."""
    if stored_format > 1 or not result:
        return []
    costs = {key: result.get(key, 0) for key in ("seconds", "trained_parameters")}
    return [{"split": 0, "trial": 0, "settings": {}, "score": 0.0, **costs}]


def neck_counts_as_backbone(spec: RunSpec) -> bool:
    """Formats 1 and 2 built a plugin with `frozen_backbone` false wherever a neck trained, and its weights fit that."""
    return "start" not in spec.description.settings


def implied_own_settings(spec: RunSpec) -> dict[str, Value]:
    """A built-in method's values of the settings that it has gained since, and that all profiles but `paper` change."""
    later = {} if spec.is_plugin or spec.profile == "paper" else _LATER_SETTINGS.get(spec.method, {})
    return {key: value for key, value in later.items() if key not in spec.description.settings}


def with_groups(predictions: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored no groups of images, and resampled by patient."""
    from drbench_datasets.splitting import clusters_of

    if "patient" in predictions and "group" not in predictions:
        return {**predictions, "group": np.array(clusters_of(predictions["patient"].tolist()))}
    return predictions


def take_back_final_files(folder: Path, history: Callable[[], list[Epoch]]) -> None:
    """In format 1 a run moved its chosen epoch's files out of `work`, and may have been stopped right after."""
    for final in (folder / "features.npy", folder / "weights.safetensors"):
        if final.exists() and not (folder / "fits.json").exists() and (epochs := history()):
            final.replace(folder / "work" / f"{final.stem}-{chosen_epoch(epochs).epoch}{final.suffix}")


def implied_requests(results: Path) -> dict[str, Any]:
    """The cells of a missing `requests.json`. `requested.json` had their times, and each run folder its sweep."""
    times = _field(results / "requested.json")
    return {cell_id: {"time": time} for cell_id, time in times.items()} if isinstance(times, dict) else {}


def inferred_sweeps(runs: Sequence[tuple[RunSpec, list[str] | None]]) -> list[list[str]]:
    """What each run was swept over, given what it records. Format 1 recorded nothing.

    A row with no record is taken for part of a sweep if just one setting sets it apart from its method's other rows.
    """
    families: dict[object, dict[frozenset[Any], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (spec, _) in enumerate(runs):
        family = spec.profile, spec.protocol, spec.tune, spec.domains, spec.method, spec.method_version, spec.backbone
        families[family][frozenset(spec.description.overrides.items())].append(index)
    found: dict[int, list[str]] = {}
    for rows in families.values():
        datasets = {row: {runs[index][0].dataset for index in own} for row, own in rows.items()}
        for row, own in rows.items():
            apart = [
                key for key, _ in row - row.intersection(*(each for each in rows if datasets[each] & datasets[row]))
            ]
            recorded = [swept for index in own if (swept := runs[index][1]) is not None]
            found |= dict.fromkeys(own, min(recorded, key=len, default=apart if len(apart) == 1 else []))
    return [found[index] if swept is None else swept for index, (_, swept) in enumerate(runs)]


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """A summary of format 2, whose own `summary_format` was 1."""
    if stored["summary_format"] == SUMMARY_FORMAT:
        return stored
    spec = _spec(stored["spec"])
    spec["description"]["command"] = ""
    for evidence in () if grades_retinopathy(RunSpec.from_dict(spec)) else stored["evidence"].values():
        # Any five grades had these, although they mean something only for retinopathy.
        evidence["measures"] = {
            key: each for key, each in evidence["measures"].items() if key not in _REFERABLE_MEASURES
        }
    if spec["description"].get("splits", 1) > 1:  # folds have always kept copies and patients together
        stored = {**stored, "seen_images": 0}
    return {**stored, "spec": spec, "curves": {_CURVES.get(key, key): each for key, each in stored["curves"].items()}}


def summary_from_mlflow(
    tags: Mapping[str, str], metrics: Mapping[str, float], ended: float, curve: Callable[[str], list[float]]
) -> dict[str, Any]:
    """Format 1 logged no summary, so only the tables of metrics can show such a run."""
    curves = {key: curve(key) for key in _CURVES}
    return {
        "summary_format": 1,
        "run_id": tags["drbench.run_id"],
        "spec": json.loads(tags["drbench.spec"]),
        "metrics": {key: value for key, value in metrics.items() if not key.startswith(("val_", "train_", "eval_"))},
        "ended": ended,
        "environment": dict(tags),
        "curves": {"epoch": [*range(1, len(curves["val_qwk"]) + 1)], **curves},
        "evidence": {},
        "evaluations": [json.loads(text) for key, text in tags.items() if key.startswith("drbench.evaluation.")],
    }


def is_unedited_report_file(file: Path, manifest: Path) -> bool:
    """For a file that a report's manifest lists without a digest. Such a manifest was written last."""
    return file.stat().st_mtime <= manifest.stat().st_mtime + _SECONDS_OF_WRITING_A_REPORT


def _spec(stored: dict[str, Any]) -> dict[str, Any]:
    about = dict(stored["description"])
    if about.get("fundus") is None:
        about["fundus"] = presumed_fundus(stored["dataset"], about["synthetic"], about.get("preparation", ""))
    own = [key for key in about["settings"] if key not in SHARED_KEYS or key in stored["config"]]
    about |= {"own_settings": own, "uncropped": _uncropped(stored)}
    about["data_warnings"] = [each for note in about.get("data_warnings", ()) for each in _separate_warnings(note)]
    return {**stored, "description": about}


def _uncropped(spec: dict[str, Any]) -> list[str]:
    """A run recorded how its largest source was prepared, and had a note for each uncropped public dataset."""
    from drbench_datasets.protocols import sources_of

    about, others = spec["description"], spec.get("others", [])
    sources = sources_of(spec["protocol"], spec["dataset"], others) if about.get("preparation") == "uncropped" else []
    notes = about.get("data_departures", ())
    noted = [name for name, card in CARDS.items() if f"{card.title} is used without GDRBench's crop." in notes]
    return [
        name
        for name in (spec["dataset"], *others)
        if name in noted or (name in sources and not (others and name in CARDS))
    ]


def _separate_warnings(note: str) -> list[str]:
    """One sentence told of identical images and of those across the split, which a page then showed twice."""
    if not (
        parts := re.fullmatch(r"(.*groups of identical images)(:.*) and ([0-9,]+)( on both sides of the split)\.", note)
    ):
        return [note]
    return [f"{parts[1]}{parts[2]}.", *([f"{parts[1]}{parts[4]}: {parts[3]}."] if parts[3] != "0" else [])]


def _field(file: Path, key: str = "") -> Any:
    """A field of a JSON file, or all of it. None if it is missing or damaged, since no result depends on these."""
    with suppress(KeyError, OSError, RecursionError, TypeError, ValueError):
        stored = json.loads(file.read_bytes())
        return stored[key] if key else stored
    return None
