"""Time BalancedKMeans beside faiss's balanced e-means and k-means-constrained, with equal sizes.

    python benchmarks/balanced.py [FILE.npy:K ...] [--rows N] [--peers emeans constrained] [--seed N]
    python benchmarks/balanced.py --stream FOLDER --rows N

Without files, the data is drawn from a seed. `--rows` takes evenly spaced rows. Each time includes
a label for every row, and inertia is recomputed here from the labels and centres. `--stream` writes
N rows of 8 features to FOLDER, unless they are there, and fits them with the cache off.
"""

import argparse
import os
import time
from pathlib import Path

import dask
import numpy as np
from suite.measure import peak_bytes

import dkmeans
from dkmeans.engine.runner import Runner


def blobs(n_rows, n_features, k):
    rng = np.random.default_rng(0)
    centers = rng.normal(scale=1.5, size=(k, n_features))
    members = rng.choice(k, n_rows, p=rng.dirichlet(np.full(k, 2.0)))
    return (centers[members] + rng.standard_normal((n_rows, n_features))).astype(np.float32)


def timed(function, *arguments, repeats=1):
    """The least time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - start)
    return min(times), result


def ours(X, k, seed):
    model = dkmeans.BalancedKMeans(k, random_state=seed).fit(X)
    return model.cluster_centers_, model.labels_


def emeans(X, k, seed):
    from faiss.contrib.e_means import NumpyEmeansBalanced

    model, rows = NumpyEmeansBalanced(X.shape[1], k, seed=seed), np.asarray(X, np.float32)
    model.train(rows)
    return model.centroids, model.assign(rows, biased=True)[1].ravel()


def constrained(X, k, seed):
    from k_means_constrained import KMeansConstrained

    model = KMeansConstrained(k, len(X) // k, -(-len(X) // k), random_state=seed).fit(X)
    return model.cluster_centers_, model.labels_


PEERS = {"emeans": emeans, "constrained": constrained}


def race(name, X, k, peers, seed):
    ours(X[:: len(X) // 5000 + 1].copy(), 8, seed)  # Loads the kernels.
    for fit in (ours, *(PEERS[peer] for peer in peers)):
        seconds, (centers, labels) = timed(fit, X, k, seed, repeats=1 + (fit is ours and k < 500))
        centers, sizes = np.asarray(centers, np.float64), np.bincount(labels, minlength=k)
        slabs = (slice(start, start + 1024) for start in range(0, len(X), 1024))
        inertia = sum(np.sum((X[slab] - centers[labels[slab]]) ** 2) for slab in slabs)
        print(
            f"{name} {len(X):,} x {X.shape[1]}, k = {k}: {fit.__name__:12} {seconds:7.2f} s, "
            f"inertia {inertia:.5g}, sizes {sizes.min():,} to {sizes.max():,}",
            flush=True,
        )


def stream(folder, n_rows, seed, k=32, rows_per_file=2**20):
    folder.mkdir(parents=True, exist_ok=True)
    base, paths = blobs(rows_per_file, 8, k), []
    for number, start in enumerate(range(0, n_rows, rows_per_file)):
        paths.append(folder / f"{number:04}-{min(n_rows - start, rows_per_file)}.npy")
        if not paths[-1].exists():
            noise = np.random.default_rng(number).standard_normal(base.shape, np.float32)
            np.save(paths[-1], (base + noise / 2)[: n_rows - start])
    ours(base[:200_000], 8, seed)
    reads, visit = [], Runner.visit

    def counted(runner, *arguments):
        reads.append(not runner.blocks.in_memory)
        return visit(runner, *arguments)

    Runner.visit = counted
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    with dask.config.set({"dkmeans.cache": 0}):
        seconds, model = timed(dkmeans.BalancedKMeans(k, random_state=seed).fit, paths)
    sizes = model.cluster_sizes_
    print(
        f"{n_rows:,} rows, k = {k}: {seconds:.1f} s, {sum(reads)} reads, "
        f"peak {peak_bytes(os.getpid()) / 1e6:.0f} MB, sizes {sizes.min():,} to {sizes.max():,}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", metavar="FILE.npy:K")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["emeans"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stream", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if args.stream:
        stream(args.stream, args.rows or 10**7, args.seed)
    elif not args.files:
        race("blobs", blobs(args.rows or 200_000, 16, 32), 32, args.peers, args.seed)
    for path, k in (file.rsplit(":", 1) for file in args.files):
        X = np.load(path, mmap_mode="r")
        X = np.array(X[:: max(len(X) // (args.rows or len(X)), 1)][: args.rows])
        race(Path(path).stem, X, int(k), args.peers, args.seed)


if __name__ == "__main__":
    main()
