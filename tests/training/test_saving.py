"""When, and on which of a mocked GPU's streams, a fit is saved."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from drbench.core.fits import Epoch
from drbench.results.folder import RunFolder
from drbench.training import saving
from drbench.training.device import Compute
from drbench.training.trainer import Validation


def saver_on(device, path):
    (folder := RunFolder(path)).work.mkdir()
    grader = Mock(compute=Compute(torch.device(device), torch.float32), trained_state=lambda: {"w": torch.ones(2)})
    trainer = SimpleNamespace(grader=grader, optimiser=Mock(is_finished=False, state_dict=dict))
    return saving.FitSaver(folder, trainer, keep_weights=True), folder


def record(saver, epoch):
    metrics = {"qwk": epoch / 100, "f1": epoch / 100}
    saver.record(Epoch(epoch, {}, metrics, 1, 1, {}), Validation({"score": np.zeros(1)}, np.zeros(1), metrics))
    saver._wait_for_writer()


def test_the_writer_reads_on_a_stream_of_its_own_behind_the_copies(tmp_path, monkeypatch):
    queued, reads, current, copied = [], [], threading.local(), saving._copied
    training = Mock(record_event=lambda: len(queued))  # an event stands for the work that was queued before it

    def read(*_):
        reads.append(getattr(current, "stream", training))
        return b""

    monkeypatch.setattr(saving, "_copied", lambda state: queued.append(state) or copied(state))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: getattr(current, "stream", training))
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: setattr(current, "stream", stream))
    monkeypatch.setattr(saving, "save", read)
    monkeypatch.setattr(torch, "save", read)
    with saver_on("cuda", tmp_path)[0] as saver:
        record(saver, 1)
    weights, state = reads
    assert weights is state is not training and torch.cuda.current_stream("cuda") is training
    state.wait_event.assert_called_once_with(len(queued))


@pytest.mark.parametrize(("save_seconds", "saved"), [(15, [1, 1, 1, 4, 4, 4, 7]), (200, [1, 1, 1, 1, 1, 6, 6])])
def test_saves_pause_ten_times_their_length_and_five_minutes_at_most(tmp_path, monkeypatch, save_seconds, saved):
    clock, save, found = [0], torch.save, []
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: sum(clock)))
    monkeypatch.setattr(torch, "save", lambda *arguments: clock.append(save_seconds) or save(*arguments))
    saver, folder = saver_on("cpu", tmp_path)
    with saver:
        for epoch in range(1, 8):
            clock.append(60)
            record(saver, epoch)
            found.append(len(folder.history()))
    assert found == saved
