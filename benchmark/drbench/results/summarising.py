"""Makes the summary of a finished run from its folder, and from what its datasets' cards have said since."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from drbench.core.fits import DEFAULT, SELECT, Chosen, Epoch, Rule, chosen_fits, has_selection_bias, public_name
from drbench.core.spec import RunSpec, grades_retinopathy
from drbench.metrics import confusion_matrix, macro_f1, qwk
from drbench.results import migrate, resampling
from drbench.results.folder import RunFolder, load_arrays, save_arrays
from drbench.results.measures import Cases, are_distributions, calibrate, measures, screen
from drbench.results.resampling import Floats, Integers, Weights
from drbench.results.store import Store
from drbench.results.summary import (
    DOMAIN_MEASURES,
    FRACTION_STEPS,
    SCREENED_GRADES,
    Evidence,
    Screening,
    Summary,
    chosen_key,
    public_environment,
    public_spec,
    screening_key,
    without_paths,
)
from drbench_datasets.caches import Array
from drbench_datasets.dataset import Dataset
from drbench_datasets.errors import DataError
from drbench_datasets.files import digest_of
from drbench_datasets.protocols import data_digest, join, protocol_of
from drbench_datasets.splitting import group_numbers

_MAX_CURVE_POINTS = 500
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)

_Targets = tuple[tuple[str, int, int], ...]
"""Under `dg` and `esdg`: each target's name, and where its images start and stop."""


def summarise(folder: RunFolder, corrections: Mapping[str, Array]) -> Summary:
    """`corrections` replace the patients, the groups and `fundus` that the run recorded."""
    history, chosen, fits = folder.history(), folder.chosen_by_rule(), folder.fits()
    about = replace(folder.spec.description, fundus=bool(corrections.get("fundus", folder.spec.description.fundus)))
    spec = replace(folder.spec, description=about)
    metrics = {**folder.read(folder.result_file), "diverged_fits": folder.diverged_fits()}
    names = [prefix + metric for prefix in ("", SELECT, DEFAULT) for metric in ("qwk", "f1")]
    for rule, own in chosen.items():
        found = {"epoch": own.epoch, **{name: own.metrics[name] for name in names if name in own.metrics}}
        metrics |= {chosen_key(name, rule): value for name, value in found.items()}

    validation = (SELECT + name for name in ("truth", "patient", "split", "score"))
    facts = ("truth", "patient", "group", "split", "dataset")
    stored = folder.predictions(*facts, "grade", "score", "probabilities", *validation)
    evidence, clusters, patients = {}, list[int](), []
    if stored and stored.keys() >= {"truth", "patient", "grade", "score"}:
        stored = _corrected(stored, corrections)
        patients, clusters = stored["patient"].tolist(), stored["group"].tolist()
        evidence = _evidence(stored, chosen, _draws(tuple(clusters), _targets(stored)), spec)
        metrics["reported_images"] = len(patients)
    return Summary(
        folder.run_id,
        public_spec(spec),
        metrics,
        history[-1].ended,
        public_environment(folder.environment()),
        first_epoch_ended=history[0].ended,
        curves=_curves(history),
        evidence=evidence,
        clusters=digest_of(clusters)[:16],
        knows_patients=any(patients),
        trials=[(fit.trial, without_paths(fit.settings)) for fit in chosen_fits(fits).values()] if spec.tune else [],
    )


def chosen_predictions(stored: dict[str, Array], name: str, chosen: Chosen) -> Array:
    """From an array by epoch and image, take each image's row at its split's chosen epoch."""
    splits = stored.get(f"{SELECT}split" if name.startswith(SELECT) else "split", 0)
    return stored[name][np.array(chosen.epochs)[splits] - 1, np.arange(stored[name].shape[1])]


def note_corrections(store: Store, datasets: Mapping[str, Dataset]) -> int:
    """Record what the cards of these datasets say now, where runs with the same ids recorded something else.

    The patients decide what the report resamples, and `fundus` whether it shows the measures of retinopathy. Returns
    the number of finished runs whose summaries that changes.
    """
    by_file, changed = defaultdict(list), 0
    for folder in store.folders():
        if datasets.keys() >= {folder.spec.dataset, *folder.spec.others} and not folder.is_unpacked():
            by_file[store.corrections_file(folder.spec)].append(folder)
    for file, folders in by_file.items():
        if not (facts := _card_facts(folders[0].spec, datasets)):
            continue
        earlier = load_arrays(file) or {}
        if "patient" in earlier and not any(facts["patient"]):  # patients are never forgotten
            facts = {**earlier, "fundus": facts["fundus"]}
        outdated = sum(_differs(folder, earlier, facts) for folder in folders if folder.is_done())
        if outdated or (earlier and not all(np.array_equal(earlier.get(key, ()), facts[key]) for key in facts)):
            save_arrays(file, facts)
        changed += outdated
    return changed


def _card_facts(spec: RunSpec, datasets: Mapping[str, Dataset]) -> dict[str, Array]:
    """Empty unless these are the run's data."""
    protocol, parts = protocol_of(spec.protocol), [datasets[name] for name in (spec.dataset, *spec.others)]
    try:
        if data_digest(dataset := join(parts[0], parts[1:]), spec.protocol) != spec.data_digest:
            return {}
        facts = {"fundus": np.array(all(part.card.fundus for part in parts))}
        if protocol.has_folds or protocol.spans_datasets:  # their ids hold the patients
            return facts
        [split], samples = protocol.splits(dataset, spec.seed), dataset.samples
    except DataError:  # the data no longer allow that protocol
        return {}
    images = {"patient": split.test, f"{SELECT}patient": split.validation}
    facts |= {name: np.array([samples[n].patient or "" for n in own]) for name, own in images.items() if own}
    return {**facts, "group": np.array(group_numbers([samples[n] for n in split.test]))}


def _differs(folder: RunFolder, earlier: Mapping[str, Array], facts: Mapping[str, Array]) -> bool:
    stored = {"fundus": np.array(folder.spec.description.fundus), **(folder.predictions("patient", "group") or {})}
    old, new = _corrected(stored, earlier), _corrected(stored, facts)
    return not all(np.array_equal(old[key], new[key]) for key in ("fundus", "patient", "group") if key in old)


def _corrected(stored: dict[str, Array], corrections: Mapping[str, Array]) -> dict[str, Array]:
    if any(stored.get("patient", ())) and not any(corrections.get("patient", ())):  # patients are never forgotten
        corrections = {key: value for key, value in corrections.items() if key == "fundus"}
    return {**migrate.with_groups(stored), **corrections}


def _targets(stored: dict[str, Array]) -> _Targets:
    if "dataset" not in stored:
        return ()
    names, starts, sizes = np.unique(stored["dataset"], return_index=True, return_counts=True)
    return tuple(zip(names.tolist(), starts.tolist(), (starts + sizes).tolist(), strict=True))


def _pair(values: Floats) -> tuple[float, float]:
    return float(values[0]), float(values[1])


def _quantiles(scores: Floats) -> tuple[float, ...]:
    """np.quantile's values, without its overhead."""
    found = np.interp(_QUANTILES, np.linspace(0, 1, len(scores)), np.sort(scores))
    return tuple(float(f"{value:.4g}") for value in found)


def _curves(history: list[Epoch]) -> dict[str, list[float]]:
    rows = [history[n] for n in np.unique(np.linspace(0, len(history) - 1, _MAX_CURVE_POINTS).round().astype(int))]
    curves = {
        "train_loss": [sum(row.losses.values()) for row in rows],
        **{public_name(name): [row.metrics[name] for row in rows] for name in ("qwk", "f1")},
    }
    short = {key: [float(f"{value:.5g}") for value in values] for key, values in curves.items()}
    return {"epoch": [row.epoch for row in rows], **short}


@dataclass(frozen=True)
class _Draws:
    """The random choices of images that all runs on a dataset share."""

    clusters: Integers
    weights: Weights
    """The images as they are, and then the bootstrap's resamples."""
    parts: Integers
    halves: Floats | None
    targets: dict[str, slice]


@lru_cache(maxsize=1)  # runs come dataset by dataset, and these are large
def _draws(numbers: tuple[int, ...], bounds: _Targets) -> _Draws:
    clusters, targets = np.array(numbers), {name: slice(start, stop) for name, start, stop in bounds}
    drawn = resampling.target_weights(clusters, targets) if targets else resampling.bootstrap_weights(clusters)
    weights = np.column_stack([np.ones(len(clusters), np.float32), drawn])
    halves = resampling.halving_weights(clusters) if clusters.any() else None
    return _Draws(clusters, resampling.narrowed(weights), resampling.cross_fitting_parts(clusters), halves, targets)


def _evidence(
    stored: dict[str, Array], chosen: dict[Rule, Chosen], draws: _Draws, spec: RunSpec
) -> dict[Rule, Evidence]:
    truth, by_epoch, num_grades = stored["truth"], stored["grade"], spec.description.num_grades
    biased = [rule for rule in Rule if has_selection_bias(protocol_of(spec.protocol).has_validation, rule)]
    cross_fitted = resampling.cross_fitted_grades(truth, by_epoch, draws.parts, num_grades, biased)
    optimism = {}
    if draws.halves is not None:
        optimism = resampling.selection_optimisms(truth, by_epoch, draws.halves, num_grades, biased)
    evidence, by_epochs = {}, dict[tuple[int, ...], dict[str, Any]]()
    for rule, own in chosen.items():
        if tuple(own.epochs) not in by_epochs:  # the rules often agree
            by_epochs[tuple(own.epochs)] = _at_epochs(stored, own, draws, spec)
        tested = cross_fitted.get(rule, chosen_predictions(stored, "grade", own)[None])
        metrics = resampling.weighted_metrics(truth, tested, draws.weights, num_grades).mean(axis=1)
        evidence[rule] = Evidence(
            tested=_pair(metrics[:, 0]),
            resampled=np.rint(metrics[:, 1:] * FRACTION_STEPS) / FRACTION_STEPS,
            optimism=_pair(optimism[rule]) if rule in optimism else None,
            **by_epochs[tuple(own.epochs)],
        )
    return evidence


def _at_epochs(stored: dict[str, Array], chosen: Chosen, draws: _Draws, spec: RunSpec) -> dict[str, Any]:
    """The fields of the evidence that follow from the chosen epochs alone."""
    truth, num_grades, is_retinopathy = stored["truth"], spec.description.num_grades, grades_retinopathy(spec)
    grades, scores = (chosen_predictions(stored, name, chosen) for name in ("grade", "score"))
    probabilities = chosen_predictions(stored, "probabilities", chosen) if "probabilities" in stored else None
    if probabilities is not None and not are_distributions(probabilities):
        probabilities = None
    splits = stored.get("split")

    def alone(rows: slice) -> dict[str, float]:
        own, chances = (truth[rows], grades[rows]), None if probabilities is None else probabilities[rows]
        found = measures(*own, scores[rows], num_grades, probabilities=chances, is_retinopathy=False)
        found |= {"qwk": qwk(*own, num_grades), "f1": macro_f1(*own, num_grades)}
        return {name: found[name] for name in DOMAIN_MEASURES if name in found}

    return {
        "confusion": confusion_matrix(truth, grades, num_grades),
        "measures": measures(
            truth, grades, scores, num_grades, splits, probabilities=probabilities, is_retinopathy=is_retinopathy
        ),
        "score_quantiles": {int(grade): _quantiles(scores[truth == grade]) for grade in np.unique(truth)},
        "screening": _screening(stored, chosen, draws) if is_retinopathy else {},
        "calibration": None if probabilities is None else calibrate(truth, probabilities, draws.weights),
        "targets": {
            name: alone(rows) for name, rows in draws.targets.items() if protocol_of(spec.protocol).pools_targets
        },
    }


def _screening(stored: dict[str, Array], chosen: Chosen, draws: _Draws) -> dict[str, Screening]:
    def cases(prefix: str, by_patient: bool) -> Cases:
        truth, scores = stored[f"{prefix}truth"], chosen_predictions(stored, f"{prefix}score", chosen)
        images = Cases(truth, scores, stored.get(f"{prefix}split", np.zeros(len(truth), int)), np.arange(len(truth)))
        return images.worse_eyes(stored[f"{prefix}patient"].tolist()) if by_patient else images

    found = {}
    for by_patient in (False, True) if any(stored["patient"]) else (False,):
        test = cases("", by_patient)
        validation = cases(SELECT, by_patient) if f"{SELECT}score" in stored else None
        for grade in SCREENED_GRADES:
            if screening := screen(test, validation, grade, draws.weights, draws.clusters):
                found[screening_key(grade, by_patient=by_patient)] = screening
    return found
