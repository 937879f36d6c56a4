"""Escape Lloyd's local optima by moving centres from where they help least to where they help most.

This follows Fritzke's "Breathing K-Means": add centres, settle, drop as many, settle, and keep the
result if it is better. Beside splitting costly clusters, it offers centres to the remotest rows.
"""

from typing import Any

import numpy as np

from dkmeans.algorithms.cosine import unit_length
from dkmeans.algorithms.kmeans.lloyd import Fit, Lloyd
from dkmeans.algorithms.sampling import Sample
from dkmeans.engine.rows import dense, take
from dkmeans.engine.runner import Runner
from dkmeans.kernels.nearest.centers import Centers

#: A step or a cycle that saves less than this share of the inertia is not worth repeating.
_MIN_GAIN = 4e-4


def breathe(
    sample: Sample,
    centers: np.ndarray,
    n_cycles: int,
    patience: int,
    spherical: bool,
    rng: np.random.Generator,
) -> Fit:
    """Improve `centers` in at most `n_cycles`, each of which moves several of them.

    After a cycle that gains little, half as many move. Moving one may fail `patience` times.
    """
    n_clusters = len(centers)
    depth = max(n_clusters // 8, min(n_clusters, 2))
    with sample.runner() as runner:

        def settle(start: np.ndarray, max_iter: int) -> Fit:
            lloyd = Lloyd(max_iter, min_gain=_MIN_GAIN, spherical=spherical, momentum=0.6)
            return lloyd.run(runner, [unit_length(start)[0] if spherical else start])[0]

        best = settle(centers, 10)
        while n_cycles and patience and n_clusters > 1 and best.inertia > 0:
            grown = settle(_grow(sample, runner, best, depth, rng), 3)
            tried = settle(_shrink(sample, runner, grown, n_clusters), 5)
            gain, n_cycles = 1 - tried.inertia / best.inertia, n_cycles - 1
            if gain > 1e-9:  # Rounding must not decide, or the result would depend on the threads.
                best = tried
            if gain < _MIN_GAIN:
                depth, patience = (depth // 2, patience) if depth > 1 else (1, patience - 1)
    return best


def _for_each_row(runner: Runner, search: Any) -> list[np.ndarray]:
    found = runner.reduce(lambda block: [search(block.X)])
    return [np.concatenate(field) for field in zip(*found, strict=True)]


def _ranked(values: np.ndarray) -> np.ndarray:
    """An `argsort` in which values that differ only by rounding keep their order."""
    fractions, exponents = np.frexp(values)
    return np.argsort(
        np.ldexp(fractions.astype(np.float32).astype(np.float64), exponents), kind="stable"
    )


def _best_of_each(labels: np.ndarray, scores: np.ndarray, n_clusters: int) -> np.ndarray:
    """The row with the highest score in each cluster, or row 0 for an empty one."""
    highest, rows = np.full(n_clusters, -np.inf), np.zeros(n_clusters, np.intp)
    np.maximum.at(highest, labels, scores)
    winners = np.flatnonzero(scores == highest.take(labels))
    rows[labels[winners]] = winners
    return rows


def _grow(
    sample: Sample, runner: Runner, fit: Fit, depth: int, rng: np.random.Generator
) -> np.ndarray:
    """Split `depth` costly clusters, and put new centres on the remotest rows of a few clusters."""
    n_clusters = len(fit.centers)
    labels, distances = _for_each_row(runner, Centers(fit.centers).nearest)
    # The noise lets a cycle that failed try other clusters, and split them in other directions.
    split = np.argsort(-fit.costs * rng.uniform(0.6, 1, n_clusters), kind="stable")[:depth]
    guides = _best_of_each(
        labels, distances * sample.weights * rng.random(len(labels)) ** 4, n_clusters
    )
    remotest = _best_of_each(labels, distances, n_clusters)
    remotest = remotest[_ranked(-distances[remotest])[: 1 + depth // 4]]
    nudges = 0.01 * (dense(take(sample.rows, guides[split])) - fit.centers[split])
    centers = np.concatenate(
        [fit.centers, fit.centers[split] + nudges, dense(take(sample.rows, remotest))]
    )
    centers[split] -= nudges
    return centers


def _shrink(sample: Sample, runner: Runner, fit: Fit, n_clusters: int) -> np.ndarray:
    """Drop the centres that would be missed least, sparing the neighbour of each."""
    search, weights = Centers(fit.centers), fit.weights
    labels, distances, second_labels, second_distances = _for_each_row(
        runner, lambda X: [field for found in search.two_nearest(X) for field in found]
    )
    neighbors = second_labels[_best_of_each(labels, -second_distances, len(weights))]
    # A cluster can go to its rows' second choices, or merge with its neighbour at their joint mean.
    scattering = np.bincount(labels, sample.weights * (second_distances - distances), len(weights))
    gaps = np.square(fit.centers - fit.centers[neighbors]).sum(axis=1)
    merging = (
        gaps * weights * (weights[neighbors] / np.maximum(weights + weights[neighbors], 1e-300))
    )
    order = _ranked(np.minimum(scattering, merging))
    kept, spared = np.ones(len(weights), bool), np.zeros(len(weights), bool)
    n_dropped = len(weights) - n_clusters
    for j in order:
        if n_dropped and not spared[j] and kept[neighbors[j]]:
            kept[j], spared[neighbors[j]], n_dropped = False, True, n_dropped - 1
    kept[order[kept[order]][:n_dropped]] = False
    return fit.centers[kept]
