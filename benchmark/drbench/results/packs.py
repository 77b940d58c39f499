"""A pack is a folder with each finished run's summary in a file: small, and fit for git and for blind review."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from drbench.core.fits import PACKED_READINGS
from drbench.errors import InputError, Problems
from drbench.plan.study import Study
from drbench.results.folder import save_arrays
from drbench.results.loading import load_summary
from drbench.results.predictions import checked_archive, packed_predictions, read_packed
from drbench.results.reading import Results, read_results
from drbench.results.store import Store
from drbench.results.summary import Summary, public_spec
from drbench_datasets.files import remove_scratch_files, write_bytes, write_text


@dataclass(frozen=True)
class Transfer:
    counts: Counter[str] = field(default_factory=Counter)
    """Runs by what became of them: new, updated, there already, or left alone."""
    warnings: list[str] = field(default_factory=list)

    def leave_alone(self, reason: str) -> None:
        self.counts["left alone"] += 1
        self.warnings.append(reason)

    def merge(self, kept: Summary, run: Summary, place: Path) -> Summary | None:
        """Count a run that `place` holds already. Returns what must be stored there instead, if anything."""
        if not kept.has_numbers_of(run):
            ours, theirs = (f"QWK {each.metrics['qwk']:.4f}, F1 {each.metrics['f1']:.4f}" for each in (kept, run))
            self.leave_alone(
                f"{run.spec.label} ({run.run_id}) has other numbers in {place}: {ours}, and not {theirs}. "
                "That one is kept."
            )
            return None
        merged = kept.merged_with(run)
        is_new = merged.to_text() != kept.merged_with(kept).to_text()
        self.counts["updated" if is_new else "there already"] += 1
        return merged if is_new else None


def pack(study: Study, out: Path, *, predictions: bool = False) -> Transfer:
    """With `predictions`, each run's scores for single images go into an archive beside its summary."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder with --out.")
    results = read_results(study, PACKED_READINGS)
    done = Transfer(warnings=[*results.warnings])
    remove_scratch_files(out)
    packed: dict[str, Summary | None] = {}
    for run in results.runs:
        try:
            packed[run.run_id] = read_packed(file) if (file := out / f"{run.run_id}.json").exists() else None
        except InputError as error:
            done.leave_alone(f"{error} Or delete it, and pack again.")
    for run in _in_order_of_standing(results, packed):
        file, kept, run = out / f"{run.run_id}.json", packed[run.run_id], replace(run, spec=public_spec(run.spec))
        if not run.evidence:
            done.warnings.append(f"{run.spec.label} has no readable predictions, so its summary supports no verdict.")
        done.counts.update([] if kept else ["new"])
        if new := done.merge(kept, run, file) if kept else run:
            write_text(file, new.to_text())
        if (predictions or file.with_suffix(".npz").exists()) and (kept or run).has_numbers_of(run):
            if arrays := packed_predictions(Store(study.results).folder(run.run_id)):
                save_arrays(file.with_suffix(".npz"), arrays, compressed=True)
            elif run.evidence:
                done.warnings.append(f"{run.spec.label} has no predictions here, so only its summary is packed.")
    if not predictions and any(out.glob("*.npz")):
        done.warnings.append(f"{out} still holds single images' scores from `--predictions`, in its .npz files.")
    return done


def _in_order_of_standing(results: Results, packed: Mapping[str, Summary | None]) -> list[Summary]:
    """A recipient goes by the times alone, so the runs that are current here must be the last that were asked for."""

    def time_of(run: Summary) -> float:
        return max(run.asked or run.ended, (packed[run.run_id] or run).asked)

    outdated = results.standing.superseded | results.standing.other_version
    runs = [run for run in results.runs if run.run_id in packed]
    latest = max((time_of(run) for run in runs if run.spec.cell_id in outdated), default=0)
    return [
        run if run.spec.cell_id in outdated or time_of(run) > latest else replace(run, asked=latest + 1e-3)
        for run in runs
    ]


def unpack(source: Path, store: Store) -> Transfer:
    """Raises `InputError`, and changes nothing, if one of the pack's files cannot be read."""
    files = [source] if source.is_file() else sorted(path for path in source.glob("*.json") if path.name[0] != ".")
    if not files:
        raise InputError(f"{source} is no pack: it holds no .json file. Give the folder that `bench pack` wrote.")
    problems, runs, archives, done = Problems(), [], {}, Transfer()
    for file in files:
        with problems.collect():
            runs.append(run := read_packed(file))
            if (archive := file.with_suffix(".npz")).exists():
                archives[run.run_id] = checked_archive(archive, run)
    problems.raise_any()
    store.survey()  # refuses a results folder of a newer format
    remove_scratch_files(store.path / "runs")
    requests = store.requests()
    for run in runs:
        folder = store.folder(run.run_id)
        if not folder.path.exists():
            folder.unpack(run)
            done.counts["new"] += 1
        elif folder.damage() or not folder.is_done():
            done.leave_alone(f"{run.spec.label} is {folder.state()} here. To take the pack's, delete {folder.path}.")
        elif folder.is_unpacked():
            if new := done.merge(folder.packed_summary(), run, folder.path):
                write_text(folder.packed_file, new.to_text())
        else:  # a run that was trained here keeps its own measures and time
            kept = load_summary(folder, requests)
            arriving = replace(kept, evaluations=run.evaluations, swept=run.swept) if kept.has_numbers_of(run) else run
            if new := done.merge(kept, arriving, folder.path):
                if new.evaluations != kept.evaluations:
                    folder.add_evaluations(*new.evaluations)
                store.note_requests({run.spec.cell_id: new.swept} if new.swept is not None else {}, is_asked=False)
        if (
            run.run_id in archives
            and folder.is_unpacked()
            and folder.is_done()
            and folder.packed_summary().has_numbers_of(run)
        ):
            write_bytes(folder.packed_predictions_file, archives[run.run_id].read_bytes())
    return done
