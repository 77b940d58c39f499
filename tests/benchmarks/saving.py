"""How long training waits for saves, with the disk as it is and throttled. Run with `make benchmark-saving`.

A fully trained ViT-B/16 has a state of 1 GB. With so few and so small images, its epoch is about as short as on a GPU.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from drbench.core import backbones
from drbench.plan.checks import Places
from drbench.results.store import Store
from drbench.training.saving import FitSaver
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root
from support import train_here

VIT_B = replace(backbones.BACKBONES["tiny"], options={"embed_dim": 768, "depth": 12, "num_heads": 12}, patch_grid=4)
EPOCHS = 60
THROTTLED_SECONDS = 20  # for a gigabyte, as on a busy network disk


def measure(places, delay):
    record, write, waits, saves = FitSaver.record, FitSaver._write, [], []

    def timed_record(*arguments):
        started = time.perf_counter()
        record(*arguments)
        waits.append(time.perf_counter() - started)

    def slow_write(*arguments):
        saves.append(time.sleep(delay))
        write(*arguments)

    with patch.multiple(FitSaver, record=timed_record, _write=slow_write), patch.object(backbones, "_TINY", VIT_B):
        [folder] = train_here(places, "mse", f"epochs={EPOCHS}", "lr=1e-4", "precision=mixed")
    training = sum(epoch.seconds for epoch in folder.history())
    print(f"{len(saves)} saves; waited {sum(waits):.1f} s in {training:.0f} s of training: {sum(waits) / training:.1%}")
    return folder.weights_file.read_bytes()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root, weights = Root(Path(scratch, "data")), set()
        generate(root, "aptos", train=20, crossval=20)
        for name, delay in {"fast": 0, "throttled": THROTTLED_SECONDS}.items():
            print(f"{name}: ", end="", flush=True)
            weights.add(measure(Places(root, Store(Path(scratch, name)), Path(scratch, "cache")), delay))
        assert len(weights) == 1
        print("The chosen weights are the same.")
