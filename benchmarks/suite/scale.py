"""Stores that need not fit in memory, two workers against one, and workers with little memory."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
import zarr

import dkmeans
from dkmeans.engine.executors.cluster import Cluster
from dkmeans.engine.plan import Part
from suite.data import MILLION
from suite.formats import one_pass
from suite.job import US, Job, only_at
from suite.measure import peak_bytes, start_cluster

K, N_FEATURES, CHUNK_VALUES = 100, 64, 2**23
#: Estimator, features and clusters, for small workers. "given" is KMeans from given centres.
CELLS = [
    *("KMeans 32 8", "KMeans 32 1000", "KMeans 768 8", "KMeans 768 1000"),
    *("given 32 20000", "given 768 5000", "given 768 20000", "given 4096 20000"),
    *("MiniBatchKMeans 768 1000", "BisectingKMeans 768 100", "KMedoids 32 20"),
    *("GaussianMixture 32 20", "GaussianMixture 768 8", "PCA 768 20", "PCA 4096 20"),
]
#: The values of a cell's input: 600 MB.
CELL_VALUES = 150 * MILLION


def store(data, width=N_FEATURES):
    """Uncompressed float32 rows around 300 centres of unequal weight, which overlap."""

    def save(path):
        rng, step = np.random.default_rng(0), min(CHUNK_VALUES // width, data.n_rows)
        centers = rng.normal(0, 0.7, (3 * K, width)).astype(np.float32)
        shares = rng.dirichlet(np.ones(len(centers)))
        # Each chunk takes its noise from a random place in this, since drawing all takes minutes.
        noise = rng.standard_normal(2 * step * width, np.float32)
        shapes = {"shape": (data.n_rows, width), "chunks": (step, width)}
        array = zarr.create_array(path, **shapes, dtype="f4", compressors=None)
        for first in range(0, data.n_rows, step):
            rows = centers[rng.choice(len(centers), min(step, data.n_rows - first), p=shares)]
            rows += noise[rng.integers(step * width) :][: rows.size].reshape(rows.shape)
            array[first : first + step] = rows
        os.sync()

    return data.file(f"gaussians-{width}.zarr", save)


def _from_disk(work, data):
    """`work(path)` with a small cache, once the store has left the page cache."""
    dask.config.set({"dkmeans.cache": "256 MB"})
    path = store(data)

    def run():
        for file in _chunks(path):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return work(path)

    return run


def _chunks(path):
    return [file for file in (path / "c").rglob("*") if file.is_file()]


def _fit(path):
    return dkmeans.KMeans(K, random_state=0).fit(path)


def _fit_balanced(path):
    return dkmeans.BalancedKMeans(K, random_state=0).fit(path)


def _sizes(_, model):
    return f"sizes {model.cluster_sizes_.min():,} to {model.cluster_sizes_.max():,}"


def _dask_ml(data):
    from dask_ml.cluster import KMeans

    if data.n_rows <= 1000:  # A warm-up would take as long as a fit.
        return lambda: KMeans(2, init="random", max_iter=1).fit(da.from_zarr(store(data)))
    return _from_disk(lambda path: KMeans(K, random_state=0).fit(da.from_zarr(path)), data)


def _inertia(path, centers=None):
    """One pass that finds each row's nearest centre. By default those are the first rows."""
    first = zarr.open_array(path, mode="r")[:K]
    judge = dkmeans.KMeans(K, init=first, max_iter=1).fit(first)
    if centers is not None:
        judge.cluster_centers_ = np.asarray(centers, np.float64)
    return -judge.score(path)


def _store_inertia(data, model):
    return _inertia(store(data), model.cluster_centers_)


def _lloyd(path, n_passes):
    start = zarr.open_array(path, mode="r")[:K]
    return dkmeans.KMeans(K, init=start, max_iter=n_passes - 1, tol=0).fit(path)


def _bare_read(path):
    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        return sum(pool.map(lambda file: len(np.fromfile(file, np.uint8)), _chunks(path)))


def _on_workers(n_workers, data):
    dask.config.set({"dkmeans.cache": 0})
    client, path = start_cluster(n_workers=n_workers), store(data)
    _lloyd(path, 2)  # The workers load their kernels.
    return lambda: (_lloyd(path, 5), client)


def _tiny_blocks(data):
    """A task for each row, where the engine would join them."""
    client = start_cluster(n_workers=2)
    patch.object(Cluster, "cut", lambda self, _: [Part([p]) for p in self.plan.pieces]).start()
    X = da.zeros((data.n_rows, N_FEATURES), chunks=(1, -1))
    one_pass(X[:20])
    return lambda: (one_pass(X), client)


def _cell(name, width, k, limit, data):
    path, client = store(data, width), start_cluster(n_workers=2, memory_limit=limit)
    if name == "given":
        model = dkmeans.KMeans(k, init=zarr.open_array(path, mode="r")[:k], max_iter=1)
    else:
        model = getattr(dkmeans, name)(k, random_state=0)
        if name == "GaussianMixture":
            model.set_params(max_iter=2, init_params="random_from_data")
    pids = set(client.run(os.getpid).values())

    def run():
        start, outcome = time.monotonic(), "finished"
        try:
            model.fit(path)
        except MemoryError:
            outcome = f"refused after {time.monotonic() - start:.1f} s"
        if pids != set(client.run(os.getpid).values()):
            raise RuntimeError("a worker was killed")
        events = [event for log in client.get_events().values() for _, event in log]
        pauses = sum(isinstance(e, dict) and e.get("status") == "paused" for e in events)
        return f"{outcome}, worker peak {max(map(peak_bytes, pids)) / 1e6:.0f} MB, {pauses} pauses"

    return run


def _small_workers(cell, limit):
    name, width, k = cell.split()
    return Job(
        "small workers",
        f"{name}, {width} features, k={k}, {limit}",
        {US: partial(_cell, name, int(width), int(k), limit)},
        note=lambda _, outcome: outcome,
        quick=(cell, limit) == (CELLS[0], "450MB"),
        once=True,
        **only_at(CELL_VALUES // int(width)),
    )


JOBS = [
    Job("from the disk", f"default fit, k={K}", {US: partial(_from_disk, _fit), "dask-ml": _dask_ml},
        via="Zarr", cost=_store_inertia, quick=True),
    Job("from the disk", f"balanced fit, k={K}", {US: partial(_from_disk, _fit_balanced)},
        via="Zarr", cost=lambda _, model: model.inertia_, note=_sizes),
    Job("from the disk", f"one pass, k={K}",
        {US: partial(_from_disk, _inertia), "bare files": partial(_from_disk, _bare_read)}, via="Zarr"),
    Job("two against one", f"5 Lloyd passes, k={K}",
        {US: partial(_on_workers, 2), "one worker": partial(_on_workers, 1)},
        via="workers", least_rows=MILLION, quick=True, every_peer=True, once=True),
    Job("cost of a task", "a pass with a task for each row", {US: _tiny_blocks},
        once=True, **only_at(10_000)),
    *(_small_workers(cell, limit) for limit in ("450MB", "1GB", "2GB") for cell in CELLS),
]  # fmt: skip
