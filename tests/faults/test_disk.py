"""A disk that really fills, and files that are cut short."""

import shutil
import subprocess

import numpy as np
import pytest

from drbench.launch.devices import make_slots
from drbench.launch.launcher import Launcher, Task
from drbench.plan.checks import Places
from drbench.results.store import Store
from drbench.training.worker import work
from support import plan, predictions, snapshot, train_here, wait_until


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"), (disk / "ballast").open("ab", buffering=0) as ballast:
        while True:
            ballast.write(bytes(1 << 20))


def test_a_full_disk_is_named_and_loses_nothing(places, small_disk):
    cramped = Places(places.root, Store(small_disk / "results"), places.cache)
    [finished] = train_here(cramped, "corn")
    before = snapshot(finished.path)
    runs = plan(cramped, "mse", "epochs=60", seeds="0,1")
    outcomes = Launcher(make_slots("cpu", 1)).run([Task(run.folder) for run in runs])
    folder = runs[0].folder
    wait_until(lambda: len(folder.history()) >= 2)
    fill(small_disk)
    while runs[0].folder.is_locked():  # a scratch file that was open gives its space back
        fill(small_disk)
    failure = next(outcomes).failure
    fill(small_disk)
    assert all("is full; free some space" in each for each in (failure, next(outcomes).failure))
    assert snapshot(finished.path) == before

    (small_disk / "ballast").unlink()
    kept = folder.history()
    assert work(folder, "cpu") == 0 and folder.history()[: len(kept)] == kept


@pytest.mark.parametrize("damage", ["cut", "deleted"])
@pytest.mark.parametrize("files", ["images/*/0.bin", "prefixes/*/0.bin", "prefixes/*/2.bin", "*/*/*.bin", "digests/*"])
def test_a_damaged_cache_is_rebuilt(places, files, damage):
    settings = ("mse", "trainable_blocks=1", "epochs=1")
    [folder] = train_here(places, *settings)
    expected = predictions(folder)["score"]
    shutil.rmtree(folder.path)
    paths = list(places.cache.glob(files))
    for path in paths:
        path.unlink() if damage == "deleted" else path.write_bytes(path.read_bytes()[:-50])
    assert paths and np.array_equal(predictions(train_here(places, *settings)[0])["score"], expected)
