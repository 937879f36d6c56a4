"""Column by column: means and variances, and shifting and scaling."""

from typing import Any

import numpy as np

from dkmeans.kernels.arrays import frozen, frozen_weights, slabs, working_dtype
from dkmeans.kernels.jit import jit

# Nothing here may be reordered: subtracting first is what keeps the digits far from the origin.
_FUSE = {"contract"}
#: Values in a run of rows that are summed about one pivot.
_RUN_VALUES = 4096


def column_moments(X: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted mean, and its weighted sum of squares about that mean.

    A constant column gets exactly its value, and exactly zero.
    """
    mean, squares, total = np.zeros(X.shape[1]), np.zeros(X.shape[1]), 0.0
    weights = frozen_weights(weights)
    for slab in slabs(X):
        total = _add_rows(
            frozen(X[slab], working_dtype(X.dtype)), weights[slab], total, mean, squares
        )
    return mean, squares


@jit(fastmath=_FUSE)
def _add_rows(X: Any, weights: Any, total: float, mean: Any, squares: Any) -> float:
    n_rows, n_features = X.shape
    pivot, sums = np.empty(n_features), np.empty(n_features)
    step = max(_RUN_VALUES // n_features, 32)
    for start in range(0, n_rows, step):
        stop = min(start + step, n_rows)
        heaviest, weight = start, float(stop - start)
        if len(weights):
            weight = 0.0
            for i in range(start, stop):
                weight += weights[i]
                heaviest = i if weights[i] > weights[heaviest] else heaviest
            if not weight:
                continue
        for t in range(n_features):
            pivot[t], sums[t] = X[heaviest, t], 0.0
        # About its heaviest row, a run's squares exceed those about its mean at most `step` times.
        for i in range(start, stop):
            factor = weights[i] if len(weights) else 1.0
            for t in range(n_features):
                difference = X[i, t] - pivot[t]
                weighted = factor * difference
                sums[t] += weighted
                squares[t] += weighted * difference
        share = weight / (total + weight)
        for t in range(n_features):
            drift = sums[t] / weight
            gap = (pivot[t] - mean[t]) + drift
            squares[t] += total * share * gap * gap - sums[t] * drift
            mean[t] += share * gap
        total += weight
    return total


def stored_sums(X: Any, weights: np.ndarray | None, pivots: np.ndarray) -> np.ndarray:
    """Sums over the stored values of CSR rows with weight, (4, n_features).

    They are the count, the weight, and the weighted differences from `pivots` and their squares.
    """
    some, sums = frozen_weights(weights), np.zeros((len(pivots), 4))
    _add_stored(*_stored(X), frozen(X.indptr, np.int64), some, frozen(pivots, np.float64), sums)
    return sums.T


def _stored(X: Any) -> tuple[np.ndarray, np.ndarray]:
    return frozen(X.data, working_dtype(X.dtype)), frozen(X.indices, np.int32).view(np.uint32)


@jit(fastmath=_FUSE)
def _add_stored(
    values: Any, columns: Any, edges: Any, weights: Any, pivots: Any, sums: Any
) -> None:
    for i in range(len(edges) - 1):
        weight = weights[i] if len(weights) else 1.0
        for at in range(np.uint64(edges[i]), np.uint64(edges[i + 1] if weight else edges[i])):
            t = columns[at]
            difference = values[at] - pivots[t]
            sums[t, 0] += 1
            sums[t, 1] += weight
            sums[t, 2] += weight * difference
            sums[t, 3] += weight * difference * difference


def scale_stored(X: Any, factors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The stored values of CSR rows, each times its column's factor."""
    scaled = np.empty(len(X.data), dtype)
    _scale_stored(*_stored(X), frozen(factors, np.float64), scaled)
    return scaled


@jit
def _scale_stored(values: Any, columns: Any, factors: Any, out: Any) -> None:
    for at in range(len(values)):
        out[at] = values[at] * factors[columns[at]]


class Affine:
    """The map `(X - shift) * factor + offset`, computed in float64."""

    def __init__(self, n_features: int, shift: Any = 0.0, factor: Any = 1.0, offset: Any = 0.0):
        # Repeating the terms lets one vector loop run across several short rows.
        terms = np.empty((3, -(-256 // n_features), n_features))
        terms[0], terms[1], terms[2] = shift, factor, offset
        self.shift, self.factor, self.offset = terms[:, 0]
        self._terms = terms.reshape(3, -1)

    def __call__(self, X: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fill `out`, which is C-ordered, and float32 or float64."""
        terms = frozen(self._terms, np.float64)
        for slab in slabs(X):
            _apply(frozen(X[slab], working_dtype(X.dtype)).ravel(), terms, out[slab].reshape(-1))
        return out


@jit(fastmath=_FUSE)
def _apply(values: Any, terms: Any, out: Any) -> None:
    shift, factor, offset = terms[0], terms[1], terms[2]
    for start in range(0, len(values), len(shift)):
        source, target = values[start : start + len(shift)], out[start:]
        for t in range(len(source)):
            target[t] = (source[t] - shift[t]) * factor[t] + offset[t]
