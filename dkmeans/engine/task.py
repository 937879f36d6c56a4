"""What one task of a pass does: read a part, or find it in the cache, and summarise it."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from dask.typing import Key

from dkmeans.engine import cache, memory
from dkmeans.engine.block import Block, join
from dkmeans.engine.plan import FEWEST_VALUES, Part, block_slices, piece_size
from dkmeans.engine.recipe import Recipe, as_is
from dkmeans.engine.rows import n_bytes, n_values, take


def merge(*summaries: Any) -> Any:
    """Combine summaries in row order, changing none of them.

    A summary has a `merge` method, or is a plain tuple of summaries, or is added with `+` (numbers
    and arrays are summed, lists are joined). None stands for no rows.
    """
    return reduce(_merge_two, summaries)


def _merge_two(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if type(first) is tuple:
        return tuple(map(_merge_two, first, second))
    return first.merge(second) if hasattr(first, "merge") else first + second


class Receipt(NamedTuple):
    """What a task learned of its part."""

    part: int
    lengths: Mapping[int, int]  # rows of each piece, skipped ones included
    n_rows: int  # rows that were not skipped
    weight: float
    cached_at: str | None  # the worker's address, or "" outside a cluster


class Pass(NamedTuple):
    """All that the tasks of one pass have in common."""

    summarize: Callable[[Block], Any]
    recipe: Recipe
    extras: Sequence[str]
    check: bool
    owner: str | None  # in the cache, or None to keep nothing
    budget: cache.Budget
    resident: Container[Key]  # inputs that stay in memory anyway, so that views of them are free
    task: str  # passes of one name have summaries of about one size
    most_values: float  # in a block
    release: Callable[[], None] | None  # see `Blocks.release`


def run_part(
    job: Pass, number: int, part: Part, inputs: Mapping[Key, Any]
) -> tuple[Any, list[Receipt]]:
    """Summarise one part. Safe to run twice, and the same with or without the cache."""
    summary = None
    cache.give_way(job.budget)
    if job.owner and (found := cache.get(job.owner, number)):
        blocks, receipt = found
        for block in blocks:
            summary = _merge_two(summary, _summarize(job, block, cached=True))
        return summary, [receipt]
    if not part.pieces:
        raise cache.CacheMiss

    lengths: dict[int, int] = {}
    kept: list[Block] | None = [] if job.owner else None
    n_rows, weight, size = 0, 0.0, 0
    held = [inputs[key] for key in part.inputs if key in job.resident]
    held = [value for value in held if isinstance(value, np.ndarray)]
    for block in _joined(_read(job, part, inputs, lengths), job.recipe.fewest_values):
        if job.owner and kept is not None:
            block, cost = _compact(block, held, job.budget)
            size += cost
            # Reserve the room now, or every thread would count on the same free bytes.
            kept = [*kept, block] if cache.put(job.owner, number, None, size, job.budget) else None
        n_rows += block.n_rows
        weight += block.n_rows if block.weights is None else float(block.weights.sum())
        summary = _merge_two(summary, _summarize(job, block, cached=kept is not None))
    receipt = Receipt(
        number, lengths, n_rows, weight, getattr(memory.current_worker(), "address", "")
    )
    if not (
        job.owner
        and kept is not None
        and cache.put(job.owner, number, (kept, receipt), size, job.budget)
    ):
        receipt = receipt._replace(cached_at=None)
    return summary, [receipt]


def _summarize(job: Pass, block: Block, cached: bool) -> Any:
    token = cache.current.set((job.owner, job.budget) if job.owner and cached else None)
    try:
        return job.summarize(block)
    finally:
        cache.current.reset(token)
        if job.release:
            job.release()


def _read(
    job: Pass, part: Part, inputs: Mapping[Key, Any], lengths: dict[int, int]
) -> Iterator[Block]:
    kept = bool(job.owner) and job.budget.most != 0
    for piece in part.pieces:
        X, *values = piece.read(inputs)
        extras = dict(zip(job.extras, values, strict=True))
        extras |= {name: pick(X) for name, pick in job.recipe.picks.items()}
        length = lengths[piece.number] = X.shape[0]
        for name, values in extras.items():
            if len(values) != length:
                raise ValueError(
                    f"A block of X has {length} rows but {len(values)} {name}. "
                    "Give one value for each row, in the same partitions or with known chunk sizes."
                )
        for rows in block_slices(X, part.split, part.n_splits, job.most_values, kept):
            cut = as_is if rows.stop - rows.start == length else partial(take, which=rows)
            some = {name: cut(values) for name, values in extras.items()}
            block = job.recipe.make(cut(X), piece.start + rows.start, some, job.check)
            if block.n_rows:
                yield block


def _joined(blocks: Iterator[Block], fewest_values: int | None) -> Iterator[Block]:
    """Join runs of tiny blocks, whose summaries would cost more than their rows."""
    run: list[Block] = []
    size = 0
    for block in blocks:
        run.append(block)
        size += piece_size(block.n_rows, n_values(block.X))
        if size >= (fewest_values or FEWEST_VALUES):
            yield join(run)
            run, size = [], 0
    if run:
        yield join(run)


def _compact(block: Block, held: Sequence[np.ndarray], budget: cache.Budget) -> tuple[Block, int]:
    """The block as it is best kept, and the bytes that keeping it would add."""

    def cost(values: Any) -> int:
        if isinstance(values, np.ndarray) and (
            _is_mapped(values) or any(np.may_share_memory(values, value) for value in held)
        ):
            return 0
        return n_bytes(values)

    X = block.X
    scattered = isinstance(X, np.ndarray) and not X.flags.c_contiguous and not _is_mapped(X)
    if scattered and cache.has_room(X.nbytes, budget):
        block = block._replace(X=np.ascontiguousarray(X))
    return block, sum(
        cost(v) for v in (block.X, block.offsets, *block.extras.values()) if v is not None
    )


def _is_mapped(values: Any) -> bool:
    """Whether these are pages of a file, which the system caches by itself."""
    while (base := getattr(values, "base", None)) is not None:
        values = base
    return isinstance(values, mmap.mmap)
