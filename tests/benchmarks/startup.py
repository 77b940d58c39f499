"""A grid of 24 one-epoch `smoke` runs, beside the first release. Run with `make benchmark-startup`."""

import tempfile
from pathlib import Path

from drbench.results.store import Store
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root
from support import REPOSITORY, bench_of, measure, unpack_release

GRID = ["run", "--methods", "mse,corn,dodr", "--datasets", "demo", "--seeds", "0,1,2,3,4,5,6,7"]
GRID += ["--profile", "smoke", "--set", "epochs=1", "--devices", "cpu"]


def grid_seconds(source, folder):
    generate(Root(folder / "data"), "demo")
    seconds, _ = measure([*bench_of(source), *GRID], folder)
    assert sum(each.is_done() for each in Store(folder / "results").folders()) == 24
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        before = grid_seconds(unpack_release(Path(scratch, "release")), Path(scratch, "theirs"))
        now = grid_seconds(REPOSITORY, Path(scratch, "ours"))
        print(f"{now:.1f} s against {before:.1f} s, or {before / now:.2f} times as fast")
