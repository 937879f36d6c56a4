"""Decoded blocks, kept between passes within one budget for the whole process.

Passes visit blocks in a cycle, so evicting the oldest would never hit. The first blocks to fit stay.
"""

import threading
from collections import deque
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

import dask.config
import psutil
from dask.utils import parse_bytes

from dkmeans.engine.block import Block

#: The owner and the budget, while a task summarises a block that is cached.
current: ContextVar[tuple[str, int | None] | None] = ContextVar("current", default=None)

_lock = threading.Lock()
_entries: dict[str, dict[Hashable, tuple[Any, int]]] = {}
_closed: deque[str] = deque(maxlen=1000)
_used = 0


def configured_budget() -> int | None:
    """`dkmeans.cache` from Dask's config, in bytes, or None for the default."""
    value = dask.config.get("dkmeans.cache", None)
    try:
        budget = None if value is None else parse_bytes(value)
    except (ValueError, AttributeError, OverflowError):
        budget = -1
    if isinstance(value, bool) or (budget is not None and budget < 0):
        raise ValueError(f'dkmeans.cache is {value!r}. Set it to a size, such as "2 GB" or 0.')
    return budget


def _fits_by_default(size: int) -> bool:
    """Whether `size` is within a quarter of the memory limit."""
    # The limit is no less than what the process holds, which often spares a slow import.
    if size <= 2**25 or 4 * size <= psutil.Process().memory_info().rss:
        return True
    from distributed.system import MEMORY_LIMIT

    return 4 * size <= int(MEMORY_LIMIT)


def used() -> int:
    """The bytes that this process has cached."""
    return _used


def has_room(size: int, budget: int | None) -> bool:
    if budget is None:
        return _fits_by_default(_used + size)
    return size == 0 or _used + size <= budget


def get(owner: str, number: Hashable) -> Any:
    """What `owner` stored under `number` in this process, or None."""
    return _entries.get(owner, {}).get(number, (None,))[0]


def put(owner: str, number: Hashable, value: Any, size: int, budget: int | None) -> bool:
    """Keep `value` if its `size` in bytes fits. Returns whether it was kept.

    A value of None reserves room for one that is still being read. A later `put` takes over that
    room, or gives it up if it does not fit.
    """
    global _used
    with _lock:
        if get(owner, number) is not None:
            return True
        _used -= _entries.get(owner, {}).pop(number, (None, 0))[1]
        if owner in _closed or not has_room(size, budget):
            return False
        _entries.setdefault(owner, {})[number] = value, size
        _used += size
        return True


def block_state(block: Block, topic: Hashable, size: int) -> list[Any] | None:
    """A list that outlives the pass, for `size` bytes that make the next one cheaper, if there is room.

    Pop the state before changing it and append it afterwards, so that a task that is interrupted,
    or runs twice at once, never sees it half changed.
    """
    if (place := current.get()) is None:
        return None
    (owner, budget), key = place, (block.start, topic)
    if get(owner, key) is None:
        put(owner, key, [], size, budget)
    return get(owner, key)


def release(owner: str) -> None:
    """Drop all that `owner` stored, and refuse whatever its unfinished tasks still bring."""
    global _used
    with _lock:
        _closed.append(owner)
        _used -= sum(size for _, size in _entries.pop(owner, {}).values())


def is_released(owner: str) -> bool:
    with _lock:
        return owner in _closed
