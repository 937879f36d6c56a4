"""Rows that the driver holds, lent to a cluster's workers for many short passes."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from itertools import cycle
from typing import Any

from distributed import Client, Future, KilledWorker

from dkmeans.engine.block import Block
from dkmeans.engine.rows import Rows, n_bytes, take
from dkmeans.engine.task import merge

#: Blocks for each thread, so that all finish together, and the most bytes in one message.
_BLOCKS_EACH, _MOST_BYTES = 2, 2**27


class Resident:
    """Keeps blocks of `rows` on the workers. A pass that loses any is left to `at_home`."""

    def __init__(self, client: Client, rows: Rows, at_home: Callable[..., Any]) -> None:
        self._client, self._rows, self._at_home = client, rows, at_home
        self._blocks: list[Future] = []
        self._threads: dict[str, int] = {}

    def reduce(self, summarize: Callable[[Block], Any]) -> Any:
        client = self._client
        try:
            if (threads := client.nthreads()) != self._threads:
                self._scatter(threads)
            if self._blocks:
                job = self._put(summarize, broadcast=True)
                tasks = [client.submit(_run, job, block, pure=False) for block in self._blocks]
                return merge(*client.gather(tasks))
        except (CancelledError, KilledWorker, OSError, TimeoutError):
            self._threads = {}
        return self._at_home(summarize)

    def close(self) -> None:
        self._blocks = []

    def _scatter(self, threads: dict[str, int]) -> None:
        """Share the rows out anew, since workers have come or gone."""
        self._blocks, self._threads = [], threads
        seats = [address for address, count in threads.items() for _ in range(count)]
        if not seats:
            return
        each = max(_BLOCKS_EACH, -(-n_bytes(self._rows) // (_MOST_BYTES * len(seats))))
        n_rows, count = self._rows.shape[0], each * len(seats)
        for number, address in zip(range(count), cycle(seats)):
            start, stop = n_rows * number // count, n_rows * (number + 1) // count
            block = Block(take(self._rows, slice(start, stop)), start, {})
            self._blocks.append(self._put(block, workers=[address]))

    def _put(self, value: Any, **where: Any) -> Future:
        key = f"dkmeans-resident-{uuid.uuid4().hex}"
        future: Future = self._client.scatter({key: _Whole(value)}, **where)[key]
        return future


class _Whole:
    """Hides a tuple from Dask, which would take it apart."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __sizeof__(self) -> int:
        return n_bytes(self.value.X) if isinstance(self.value, Block) else 0


def _run(job: _Whole, block: _Whole) -> Any:
    return job.value(block.value)
