"""Arrays in the few forms that kernels compile for."""

from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

#: A kernel leaves out the work for an empty array.
NO_LABELS, NO_VALUES, NO_TABLE = np.empty(0, np.int32), np.empty(0), np.empty((0, 0))


@cache
def working_dtype(dtype: np.dtype) -> np.dtype:
    """The narrower of float32 and float64 that holds every value of `dtype`."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def frozen(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A C-ordered, read-only view or copy, so that a kernel compiles once per dtype."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


_NO_WEIGHTS = frozen(NO_VALUES, np.float64)


def frozen_weights(weights: np.ndarray | None) -> np.ndarray:
    """Weights for a kernel, which takes an empty array for all ones."""
    return _NO_WEIGHTS if weights is None else frozen(weights, np.float64)


def is_ready(X: np.ndarray) -> bool:
    """Whether a kernel can read these rows as they are."""
    return X.flags.c_contiguous and X.dtype == working_dtype(X.dtype)


def slabs(X: np.ndarray) -> list[slice]:
    """Runs of rows to convert one at a time: all of `X` at once if it `is_ready`."""
    if len(X) and is_ready(X):
        return [slice(0, len(X))]
    step = max(2**18 // X.shape[1] // 192 * 192, 192)
    return [slice(start, start + step) for start in range(0, len(X), step)]


@register_jitable
def aligned(size: int) -> Any:
    """Room for `size` float64 values, starting on a cache line.

    Called from Python, it is NumPy that allocates, which asks the system for huge pages.
    """
    buffer = np.empty(size + 8)
    skip = -np.int64(buffer.ctypes.data) % 64 // 8
    return buffer[skip : skip + size]


@register_jitable
def aligned_zeros(n_rows: int, n_columns: int) -> Any:
    zeros = aligned(n_rows * n_columns)
    zeros.fill(0)
    return zeros.reshape(n_rows, n_columns)


def padded(values: np.ndarray, n_rows: int, n_columns: int) -> np.ndarray:
    """`values` in the corner of a larger table of zeros."""
    table: np.ndarray = aligned_zeros(n_rows, n_columns)
    table[: len(values), : values.shape[1]] = values
    return table
