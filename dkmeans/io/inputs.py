"""Turn whatever a user passes as `X` into `Blocks`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dkmeans.engine.blocks import Blocks
from dkmeans.engine.extras import attach
from dkmeans.io.arrays import from_dask_array, from_memory
from dkmeans.io.columns import Request


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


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
    if isinstance(X, np.ndarray):
        return from_memory(X)
    if isinstance(X, Blocks):
        return X if columns is None else X.select(columns)
    if is_instance(X, "dask.array", "Array"):
        return from_dask_array(X)
    if is_instance(X, "pandas", "DataFrame") or is_instance(X, "dask.dataframe", "DataFrame"):
        from dkmeans.io.frames import from_frame

        return from_frame(X, columns, numeric)
    if is_paths(X):
        from dkmeans.io.sources import open_paths

        return open_paths(X, Request(columns, numeric=numeric))
    return from_memory(X)
