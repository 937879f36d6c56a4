"""Time KMeans beside scikit-learn and faiss, and through its own interfaces.

    python benchmarks/kmeans.py lloyd   rows.npy:256 ...   # 20 exact steps from the same centres
    python benchmarks/kmeans.py default rows.npy:256 ...   # each library's default fit, with labels
    python benchmarks/kmeans.py lloyd   100000x8:64 ...    # seeded Gaussian clusters of that shape
    python benchmarks/kmeans.py kinds   rows.npy:256 ...   # Dask and float64, against float32 NumPy

The number after the colon is k.
"""

import argparse
from collections.abc import Callable
from functools import partial

import dask.array as da
import numpy as np
import sklearn.cluster
from timing import let_blas_rest, timed

import dkmeans

N_STEPS = 20


def load(workload: str) -> tuple[np.ndarray, int]:
    source, k = workload.rsplit(":", 1)
    if source.endswith(".npy"):
        return np.load(source).astype(np.float32, copy=False), int(k)
    n_rows, n_features = map(int, source.split("x"))
    rng = np.random.default_rng(0)
    means = rng.standard_normal((50, n_features), np.float32) * np.float32(2 / n_features**0.25)
    return means[rng.integers(50, size=n_rows)] + rng.standard_normal(
        (n_rows, n_features), np.float32
    ), int(k)


def estimator(cls: type, X: np.ndarray, k: int, init: np.ndarray | None, seed: int) -> np.ndarray:
    exact = {} if init is None else {"init": init, "n_init": 1, "max_iter": N_STEPS, "tol": 0}
    model = cls(k, random_state=seed, **exact).fit(X)
    np.asarray(model.labels_)
    return model.cluster_centers_


def with_faiss(X: np.ndarray, k: int, init: np.ndarray | None, seed: int) -> np.ndarray:
    import faiss

    exact = {} if init is None else {"niter": N_STEPS, "max_points_per_centroid": len(X)}
    model = faiss.Kmeans(X.shape[1], k, seed=seed, min_points_per_centroid=1, **exact)
    model.train(X, init_centroids=init)
    model.assign(X)
    return model.centroids


ours = partial(estimator, dkmeans.KMeans)
PEERS = {"sklearn": partial(estimator, sklearn.cluster.KMeans), "faiss": with_faiss}


def medians(
    fit: Callable, X: np.ndarray, k: int, init: np.ndarray | None, n_seeds: int
) -> tuple[float, float]:
    """Median seconds and inertia, after a small fit that loads the code."""
    fit(X[:: max(len(X) // max(4 * k, 20_000), 1)], k, init, 0)
    judge, runs = dkmeans.KMeans(1).fit(X[:1]), []
    for seed in range(n_seeds):
        let_blas_rest()
        seconds, judge.cluster_centers_ = timed(fit, X, k, init, seed)
        runs.append((seconds, -judge.score(X)))
    return tuple(np.median(runs, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("race", choices=["lloyd", "default", "kinds"])
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for workload in options.workloads:
        X, k = load(workload)
        rng = np.random.default_rng(0)
        distinct = np.unique(X[rng.choice(len(X), min(20 * k, len(X)), replace=False)], axis=0)
        init = None if options.race == "default" else rng.permutation(distinct)[:k]
        seconds, inertia = medians(ours, X, k, init, options.seeds)
        others = {name: (PEERS[name], X) for name in options.peers}
        if options.race == "kinds":
            chunked = da.from_array(X, (min(len(X) // 4, 2**23 // X.shape[1]), -1), name=False)
            others = {"Dask": (ours, chunked), "float64": (ours, X.astype(np.float64))}
        print(
            f"{workload.rsplit('/', 1)[-1]:20} dkmeans {seconds:.3f} s, inertia {inertia:.5g}",
            end="",
        )
        for name, (fit, rows) in others.items():
            theirs = medians(fit, rows, k, init, options.seeds)
            print(
                f" | {name} {theirs[0] / seconds:.2f}x the time, {theirs[1] / inertia:.4f}x the inertia",
                end="",
            )
        print(flush=True)


if __name__ == "__main__":
    main()
