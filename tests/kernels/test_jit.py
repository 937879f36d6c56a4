import errno
import os
from concurrent.futures import ThreadPoolExecutor, wait

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile
from numba.core.registry import CPUDispatcher
from waiting import PATIENCE

from dkmeans.kernels.codegen.vectors import viewed
from dkmeans.kernels.jit import inner, jit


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


def test_a_kernel_that_another_compiles_is_waited_for_and_loaded(monkeypatch):
    def halve(x):
        return x / 2

    monkeypatch.setattr("dkmeans.kernels.jit._PATIENCE", PATIENCE)
    first = jit(halve)
    halve.__qualname__ = halve.__qualname__.rpartition("_")[0]
    second = jit(halve)
    with ThreadPoolExecutor(1) as pool, first.locked("compiling", 0) as held:
        assert held
        waiting = pool.submit(second, 3)
        assert not wait([waiting], timeout=0.2).done
        CPUDispatcher.compile(first, (numba.int64,))
    assert waiting.result() == 1.5
    assert second.stats.cache_hits


def test_a_lock_that_is_never_freed_only_delays(monkeypatch):
    monkeypatch.setattr("dkmeans.kernels.jit._PATIENCE", 0.1)
    kernel = jit(lambda x: x + 1)
    with kernel.locked("compiling", 0):
        assert kernel(1) == 2


def test_a_kernel_works_from_python_and_from_other_kernels():
    @inner
    def check(x):
        if x < 0:
            raise ValueError("negative")
        return x

    caller = jit(lambda x: check(x) + 1)
    assert (caller(1), check.signatures, check(1)) == (2, [], 1)
    with pytest.raises(ValueError, match="negative"):
        caller(-1)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(6,), (3, 4), (0, 2)])
def test_a_view_is_as_numpys(shape, dtype):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    view = jit(lambda a: viewed(a, dtype))(array)
    np.testing.assert_array_equal(view, array.view(dtype), strict=True)
    assert np.shares_memory(view, array) or not array.size
