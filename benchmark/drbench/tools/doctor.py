"""`bench doctor`: what a machine has, and whether every method trains correctly on each of its devices.

Run as a module, it examines one device and prints a line of JSON for each check.
"""

import json
import logging
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from huggingface_hub import constants, try_to_load_from_cache
from torch import Tensor

from drbench.core.backbones import BACKBONES
from drbench.core.system import cache_folder, exit_with_parent, module_command, no_breakpoints, run_child
from drbench.inference.model import load_model
from drbench.launch.devices import Finding, Slot, driver_report, try_gpus
from drbench.plan.checks import Places, ReadyRun, check
from drbench.plan.runs import plan_runs
from drbench.plan.study import Assignment, Study
from drbench.results.folder import TRAINING
from drbench.results.store import Store
from drbench.training.caches import run_frozen
from drbench.training.device import Compute, git_commit, seed_generators, versions_of
from drbench.training.plugins import all_methods
from drbench.training.run import train
from drbench.training.speedups import Compiler, quicken_backward
from drbench_datasets.errors import DataError
from drbench_datasets.parallel import silent
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root
from drbench_methods import Estimator

_PACKAGES = ("drbench", "torch", "torchvision", "timm", "numpy", "pillow", "mlflow")

_COMMAND = module_command("drbench.tools.doctor")
_SECONDS_ALLOWED = 900  # several times what a slow machine needs, so only a device that hangs meets it

DATASET = "doctor"
_EPOCHS, _BATCH = 2, 12
_SETTINGS = (f"epochs={_EPOCHS}", f"batch_size={_BATCH}", "trainable_blocks=2")
_TOLERANCE = 0.03  # a GPU's float32 convolutions are TF32, with three digits
_GRADIENT_TOLERANCE = 0.2  # of the gradient's norm; in bfloat16 on a CPU, a ResNet's differs by 0.07
_LOSS_SCALE = 256  # keeps float16's small gradients from vanishing


@dataclass(frozen=True)
class Check:
    """One check of one method. `fault` is empty if it has passed."""

    method: str
    name: str
    fault: str = ""


@dataclass(frozen=True)
class Diagnosis:
    device: str
    finding: Finding
    checks: list[Check] = field(default_factory=list)

    @property
    def faults(self) -> list[Check]:
        return [check for check in self.checks if check.fault]


class Fault(Exception):
    pass


class _Interrupted(BaseException):
    pass


def machine_facts(data: Path, results: Path) -> dict[str, Any]:
    """What this machine has. Finding that out downloads nothing."""
    toolkits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    built_for = next((f"{name} {version}" for name, version in toolkits.items() if version), "the CPU alone")
    versions = {"system": platform.platform(), "python": platform.python_version()}
    versions |= dict.fromkeys(_PACKAGES, "not installed") | versions_of(_PACKAGES)
    folders = {"data": data, "results": results, "caches": cache_folder(), "weights": Path(constants.HF_HUB_CACHE)}
    root = Root(data)
    return {
        "versions": {**versions, "torch built for": built_for, "commit": git_commit()},
        "driver": driver_report(),
        "disks": [{"for": name, "folder": str(path), "free": _free_bytes(path)} for name, path in folders.items()],
        "weights": {
            name: isinstance(try_to_load_from_cache(card.repository, card.file), str)
            for name, card in BACKBONES.items()
            if card.repository
        },
        "datasets": {name: _state_of(root, name) for name in root.names()},
    }


def examine(slots: Sequence[Slot], plugins: Sequence[Path] = ()) -> list[Diagnosis]:
    """Examine all devices at once, each in a process of its own with a worker's environment."""
    findings = try_gpus(slots)
    with tempfile.TemporaryDirectory(prefix="drbench-doctor-") as folder, ThreadPoolExecutor(len(slots)) as pool:
        draw_images(Path(folder))

        def diagnose(slot: Slot) -> Diagnosis:
            cpu = Finding(name=f"threads: {slot.threads}", number_type=Compute.on("cpu").dtype_name)
            finding = findings.get(slot.name, cpu)
            return Diagnosis(slot.name, finding, [] if finding.problem else _checks(slot, Path(folder), plugins))

        return list(pool.map(diagnose, slots))


def draw_images(folder: Path) -> None:
    generate(Root(folder / "data"), DATASET, train=20, crossval=10)


@dataclass
class Examination:
    """Trains every method for a few steps on one device, as real runs on the images that `draw_images` drew."""

    device: str
    folder: Path
    scratch: Path
    plugins: Sequence[Path] = ()

    def checks(self) -> Iterator[Check]:
        for name, registered in all_methods(self.plugins).items():
            if registered.preset.name == registered.method.name or registered.preset.backbone:
                yield from self.checks_of(name)
        if self.device != "cpu":
            yield _outcome("mse", "compiles", self._compiles)

    def checks_of(self, method: str) -> Iterator[Check]:
        run = self._planned(method)
        yield (trained := _outcome(method, "trains", partial(train, run.folder, self.device, silent)))
        if not trained.fault:
            yield _outcome(method, "saves and resumes", partial(self._resumes, run))
            yield _outcome(method, "agrees with the CPU", partial(self._agrees, run))
            yield _outcome(method, "mixed precision", partial(self._mixes, method))

    def _resumes(self, whole: ReadyRun) -> None:
        def stop_in_last_epoch(stage: str, done: int, total: int) -> None:
            if stage == TRAINING and done == total:
                raise _Interrupted

        folder = self._planned(whole.spec.method).folder
        with suppress(_Interrupted):
            train(folder, self.device, stop_in_last_epoch)
        saved = folder.history()
        train(folder, self.device, silent)
        if not saved or folder.history()[0] != saved[0]:
            raise Fault("the run did not go on from a saved epoch")
        if gap := np.abs(_scores(whole) - np.load(folder.predictions_file)["score"]).max():
            raise Fault(f"a resumed run's scores differ from an undisturbed one's by up to {gap:.2g}")

    def _agrees(self, run: ReadyRun) -> None:
        """Compare with the CPU what the saved weights predict and, if no random number is drawn, the losses."""
        images = [sample.path for sample in run.dataset.samples if sample.split == "crossval"]
        there = load_model(run.folder, "cpu", self.plugins, ()).predict(images, crop=False)["score"]
        # The median, since a score that comes from neighbours or from a decision may jump for single images.
        if not (gap := np.median(np.abs(_scores(run)[run.folder.chosen().epochs[0] - 1] - there))) < _TOLERANCE:
            raise Fault(f"the same weights give scores that differ from the CPU's by {gap:.2g}")
        if self.device == "cpu":
            return
        twin = self._planned(run.spec.method)
        train(twin.folder, "cpu", silent)
        state = torch.get_rng_state()
        seed_generators(run.spec.seed, _EPOCHS)
        ours, theirs = (sum(each.folder.history()[-1].losses.values()) for each in (run, twin))
        if torch.equal(state, torch.get_rng_state()) and not np.isclose(ours, theirs, _TOLERANCE, _TOLERANCE):
            raise Fault(f"its loss ends at {ours:.4g}, and on the CPU at {theirs:.4g}")

    def _mixes(self, method: str) -> None:
        run = self._planned(method, "precision=mixed", deterministic=False)
        train(run.folder, self.device, silent)
        if not issubclass(all_methods(self.plugins)[method].method, Estimator):  # which has no loss
            _compare(self._step(run, "mixed"), self._step(run, "float32"), "float32")

    def _compiles(self) -> None:
        run, compiler = self._planned("mse", "precision=mixed", deterministic=False, compile="on"), Compiler()
        train(run.folder, self.device, silent)
        step, facts = self._step(run, "mixed", compiler), run.folder.environment()
        if not (facts["compiled"] and compiler.was_used):
            raise Fault(f"long runs will go on uncompiled: {facts.get('compile_failure', 'PyTorch declined')}")
        _compare(step, self._step(run, "mixed"), "eager mode")

    def _step(self, run: ReadyRun, precision: str, compiler: Compiler | None = None) -> dict[str, Tensor]:
        """Compute the loss of one batch at the run's trained weights, and the gradient of each part of the model."""
        model, compute = load_model(run.folder, "cpu", self.plugins, ()), Compute.on(self.device, precision)
        grader = model.assembly.grader(model.assembly.backbone(), compute, model.grader.trained_state()).train()
        grader.method.train(not grader.method.mixed_precision)  # on a GPU, dropout's masks depend on the number type
        grader.method.start_epoch(_EPOCHS)
        quicken_backward(grader.backbone, compute)
        if compiler:
            compiler.attach(grader.backbone, _BATCH)
        feed = model.assembly.caches(run.dataset, "", compute.dtype, self.scratch / "cache").open_images(compute)
        chosen = np.linspace(0, len(run.dataset.samples) - 1, _BATCH, dtype=np.int64)
        rows = chosen.repeat(grader.method.training_views)
        [(images,)] = feed.batches(rows, np.arange(len(rows)) % 2, len(rows))
        features = grader.features_in_views(run_frozen(grader.backbone, images, compute), torch.from_numpy(rows))
        grades = torch.tensor([run.dataset.samples[index].grade for index in chosen], device=compute.device)
        loss = torch.stack([term.float() for term in grader.loss(features, grades).values()]).sum()
        (_LOSS_SCALE * loss).backward()
        found = {"loss": loss.detach()}
        for name, part in grader.named_children():
            if gradients := [each.grad.flatten() for each in part.parameters() if each.grad is not None]:
                found[f"{name}'s gradient"] = torch.cat(gradients)
        return found

    def _planned(
        self, method: str, *settings: str, deterministic: bool = True, compile: Literal["on", "off"] = "off"
    ) -> ReadyRun:
        results = Path(tempfile.mkdtemp(prefix="results-", dir=self.folder))  # of its own, since ids repeat
        places = Places(Root(self.folder / "data"), Store(results), self.scratch / "cache")
        assignments, plugins = tuple(map(Assignment.parse, (*_SETTINGS, *settings))), tuple(self.plugins)
        study = Study((method,), (DATASET,), seeds=(0,), profile="smoke", settings=assignments, plugins=plugins)
        study = replace(study, compile=compile, deterministic=deterministic)
        [run] = check(plan_runs(study, places.root), places, study, builds_models=False).values()
        run.enqueue()
        run.folder.work.mkdir()
        return run


def _free_bytes(folder: Path) -> int:
    """The room where a folder is, or would be."""
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    return shutil.disk_usage(nearest).free


def _state_of(root: Root, name: str) -> str:
    try:
        if not root.has(name):
            return "a split list is missing"
        return f"images missing: {missing:,}" if (missing := root.count_missing(name)) else "ready"
    except DataError as error:
        return error.problems[0]


def _checks(slot: Slot, folder: Path, plugins: Sequence[Path]) -> list[Check]:
    command = [*_COMMAND, slot.device, str(folder), str(folder / slot.name), *map(str, plugins)]
    environment = {**slot.environment(), "DRBENCH_CACHE": str(folder / slot.name / "cache")}
    try:
        done = run_child(command, environment, _SECONDS_ALLOWED)
    except subprocess.TimeoutExpired as late:
        answers, fault = late.stdout or b"", f"it did not finish in {_SECONDS_ALLOWED // 60} minutes"
    else:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        answers, fault = done.stdout, f"it ended with status {done.returncode}: {last_words}" if done.returncode else ""
    checks = [Check(**json.loads(line)) for line in answers.splitlines() if line.startswith(b'{"method"')]
    return [*checks, Check("the process", "finishes", fault)] if fault else checks


def _scores(run: ReadyRun) -> np.ndarray:
    return np.load(run.folder.predictions_file)["score"]


def _compare(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], reference: str) -> None:
    for name, values in expected.items():
        gap, size = (found.get(name, 0) - values).norm(), values.norm()
        if not gap <= (_TOLERANCE if name == "loss" else _GRADIENT_TOLERANCE) * size:
            raise Fault(f"its {name} differs by {gap / size:.0%} from that in {reference}")


def _outcome(method: str, name: str, attempt: Callable[[], None]) -> Check:
    try:
        attempt()
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        return Check(method, name, said if isinstance(error, Fault) else f"{type(error).__name__}: {said}")
    return Check(method, name)


def main() -> None:
    device, folder, scratch, *plugins = sys.argv[1:]
    exit_with_parent()
    logging.disable()
    answers = sys.stdout
    with redirect_stdout(sys.stderr), no_breakpoints():  # a plugin may print
        for each in Examination(device, Path(folder), Path(scratch), [*map(Path, plugins)]).checks():
            print(json.dumps(asdict(each)), file=answers, flush=True)


if __name__ == "__main__":
    main()
