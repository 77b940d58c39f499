import io

import numpy as np
import pandas as pd
import pytest

from drbench.api import load_run
from drbench.core.fits import chosen_epoch
from drbench.errors import InputError
from drbench.launch import devices
from drbench_datasets.adding.add import AddOptions, add_dataset
from drbench_datasets.adding.labels import read_class_folders
from support import FROZEN, command, photograph, predictions, train_here

PROBABILITIES = [f"probability_{grade}" for grade in range(5)]


def add_clinic(places, raw, grades):
    for n in range(3 * grades):
        photograph(raw / f"{'train' if n < 2 * grades else 'val'}/{n % grades}/{n}.png", n, n % grades)
    add_dataset("clinic", read_class_folders(raw), raw, places.root, AddOptions(crop=False))


def test_runs_of_other_backbones_sizes_and_crops_are_averaged_and_each_counts_once(places, tmp_path):
    add_clinic(places, tmp_path / "raw", 5)
    folders = [
        *train_here(places, "corn", *FROZEN, "lr=0.01", protocol="cv"),
        *train_here(places, "ce", "image_size=48", "lr=0.01", backbones="resnet50", datasets="clinic"),
    ]
    ids, files = [folder.run_id for folder in folders], tmp_path / "raw"
    singly = [load_run(each, places.store.path).predict(files, probabilities=True) for each in ids]
    together = load_run([*ids, ids[0][:8]], places.store.path).predict(files, probabilities=True)
    numbers = ["score", *PROBABILITIES]
    assert list(together) == ["path", "grade", *numbers, "problem"] and (singly[0].grade != singly[1].grade).any()
    np.testing.assert_allclose(together[numbers], (singly[0][numbers] + singly[1][numbers]) / 2, atol=1e-6)
    np.testing.assert_allclose(together[PROBABILITIES].sum(axis=1), 1, atol=1e-5)
    assert together.grade.tolist() == np.minimum(singly[0].grade, singly[1].grade).tolist()
    printed = command("predict", ",".join(ids), files, "--probabilities", "--results", places.store.path)
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(printed)), together)


def test_the_probabilities_are_those_that_the_run_reported_and_only_on_request(places):
    [folder] = train_here(places, "corn", *FROZEN)
    stored, model = predictions(folder), load_run(folder.run_id, places.store.path)
    files = [places.root.images / name for name in stored["image"]]
    reported = stored["probabilities"][chosen_epoch(folder.history()).epoch - 1]
    np.testing.assert_allclose(model.predict(files, probabilities=True)[PROBABILITIES], reported, atol=1e-3)
    assert list(model.predict(files[:1])) == ["path", "grade", "score", "problem"]
    assert command("predict", folder.run_id, files[0], "--results", places.store.path).count(",") == 6


def test_what_cannot_be_averaged_is_refused(places, tmp_path):
    add_clinic(places, tmp_path / "raw", 3)
    [mse], [corn] = (train_here(places, method, *FROZEN) for method in ("mse", "corn"))
    [three] = train_here(places, "corn", *FROZEN, datasets="clinic")
    with pytest.raises(InputError, match=f"{corn.run_id} has 5, {three.run_id} has 3"):
        load_run([corn.run_id, three.run_id], places.store.path)
    both = load_run(f"{corn.run_id},{mse.run_id}", places.store.path)
    assert len(both.predict(tmp_path / "raw")) == 9
    with pytest.raises(InputError, match=f"^The run {mse.run_id} is of mse, which gives no probabilities"):
        both.predict(tmp_path / "raw", probabilities=True)
    for ids in ([], f"{mse.run_id},"):
        with pytest.raises(InputError, match="No run in"):
            load_run(ids, places.store.path)


@pytest.mark.parametrize("name", ["predict", "explain", "eval"])
def test_the_cpu_is_not_used_in_silence_beside_a_gpu(places, tmp_path, monkeypatch, name):
    [folder], eye = train_here(places, "mse", *FROZEN), photograph(tmp_path / "eye.png", 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(devices, "driver_report", lambda: ["NVIDIA A100, driver 580"])
    own = {"predict": [eye], "explain": [eye, "--out", tmp_path / "maps"], "eval": ["--datasets", "ddr"]}[name]
    data = ["--data", places.root.path] if name == "eval" else []
    folder.weights_file.unlink()  # the device is chosen first, and so the command can end there
    said = command(name, folder.run_id, *own, *data, "--results", places.store.path, status=2)
    assert "PyTorch sees no GPU, so the CPU is used" in said
