"""Per-row results, such as labels: computed now for rows in memory, and lazily for the rest."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.engine.plan import FEWEST_VALUES
from dkmeans.engine.runner import Runner


class RowFunction(NamedTuple):
    """A result for each row: one value if `name` is a string, or one column for each name in a list."""

    compute: Callable[[Block], np.ndarray]
    dtype: Any
    name: str | Sequence[Any]

    def blank(self, n_rows: int) -> np.ndarray:
        """The result for skipped rows: -1 for integers, otherwise NaN."""
        shape = (n_rows,) if isinstance(self.name, str) else (n_rows, len(self.name))
        return np.full(shape, -1 if np.dtype(self.dtype).kind == "i" else np.nan, self.dtype)

    def on_piece(self, recipe: Recipe, piece: Any, start: int) -> np.ndarray:
        """The result for every row of one piece of the input."""
        if not piece.shape[0]:
            return self.blank(0)
        block = recipe.make(piece, start, {})
        if block.n_rows == piece.shape[0]:
            return self.compute(block).astype(self.dtype, copy=False)
        result = self.blank(piece.shape[0])
        if block.n_rows:
            result[block.offsets] = self.compute(block)
        return result


def map_rows(blocks: Blocks, function: RowFunction) -> Any:
    """Apply `function` to every row, giving a result of the input's own kind."""
    return (blocks.present or row_array)(blocks, function)


def row_array(blocks: Blocks, function: RowFunction) -> Any:
    """Apply `function` to every row, giving a NumPy array for rows in memory, or else a Dask array."""
    if not blocks.in_memory:
        return _lazy_array(blocks, function)
    n_rows = blocks.n_rows or 0
    if n_rows * blocks.n_features < FEWEST_VALUES and len(blocks.keys) == 1:
        return function.on_piece(blocks.recipe, blocks.graph[blocks.keys[0]](), 0)
    shape = function.blank(0).shape[1:]
    may_skip = blocks.recipe.skip_missing or blocks.recipe.steps
    result = function.blank(n_rows) if may_skip else np.empty((n_rows, *shape), function.dtype)

    def fill(block: Block) -> None:
        result[block.place] = function.compute(block)

    with Runner(blocks, keep=False) as runner:
        runner.visit(fill)
    return result


def _on_piece(job: tuple[RowFunction, Recipe], piece: Any, start: int) -> np.ndarray:
    function, recipe = job
    return function.on_piece(recipe, piece, start)


def _lazy_array(blocks: Blocks, function: RowFunction) -> Any:
    from dask.array import Array

    meta, token = function.blank(0), uuid.uuid4().hex
    name, shared = f"dkmeans-rows-{token}", f"dkmeans-function-{token}"
    graph = {**blocks.graph, shared: DataNode(shared, (function, blocks.recipe))}
    for number, (source, start) in enumerate(zip(blocks.keys, blocks.starts, strict=True)):
        key: Any = (name, number, *[0] * (meta.ndim - 1))
        graph[key] = Task(key, _on_piece, TaskRef(shared), TaskRef(source), start)
    lengths = tuple(blocks.lengths or [np.nan] * len(blocks.keys))
    return Array(graph, name, (lengths, *((width,) for width in meta.shape[1:])), meta=meta)
