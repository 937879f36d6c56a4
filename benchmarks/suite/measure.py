"""Time one library on one job, in a forked process that can be stopped at a time limit."""

import ctypes
import logging
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from distributed import Client, LocalCluster
from timing import peak_bytes, reset_peak, timed

from suite.data import MEDIUM, SMALL, Data
from suite.interfaces import COMMAND
from suite.job import US, Job

#: A job is repeated until it has taken this many seconds, and its best time counts.
SMALL_SPAN, SPAN = 0.1, 0.5
#: A job that takes less than this runs at least twice.
SHORT = 0.7
#: Memory that is touched and freed just before each measurement.
WARM_BYTES_PER_ROW = 200


class Cluster(NamedTuple):
    address: str
    pids: list[int]


@contextmanager
def forked(function, *arguments) -> Iterator[Any]:
    """Run `function(pipe, *arguments)` in a process group that ends with the block."""

    def start(pipe):
        os.setpgid(0, 0)
        warnings.simplefilter("ignore")
        function(pipe, *arguments)

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=start, args=(theirs,))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def apart(function) -> None:
    """Call `function` in another process, since a fork does not survive some libraries' threads."""
    with forked(lambda pipe: pipe.send(function())) as pipe:
        pipe.recv()


@contextmanager
def local_cluster() -> Iterator[Cluster]:
    """A single-thread worker process for each core."""

    def serve(pipe):
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with (
            LocalCluster(threads_per_worker=1, silence_logs=logging.CRITICAL, **options) as cluster,
            Client(cluster) as client,
        ):
            pipe.send(Cluster(cluster.scheduler_address, list(client.run(os.getpid).values())))
            pipe.recv()
        pipe.send(None)

    with forked(serve) as pipe:
        yield pipe.recv()
        pipe.send(None)
        pipe.recv()


def measure(job: Job, who: str, data: Data, limit: float | None, cluster: Cluster | None) -> dict:
    """`seconds`, `peak` and `cost`; or `seconds` and `over`, past the limit; or an `error`."""
    with forked(_contest, job, who, data, cluster) as pipe:
        try:
            pipe.recv()
            if not pipe.poll(limit):
                return {"seconds": limit, "over": True}
            pipe.recv()
            return pipe.recv()
        except EOFError:
            return {"error": True}  # The process has printed why.


def _contest(pipe, job: Job, who: str, data: Data, cluster: Cluster | None) -> None:
    if cluster:
        _client = Client(cluster.address)
    entry, small, command = job.entries[who], data.n_rows <= SMALL, job.via == COMMAND
    if not command:
        entry(Data(data.home, SMALL))()  # Pays for imports, thread pools and loading kernels.
    work = entry(data)
    ctypes.CDLL(None).malloc_trim(0)
    pa.default_memory_pool().release_unused()
    # A virtual machine gives idle memory back, and is then ten times slower to hand it out.
    np.ones(WARM_BYTES_PER_ROW * data.n_rows, np.uint8)
    pids = ["self", *(cluster.pids if cluster else ())]
    before = sum(map(reset_peak, pids))
    pipe.send("started")
    seconds, result = timed(work)
    pipe.send("finished")
    peak = result if command else sum(map(peak_bytes, pids)) - before
    cost, result = job.cost and job.cost(data, result), None
    # A first run pays for fresh memory, and ours may have compiled a kernel.
    again = seconds < SHORT or (who == US and data.n_rows <= MEDIUM and (small or not command))
    until = time.perf_counter() + (SMALL_SPAN if small else SPAN) - seconds
    while again or time.perf_counter() < until:
        seconds, again = min(seconds, timed(work).seconds), False
    pipe.send({"seconds": seconds, "peak": peak, "cost": cost})
