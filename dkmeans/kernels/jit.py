"""The Numba options that every kernel shares."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

# Numba expires a cached kernel only when its own file changes. Naming kernels after all
# of this package covers the code that they inline from other files.
_SOURCES = zlib.crc32(
    b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("**/*.py")))
)


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile on first use, without the GIL, and cache on disk where a folder is writable."""
    if function is None:
        return partial(jit, **options)
    function.__qualname__ += f"_{_SOURCES:08x}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)


#: For functions that only kernels call. They cannot allocate, and so count no references.
inner = partial(jit, _nrt=False, no_cpython_wrapper=True)

#: Lets the compiler reorder a sum, and so vectorise it, while NaN and infinity keep their meaning.
REORDER = {"reassoc", "contract", "nsz"}


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The narrower of float32 and float64 that holds every value of `dtype`."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def frozen(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A C-ordered, read-only view or copy, so that a kernel compiles once per dtype."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def slabs(X: np.ndarray) -> list[slice]:
    """Runs of rows to convert one at a time: all of `X` at once if a kernel can read it as it is."""
    ready = X.flags.c_contiguous and X.dtype == working_dtype(X.dtype)
    step = max(len(X) if ready else 2**18 // X.shape[1] // 192 * 192, 192)
    return [slice(start, start + step) for start in range(0, len(X), step)]
