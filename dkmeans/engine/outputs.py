"""Per-row results, such as labels: computed now for rows in memory, and lazily for the rest."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.engine.executors.threads import reduce_on_threads, thread_count
from dkmeans.engine.plan import FEWEST_VALUES, stretches
from dkmeans.engine.rows import take
from dkmeans.engine.runner import Runner, configured_scheduler

#: The fewest rows of a piece that are worth a thread of their own.
_SHARE_ROWS = 2**15


class RowFunction(NamedTuple):
    """A result for each row: one value if `name` is a string, or one column for each name in a list."""

    compute: Callable[..., np.ndarray]  # of a Block
    dtype: Any
    name: str | Sequence[Any]
    fills: bool = False  # `compute` also takes `out`, a C-ordered array to fill and return
    refuses_nan: bool = False  # `compute` raises ValueError on NaN and infinity

    def blank(self, n_rows: int) -> np.ndarray:
        """The result for skipped rows: -1 for integers, otherwise NaN."""
        return np.full(
            self._shape(n_rows), -1 if np.dtype(self.dtype).kind == "i" else np.nan, self.dtype
        )

    def on_piece(self, recipe: Recipe, piece: Any, start: int, n_threads: int = 1) -> np.ndarray:
        """The result for every row of one piece of the input."""
        n_rows = piece.shape[0]
        result = self.room(n_rows, recipe)
        n_shares = max(min(n_threads, n_rows // _SHARE_ROWS), 1)

        def fill(share: int) -> None:
            for rows in stretches(piece, share, n_shares):
                some = piece if rows.stop - rows.start == n_rows else take(piece, rows)
                block = recipe.make(some, start + rows.start, {})
                if block.n_rows:
                    self.write(result, start, block)

        reduce_on_threads(fill, n_shares, n_shares)
        return result

    def room(self, n_rows: int, recipe: Recipe) -> np.ndarray:
        """An array to `write` into, filled in beforehand only if rows may be skipped."""
        if recipe.skip_missing or recipe.steps:
            return self.blank(n_rows)
        return np.empty(self._shape(n_rows), self.dtype)

    def write(self, result: np.ndarray, start: int, block: Block) -> None:
        """Fill in a block's rows of `result`, which begins at position `start`."""
        place = block._replace(start=block.start - start).place if start else block.place
        if self.fills and block.offsets is None:
            self.compute(block, out=result[place])
        else:
            result[place] = self.compute(block)

    def _shape(self, n_rows: int) -> tuple[int, ...]:
        return (n_rows,) if isinstance(self.name, str) else (n_rows, len(self.name))


def map_rows(blocks: Blocks, function: RowFunction) -> Any:
    """Apply `function` to every row, giving a result of the input's own kind."""
    # The check of a few rows costs less than arranging to spare it.
    if function.refuses_nan and (blocks.n_rows or FEWEST_VALUES) * blocks.row_size >= FEWEST_VALUES:
        blocks, compute = blocks.checked_by(function.compute)
        function = function._replace(compute=compute)
    return (blocks.present or row_array)(blocks, function)


def row_array(blocks: Blocks, function: RowFunction) -> Any:
    """Apply `function` to every row, giving a NumPy array for rows in memory, or else a Dask array."""
    if not blocks.in_memory:
        return _lazy_array(blocks, function)
    n_rows = blocks.n_rows or 0
    if n_rows * blocks.row_size < FEWEST_VALUES and len(blocks.keys) == 1:
        return function.on_piece(blocks.recipe, blocks.graph[blocks.keys[0]](), 0)
    result = function.room(n_rows, blocks.recipe)
    with Runner(blocks, keep=False) as runner:
        runner.visit(partial(function.write, result, 0))
    return result


def _on_piece(job: tuple[RowFunction, Recipe, int], piece: Any, start: int) -> np.ndarray:
    function, recipe, n_threads = job
    return function.on_piece(recipe, piece, start, n_threads)


def _lazy_array(blocks: Blocks, function: RowFunction) -> Any:
    from dask.array import Array

    meta, token = function.blank(0), uuid.uuid4().hex
    name, shared = f"dkmeans-rows-{token}", f"dkmeans-function-{token}"
    # Dask gives each piece one thread. Where that would leave cores idle, they share the pieces.
    n_threads = 1 if configured_scheduler() else thread_count() // len(blocks.keys)
    graph = {**blocks.graph, shared: DataNode(shared, (function, blocks.recipe, n_threads))}
    for number, (source, start) in enumerate(zip(blocks.keys, blocks.starts, strict=True)):
        key: Any = (name, number, *[0] * (meta.ndim - 1))
        graph[key] = Task(key, _on_piece, TaskRef(shared), TaskRef(source), start)
    lengths = tuple(blocks.lengths or [np.nan] * len(blocks.keys))
    return Array(graph, name, (lengths, *((width,) for width in meta.shape[1:])), meta=meta)
