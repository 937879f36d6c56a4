"""Decoded blocks, kept between passes within one budget for the whole process.

Passes visit blocks in a cycle, so evicting the oldest would never hit. The first blocks to fit stay,
and the last to come are the first to go when memory runs short.
"""

import threading
import time
from collections import deque
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

import dask.config
from dask.utils import parse_bytes

from dkmeans.engine import memory
from dkmeans.engine.block import Block

#: By default the cache takes at most `SHARE` of the memory limit. It always leaves `_MARGIN` of it
#: free, which on a Dask worker is the gap between the spill and pause thresholds.
SHARE, _MARGIN = 0.25, 0.1
#: Seconds for which a look at the free memory holds, since a look costs as much as a small block.
_FRESH = 0.05


class Budget(NamedTuple):
    """In bytes."""

    most: int | None = None  # None for the default
    working: int = 0  # what running tasks need besides


class CacheMiss(Exception):
    """A part is no longer where it was cached."""


#: The owner and the budget, while a task summarises a block that is cached.
current: ContextVar[tuple[str, Budget] | None] = ContextVar("current", default=None)

_lock = threading.Lock()
_entries: dict[tuple[str, Hashable], tuple[Any, int]] = {}
_closed: deque[str] = deque(maxlen=1000)
_used = 0
#: When the free memory was last looked at, the limit then, and what the cache held.
_look = -_FRESH, memory.Limit(0, 0), 0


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


def used() -> int:
    """The bytes that this process has cached."""
    return _used


def _limit() -> memory.Limit:
    global _look
    if time.monotonic() - _look[0] > _FRESH:
        _look = time.monotonic(), memory.limit(), _used
    _, (total, free), held = _look
    return memory.Limit(total, free + held - _used)


def has_room(size: int, budget: Budget) -> bool:
    if not size or (budget.most is not None and _used + size > budget.most):
        return not size
    if _used + size <= memory.SMALL:
        return True
    total, free = _limit()
    within = budget.most is not None or _used + size <= SHARE * total
    return within and size + budget.working + _MARGIN * total <= free


def give_way(budget: Budget) -> None:
    """Shrink, if something else has taken half of the room that the cache left free."""
    if _used > memory.SMALL:
        total, free = _limit()
        if free < (wanted := budget.working + _MARGIN * total) / 2:
            shrink(wanted - free)


def shrink(n_bytes: float) -> None:
    """Drop the latest entries, until they come to `n_bytes`."""
    global _used, _look
    with _lock:
        target = _used - n_bytes
        for key in reversed(list(_entries)):
            if _used > target and _entries[key][1]:
                _used -= _entries.pop(key)[1]
    memory.trim()
    _look = -_FRESH, *_look[1:]


memory.caches.append(shrink)


def get(owner: str, number: Hashable) -> Any:
    """What `owner` stored under `number` in this process, or None."""
    return _entries.get((owner, number), (None,))[0]


def put(owner: str, number: Hashable, value: Any, size: int, budget: Budget) -> bool:
    """Keep `value` if its `size` in bytes fits. Returns whether it was kept.

    A value of None reserves room for one that is still being read. A later `put` takes over that
    room, or gives it up if it does not fit.
    """
    global _used
    with _lock:
        if get(owner, number) is not None:
            return True
        reserved = _entries.pop((owner, number), (None, 0))[1]
        if owner in _closed or not has_room(size - reserved, budget):
            _used -= reserved
            return False
        _entries[owner, number] = value, size
        _used += size - reserved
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
        _used -= sum(_entries.pop(key)[1] for key in list(_entries) if key[0] == owner)


def is_released(owner: str) -> bool:
    with _lock:
        return owner in _closed


def start_afresh() -> None:
    """In a forked child, which has none of the threads that held the lock or the entries."""
    global _lock, _used
    _lock, _used = threading.Lock(), 0
    _entries.clear()
