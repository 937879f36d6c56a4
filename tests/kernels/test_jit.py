import errno
import os

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from dkmeans.kernels.jit import jit


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def doubles(value):
    """Use a kernel as a new process would. Returns whether it came from the cache."""

    def double(x):
        return 2 * x

    kernel = jit(double)
    assert kernel(value) == 2 * value
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_damaged_file_is_compiled_again_and_replaced(tmp_path, suffix, share):
    assert not doubles(3)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, int(share * file.stat().st_size))
    assert [doubles(3), doubles(3)] == [False, True]


def test_a_full_disk_is_no_error_and_leaves_no_wrong_entry(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    doubles(3)
    next(tmp_path.rglob("*.nbi")).unlink()  # The next overload takes the name of this one's file.
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", full)
        assert not doubles(1.5)
    assert [doubles(1.5), doubles(1.5)] == [False, True]
