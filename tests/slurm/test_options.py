import pytest

from drbench.errors import InputError
from drbench.launch.slurm import parse_minutes
from support import SMALL, bench


def test_without_slurm_it_refuses_and_trains_nothing(generated, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    command = ("run", "--methods", "mse", *SMALL, "--data", generated.path)
    assert "needs Slurm" in bench(*command, "--executor", "slurm", status=2, cwd=tmp_path).stderr
    assert "without --executor slurm" in bench(*command, "--partition", "gpu", status=2, cwd=tmp_path).stderr
    assert not any(tmp_path.iterdir())


def test_time_limits_are_read_as_sbatch_reads_them():
    forms = {"90": 90, "2:30": 3, "4:00:00": 240, "1-0": 1440, "1-2:30": 1590, "2-00:00:01": 2881, " 5 ": 5}
    assert {text: parse_minutes(text) for text in forms} == forms
    for text in ("", "1", "4h", "1:2:3:4", "-5"):
        with pytest.raises(InputError, match="--time takes"):
            parse_minutes(text)
