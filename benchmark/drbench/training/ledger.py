"""The fits of a run that have ended, and what is kept of them until the run is finished."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

from drbench.errors import InputError
from drbench.fits import Epoch, Fit, chosen_fits
from drbench.store import RunFolder, save_arrays
from drbench.training.journal import Journal
from drbench.training.memory import is_out_of_memory
from drbench_datasets.array_cache import Array
from drbench_datasets.files import remove_scratch_files, write_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kept:
    history: list[Epoch]
    predictions: Mapping[str, Array]
    """With a row for each epoch."""
    features: Array


class Ledger:
    """A fit counts once `fits.json` lists it. Its files are written before that, and its losers' removed after."""

    def __init__(self, folder: RunFolder, keep_weights: bool) -> None:
        self._folder = folder
        self._keep_weights = keep_weights
        self._place = folder.work / "fits"
        for place in (folder.work, self._place):
            remove_scratch_files(place)
        try:
            self.fits = folder.fits()
        except InputError:
            logger.warning("Starting again, since %s is damaged", folder.fits_file)
            self.fits = []
        for split in {fit.split for fit in self.fits}:
            if not self._is_whole(split):
                self.forget(split)

    def has(self, split: int, trial: int) -> bool:
        return any((fit.split, fit.trial) == (split, trial) for fit in self.fits)

    def add(self, fit: Fit, journal: Journal) -> None:
        beaten = chosen_fits(self.fits).get(fit.split)
        self.fits.append(fit)
        wins = chosen_fits(self.fits).get(fit.split) is fit
        if fit in self._worth_keeping(fit.split):
            history = np.array(json.dumps([vars(epoch) for epoch in journal.history]))
            arrays = {**journal.predictions(), "history": history, "features": journal.chosen_features()}
            save_arrays(self._file(fit, "npz"), arrays)
        if wins and self._keep_weights:
            write_bytes(self._file(fit, "safetensors"), journal.chosen_weights())
        self._folder.write_fits(self.fits)
        journal.clear()
        if wins and beaten:
            self._file(beaten, "safetensors").unlink(missing_ok=True)
            if beaten.trial:
                self._file(beaten, "npz").unlink()

    def forget(self, split: int) -> None:
        self.fits = [fit for fit in self.fits if fit.split != split]
        self._folder.write_fits(self.fits)

    def kept(self, fit: Fit) -> Kept:
        """Of a split's chosen trial, or of its trial 0."""
        with np.load(self._file(fit, "npz")) as stored:
            arrays = dict(stored)
        history, features = json.loads(arrays.pop("history").item()), arrays.pop("features")
        return Kept([Epoch(**row) for row in history], arrays, features)

    def move_weights(self) -> None:
        """To where a finished run has them."""
        for split, fit in chosen_fits(self.fits).items():
            weights = self._file(fit, "safetensors")
            if not self._keep_weights:
                self._folder.weights_files[split].unlink(missing_ok=True)
            elif weights.exists():  # absent if an interrupted finish has moved it already
                weights.replace(self._folder.weights_files[split])

    def _worth_keeping(self, split: int) -> list[Fit]:
        chosen = chosen_fits(self.fits).get(split)
        fits = (fit for fit in self.fits if fit.split == split and not fit.divergence)
        return [fit for fit in fits if fit is chosen or fit.trial == 0]

    def _is_whole(self, split: int) -> bool:
        try:
            for fit in self._worth_keeping(split):
                self.kept(fit)
            if self._keep_weights and (chosen := chosen_fits(self.fits).get(split)):
                weights = self._file(chosen, "safetensors")
                safe_open(weights if weights.exists() else self._folder.weights_files[split], "numpy")
        except Exception as error:  # damage surfaces as any of a dozen errors
            if is_out_of_memory(error):
                raise
            logger.warning("Training split %d again, since its files are damaged or missing: %s", split, error)
            return False
        return True

    def _file(self, fit: Fit, suffix: str) -> Path:
        return self._place / f"{fit.split}-{fit.trial}.{suffix}"
