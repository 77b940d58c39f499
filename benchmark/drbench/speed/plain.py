"""The baseline: the recipe as it is usually written, with nothing cached and the whole network run at every step.

It is no straw man. It has our trained parameters, batch size, precision, loss and fused optimiser, and its loader
keeps its workers and pins its memory.
"""

from collections.abc import Sequence

import numpy as np
import torch
from joblib import cpu_count
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from drbench.spec import Recipe
from drbench.speed.cases import Trial
from drbench.training.device import Compute
from drbench.training.feed import IMAGENET_MEAN, IMAGENET_STD
from drbench.training.optimiser import Optimiser
from drbench_datasets.dataset import Sample
from drbench_datasets.preprocess import PREPROCESSORS
from drbench_methods import Features

_MAX_WORKERS = 8


class Files(Dataset[tuple[Tensor, int]]):
    def __init__(self, samples: Sequence[Sample], recipe: Recipe) -> None:
        self._samples = samples
        self._preprocess = recipe.preprocess
        self._transform = transforms.Compose(
            [
                transforms.Resize((recipe.image_size, recipe.image_size)),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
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


class PlainLoop:
    def __init__(self, trial: Trial) -> None:
        recipe = trial.recipe
        self.compute = Compute.on(trial.device, recipe.precision)
        built = trial.assembly.grader(trial.backbone(), self.compute).train()
        self._network = built.backbone.model  # timm's own model, with the same parts frozen
        self._method = built.method
        self.model = nn.ModuleList([self._network, self._method])
        self._dropout = nn.Dropout(recipe.dropout)
        self._loader = DataLoader(
            Files([sample for sample in trial.dataset.samples if sample.split == "train"], recipe),
            recipe.batch_size,
            shuffle=True,
            num_workers=min(cpu_count(), _MAX_WORKERS),
            persistent_workers=True,
            pin_memory=self.compute.is_gpu,
        )
        self._optimiser = Optimiser(self.model, recipe, recipe.epochs * len(self._loader), self.compute)

    def train_epoch(self, epoch: int) -> None:
        device = self.compute.device
        for images, grades in self._loader:
            with self.compute.autocast():
                pooled = self._network(images.to(device, non_blocking=True))
            features = Features(self._dropout(pooled.float()), torch.arange(len(grades)))
            terms = self._method.loss(features, grades.to(device, non_blocking=True))
            self._optimiser.step(torch.stack(list(terms.values())).sum())
