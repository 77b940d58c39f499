import pandas as pd

from support import bench


def test_the_demo_learns_offline_and_says_that_it_is_synthetic(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    said = bench("demo", cwd=tmp_path).stdout
    report = tmp_path / "reports" / "demo"
    runs = pd.read_csv(report / "runs.csv")
    assert str(report) in said and said.count("(synthetic)") == 2
    assert ["synthetic" in table.read_text() for table in report.glob("*.tex")] == [True, True]
    assert runs.synthetic.all() and runs.groupby("method").qwk.mean().min() > 0.7
