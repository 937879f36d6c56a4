"""Run a pass on local threads, without the cost of a Dask graph."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from threadpoolctl import ThreadpoolController

from dkmeans.engine.task import merge


def thread_count() -> int:
    return int(dask.config.get("num_workers", None) or CPU_COUNT)


class _Tree:
    """Merges results as they arrive, in an order that depends only on their numbers."""

    def __init__(self, n_leaves: int) -> None:
        self.n_leaves, self.lock, self.root = n_leaves, threading.Lock(), None
        self.waiting: dict[tuple[int, int], dict[int, Any]] = {}

    def add(self, number: int, result: Any) -> None:
        width = self.n_leaves
        while width > 1:
            parent = number // 2
            with self.lock:
                siblings = self.waiting.setdefault((width, parent), {})
                siblings[number] = result
                if len(siblings) < min(2, width - parent * 2):
                    return
                del self.waiting[width, parent]
            result = merge(*(siblings[child] for child in sorted(siblings)))
            number, width = parent, -(-width // 2)
        self.root = result


class _SerialBlas:
    """Holds BLAS to one thread while any pool is open, since the pools already fill the cores."""

    def __init__(self) -> None:
        self.lock, self.n_pools = threading.Lock(), 0
        self.libraries = ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self.lock:
            self.n_pools += 1
            if self.n_pools == 1:
                self.limits = self.libraries.limit(limits=1)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.n_pools -= 1
            if not self.n_pools:
                self.limits.restore_original_limits()


serial_blas = _SerialBlas()


class Threads:
    """A pool in which the calling thread works too, so a single task runs inline."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self._pool: ThreadPoolExecutor | None = None

    def reduce(self, task: Callable[[int], Any], n_tasks: int) -> Any:
        """Merge `task(0)`, `task(1)`, ... The lowest-numbered failure is raised."""
        if n_tasks == 1:
            return task(0)
        tree, numbers, failures = _Tree(n_tasks), iter(range(n_tasks)), dict[int, BaseException]()

        def work() -> None:
            for number in numbers:
                try:
                    tree.add(number, task(number))
                except BaseException as error:
                    failures[number] = error
                if failures:
                    return

        if self._pool is None:
            serial_blas.__enter__()
            self._pool = ThreadPoolExecutor(self.n_threads, thread_name_prefix="dkmeans")
        helpers = [self._pool.submit(work) for _ in range(min(self.n_threads, n_tasks) - 1)]
        try:
            work()
            for helper in helpers:
                helper.result()
        except BaseException as error:  # Ctrl-C, between tasks.
            failures[-1] = error
        if failures:
            raise failures[min(failures)]
        return tree.root

    def close(self) -> None:
        if self._pool is not None:
            pool, self._pool = self._pool, None
            serial_blas.__exit__()
            pool.shutdown()
