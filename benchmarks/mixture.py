"""GaussianMixture beside scikit-learn's, on rows in memory.

    python benchmarks/mixture.py [DATA.npy:K[:ROWS] ...] [--float64] [--types full,diag]
    python benchmarks/mixture.py [DATA.npy:K[:ROWS] ...] --whole-fits 3

By default both start from the same mixture and take the same EM steps. Each cell gives our seconds
per step, how many times faster that is, and our mean log-likelihood less theirs. A step's time is the
whole fit's over its steps, so it carries each library's closing pass. With --whole-fits, each library
fits with its own defaults, and the figures are means over that many seeds.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture as Peer
from timing import let_blas_rest, timed

from dkmeans import GaussianMixture


def seeded() -> Iterator[tuple[str, np.ndarray, int]]:
    """Stretched Gaussians that overlap."""
    rng = np.random.default_rng(0)
    for n_rows, n_features, k in [(200_000, 2, 5), (100_000, 16, 10)]:
        sizes = rng.multinomial(n_rows, rng.dirichlet(np.full(k, 4.0)))
        parts = [
            rng.normal(0, 2, n_features)
            + rng.standard_normal((size, n_features)) @ rng.normal(size=(n_features, n_features))
            for size in sizes
        ]
        yield "seeded", rng.permutation(np.concatenate(parts)), k


def loaded(specs: list[str]) -> Iterator[tuple[str, np.ndarray, int]]:
    for spec in specs:
        path, k, *most = spec.split(":")
        X = np.load(path, mmap_mode="r")
        step = max(len(X) // int(most[0]), 1) if most else 1
        yield Path(path).stem, np.array(X[::step]), int(k)


def fit_and_score(model: Any, X: np.ndarray) -> tuple[float, float]:
    """Seconds to fit, and the mean log-likelihood. One judge scores both libraries, in float64."""
    let_blas_rest()
    seconds = timed(model.fit, X).seconds
    judge = GaussianMixture(covariance_type=model.covariance_type)
    judge.n_features_in_ = X.shape[1]
    for name in ("weights_", "means_", "precisions_cholesky_"):
        setattr(judge, name, getattr(model, name).astype(np.float64))
    return seconds, judge.score(X)


def race(X: np.ndarray, k: int, kind: str, args: argparse.Namespace) -> str:
    options: dict[str, Any] = {"covariance_type": kind, "reg_covar": args.reg_covar}
    start = GaussianMixture(k, max_iter=0, init_params="k-means++", random_state=0, **options).fit(
        X
    )
    if not args.whole_fits:
        options |= {"max_iter": args.steps, "tol": 0}
        for name in ("weights", "means", "precisions"):  # In float64 they would slow the peer down.
            options[f"{name}_init"] = getattr(start, f"{name}_").astype(X.dtype)
    seeds = range(args.whole_fits or 1)
    ours = np.mean(
        [fit_and_score(GaussianMixture(k, random_state=s, **options), X) for s in seeds], axis=0
    )
    seconds = ours[0] / (1 if args.whole_fits else args.steps)
    try:
        theirs = np.mean(
            [fit_and_score(Peer(k, random_state=s, **options), X) for s in seeds], axis=0
        )
    except ValueError as error:  # Most often, a covariance that is singular in float32.
        return f"{seconds:.4f} s, peer failed: {str(error)[:40]}"
    return f"{seconds:.4f} s, {theirs[0] / ours[0]:.1f}x, {ours[1] - theirs[1]:+.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", metavar="DATA.npy:K[:ROWS]")
    parser.add_argument("--types", default="full,tied,diag,spherical")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--reg-covar", type=float, default=1e-6)
    parser.add_argument("--whole-fits", type=int, default=0, metavar="N_SEEDS")
    parser.add_argument("--float64", action="store_true", help="convert the files' values")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    kinds = args.types.split(",")
    print("| Data | k |", " | ".join(kinds), "|\n" + "|---" * (2 + len(kinds)) + "|")
    for name, X, k in loaded(args.specs) if args.specs else seeded():
        X = X.astype(np.float64, copy=False) if args.float64 else X
        GaussianMixture(2).fit(X[:2000, :4])  # Loads the kernels.
        cells = " | ".join(race(X, k, kind, args) for kind in kinds)
        print(f"| {name} {len(X):,} x {X.shape[1]} {X.dtype} | {k} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
