"""Run passes on the workers of a `distributed.Client`."""

from __future__ import annotations

import uuid
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import dask.config
from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Client, Future, worker_client

import dkmeans
from dkmeans.engine import cache, memory
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.cache import CacheMiss
from dkmeans.engine.executors.graphs import FAN_IN, PassGraph, Tick, annotated, pass_graph
from dkmeans.engine.executors.threads import MergeTree
from dkmeans.engine.executors.watchdog import Watchdog
from dkmeans.engine.executors.workers import check_cluster, run_on_worker
from dkmeans.engine.plan import Part, ancestors, make_parts, make_plan
from dkmeans.engine.task import Pass

#: A cluster that starts without workers is growing: cut the input for at least this many threads.
_GROWING_THREADS = 32
#: Join parts while each thread keeps this many tasks, but no more than a retry can afford to lose.
_TASKS_PER_THREAD, _PARTS_PER_TASK = 8, 4
#: Seconds between a driver's looks at a running pass.
_PASS_INTERVAL = 0.25
#: A worker that merges holds its inputs, and their sum as it grows and as it is sent.
_MERGE_COPIES = FAN_IN + 4
#: The room in which a worker can merge any sample that a fit draws.
_AMPLE = 3 * 2**30
_LARGE_GRAPHS = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


class Cluster:
    """Runs the passes of one `Runner`.

    It holds a lease: an empty task under the Runner's name. The scheduler forgets that task when the
    driver goes, even by kill -9, and then each worker drops what it cached.
    """

    def __init__(self, name: str, blocks: Blocks, client: Client) -> None:
        self.name, self._blocks, self._client = name, blocks, client
        self.can_cache = True
        self.held: dict[Key, Any] = {}  # The values stay on the workers.
        self._cleanup = ExitStack()
        self._watchdog = Watchdog(client)
        self._has_left_work = False  # whether workers may have cached blocks or running tasks
        self._sizes: dict[str, int] = {}  # of the last summary of each kind of pass

    def open(self, needs: memory.Needs) -> None:
        merging = needs._replace(piece=0)
        memory.require(merging.least + needs.driver, str(merging))
        with self._explaining():
            self._open(needs)

    def _open(self, needs: memory.Needs) -> None:
        client, self._needs = self._client, needs
        # A fit inside a task frees its thread, or fits on every thread would leave none for their passes.
        if memory.current_worker():
            self._cleanup.enter_context(worker_client())
        lease = client.submit(int, key=self.name)
        self._cleanup.callback(lease.release)
        self._cleanup.enter_context(self._watchdog)
        self._watchdog.threads = client.nthreads()
        self.n_threads = sum(self._watchdog.threads.values())
        if not self.n_threads:
            self._watchdog.no_workers()
            lease.result()  # Unlike wait_for_workers, a task makes an adaptive cluster grow.
            self.n_threads = max(sum(client.nthreads().values()), _GROWING_THREADS)
        self.room = check_cluster(client, self._blocks.probe, needs)
        self.working = needs.total(1)
        self.can_cache = self.room > needs.total(1) + memory.SMALL
        self._cleanup.callback(self._release_workers)
        self.plan = plan = make_plan(self._blocks, hold_pieces=False, annotated=True)
        if keys := list(plan.held):
            self._submit(ancestors(plan.graph, keys, set()), keys, self._cleanup)
        self._shared_work = ancestors(plan.graph, list(plan.repeated), plan.held)

    def cut(self, sizes: Sequence[int] | None) -> list[Part]:
        """Scheduling a task is dear beside summarising a part, so a task takes a few if it can."""
        parts = make_parts(pieces := self.plan.pieces, sizes, self.n_threads)
        # Bound the pieces in a task, since its share of a sample may be all of its rows.
        most = max(self.room // (2 * self._needs.total(1) + 1), 1)
        if sizes is None and self.room < _AMPLE and len(parts[0].pieces) > most:
            return [Part(pieces[first : first + most]) for first in range(0, len(pieces), most)]
        step = min(len(parts) // (_TASKS_PER_THREAD * self.n_threads), _PARTS_PER_TASK, most)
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
        with self._explaining():
            if self._shared_work and len(homes) == len(parts):
                # Dask would redo the work that the pieces share before a task found its part cached.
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
        self._has_left_work = True
        leaf = partial(run_on_worker, dkmeans.__version__, self.name, self._needs, self.room)
        graph = pass_graph(job, parts, leaf)
        wishes = {
            graph.leaves[number]: {"workers": [home], "allow_other_workers": not only_cached}
            for number, home in homes.items()
        }
        # A summary of unknown size may be a sample, which is no larger than the input.
        rows = 8 * (self._blocks.n_rows or _AMPLE) * (self._blocks.row_size + 4)
        size = self._sizes.get(job.task, self._needs.model + min(rows, _AMPLE) // _MERGE_COPIES * 3)
        on_driver = self.room < self._needs.total(0) + min(
            _MERGE_COPIES * size, _AMPLE + _MERGE_COPIES * self._needs.model
        )
        with ExitStack() as cleanup:
            run = _Run(
                self, graph, wishes, cleanup, tick, set(homes.values()) if only_cached else None
            )
            try:
                result = run.merged_here() if on_driver and len(parts) > 1 else run.merged_there()
            except CacheMiss:
                run.tick(-run.n_done)
                raise
        self._has_left_work = job.owner is not None
        if self.room < _AMPLE + _MERGE_COPIES * self._needs.model:
            self._sizes[job.task] = sizeof(result[0])
        return result

    def _submit(
        self,
        nodes: Mapping[Key, Any],
        keys: Sequence[Key],
        cleanup: ExitStack,
        wishes: Mapping[Key, Any] | None = None,
    ) -> list[Future]:
        """Start computing `keys`, until `cleanup` closes."""
        graph = annotated(nodes, {**self._blocks.annotations, **(wishes or {})}, uuid.uuid4().hex)
        # A large model must travel with each pass, so Dask's advice on large graphs is of no use.
        with dask.config.set(_LARGE_GRAPHS if self._needs.model > 2**20 else {}):
            futures = self._client.get(graph, list(keys), sync=False)
        for future in futures:
            cleanup.callback(future.release)
        return futures

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Dask says only that a future was cancelled, or a connection closed."""
        try:
            yield
        except (CancelledError, OSError, RuntimeError, AttributeError) as error:
            if self._watchdog.has_lost_scheduler():
                raise self._watchdog.lost_scheduler() from error
            raise

    def _release_workers(self) -> None:
        cache.release(self.name)
        if self._client.status == "running" and self._has_left_work:
            with suppress(OSError):  # Workers that miss this notice that the lease is gone.
                self._client.run(cache.release, self.name, on_error="ignore", callback_timeout=5)


class _Run:
    """One pass under way. With `homes`, every part is cached on one of those workers."""

    def __init__(
        self,
        cluster: Cluster,
        graph: PassGraph,
        wishes: dict[Key, Any],
        cleanup: ExitStack,
        tick: Tick | None,
        homes: set[str] | None,
    ) -> None:
        self.cluster, self.graph, self.homes = cluster, graph, homes
        self.wishes = wishes
        self.submit = partial(cluster._submit, cleanup=cleanup, wishes=wishes)
        self.shared_work = {} if homes else cluster._shared_work
        self.shown, self.tick, self.n_done = bool(tick), tick or bool, 0
        self.finished: SimpleQueue[Future] = SimpleQueue()

    def merged_there(self) -> Any:
        """By a tree of tasks."""
        nodes, leaves, root, _ = self.graph
        # Waiting on the leaves themselves would keep all their summaries in memory.
        name = f"dkmeans-done-{uuid.uuid4().hex}"
        marks: dict[Key, Task] = {
            (name, i): Task((name, i), bool, TaskRef(leaf))
            for i, leaf in enumerate(leaves if self.shown else ())
        }
        self._start(nodes | marks | self.shared_work, [root, *marks])
        while (future := self._next()).key != root:
            self._count()
        return future.result()

    def merged_here(self) -> Any:
        """Summaries that no worker could hold together come straight to the driver, a few at a time."""
        nodes, leaves, _, shared = self.graph
        numbers, tree = {leaf: i for i, leaf in enumerate(leaves)}, MergeTree(len(leaves))
        self.submit({shared: nodes[shared]}, [shared])
        # A spare task keeps each thread busy while its last result is fetched, if there is room.
        spare = self.cluster.room >= self.cluster._needs.total(1) + self.cluster._needs.model
        waiting: dict[str | None, deque[Key]] = {}
        for leaf in leaves:
            home = self.wishes[leaf]["workers"][0] if leaf in self.wishes else None
            waiting.setdefault(home, deque()).append(leaf)
        running: dict[Key, str | None] = {}
        for _ in leaves:
            if keys := self._deal(waiting, running, 1 + spare):
                self._start({key: nodes[key] for key in keys} | self.shared_work, keys)
            future = self._next()
            tree.add(numbers[future.key], future.result())
            future.release()
            del running[future.key]
            self._count()
        return tree.root

    def _deal(
        self, waiting: dict[str | None, deque[Key]], running: dict[Key, str | None], depth: int
    ) -> list[Key]:
        """Tasks for each worker with an idle thread: those that it has cached, or else any.

        Left to itself, the scheduler would send so few tasks to wherever the model is.
        """
        busy, dealt = Counter(running.values()), []
        places: dict[Any, int] = {at: depth * n for at, n in self.cluster._watchdog.threads.items()}
        # Submit all together, so that they share their work and are not moved.
        if self.shared_work or self.homes or not places:
            places = {None: len(self.graph.leaves) if places else 1}
        for worker, count in places.items():
            for _ in range(count - busy[worker]):
                queue = waiting.get(worker) or waiting.get(None) or max(waiting.values(), key=len)
                if queue:
                    dealt.append(leaf := queue.popleft())
                    running[leaf] = worker
                    if worker:
                        self.wishes[leaf] = {"workers": [worker], "allow_other_workers": True}
        return dealt

    def _start(self, nodes: Mapping[Key, Any], keys: Sequence[Key]) -> None:
        for future in self.submit(nodes, keys):
            future.add_done_callback(self.finished.put)

    def _next(self) -> Future:
        while True:
            with suppress(Empty):
                return self.finished.get(timeout=_PASS_INTERVAL)
            self.cluster._watchdog.check()
            if self.homes and self.homes - self.cluster._client.nthreads().keys():
                raise CacheMiss

    def _count(self) -> None:
        self.n_done += 1
        self.tick(1)
