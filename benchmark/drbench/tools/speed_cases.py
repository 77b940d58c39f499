"""What `bench speed` times: each case's inputs, as drbench trains on them and as a plain PyTorch loop does."""

import copy
import logging
import math
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from joblib import cpu_count
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

from drbench.core.backbones import BACKBONES, IMAGENET
from drbench.core.catalogue import PROFILES
from drbench.core.fits import merit
from drbench.core.settings import Value
from drbench.core.spec import Description, Recipe, RunSpec
from drbench.core.system import exit_with_parent
from drbench.launch.devices import make_slots
from drbench.launch.timing import clock, without_files
from drbench.metrics import macro_f1, qwk
from drbench.plan.runs import resolve
from drbench.results.folder import Job
from drbench.results.store import Store
from drbench.training.assembly import Assembly
from drbench.training.caches import PrefixFeed, place_rows
from drbench.training.device import Compute, is_out_of_memory, peak_memory, require_device
from drbench.training.fitting import Fitter
from drbench.training.grader import count_trained, feature_shapes
from drbench.training.optimiser import MAX_GRADIENT_NORM, Optimiser
from drbench.training.run import activity_writer
from drbench.training.speedups import Compiler, is_worthwhile, quicken_backward
from drbench.training.trainer import Trainer
from drbench_datasets.caches import Array
from drbench_datasets.cards import CROP_SIDE, GRADE_FOLDERS, Card, Entry, Sample
from drbench_datasets.crop import PREPROCESSORS
from drbench_datasets.dataset import Dataset, load_dataset
from drbench_datasets.images import resize, save
from drbench_datasets.parallel import on_all_cores
from drbench_datasets.prepare import draw_fundus
from drbench_datasets.protocols import FOLDS, Split, make_splits
from drbench_datasets.root import Root
from drbench_methods import Features, Prediction
from drbench_methods.registry import registry

SMALLEST_BATCH = 8  # which is a CPU's
_GPU_IMAGES = 2921  # as many as APTOS trains on
_MAX_WORKERS = 8


@dataclass(frozen=True)
class Case:
    method: str
    backbone: str
    cpu_images: int
    profile: str = "paper"


CASES = {
    "retfound": [Case("dodr", "retfound", cpu_images=8)],
    "vit-b16": [Case("dodr", "vit-b16", cpu_images=8)],
    "stage-aware": [Case("stage-aware", "resnet50", cpu_images=32)],
    "frozen": [Case(method, "dinov2-s", 3662, "frozen") for method in ("mse", "corn", "dodr")],  # APTOS's size
}


@dataclass(frozen=True)
class Trial:
    """The model and the inputs that the two sides share."""

    assembly: Assembly
    dataset: Dataset
    device: str
    cache: Path

    @property
    def compute(self) -> Compute:
        return Compute.on(self.device, self.assembly.recipe.precision)


@dataclass
class Measures:
    """What one side of a comparison has taken so far."""

    trained_parameters: int
    caching_seconds: float = 0.0
    compiled: bool = False
    seconds: list[float] = field(default_factory=list)
    """Of each round. The first is a warm-up."""
    peak_memory: int = 0
    device: str = ""
    number_type: str = ""


Side = tuple[Callable[[int], object], Measures]
"""What is timed in a round: an epoch or, in the case `frozen`, the five fits of a run with a seed of its own."""


def make_trial(case: Case, device: str, folder: Path, *, stand_ins: bool = False) -> Trial:
    """Set up the profile's recipe on generated inputs, with random weights, which time the same as pretrained ones."""
    flags: dict[str, Value] = {}
    if case.profile == "frozen":
        profile = replace(PROFILES["frozen"], stand_ins=stand_ins)
        dataset = without_files(case.cpu_images // 20 if stand_ins else case.cpu_images)
        flags["min_epoch_steps"] = 0  # the plain loop makes one pass an epoch, as we do on as many images as APTOS has
    else:
        profile = PROFILES["smoke" if stand_ins else case.profile]
        dataset = _photographs(case.cpu_images if device == "cpu" or stand_ins else _GPU_IMAGES, folder)
        if device == "cpu":
            flags["batch_size"] = SMALLEST_BATCH
    variant = resolve(registry()[case.method], BACKBONES[case.backbone], profile, flags)
    kind, network = variant.method.method, replace(variant.network, repository=None)
    assembly = Assembly(kind, variant.config, network, variant.recipe, dataset.card.num_grades)
    return Trial(assembly, dataset, device, folder / "cache" / case.backbone / case.method)


def serve(make: Callable[[Trial], Side], trial: Trial, connection: Connection) -> None:
    """Send the side's `Measures` when it is ready, and again after each round whose number comes in."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and ends this process
    if parent := multiprocessing.parent_process():
        exit_with_parent(parent.sentinel)
    try:
        require_device(trial.device)
        compute, (train_epoch, measures) = trial.compute, make(trial)
        measures.device, measures.number_type = compute.device_name, compute.dtype_name
        while True:
            torch.cuda.empty_cache()  # a card need not hold both sides' activations
            connection.send(measures)
            if not (epoch := connection.recv()):
                return
            started = clock(compute)
            train_epoch(epoch)
            measures.seconds.append(clock(compute) - started)
            peaks = peak_memory(compute)
            measures.peak_memory = peaks.get("peak_gpu_memory", peaks["peak_memory"])
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        connection.send(MemoryError())


def our_side(trial: Trial) -> Side:
    """Train an epoch with the very parts that a run is made of."""
    assembly, compute, train = trial.assembly, trial.compute, np.array(trial.dataset.indices("train"))
    recipe, grader = assembly.recipe, assembly.grader(assembly.backbone(), compute)
    quicken_backward(grader.backbone, compute)
    is_long = is_worthwhile(assembly.outline, recipe, len(train), compute)
    compiled = is_long and Compiler().attach(grader.backbone, recipe.batch_size)
    caches = assembly.caches(trial.dataset, "", compute.dtype, trial.cache)
    started = clock(compute)
    feed = caches.open(grader.backbone, compute)
    measures = Measures(count_trained(grader), clock(compute) - started, compiled)
    return Trainer(grader, feed, trial.dataset, train, recipe, seed=0).train_epoch, measures


def plain_side(trial: Trial) -> Side:
    """Train an epoch as that is usually written, with nothing cached and the whole network run at every step.

    It is no straw man. It has our trained parameters, batch size, precision, loss and fused optimiser, and its loader
    keeps its workers and pins its memory.
    """
    recipe, compute = trial.assembly.recipe, trial.compute
    built = trial.assembly.grader(trial.assembly.backbone(), compute).train()
    network, method = built.backbone.model, built.method  # timm's own model, with the same parts frozen
    model, dropout = nn.ModuleList([network, method]), nn.Dropout(recipe.dropout)
    loader = DataLoader(
        _Files([sample for sample in trial.dataset.samples if sample.split == "train"], recipe),
        recipe.batch_size,
        shuffle=True,
        num_workers=min(cpu_count(), _MAX_WORKERS),
        persistent_workers=True,
        pin_memory=compute.is_gpu,
    )
    optimiser = Optimiser(model, recipe, recipe.epochs * len(loader), compute)

    def train_epoch(epoch: int) -> None:
        for images, grades in loader:
            with compute.autocast():
                pooled = network(images.to(compute.device, non_blocking=True))
            features = Features(dropout(pooled.float()), torch.arange(len(grades)))
            terms = method.loss(features, grades.to(compute.device, non_blocking=True))
            optimiser.step(torch.stack(list(terms.values())).sum())

    return train_epoch, Measures(count_trained(model))


def our_fits(trial: Trial) -> Side:
    """Do all that a worker does once the features are cached, with its log, its saves and its result."""
    assembly, compute, dataset = trial.assembly, _as_in_a_worker(trial), trial.dataset
    trial.cache.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", filename=trial.cache / "log.txt")
    np.save(trial.cache / "features.npy", _features(trial))
    rows = place_rows([np.load(trial.cache / "features.npy", mmap_mode="r")], compute, resident=True)
    backbone = assembly.backbone().to(compute.device)
    about = Description("", "", "", dataset.card.num_grades, True, {}, {}, splits=FOLDS)

    def run(seed: int) -> None:
        folder = Store(trial.cache).folder(str(seed))
        spec = RunSpec("", "", "", seed, "frozen", "cv", assembly.recipe, {}, "", {}, "", about)
        folder.enqueue(spec, Job("", "", {}, keep_weights=True))
        folder.work.mkdir()
        feed, progress = PrefixFeed(rows, len(dataset.samples)), activity_writer(folder)
        fitter = Fitter(folder, replace(assembly, seed=seed), compute, backbone, dataset, feed, progress)
        fitter.finish_run(make_splits(dataset, "cv", seed))

    return run, Measures(count_trained(assembly.grader(backbone, compute)))


def bare_fits(trial: Trial) -> Side:
    """Train the same folds as `our_fits`, in a bare loop on features in memory."""
    compute = _as_in_a_worker(trial)
    views = torch.from_numpy(_features(trial)).to(compute.device).unflatten(0, (2, -1))
    grades = torch.tensor([sample.grade for sample in trial.dataset.samples], device=compute.device)

    def run(seed: int) -> None:
        for split in make_splits(trial.dataset, "cv", seed):
            bare_fit(trial, views, grades, split)

    return run, Measures(count_trained(_BareModel(trial, views)))


SIDES = {"paper": (our_side, plain_side), "frozen": (our_fits, bare_fits)}  # by a case's profile


def bare_fit(trial: Trial, views: Tensor, grades: Tensor, split: Split) -> Tensor:
    """Train one fold and give its test images' scores. It writes nothing, and predicts them once, at the best epoch."""
    recipe, device = trial.assembly.recipe, views.device
    train, validation, test = (
        torch.tensor(part, device=device) for part in (split.train, split.validation, split.test)
    )
    views = (views - views[0, train].mean(dim=0)) / views[0, train].std(dim=0)
    model, steps = _BareModel(trial, views), recipe.epochs * math.ceil(len(train) / recipe.batch_size)
    optimiser = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    best, best_state, truth = -math.inf, {}, grades[validation].cpu()
    for epoch in range(1, recipe.epochs + 1):
        model.train().method.start_epoch(epoch)
        for batch in train[torch.randperm(len(train), device=device)].split(recipe.batch_size):
            terms = model.method.loss(model(views[torch.randint_like(batch, 2), batch]), grades[batch])
            optimiser.zero_grad()
            torch.stack(list(terms.values())).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM, foreach=True)
            optimiser.step()
            schedule.step()
        predicted = model.predict(views[0, validation]).grade.cpu()
        if (score := float(merit(qwk(truth, predicted), macro_f1(truth, predicted)))) > best:
            best, best_state = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return model.predict(views[0, test]).score


class _BareModel(nn.Module):
    def __init__(self, trial: Trial, views: Tensor) -> None:
        super().__init__()
        recipe = trial.assembly.recipe
        self.neck = nn.Sequential(nn.Linear(views.shape[-1], recipe.neck), nn.GELU(), nn.Dropout(recipe.dropout))
        self.method = trial.assembly.method()
        self.to(views.device)

    def forward(self, rows: Tensor) -> Features:
        return Features(self.neck(rows), torch.arange(len(rows)))

    @torch.no_grad()
    def predict(self, rows: Tensor) -> Prediction:
        return self.method.predict(self.eval()(rows))


def _photographs(count: int, folder: Path) -> Dataset:
    """Draw a dataset of JPEG files of GDRBench's size. PNG files would slow the plain loop more."""
    root, name = Root(folder / "data"), f"speed-{count}"
    entries = [
        Entry(f"{name}/{index}.jpg", index % len(GRADE_FOLDERS), "train" if index else "crossval")
        for index in range(count + 1)
    ]

    def draw(index: int) -> None:
        pixels = draw_fundus(entries[index].grade, np.random.default_rng(index))
        save(resize(pixels, CROP_SIDE), root.images / entries[index].name)

    if not root.has(name):
        list(on_all_cores(draw, range(len(entries))))
        root.register(Card(name, name, synthetic=True), entries)
    return load_dataset(root, name, folder / "cache")


class _Files(torch.utils.data.Dataset[tuple[Tensor, int]]):
    def __init__(self, samples: Sequence[Sample], recipe: Recipe) -> None:
        self._samples = samples
        self._preprocess = recipe.preprocess
        self._transform = transforms.Compose(
            [
                transforms.Resize((recipe.image_size, recipe.image_size)),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(IMAGENET[:3], IMAGENET[3:]),
            ]
        )

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        sample = self._samples[index]
        image = Image.open(sample.path).convert("RGB")
        if self._preprocess != "none":
            image = Image.fromarray(PREPROCESSORS[self._preprocess](np.asarray(image)))
        return self._transform(image), sample.grade


def _as_in_a_worker(trial: Trial) -> Compute:
    if trial.device == "cpu":
        torch.set_num_threads(make_slots("cpu", frozen=True)[0].threads)
    return trial.compute


def _features(trial: Trial) -> Array:
    """Draw noise with the grade in it, for both views of each image."""
    dim, rng = feature_shapes(trial.assembly.outline, trial.assembly.recipe.image_size)[0], np.random.default_rng(0)
    grades = np.tile([sample.grade for sample in trial.dataset.samples], 2)
    return (rng.normal(size=(len(grades), dim)) + 0.1 * grades[:, None] * rng.normal(size=dim)).astype(np.float32)
