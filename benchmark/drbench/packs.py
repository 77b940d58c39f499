"""A pack is a folder with each finished run's summary in a file: small, and fit for git and for blind review."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from drbench.errors import InputError, Problems
from drbench.folder import fewest_swept
from drbench.results import read_results
from drbench.store import Store
from drbench.study import Study
from drbench.summary.anonymity import public_spec
from drbench.summary.loading import load_summary
from drbench.summary.record import FinishedRun
from drbench.summary.retinopathy import REFERABLE_MEASURES
from drbench_datasets.files import write_text

MAX_BYTES = 1_000_000  # ten times the largest summary


@dataclass(frozen=True)
class Transfer:
    counts: Counter[str] = field(default_factory=Counter)
    """Runs by what became of them: new, updated, there already, or left alone."""
    warnings: list[str] = field(default_factory=list)

    def leave_alone(self, reason: str) -> None:
        self.counts["left alone"] += 1
        self.warnings.append(reason)


def pack(store: Store, out: Path, study: Study | None = None) -> Transfer:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder with --out.")
    results, requested = read_results(store, study), store.requested()
    done = Transfer(warnings=[*results.warnings])
    for run in results.runs:
        file = out / f"{run.run_id}.json"
        run = replace(run, spec=public_spec(run.spec), asked=requested.get(run.spec.cell_id, run.asked))
        if not run.evidence:
            done.warnings.append(f"{run.spec.label} has no readable predictions, so its summary supports no verdict.")
        try:
            earlier = _read(file) if file.exists() else None
        except InputError as error:
            done.leave_alone(f"{error} Or delete it, and pack again.")
            continue
        if earlier and not earlier.has_numbers_of(run):
            done.leave_alone(_conflict(run, earlier, file))
        elif merged := _merged(earlier, run) if earlier else run:
            write_text(file, merged.to_text())
            done.counts["updated" if earlier else "new"] += 1
        else:
            done.counts["there already"] += 1
    return done


def unpack(source: Path, store: Store) -> Transfer:
    """Raises `InputError`, and changes nothing, if one of the pack's files cannot be read."""
    files = [source] if source.is_file() else sorted(path for path in source.glob("*.json") if path.name[0] != ".")
    if not files:
        raise InputError(f"{source} is no pack: it holds no .json file. Give the folder that `bench pack` wrote.")
    problems, runs, done = Problems(), [], Transfer()
    for file in files:
        with problems.collect():
            runs.append(_read(file))
    problems.raise_any()
    store.survey()  # refuses a results folder of a newer format
    for run in runs:
        folder = store.folder(run.run_id)
        if not folder.path.exists():
            folder.unpack(run.spec, run.to_text(), run.metrics)
            done.counts["new"] += 1
        elif folder.damage() or not folder.is_done():
            done.leave_alone(f"{run.spec.label} is {folder.state()} here. To take the pack's, delete {folder.path}.")
        elif not (earlier := load_summary(folder)).has_numbers_of(run):
            done.leave_alone(_conflict(run, earlier, folder.path))
        elif folder.is_unpacked() and (merged := _merged(earlier, run)):
            write_text(folder.packed_file, merged.to_text())
            done.counts["updated"] += 1
        elif run.swept is not None and fewest_swept(earlier.swept, run.swept) != earlier.swept:
            folder.note_swept(run.swept)
            done.counts["updated"] += 1
        else:
            done.counts["there already"] += 1
    return done


def _read(file: Path) -> FinishedRun:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is too large for the summary of a run. Move it out of the pack.")
    return FinishedRun.from_text(file.read_bytes(), file)


def _merged(earlier: FinishedRun, run: FinishedRun) -> FinishedRun | None:
    """None if `run` adds nothing. It takes the place of `earlier` only if it is the same training with nothing less."""
    is_same_training = run.first_epoch_ended == earlier.first_epoch_ended
    lacks = _measure_count(run) < _measure_count(earlier) or len(run.evaluations) < len(earlier.evaluations)
    merged = replace(run if is_same_training and not lacks else earlier, swept=fewest_swept(earlier.swept, run.swept))
    # Asking for a run again is no reason to touch its file.
    return merged if replace(merged, asked=earlier.asked).to_text() != earlier.to_text() else None


def _measure_count(run: FinishedRun) -> int:
    """A summary that an earlier release made has fewer. Its measures of retinopathy may be of another disease."""
    return sum(len(each.measures.keys() - REFERABLE_MEASURES) + len(each.screening) for each in run.evidence.values())


def _conflict(run: FinishedRun, kept: FinishedRun, place: Path) -> str:
    ours, theirs = (f"QWK {each.metrics['qwk']:.4f}, F1 {each.metrics['f1']:.4f}" for each in (kept, run))
    return f"{run.spec.label} ({run.run_id}) has other numbers in {place}: {ours}, and not {theirs}. That one is kept."
