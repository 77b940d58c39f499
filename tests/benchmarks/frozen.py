"""The fits of `bench speed --cases frozen`, beside those of the release 7c89499. Run with `make benchmark-frozen`.

Each source has a process of its own, and they take turns, run by run. Both get the earlier release's settings, so a
setting that came later is at the value that keeps the earlier computation.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

RELEASE = "7c89499"
REPOSITORY = Path(__file__).resolve().parents[2]


def release_run(asked, folder):
    from drbench.speed import cases, frozen

    from drbench_datasets.protocols import make_splits

    trial = cases.make_trial(cases.Case(asked["method"], "dinov2-s", asked["images"], "frozen"), "cpu", folder)
    trial = replace(trial, recipe=replace(trial.recipe, epochs=asked["epochs"]))
    # That release's case knows only the seed 0.
    seed, spec = asked["seed"], frozen.RunSpec
    seeded = SimpleNamespace(**vars(trial), backbone=trial.backbone, outline=trial.outline)
    seeded.assembly = replace(trial.assembly, seed=seed)
    frozen.make_splits = lambda dataset, protocol, _: make_splits(dataset, protocol, seed)
    frozen.RunSpec = lambda *fields: replace(spec(*fields), seed=seed)
    run, _ = frozen.our_fits(seeded)
    frozen.RunSpec = spec
    return run, frozen.Store(trial.cache), seeded.assembly


def current_run(asked, folder):
    from drbench.core.spec import Recipe
    from drbench.tools import speed_cases as cases

    trial = cases.make_trial(cases.Case(asked["method"], "dinov2-s", asked["images"], "frozen"), "cpu", folder)
    config = trial.assembly.kind.Config(**asked["config"])
    assembly = replace(trial.assembly, recipe=Recipe(**asked["recipe"]), config=config)
    return cases.our_fits(replace(trial, assembly=assembly))[0], cases.Store(trial.cache), assembly


def serve(side, scratch):
    for number, line in enumerate(sys.stdin):
        asked = json.loads(line)
        run, store, assembly = {"release": release_run, "current": current_run}[side](asked, scratch / str(number))
        started = time.process_time()
        run(asked["seed"])
        seconds, folder = time.process_time() - started, store.folder(str(asked["seed"]))
        settings = {"recipe": asdict(assembly.recipe), "config": asdict(assembly.config)}
        found = {"seconds": seconds, "id": folder.spec.run_id, "predictions": str(folder.predictions_file)}
        print(json.dumps({**found, "settings": settings}), flush=True)


def start(side, source, scratch):
    from drbench.launch.devices import Slot

    paths = ":".join(str(source / name) for name in ("benchmark", "methods", "datasets"))
    environment = {**Slot(None, 1).environment(), "PYTHONPATH": paths}
    command = [sys.executable, "-P", __file__, "--serve", side, str(scratch / f"{side}-runs")]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(process, **asked):
    print(json.dumps(asked), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(release, current, method, seeds, **size):
    pairs = []
    for seed, own_size in [(0, {"images": 200, "epochs": 1}), *((seed, size) for seed in range(seeds))]:
        before = ask(release, method=method, seed=seed, **own_size)
        pairs.append((before, ask(current, method=method, seed=seed, **own_size, **before["settings"])))
    del pairs[0]  # a warm-up
    before, now = np.array([[side["seconds"] for side in pair] for pair in pairs]).T
    arrays = [[np.load(side["predictions"]) for side in pair] for pair in pairs]
    gap = max(np.abs(theirs["score"] - ours["score"]).max() for theirs, ours in arrays)
    changed = np.mean([theirs["grade"] != ours["grade"] for theirs, ours in arrays])
    same_ids = all(theirs["id"] == ours["id"] for theirs, ours in pairs)
    print(
        f"{method}, {5 * seeds} fits: {now.sum():.1f} s of CPU time against {before.sum():.1f} s, or "
        f"{before.sum() / now.sum():.2f} times as fast ({min(before / now):.2f} to {max(before / now):.2f}). "
        f"The ids are {'the same' if same_ids else 'DIFFERENT'}. Over all epochs, scores differ by at most {gap:.2g}, "
        f"and {changed:.4%} of the grades differ.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", default="mse,corn,dodr")
    for name, default in {"seeds": 5, "images": 3662, "epochs": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    asked = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["DRBENCH_CACHE"] = str(scratch / "cache")
        archive = subprocess.run(["git", "archive", RELEASE], cwd=REPOSITORY, capture_output=True, check=True)
        subprocess.run(["tar", "x"], cwd=scratch, input=archive.stdout, check=True)
        sources = {"release": scratch, "current": REPOSITORY}
        sides = [stack.enter_context(start(side, source, scratch)) for side, source in sources.items()]
        for method in asked.methods.split(","):
            compare(*sides, method, asked.seeds, images=asked.images, epochs=asked.epochs)


if __name__ == "__main__":
    serve(sys.argv[2], Path(sys.argv[3])) if sys.argv[1:2] == ["--serve"] else main()
