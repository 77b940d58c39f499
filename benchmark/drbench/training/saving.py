"""What an unfinished run saves so that it can resume: the epochs of the current fit, and the completed fits."""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from drbench.core.fits import Epoch, Fit, chosen_epoch, chosen_fits, pareto_front, selection_curves
from drbench.errors import InputError
from drbench.results.folder import RunFolder, save_arrays
from drbench.training.device import is_out_of_memory
from drbench.training.trainer import Trainer, Validation
from drbench_datasets.caches import Array
from drbench_datasets.files import atomic, remove_scratch_files, write_bytes

logger = logging.getLogger(__name__)

_WORK_PER_SAVE = 10
_LONGEST_PAUSE = 300.0  # seconds, so that one slow save does not put the rest of a run at stake
_QUICK_FIT_SECONDS = 10.0
_ROOM_FOR_A_COPY = 4  # times its size, in a GPU's free memory

_SUFFIXES = {"predictions": "npz", "features": "npy", "weights": "safetensors"}

Item = tuple[str, int]
"""A kind of file, and an epoch."""


@dataclass(frozen=True)
class FitOutput:
    """What is kept of a fit that has ended, until the run is finished."""

    history: list[Epoch]
    predictions: Mapping[str, Array]
    """Each array has a row for each epoch."""
    features: Array


class FitSaver:
    """Saves the fit in progress, so that it can resume at its last saved epoch.

    Training waits only for a copy of its state. A thread writes that, and rests ten times as long as it took, or
    five minutes at most. As a context it waits for that thread, so that nothing writes to the folder afterwards.
    """

    def __init__(self, folder: RunFolder, trainer: Trainer, keep_weights: bool, fit: str | None = None) -> None:
        """`fit` is the name of a fit in a run that has several. The history of a run's only fit is the run's."""
        self.history: list[Epoch] = []
        self._folder = folder
        self._trainer = trainer
        self._fit = fit
        self._kinds = ("features", "weights") if keep_weights else ("features",)
        self._resume_file = folder.work / "resume.pt"
        self._unsaved: dict[Item, Any] = {}
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        # Training a quick fit again costs less than saving its epochs.
        self._least_pause = _QUICK_FIT_SECONDS if fit else 0
        self._next_save = time.monotonic() + self._least_pause

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._writer.shutdown()
        if kind is None:
            self._wait_for_writer()

    def resume(self) -> None:
        """Continue after the last saved epoch, or from the start if what was saved is damaged."""
        if state := self._saved_state():
            self._trainer.grader.load_trained_state(state["model"])
            self._trainer.optimiser.load_state_dict(state["optimiser"])
            self.history = [Epoch(**row) for row in state["history"]]
            logger.info("Resuming after epoch %d", len(self.history))
        else:
            self.clear()
        self._publish(self.history)

    def record(self, epoch: Epoch, validation: Validation) -> None:
        self.history.append(epoch)
        self._unsaved["predictions", epoch.epoch] = validation.predictions
        if epoch.epoch in pareto_front(*selection_curves(self.history)):
            self._unsaved = {key: self._unsaved[key] for key in self._needed(self.history) if key in self._unsaved}
            self._unsaved["features", epoch.epoch] = validation.features
            if "weights" in self._kinds:
                self._unsaved["weights", epoch.epoch] = _copied(self._trainer.grader.trained_state())
        if self._writing and self._writing.done():
            self._wait_for_writer()
        if not (self._writing or self._trainer.optimiser.is_finished) and time.monotonic() >= self._next_save:
            self._start_saving()

    def save(self) -> None:
        """Save the state now, and wait until it is written."""
        self._wait_for_writer()
        self._start_saving()
        self._wait_for_writer()

    def arrays(self) -> dict[str, Array]:
        """The fit's `FitOutput`, as the arrays of an npz file."""
        epochs = [self._read("predictions", row.epoch, lambda path: dict(np.load(path))) for row in self.history]
        predictions = {name: np.stack([epoch[name] for epoch in epochs]) for name in epochs[0]}
        history = np.array(json.dumps([vars(epoch) for epoch in self.history]))
        features = self._read("features", chosen_epoch(self.history).epoch, np.load)
        return {**predictions, "history": history, "features": features}

    def chosen_weights(self) -> bytes:
        """The chosen epoch's weights, as the content of a safetensors file."""
        weights = self._read("weights", chosen_epoch(self.history).epoch, Path.read_bytes)
        return weights if isinstance(weights, bytes) else save(weights)

    def clear(self) -> None:
        self._resume_file.unlink(missing_ok=True)
        self._remove_all_but(set())

    def _start_saving(self) -> None:
        started, trainer = time.monotonic(), self._trainer
        model = self._unsaved.get(("weights", len(self.history))) or _copied(trainer.grader.trained_state())
        state = {"fit": self._fit, "model": model, "optimiser": _copied(trainer.optimiser.state_dict())}
        if (compute := trainer.grader.compute).is_gpu:
            # On the training stream, each of the writer's copies to the host would wait behind all the steps queued.
            stream = torch.cuda.Stream(compute.device)
            stream.wait_event(torch.cuda.current_stream(compute.device).record_event())
            self._writer.submit(torch.cuda.set_stream, stream).result()  # each thread has its own current stream
        self._writing = self._writer.submit(self._write, state, self._unsaved, list(self.history), started)
        self._unsaved = {}

    def _wait_for_writer(self) -> None:
        """Wait for the save in progress, and raise any error that it met."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def _write(self, state: dict[str, Any], items: Mapping[Item, Any], history: list[Epoch], started: float) -> None:
        """The epochs count once the state is replaced: what they need is written before, and tidied up after."""
        for (kind, epoch), content in items.items():
            if kind == "weights":
                write_bytes(self._file(kind, epoch), save(content))
            else:
                save_arrays(self._file(kind, epoch), content)
        needed = {self._file(*key) for key in self._needed(history)}
        state["history"] = [asdict(row) for row in history]
        state["sizes"] = {path.name: path.stat().st_size for path in needed}
        with atomic(self._resume_file) as scratch, scratch.open("wb") as file:
            torch.save(state, file)
        self._publish(history)
        self._remove_all_but(needed)
        # Even a thread takes from training: the interpreter, the GPU's queue, and a disk that other runs share.
        now = time.monotonic()
        self._next_save = now + min(max(_WORK_PER_SAVE * (now - started), self._least_pause), _LONGEST_PAUSE)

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

    def _needed(self, history: Sequence[Epoch]) -> list[Item]:
        """Every epoch's predictions, and the rest for the epochs that could still be chosen."""
        candidates = [(kind, epoch) for epoch in pareto_front(*selection_curves(history)) for kind in self._kinds]
        return [*candidates, *(("predictions", row.epoch) for row in history)]

    def _publish(self, history: Sequence[Epoch]) -> None:
        if not self._fit:
            self._folder.write_history(history)

    def _read(self, kind: str, epoch: int, load: Callable[[Path], Any]) -> Any:
        return self._unsaved[kind, epoch] if (kind, epoch) in self._unsaved else load(self._file(kind, epoch))

    def _remove_all_but(self, needed: set[Path]) -> None:
        for path in self._folder.work.iterdir():
            if path.name.partition("-")[0] in _SUFFIXES and path not in needed:
                path.unlink()

    def _file(self, kind: str, epoch: int) -> Path:
        return self._folder.work / f"{kind}-{epoch}.{_SUFFIXES[kind]}"


class CompletedFits:
    """The fits of a run that have ended, and their files.

    A fit counts once `fits.json` lists it. Its files are written before that, and those of a trial that it beats are
    removed after.
    """

    def __init__(self, folder: RunFolder, keep_weights: bool) -> None:
        self._folder = folder
        self.keep_weights = keep_weights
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

    def add(self, fit: Fit, saver: FitSaver) -> None:
        beaten = chosen_fits(self.fits).get(fit.split)
        self.fits.append(fit)
        wins = chosen_fits(self.fits).get(fit.split) is fit
        if fit in self._worth_keeping(fit.split):
            save_arrays(self._file(fit, "npz"), saver.arrays())
        if wins and self.keep_weights:
            write_bytes(self._file(fit, "safetensors"), saver.chosen_weights())
        self._folder.write_fits(self.fits)
        saver.clear()
        if wins and beaten:
            self._file(beaten, "safetensors").unlink(missing_ok=True)
            if beaten.trial:
                self._file(beaten, "npz").unlink()

    def forget(self, split: int) -> None:
        self.fits = [fit for fit in self.fits if fit.split != split]
        self._folder.write_fits(self.fits)

    def output(self, fit: Fit) -> FitOutput:
        """Read a fit's output. Only that of a split's chosen trial and of its trial 0 is kept."""
        with np.load(self._file(fit, "npz")) as stored:
            arrays = dict(stored)
        history, features = json.loads(arrays.pop("history").item()), arrays.pop("features")
        return FitOutput([Epoch(**row) for row in history], arrays, features)

    def move_weights(self) -> None:
        """Move each split's chosen weights to where a finished run has them."""
        for split, fit in chosen_fits(self.fits).items():
            weights = self._file(fit, "safetensors")
            if not self.keep_weights:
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
                self.output(fit)
            if self.keep_weights and (chosen := chosen_fits(self.fits).get(split)):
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


def _copied(state: Any) -> Any:
    """Copy a state's tensors. A GPU that has room keeps them: that takes a millisecond, and the host a hundred."""
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor) and leaf.is_cuda]
    size = sum(tensor.nbytes for tensor in tensors)
    has_room = tensors and _ROOM_FOR_A_COPY * size < torch.cuda.mem_get_info(tensors[0].device)[0]
    place = {} if has_room else {"device": "cpu"}
    return tree_map_only(Tensor, lambda each: each.to(**place, copy=True).contiguous(), state)
