"""Makes the summary of a finished run from its folder, and from what its datasets' cards have said since."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from drbench.core.fits import DEFAULT, SELECT, Epoch, Reading, chosen_fits, public_name
from drbench.core.spec import RunSpec
from drbench.core.system import cache_folder
from drbench.errors import InputError
from drbench.results import migrate
from drbench.results.evidence import Examiner
from drbench.results.facts import as_trained_on, facts_of, facts_of_tested
from drbench.results.folder import RunFolder, load_arrays, save_arrays
from drbench.results.readings import read
from drbench.results.store import Store, corrections_file
from drbench.results.summary import Summary, chosen_key, public_environment, public_spec, without_paths
from drbench_datasets.caches import Array
from drbench_datasets.copies import originals
from drbench_datasets.dataset import Dataset, load_dataset
from drbench_datasets.errors import DataError
from drbench_datasets.files import digest_of
from drbench_datasets.protocols import join, make_splits, parts_of, protocol_of
from drbench_datasets.root import Root
from drbench_datasets.splitting import group_numbers

_MAX_CURVE_POINTS = 500


def summarise(folder: RunFolder, readings: Iterable[Reading]) -> Summary:
    """The summary, with the evidence of those of these readings that the run's predictions allow."""
    history, chosen, fits = folder.history(), folder.chosen_by_rule(), folder.fits()
    corrections = load_arrays(corrections_file(folder), ["fundus"]) or {}
    about = replace(folder.spec.description, fundus=bool(corrections.get("fundus", folder.spec.description.fundus)))
    spec = replace(folder.spec, description=about)
    metrics = {**folder.read(folder.result_file), "diverged_fits": folder.diverged_fits()}
    names = [prefix + metric for prefix in ("", SELECT, DEFAULT) for metric in ("qwk", "f1")]
    for rule, own in chosen.items():
        found = {"epoch": own.epoch, **{name: own.metrics[name] for name in names if name in own.metrics}}
        metrics |= {chosen_key(name, rule): value for name, value in found.items()}

    run = Summary(
        folder.run_id,
        public_spec(spec),
        metrics,
        history[-1].ended,
        public_environment(folder.environment()),
        first_epoch_ended=history[0].ended,
        curves=_curves(history),
        trials=[(fit.trial, without_paths(fit.settings)) for fit in chosen_fits(fits).values()] if spec.tune else [],
    )
    if not (stored := stored_predictions(folder)):
        return run
    seen, clusters = seen_and_clusters(stored)
    run = replace(
        run,
        metrics={**metrics, "reported_images": len(stored["truth"])},
        seen_images=seen,
        clusters=clusters,
        knows_patients=any(stored["patient"]),
    )
    examiner, by_key = Examiner(stored, spec), {run.key_of(each): each for each in readings}
    evidence = {
        key: examiner.evidence(each.published if key == each.published.key else each) for key, each in by_key.items()
    }
    return replace(run, evidence={key: each for key, each in sorted(evidence.items()) if each})


def stored_predictions(folder: RunFolder) -> dict[str, Array] | None:
    """A finished run's predictions, with what its datasets have said since. None if they are not here."""
    stored = folder.predictions()
    if not (stored and stored.keys() >= {"truth", "patient", "grade", "score"}):
        return None
    stored = _corrected(stored, load_arrays(corrections_file(folder)) or {})
    if "seen" not in stored and (dataset := data_of(folder)):
        stored["seen"] = _card_facts(folder.spec, dataset)["seen"]
    elif "seen" not in stored and protocol_of(folder.spec.protocol).has_folds:
        stored["seen"] = np.zeros(len(stored["truth"]), bool)
    return stored


def image_columns(folder: RunFolder, reading: Reading) -> dict[str, Array] | None:
    """A row for each test image that the reading counts, in its first division. None without named predictions."""
    if not (stored := stored_predictions(folder)) or "image" not in stored:
        return None
    division = read(stored, reading, folder.spec.description.num_grades)[0]
    test = division.test
    columns = {"image": stored["image"][test.rows], "truth": test.truth, "grade": test.grades, "score": test.scores}
    if test.probabilities is not None:
        columns |= {f"p{grade}": column for grade, column in enumerate(test.probabilities.T)}
    return columns | {"split": test.splits, "epoch": np.array(division.epochs)[test.splits]}


def seen_and_clusters(stored: Mapping[str, Array]) -> tuple[int | None, str]:
    """What a summary records of the images that are left out, and of those that are resampled together."""
    return int(stored["seen"].sum()) if "seen" in stored else None, digest_of(stored["group"].tolist())[:16]


def data_of(folder: RunFolder, data: Path | None = None) -> Dataset | None:
    """The run's data, if they are unchanged in the root `data`, or else where it found them."""
    spec = folder.spec
    with suppress(DataError, InputError, OSError, TypeError):
        root, names = data or Path(folder.job().data), (spec.dataset, *spec.others)
        first, *others = (load_dataset(Root(root), name, cache_folder()) for name in names)
        if as_trained_on(spec, dataset := join(first, others)):
            return dataset
    return None


def note_corrections(store: Store, datasets: Mapping[str, Dataset]) -> int:
    """Record what the cards of these datasets say now, where runs with the same ids recorded something else.

    Patients and copies decide what the report resamples and leaves out, and `fundus` whether it shows the measures of
    retinopathy. Returns the number of finished runs whose summaries that changes.
    """
    by_file, changed = defaultdict(list), 0
    for folder in store.folders():
        if datasets.keys() >= {folder.spec.dataset, *folder.spec.others} and not folder.is_unpacked():
            by_file[corrections_file(folder)].append(folder)
    for file, folders in by_file.items():
        spec, facts = folders[0].spec, {}
        with suppress(DataError):  # the data may no longer allow that protocol
            facts = _card_facts(spec, join(datasets[spec.dataset], [datasets[name] for name in spec.others]))
        if not facts:
            continue
        earlier = load_arrays(file) or {}
        if any(earlier.get("patient", ())) and not any(facts["patient"]):  # patients are never forgotten
            facts = {**earlier, "fundus": facts["fundus"]}
        outdated = sum(_differs(folder, earlier, facts) for folder in folders if folder.is_done())
        is_needed = earlier or not all(each.records_seen() for each in folders if each.is_done())
        if outdated or (is_needed and not all(np.array_equal(earlier.get(key, ()), facts[key]) for key in facts)):
            save_arrays(file, facts)
        changed += outdated
    return changed


def _card_facts(spec: RunSpec, dataset: Dataset) -> dict[str, Array]:
    """What holds for the runs of every seed. It is empty unless these are the run's data."""
    if not (trained_on := as_trained_on(spec, dataset)):
        return {}
    splits = make_splits(trained_on, spec.protocol, spec.seed)
    facts = {key: each for key, each in facts_of_tested(dataset, splits).items() if key in ("patient", "group", "seen")}
    if len(splits) > 1:  # the copies that the folds of any seed may have parted
        groups, firsts = np.array(group_numbers(trained_on.samples)), np.array(originals(dataset.samples))
        facts["seen"] = np.isin(firsts, firsts[groups != groups[firsts]])
    elif splits[0].validation:
        facts[f"{SELECT}patient"] = facts_of(dataset, splits[0].validation)["patient"]
    return {**facts, "fundus": np.array(all(part.card.fundus for part in parts_of(dataset)))}


def _differs(folder: RunFolder, earlier: Mapping[str, Array], facts: Mapping[str, Array]) -> bool:
    stored = {
        "fundus": np.array(folder.spec.description.fundus),
        **(folder.predictions("patient", "group", "seen") or {}),
    }
    old, new = _corrected(stored, earlier), _corrected(stored, facts)
    return not all(np.array_equal(old[key], new.get(key, old[key])) for key in stored)


def _corrected(stored: dict[str, Array], corrections: Mapping[str, Array]) -> dict[str, Array]:
    if any(stored.get("patient", ())) and not any(corrections.get("patient", ())):  # patients are never forgotten
        kept = ("fundus",) if "seen" in stored else ("fundus", "seen")
        corrections = {key: value for key, value in corrections.items() if key in kept}
    # A run with a `train_fraction` has only some of the validation images.
    fitting = {key: each for key, each in corrections.items() if stored.get(key, each).shape == each.shape}
    return {**migrate.with_groups(stored), **fitting}


def _curves(history: list[Epoch]) -> dict[str, list[float]]:
    rows = [history[n] for n in np.unique(np.linspace(0, len(history) - 1, _MAX_CURVE_POINTS).round().astype(int))]
    curves = {
        "train_loss": [sum(row.losses.values()) for row in rows],
        **{public_name(name): [row.metrics[name] for row in rows] for name in ("qwk", "f1")},
    }
    short = {key: [float(f"{value:.5g}") for value in values] for key, values in curves.items()}
    return {"epoch": [row.epoch for row in rows], **short}
