import json
import multiprocessing
import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from drbench.tools import speed, speed_cases
from drbench.tools.speed import summarise
from drbench.tools.speed_cases import CASES, Measures, bare_fit, make_trial, our_side, plain_side
from drbench.training import draws
from drbench.training.optimiser import Optimiser
from drbench_datasets.protocols import make_splits
from support import command


def test_one_off_costs_are_spread_over_the_epochs_of_a_run():
    ours = Measures(1, caching_seconds=70, compiled=True, seconds=[31, 1, 1, 3])
    theirs = Measures(1, seconds=[500, 10, 12, 12])
    expected = {"speedup": 5, "speedup_min": 3, "speedup_max": 6, "speedup_per_epoch": 10, "compiling_seconds": 30}
    assert summarise(ours, theirs, images=8, epochs=100).items() >= {**expected, "images_per_second": 8}.items()


@pytest.mark.parametrize("case", [name for name in CASES if name != "frozen"])
def test_both_sides_compute_the_same_gradients(tmp_path, monkeypatch, case):
    """On one batch without flips or dropout, where the order of the images cannot matter."""
    trial = make_trial(replace(CASES[case][0], cpu_images=8), "cpu", tmp_path, stand_ins=True)
    trial = replace(trial, assembly=trial.assembly.for_trial({"dropout": 0.0}))
    monkeypatch.setattr(speed_cases.transforms, "RandomHorizontalFlip", torch.nn.Identity)
    monkeypatch.setattr(speed_cases, "_MAX_WORKERS", 1)
    monkeypatch.setattr(draws, "epoch_order", lambda seed, epoch, count: (np.arange(count), np.zeros(count, bool)))
    torch.manual_seed(0)
    train_epoch, _ = our_side(trial)
    torch.manual_seed(0)
    plain_epoch, _ = plain_side(trial)
    gradients = []
    monkeypatch.setattr(
        Optimiser, "step", lambda self, loss: gradients.append(torch.autograd.grad(loss, self._parameters))
    )
    train_epoch(1)
    plain_epoch(1)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("case", CASES["frozen"], ids=lambda case: case.method)
def test_the_bare_loop_of_the_frozen_case_really_learns(tmp_path, case):
    trial = make_trial(replace(case, cpu_images=8000), "cpu", tmp_path, stand_ins=True)
    grades, split = torch.arange(400) % 5, make_splits(trial.dataset, "cv", 0)[0]
    views = torch.randn(2, 400, 48) + grades[:, None]
    assert np.corrcoef(bare_fit(trial, views, grades, split), grades[split.test])[0, 1] > 0.8


@pytest.mark.parametrize("case", ["retfound", "frozen"])
def test_the_command_prints_json_and_leaves_nothing(tmp_path, monkeypatch, case):
    monkeypatch.setenv("DRBENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setitem(CASES, case, CASES[case][-1:])
    with mock.patch.dict(os.environ):  # it sets a worker's variables
        said = command("speed", "--smoke", "--cases", case, "--rounds", 1, "--device", "cpu", "--json")
    [result] = json.loads(said)
    assert result["case"] == case and result["stand_ins"] and not any(tmp_path.iterdir())
    assert 0 < result["speedup_min"] <= result["speedup"] <= result["speedup_max"]
    assert result["trained_parameters"] == result["plain_trained_parameters"]


def test_a_case_that_does_not_fit_is_halved_and_one_that_dies_costs_no_other(tmp_path, monkeypatch):
    def take_turns(makers, trial, rounds):
        if trial.assembly.kind.name == "corn":
            raise EOFError
        assert not trial.cache.exists()
        trial.cache.mkdir(parents=True)
        if trial.assembly.recipe.batch_size > {"mse": 32, "dodr": 4}[trial.assembly.kind.name]:
            raise MemoryError
        return [Measures(1, seconds=[1, 1])] * 2

    monkeypatch.setenv("DRBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(speed, "_take_turns", take_turns)
    monkeypatch.setitem(CASES, "frozen", CASES["frozen"][::-1])
    with mock.patch.dict(os.environ):
        said = command("speed", "--smoke", "--cases", "frozen", "--device", "cpu", "--json", status=2, with_notes=True)
    [result], _ = json.JSONDecoder().raw_decode(said, said.index("["))
    assert (result["method"], result["batch_size"]) == ("mse", 32)
    assert "corn" in said and "dodr" in said and "--cases" in said


def test_a_side_readies_its_device_frees_it_for_the_others_turn_and_reports_a_full_memory(tmp_path, monkeypatch):
    def train_epoch(epoch):
        events.append("train")
        if epoch == 2:
            raise torch.AcceleratorError("CUDA error: out of memory")

    events, (here, there) = [], multiprocessing.Pipe()
    monkeypatch.setattr(speed_cases, "require_device", events.append)
    monkeypatch.setattr(speed_cases.signal, "signal", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("free"))
    for epoch in (1, 2):
        here.send(epoch)
    trial = make_trial(CASES["frozen"][0], "cpu", tmp_path, stand_ins=True)
    speed_cases.serve(lambda _: (train_epoch, Measures(7)), trial, there)
    assert events == ["cpu", "free", "train", "free", "train"]
    assert speed._answer(here).trained_parameters == 7 and speed._answer(here).seconds[0] > 0
    with pytest.raises(MemoryError):
        speed._answer(here)
