"""Takes a study through its checks to this machine's devices or to Slurm: all of `bench run` but the printing."""

import logging
import math
import tempfile
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from drbench.core.system import no_breakpoints
from drbench.core.wording import count, ignore
from drbench.errors import InputError
from drbench.launch.devices import Slot, first_slot, gpu_numbers, make_slots, usable
from drbench.launch.launcher import Launcher, Outcome, Task
from drbench.launch.slurm import checked_options, connect
from drbench.plan.checks import Places, ReadyRun, check, warnings_for
from drbench.plan.runs import PlannedRun, plan_runs
from drbench.plan.study import Study
from drbench.results.folder import RunFolder
from drbench.results.store import Store
from drbench_datasets.dataset import leaks
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import parts_of, protocol_of

if TYPE_CHECKING:
    from drbench.launch.costs import Workload
    from drbench.tracking.tracker import Mirror

logger = logging.getLogger("drbench")

Sizes = Mapping[RunFolder, tuple[Hashable, float]]
"""Each run's kind and size. Within a kind, time is proportional to size."""

_SECONDS_BETWEEN_POLLS = 0.5
_SECONDS_BETWEEN_SYNCS = 5.0


class Observer:
    """Is told what a grid is doing. This one tells the logger `drbench`, and the command line draws instead."""

    def note(self, message: str) -> None:
        logger.info("%s", message)

    def warn(self, message: str) -> None:
        logger.warning("%s", message)

    def checking(self) -> AbstractContextManager[Progress]:
        return nullcontext(silent)

    def training(self, sizes: Sizes) -> AbstractContextManager[object]:
        return nullcontext()

    def show(self, active: Mapping[RunFolder, Slot]) -> None:
        """Hear which runs are training. A log has no place for progress bars, so this one ignores it."""

    def ended(self, outcome: Outcome) -> None:
        (self.warn if outcome.failure or outcome.folder.diverged_fits() else self.note)(str(outcome))


class Runner:
    """Carries out one study: as a dry run, in a debugger, on this machine's devices, or on Slurm."""

    def __init__(self, study: Study, observer: Observer, command: str = "") -> None:
        """The runs record the `command` that asked for them."""
        self.study = study
        self.places = Places.of(study)
        self._observer, self._note, self._warn = observer, observer.note, observer.warn
        self._command = command or study.run_command()

    @no_breakpoints()
    def preview(self) -> dict[PlannedRun, dict[str, Any]]:
        """A record for each run of a dry run. Its `run_id` and `finished` are None without its data and weights."""
        planned, records = self._plan(), {}
        if self.study.executor == "slurm":
            checked_options(self.study)
        gpu_numbers(self.study.devices)  # their number is not checked, since the plan may be for another machine
        ready = self._previewed = check(planned, self.places, self.study, is_dry=True)
        for run in planned:
            variant, folder = run.variant, ready[run].folder if run in ready else None
            records[run] = {
                "method": variant.name,
                "backbone": variant.backbone.name,
                "dataset": run.dataset,
                "seed": run.seed,
                "settings": variant.settings,
                **({"others": list(run.others)} if run.others else {}),
                "run_id": folder and folder.run_id,
                "finished": folder and folder.is_done() and not folder.damage(),
            }
        return records

    @no_breakpoints()
    def forecast(self, runs: list[PlannedRun]) -> tuple[Slot, str]:
        """For runs of the preview: a slot that they would get, and a sentence on their time.

        The plan may be for another machine, so this one's faults only leave the time unknown.
        """
        from drbench.launch.costs import Workload, default_slots
        from drbench.launch.timing import grid_seconds

        slots = [first_slot("cpu" if self.study.devices == "cpu" else "auto", ignore)]
        try:
            if self.study.executor == "slurm":
                raise InputError("Give --dry-run on one of the cluster's nodes, without --executor.")
            working = [slot for slot in usable(self._slots_for(runs), self._warn) if not slot.found.problem]
            slots = default_slots(working, runs, self.study.jobs_per_device)
            known, plans = {run: self._previewed[run] for run in runs if run in self._previewed}, Workload([])
            cached = {run for run, ready in known.items() if not plans.caches_on(ready, slots[0]).to_write()}
            seconds = grid_seconds(runs, cached, self.places.root, slots)
        except Exception as error:  # such as a full GPU, or a plugin that refuses random features
            return slots[0], f"Time: unknown. {error}"
        where = ", ".join(dict.fromkeys(slot.name for slot in slots))
        length = count(math.ceil(seconds / 60), "minute") if seconds < 7200 else count(round(seconds / 3600), "hour")
        return slots[0], f"Time: about {length} on this machine's {where}, {len(slots)} at a time."

    def debug(self) -> str:
        """Train the grid's first run in this process, and keep nothing. A plugin's errors pass as they are."""
        from drbench.training.run import train

        slot = first_slot(self.study.devices, self._warn, "--devices")
        first, *others = self._plan()
        if others:
            self._note(f"--debug trains only the first of these {len(others) + 1:,} runs.")
        with tempfile.TemporaryDirectory(prefix="drbench-debug-") as scratch:
            places, study = replace(self.places, store=Store(Path(scratch))), replace(self.study, no_weights=True)
            # Building the model first would stop at a breakpoint with made-up features, and hide a traceback.
            run = check([first], places, study, builds_models=False)[first]
            run.enqueue()
            run.folder.work.mkdir()
            train(run.folder, slot.own_device)
            return str(Outcome(run.folder))

    @no_breakpoints()
    def run(self) -> list[RunFolder]:
        """Train the grid here until every run has finished or failed, or submit it to Slurm and return at once."""
        runs = self._submit() if self.study.executor == "slurm" else self._train()
        return [run.folder for run in runs]

    def _plan(self) -> list[PlannedRun]:
        return plan_runs(self.study, self.places.root, self._note, self._warn)

    def _slots_for(self, runs: list[PlannedRun]) -> list[Slot]:
        is_frozen = all(run.variant.recipe.trainable_blocks == "none" for run in runs)
        return make_slots(self.study.devices, self.study.jobs_per_device, frozen=is_frozen, warn=self._warn)

    def _train(self) -> list[ReadyRun]:
        slots = self._slots_for(planned := self._plan())
        runs, pending = self._check(planned)
        slots = usable(slots, self._warn) if pending else slots
        self._announce(runs, pending, ", ".join(dict.fromkeys(slot.name for slot in slots if not slot.found.problem)))
        mirror = self._mirror()
        if pending:
            from drbench.launch.costs import Workload, default_slots  # a finished grid need not wait for timm

            workload, slots = Workload(pending), default_slots(slots, pending, self.study.jobs_per_device)
            self._announce_caches(workload, slots)
            for run in pending:
                run.enqueue()
        self._note_requests(runs)
        if pending:
            sizes = {run.folder: (run.variant, workload.costs[run.folder]) for run in pending}
            with self._observer.training(sizes):
                execute(workload.tasks(), slots, self._observer, mirror.sync)
        mirror.sync(asked={run.folder.run_id for run in runs})
        return runs

    def _submit(self) -> list[ReadyRun]:
        from drbench.launch.costs import Workload
        from drbench.launch.slurm_jobs import submit

        cluster = connect(self.study)
        runs, pending = self._check(self._plan())
        self._announce(runs, pending, f"Slurm, on {'CPUs' if cluster.slot.gpu is None else 'GPUs'}")
        workload = Workload(pending)
        self._announce_caches(workload, [cluster.slot])  # their sizes, since only the node knows their keys
        submitted, job_ids = submit(workload, cluster, self.places.store)
        self._note_requests(runs)
        if waiting := len(pending) - submitted:
            self._note(f"{count(waiting, 'run')} in the queue already.")
        if submitted:
            self._note(
                f"Submitted {count(submitted, 'run')} as job {', '.join(job_ids[1:])}, after the caches in job "
                f"{job_ids[0]}. `scancel {' '.join(job_ids)}` stops them."
            )
        if not pending:  # jobs never write to MLflow, so repeating the command does it for them
            self._mirror().sync(asked={run.folder.run_id for run in runs})
        self._note("You can log out. `bench status` shows the progress, and `bench report` what has finished.")
        return runs

    def _mirror(self) -> "Mirror":
        from drbench.tracking.tracker import Mirror  # importing MLflow takes seconds, and a dry run does without

        return Mirror(self.places.store, self._warn)

    def _check(self, planned: list[PlannedRun]) -> tuple[list[ReadyRun], list[ReadyRun]]:
        """Check the planned runs, and return all of them and the unfinished ones."""
        with self._observer.checking() as progress:
            ready = check(planned, self.places, self.study, command=self._command, progress=progress, note=self._note)
        runs = list({run.spec.run_id: run for run in ready.values()}.values())  # two files may hold the same weights
        datasets = {} if protocol_of(self.study.protocol).has_folds else {run.spec.dataset: run.dataset for run in runs}
        if leaking := [f"{name} ({found})" for name, each in datasets.items() if (found := leaks(parts_of(each)[0]))]:
            overlap = f"The given splits overlap in {', '.join(leaking)}."
            self._warn(f"{overlap} Such test images are not scored; `bench data audit` lists them.")
        for run in runs:
            if damage := run.folder.damage():
                aside, cause = self.places.store.set_aside(run.folder), damage.split(". ")[0]
                self._warn(f"{run.spec.label} is trained again, and what it had is in {aside}: {cause}.")
        pending = [run for run in runs if not run.folder.is_done()]
        begun = (run.folder for run in pending if run.folder.work.exists() and run.folder.job_file.exists())
        if not self.study.no_weights and (bare := sum(not folder.job().keep_weights for folder in begun)):
            self._warn(f"{count(bare, 'run')} began with --no-weights, and must start again to have weights.")
        return runs, pending

    def _announce(self, runs: list[ReadyRun], pending: list[ReadyRun], where: str) -> None:
        for warning in warnings_for(pending):
            self._warn(warning)
        todo = f"{len(pending):,} to train on {where}" if pending else "nothing to train"
        self._note(f"{count(len(runs), 'run')}: {len(runs) - len(pending):,} finished earlier, {todo}.")

    def _announce_caches(self, workload: "Workload", slots: list[Slot]) -> None:
        for array in workload.caches_to_write(slots, self.places.cache):
            self._note(f"Caching {array.title} will take {decimal(array.nbytes)} in {array.folder.parent}.")

    def _note_requests(self, runs: list[ReadyRun]) -> None:
        from drbench.results.summarising import note_corrections

        for run in runs:
            run.folder.tidy()  # a worker may have been killed between finishing and tidying up
        self.places.store.note_requests({run.spec.cell_id: run.variant.swept for run in runs})
        datasets = {part.card.name: part for run in runs for part in parts_of(run.dataset)}
        if changed := note_corrections(self.places.store, datasets):
            self._note(f"The report will use the datasets' corrected cards for {count(changed, 'finished run')}.")


def execute(
    tasks: Sequence[Task], slots: Sequence[Slot], observer: Observer, sync: Callable[[list[RunFolder]], None]
) -> None:
    """Train on this machine, while two more threads tell the observer, and `sync` the folders that have changed."""
    launcher, over = Launcher(slots, warn=observer.warn), threading.Event()
    touched: set[RunFolder] = set()

    def keep_showing() -> None:
        while not over.wait(_SECONDS_BETWEEN_POLLS):
            observer.show(launcher.active())

    def keep_syncing() -> None:
        while not over.is_set():
            ended = [touched.pop() for _ in range(len(touched))]
            sync([*ended, *launcher.active()])
            over.wait(_SECONDS_BETWEEN_SYNCS)

    threads = [threading.Thread(target=job, daemon=True) for job in (keep_showing, keep_syncing)]
    for thread in threads:
        thread.start()
    try:
        for outcome in launcher.run(tasks):
            touched.add(outcome.folder)
            observer.ended(outcome)
    finally:
        launcher.stop()
        over.set()
    for thread in threads:
        thread.join()
