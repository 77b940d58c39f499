"""What is timed, and at which scale."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from drbench.backbones import BACKBONES, BackboneCard
from drbench.profiles import PROFILES
from drbench.schedule.grid import resolve
from drbench.settings import Value
from drbench.spec import Recipe
from drbench.training.assembly import Assembly
from drbench.training.backbones import Backbone
from drbench_datasets.cards import GRADE_FOLDERS, Card
from drbench_datasets.crop import CROP_SIDE
from drbench_datasets.dataset import Dataset, Sample, load_dataset
from drbench_datasets.images import resize, save
from drbench_datasets.parallel import on_all_cores
from drbench_datasets.root import Root
from drbench_datasets.split_lists import Entry
from drbench_datasets.synthetic import draw_fundus
from drbench_methods import Method
from drbench_methods.registry import registry

_CPU_BATCH_SIZE = 8
_GPU_IMAGES = 2921  # as many as APTOS trains on


@dataclass(frozen=True)
class Case:
    method: str
    backbone: str
    cpu_images: int
    profile: str = "paper"


CASES = {
    "retfound": Case("dodr", "retfound", cpu_images=8),
    "vit-b16": Case("dodr", "vit-b16", cpu_images=8),
    "stage-aware": Case("stage-aware", "resnet50", cpu_images=32),
    # The cheapest method, beside which our bookkeeping weighs most, on as many images as APTOS has.
    "frozen": Case("mse", "dinov2-s", cpu_images=3662, profile="frozen"),
}


@dataclass(frozen=True)
class Trial:
    """All that the two sides share."""

    kind: type[Method]
    network: BackboneCard
    recipe: Recipe
    dataset: Dataset
    device: str
    cache: Path

    @property
    def assembly(self) -> Assembly:
        return Assembly(self.kind, self.kind.Config(), self.network, self.recipe, self.dataset.card.num_grades)

    def backbone(self) -> Backbone:
        return self.assembly.backbone(pretrained=False)

    def outline(self) -> Backbone:
        return self.assembly.outline


def make_trial(case: Case, device: str, folder: Path, *, stand_ins: bool = False) -> Trial:
    """The profile's recipe on generated inputs, with random weights, which time the same as pretrained ones."""
    flags: dict[str, Value] = {}
    if case.profile == "frozen":
        profile = replace(PROFILES["frozen"], stand_ins=stand_ins)
        dataset = _without_files(case.cpu_images // 20 if stand_ins else case.cpu_images)
    else:
        profile = PROFILES["smoke" if stand_ins else case.profile]
        dataset = _photographs(case.cpu_images if device == "cpu" or stand_ins else _GPU_IMAGES, folder)
        if device == "cpu":
            flags["batch_size"] = _CPU_BATCH_SIZE
    variant = resolve(registry()[case.method], BACKBONES[case.backbone], profile, flags)
    network = replace(variant.network, repository=None)
    return Trial(variant.method.method, network, variant.recipe, dataset, device, folder / "cache" / case.backbone)


def _without_files(count: int) -> Dataset:
    """For a case that starts from cached features."""
    names = (f"{index:015x}" for index in range(count))
    samples = (
        Sample(name, Path(name), index % len(GRADE_FOLDERS), "train", None, name, name, blank=False)
        for index, name in enumerate(names)
    )
    return Dataset(Card("speed", "speed", synthetic=True), tuple(samples))


def _photographs(count: int, folder: Path) -> Dataset:
    """JPEG files of GDRBench's size. PNG files would slow the plain loop more."""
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
