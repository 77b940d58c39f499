"""Takes a request through its checks to this machine's devices or to Slurm: all of `bench run` but the printing."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from rich.filesize import decimal

from drbench.errors import InputError
from drbench.schedule.cautions import cautions
from drbench.schedule.corrections import refresh_fundus, refresh_patients
from drbench.schedule.devices import Slot, frozen_slots, make_slots
from drbench.schedule.gpus import first_slot, usable, warn_of_unseen_gpus
from drbench.schedule.grid import Grid, Request, expand
from drbench.schedule.preflight import Places, ReadyRun, check, known_ids
from drbench.schedule.remaining import Remaining
from drbench.schedule.slurm.cluster import Cluster, SlurmRequest, connect
from drbench.training.breakpoints import no_breakpoints
from drbench.wording import count
from drbench_datasets.audit import leaks
from drbench_datasets.domains import parts_of
from drbench_datasets.parallel import Progress

if TYPE_CHECKING:
    from drbench.schedule.execution import Display
    from drbench.training.caches import Caches


class Observer(Protocol):
    """Whoever is told what is happening."""

    def note(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def checking(self) -> AbstractContextManager[Progress]: ...

    def training(self, remaining: Remaining) -> "AbstractContextManager[Display]": ...


@dataclass(frozen=True)
class Runner:
    places: Places
    observer: Observer
    keep_weights: bool = True
    command: str = ""
    """As the runs record it."""
    compile: str = "auto"
    deterministic: bool = False

    def __post_init__(self) -> None:
        if self.compile not in ("auto", "on", "off"):
            raise InputError(f"--compile takes auto, on or off, not {self.compile!r}.")
        if self.compile == "on" and self.deterministic:
            raise InputError(
                "--deterministic cannot go with --compile on, which picks kernels by timing them. Leave one out."
            )

    @no_breakpoints()
    def plan(self, request: Request) -> Grid:
        return self._expand(request)

    def preview(self, grid: Grid) -> list[dict[str, Any]]:
        """A record for each run. Its `run_id` and `finished` are None without its data and weights."""
        ids, store = known_ids(grid.runs, self.places), self.places.store
        folders = (run_id and store.folder(run_id) for run_id in ids)
        finished = [folder.is_done() and not folder.damage() if folder else None for folder in folders]
        return [
            {**run.record, "run_id": run_id, "finished": is_finished}
            for run, run_id, is_finished in zip(grid.runs, ids, finished, strict=True)
        ]

    def debug(self, request: Request, devices: str) -> str:
        """Train the grid's first run in this process, and keep nothing. Returns its result in a line."""
        from drbench.schedule.debugging import debug_run

        first, *others = self._expand(request).runs
        if others:
            self.observer.note(f"--debug trains only the first of these {len(others) + 1:,} runs.")
        slot = first_slot(devices, self.observer.warn, "--devices")
        return debug_run(first, self.places, slot, self.compile, self.deterministic)

    @no_breakpoints()
    def run(
        self,
        request: Request,
        devices: str = "auto",
        jobs_per_device: int | None = None,
        slurm: SlurmRequest | None = None,
    ) -> list[ReadyRun]:
        """Here it returns when every run has finished or failed, and on Slurm when they are submitted."""
        if slurm is None:
            grid = self.plan(request)
            is_frozen = all(run.variant.recipe.trainable_blocks == "none" for run in grid.runs)
            slots = frozen_slots(devices, jobs_per_device) if is_frozen else make_slots(devices, jobs_per_device or 1)
            warn_of_unseen_gpus(devices, slots[0], self.observer.warn)
            return self.train(grid, slots)
        cluster = connect(slurm, devices, self.places.store.path)
        return self.submit(self.plan(request), cluster)

    def train(self, grid: Grid, slots: list[Slot]) -> list[ReadyRun]:
        from drbench.schedule.execution import Mirror, execute

        store = self.places.store
        runs, pending = self._check(grid)
        slots = usable(slots, self.observer.warn) if pending else slots
        self._announce(runs, pending, ", ".join(dict.fromkeys(slot.name for slot in slots)))
        if not pending:
            self._note_requested(runs)
            Mirror(store, self.observer.warn).sync()
            return runs
        from drbench.schedule.workload import Workload  # imports timm, which a finished grid need not wait for

        workload = Workload(pending)
        self._announce_caches(workload.caches_on(run, slot) for run in pending for slot in set(slots))
        for run in pending:
            run.enqueue()
        self._note_requested(runs)
        sizes = {run.folder: (run.variant, workload.costs[run.folder]) for run in pending}
        with self.observer.training(Remaining(sizes, len(slots))) as display:
            execute(workload.tasks(), slots, store, display)
        return runs

    def submit(self, grid: Grid, cluster: Cluster) -> list[ReadyRun]:
        from drbench.schedule.slurm.submission import expected_caches, submit
        from drbench.schedule.workload import Workload

        runs, pending = self._check(grid)
        self._announce(runs, pending, f"Slurm, on {'GPUs' if cluster.uses_gpus else 'CPUs'}")
        workload, note = Workload(pending), self.observer.note
        self._announce_caches(expected_caches(workload, run, cluster) for run in pending)
        submission = submit(workload, cluster, self.places.store)
        self._note_requested(runs)
        if waiting := len(pending) - submission.runs:
            note(f"{count(waiting, 'run')} in the queue already.")
        if submission.runs:
            first, *arrays = submission.job_ids
            note(
                f"Submitted {count(submission.runs, 'run')} as job {', '.join(arrays)}, after the caches in job "
                f"{first}. `scancel {' '.join(submission.job_ids)}` stops them."
            )
        note("You can log out. `bench status` shows the progress, and `bench report` what has finished.")
        return runs

    def _expand(self, request: Request) -> Grid:
        grid = expand(request, self.places.root, self.observer.note)
        for warning in grid.warnings:
            self.observer.warn(warning)
        return grid

    def _check(self, grid: Grid) -> tuple[list[ReadyRun], list[ReadyRun]]:
        """All runs, and the unfinished ones."""
        with self.observer.checking() as progress:
            runs = check(
                grid.runs,
                self.places,
                keep_weights=self.keep_weights,
                compile=self.compile,
                deterministic=self.deterministic,
                command=self.command,
                progress=progress,
                note=self.observer.note,
            )
        split = {run.spec.dataset: run.dataset for run in runs if run.spec.protocol != "cv"}  # folds have no leaks
        datasets = {name: parts_of(dataset)[0] for name, dataset in split.items()}
        if leaking := [f"{name} ({found})" for name, dataset in datasets.items() if (found := leaks(dataset))]:
            self.observer.warn(f"Leaks in {', '.join(leaking)}. `bench data audit` lists them.")
        for run in runs:
            if damage := run.folder.damage():
                aside = self.places.store.set_aside(run.folder)
                self.observer.warn(
                    f"{run.spec.label} is trained again, and what it had is in {aside}: {damage.split('. ')[0]}."
                )
        pending = [run for run in runs if not run.folder.is_done()]
        begun = (run.folder for run in pending if run.folder.work.exists() and run.folder.job_file.exists())
        if self.keep_weights and (bare := sum(not folder.job().keep_weights for folder in begun)):
            self.observer.warn(f"{count(bare, 'run')} began with --no-weights, and must start again to have weights.")
        return runs, pending

    def _announce(self, runs: list[ReadyRun], pending: list[ReadyRun], where: str) -> None:
        for warning in cautions(pending):
            self.observer.warn(warning)
        todo = f"{len(pending):,} to train on {where}" if pending else "nothing to train"
        self.observer.note(f"{count(len(runs), 'run')}: {len(runs) - len(pending):,} finished earlier, {todo}.")

    def _announce_caches(self, plans: "Iterable[Caches]") -> None:
        from drbench.schedule.disk import caches_to_write

        for array in caches_to_write(plans, self.places.cache):
            self.observer.note(f"Caching {array.title} will take {decimal(array.nbytes)} in {array.folder.parent}.")

    def _note_requested(self, runs: list[ReadyRun]) -> None:
        for run in runs:
            run.folder.note_swept(run.variant.swept)
            refresh_fundus(run.folder, run.spec.description.fundus)
            run.folder.tidy()  # a worker may have been killed between finishing and tidying up
        self.places.store.note_requested(run.spec.cell_id for run in runs)
        if refreshed := refresh_patients((parts_of(run.dataset)[0] for run in runs), self.places.store):
            self.observer.note(f"Updated which images belong together in {count(refreshed, 'finished run')}.")
