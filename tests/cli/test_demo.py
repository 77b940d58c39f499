import shutil
from functools import partial

import pandas as pd

from drbench_datasets import prepare
from support import command


def test_the_demo_learns_offline_and_says_that_it_is_synthetic(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(store.path, "results/demo", ignore=lambda *_: ["demo"])  # creating a database takes seconds
    monkeypatch.setattr("drbench.cli.run._DEMO_METHODS", "mse,dodr")  # the others take the same way
    monkeypatch.setattr(prepare, "generate", partial(prepare.generate, train=200, crossval=50))
    said = command("demo")
    report = tmp_path / "reports" / "demo"
    runs = pd.read_csv(report / "runs.csv")
    assert str(report) in said and said.count("demo (synthetic)") >= 3
    tables = [table.read_text() for table in report.glob("tables/*")]
    assert len(tables) > 20 and all("synthetic" in table for table in tables)
    assert runs.synthetic.all() and runs.groupby("method").qwk.mean().min() > 0.7
