"""Trains the fits of one run in turn, with the data open once."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from drbench.core.fits import Epoch, Fit, chosen_epoch, chosen_fits, merit, public_name, selection_curves
from drbench.core.settings import Value, describe
from drbench.results import migrate
from drbench.results.folder import TRAINING, RunFolder
from drbench.training.assembly import Assembly
from drbench.training.backbones import Backbone
from drbench.training.caches import Feed, Indices
from drbench.training.device import Compute, Shortage, is_out_of_memory, peak_memory
from drbench.training.draws import StrongAugmentation, noisy_grades, with_fraction
from drbench.training.grader import count_trained
from drbench.training.joining import JoinedSplits, predicted_images
from drbench.training.saving import CompletedFits, FitSaver
from drbench.training.speedups import Compiler, is_worthwhile, quicken_backward, recompute_activations
from drbench.training.trainer import Diverged, Trainer
from drbench.training.tuning import draw_trials
from drbench_datasets.dataset import Dataset
from drbench_datasets.files import remove_scratch_files, write_json
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import Split

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitter:
    """Trains a run's fits, one for each split and trial, on data that is open already."""

    folder: RunFolder
    assembly: Assembly
    compute: Compute
    backbone: Backbone
    """The backbone as it is before any training."""
    dataset: Dataset
    feed: Feed
    progress: Progress = silent
    shortage: Shortage | None = None
    augmentation: StrongAugmentation | None = None
    compiler: Compiler = field(default_factory=Compiler)

    def finish_run(self, splits: Sequence[Split]) -> None:
        """Train the fits that have not ended yet, and write the run's result."""
        folder, spec = self.folder, self.folder.spec
        migrate.take_back_final_files(folder.path, folder.history)
        remove_scratch_files(folder.path)
        completed, trials = CompletedFits(folder, folder.job().keep_weights), draw_trials(spec.search_space, spec.tune)
        used = [with_fraction(split, self.dataset, spec.recipe.train_fraction, spec.seed) for split in splits]
        for number, split in enumerate(used):
            for trial, drawn in trials.items():
                if not completed.has(number, trial):
                    self._fit(completed, split, number, trial, drawn)
            if number not in chosen_fits(completed.fits):
                cause = next(fit.divergence for fit in completed.fits if fit.split == number)
                completed.forget(number)  # so that the next command tries again
                raise Diverged(f"all {len(trials)} trials diverged on split {number}; in trial 0, {cause}")
        JoinedSplits(self.dataset, splits, used, self._grades).write(folder, completed)
        costs = {
            "seconds": sum(fit.seconds for fit in completed.fits),
            "trained_parameters": chosen_fits(completed.fits)[0].trained_parameters,
        }
        write_json(folder.result_file, {**costs, **peak_memory(self.compute)})
        folder.tidy()

    @cached_property
    def _grades(self) -> Indices:
        return noisy_grades(self.dataset, self.assembly.recipe.label_noise, self.assembly.seed)

    def _fit(self, completed: CompletedFits, split: Split, number: int, trial: int, drawn: Mapping[str, Value]) -> None:
        spec = self.folder.spec
        name = f"Split {number}, trial {trial}" if spec.fit_count > 1 else None
        if name:
            logger.info("%s: %s", name, describe(drawn) or "default settings")
        trainer = self._trainer(split, drawn)
        saver = FitSaver(self.folder, trainer, completed.keep_weights, name)
        saver.resume()
        score, divergence = None, ""
        try:
            with saver:
                self._train(trainer, saver, split, earlier_fits=number * max(spec.tune, 1) + trial)
            kappas, f1s = selection_curves([chosen_epoch(saver.history)])
            score = float(merit(kappas[0], f1s[0]))
        except Diverged as error:
            if not spec.tune:
                raise
            logger.warning("%s diverged: %s", name, error)
            divergence = str(error)
        seconds = sum(epoch.seconds for epoch in saver.history)
        size, counts = count_trained(trainer.grader), list(trainer.grader.method.task.grade_counts)
        completed.add(Fit(number, trial, dict(drawn), score, seconds, size, divergence, counts), saver)

    def _trainer(self, split: Split, drawn: Mapping[str, Value]) -> Trainer:
        counts = np.bincount(self._grades[split.train], minlength=self.assembly.num_grades).tolist()
        folder, assembly, fits = self.folder, self.assembly.for_trial(drawn, counts), self.folder.spec.fit_count
        grader = assembly.grader(self.backbone.twin() if fits > 1 else self.backbone, self.compute)
        quicken_backward(grader.backbone, self.compute)
        if self.shortage:
            recompute_activations(grader.backbone)
        elif self._compiles(fits * len(split.train)):
            self.compiler.attach(grader.backbone, assembly.recipe.batch_size)
        folder.note_environment(
            {"trained_parameters": count_trained(grader), "activation_checkpointing": self.shortage is not None}
        )
        train = np.array(split.train)
        recipe, seed = assembly.recipe, assembly.seed
        return Trainer(grader, self.feed, self.dataset, train, recipe, seed, self.augmentation, self._grades)

    def _compiles(self, images: int) -> bool:
        job, assembly = self.folder.job(), self.assembly
        if job.compile != "auto":
            return job.compile == "on"
        # Inductor picks among its kernels by timing them, so two runs may round differently.
        return not job.deterministic and is_worthwhile(assembly.outline, assembly.recipe, images, self.compute)

    def _train(self, trainer: Trainer, saver: FitSaver, split: Split, earlier_fits: int) -> None:
        epochs, parts = trainer.epochs, predicted_images(split)
        steps, fits = epochs * trainer.steps_per_epoch, self.folder.spec.fit_count

        def show_step() -> None:
            self.progress(TRAINING, earlier_fits * steps + trainer.optimiser.steps, fits * steps)

        show_step()
        first = len(saver.history) + 1
        for epoch in range(first, epochs + 1):
            started = time.perf_counter()
            try:
                losses = trainer.train_epoch(epoch, show_step)
                validation = trainer.validate(parts)
            except Exception as error:  # some operations refuse what is not finite, before the trainer can see it
                if isinstance(error, Diverged) or is_out_of_memory(error) or trainer.grader.is_finite():
                    raise
                raise Diverged(f"the weights are no longer finite in epoch {epoch}; try a lower lr") from error
            seconds = time.perf_counter() - started
            row = Epoch(epoch, losses, validation.metrics, seconds, time.time(), trainer.take_logged())
            if epoch == first:
                self.folder.note_environment(self.compiler.outcome())
            saver.record(row, validation)
            values = {**row.logged, **losses, **{public_name(key): value for key, value in row.metrics.items()}}
            logger.info("Epoch %d: %s", epoch, ", ".join(f"{name} {value:.4f}" for name, value in values.items()))
            if self.shortage and self.shortage.is_over():
                saver.save()
                raise Shortage.Over
