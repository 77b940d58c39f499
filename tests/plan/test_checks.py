import shutil
from collections import namedtuple
from dataclasses import replace

import pytest
from safetensors.torch import save_file

from drbench.core.backbones import BACKBONES
from drbench.core.spec import Recipe
from drbench.errors import InputError
from drbench.launch.costs import Workload, estimate
from drbench.launch.devices import make_slots
from drbench.plan.runs import PlannedRun
from drbench.training.assembly import build_backbone
from drbench.training.worker import work
from drbench_datasets.root import Root
from support import plan

[CPU] = make_slots("cpu", 1)


def to_write(runs, places):
    return Workload(runs).caches_to_write([CPU], places.cache)


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def test_ids_ignore_locations_and_spelt_out_defaults(places, tmp_path):
    [first] = plan(places, "dodr")
    shutil.copytree(places.root.path, tmp_path / "elsewhere")
    moved = replace(places, root=Root(tmp_path / "elsewhere"), cache=tmp_path / "another")
    [second] = plan(moved, "dodr", "lambda=1", "k=25.0", "lr=0.001")
    assert first.spec.run_id == second.spec.run_id


def test_weights_are_identified_by_content(places, tmp_path):
    tensors = build_backbone(BACKBONES["tiny"], Recipe(image_size=32), None).model.state_dict()
    for name, shift in {"a": 0, "copy, of a": 0, "b": 1}.items():
        save_file({**tensors, "norm.bias": tensors["norm.bias"] + shift}, tmp_path / f"{name}.safetensors")
    a, copy, b = (
        plan(places, "mse", "image_size=32", f"weights={tmp_path / name}.safetensors", profile="laptop")[0].spec.run_id
        for name in ("a", "copy, of a", "b")
    )
    assert a == copy != b


@pytest.mark.parametrize(
    ("assignment", "message"),
    [("trainable_blocks=4", "at most 3"), ("image_size=36", "multiple of 8"), ("weights=absent.pth", "no such file")],
)
def test_a_model_that_cannot_be_built_is_refused_before_anything_is_stored(places, assignment, message):
    with pytest.raises(InputError, match=message):
        plan(places, "mse", assignment, profile="laptop")
    assert not places.store.path.exists()


def test_the_announced_and_estimated_sizes_are_what_gets_written(places):
    runs = plan(places, "mse,corn", "trainable_blocks=1", "precision=mixed")
    announced = sum(cache.nbytes for cache in to_write(runs, places))
    caches, results = estimate(
        [PlannedRun(run.variant, "aptos", 0, "paper") for run in runs], places.root, CPU, keep_weights=True
    )
    assert all(work(run.folder, "cpu") == 0 for run in runs)
    assert announced == caches == size_of(places.cache.rglob("*.bin"))
    assert results == pytest.approx(size_of(places.store.path.glob("runs/*/*")), rel=0.1)
    assert to_write(runs, places) == []


def test_a_cache_that_would_not_fit_is_refused(places, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match=r"The caches need 169.0 kB in .* which has 1.0 kB free"):
        to_write(plan(places), places)
