"""Fits of a Zarr store that need not fit in memory. Linux only.

python benchmarks/streaming.py make big.zarr --gb 30
python benchmarks/streaming.py fit big.zarr [--dask-ml]
python benchmarks/streaming.py pass big.zarr
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import numpy as np
import zarr
from dask.system import CPU_COUNT
from timing import peak_bytes, timed

import dkmeans
from dkmeans.algorithms.kmeans.totals import block_totals
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.runner import Runner
from dkmeans.kernels.nearest.centers import Centers

K, N_FEATURES, CHUNK_ROWS = 100, 64, 2**17


def make_store(path: Path, gigabytes: float) -> None:
    """Uncompressed float32 rows around 300 centres of unequal weight, which overlap.

    Each chunk takes its noise from a random place in one pool, since drawing it all takes minutes.
    """
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 0.7, (3 * K, N_FEATURES)).astype(np.float32)
    shares = rng.dirichlet(np.ones(len(centers)))
    noise = rng.standard_normal(8 * CHUNK_ROWS * N_FEATURES, np.float32)
    n_chunks = max(round(gigabytes * 1e9 / (4 * N_FEATURES * CHUNK_ROWS)), 1)
    shape, chunks = (n_chunks * CHUNK_ROWS, N_FEATURES), (CHUNK_ROWS, N_FEATURES)
    store = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", compressors=None)

    def write(number: int) -> None:
        rng = np.random.default_rng([1, number])
        rows = centers[rng.choice(len(centers), CHUNK_ROWS, p=shares)]
        rows += noise[rng.integers(noise.size - rows.size) :][: rows.size].reshape(rows.shape)
        store.blocks[number] = rows

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(write, range(n_chunks)))


def chunk_files(path: Path) -> list[Path]:
    return [file for file in (path / "c").rglob("*") if file.is_file()]


def evict(path: Path) -> None:
    """Drop a store from the page cache, so that the next read comes from the disk."""
    for file in chunk_files(path):
        with file.open("rb") as stream:
            os.fdatasync(stream)
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fit(path: Path, with_dask_ml: bool) -> None:
    """A default fit, and this process's peak memory."""
    store = zarr.open_array(path, mode="r")
    dkmeans.KMeans(K, random_state=0).fit(store[:2000])  # Load the compiled kernels.
    evict(path)
    seconds, model = timed(dkmeans.KMeans(K, random_state=0).fit, path)
    peak = peak_bytes()
    print(
        f"dkmeans: {store.nbytes / 1e9:.2f} GB in {seconds:.1f} s, peak {peak / 1e9:.2f} GB, "
        f"{len(model.history_)} Lloyd passes, inertia {model.inertia_:.6g}",
        flush=True,
    )
    if with_dask_ml:
        import dask.array as da
        from dask_ml.cluster import KMeans

        evict(path)
        theirs, peer = timed(KMeans(K, random_state=0).fit, da.from_zarr(str(path)))
        model.cluster_centers_ = np.asarray(peer.cluster_centers_, np.float64)
        print(
            f"dask-ml: {theirs:.1f} s ({theirs / seconds:.1f}x), {peer.n_iter_} iterations, "
            f"inertia {-model.score(path):.6g}"
        )


def one_pass(path: Path, repeats: int) -> None:
    """One Lloyd pass from the disk, against reading alone and computing alone."""
    store = zarr.open_array(path, mode="r")
    rows = store[: 8 * CHUNK_ROWS]
    totals = partial(block_totals, Centers(rows[:K].astype(np.float64)), False)
    seconds: dict[str, list[float]] = {"bare files": [], "read": [], "compute": [], "pass": []}

    def bare_read() -> None:
        with ThreadPoolExecutor(2 * CPU_COUNT) as pool:
            sum(pool.map(lambda file: len(np.fromfile(file, np.uint8)), chunk_files(path)))

    with Runner(dkmeans.read(path), keep=False) as disk, Runner(Blocks.of(rows)) as memory:
        memory.reduce(totals)
        disk.reduce(len)  # The first pass also checks the values.
        for _ in range(repeats):
            seconds["compute"].append(timed(memory.reduce, totals)[0] * store.shape[0] / len(rows))
            for name, run in [
                ("bare files", bare_read),
                ("read", partial(disk.reduce, len)),
                ("pass", partial(disk.reduce, totals)),
            ]:
                evict(path)
                seconds[name].append(timed(run)[0])
    median = {name: np.median(times) for name, times in seconds.items()}
    print(f"{store.nbytes / 1e9:.1f} GB:", ", ".join(f"{n} {t:.2f} s" for n, t in median.items()))
    print(
        f"pass / max(read, compute) = {median['pass'] / max(median['read'], median['compute']):.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["make", "fit", "pass"])
    parser.add_argument("store", type=Path)
    parser.add_argument("--gb", type=float, default=3, help="the size of the store to make")
    parser.add_argument("--dask-ml", action="store_true", help="also fit with dask-ml's defaults")
    parser.add_argument("--repeats", type=int, default=3, help="of each pass")
    options = parser.parse_args()
    dask.config.set({"dkmeans.cache": "256 MB"})
    if options.job == "make":
        make_store(options.store, options.gb)
    elif options.job == "fit":
        fit(options.store, options.dask_ml)
    else:
        one_pass(options.store, options.repeats)
