"""A grid of widths, k, estimators and worker sizes. Each cell must finish or be refused at once.

    python benchmarks/memory.py [--workers 450MB 1GB] [--cells KMeans:768:1000 given:768:20000]

It exits with 1 if a worker was killed, or paused for long.
"""

import argparse
import logging
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from distributed import Client, LocalCluster

import dkmeans

#: Estimator, features and clusters. "given" is KMeans from given centres.
CELLS = [
    *("KMeans:32:8", "KMeans:32:1000", "KMeans:768:8", "KMeans:768:1000"),
    *("given:32:20000", "given:768:5000", "given:768:20000", "given:4096:20000"),
    *("MiniBatchKMeans:768:1000", "BisectingKMeans:768:100", "KMedoids:32:20"),
    *("GaussianMixture:32:20", "GaussianMixture:768:8", "PCA:768:20", "PCA:4096:20"),
]
#: Seconds for which a worker may be paused, and within which a refusal must come.
LONG = 10


def table(folder: Path, width: int, megabytes: int) -> tuple[str, np.ndarray]:
    """Parquet files of 20 MB if the rows are narrow, or else one .npy file. Also the first rows."""
    rng, n_rows = np.random.default_rng(0), megabytes * 2**18 // width
    path = folder / f"{width}.npy"
    if not path.exists():
        centers = rng.standard_normal((2000, width), np.float32)
        rows = np.lib.format.open_memmap(path, "w+", np.float32, (n_rows, width))
        for part, some in enumerate(np.array_split(rows, megabytes // 20)):
            some[:] = rng.choice(centers, len(some)) + rng.standard_normal(some.shape, np.float32)
            if width < 100:
                frame = pd.DataFrame(some).add_prefix("c")
                frame.to_parquet(folder / f"{width}-{part}.parquet", use_dictionary=False)
    return str(folder / f"{width}-*.parquet" if width < 100 else path), np.load(path, "r")


class Watch(threading.Thread):
    """The workers' peak memory, and the longest time for which one was paused."""

    def __init__(self, cluster: LocalCluster) -> None:
        super().__init__(daemon=True)
        self.cluster, self.peak, self.paused, self.over = cluster, 0, 0.0, threading.Event()

    def run(self) -> None:
        running = time.monotonic()
        while not self.over.wait(0.02):
            for nanny in self.cluster.workers.values():
                if nanny.pid and psutil.pid_exists(nanny.pid):
                    self.peak = max(self.peak, psutil.Process(nanny.pid).memory_info().rss)
            if all(
                w.status.name != "paused" for w in list(self.cluster.scheduler.workers.values())
            ):
                running = time.monotonic()
            self.paused = max(self.paused, time.monotonic() - running)


def run(cell: str, limit: str, folder: Path, megabytes: int) -> bool:
    name, width, k = (int(word) if word.isdecimal() else word for word in cell.split(":"))
    path, rows = table(folder, int(width), megabytes)
    if name == "given":
        model = dkmeans.KMeans(int(k), init=np.array(rows[: int(k)]), max_iter=1)
    else:
        model = getattr(dkmeans, str(name))(k, random_state=0)
        if name == "GaussianMixture":
            model.set_params(max_iter=2, init_params="random_from_data")
    # Kernels are compiled here, once, and not by each worker.
    dkmeans.KMeans(8, max_iter=1, random_state=0).fit(np.array(rows[:2000]))
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2, memory_limit=limit, silence_logs=logging.ERROR, **options
        ) as cluster,
        Client(cluster),
    ):
        before, watch, start = set(cluster.scheduler.workers), Watch(cluster), time.monotonic()
        watch.start()
        try:
            model.fit(path)
            outcome, good = "finished", True
        except MemoryError as error:
            outcome, good = f"refused: {error}", time.monotonic() - start < LONG
        watch.over.set()
        killed = len(before - set(cluster.scheduler.workers))
        print(
            f"{limit:>6} {cell:<26} {time.monotonic() - start:6.1f} s, peak {watch.peak / 1e6:4.0f} MB, "
            f"paused {watch.paused:.1f} s, {killed} killed, {outcome}",
            flush=True,
        )
    return good and not killed and watch.paused < LONG


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", default=["450MB", "1GB", "2GB"])
    parser.add_argument("--cells", nargs="+", default=CELLS)
    parser.add_argument("--megabytes", type=int, default=600)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = [
            run(c, w, Path(scratch), args.megabytes) for w in args.workers for c in args.cells
        ]
    sys.exit(not all(outcomes))
