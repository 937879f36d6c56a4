"""The Numba options that every kernel shares."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

# Numba expires a cached kernel only when its own file changes. Naming kernels after all
# of this package covers the code that they inline from other files.
_SOURCES = zlib.crc32(
    b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("**/*.py")))
)


class _Cache(FunctionCache):
    """Numba's cache on disk, except that a damaged file or a full disk only costs a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling half a file may raise anything.
            self._forget()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            self._forget()  # The index is written first, and may now name another overload's file.

    def _forget(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile on first use, without the GIL, and cache on disk where a folder is writable."""
    if function is None:
        return partial(jit, **options)
    function.__qualname__ += f"_{_SOURCES:08x}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
    kernel = njit(**options)(function)
    with suppress(RuntimeError):  # No folder is writable.
        kernel._cache = _Cache(function)
    return kernel


#: For functions that only kernels call. They cannot allocate, and so count no references.
inner = partial(jit, _nrt=False, no_cpython_wrapper=True)

#: Lets the compiler reorder a sum, and so vectorise it, while NaN and infinity keep their meaning.
REORDER = {"reassoc", "contract", "nsz"}
