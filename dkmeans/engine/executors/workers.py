"""What happens on a worker: checks before any work, and then each task within its memory."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import dkmeans
from dkmeans.engine import cache, memory
from dkmeans.engine.executors.graphs import run_leaf
from dkmeans.engine.task import Pass

#: What a worker holds once it has loaded Dask, Numba, the kernels and a reader: measured at 260 to 300 MiB.
_LIBRARIES = 275 * 2**20
#: Without Arrow and pandas it is about 200 MiB. A small job is refused only if even that does not fit.
_CORE_LIBRARIES = 200 * 2**20
#: Seconds between a worker's looks at a lease, and at its own memory.
_LEASE_INTERVAL = 1.0

#: For each lease, what lets only as many of its tasks run at once as there is room for.
_turns: dict[str, threading.Semaphore] = {}


def check_cluster(client: Any, probe: Callable[[], None] | None, needs: memory.Needs) -> int:
    """The least room of any worker, or an error that names a process that could not take part."""

    def installed() -> str | None:  # Nested, so that it travels by value and needs no dkmeans.
        try:
            return str(__import__("dkmeans").__version__)
        except (ImportError, AttributeError):
            return None

    # A worker that dies meanwhile is no obstacle.
    for address, version in client.run(installed, on_error="ignore").items():
        check_version(f"The worker at {address}", version, dkmeans.__version__)
    scheduler = f"The scheduler at {client.scheduler.address}"
    check_version(scheduler, client.run_on_scheduler(installed), dkmeans.__version__)
    rooms = []
    for address, fault in client.run(_inspect, probe, needs.least, on_error="return").items():
        if isinstance(fault, int):
            if fault < needs.least:
                raise memory.refusal(str(needs), needs.least, f"the worker at {address}", fault)
            rooms.append(fault)
        elif isinstance(fault, str):
            raise FileNotFoundError(f"The worker at {address} cannot read the input: {fault}")
        elif not isinstance(fault, OSError):
            raise RuntimeError(
                f"The worker at {address} cannot open the input ({fault!r}). "
                "Install the same packages on every machine."
            ) from fault
    return min(rooms, default=needs.least)


def check_version(where: str, found: str | None, wanted: str) -> None:
    if found != wanted:
        has = "cannot import dkmeans" if found is None else f"has dkmeans {found}"
        raise RuntimeError(
            f"{where} {has}, but this program uses dkmeans {wanted}. "
            "Install that version for the scheduler and every worker, and restart them."
        )


async def _inspect(probe: Callable[[], None] | None, wanted: int, dask_worker: Any) -> int | str:
    """This worker's room in bytes, or why it cannot see the input."""
    try:
        if probe:
            await asyncio.to_thread(probe)  # A slow store must not stall the worker's heartbeat.
    except Exception as error:
        return str(error) or repr(error)
    if (room := _room(dask_worker, _LIBRARIES)) >= wanted:
        return room
    memory.trim()
    room = _room(dask_worker, _LIBRARIES)
    if room < wanted <= memory.SMALL:
        return min(_room(dask_worker, _CORE_LIBRARIES), wanted)
    return room


def _room(worker: Any, libraries: int) -> int:
    """The free bytes once the `libraries` are loaded, counting what can be dropped or spilled."""
    unloaded = max(libraries - memory.in_use(), 0)
    managed = worker.state.nbytes - getattr(worker.data, "spilled_total", (0,))[0]
    return int(memory.limit(worker).free - unloaded + cache.used() + managed)


def run_on_worker(
    version: str, lease: str, needs: memory.Needs, room: int, job: Pass, *arguments: Any
) -> Any:
    """One task of a pass."""
    worker = memory.current_worker()
    # This worker may have joined since the cluster was checked.
    check_version(f"The worker at {worker.address}", dkmeans.__version__, version)
    n_tasks = needs.n_tasks(room, worker.state.nthreads)
    if (turn := _turns.setdefault(lease, new := threading.Semaphore(n_tasks))) is new:
        worker.loop.add_callback(_watch_lease, worker, lease)
    most = cache.configured_budget() if job.budget.most is None else job.budget.most
    if most is None and (limit := worker.memory_manager.memory_limit):
        most = int(cache.SHARE * limit)
    with turn:
        return run_leaf(job._replace(budget=cache.Budget(most, needs.total(n_tasks))), *arguments)


async def _watch_lease(worker: Any, name: str) -> None:
    """Drop the cache once the driver has gone, or once Dask has paused this worker for its memory."""
    with suppress(asyncio.CancelledError):
        while not cache.is_released(name) and worker.status.name not in ("closing", "closed"):
            await asyncio.sleep(_LEASE_INTERVAL)
            if worker.status.name == "paused":
                cache.shrink(math.inf)
            with suppress(OSError, RuntimeError):  # The cluster is closing.
                if (await worker.scheduler.get_task_status(keys=[name]))[name] is None:
                    cache.release(name)
    _turns.pop(name, None)
