"""`near_duplicates` beside a NumPy product within each cluster, as SemDeDup makes it.

    python benchmarks/duplicates.py DATA.npy [-k 1000 ...] [--similarity 0.95] [--probes 2000]

The rows must have unit length. The product is given the labels, and is timed without them. Recall is
the share that each finds of the duplicates among some random rows, by a search of all their pairs.
"""

import argparse
from pathlib import Path

import numpy as np
from timing import let_blas_rest, peak_bytes, reset_peak, timed

import dkmeans

STEP = 2048


def within_clusters(X: np.ndarray, labels: np.ndarray, similarity: float) -> np.ndarray:
    """A mask of the duplicates. Only the lower triangle is multiplied, a few rows at a time."""
    found, order = np.zeros(len(X), bool), np.argsort(labels, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        rows = X[members]
        for start in range(0, len(rows), STEP):
            close = rows[start : start + STEP] @ rows[: start + STEP].T >= similarity
            close[:, start:] = np.tril(close[:, start:], -1)
            found[members[start : start + STEP]] = close.any(axis=1)
    return found


def true_duplicates(X: np.ndarray, n_probes: int, similarity: float) -> np.ndarray:
    probes = np.sort(np.random.default_rng(0).choice(len(X), n_probes, replace=False))
    found, rows = np.zeros(n_probes, bool), X[probes]
    for start in range(0, probes[-1], STEP):
        later = slice(probes.searchsorted(start), None)
        close = rows[later] @ X[start : start + STEP].T >= similarity
        found[later] |= close.any(axis=1) & (start + close.argmax(axis=1) < probes[later])
    return probes[found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("-k", type=int, nargs="+", default=[1000])
    parser.add_argument("--similarity", type=float, default=0.95)
    parser.add_argument("--probes", type=int, default=2000)
    args = parser.parse_args()
    some = np.array(np.load(args.data, mmap_mode="r")[:2000])
    model = dkmeans.KMeans(2, metric="cosine", init=some[:2], max_iter=1).fit(some)
    dkmeans.near_duplicates(model, some, args.similarity)
    lazy = dkmeans.near_duplicates(model, args.data, args.similarity)
    before = reset_peak()
    print(f"from the file: {timed(lazy.compute).seconds:.1f} s, ", end="")
    print(f"{(peak_bytes() - before) / 1e6:.0f} MB more memory", flush=True)
    X = np.load(args.data)
    ours = timed(dkmeans.near_duplicates, model, X, args.similarity)
    truth = true_duplicates(X, args.probes, args.similarity)
    recall = np.isin(truth, ours.result.index).mean()
    print(f"in memory: {ours.seconds:.1f} s, {len(ours.result):,} duplicates, ", end="")
    print(f"recall {recall:.2%} of {len(truth)}", flush=True)
    for k in args.k:
        let_blas_rest()
        fitted = dkmeans.KMeans(k, metric="cosine", random_state=0).fit(
            X[:: len(X) // (40 * k) + 1]
        )
        labels = timed(fitted.predict, X)
        theirs = timed(within_clusters, X, labels.result, args.similarity)
        print(
            f"k = {k}: labels {labels.seconds:.1f} s, product {theirs.seconds:.1f} s, "
            f"{theirs.result.sum():,} duplicates, recall {theirs.result[truth].mean():.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
