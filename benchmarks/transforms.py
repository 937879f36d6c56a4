"""StandardScaler and PCA beside scikit-learn's, on rows in memory.

    python benchmarks/transforms.py [DATA.npy ...] [--components 10] [--float64] [--offset 1e6]

Without files it uses seeded data: tall, wide and sparse. The last column compares the variances that
the two libraries report: the largest relative difference of ours from theirs, with its sign.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn import decomposition, preprocessing
from timing import let_blas_rest, timed

import dkmeans


def seeded() -> Iterator[tuple[str, Any]]:
    rng = np.random.default_rng(0)
    for name, n_rows, n_features in [("tall", 1_000_000, 32), ("wide", 5_000, 4_000)]:
        rank = min(n_features, 200)
        factors = rng.standard_normal((rank, n_features)) / np.arange(1, rank + 1)[:, None]
        yield name, rng.standard_normal((n_rows, rank)) @ factors
    # Words of 20 topics, with Zipf's frequencies.
    rows = np.arange(30_000).repeat(80)
    ranks = (20_000 ** rng.random(len(rows))).astype(int)
    words = np.where(rng.random(len(rows)) < 0.3, ranks * 7 + rows % 20 * 1000, ranks) % 20_000
    yield (
        "sparse",
        preprocessing.normalize(scipy.sparse.csr_array((np.log1p(ranks), (rows, words)))),
    )


def race(name: str, X: Any, n_components: int, repeats: int) -> None:
    scaling = {"with_mean": not scipy.sparse.issparse(X)}
    projecting = {"n_components": min(n_components, X.shape[1]), "random_state": 0}
    for ours, theirs, variance in [
        (dkmeans.StandardScaler(**scaling), preprocessing.StandardScaler(**scaling), "var_"),
        (dkmeans.PCA(**projecting), decomposition.PCA(**projecting), "explained_variance_"),
    ]:
        ours.fit_transform(X[:100])  # Loads the kernels.
        cells = [f"{name} {X.shape[0]:,} x {X.shape[1]:,}", type(ours).__name__]
        for method in ("fit", "transform"):
            mine = timed(getattr(ours, method), X, repeats=repeats).seconds
            let_blas_rest()
            peer = timed(getattr(theirs, method), X, repeats=repeats).seconds
            let_blas_rest()
            cells.append(f"{mine:.3f} s, {peer / mine:.1f}x")
        found, expected = getattr(ours, variance), getattr(theirs, variance)
        differences = (found - expected) / np.where(found > 0, found, 1)
        print("|", " | ".join(cells), f"| {differences[np.abs(differences).argmax()]:+.0e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--components", type=int, default=10)
    parser.add_argument("--float64", action="store_true", help="convert the files' values")
    parser.add_argument("--offset", type=float, default=0.0, help="add this to dense values")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    inputs = ((file.stem, np.load(file)) for file in args.files) if args.files else seeded()
    print("| Data | Estimator | Fit | Transform | Difference |\n|---|---|---|---|---|")
    for name, X in inputs:
        X = X.astype(np.float64, copy=False) if args.float64 else X
        if args.offset and not scipy.sparse.issparse(X):
            X = X + args.offset
        race(name, X, args.components, args.repeats)


if __name__ == "__main__":
    main()
