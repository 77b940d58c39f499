"""What a run writes as it goes, so that it can resume, and what it keeps at the end."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from drbench.selection import pareto_front
from drbench.store import Epoch, RunFolder, chosen_epoch, selection_curves
from drbench.training.trainer import Trainer, Validation
from drbench_datasets.array_cache import Array
from drbench_datasets.files import atomic, write_json

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self, folder: RunFolder, trainer: Trainer, keep_weights: bool) -> None:
        self.history: list[Epoch] = []
        self._folder = folder
        self._trainer = trainer
        self._keep_weights = keep_weights
        self._resume_file = folder.work / "resume.pt"

    def resume(self) -> None:
        """Continue after the last whole epoch, or from the start if what was saved is damaged."""
        if state := self._saved_state():
            self._trainer.grader.load_trained_state(state["model"])
            self._trainer.optimiser.load_state_dict(state["optimiser"])
            self.history = [Epoch(**row) for row in state["history"]]
            logger.info("Resuming after epoch %d", len(self.history))
        self._folder.write_history(self.history)

    def record(self, epoch: Epoch, validation: Validation) -> None:
        self.history.append(epoch)
        front = pareto_front(*selection_curves(self.history))
        model = {name: tensor.cpu() for name, tensor in self._trainer.grader.trained_state().items()}
        _save_arrays(self._file("predictions", epoch.epoch), validation.predictions)
        if epoch.epoch in front:
            with atomic(self._file("features", epoch.epoch)) as scratch:
                np.save(scratch, validation.features)
            if self._keep_weights:
                with atomic(self._file("weights", epoch.epoch)) as scratch:
                    scratch.write_bytes(save({name: tensor.contiguous().clone() for name, tensor in model.items()}))
        # The epoch counts once this file is replaced: what it needs is written before, and tidied up after.
        history = [asdict(row) for row in self.history]
        with atomic(self._resume_file) as scratch, scratch.open("wb") as file:
            torch.save({"model": model, "optimiser": self._trainer.optimiser.state_dict(), "history": history}, file)
        self._folder.write_history(self.history)
        for kind in ("features", "weights"):
            for path in set(self._folder.work.glob(f"{kind}-*")) - {self._file(kind, kept) for kept in front}:
                path.unlink()

    def finish(self, images: Mapping[str, Array], costs: Mapping[str, float]) -> None:
        """`images` holds a column for each fact about the validation images."""
        folder, chosen = self._folder, chosen_epoch(self.history).epoch
        epochs = [dict(np.load(self._file("predictions", row.epoch))) for row in self.history]
        stacked = {name: np.stack([epoch[name] for epoch in epochs]) for name in epochs[0]}
        _save_arrays(folder.predictions_file, {**images, **stacked})
        for kind, target in {"features": folder.features_file, "weights": folder.weights_file}.items():
            if self._file(kind, chosen).exists():  # absent if an interrupted finish has moved it already
                self._file(kind, chosen).replace(target)
        write_json(folder.result_file, costs)
        shutil.rmtree(folder.work)

    def _saved_state(self) -> Any:
        if not self._resume_file.exists():
            return None
        try:
            state = torch.load(self._resume_file, map_location="cpu", weights_only=True)
            for row in state["history"]:
                np.load(self._file("predictions", row["epoch"])).close()
        except Exception as error:  # damage surfaces as any of a dozen errors
            logger.warning("Starting again, since the saved state is damaged: %s", error)
            self._resume_file.unlink()
            return None
        return state

    def _file(self, kind: str, epoch: int) -> Path:
        suffix = {"predictions": "npz", "features": "npy", "weights": "safetensors"}[kind]
        return self._folder.work / f"{kind}-{epoch}.{suffix}"


def _save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic(path) as scratch:
        np.savez(scratch, **arrays)
