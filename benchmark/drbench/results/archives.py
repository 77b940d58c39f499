"""The file of one packed run: its summary as JSON, or an archive of the summary and the predictions.

An archive is smaller than the JSON, since it leaves out of the summary what the predictions give back.
"""

import io
import json
import lzma
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from drbench.core.decoders import Array
from drbench.core.fits import PACKED_READINGS, SELECT, Reading, Rule
from drbench.errors import InputError
from drbench.metrics import qwk
from drbench.results.evidence import Examiner, resampled_metrics
from drbench.results.folder import RunFolder, load_arrays
from drbench.results.readings import Reader
from drbench.results.summarising import seen_and_clusters, stored_predictions
from drbench.results.summary import Evidence, Summary, has_validation, packed_array
from drbench_datasets.files import write_bytes, write_text
from drbench_datasets.splitting import clusters_of

_ARCHIVE = ".npz.xz"
_SUFFIXES = ".json", _ARCHIVE
MAX_BYTES = 1_000_000  # five times the largest summary
MAX_ARCHIVE_BYTES = 300_000_000  # unpacked; enough for two million images
_FACTS = ("truth", "group", "split", "dataset", "seen", f"{SELECT}truth", f"{SELECT}split")
_DEFAULT_READINGS = [each for each in PACKED_READINGS if each.rule is Rule.PAPER]


class Packed(NamedTuple):
    run: Summary
    arrays: Mapping[str, Array]
    """Empty if it has no predictions."""

    def write(self, pack: Path) -> None:
        """Replace any earlier file of the run."""
        plain, archive = (pack / (self.run.run_id + suffix) for suffix in _SUFFIXES)
        if not self.arrays:
            write_text(plain, self.run.to_text())
            return
        stored, buffer = json.loads(self.run.to_text()), io.BytesIO()
        for key, evidence in self.run.evidence.items():
            if key in self.arrays and np.array_equal(_resampled(self.arrays, key), evidence.resampled):
                del stored["evidence"][key]["resampled"]
        text = json.dumps(stored, separators=(",", ":")).encode()
        np.savez(buffer, summary=np.frombuffer(text, np.uint8), **self.arrays)  # type: ignore[arg-type]
        write_bytes(archive, lzma.compress(buffer.getbuffer()))
        plain.unlink(missing_ok=True)


def with_predictions(run: Summary, folder: RunFolder) -> Packed:
    """The run with any predictions that its folder has, and without the other rules' evidence if they give it back."""
    arrays = load_arrays(folder.packed_predictions_file) if folder.is_unpacked() else _packed_arrays(run, folder)
    if arrays and f"{SELECT}truth" in arrays and not run.spec.tune and _are_current(arrays, run):
        kept = {run.key_of(each) for each in _DEFAULT_READINGS}
        run = replace(run, evidence={key: each for key, each in run.evidence.items() if key in kept})
    return Packed(run, arrays or {})


def packed_files(pack: Path, run_id: str = "[!.]*") -> list[Path]:
    return [file for suffix in _SUFFIXES for file in sorted(pack.glob(run_id + suffix))]


def read_packed(file: Path, readings: Iterable[Reading] = ()) -> Packed:
    """A pack's file, with those of the readings that any predictions in it add."""
    is_archive = file.name.endswith(_ARCHIVE)
    if file.stat().st_size > (MAX_ARCHIVE_BYTES if is_archive else MAX_BYTES):
        raise InputError(f"{file} is too large for the file of a run. Move it out of the pack.")
    if not is_archive:
        return Packed(Summary.from_text(file.read_bytes(), file), {})
    with _as_damage(file):
        content = io.BytesIO(lzma.LZMADecompressor().decompress(file.read_bytes(), MAX_ARCHIVE_BYTES))
        if any(member.compress_type for member in zipfile.ZipFile(content).infolist()):
            raise ValueError("it is compressed twice, so its size is not known")
        content.seek(0)
        arrays = dict(np.load(content))
        stored = json.loads(arrays.pop("summary").tobytes())
        for key, evidence in stored["evidence"].items():
            if "resampled" not in evidence:
                evidence["resampled"] = packed_array(_resampled(arrays, key))
        last = qwk(arrays["truth"], arrays["grade"][list(Rule).index(Rule.LAST)], int(arrays["num_grades"]))
    run = Summary.from_text(json.dumps(stored).encode(), file)
    if abs(last - run.chosen("qwk", Rule.LAST)) > 1e-9 or len(arrays["truth"]) != run.metrics.get("reported_images"):
        raise InputError(f"{file} has other predictions than its summary. Get it again from its source.")
    return Packed(with_packed_readings(run, arrays, readings, file), arrays)


def with_packed_readings(run: Summary, arrays: Mapping[str, Array], readings: Iterable[Reading], file: Path) -> Summary:
    """Add those of the readings that a summary lacks and that its packed predictions can give."""
    found: dict[str, Evidence] = {}
    for key, reading in {run.key_of(each): each for each in readings if not run.has(each)}.items():
        has_epochs = has_validation(run.spec) or not reading.as_published  # else the packed ones are cross-fitted
        with _as_damage(file):
            if has_epochs and _are_current(arrays, run):
                evidence = Examiner(_at_rule(arrays, reading.rule), run.spec).evidence(reading)
                if evidence and evidence.decode == reading.decode:
                    metrics = {**evidence.metrics, "epoch": run.value("epoch", reading.native)}
                    found[key] = replace(evidence, metrics=metrics, keeps_epochs=reading != reading.native)
    return Summary.from_text(replace(run, evidence=run.evidence | found).to_text().encode(), file) if found else run


def _packed_arrays(run: Summary, folder: RunFolder) -> dict[str, Array] | None:
    """The stored arrays with one row for each rule in place of the epochs, and with numbers for the patients."""
    if not (stored := stored_predictions(folder)):
        return None
    num_grades = run.spec.description.num_grades
    reader, packed = Reader(stored, num_grades), {"num_grades": np.array(num_grades)}
    divisions = [reader.divisions(Reading(rule, as_published=True), cross_fitted=True)[0] for rule in Rule]
    for prefix in ("", SELECT) if f"{SELECT}truth" in stored else ("",):
        parts = [(each.validation if prefix else None) or each.test for each in divisions]
        scores, patients = np.array([each.scores for each in parts]), parts[0].patients
        is_like_grades = 0.1 < scores.std() < 100 and np.abs(scores).max() < 20 * scores.std()  # it may have any scale
        packed[f"{prefix}score"] = scores.astype(np.float16 if is_like_grades else np.float32)
        packed[f"{prefix}grade"] = _narrow(np.array([each.grades for each in parts]))
        packed[f"{prefix}patient"] = _narrow(np.where(patients == "", 0, np.add(clusters_of(patients.tolist()), 1)))
        if parts[0].probabilities is not None:
            packed[f"{prefix}cumulative"] = _in_steps(np.array([each.probabilities for each in parts]))
    for reading in _DEFAULT_READINGS if f"{SELECT}truth" in stored else ():
        test = reader.divisions(reading)[0].test
        packed[run.key_of(reading)] = grades = np.full(len(stored["truth"]), -1, np.int16)
        grades[test.rows] = test.grades
    return packed | {name: _narrow(stored[name]) for name in _FACTS if name in stored}


def _in_steps(probabilities: Array) -> Array:
    """Cumulative probabilities, rounded down so that the median stays exact. Only a decided model's fit in a byte."""
    cumulative = probabilities.cumsum(axis=-1)[..., :-1]
    kind = np.uint8 if cumulative.sum(axis=-1).std() > 0.1 * cumulative.shape[-1] else np.uint16
    return (cumulative * (np.iinfo(kind).max + 1)).clip(0, np.iinfo(kind).max).astype(kind)


def _at_rule(packed: Mapping[str, Array], rule: Rule) -> dict[str, Array]:
    """As the stored arrays of a run of one epoch."""
    stored = {name: array.astype(int) if array.dtype.kind == "u" else array for name, array in packed.items()}
    row = list(Rule).index(rule)
    for prefix in ("", SELECT) if f"{SELECT}truth" in stored else ("",):
        stored[f"{prefix}grade"] = stored[f"{prefix}grade"][row, None]
        stored[f"{prefix}score"] = stored[f"{prefix}score"][row, None].astype(np.float32)
        stored[f"{prefix}patient"] = np.where((numbers := stored[f"{prefix}patient"]) > 0, numbers.astype(str), "")
        if (steps := packed.get(f"{prefix}cumulative")) is not None:
            cumulative = (steps[row, None] + 0.5) / (np.iinfo(steps.dtype).max + 1)
            stored[f"{prefix}probabilities"] = np.diff(cumulative, prepend=0, append=1).astype(np.float32)
    return stored


def _resampled(arrays: Mapping[str, Array], key: str) -> Array:
    """From the grades under the reading of this key, which are −1 for an image that it leaves out."""
    rows = np.flatnonzero(arrays[key] >= 0)
    return resampled_metrics(arrays, rows, arrays[key][None, rows], int(arrays["num_grades"]))[1]


def _are_current(arrays: Mapping[str, Array], run: Summary) -> bool:
    """False if the run's patients have been corrected since they were packed."""
    return seen_and_clusters(arrays) == (run.seen_images, run.clusters)


def _narrow(array: Array) -> Array:
    return array.astype(np.min_scalar_type(array.max())) if array.dtype.kind == "i" else array


@contextmanager
def _as_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is damaged ({error}). Get it again from its source.") from None
