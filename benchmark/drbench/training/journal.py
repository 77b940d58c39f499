"""What a run writes as it goes, so that it can resume, and what it keeps at the end."""

import io
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from drbench.selection import pareto_front
from drbench.store import Epoch, RunFolder, chosen_epoch, selection_curves
from drbench.training.memory import is_out_of_memory
from drbench.training.trainer import Trainer, Validation
from drbench_datasets.array_cache import Array
from drbench_datasets.files import atomic, remove_scratch_files, write_bytes, write_json

logger = logging.getLogger(__name__)

_QUICK_SAVE_SECONDS = 1.0
_WORK_PER_SAVE = 10


class Journal:
    def __init__(self, folder: RunFolder, trainer: Trainer, keep_weights: bool) -> None:
        self.history: list[Epoch] = []
        self._folder = folder
        self._trainer = trainer
        self._keep_weights = keep_weights
        self._resume_file = folder.work / "resume.pt"
        self._final_files = {"features": folder.features_file, "weights": folder.weights_file}
        self._next_save = 0.0

    def resume(self) -> None:
        """Continue after the last saved epoch, or from the start if what was saved is damaged."""
        remove_scratch_files(self._folder.work)
        if state := self._saved_state():
            self._trainer.grader.load_trained_state(state["model"])
            self._trainer.optimiser.load_state_dict(state["optimiser"])
            self.history = [Epoch(**row) for row in state["history"]]
            logger.info("Resuming after epoch %d", len(self.history))
        else:
            for path in self._final_files.values():
                path.unlink(missing_ok=True)
        self._folder.write_history(self.history)

    def record(self, epoch: Epoch, validation: Validation) -> None:
        self.history.append(epoch)
        _save_arrays(self._file("predictions", epoch.epoch), np.savez, **validation.predictions)
        if epoch.epoch in pareto_front(*selection_curves(self.history)):
            _save_arrays(self._file("features", epoch.epoch), np.save, validation.features)
            if self._keep_weights:
                state = self._trainer.grader.trained_state()
                copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}
                write_bytes(self._file("weights", epoch.epoch), save(copies))
        if time.monotonic() >= self._next_save or self._trainer.optimiser.is_finished:
            started = time.monotonic()
            self._save_state()
            # A GPU can train an epoch in less time than a gigabyte of state takes to write.
            took = time.monotonic() - started
            self._next_save = time.monotonic() + _WORK_PER_SAVE * took * (took > _QUICK_SAVE_SECONDS)

    def finish(self, images: Mapping[str, Array], costs: Mapping[str, float]) -> None:
        """`images` holds a column for each fact about the validation images."""
        folder, chosen = self._folder, chosen_epoch(self.history).epoch
        epochs = [dict(np.load(self._file("predictions", row.epoch))) for row in self.history]
        stacked = {name: np.stack([epoch[name] for epoch in epochs]) for name in epochs[0]}
        _save_arrays(folder.predictions_file, np.savez, **images, **stacked)
        for kind, target in self._final_files.items():
            if self._file(kind, chosen).exists():  # absent if an interrupted finish has moved it already
                self._file(kind, chosen).replace(target)
        write_json(folder.result_file, costs)
        folder.tidy()

    def _save_state(self) -> None:
        """The epochs count once this file is replaced: what they need is written before, and tidied up after."""
        front = pareto_front(*selection_curves(self.history))
        candidates = {self._file(kind, epoch) for kind in self._final_files for epoch in front}
        needed = [*candidates, *(self._file("predictions", row.epoch) for row in self.history)]
        state = {
            "model": self._trainer.grader.trained_state(),
            "optimiser": self._trainer.optimiser.state_dict(),
            "history": [asdict(row) for row in self.history],
            "sizes": {path.name: path.stat().st_size for path in needed if path.exists()},
        }
        with atomic(self._resume_file) as scratch, scratch.open("wb") as file:
            torch.save(state, file)
        self._folder.write_history(self.history)
        for kind in self._final_files:
            for path in set(self._folder.work.glob(f"{kind}-*")) - candidates:
                path.unlink()

    def _saved_state(self) -> Any:
        try:
            if not (self._resume_file.exists() or self._folder.history()):
                return None
            state = torch.load(self._resume_file, map_location="cpu", weights_only=True)
            for name, size in state["sizes"].items():
                path = self._folder.work / name
                moved = self._final_files.get(name.partition("-")[0], path)
                if (path if path.exists() else moved).stat().st_size != size:
                    raise ValueError(f"{name} is cut short")
        except Exception as error:  # damage surfaces as any of a dozen errors
            if is_out_of_memory(error):
                raise
            logger.warning("Starting again, since the saved state is damaged or missing: %s", error)
            self._resume_file.unlink(missing_ok=True)
            return None
        return state

    def _file(self, kind: str, epoch: int) -> Path:
        suffix = {"predictions": "npz", "features": "npy", "weights": "safetensors"}[kind]
        return self._folder.work / f"{kind}-{epoch}.{suffix}"


def _save_arrays(path: Path, write: Callable[..., None], /, *arrays: Array, **named: Array) -> None:
    buffer = io.BytesIO()  # when numpy writes to a file itself, its errors do not say that the disk is full
    write(buffer, *arrays, **named)
    write_bytes(path, buffer.getbuffer())
