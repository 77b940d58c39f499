import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from drbench_datasets.caches import ArrayCache, Column

VALUES = np.arange(60, dtype=np.float32).reshape(10, 2, 3)


@pytest.fixture
def cache(tmp_path):
    return ArrayCache(tmp_path / "key", "test", 10, (Column((2, 3), "float32"), Column((), "int64")))


def computer(calls, fail_at=None):
    def compute(rows):
        if rows.start == fail_at:
            raise KeyboardInterrupt
        calls.append(rows.start)
        time.sleep(0.01)
        return VALUES[rows], np.array(rows)

    return compute


def test_it_is_computed_once_however_many_ask_and_takes_the_disk_it_said(cache):
    calls = []
    with ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(lambda _: cache.open(computer(calls), 4), range(4)))
    assert calls == [0, 4, 8]
    assert all(isinstance(values, np.memmap) and np.array_equal(values, VALUES) for values, _ in opened)
    assert sum(path.stat().st_size for path in cache.folder.glob("*.bin")) == cache.nbytes == 320


def test_an_interrupted_build_goes_on_where_it_stopped(cache):
    calls = []
    with pytest.raises(KeyboardInterrupt):
        cache.open(computer(calls, fail_at=8), 4)
    with (cache.folder / "0.partial").open("ab") as file:
        file.write(b"half a row")
    assert not cache.is_whole()
    values, indices = cache.open(computer(calls), 4)
    assert calls == [0, 4, 8] and np.array_equal(values, VALUES) and indices.tolist() == list(range(10))


def test_a_truncated_file_is_rebuilt(cache):
    cache.open(computer([]), 4)
    (cache.folder / "0.bin").write_bytes(b"short")
    assert np.array_equal(cache.open(computer([]), 4)[0], VALUES)


def test_what_a_power_cut_left_as_zeros_is_computed_again_and_a_mere_copy_is_not(cache):
    calls = []
    with pytest.raises(KeyboardInterrupt):
        cache.open(computer([], fail_at=8), 4)
    (cache.folder / "0.partial").write_bytes(VALUES[:6].tobytes().ljust(VALUES[:8].nbytes, b"\0"))
    assert np.array_equal(cache.open(computer(calls), 4)[0], VALUES) and calls == [4, 8]
    (cache.folder / "0.bin").write_bytes(VALUES.tobytes())
    assert cache.is_whole()
