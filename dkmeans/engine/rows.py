"""The few operations that differ between dense, sparse and tabular rows."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

#: A 2-D NumPy array, a SciPy CSR array, or a pandas frame of categories. Extras may be Arrow's.
Rows: TypeAlias = Any


def is_sparse(rows: Rows) -> bool:
    return not isinstance(rows, np.ndarray) and hasattr(rows, "tocsr") and not hasattr(rows, "iloc")


def take(rows: Rows, which: np.ndarray | slice) -> Rows:
    """The rows at some positions."""
    if isinstance(rows, np.ndarray) and not isinstance(which, slice) and rows.flags.c_contiguous:
        return rows.take(which, axis=0)  # Several times faster than indexing, for short rows.
    if isinstance(which, slice) and is_sparse(rows):
        return _sparse_view(rows.tocsr(), *which.indices(rows.shape[0])[:2])
    if _is_arrow(rows) and not isinstance(which, slice):
        return rows.take(which)
    return rows.iloc[which] if hasattr(rows, "iloc") else rows[which]


def _is_arrow(rows: Rows) -> bool:
    return type(rows).__module__.startswith("pyarrow")


def _sparse_view(rows: Any, first: int, last: int) -> Any:
    """A run of CSR rows that shares their values. SciPy's slices and constructors would copy them."""
    stored = slice(rows.indptr[first], rows.indptr[last])
    view = type(rows)((last - first, rows.shape[1]), dtype=rows.dtype)
    view.data, view.indices = rows.data[stored], rows.indices[stored]
    view.indptr = rows.indptr[first : last + 1] - stored.start
    return view


def _follows(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether these are successive runs of one array's rows, which need no copy to be joined."""
    return (
        first.ndim == 2
        and first.base is not None
        and first.base is second.base
        and (first.dtype, first.shape[1:]) == (second.dtype, second.shape[1:])
        and first.flags.c_contiguous
        and second.flags.c_contiguous
        and first.ctypes.data + first.nbytes == second.ctypes.data
    )


def stack(parts: Sequence[Rows]) -> Rows:
    """One part after another."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        if not all(map(_follows, parts, parts[1:])):
            return np.concatenate(parts)
        shape = (sum(map(len, parts)), parts[0].shape[1])
        return np.lib.stride_tricks.as_strided(
            parts[0], shape, (shape[1] * parts[0].itemsize, parts[0].itemsize), writeable=False
        )
    if is_sparse(parts[0]):
        import scipy.sparse

        return scipy.sparse.vstack(parts, format="csr")
    if _is_arrow(parts[0]):
        import pyarrow as pa

        if isinstance(parts[0], pa.Table):
            return pa.concat_tables(parts, promote_options="permissive")
        return pa.chunked_array([c for part in parts for c in getattr(part, "chunks", [part])])
    import pandas as pd

    return pd.concat(parts)


def dense(rows: Rows) -> np.ndarray:
    """A float64 copy of a few numeric rows."""
    return np.array(rows.toarray() if is_sparse(rows) else rows, np.float64)


def n_values(rows: Rows) -> int:
    """How many values are stored."""
    return int(rows.nnz if is_sparse(rows) else rows.size)


def n_bytes(rows: Rows) -> int:
    if (isinstance(rows, np.ndarray) and rows.dtype != object) or _is_arrow(rows):
        return int(rows.nbytes)
    from dask.sizeof import sizeof

    return int(sizeof(rows))


def bad_cells(rows: Rows) -> tuple[np.ndarray, np.ndarray] | None:
    """The row and column of every NaN and infinity, in row order, or None if there are none."""
    values = rows.data if is_sparse(rows) else rows
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return None
    # A sum is the quickest look at every value. If it overflows, the search below finds nothing.
    if values.itemsize > 2 and np.isfinite(np.einsum(values, range(values.ndim), [])):
        return None
    # NumPy is slow at float16. As integers, its infinities and NaNs are the highest of each sign.
    if values.dtype == np.float16 and values.size:
        positive, negative = values.view(np.int16).max(), values.view(np.uint16).max()
        if positive < 0x7C00 and negative < 0xFC00:
            return None
    cells = np.nonzero(~np.isfinite(values))
    if not len(cells[0]):
        return None
    if is_sparse(rows):
        return np.searchsorted(rows.indptr, cells[0], side="right") - 1, rows.indices[cells[0]]
    return cells[0], cells[1]
