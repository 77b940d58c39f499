import os
import subprocess
import sys
from dataclasses import replace

from drbench.core.catalogue import METHODS
from drbench.launch.devices import make_slots
from drbench.launch.launcher import Launcher, Task
from drbench.plan.runs import card_of
from drbench_methods.registry import registry
from support import EXAMPLE, plan

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from drbench.cli import main; main()"

TELLTALE = """
import os, torch
if not getattr(torch, "marked_by", os.getpid()) == os.getpid() or torch.cuda._is_in_bad_fork():
    raise RuntimeError("an earlier run reached this one")
torch.marked_by = os.getpid()
print("started by", os.getppid())
"""


def test_the_catalogue_is_the_registry():
    cards = {name: replace(card, explanation="") for name, card in METHODS.items()}
    assert list(cards.items()) == [(name, card_of(each)) for name, each in registry().items()]


def test_mistyped_names_are_refused_together_without_torch(tmp_path):
    flags = ["--methods", "dodrr,dodr", "--profile", "smok", "--set", "lamda=1", "--datasets", "idird"]
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "run", *flags], capture_output=True, text=True)
    assert done.returncode == 2
    assert all(f"Did you mean '{name}'?" in done.stderr for name in ("dodr", "smoke", "lambda", "idrid"))
    assert "kl_weight" not in done.stderr


def test_a_slots_runs_are_forks_of_one_process_and_share_nothing(places, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.marked_by", os.getpid(), raising=False)
    (plugin := tmp_path / "mine.py").write_text(EXAMPLE + TELLTALE)
    folders = [run.folder for run in plan(places, "mine", seeds="0-2", plugins=[plugin])]
    outcomes = Launcher(make_slots("cpu", 1)).run([*map(Task, folders)])
    assert [outcome.failure for outcome in outcomes] == [None] * 3
    lines = [line for folder in folders for line in folder.log_file.read_text().splitlines() if "started by" in line]
    assert len(lines) == 3 and len(set(lines)) == 1
