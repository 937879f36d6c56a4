"""Line up per-row values, such as weights or labels, with the pieces of an input."""

import uuid
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from dask.core import flatten
from dask.task_spec import DataNode, List, Task, TaskRef

from dkmeans.engine.blocks import Blocks
from dkmeans.engine.runner import count_rows


def lazy_values(values: Any) -> Blocks:
    """The pieces of a Dask array or Series that has one value for each row."""
    # Leaving the graph unfused lets results of the same input share its reads.
    values = values.optimize(fuse=False) if hasattr(values, "optimize") else values
    chunks = getattr(values, "chunks", [[np.nan]])[0]
    lengths = None if np.isnan(chunks).any() else list(chunks)
    keys = list(flatten(values.__dask_keys__()))
    return Blocks(dict(values.__dask_graph__()), keys, lengths, 1, np.dtype(float))


def attach(blocks: Blocks, name: str, values: Any, called: str) -> Blocks:
    """Make `values` available as `Block.extras[name]`. Errors speak of them as `called`.

    Values are matched with rows by position, and may be lazy and chunked in any way. If either
    side has unknown lengths, counting them costs a read, unless both are lazy with as many pieces.
    """
    if getattr(values, "ndim", 1) > 1 and values.shape == getattr(blocks.present, "shape", None):
        values = (values.data if hasattr(values, "dims") else values).reshape(
            -1
        )  # One per raster cell.
    lazy = is_dask_collection(values)
    if lazy and blocks.in_memory:
        values, lazy = values.compute(), False
    if not lazy:
        values = np.asarray(values)
    if values.ndim != 1:
        raise ValueError(f"{called} has {values.ndim} dimensions. Give one value for each row.")
    token = f"dkmeans-{name}-{uuid.uuid4().hex}"

    if lazy:
        own = lazy_values(values)
        graph, keys = dict(own.graph), own.keys
        if len(keys) == len(blocks.keys) and own.lengths in (None, list(blocks.lengths or ())):
            return replace(
                blocks, graph=graph | dict(blocks.graph), extras={**blocks.extras, name: keys}
            )
        lengths = count_rows(own)
    else:
        graph, lengths = {}, [len(values)]

    blocks = replace(blocks, lengths=count_rows(blocks))
    if sum(lengths) != blocks.n_rows:
        raise ValueError(
            f"{called} has {sum(lengths):,} values, but X has {blocks.n_rows:,} rows. Give one for each row."
        )
    edges = [0, *accumulate(lengths)]
    for number, (start, length) in enumerate(zip(blocks.starts, blocks.lengths or (), strict=True)):
        key = (token, number)
        if lazy:
            first = min(bisect_right(edges, start), len(keys)) - 1
            last = max(bisect_right(edges, start + length - 1), first + 1)
            rows = slice(start - edges[first], start - edges[first] + length)
            graph[key] = Task(key, _cut, List(*map(TaskRef, keys[first:last])), rows)
        else:
            graph[key] = DataNode(key, values[start : start + length])
    aligned = [(token, number) for number in range(len(blocks.keys))]
    return replace(
        blocks, graph=graph | dict(blocks.graph), extras={**blocks.extras, name: aligned}
    )


def _cut(chunks: list[Any], rows: slice) -> np.ndarray:
    return np.asarray(chunks[0])[rows] if len(chunks) == 1 else np.concatenate(chunks)[rows]
