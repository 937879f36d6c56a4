"""A transformer's output as the next step's input, with all that an array would lose."""

import uuid
from dataclasses import replace
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.engine.outputs import RowFunction
from dkmeans.engine.rows import take
from dkmeans.estimators.base import result_dtype

#: A larger piece is transformed a slice at a time, as the engine asks for it.
_MOST_VALUES = 2**24


def transformed(transformer: Any, X: Any) -> Blocks:
    """As `transformer.transform(X)`, but the result is like that of `read`.

    It keeps the weights, ids and raster shape of `X`, and is computed inside each later read.

    Parameters
    ----------
    transformer : a fitted StandardScaler or PCA
    X : array, frame, path or the result of `read`
        Dense, if `transformer` is a StandardScaler.

    Examples
    --------
    >>> import pandas as pd
    >>> from dkmeans import KMeans, StandardScaler, read
    >>> X = read(pd.DataFrame({"kg": [1.0, 2.0, 90.0], "n": [5, 5, 1]}), weight="n")
    >>> KMeans(2).fit(transformed(StandardScaler().fit(X), X)).cluster_sizes_.tolist()
    [10.0, 1.0]
    """
    blocks = transformer._fitted_blocks(X)
    if blocks.sparse and not hasattr(transformer, "components_"):
        raise TypeError("Scaled sparse rows stay sparse. Call transform instead.")
    return chained(blocks, transformer._transformer())


def chained(blocks: Blocks, function: RowFunction) -> Blocks:
    """The dense rows that `function` makes of those of `blocks`, without names."""
    function = function._replace(dtype=result_dtype(blocks.dtype))
    name = f"dkmeans-chained-{uuid.uuid4().hex}"
    graph: dict[Any, Any] = {**blocks.graph, name: DataNode(name, (function, blocks.recipe))}
    keys = [(f"{name}-rows", number) for number in range(len(blocks.keys))]
    for key, source, start in zip(keys, blocks.keys, blocks.starts, strict=True):
        graph[key] = Task(key, _mapped, TaskRef(name), TaskRef(source), start)
    return replace(
        blocks,
        graph=graph,
        keys=keys,
        n_features=len(function.name),
        dtype=function.dtype,
        recipe=Recipe(np.asarray, skip_missing=blocks.recipe.skip_missing),
        in_memory=False,
        sparse=False,
    )


def _mapped(job: tuple[RowFunction, Recipe], piece: Any, start: int) -> Any:
    rows = _Mapped(*job, piece, start)
    return rows if rows.size > _MOST_VALUES else rows[:]


class _Mapped:
    def __init__(self, function: RowFunction, recipe: Recipe, piece: Any, start: int) -> None:
        self.function, self.recipe, self.piece, self.start = function, recipe, piece, start
        self.shape = (piece.shape[0], len(function.name))
        self.size = self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        some = self.piece if stop - start == len(self) else take(self.piece, slice(start, stop))
        return self.function.on_piece(self.recipe, some, self.start + start)
