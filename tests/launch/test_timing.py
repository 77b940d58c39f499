"""The time that a dry run expects. Clocks are mocked, and the steps are real."""

import itertools
import math
import re

import numpy as np
import pytest
import torch

from drbench.core.catalogue import METHODS
from drbench.launch import timing
from drbench.launch.costs import image_counts, shown_images, split_sizes
from drbench.launch.devices import Finding, Slot
from drbench.launch.timing import Stopwatch, grid_seconds
from drbench.training import caches
from drbench.training.grader import Grader
from drbench.training.worker import work
from drbench_datasets.protocols import make_splits
from support import ABSENT, FROZEN, SMALL, command, grid_of, plan, snapshot

CPU = Slot(None, 1)


@pytest.fixture
def spent(monkeypatch):
    """A clock on which an image takes 3 s in a step, 1 s in a prediction, and 10 s in the frozen layers."""
    seconds = []

    def charge(owner, name, price):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: seconds.append(price(*given)) or real(*given))

    charge(Grader, "loss", lambda _, features, grades: 3 * len(grades))
    charge(Grader, "predict", lambda _, features: len(features.pooled))
    charge(caches, "hidden_of", lambda _, images, compute: 0 if images.is_meta else 10 * len(images))
    monkeypatch.setattr(timing, "clock", lambda compute: sum(seconds))
    monkeypatch.setattr(timing, "_LONG_ENOUGH", math.inf)
    return seconds


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ((), {}),
        (("trainable_blocks=1", "augment=dihedral"), {}),
        (("trainable_blocks=1", "augment=strong"), {}),
        ((*FROZEN, "min_epoch_steps=10"), {"protocol": "cv", "tune": 2}),
        (FROZEN, {"protocol": "dg", "datasets": "aptos,ddr"}),
    ],
)
def test_the_estimate_is_what_the_grid_then_takes(places, spent, settings, options):
    options = {"datasets": "aptos", "backbones": "tiny", "seeds": "0,1", "profile": "smoke", **options}
    planned = grid_of("mse", root=places.root, assignments=("epochs=2", *settings), **options).runs
    expected, runs = grid_seconds(planned, (), places.root, [CPU]), plan(places, "mse", *settings, **options)
    spent.clear()
    assert all(work(run.folder, "cpu") == 0 for run in runs)
    assert expected == pytest.approx(sum(spent), rel=0.1)


@pytest.mark.parametrize("protocol", ["paper", "cv", "dg", "esdg"])
def test_the_sizes_of_the_splits_are_known_without_opening_the_data(places, protocol):
    options = {"datasets": "aptos,ddr,deepdr", "protocol": protocol, "profile": "smoke"}
    planned = grid_of("mse", root=places.root, **options).runs[0]
    splits = make_splits(plan(places, **options)[0].dataset, protocol, 0)
    train, validation, test = (sum(len(vars(each)[part] or ()) for each in splits) for part in vars(splits[0]))
    sizes = split_sizes(planned, lambda name: image_counts(places.root, name))
    assert sizes == pytest.approx((train, validation + test, test), abs=10 if protocol == "cv" else 0)  # whole images


def test_an_epoch_shows_a_fraction_of_the_images_often_enough():
    [run] = grid_of("mse", "aptos", seeds="0", assignments=["train_fraction=0.1", "min_epoch_steps=10"]).runs
    assert shown_images(run.variant.recipe, 3000) == 4 * 300


def test_each_kind_of_gpu_is_timed_and_takes_runs_at_its_own_pace(monkeypatch):
    monkeypatch.setattr(timing, "require_device", lambda name: None)
    monkeypatch.setattr(Stopwatch, "training", lambda watch, run: {0: 30, 1: 10, 2: 10}[watch._slot.gpu])
    monkeypatch.setattr(Stopwatch, "view", lambda *_: 1)
    slots = [Slot(gpu, 1, found=Finding(name=name)) for gpu, name in enumerate(["T4", "A100", "A100"])]
    runs = grid_of("mse", "aptos", seeds="0-13", backbones="tiny", assignments=["trainable_blocks=1"]).runs
    assert grid_seconds(runs, runs, ABSENT, slots) == 60
    assert grid_seconds(runs, runs[1:], ABSENT, slots) == 60 + 2 * sum(image_counts(ABSENT, "aptos"))


def test_every_method_can_be_timed(monkeypatch):
    ticks, threads = itertools.count(), torch.get_num_threads()
    monkeypatch.setattr(timing, "clock", lambda compute: next(ticks) / 2)
    monkeypatch.setattr(timing, "_MOST_IMAGES", 8)
    watch = Stopwatch(Slot(None, threads + 1), lambda name: (40, 10))
    runs = grid_of(",".join(METHODS), "aptos", seeds="0", profile="smoke").runs
    assert all(1 < watch.training(run) < math.inf for run in runs) and torch.get_num_threads() == threads


def test_a_dry_run_gives_the_time_leaves_out_built_caches_and_writes_nothing(places, spent, monkeypatch):
    monkeypatch.setenv("DRBENCH_CACHE", str(places.cache))
    words = ["run", "--methods", "mse", "--datasets", "aptos", "--backbone", "tiny", *SMALL, "--dry-run"]
    words += ["--set=epochs=2", "--set=trainable_blocks=1", "--data", places.root.path, "--results", places.store.path]

    def minutes():
        return int(re.search(r"(\d+) minutes", command(*words))[1])

    uncached = minutes()
    assert not places.store.path.exists() and not list(places.cache.rglob("*.bin"))
    assert work(plan(places, "corn", "trainable_blocks=1")[0].folder, "cpu") == 0
    before = snapshot(places.store.path)
    assert uncached - minutes() == pytest.approx(2 * 55 * 10 / 60, abs=1) and snapshot(places.store.path) == before


def test_given_features_need_no_cache(places, tmp_path, spent):
    names = [sample.name for sample in plan(places)[0].dataset.samples]
    np.savez(file := tmp_path / "own.npz", image=names, features=np.ones((len(names), 4)))
    runs = grid_of("mse", "aptos", root=places.root, backbones=f"features:{file}", seeds="0", profile="frozen").runs
    assert grid_seconds(runs, (), places.root, [CPU]) == grid_seconds(runs, runs, places.root, [CPU]) > 30


@pytest.mark.parametrize(("flag", "cause"), [("--executor=slurm", "--executor"), ("--devices=63", "GPU 63")])
def test_a_plan_for_another_machine_gets_no_time(flag, cause):
    said = command("run", "--methods", "mse", "--profile", "smoke", "--dry-run", flag)
    assert "12 runs" in said and cause in said and not re.search("minute|hour", said)
