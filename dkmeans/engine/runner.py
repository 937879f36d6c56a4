"""Passes over an input: summarise each block, merge the summaries."""

from __future__ import annotations

import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import dask.config
import numpy as np
from dask.task_spec import Task

from dkmeans.engine import cache, memory, progress
from dkmeans.engine.block import PIECE_SPAN, Block, RowError
from dkmeans.engine.blocks import Blocks, Recipe, no_columns
from dkmeans.engine.executors.graphs import unless_stopped
from dkmeans.engine.executors.local import Local
from dkmeans.engine.executors.threads import reduce_on_threads, thread_count
from dkmeans.engine.plan import FEWEST_VALUES, MOST_VALUES, piece_size
from dkmeans.engine.rows import Rows, n_bytes, n_values
from dkmeans.engine.task import Pass, Receipt

if TYPE_CHECKING:
    from dkmeans.engine.executors.cluster import Cluster

Summary = TypeVar("Summary")
Result = TypeVar("Result")
#: The bytes of room for each value in a block: a few copies in float64, on each of a few threads.
_ROOM_PER_VALUE = 64


@dataclass(frozen=True, slots=True)
class Labelled(Generic[Summary]):
    """A block's summary, with the labels that were found on the way. See `Runner.labels`."""

    summary: Summary
    labels: np.ndarray  # (n_rows,), or (n_models, n_rows)


def without_labels(summarize: Callable[[Block], Any], block: Block) -> Any:
    """The summary alone."""
    found = summarize(block)
    return found.summary if type(found) is Labelled else found


def configured_scheduler() -> Callable[..., Any] | None:
    """The `get` of the current Client, or of another scheduler that the user chose."""
    if dask.config.get("scheduler", None) in (None, "threads", "threading"):
        return None
    from dask.base import get_scheduler

    return get_scheduler()


def client_of(get: Callable[..., Any] | None) -> Any:
    """The Client behind a scheduler's `get`, or None."""
    client, distributed = getattr(get, "__self__", None), sys.modules.get("distributed")
    return client if distributed and isinstance(client, distributed.Client) else None


def run_all(
    jobs: Sequence[Callable[[], Result]], here: bool, name: str | None = None
) -> list[Result]:
    """Call each job on the current scheduler, or `here` on threads that all end before an error.

    With a `name`, they are a phase of the progress.
    """
    get = None if here else configured_scheduler()
    with progress.phase(name, None if get else len(jobs)) if name else nullcontext() as step:
        if get:
            prefix = f"dkmeans-job-{uuid.uuid4().hex}"
            tasks = [Task((prefix, number), job) for number, job in enumerate(jobs)]
            return list(get({task.key: task for task in tasks}, [task.key for task in tasks]))

        def run(number: int) -> list[Result]:
            result = jobs[number]()
            if step:
                step.advance(1)
            return [result]

        return reduce_on_threads(run, len(jobs), thread_count()) or []


def _executor(blocks: Blocks) -> Local | Cluster:
    name = f"dkmeans-lease-{uuid.uuid4().hex}"
    get = None if blocks.in_memory else configured_scheduler()
    if client := client_of(get):
        from dkmeans.engine.executors.cluster import Cluster

        return Cluster(name, blocks, client)
    return Local(name, blocks, get)


class Runner:
    """Reads an input as often as asked, inside a `with` block.

    In-memory inputs run on local threads. Lazy ones use the current Client, if there is one.

    Parameters
    ----------
    verbose : bool
        Show progress on stderr, until it is closed.
    keep : bool
        Cache decoded blocks. Turn it off for a single pass.
    label : bool
        Collect `labels`, if the rows are in memory.

    Attributes
    ----------
    n_rows, weight : int, float
        The count and total weight of the rows that are not skipped. Set by the first pass.
    n_reads : int
        Passes so far.
    labels : ndarray or None
        Of all rows, with -1 for skipped ones, if the last pass returned `Labelled` summaries and
        the runner `keeps_labels`. It spares a fit one more pass.
    """

    n_rows: int
    weight: float

    def __init__(
        self, blocks: Blocks, verbose: bool = False, keep: bool = True, label: bool = False
    ) -> None:
        self.blocks, self.verbose, self.n_reads = blocks, verbose, 0
        self.lengths = blocks.lengths
        self._executor, self._keep = _executor(blocks), keep
        #: Set it before the `with`, to the size of what every process will hold: k x d in float64.
        self.model_bytes = 0
        self._check = self._unread = True
        self.keeps_labels = label and blocks.in_memory
        self.labels: np.ndarray | None = None
        self._room: np.ndarray | None = None
        self._lock = threading.Lock()
        self._homes: dict[int, str] = {}

    def __enter__(self) -> Self:
        executor = self._executor
        if self.verbose:
            self._showing = progress.showing()
            self._showing.__enter__()
        try:
            configured = cache.configured_budget() if self._keep else 0
            guessed = self.lengths is None and self.blocks.probe is None
            executor.open(memory.Needs(self.model_bytes, self.blocks.piece_bytes, guessed))
            self._owner = executor.name if self._keep and executor.can_cache else None
            self._budget = cache.Budget(configured, executor.working)
            most = min(max(executor.room / _ROOM_PER_VALUE, FEWEST_VALUES), MOST_VALUES)
            self._most_values = most / self.blocks.recipe.widening
            self._parts = executor.cut(self._sizes())
        except BaseException:
            Runner.__exit__(self, *sys.exc_info())
            raise
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self._executor.close()
        finally:
            if self.verbose:
                self._showing.__exit__(*error)

    @property
    def n_threads(self) -> int:
        """How many tasks can run at once."""
        return self._executor.n_threads

    def reduce(
        self, summarize: Callable[[Block], Summary | Labelled[Summary]], task: str = "Reading"
    ) -> Summary:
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
        if self.weight < 1e-290:
            raise ValueError("Every weight is zero, or too small for float64. Scale them up.")
        return summary  # type: ignore[return-value]

    def visit(
        self, summarize: Callable[[Block], Summary | Labelled[Summary]], task: str = "Reading"
    ) -> Summary | None:
        """As `reduce`, but an input without rows is no error, and gives None."""
        blocks, executor = self.blocks, self._executor
        self.labels = None
        summarize = partial(self._collect if self.keeps_labels else without_labels, summarize)
        if not blocks.in_memory:
            summarize = partial(unless_stopped, executor.name, summarize)
        job = Pass(
            summarize,
            blocks.recipe,
            list(blocks.extras),
            self._check,
            self._owner,
            self._budget,
            executor.held if self._owner else (),
            task,
            self._most_values,
            blocks.release,
        )
        try:
            # Passes over a sample in memory are not shown, since a search makes thousands.
            if self.verbose or (not blocks.in_memory and progress.is_shown()):
                with progress.phase(task, len(self._parts), self.n_reads + 1) as step:
                    summary, receipts = executor.run(job, self._parts, self._homes, step.advance)
            else:
                summary, receipts = executor.run(job, self._parts, self._homes, None)
        except RowError as error:
            raise self._with_row_number(error) from None
        self._record(receipts)
        return summary

    def _collect(self, summarize: Callable[[Block], Any], block: Block) -> Any:
        found = summarize(block)
        if type(found) is not Labelled:
            return found
        shape = (*found.labels.shape[:-1], self.blocks.n_rows or 0)
        with self._lock:
            if self._room is None or self._room.shape != shape:
                self._room = np.empty(shape, np.int32)
                if self.blocks.drops_rows:
                    self._room.fill(-1)
            self.labels = self._room
        self.labels[..., block.place] = found.labels
        return found.summary

    @contextmanager
    def lending(self, rows: Rows) -> Iterator[Callable[[Callable[[Block], Any]], Any]]:
        """Long passes over `rows` in memory, on this runner's workers if it has any with room."""
        with Runner(Blocks.of(rows)) as at_home:
            client = None if self.blocks.in_memory else client_of(configured_scheduler())
            if not client or 2 * n_bytes(rows) > self._executor.room * len(client.nthreads()):
                yield at_home.reduce
                return
            from dkmeans.engine.executors.resident import Resident

            with closing(Resident(client, rows, at_home.reduce)) as resident:
                yield resident.reduce

    def count(self) -> None:
        """A pass that only checks and counts the rows."""
        self.visit(_ignore, "Counting")

    def row_numbers(self, positions: np.ndarray) -> np.ndarray:
        """Turn `Block.positions` into row numbers of the input. Needs one pass first."""
        if self.blocks.lengths is not None:
            return positions
        assert self.lengths is not None
        pieces, rows = np.divmod(positions, PIECE_SPAN)
        return np.cumsum([0, *self.lengths])[pieces - 1] + rows

    def _sizes(self) -> list[int] | None:
        """What each piece costs, where that is known before a read."""
        blocks, held = self.blocks, self._executor.held
        if all(key in held for key in blocks.keys):
            sizes = [piece_size(held[key].shape[0], n_values(held[key])) for key in blocks.keys]
            # pandas costs so much per call that a small table of text is quicker in one part.
            return [1] * len(sizes) if blocks.dtype == object and sum(sizes) < 2**21 else sizes
        if blocks.lengths is None:
            return None
        return [piece_size(length, length * blocks.row_size) for length in blocks.lengths]

    def _record(self, receipts: list[Receipt]) -> None:
        self._homes = {r.part: r.cached_at for r in receipts if r.cached_at is not None}
        n_rows = sum(receipt.n_rows for receipt in receipts)
        self.n_reads += 1
        if not self._unread:
            if n_rows != self.n_rows:
                raise ValueError(
                    f"The input had {self.n_rows:,} rows and now has {n_rows:,}. "
                    "It must not change while it is being read."
                )
            return
        self._unread = False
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


def _ignore(_: Block) -> None:
    pass


def count_rows(blocks: Blocks) -> list[int]:
    """The length of each piece. Costs a read, unless the input knows them."""
    if blocks.lengths is not None or not blocks.keys:
        return list(blocks.lengths or ())
    with Runner(replace(blocks, recipe=Recipe(no_columns), extras={}), keep=False) as runner:
        runner.count()
    return list(runner.lengths or ())
