"""Per-block state that makes the next pass cheaper. It is only ever a cache, within the same budget."""

from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

from dkmeans.engine import cache
from dkmeans.engine.block import Block

#: The cache's owner and budget, while a task summarises a part that is cached.
shelf: ContextVar[tuple[str, int | None] | None] = ContextVar("shelf", default=None)


def notes_on(block: Block, topic: Hashable, size: int) -> list[Any] | None:
    """A list that outlives the pass, for `size` bytes of state, or None if there is no room.

    Pop the state before changing it and append it afterwards, so that a task that is interrupted,
    or runs twice at once, never sees it half changed.
    """
    if (place := shelf.get()) is None:
        return None
    (owner, budget), key = place, (block.start, topic)
    if cache.get(owner, key) is None:
        cache.put(owner, key, [], size, budget)
    return cache.get(owner, key)
