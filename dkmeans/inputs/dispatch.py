"""Turn whatever a user passes as `X` into `Blocks`."""

import mmap
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.engine.extras import attach
from dkmeans.inputs.arrays import from_dask_array, from_memory
from dkmeans.inputs.columns import Request, match
from dkmeans.inputs.mixed_arrays import mixed_dask_array, mixed_memory

LARGE_MAP_BYTES = 2**28


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_frame(value: Any) -> bool:
    return any(is_instance(value, module, "DataFrame") for module in ("pandas", "dask.dataframe"))


def is_xarray(value: Any) -> bool:
    return any(is_instance(value, "xarray", name) for name in ("DataArray", "Dataset"))


def is_paths(value: Any) -> bool:
    """Whether `value` is a path, or a list of them."""
    paths = value if isinstance(value, list | tuple) else [value]
    return bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)


def as_blocks(
    X: Any, sample_weight: Any = None, columns: Sequence[Any] | None = None, numeric: bool = True
) -> Blocks:
    """Describe `X` without reading it.

    Parameters
    ----------
    columns : sequence, optional
        The columns to use, in this order, if `X` names its columns.
    numeric : bool
        If False, a table's blocks are pandas frames, which may hold text.
    """
    blocks = _describe(X, columns, numeric)
    if sample_weight is None:
        return blocks
    return attach(blocks, "weights", sample_weight, "sample_weight")


def _describe(X: Any, columns: Sequence[Any] | None, numeric: bool) -> Blocks:
    in_memory = from_memory if numeric else mixed_memory
    if isinstance(X, np.ndarray):
        return _from_memory_map(X) if numeric and isinstance(X, np.memmap) else in_memory(X)
    if isinstance(X, Blocks):
        return X if columns is None or X.names is None else X.select(match(columns, X.names))
    if is_instance(X, "dask.array", "Array"):
        return from_dask_array(X) if numeric else mixed_dask_array(X)
    if is_frame(X):
        from dkmeans.inputs.frames import from_frame

        return from_frame(X, columns, numeric)
    if is_paths(X):
        from dkmeans.inputs.sources import Options, open_paths

        return open_paths(
            X, Options(Request(None if columns is None else list(columns), numeric=numeric))
        )
    if is_xarray(X):
        from dkmeans.inputs.rasters import from_xarray

        return from_xarray(X, columns)
    if is_instance(X, "zarr", "Array"):
        from dask.array import from_zarr

        return from_dask_array(from_zarr(X, chunks=X.shards or X.chunks))
    if hasattr(X, "to_pandas"):  # An Arrow table or a Polars frame, whose columns have names.
        return _describe(X.to_pandas(), columns, numeric)
    return in_memory(X)


def _from_memory_map(X: np.memmap) -> Blocks:
    """A large map gives back its pages as it is read, so that they do not pile up in the process."""
    blocks = from_memory(X)
    pages: Any = getattr(X, "_mmap", None)
    # The pages of a copy-on-write map may hold changes that are in no file.
    if X.nbytes < LARGE_MAP_BYTES or X.mode == "c" or not hasattr(pages, "madvise"):
        return blocks
    return replace(blocks, recipe=Recipe(partial(_copied, pages)))


def _copied(pages: mmap.mmap, rows: np.ndarray) -> np.ndarray:
    rows = np.array(rows, order="C")
    pages.madvise(mmap.MADV_DONTNEED)
    return rows
