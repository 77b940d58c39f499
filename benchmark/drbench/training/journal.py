"""What the fit in progress writes, so that it can resume at its last saved epoch."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from drbench.fits import Epoch, chosen_epoch, selection_curves
from drbench.selection import pareto_front
from drbench.store import RunFolder, save_arrays
from drbench.training.memory import is_out_of_memory
from drbench.training.trainer import Trainer, Validation
from drbench_datasets.array_cache import Array
from drbench_datasets.files import atomic, write_bytes

logger = logging.getLogger(__name__)

_QUICK_SAVE_SECONDS = 1.0
_WORK_PER_SAVE = 10
_QUICK_FIT_SECONDS = 10.0

_SUFFIXES = {"predictions": "npz", "features": "npy", "weights": "safetensors"}


class Journal:
    def __init__(self, folder: RunFolder, trainer: Trainer, keep_weights: bool, fit: str | None = None) -> None:
        """`fit` names one of several. A run's only fit saves every epoch, and its history is the run's."""
        self.history: list[Epoch] = []
        self._folder = folder
        self._trainer = trainer
        self._fit = fit
        self._kinds = ("features", "weights") if keep_weights else ("features",)
        self._resume_file = folder.work / "resume.pt"
        self._unsaved: dict[tuple[str, int], Any] = {}
        # Training a quick fit again costs less than saving its epochs.
        self._least_pause = _QUICK_FIT_SECONDS if fit else 0
        self._next_save = time.monotonic() + self._least_pause

    def resume(self) -> None:
        """Continue after the last saved epoch, or from the start if what was saved is damaged."""
        if state := self._saved_state():
            self._trainer.grader.load_trained_state(state["model"])
            self._trainer.optimiser.load_state_dict(state["optimiser"])
            self.history = [Epoch(**row) for row in state["history"]]
            logger.info("Resuming after epoch %d", len(self.history))
        else:
            self.clear()
        self._publish()

    def record(self, epoch: Epoch, validation: Validation) -> None:
        self.history.append(epoch)
        self._unsaved["predictions", epoch.epoch] = validation.predictions
        if epoch.epoch in pareto_front(*selection_curves(self.history)):
            self._unsaved = {key: self._unsaved[key] for key in self._needed() if key in self._unsaved}
            self._unsaved["features", epoch.epoch] = validation.features
            if "weights" in self._kinds:
                state = self._trainer.grader.trained_state()
                copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}
                self._unsaved["weights", epoch.epoch] = copies
        if (started := time.monotonic()) >= self._next_save:
            self._save()
            # A GPU can train an epoch in less time than a gigabyte of state takes to write.
            took = time.monotonic() - started
            pause = _WORK_PER_SAVE * took if took > _QUICK_SAVE_SECONDS else 0
            self._next_save = time.monotonic() + max(pause, self._least_pause)

    def predictions(self) -> dict[str, Array]:
        """With a row for each epoch."""
        epochs = [self._read("predictions", row.epoch, lambda path: dict(np.load(path))) for row in self.history]
        return {name: np.stack([epoch[name] for epoch in epochs]) for name in epochs[0]}

    def chosen_features(self) -> Array:
        return self._read("features", chosen_epoch(self.history).epoch, np.load)

    def chosen_weights(self) -> bytes:
        """As a safetensors file."""
        weights = self._read("weights", chosen_epoch(self.history).epoch, Path.read_bytes)
        return weights if isinstance(weights, bytes) else save(weights)

    def clear(self) -> None:
        self._resume_file.unlink(missing_ok=True)
        self._remove_all_but(set())

    def _save(self) -> None:
        """The epochs count once the state is replaced: what they need is written before, and tidied up after."""
        for (kind, epoch), content in self._unsaved.items():
            if kind == "weights":
                write_bytes(self._file(kind, epoch), save(content))
            else:
                save_arrays(self._file(kind, epoch), content)
        self._unsaved.clear()
        needed = {self._file(*key) for key in self._needed()}
        state = {
            "fit": self._fit,
            "model": self._trainer.grader.trained_state(),
            "optimiser": self._trainer.optimiser.state_dict(),
            "history": [asdict(row) for row in self.history],
            "sizes": {path.name: path.stat().st_size for path in needed},
        }
        with atomic(self._resume_file) as scratch, scratch.open("wb") as file:
            torch.save(state, file)
        self._publish()
        self._remove_all_but(needed)

    def _saved_state(self) -> Any:
        try:
            if not self._resume_file.exists() and (self._fit or not self._folder.history()):
                return None
            state = torch.load(self._resume_file, map_location="cpu", weights_only=True)
            if state.get("fit") != self._fit:
                return None
            for name, size in state["sizes"].items():
                if (self._folder.work / name).stat().st_size != size:
                    raise ValueError(f"{name} is cut short")
            if "weights" in self._kinds and not any(name.startswith("weights") for name in state["sizes"]):
                raise ValueError("it began with --no-weights, and so lacks the weights of its epochs")
        except Exception as error:  # damage surfaces as any of a dozen errors
            if is_out_of_memory(error):
                raise
            logger.warning("Starting again, since the saved state is damaged or missing: %s", error)
            return None
        return state

    def _needed(self) -> list[tuple[str, int]]:
        """Every epoch's predictions, and the rest for the epochs that could still be chosen."""
        candidates = [(kind, epoch) for epoch in pareto_front(*selection_curves(self.history)) for kind in self._kinds]
        return [*candidates, *(("predictions", row.epoch) for row in self.history)]

    def _publish(self) -> None:
        if not self._fit:
            self._folder.write_history(self.history)

    def _read(self, kind: str, epoch: int, load: Callable[[Path], Any]) -> Any:
        return self._unsaved[kind, epoch] if (kind, epoch) in self._unsaved else load(self._file(kind, epoch))

    def _remove_all_but(self, needed: set[Path]) -> None:
        for path in self._folder.work.iterdir():
            if path.name.partition("-")[0] in _SUFFIXES and path not in needed:
                path.unlink()

    def _file(self, kind: str, epoch: int) -> Path:
        return self._folder.work / f"{kind}-{epoch}.{_SUFFIXES[kind]}"


def take_back_final_files(folder: RunFolder) -> None:
    """In format 1 a run moved its chosen epoch's files out of `work`, and may have been stopped right after."""
    for kind, final in {"features": folder.features_file, "weights": folder.weights_file}.items():
        if final.exists() and not folder.fits_file.exists() and (history := folder.history()):
            final.replace(folder.work / f"{kind}-{chosen_epoch(history).epoch}.{_SUFFIXES[kind]}")
