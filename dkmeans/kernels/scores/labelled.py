"""Sums over rows whose clusters are given. A code is a cluster's number, from 0."""

from typing import Any

import numpy as np

from dkmeans.kernels.arrays import frozen, slabs, working_dtype
from dkmeans.kernels.jit import REORDER, jit


def means_and_squares(
    X: Any, codes: np.ndarray, weights: np.ndarray, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's column means, and its weighted sums of squares about them.

    `totals` holds the clusters' weights, all above zero.
    """
    if not isinstance(X, np.ndarray):
        return _sparse_means_and_squares(X, codes, weights, totals)
    # Sums are taken about a row of each cluster, so they are as exact far from the origin as near it.
    codes, weights = frozen(codes, np.int32), frozen(weights, np.float64)
    members = np.zeros(len(totals), np.int64)
    _find_members(codes, members)
    anchors = frozen(X[members], np.float64)
    sums, squares = np.zeros(anchors.shape), np.zeros(anchors.shape)
    for slab in slabs(X):
        rows = frozen(X[slab], working_dtype(X.dtype))
        _add_moments(rows, codes[slab], weights[slab], anchors, sums, squares)
    shifts = sums / totals[:, None]
    return anchors + shifts, np.maximum(squares - sums * shifts, 0)


def _sparse_means_and_squares(
    X: Any, codes: np.ndarray, weights: np.ndarray, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    counts, shape = np.diff(X.indptr), (len(totals), X.shape[1])
    cells = np.repeat(codes.astype(np.int64), counts) * shape[1] + X.indices
    weights = np.repeat(weights, counts)

    def add(values: np.ndarray) -> np.ndarray:
        return np.bincount(cells, values, shape[0] * shape[1]).reshape(shape)

    means = add(weights * X.data) / totals[:, None]
    of_zeros = np.maximum(totals[:, None] - add(weights), 0) * means**2
    return means, add(weights * (X.data - means.ravel()[cells]) ** 2) + of_zeros


@jit
def _find_members(codes: Any, members: Any) -> None:
    for i in range(len(codes)):
        members[np.uint64(codes[i])] = i


@jit
def _add_moments(X: Any, codes: Any, weights: Any, anchors: Any, sums: Any, squares: Any) -> None:
    for i in range(len(X)):
        code, weight = np.uint64(codes[i]), weights[i]
        for t in range(X.shape[1]):
            difference = X[i, t] - anchors[code, t]
            sums[code, t] += weight * difference
            squares[code, t] += weight * difference * difference


def own_distances(X: Any, codes: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """The Euclidean distance from each row to `centers[code]`."""
    if not isinstance(X, np.ndarray):
        rows = np.repeat(np.arange(len(codes)), np.diff(X.indptr))
        met = centers[codes[rows], X.indices]
        of_zeros = (centers**2).sum(axis=1)[codes] - np.bincount(rows, met**2, len(codes))
        return np.sqrt(np.bincount(rows, (X.data - met) ** 2, len(codes)) + np.maximum(of_zeros, 0))
    distances = np.empty(len(X))
    codes, centers = frozen(codes, np.int32), frozen(centers, np.float64)
    for slab in slabs(X):
        _measure(frozen(X[slab], working_dtype(X.dtype)), codes[slab], centers, distances[slab])
    return distances


@jit(fastmath=REORDER)
def _measure(X: Any, codes: Any, centers: Any, distances: Any) -> None:
    for i in range(len(X)):
        code, square = np.uint64(codes[i]), 0.0
        for t in range(X.shape[1]):
            square += (X[i, t] - centers[code, t]) ** 2
        distances[i] = square
    for i in range(len(X)):
        distances[i] = np.sqrt(distances[i])
