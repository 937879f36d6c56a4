"""How passes scale on a cluster whose scheduler and workers are processes on this machine.

python benchmarks/scaling.py workers small.zarr    # a store from `streaming.py make`
python benchmarks/scaling.py overhead [--blocks 10000]
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import Client, SubprocessCluster
from streaming import N_FEATURES, K
from timing import timed

import dkmeans
from dkmeans.algorithms.kmeans.totals import block_totals
from dkmeans.engine.executors.cluster import Cluster
from dkmeans.engine.plan import Part
from dkmeans.engine.runner import Runner
from dkmeans.inputs.dispatch import as_blocks
from dkmeans.kernels.nearest.centers import Centers


@contextmanager
def cluster(n_workers: int) -> Iterator[Client]:
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.ERROR,
    }
    with (
        SubprocessCluster(n_workers=n_workers, threads_per_worker=1, **options) as processes,
        Client(processes) as client,
    ):
        client.wait_for_workers(n_workers)
        yield client


def workers(path: Path, n_passes: int, cache: str) -> None:
    """Lloyd passes on two single-thread workers, and then on one of them."""
    start = zarr.open_array(path, mode="r")[:K]
    model = dkmeans.KMeans(K, init=start, max_iter=n_passes - 1, tol=0)
    seconds = {}
    with cluster(2) as client, dask.config.set({"dkmeans.cache": cache}):
        model.fit(path)  # Workers load their kernels, and the files reach the page cache.
        for n_workers in (2, 1):
            client.retire_workers(list(client.nthreads())[n_workers:])
            seconds[n_workers] = np.median([timed(model.fit, path)[0] for _ in range(3)])
    one, two = seconds[1], seconds[2]
    print(f"one worker {one:.2f} s, two {two:.2f} s ({one / two:.2f}x)")


def overhead(n_blocks: int) -> None:
    """CPU time per block outside the workers. Blocks are tiny, but are not joined as they would be."""
    centers = np.random.default_rng(0).normal(size=(K, N_FEATURES))
    totals = partial(block_totals, Centers(centers), False)
    with (
        tempfile.TemporaryDirectory() as folder,
        cluster(2) as client,
        dask.config.set({"dkmeans.cache": 0}),
        patch.object(Cluster, "cut", lambda self, _: [Part([p]) for p in self.plan.pieces]),
    ):
        shape, chunks = (n_blocks, N_FEATURES), (1, N_FEATURES)
        zarr.create_array(folder, shape=shape, chunks=chunks, dtype="f4")
        with Runner(as_blocks(da.from_zarr(folder)[:20])) as runner:
            runner.reduce(totals)

        def clocks() -> np.ndarray:
            return np.array([time.process_time(), client.run_on_scheduler(time.process_time)])

        before = clocks()
        with Runner(as_blocks(da.from_zarr(folder))) as runner:
            opened = clocks()
            seconds, _ = timed(runner.reduce, totals)
            passed = clocks()
    for name, spent in ("once per fit", opened - before), ("each pass", passed - opened):
        driver, scheduler = spent / n_blocks * 1e3
        print(f"{name}: driver {driver:.3f} ms, scheduler {scheduler:.3f} ms per block")
    print(f"the pass over {n_blocks:,} blocks took {seconds:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    jobs = parser.add_subparsers(dest="job", required=True)
    job = jobs.add_parser("workers")
    job.add_argument("store", type=Path)
    job.add_argument("--passes", type=int, default=2)
    job.add_argument("--cache", default="0", help="each worker's budget")
    jobs.add_parser("overhead").add_argument("--blocks", type=int, default=10_000)
    options = parser.parse_args()
    if options.job == "workers":
        workers(options.store.absolute(), options.passes, options.cache)
    else:
        overhead(options.blocks)
