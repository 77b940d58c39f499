"""Joins the chosen fit of each split into the predictions, the history and the metrics of a whole run."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from drbench.core.fits import DEFAULT, SELECT, Chosen, Epoch, Rule, chosen_epoch, chosen_fits
from drbench.metrics import agreement
from drbench.results.facts import Known, facts_of, facts_of_tested
from drbench.results.folder import RunFolder, save_arrays
from drbench.training.saving import CompletedFits, FitOutput
from drbench_datasets.caches import Array
from drbench_datasets.dataset import Dataset
from drbench_datasets.protocols import Split


def predicted_images(split: Split) -> dict[str, Array]:
    """The images that a fit predicts after each epoch, by the prefix of their results."""
    return {prefix: np.array(images) for prefix, images in {"": split.test, SELECT: split.validation}.items() if images}


class JoinedSplits:
    def __init__(self, dataset: Dataset, splits: Sequence[Split], used: Sequence[Split], labels: Array) -> None:
        """The fits `used` a part of each split, and validated against `labels`.

        What counts as seen follows from the whole splits, so that runs with any fraction are tested on the same images.
        """
        self._dataset, self._splits = dataset, splits
        self._grades = {"": np.array([sample.grade for sample in dataset.samples]), SELECT: labels}
        self._parts = [predicted_images(split) for split in used]
        self._images = {prefix: np.concatenate([each[prefix] for each in self._parts]) for prefix in self._parts[0]}
        # The dataset's own order, so that a row is the same image in the runs of all seeds.
        self._orders = {prefix: images.argsort(kind="stable") for prefix, images in self._images.items()}

    def write(self, folder: RunFolder, completed: CompletedFits) -> None:
        """Write all of a finished run's files but `result.json`."""
        chosen = [completed.output(fit) for fit in chosen_fits(completed.fits).values()]
        defaults = [fit for fit in sorted(completed.fits, key=lambda fit: fit.split) if fit.trial == 0]
        versions = {"": chosen}
        if folder.spec.tune and not any(fit.divergence for fit in defaults):
            versions[DEFAULT] = [completed.output(fit) for fit in defaults]

        arrays = self._facts() | Known.of_splits(self._dataset, self._splits).arrays()
        for version, fits in versions.items():
            arrays |= {version + name: array for name, array in self._predictions(fits).items()}
        save_arrays(folder.predictions_file, arrays)
        save_arrays(folder.features_file, np.concatenate([fit.features for fit in chosen])[self._orders[""]])
        folder.write_history(self._history(chosen))
        folder.write_chosen({rule: self._chosen(versions, rule) for rule in Rule})
        completed.move_weights()

    def _facts(self) -> dict[str, Array]:
        """A column for each fact about the predicted images."""
        columns = facts_of_tested(self._dataset, self._splits)
        for prefix, order in self._orders.items():
            images = self._images[prefix][order]
            facts = {**facts_of(self._dataset, images), "truth": self._grades[prefix][images]}
            columns |= {prefix + name: values for name, values in facts.items()}
            if len(self._parts) > 1:
                sizes = [len(each[prefix]) for each in self._parts]
                columns[f"{prefix}split"] = np.arange(len(sizes), dtype=np.int16).repeat(sizes)[order]
        return columns

    def _predictions(self, fits: Sequence[FitOutput]) -> dict[str, Array]:
        names = [name for name in fits[0].predictions if all(name in fit.predictions for fit in fits)]
        arrays = {name: np.concatenate([fit.predictions[name] for fit in fits], axis=1) for name in names}
        return {
            name: array[:, self._orders[SELECT if name.startswith(SELECT) else ""]] for name, array in arrays.items()
        }

    def _history(self, fits: Sequence[FitOutput]) -> list[Epoch]:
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

    def _chosen(self, versions: Mapping[str, Sequence[FitOutput]], rule: Rule) -> Chosen:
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
            found = agreement(self._grades[prefix][images], np.concatenate(grades), self._dataset.card.num_grades)
            metrics |= {prefix + name: value for name, value in found.items()}
        return metrics


def _means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: statistics.fmean(row[name] for row in rows if name in row) for name in names}
