import subprocess
import sys
from importlib.util import find_spec

import pytest

from support import BENCH, made_up_spec, report_on, simulate_run


@pytest.mark.skipif(not find_spec("umap"), reason="needs the umap extra")
def test_figure_3_has_umap_panels_without_importing_torch(store, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # for so few images, compiling takes longer than it saves
    for method in ("mse", "dodr"):
        simulate_run(store, made_up_spec(method), images=60)
    done = subprocess.run([sys.executable, "-X", "importtime", BENCH, "report"], cwd=tmp_path, capture_output=True)
    imported = {line.split(b"|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and b"umap" in imported and b"torch" not in imported
    assert "Above: UMAP of the features" in (tmp_path / "reports/index.html").read_text()


def test_without_the_extra_the_report_says_so(store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "umap", None)
    for method in ("mse", "dodr"):
        simulate_run(store, made_up_spec(method), images=60)
    [chapter] = report_on(store, tmp_path, figures=True, umap=True).chapters
    assert any("UMAP panels: they need the umap extra" in each for each in chapter.omissions)
    assert (tmp_path / "figures/figure3-paper-aptos-vit-b16.pdf").exists()
