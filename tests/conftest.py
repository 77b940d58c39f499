import gc
import os
import shutil
import signal

import pytest
import torch
from hypothesis import settings

from drbench.plan.checks import Places
from drbench.results.store import Store
from drbench_datasets.cards import PAPER_DATASETS
from drbench_datasets.prepare import generate
from drbench_datasets.root import Root

pytest.register_assert_rewrite("support")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # some tests import MLflow before drbench.tracking does
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each process that a test starts compiles drbench again
gc.set_threshold(200_000)  # as `bench` does, since most objects here belong to libraries and last

SLOWEST = {
    "test_kills.py",
    "test_export.py",
    "test_commands.py",
    "test_reference.py",
    "test_doctor.py",
    "test_speed.py",
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:  # the test processes already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no test process is left to finish one alone."""
    items.sort(key=lambda item: item.path.name not in SLOWEST)
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slurm") and "DRBENCH_TEST_SLURM" not in os.environ:
        pytest.skip("needs the cluster of `make test-slurm`")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("DRBENCH_DATA", raising=False)
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """The paper's four datasets, small and synthetic. Tests do not change it."""
    root = Root(tmp_path_factory.mktemp("generated"))
    for name in PAPER_DATASETS:
        generate(root, name, train=40, crossval=15)
    return root


@pytest.fixture
def places(generated, tmp_path):
    """A root, a results folder and a cache of the test's own."""
    shutil.copytree(generated.path, tmp_path / "data")
    return Places(Root(tmp_path / "data"), Store(tmp_path / "results"), tmp_path / "cache")


@pytest.fixture(scope="session")
def blank_database(tmp_path_factory):
    from drbench.tracking.tracker import Tracker

    store = Store(tmp_path_factory.mktemp("blank"))
    Tracker(store)
    return store.path / "mlflow.db"


@pytest.fixture
def store(tmp_path, blank_database):
    """An empty results folder whose database exists, since creating one takes seconds."""
    (tmp_path / "results").mkdir(exist_ok=True)
    shutil.copy(blank_database, tmp_path / "results")
    return Store(tmp_path / "results")
