"""KMedoids beside FasterPAM from the `kmedoids` package, or alone on a large lazy array.

    python benchmarks/medoids.py [FILE.npy] [-k 8 50] [--metric manhattan]   # 20,000 rows of it
    python benchmarks/medoids.py --lazy 100_000_000

The peer's time includes its distance matrix, from scikit-learn. Both costs
are recomputed in float64 from the medoids' row numbers. The peer is GPL, and no dependency.
"""

import argparse

import numpy as np
from scipy.spatial.distance import cdist
from timing import peak_bytes, timed

from dkmeans import KMedoids


def blobs(n_rows: int, n_features: int, seed: int) -> np.ndarray:
    """Rows of 32 overlapping Gaussians, which are the same for every seed."""
    centers = np.random.default_rng(0).normal(scale=3, size=(32, n_features)).astype(np.float32)
    rng = np.random.default_rng([1, seed])
    rows = rng.standard_normal((n_rows, n_features), np.float32)
    rows += centers.take(rng.integers(32, size=n_rows), axis=0)
    return rows


def cost(X: np.ndarray, medoids: np.ndarray, metric: str) -> float:
    name = metric.replace("manhattan", "cityblock")
    return float(cdist(X, X[medoids], name).min(axis=1).sum())


def race(X: np.ndarray, ks: list[int], metric: str, seed: int, n_cpu: int) -> None:
    from kmedoids import fasterpam
    from sklearn.metrics import pairwise_distances

    KMedoids(min(ks), metric).fit(X[:5000])  # Load the compiled kernels.
    n_jobs = -1 if metric == "manhattan" else None
    matrix_time, matrix = timed(pairwise_distances, X, metric=metric, n_jobs=n_jobs)
    for k in ks:
        swap_time, found = timed(fasterpam, matrix, k, random_state=seed, n_cpu=n_cpu)
        seconds, model = timed(KMedoids(k, metric, random_state=seed).fit, X)
        ours, theirs, peer = model.medoid_indices_, found.medoids, matrix_time + swap_time
        print(
            f"{X.shape} {metric} k={k}: {seconds:.2f} s, FasterPAM {peer:.2f} s (matrix "
            f"{matrix_time:.2f} s), {peer / seconds:.1f}x; "
            f"cost ratio {cost(X, ours, metric) / cost(X, theirs, metric):.4f}",
            flush=True,
        )


def at_scale(n_rows: int, ks: list[int], metric: str, seed: int) -> None:
    import dask.array as da

    step, n_features = 10**6, 4
    lengths = (*[step] * (n_rows // step), *([n_rows % step] if n_rows % step else []))
    X = da.map_blocks(
        lambda block_id: blobs(lengths[block_id[0]], n_features, block_id[0]),
        chunks=(lengths, (n_features,)),
        meta=np.empty((0, 0), np.float32),
    )
    KMedoids(2, metric).fit(X[:50_000])
    for k in ks:
        seconds, model = timed(KMedoids(k, metric, random_state=seed).fit, X)
        peak = peak_bytes() / 2**20
        row = int(model.medoid_indices_[0])
        assert (X[row].compute() == model.cluster_centers_[0]).all()
        print(
            f"{X.shape} {metric} k={k}: {seconds:.1f} s, {model.n_iter_} passes after sampling, "
            f"peak {peak:.0f} MiB, mean distance {model.inertia_ / n_rows:.5f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", help="a .npy matrix; seeded blobs by default")
    parser.add_argument("-k", type=int, nargs="+", default=[32])
    parser.add_argument("--metric", default="euclidean")
    parser.add_argument("--rows", type=int, default=20_000, help="how many to draw from the file")
    parser.add_argument("--lazy", type=int, metavar="ROWS", help="fit generated rows, with no peer")
    parser.add_argument("--peer-threads", type=int, default=1, help="for its swaps")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.lazy:
        return at_scale(args.lazy, args.k, args.metric, args.seed)
    X = np.load(args.file, mmap_mode="r") if args.file else blobs(args.rows, 16, args.seed)
    rows = np.random.default_rng(args.seed).choice(len(X), min(args.rows, len(X)), replace=False)
    race(np.array(X[np.sort(rows)]), args.k, args.metric, args.seed, args.peer_threads)


if __name__ == "__main__":
    main()
