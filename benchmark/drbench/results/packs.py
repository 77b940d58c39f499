"""A pack is a folder with each finished run's summary in a file: small, and fit for git and for blind review."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from drbench.core.fits import PACKED_READINGS, Reading, Rule
from drbench.errors import InputError, Problems
from drbench.plan.study import Study
from drbench.results.archives import Packed, packed_files, read_packed, with_predictions
from drbench.results.folder import save_arrays
from drbench.results.loading import load_summary
from drbench.results.reading import Results, read_results
from drbench.results.store import Store
from drbench.results.summary import Summary, public_spec
from drbench_datasets.files import remove_scratch_files, write_text


@dataclass(frozen=True)
class Transfer:
    counts: Counter[str] = field(default_factory=Counter)
    """Runs by what became of them: new, updated, there already, or left alone."""
    warnings: list[str] = field(default_factory=list)

    def leave_alone(self, reason: str) -> None:
        self.counts["left alone"] += 1
        self.warnings.append(reason)

    def merge(self, kept: Summary, run: Summary, place: Path, *, is_update: bool = False) -> Summary | None:
        """Count a run that `place` holds already. Returns what must be stored there instead, if anything."""
        if not kept.has_numbers_of(run):
            ours, theirs = (f"QWK {each.metrics['qwk']:.4f}, F1 {each.metrics['f1']:.4f}" for each in (kept, run))
            self.leave_alone(
                f"{run.spec.label} ({run.run_id}) has other numbers in {place}: {ours}, and not {theirs}. "
                "That one is kept."
            )
            return None
        merged = kept.merged_with(run)
        is_new = is_update or merged.to_text() != kept.merged_with(kept).to_text()
        self.counts["updated" if is_new else "there already"] += 1
        return merged if is_new else None


def pack(study: Study, out: Path, *, predictions: bool = False) -> Transfer:
    """With `predictions`, each run's scores for single images go into an archive with its summary."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder with --out.")
    results = read_results(study, PACKED_READINGS)
    done = Transfer(warnings=[*results.warnings])
    remove_scratch_files(out)
    packed: dict[str, Packed | None] = {}
    for run in results.runs:
        try:
            packed[run.run_id] = read_packed(files[-1]) if (files := packed_files(out, run.run_id)) else None
        except InputError as error:
            done.leave_alone(f"{error} Or delete it, and pack again.")
    for run in _in_order_of_standing(results, packed):
        kept, new = packed[run.run_id], Packed(_anonymous(run), {})
        if not run.evidence:
            done.warnings.append(f"{run.spec.label} has no readable predictions, so its summary supports no verdict.")
        elif predictions or (kept and kept.arrays):
            new = with_predictions(new.run, Store(study.results).folder(run.run_id))
            if not (new.arrays or (kept and kept.arrays)):
                done.warnings.append(f"{run.spec.label} has no predictions here, so only its summary is packed.")
        if not kept:
            done.counts["new"] += 1
            new.write(out)
        elif merged := done.merge(kept.run, new.run, out, is_update=bool(new.arrays and not kept.arrays)):
            Packed(merged, new.arrays or kept.arrays).write(out)
    if not predictions and any(out.glob("*.xz")):
        done.warnings.append(f"{out} still holds single images' scores from `--predictions`, in its .xz files.")
    return done


def _anonymous(run: Summary) -> Summary:
    """Without drbench's own commit either, which is the author's if she works in a fork."""
    environment = {key: value for key, value in run.environment.items() if not key.endswith("git_commit")}
    return replace(run, spec=public_spec(run.spec), environment=environment)


def _in_order_of_standing(results: Results, packed: Mapping[str, Packed | None]) -> list[Summary]:
    """A recipient goes by the times alone, so the runs that are current here must be the last that were asked for."""

    def time_of(run: Summary) -> float:
        return max(run.asked or run.ended, kept.run.asked if (kept := packed[run.run_id]) else 0)

    outdated = results.standing.superseded | results.standing.other_version
    runs = [run for run in results.runs if run.run_id in packed]
    latest = max((time_of(run) for run in runs if run.spec.cell_id in outdated), default=0)
    return [
        run if run.spec.cell_id in outdated or time_of(run) > latest else replace(run, asked=latest + 1e-3)
        for run in runs
    ]


def unpack(source: Path, store: Store) -> Transfer:
    """Raises `InputError`, and changes nothing, if one of the pack's files cannot be read."""
    if not (files := [source] if source.is_file() else packed_files(source)):
        raise InputError(f"{source} is no pack: it holds no .json file. Give the folder that `bench pack` wrote.")
    problems, runs, done = Problems(), [], Transfer()
    for file in files:
        with problems.collect():
            runs.append(read_packed(file, [Reading(Rule.LAST)]))  # which tries any predictions
    problems.raise_any()
    store.survey()  # refuses a results folder of a newer format
    remove_scratch_files(store.path / "runs")
    requests = store.requests()
    for run, arrays in runs:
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
        if arrays and folder.is_unpacked() and folder.is_done() and folder.packed_summary().has_numbers_of(run):
            save_arrays(folder.packed_predictions_file, arrays)
    return done
