import pandas as pd

from support import bench


def test_the_demo_learns_offline_and_says_that_it_is_synthetic(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    said = bench("demo", cwd=tmp_path).stdout
    report = tmp_path / "reports" / "demo"
    runs = pd.read_csv(report / "runs.csv")
    assert str(report) in said and said.count("demo (synthetic)") >= 3
    tables = [table.read_text() for table in report.glob("tables/*")]
    assert len(tables) > 20 and all("synthetic" in table for table in tables)
    assert runs.synthetic.all() and runs.groupby("method").qwk.mean().min() > 0.7
