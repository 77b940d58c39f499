"""Trains the fits of one run in turn, with the data open once, and joins the chosen ones into its result."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from drbench.core.fits import (
    DEFAULT,
    SELECT,
    Chosen,
    Epoch,
    Fit,
    Rule,
    chosen_epoch,
    chosen_fits,
    merit,
    public_name,
    selection_curves,
)
from drbench.core.settings import Value, describe
from drbench.metrics import confusion_matrix, macro_f1_of, qwk_of
from drbench.results import migrate
from drbench.results.folder import TRAINING, RunFolder, save_arrays
from drbench.training.assembly import Assembly
from drbench.training.augmentation import StrongAugmentation
from drbench.training.backbones import Backbone
from drbench.training.caches import Feed
from drbench.training.device import Compute, Shortage, is_out_of_memory, peak_memory, recompute_activations
from drbench.training.grader import count_trained
from drbench.training.saving import CompletedFits, FitOutput, FitSaver
from drbench.training.speedups import Compiler, is_worthwhile, quicken_backward
from drbench.training.trainer import Diverged, Trainer
from drbench.training.tuning import draw_trials
from drbench_datasets.caches import Array
from drbench_datasets.dataset import Dataset
from drbench_datasets.files import remove_scratch_files, write_json
from drbench_datasets.parallel import Progress, silent
from drbench_datasets.protocols import Split, known_samples, ranges_of, seen_images
from drbench_datasets.splitting import group_numbers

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
    keep_weights: bool = True
    progress: Progress = silent
    shortage: Shortage | None = None
    augmentation: StrongAugmentation | None = None
    compiler: Compiler = field(default_factory=Compiler)

    def finish_run(self, splits: Sequence[Split]) -> None:
        """Train the fits that have not ended yet, and write the run's result."""
        folder, spec = self.folder, self.folder.spec
        migrate.take_back_final_files(folder.path, folder.history)
        remove_scratch_files(folder.path)
        completed, trials = CompletedFits(folder, self.keep_weights), draw_trials(spec.search_space, spec.tune)
        for number, split in enumerate(splits):
            for trial, drawn in trials.items():
                if not completed.has(number, trial):
                    self._fit(completed, split, number, trial, drawn)
            if number not in chosen_fits(completed.fits):
                cause = next(fit.divergence for fit in completed.fits if fit.split == number)
                completed.forget(number)  # so that the next command tries again
                raise Diverged(f"all {len(trials)} trials diverged on split {number}; in trial 0, {cause}")
        _write_result(folder, completed, self.dataset, splits)
        costs = {
            "seconds": sum(fit.seconds for fit in completed.fits),
            "trained_parameters": chosen_fits(completed.fits)[0].trained_parameters,
        }
        write_json(folder.result_file, {**costs, **peak_memory(self.compute)})
        folder.tidy()

    def _fit(self, completed: CompletedFits, split: Split, number: int, trial: int, drawn: Mapping[str, Value]) -> None:
        spec = self.folder.spec
        name = f"Split {number}, trial {trial}" if spec.fit_count > 1 else None
        if name:
            logger.info("%s: %s", name, describe(drawn) or "nothing drawn")
        trainer = self._trainer(split, drawn)
        saver = FitSaver(self.folder, trainer, self.keep_weights, name)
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
        grades = [self.dataset.samples[index].grade for index in split.train]
        counts = np.bincount(grades, minlength=self.assembly.num_grades).tolist()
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
        return Trainer(grader, self.feed, self.dataset, train, assembly.recipe, assembly.seed, self.augmentation)

    def _compiles(self, images: int) -> bool:
        job, assembly = self.folder.job(), self.assembly
        if job.compile != "auto":
            return job.compile == "on"
        # Inductor picks among its kernels by timing them, so two runs may round differently.
        return not job.deterministic and is_worthwhile(assembly.outline, assembly.recipe, images, self.compute)

    def _train(self, trainer: Trainer, saver: FitSaver, split: Split, earlier_fits: int) -> None:
        epochs, parts = self.assembly.recipe.epochs, _predicted_images(split)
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
                self._note_compiling()
            saver.record(row, validation)
            values = {**row.logged, **losses, **{public_name(key): value for key, value in row.metrics.items()}}
            logger.info("Epoch %d: %s", epoch, ", ".join(f"{name} {value:.4f}" for name, value in values.items()))
            if self.shortage and self.shortage.is_over():
                saver.save()
                raise Shortage.Over

    def _note_compiling(self) -> None:
        failure = {"compile_failure": self.compiler.failure} if self.compiler.failure else {}
        self.folder.note_environment({"compiled": self.compiler.was_used and not failure, **failure})


def _predicted_images(split: Split) -> dict[str, Array]:
    """The images that a fit predicts after each epoch, by the prefix of their results."""
    return {prefix: np.array(images) for prefix, images in {"": split.test, SELECT: split.validation}.items() if images}


def _write_result(folder: RunFolder, completed: CompletedFits, dataset: Dataset, splits: Sequence[Split]) -> None:
    """Write all of a finished run's files but `result.json`."""
    joined = _JoinedSplits(dataset, splits)
    chosen = [completed.output(fit) for fit in chosen_fits(completed.fits).values()]
    defaults = [fit for fit in sorted(completed.fits, key=lambda fit: fit.split) if fit.trial == 0]
    versions = {"": chosen}
    if folder.spec.tune and not any(fit.divergence for fit in defaults):
        versions[DEFAULT] = [completed.output(fit) for fit in defaults]

    arrays = joined.facts()
    for version, fits in versions.items():
        arrays |= {version + name: array for name, array in joined.predictions(fits).items()}
    save_arrays(folder.predictions_file, arrays)
    save_arrays(folder.features_file, np.concatenate([fit.features for fit in chosen])[joined.orders[""]])
    folder.write_history(joined.history(chosen))
    folder.write_chosen({rule: joined.chosen(versions, rule) for rule in Rule})
    completed.move_weights()


class _JoinedSplits:
    """Joins one fit of each split into the predictions, the history and the metrics of a whole run."""

    def __init__(self, dataset: Dataset, splits: Sequence[Split]) -> None:
        self._dataset, self._splits = dataset, splits
        self._grades = np.array([sample.grade for sample in dataset.samples])
        self._parts = [_predicted_images(split) for split in splits]
        self._images = {prefix: np.concatenate([each[prefix] for each in self._parts]) for prefix in self._parts[0]}
        # The dataset's own order, so that a row is the same image in the runs of all seeds.
        self.orders = {prefix: images.argsort(kind="stable") for prefix, images in self._images.items()}

    def facts(self) -> dict[str, Array]:
        """A column for each fact about the predicted images."""
        samples = self._dataset.samples
        columns: dict[str, Array] = {}
        facts = {
            "image": np.array([sample.name for sample in samples]),
            "patient": np.array([sample.patient or "" for sample in samples]),
            "truth": self._grades,
        }
        tested, ranges, groups = np.sort(self._images[""]), ranges_of(self._dataset), list[int]()
        for images in ranges.values():  # each dataset alone, so that its groups are the same in every run
            first = max(groups, default=-1) + 1
            groups += [first + each for each in group_numbers([samples[n] for n in tested.tolist() if n in images])]
        columns["group"] = np.array(groups)
        columns["seen"] = np.concatenate([seen_images(self._dataset, each) for each in self._splits])[self.orders[""]]
        known = known_samples(self._dataset, self._splits)
        columns["known_pixels"] = np.unique([sample.pixel_digest.encode() for sample in known])
        columns["known_patients"] = np.unique(np.array([sample.patient for sample in known if sample.patient], str))
        if len(ranges) > 1:
            facts["dataset"] = np.repeat(list(ranges), [len(images) for images in ranges.values()])
        for prefix, order in self.orders.items():
            columns |= {prefix + name: values[self._images[prefix][order]] for name, values in facts.items()}
            if len(self._parts) > 1:
                sizes = [len(each[prefix]) for each in self._parts]
                columns[f"{prefix}split"] = np.arange(len(sizes), dtype=np.int16).repeat(sizes)[order]
        return columns

    def predictions(self, fits: Sequence[FitOutput]) -> dict[str, Array]:
        names = [name for name in fits[0].predictions if all(name in fit.predictions for fit in fits)]
        arrays = {name: np.concatenate([fit.predictions[name] for fit in fits], axis=1) for name in names}
        return {
            name: array[:, self.orders[SELECT if name.startswith(SELECT) else ""]] for name, array in arrays.items()
        }

    def history(self, fits: Sequence[FitOutput]) -> list[Epoch]:
        """The metrics and losses of each epoch, as if all splits had stopped at it."""
        if len(fits) == 1:
            return fits[0].history
        pooled = []
        for rows in zip(*(fit.history for fit in fits), strict=True):
            losses, logged = _means([row.losses for row in rows]), _means([row.logged for row in rows])
            counts: Counter[str] = Counter()
            for row in rows:
                counts.update(row.metrics)
            metrics = {**counts, **self._metrics(fits, [row.epoch for row in rows])}
            pooled.append(
                Epoch(rows[0].epoch, losses, metrics, sum(row.seconds for row in rows), rows[-1].ended, logged)
            )
        return pooled

    def chosen(self, versions: Mapping[str, Sequence[FitOutput]], rule: Rule) -> Chosen:
        """The run's metrics, with each split at the epoch that its own validation images choose."""
        epochs = {key: [chosen_epoch(fit.history, rule).epoch for fit in fits] for key, fits in versions.items()}
        metrics = {
            version + name: value
            for version, fits in versions.items()
            for name, value in self._metrics(fits, epochs[version]).items()
        }
        return Chosen(epochs[""], metrics)

    def _metrics(self, fits: Sequence[FitOutput], epochs: Sequence[int]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for prefix, images in self._images.items():
            grades = [fit.predictions[f"{prefix}grade"][epoch - 1] for fit, epoch in zip(fits, epochs, strict=True)]
            confusion = confusion_matrix(self._grades[images], np.concatenate(grades), self._dataset.card.num_grades)
            metrics |= {f"{prefix}qwk": float(qwk_of(confusion)), f"{prefix}f1": float(macro_f1_of(confusion))}
        return metrics


def _means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: statistics.fmean(row[name] for row in rows if name in row) for name in names}
