"""The Numba options that every kernel shares."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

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
