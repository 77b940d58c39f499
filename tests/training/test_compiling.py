import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from drbench.training import speedups
from drbench.training.trainer import Trainer
from drbench.training.worker import work
from drbench_datasets.files import write_json
from support import SMALL, command, plan, predictions


def as_traced(graph, inputs):
    return make_boxed_func(graph.forward)


def refuse(graph, inputs):
    raise RuntimeError("no kernel for this")


def fail_when_launched(graph, inputs):
    return make_boxed_func(lambda *_: refuse(graph, inputs))


def train(places, **job):
    [run] = plan(places, "dodr", "batch_size=16")
    write_json(run.folder.job_file, asdict(replace(run.job, **job)))
    torch.compiler.reset()
    assert work(run.folder, "cpu") == 0, run.folder.failure()
    found = predictions(run.folder)["score"], run.folder.environment()
    shutil.rmtree(run.folder.path)
    return found


@pytest.mark.parametrize(
    ("forward", "backward"),
    [(as_traced, as_traced), (refuse, as_traced), (as_traced, refuse), (as_traced, fail_when_launched)],
)
def test_a_failure_in_either_graph_costs_only_the_compiling(places, monkeypatch, forward, backward):
    monkeypatch.setattr(speedups, "_BACKEND", aot_autograd(fw_compiler=forward, bw_compiler=backward))
    (expected, plain), (scores, facts) = train(places, compile="off"), train(places, compile="on")
    works = forward is backward
    assert not plain["compiled"] and facts["compiled"] == works
    assert works or "no kernel for this" in facts["compile_failure"]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_a_run_that_torch_left_uncompiled_says_so(places):
    with torch._dynamo.config.patch(disable=True):
        assert not train(places, compile="on")[1]["compiled"]


def test_a_deterministic_run_trains_in_that_mode_and_leaves_it(places, monkeypatch):
    train_epoch, modes = Trainer.train_epoch, set()
    monkeypatch.setattr(
        Trainer, "train_epoch", lambda *a: modes.add(torch.are_deterministic_algorithms_enabled()) or train_epoch(*a)
    )
    assert train(places, deterministic=True)[1]["deterministic"]
    assert modes == {True} and not torch.are_deterministic_algorithms_enabled()


def test_the_switches_reach_the_run(places):
    flags = ("run", "--methods", "mse", "--datasets", "aptos", *SMALL, "--set", "epochs=1")
    flags += ("--data", places.root.path, "--results", places.store.path)
    assert "--compile must be" in command(*flags, "--compile", "yes", status=2)
    assert "cannot go with" in command(*flags, "--compile", "on", "--deterministic", status=2)
    command(*flags, "--compile", "off", "--deterministic")
    [folder] = places.store.folders()
    assert (folder.job().compile, folder.environment()["deterministic"]) == ("off", True)
