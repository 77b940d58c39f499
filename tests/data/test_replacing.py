"""`data add` loses nothing: not to `--replace`, a second command or a kill."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from drbench_datasets.adding.add import AddOptions, add_dataset
from drbench_datasets.adding.labels import Label, LabelTable
from drbench_datasets.dataset import load_dataset
from drbench_datasets.errors import DataError
from drbench_datasets.images import save
from drbench_datasets.parallel import silent
from drbench_datasets.root import Root

ROOT, FOLDER = Root(Path("data")), Path("data/images/x")
SPLITS = {
    "old": {"a.png": "train", "b.png": "train", "gone/c.png": "crossval", "gone/d.png": "test"},
    "new": {"a.png": "crossval", "b.png": "train", "e.png": "train"},
}


@pytest.fixture(autouse=True)
def versions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, path in enumerate(Path(version, name) for version, names in SPLITS.items() for name in names):
        save(np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8), path)


def add(version, progress=silent, **options):
    labels = [Label(name, n % 2, split, None, "") for n, (name, split) in enumerate(SPLITS[version].items())]
    add_dataset(
        "x",
        LabelTable(labels, 2, [], is_declared=True),
        Path(version),
        ROOT,
        AddOptions(crop=False, **options),
        progress,
    )


def stored():
    """The version that the root holds whole."""
    samples = load_dataset(ROOT, "x", Path("cache")).samples
    found = {sample.name[2:]: (sample.split, sample.path.read_bytes()) for sample in samples}
    [version] = [
        version
        for version, names in SPLITS.items()
        if found == {name: (split, Path(version, name).read_bytes()) for name, split in names.items()}
    ]
    return version


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


@pytest.mark.parametrize("is_link", [False, True])
def test_replacing_keeps_the_users_files_and_her_link(is_link):
    add("old")
    if is_link:
        FOLDER.symlink_to(FOLDER.rename("other disk").absolute())
    for name in ("labels.csv", "mine.png"):
        (FOLDER / name).write_text("mine")
    add("new", replace=True)
    assert stored() == "new" and FOLDER.is_symlink() == is_link
    assert files_in(FOLDER) == {*SPLITS["new"], "labels.csv", "mine.png"}


def test_a_users_file_is_not_overwritten():
    add("old")
    (FOLDER / "e.png").write_text("mine")
    with pytest.raises(DataError, match=r"e\.png is not one of the dataset's images"):
        add("new", replace=True)
    assert stored() == "old" and (FOLDER / "e.png").read_text() == "mine"


@pytest.mark.parametrize("replace", [False, True])
def test_a_second_command_for_the_name_runs_in_the_middle_of_the_first(replace):
    def meanwhile(stage, done, total):
        if stage == "Adding x" and done == 2:
            add("old")

    if replace:
        add("new", meanwhile, replace=True)
    else:
        with pytest.raises(DataError, match="already has x"):
            add("new", meanwhile)
    assert stored() == ("new" if replace else "old") and os.listdir("data/images") == ["x"]  # noqa: PTH208


def is_killed_at(step, **options):
    """Adds the new version in a process that dies before its nth change to a file's name."""
    if not (pid := os.fork()):
        steps = itertools.count()

        def fatal(change):
            return lambda *args, **kwargs: os._exit(9) if next(steps) == step else change(*args, **kwargs)

        try:
            os.rename, os.replace, os.unlink = map(fatal, (os.rename, os.replace, os.unlink))
            add("new", **options)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.parametrize("replace", [False, True])
def test_a_kill_at_any_step_leaves_a_whole_dataset_or_a_free_name(replace):
    outcomes = set()
    for step in itertools.count():
        shutil.rmtree("data", ignore_errors=True)
        if replace:
            add("old")
        if not is_killed_at(step, replace=replace):
            break
        is_listed = Path("data/splits/x_train.txt").exists()
        assert is_listed or not replace
        outcomes.add(stored() if is_listed else "absent")
        add("new", replace=is_listed)
        assert stored() == "new"
        assert not [path for path in Path("data/images").rglob("*.png") if ".adding" in str(path)]
    assert outcomes == {"old" if replace else "absent", "new"}
