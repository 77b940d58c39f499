"""What several test modules share."""

import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from typing import get_type_hints
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torchvision import transforms

from drbench.core.fits import Chosen, Epoch, Rule, chosen_epoch
from drbench.core.spec import SHARED_KEYS, Description, Recipe, RunSpec
from drbench.errors import InputError
from drbench.launch.launcher import Workers
from drbench.metrics import macro_f1, qwk
from drbench.plan.checks import Places, check
from drbench.plan.runs import plan_runs
from drbench.plan.study import Study, read_study
from drbench.results.folder import Job
from drbench.results.store import Store
from drbench.training.saving import FitSaver
from drbench.training.worker import work
from drbench_datasets.cards import Card, Sample
from drbench_datasets.dataset import Dataset
from drbench_datasets.errors import DataError
from drbench_datasets.files import write_json
from drbench_datasets.images import save
from drbench_datasets.prepare import draw_fundus
from drbench_datasets.root import Root
from drbench_methods import Features

REPOSITORY = Path(__file__).parents[1]
BENCH = str(Path(sys.executable).with_name("bench"))
REAL_DATA = Path(os.environ.get("DRBENCH_TEST_DATA", "DRBENCH_TEST_DATA"))  # unset, an error then names it
STORED = REPOSITORY / "tests" / "stored"
EXAMPLE = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs" / "own-method.md").read_text(), re.DOTALL)[1]
"""The manual's plugin."""

ABSENT = Root(Path("absent"))
SMALL = ("--profile", "smoke", "--seeds", "0", "--devices", "cpu")
FROZEN = ("trainable_blocks=none", "neck=32", "dropout=0.2", "batch_size=8")
"""Makes the smoke profile like the frozen one."""

needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason="no real images; set DRBENCH_TEST_DATA")


def bench(*arguments, status=0, cwd=None):
    """Run the installed command, as a user does."""
    done = subprocess.run([BENCH, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def command(*arguments, status=0, figures=False, with_notes=False):
    """Run a command and its workers in this process, which saves the imports.

    Returns its output, or its notes if it must fail, or both `with_notes`.
    """
    from drbench.cli import app

    with (
        redirect_stdout(io.StringIO()) as printed,
        redirect_stderr(io.StringIO()) as said,
        drawing(figures or arguments[0] not in ("report", "demo")),
        workers_here(),
    ):
        try:
            found = app(list(map(str, arguments)), prog_name="bench", standalone_mode=False) or 0
        except (InputError, DataError) as error:
            found = 2
            said.write("\n".join(error.problems))
    assert found == status, said.getvalue()
    return printed.getvalue() + said.getvalue() if with_notes else (said if status else printed).getvalue()


def workers_here():
    """Starting a worker takes seconds. The tests in `cli`, `faults` and `launch` start real ones, through `bench`."""
    one_at_a_time = threading.Lock()  # they would share the random generators

    def train(workers, folder):
        with one_at_a_time:
            return work(folder, workers.slot.device)

    return mock.patch.object(Workers, "train", train)


def drawing(figures):
    """Drawing is most of a report's time, so only the tests that ask for figures get them."""
    return nullcontext() if figures else mock.patch("drbench.report.build.draw", lambda *_: [])


def report_on(store, out, *, figures=False, umap=False, study=None, **options):
    from drbench.report.build import write_report

    with drawing(figures):
        return write_report(read_study(study, results=store.path, **options), out, umap=umap)


def summary_of(folder):
    from drbench.results.loading import load_summary

    return load_summary(folder, Store(folder.path.parents[1]).requests())


def request(store, spec, swept=()):
    """As `bench run` records that it was asked for a run."""
    store.note_requests({spec.cell_id: swept})


def grid_of(methods=None, datasets=None, *, root=ABSENT, assignments=(), backbones=None, **options):
    """The runs and the warnings of a study, which is filled without pydantic, since a GPU's image may lack that."""
    options |= {"methods": methods, "datasets": datasets, "backbone": backbones, "settings": assignments}
    hints, warnings = get_type_hints(Study, include_extras=True), []
    readers = {key: getattr(hints[key], "__metadata__", [lambda value: value])[0] for key in options}
    study = Study(**{key: readers[key](value) for key, value in options.items() if value is not None})
    return SimpleNamespace(study=study, runs=plan_runs(study, root, warn=warnings.append), warnings=warnings)


def unpack_stored(version, folder):
    """A copy of the results and data that a release with this format stored."""
    packed = shutil.copytree(STORED / f"format-{version}", folder) / "results/mlflow.db.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    return folder


@contextmanager
def serving(folder):
    """The address of a web server on loopback for the folder."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def photograph(path, seed, grade=1):
    """A small fundus on a wide background, different for each seed."""
    save(np.pad(draw_fundus(grade, np.random.default_rng(seed)), ((0, 0), (30, 30), (0, 0))), path)
    return path


def dataset_of(rows):
    """From rows of grade, split, patient and pixel digest. It has no files."""
    samples = (
        Sample(str(n), Path(), grade, split, patient, pixels, pixels, False)
        for n, (grade, split, patient, pixels) in enumerate(rows)
    )
    return Dataset(Card("made-up", "made-up"), tuple(samples))


def plain_image(sample, flip):
    steps = [
        transforms.Resize((32, 32)),
        transforms.RandomHorizontalFlip(float(flip)),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    return transforms.Compose(steps)(Image.open(sample.path))


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def golden(method, kind=None):
    """Parametrises a test with the method's golden cases."""
    cases = json.loads((Path(__file__).parent / "golden" / f"{method}.json").read_text())["cases"]
    cases = [case for case in cases if kind in (None, case.get("kind"))]
    assert cases
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def f64(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def assert_golden(actual, expected, rtol=1e-7, atol=1e-9):
    np.testing.assert_allclose(torch.as_tensor(actual).detach().numpy(), expected, rtol=rtol, atol=atol)


def features_of(pooled, tokens=None):
    return Features(pooled, torch.arange(len(pooled)), tokens)


def plan(places: Places, methods="mse", *assignments, keep_weights=True, **flags):
    """Check and enqueue a small grid."""
    flags = {"datasets": "aptos", "backbones": "tiny", "seeds": "0", "profile": "smoke", **flags}
    assignments = ("epochs=2", *assignments)
    grid = grid_of(methods, root=places.root, assignments=assignments, no_weights=not keep_weights, **flags)
    runs = list(check(grid.runs, places, grid.study).values())
    for run in runs:
        run.enqueue()
    return runs


def train_here(places, methods="mse", *assignments, device="cpu", **flags):
    """Train in this process, which saves starting a worker."""
    folders = [run.folder for run in plan(places, methods, *assignments, **flags)]
    for folder in folders:
        assert work(folder, device) == 0, folder.failure()
    return folders


def interrupt_after(epoch, folder, monkeypatch):
    record = FitSaver.record

    def record_then_stop(self, row, validation):
        record(self, row, validation)
        if row.epoch == epoch:
            self.save()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FitSaver, "record", record_then_stop)
        work(folder, "cpu")


def predictions(folder):
    return dict(np.load(folder.predictions_file))


def mirrored(store, condition=""):
    """MLflow's client and the matching runs, after a sync."""
    from drbench.tracking import tracker as tracking  # the GPU tests run without MLflow

    tracker = tracking.Tracker(store)
    tracker.sync()
    client = tracking.MlflowClient(tracker.uri)
    return client, client.search_runs([tracker.experiment], condition)


def curve_of(client, run):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "test_qwk"))


def made_up_spec(method="mse", dataset="aptos", seed=0, *, backbone="vit-b16", overrides=None, title=None, **fields):
    overrides = overrides or {}
    description = Description(
        method_title=title or {"dodr": "D-ODR"}.get(method, method.upper()),
        backbone_title={"vit-b16": "ViT-B/16", "retfound": "RETFound"}.get(backbone, backbone),
        dataset_title={"aptos": "APTOS", "ddr": "DDR", "idrid": "IDRiD"}.get(dataset, dataset),
        num_grades=5,
        synthetic=fields.pop("synthetic", False),
        settings={
            "epochs": 100,
            "batch_size": 128,
            **({"lambda": 1.0, "k": 25} if method == "dodr" else {}),
            **overrides,
        },
        overrides=overrides,
        own_settings=[key for key in overrides if key not in SHARED_KEYS],
        command="bench run --methods <all>",
        data_warnings=fields.pop("warnings", []),
        data_departures=fields.pop("departures", []),
    )
    defaults = {"profile": "paper", "protocol": "paper", "method_version": "1", "weights": {}, "data_digest": "data"}
    fields = {**defaults, "recipe": Recipe(), "config": overrides, **fields}
    return RunSpec(method, backbone, dataset, seed, description=description, **fields)


def store_run(store, spec, curve, *, ended=1e9, done=True):
    """A run folder with a made-up history, in which an epoch is its QWK and F1, or all of its metrics."""
    folder = store.folder(spec.run_id)
    folder.enqueue(spec, Job("data", "cache", {}, True))
    rows = (each if isinstance(each, dict) else dict(zip(("qwk", "f1"), each, strict=True)) for each in curve)
    history = [Epoch(n, {"mse": 1 / n}, metrics, 1.0, ended + n) for n, metrics in enumerate(rows, 1)]
    folder.write_history(history)
    if done:
        chosen = {rule: chosen_epoch(history, rule) for rule in Rule}
        folder.write_chosen({rule: Chosen([epoch.epoch], epoch.metrics) for rule, epoch in chosen.items()})
        write_json(folder.result_file, {"seconds": 1.0, "trained_parameters": 10, "peak_memory": 1000})
    else:
        folder.work.mkdir(exist_ok=True)
    return folder


def store_predictions(store, spec, truth, scores, patients=None):
    """A finished folder with these scores for each epoch and image."""
    grades = scores.round().clip(0, 4).astype(np.int16)
    folder = store_run(store, spec, [(qwk(truth, each), macro_f1(truth, each)) for each in grades])
    facts = {"truth": truth, "patient": patients or [""] * len(truth), "seen": np.zeros(len(truth), bool)}
    np.savez(folder.predictions_file, **facts, grade=grades, score=scores)
    return folder


def simulate_run(store, spec, *, images=200, epochs=6, noise=0.8, patients=False, dim=8):
    """A finished folder with made-up predictions, which improve over the epochs and have errors of size `noise`."""
    shared, own = np.random.default_rng(images), np.random.default_rng(int(spec.run_id, 16))
    truth = shared.choice(5, images, p=[0.4, 0.15, 0.25, 0.1, 0.1])
    errors = 0.8 * shared.normal(size=images) + 0.3 * own.normal(size=images) + 0.3 * own.normal(size=(epochs, images))
    scores = (truth + noise * errors * (1 + 1 / np.arange(1, epochs + 1))[:, None]).astype(np.float32)
    patient = [str(index // 4) if patients else "" for index in range(images)]
    folder = store_predictions(store, spec, truth, scores, patient)
    np.save(folder.features_file, (truth[:, None] + own.normal(size=(images, dim))).astype(np.float32))
    return folder


def measure(command, folder):
    """Seconds, and the peak of private memory in MB."""
    started, peak = time.perf_counter(), 0
    environment = {**os.environ, "DRBENCH_CACHE": str(folder / "cache")}
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
    assert process.returncode == 0, command
    return time.perf_counter() - started, peak / 1e6


def unpack_release(folder, commit="d09c2ec", *paths):
    """The files of a release, by default the first."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=REPOSITORY, capture_output=True, check=True)
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def bench_of(source):
    paths = ":".join(str(source / name) for name in ("benchmark", "methods", "datasets"))
    return ["env", f"PYTHONPATH={paths}", sys.executable, "-P", "-m", "drbench"]
