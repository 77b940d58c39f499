"""A run's predictions for single images: as a table for its author, and without names for a pack."""

import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from drbench.core.decoders import Array
from drbench.core.fits import SELECT, Reading, Rule
from drbench.errors import InputError
from drbench.results.evidence import Examiner
from drbench.results.folder import RunFolder, load_arrays
from drbench.results.readings import Reader, read
from drbench.results.summarising import seen_and_clusters, stored_predictions
from drbench.results.summary import Evidence, Summary, has_validation
from drbench_datasets.splitting import clusters_of

MAX_BYTES = 1_000_000  # five times the largest summary
MAX_PREDICTION_BYTES = 300_000_000  # unpacked; enough for two million images
_OUTPUTS = ("grade", "score", "probabilities")
_FACTS = ("truth", "group", "split", "dataset", "seen", f"{SELECT}truth", f"{SELECT}split")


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


def packed_predictions(folder: RunFolder) -> dict[str, Array] | None:
    """The stored arrays with one row for each rule in place of the epochs, and with numbers for the patients."""
    if folder.is_unpacked():
        return load_arrays(folder.packed_predictions_file)
    if not (stored := stored_predictions(folder)):
        return None
    reader, packed = Reader(stored, folder.spec.description.num_grades), {}
    divisions = [reader.divisions(Reading(rule, as_published=True), cross_fitted=True)[0] for rule in Rule]
    for prefix in ("", SELECT) if f"{SELECT}truth" in stored else ("",):
        parts = [(each.validation if prefix else None) or each.test for each in divisions]
        packed[f"{prefix}grade"] = np.array([each.grades for each in parts], np.int16)
        packed[f"{prefix}score"] = np.array([each.scores for each in parts], np.float32)
        if parts[0].probabilities is not None:
            packed[f"{prefix}probabilities"] = np.array([each.probabilities for each in parts], np.float16)
        patients = parts[0].patients
        packed[f"{prefix}patient"] = np.where(patients == "", 0, np.add(clusters_of(patients.tolist()), 1))
    return packed | {name: stored[name] for name in _FACTS if name in stored}


def with_packed_readings(run: Summary, file: Path, readings: Iterable[Reading]) -> Summary:
    """Add those of the readings that a summary lacks and that its packed predictions can give."""
    found = {}
    for reading in (each for each in readings if not run.has(each)):
        has_epochs = has_validation(run.spec) or not reading.as_published  # else the packed ones are cross-fitted
        if has_epochs and (evidence := packed_evidence(run, file, reading)) and evidence.decode != "native":
            metrics = {**evidence.metrics, "epoch": run.value("epoch", reading.native)}
            found[run.key_of(reading)] = replace(evidence, metrics=metrics, keeps_epochs=True)
    return Summary.from_text(replace(run, evidence=run.evidence | found).to_text().encode(), file)


def packed_evidence(run: Summary, file: Path, reading: Reading) -> Evidence | None:
    """None if the run's patients have been corrected since it was packed. Raises `InputError` if it is damaged."""
    try:
        stored = _at_rule(load_arrays(file) or {}, reading.rule)
        if len(stored["truth"]) != run.metrics["reported_images"]:
            raise ValueError("it has another number of images")
        if seen_and_clusters(stored) != (run.seen_images, run.clusters):
            return None
        return Examiner(stored, run.spec).evidence(reading)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged, or not of this run ({error}). Get it again from its source.") from None


def checked_archive(file: Path, run: Summary) -> Path:
    """Raises `InputError` unless it is of a size that predictions can have, and gives the summary's last QWK."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_PREDICTION_BYTES:
            raise InputError(f"{file} is too large for the predictions of a run. Move it out of the pack.")
    found = packed_evidence(run, file, Reading(Rule.LAST).published)
    if found and abs(found.tested[0] - run.chosen("qwk", Rule.LAST)) > 1e-9:
        raise InputError(f"{file} has other predictions than the summary beside it. Get both again from their source.")
    return file


def read_packed(file: Path, readings: Iterable[Reading] = ()) -> Summary:
    """A pack's summary, with those of the readings that any predictions beside it add."""
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is too large for the summary of a run. Move it out of the pack.")
    run, archive = Summary.from_text(file.read_bytes(), file), file.with_suffix(".npz")
    lacking = [each for each in readings if not run.has(each)]
    return with_packed_readings(run, checked_archive(archive, run), lacking) if lacking and archive.exists() else run


def _at_rule(packed: Mapping[str, Array], rule: Rule) -> dict[str, Array]:
    """As the stored arrays of a run of one epoch."""
    stored, row = dict(packed), list(Rule).index(rule)
    for name, array in packed.items():
        if (kind := name.removeprefix(SELECT)) in _OUTPUTS:
            stored[name] = array[row, None].astype(np.int16 if kind == "grade" else np.float32)
        elif kind == "patient":
            stored[name] = np.where(array > 0, array.astype(str), "")
    return stored
