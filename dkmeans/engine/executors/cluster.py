"""Run passes on the workers of a `distributed.Client`."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Client, Future, get_worker, wait, worker_client

import dkmeans
from dkmeans.engine import cache
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.executors.graphs import Tick, pass_graph, run_leaf
from dkmeans.engine.executors.workers import check_cluster, check_version
from dkmeans.engine.plan import Part, ancestors, make_parts, make_plan
from dkmeans.engine.task import Pass

#: A cluster that starts without workers is growing: cut the input for at least this many threads.
_GROWING_THREADS = 32
#: Join parts while each thread keeps this many tasks, but no more than a retry can afford to lose.
_TASKS_PER_THREAD, _PARTS_PER_TASK = 8, 4
#: Seconds between a driver's looks at a running pass, and between a worker's looks at a lease.
_PASS_INTERVAL, _LEASE_INTERVAL = 0.25, 1.0

logger = logging.getLogger("dkmeans")
_watched: set[str] = set()


class CacheMiss(Exception):
    """A part is no longer where it was cached."""


class Cluster:
    """Runs the passes of one `Runner`.

    It holds a lease: an empty task under the Runner's name. The scheduler forgets that task when the
    driver goes, even by kill -9, and then each worker drops what it cached.
    """

    can_cache = True

    def __init__(self, name: str, blocks: Blocks, client: Client) -> None:
        self.name, self._blocks, self._client = name, blocks, client
        self.held: dict[Key, Any] = {}  # The values stay on the workers.
        self._cleanup = ExitStack()

    def open(self) -> None:
        client = self._client
        if _in_task():  # Give up this thread, or fits that fill a cluster would wait for ever.
            self._cleanup.enter_context(worker_client())
        lease = client.submit(int, key=self.name)
        self._cleanup.callback(lease.release)
        self.n_threads = sum(client.nthreads().values())
        if not self.n_threads:
            logger.warning("Waiting for a worker to join the cluster.")
            lease.result()  # Unlike wait_for_workers, a task makes an adaptive cluster grow.
            self.n_threads = max(sum(client.nthreads().values()), _GROWING_THREADS)
        check_cluster(client, self._blocks.probe)
        self._cleanup.callback(self._release_workers)
        self.plan = plan = make_plan(self._blocks, hold_pieces=False)
        if keys := list(plan.held):
            self._submit({None: ancestors(plan.graph, keys, set())}, keys, self._cleanup)
        self._shared_work = ancestors(plan.graph, list(plan.repeated), plan.held)

    def cut(self, sizes: Sequence[int] | None) -> list[Part]:
        """Scheduling a task is dear beside summarising a part, so a task takes a few if it can."""
        parts = make_parts(self.plan.pieces, sizes, self.n_threads)
        step = min(len(parts) // (_TASKS_PER_THREAD * self.n_threads), _PARTS_PER_TASK)
        if (
            sizes is None
            or step < 2
            or any(part.inputs != parts[0].inputs or part.n_splits > 1 for part in parts)
        ):
            return parts
        groups = (parts[first : first + step] for first in range(0, len(parts), step))
        return [Part([piece for part in group for piece in part.pieces]) for group in groups]

    def close(self) -> None:
        self._cleanup.close()

    def run(
        self, job: Pass, parts: Sequence[Part], homes: Mapping[int, str], tick: Tick | None
    ) -> Any:
        """Merge the results of all parts. `homes` names the worker that has each cached part."""
        if self._shared_work and len(homes) == len(parts):
            # Dask would redo the work that the pieces share before any task could find its part cached.
            with suppress(CacheMiss):
                return self._run(job, [Part(())] * len(parts), homes, tick, only_cached=True)
        return self._run(job, parts, homes, tick, only_cached=False)

    def _run(
        self,
        job: Pass,
        parts: Sequence[Part],
        homes: Mapping[int, str],
        tick: Tick | None,
        only_cached: bool,
    ) -> Any:
        nodes, leaves, root = pass_graph(job, parts, partial(_on_worker, dkmeans.__version__))
        # Waiting on the leaves themselves would keep all their summaries in memory.
        marks = {(f"done-{leaf[0]}", *leaf[1:]): leaf for leaf in leaves if tick}  # type: ignore[index]
        nodes |= {mark: Task(mark, bool, TaskRef(leaf)) for mark, leaf in marks.items()}
        if not only_cached:
            nodes |= self._shared_work
        by_worker: dict[str | None, dict[Key, Any]] = {None: nodes}
        for number, home in homes.items():
            by_worker.setdefault(home, {})[leaves[number]] = nodes.pop(leaves[number])
        with ExitStack() as cleanup:
            result, *progress = self._submit(by_worker, [root, *marks], cleanup, only_cached)
            n_done = 0
            while not result.done():
                with suppress(TimeoutError):
                    wait([result], _PASS_INTERVAL)
                    break
                if tick:
                    n_before, n_done = n_done, sum(mark.done() for mark in progress)
                    tick(n_done - n_before)
                if only_cached and set(homes.values()) - self._client.nthreads().keys():
                    if tick:
                        tick(-n_done)
                    raise CacheMiss
            return result.result()

    def _submit(
        self,
        by_worker: Mapping[str | None, dict[Key, Any]],
        keys: list[Any],
        cleanup: ExitStack,
        pinned: bool = False,
    ) -> list[Future]:
        """Start computing `keys`, until `cleanup` closes. Unless `pinned`, a worker is only a wish."""
        layers = {
            str(worker): MaterializedLayer(
                nodes, {"workers": [worker], "allow_other_workers": not pinned} if worker else None
            )
            for worker, nodes in by_worker.items()
        }
        graph = HighLevelGraph(layers, {name: set() for name in layers})
        futures = self._client.get(graph, keys, sync=False)
        for future in futures:
            cleanup.callback(future.release)
        return futures

    def _release_workers(self) -> None:
        cache.release(self.name)
        if self._client.status == "running":
            with suppress(OSError):  # Workers that miss this notice that the lease is gone.
                self._client.run(cache.release, self.name, on_error="ignore", callback_timeout=5)


def _in_task() -> bool:
    try:
        get_worker()
    except ValueError:
        return False
    return True


def _on_worker(version: str, job: Pass, number: int, part: Part, *inputs: Any) -> Any:
    worker = get_worker()
    # This worker may have joined since the cluster was checked.
    check_version(f"The worker at {worker.address}", dkmeans.__version__, version)
    if job.owner:
        if not part.pieces and cache.get(job.owner, number) is None:
            raise CacheMiss
        if job.owner not in _watched:
            _watched.add(job.owner)
            worker.loop.add_callback(_watch_lease, worker, job.owner)
        if job.budget is None:
            job = job._replace(budget=_worker_budget(worker))
    return run_leaf(job, number, part, *inputs)


def _worker_budget(worker: Any) -> int | None:
    """The worker's own setting, or else a quarter of its memory limit."""
    budget, limit = cache.configured_budget(), worker.memory_manager.memory_limit
    return limit // 4 if budget is None and limit else budget


async def _watch_lease(worker: Any, name: str) -> None:
    while not cache.is_released(name) and worker.status.name not in ("closing", "closed"):
        await asyncio.sleep(_LEASE_INTERVAL)
        with suppress(OSError):
            if (await worker.scheduler.get_task_status(keys=[name]))[name] is None:
                cache.release(name)
    _watched.discard(name)
