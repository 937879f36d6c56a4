"""NumPy, SciPy and Dask arrays as `Blocks`."""

from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef

from dkmeans.engine.blocks import Blocks


def check_matrix(shape: tuple[Any, ...], dtype: np.dtype) -> None:
    """Refuse anything but rows of real numbers."""
    if len(shape) != 2:
        remedy = "X.reshape(-1, 1)" if len(shape) < 2 else "X.reshape(-1, X.shape[-1])"
        raise ValueError(
            f"Expected a 2D array of rows and features, but X has shape {shape}. Reshape your data, "
            f"with {remedy} for example."
        )
    if shape[1] == 0:
        raise ValueError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if dtype.kind == "c":
        raise ValueError(
            "Complex data not supported. Put real and imaginary parts in separate columns."
        )
    if dtype.kind not in "biuf":
        raise ValueError(
            f"X holds {dtype} values, which are not numbers. Encode or drop text columns."
        )


def from_memory(X: Any) -> Blocks:
    """Anything that NumPy can view as a matrix. Arrays of numbers are not copied."""
    if hasattr(type(X), "tocsr"):
        raise TypeError("Sparse input is not supported. Call X.toarray() first.")
    if not isinstance(X, np.ma.MaskedArray):
        X = np.asarray(X)
    if X.dtype == object:
        try:
            X = X.astype(np.float64)
        except ValueError as error:
            raise ValueError(f"X holds text ({error}). Encode or drop text columns.") from None
    check_matrix(X.shape, X.dtype)
    return Blocks.of(X)


def from_dask_array(X: Any) -> Blocks:
    """One piece for each row of chunks."""
    check_matrix(X.shape, X.dtype)
    if np.isnan(X.shape[1]):
        raise ValueError(
            "The number of columns of X is unknown. Call X.compute_chunk_sizes() first."
        )
    chunk_rows = X.__dask_keys__()
    graph = dict(X.__dask_optimize__(X.__dask_graph__(), chunk_rows))
    keys = [row[0] for row in chunk_rows]
    if X.numblocks[1] > 1:
        keys = [(f"dkmeans-whole-rows-{X.name}", number) for number in range(len(keys))]
        for key, row in zip(keys, chunk_rows, strict=True):
            graph[key] = Task(key, np.concatenate, List(*map(TaskRef, row)), axis=1)
    lengths = None if np.isnan(X.shape[0]) else list(X.chunks[0])
    return Blocks(graph, keys, lengths, int(X.shape[1]), X.dtype)
