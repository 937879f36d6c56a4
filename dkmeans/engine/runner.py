"""Passes over an input: summarise each block, merge the summaries."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
from dask.task_spec import DataNode
from dask.typing import Key

from dkmeans.engine import cache
from dkmeans.engine.block import PIECE_SPAN, Block, RowError
from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.engine.graphs import configured_scheduler, pass_graph, run_on_cluster
from dkmeans.engine.plan import ancestors, make_parts, make_plan, piece_size
from dkmeans.engine.rows import n_values
from dkmeans.engine.task import Pass, Receipt, run_part
from dkmeans.engine.threads import Threads, thread_count

Summary = TypeVar("Summary")


class Runner:
    """Reads an input as often as asked, inside a `with` block.

    In-memory inputs run on local threads. Lazy ones use the current Client, if there is one.

    Parameters
    ----------
    verbose : bool
        Show a progress bar on stderr.
    keep : bool
        Cache decoded blocks. Turn it off for a single pass.

    Attributes
    ----------
    n_rows, weight : int, float
        The count and total weight of the rows that are not skipped. Set by the first pass.
    n_reads : int
        Passes so far.
    """

    n_rows: int
    weight: float

    def __init__(self, blocks: Blocks, verbose: bool = False, keep: bool = True) -> None:
        self.blocks, self.verbose, self.n_reads = blocks, verbose, 0
        self.lengths = blocks.lengths
        self._get = None if blocks.in_memory else configured_scheduler()
        self._client = getattr(self._get, "__self__", None)
        self._threads = Threads(thread_count())
        # Other schedulers may run tasks in processes that no one could tell to release them.
        caching = keep and (self._get is None or self._client is not None)
        self._owner = uuid.uuid4().hex if caching else None
        self._budget = cache.configured_budget() if caching else None
        self._check = True
        self._homes: dict[int, str] = {}
        self._held: dict[Key, Any] = {}

    def __enter__(self) -> Self:
        blocks, client = self.blocks, self._client
        n_threads = max(sum(client.nthreads().values()), 1) if client else self._threads.n_threads
        # With fewer pieces than threads, all are in memory at once anyway: keep them, and share them out.
        self._plan = plan = make_plan(
            blocks, hold_pieces=not self._get and len(blocks.keys) < n_threads
        )
        keys = list(plan.held)
        if client:
            futures = (
                client.get(ancestors(plan.graph, keys, set()), keys, sync=False) if keys else []
            )
            self._held = dict(zip(keys, futures, strict=True))
        elif all(isinstance(plan.graph.get(key), DataNode) for key in keys):
            self._held = {key: plan.graph[key]({}) for key in keys}
        else:
            self._held = dict(
                zip(keys, self._compute(ancestors(plan.graph, keys, set()), keys), strict=True)
            )

        sizes = None
        if not client and all(key in self._held for key in blocks.keys):
            pieces = [self._held[key] for key in blocks.keys]
            sizes = [piece_size(piece.shape[0], n_values(piece)) for piece in pieces]
        elif blocks.lengths is not None:
            width = min(blocks.n_features, 100) if blocks.sparse else blocks.n_features
            sizes = [piece_size(length, length * width) for length in blocks.lengths]
        self._parts = make_parts(plan.pieces, sizes, n_threads)
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.close()
        self._held = {}
        if self._owner:
            cache.release(self._owner)
            if self._client and self._client.status == "running":
                self._client.run(cache.release, self._owner, on_error="ignore")

    def reduce(self, summarize: Callable[[Block], Summary], task: str = "Reading") -> Summary:
        """Read every row once. `task.merge` says what a summary may be.

        `summarize` never sees an empty block. It must be picklable, and safe to run twice.
        """
        summary = self.visit(summarize, task)
        if not self.n_rows:
            n_skipped = sum(self.lengths or ())
            raise ValueError(
                f"All {n_skipped:,} rows were skipped. Look for a column that is always missing."
                if n_skipped
                else "The input has no rows (n_samples=0). Check its path and any filter on it."
            )
        if not self.weight:
            raise ValueError("Every sample_weight is zero. At least one weight must be above zero.")
        return summary  # type: ignore[return-value]

    def visit(self, summarize: Callable[[Block], Summary], task: str = "Reading") -> Summary | None:
        """As `reduce`, but an input without rows is no error, and gives None."""
        blocks = self.blocks
        job = Pass(
            summarize, blocks.recipe, list(blocks.extras), self._check, self._owner, self._budget
        )
        try:
            if self.verbose:
                with self._progress(task) as tick:
                    summary, receipts = self._run(job, tick)
            else:
                summary, receipts = self._run(job, None)
        except RowError as error:
            raise self._with_row_number(error) from None
        self._record(receipts)
        return summary

    def row_numbers(self, positions: np.ndarray) -> np.ndarray:
        """Turn `Block.positions` into row numbers of the input. Needs one pass first."""
        if self.blocks.lengths is not None:
            return positions
        assert self.lengths is not None
        pieces, rows = np.divmod(positions, PIECE_SPAN)
        return np.cumsum([0, *self.lengths])[pieces - 1] + rows

    def _run(self, job: Pass, tick: Callable[[], Any] | None) -> tuple[Any, list[Receipt]]:
        plan, parts = self._plan, self._parts
        if not self._get and (not plan.repeated or len(self._homes) == len(parts)):

            def task(number: int) -> Any:
                result = run_part(job, number, parts[number], self._held)
                if tick:
                    tick()
                return result

            return self._threads.reduce(task, len(parts))

        graph, leaves, root = pass_graph(job, parts)
        graph |= ancestors(plan.graph, list(plan.repeated), plan.held)
        if self._client:
            return run_on_cluster(self._client, graph, leaves, root, self._homes, tick)
        graph |= {key: DataNode(key, value) for key, value in self._held.items()}
        return self._compute(graph, [root])[0]

    def _compute(self, graph: dict[Key, Any], keys: list[Key]) -> Any:
        from dask.threaded import get

        return (self._get or get)(graph, keys)

    def _record(self, receipts: list[Receipt]) -> None:
        self._homes = {r.part: r.cached_at for r in receipts if r.cached_at is not None}
        n_rows = sum(receipt.n_rows for receipt in receipts)
        self.n_reads += 1
        if self.n_reads > 1:
            if n_rows != self.n_rows:
                raise ValueError(
                    f"The input had {self.n_rows:,} rows and now has {n_rows:,}. "
                    "It must not change while it is being read."
                )
            return
        lengths = {
            piece: length for receipt in receipts for piece, length in receipt.lengths.items()
        }
        self.lengths = [lengths[piece] for piece in range(len(lengths))]
        if self.blocks.lengths is not None and self.lengths != list(self.blocks.lengths):
            raise ValueError(
                "The input's blocks do not have the lengths that it declares. "
                "For a Dask array, call compute_chunk_sizes() first."
            )
        self.n_rows, self.weight = n_rows, sum(receipt.weight for receipt in receipts)
        self._check = n_rows < sum(self.lengths)  # Clean rows need no second look.

    def _with_row_number(self, error: RowError) -> RowError:
        """Count the rows before a fault, where the input did not know its lengths."""
        piece, row = divmod(error.args[0], PIECE_SPAN)
        if not piece:
            return error
        before = replace(self.blocks, keys=self.blocks.keys[: piece - 1])
        return RowError(sum(count_rows(before)) + row, error.args[1])

    @contextmanager
    def _progress(self, task: str) -> Iterator[Callable[[], Any]]:
        from tqdm.auto import tqdm

        with tqdm(
            total=len(self._parts), desc=f"Pass {self.n_reads + 1}: {task}", unit="block"
        ) as bar:
            yield bar.update
            bar.update(len(self._parts) - bar.n)


def _no_columns(piece: Any) -> np.ndarray:
    return np.empty((piece.shape[0], 0))


def _ignore(_: Block) -> None:
    pass


def count_rows(blocks: Blocks) -> list[int]:
    """The length of each piece. Costs a read, unless the input knows them."""
    if blocks.lengths is not None or not blocks.keys:
        return list(blocks.lengths or ())
    with Runner(replace(blocks, recipe=Recipe(_no_columns), extras={}), keep=False) as runner:
        runner.visit(_ignore)
    return list(runner.lengths or ())
