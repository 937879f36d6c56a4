"""Time one library on one job, in a forked process that can be stopped at a time limit."""

import ctypes
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from distributed import Client, LocalCluster
from numba.core.event import install_recorder

import dkmeans
from suite.data import SMALL, Data
from suite.job import COMMAND, Job

#: A job is repeated until it has taken this many seconds, and its best time counts.
SPAN = 0.3
#: Seconds that a peer is given to warm up and get ready, beyond its limit.
SET_UP = 20
#: Memory that is touched and freed just before each measurement: for each row, and at most.
WARM_BYTES_PER_ROW, MOST_WARM_BYTES = 200, 2**31


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    vectors = [flag for flag in ("avx2", "avx512f", "avx512_vnni") if flag in info.split()]
    libraries = (f"{name} {version(name)}" for name in ("scikit-learn", "faiss-cpu"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else os.uname().machine} "
        f"({', '.join(vectors)}), {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{', '.join(libraries)}"
    )


def peak_bytes(pid: int) -> int:
    """The most resident memory that a process has had, or 0 once it has ended."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return 0


def _reset_peak(pid: int) -> int:
    with suppress(OSError):
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_bytes(pid)


def python(*arguments: Any, **environment: Any) -> int:
    """Run Python, and return the peak memory of its process."""
    command, peak = [sys.executable, *map(str, arguments)], 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment) as run:
        while run.returncode is None:
            peak = max(peak, peak_bytes(run.pid))
            with suppress(subprocess.TimeoutExpired):
                run.wait(0.005)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command)
    return peak


@contextmanager
def _forked(function, *arguments) -> Iterator[Any]:
    """Run `function(pipe, *arguments)` in a process group that ends with the block."""

    def start(pipe):
        os.setpgid(0, 0)
        warnings.simplefilter("ignore")
        try:
            function(pipe, *arguments)
        except Exception as error:
            traceback.print_exc()
            pipe.send({"error": f"{type(error).__name__}: {error}".splitlines()[0][:100]})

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


def start_cluster(**options: Any) -> Client:
    """Single-thread worker processes on this machine, which end with the measurement."""
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    return Client(LocalCluster(silence_logs=logging.CRITICAL, **local, **options))


@contextmanager
def shared_cluster() -> Iterator[str]:
    """The address of a worker for each core, with their scheduler in another process."""

    def serve(pipe):
        client = start_cluster()
        pipe.send(client.scheduler.address)
        pipe.recv()

    with _forked(serve) as pipe:
        yield pipe.recv()


def measure(job: Job, who: str, data: Data, limit: float | None, cluster: str | None) -> dict:
    """`seconds`, `peak`, `cost` and `note`; or `seconds` and `over`, past the limit; or `error`."""
    dkmeans.KMeans(2).fit([[0.0], [1.0], [3.0]])  # Starts Numba once, for all the forks.
    with _forked(_contest, job, who, data, cluster) as pipe:
        try:
            if limit and not pipe.poll(limit + SET_UP):
                return {"error": "it did not get ready in time"}
            while isinstance(message := pipe.recv(), str):
                if message == "started" and not pipe.poll(limit):
                    return {"seconds": limit, "over": True}
        except EOFError:
            return {"error": "its process died"}
        return message


def _timed(work) -> tuple[float, Any, bool]:
    """Seconds, the result, and whether Numba compiled meanwhile."""
    with install_recorder("numba:compile") as compiled:
        start = time.perf_counter()
        result = work()
        return time.perf_counter() - start, result, bool(compiled.buffer)


def _contest(pipe, job: Job, who: str, data: Data, cluster: str | None) -> None:
    pids = [os.getpid()]
    if cluster:
        client = Client(cluster)
        pids += client.run(os.getpid).values()
    if not (job.once or job.via == COMMAND):
        job.entries[who](Data(data.home, SMALL))()  # Pays for imports, threads and loading kernels.
    work = job.entries[who](data)
    pids += [child.pid for child in psutil.Process().children(recursive=True)]
    ctypes.CDLL(None).malloc_trim(0)
    pa.default_memory_pool().release_unused()
    # A virtual machine gives idle memory back, and is then ten times slower to hand it out.
    np.ones(min(WARM_BYTES_PER_ROW * data.n_rows, MOST_WARM_BYTES), np.uint8)
    before = sum(map(_reset_peak, pids))
    pipe.send("started")
    seconds, result, compiled = _timed(work)
    pipe.send("finished")
    if compiled and not job.once:
        before = sum(map(_reset_peak, pids))
        seconds, result, _ = _timed(work)
    found = {"peak": result if job.via == COMMAND else sum(map(peak_bytes, pids)) - before}
    # A first run pays for fresh memory, and on workers it may have compiled unseen.
    times = [seconds]
    while not job.once and (sum(times) < SPAN or (len(times) < 2 and (seconds < 1 or cluster))):
        times.append(_timed(work)[0])
    judges = {"cost": job.cost, "note": job.note}
    found |= {name: judge(data, result) for name, judge in judges.items() if judge}
    pipe.send({"seconds": min(times), **found})
