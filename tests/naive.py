"""Slow, obvious references, and data for the tests. Nothing here imports dkmeans."""

import uuid

import dask.array as da
import numpy as np


def squared_distances(X, centers):
    X = np.asarray(X, np.float64)
    return np.stack([((X - center) ** 2).sum(axis=1) for center in np.asarray(centers)], axis=1)


def inertia(X, centers, weights=None):
    nearest = squared_distances(X, centers).min(axis=1)
    return nearest.sum() if weights is None else nearest @ weights


def lloyd(X, centers, n_steps, weights=None):
    X = np.asarray(X, np.float64)
    weights = np.ones(len(X)) if weights is None else weights
    for _ in range(n_steps):
        labels = squared_distances(X, centers).argmin(axis=1)
        members = [labels == j for j in range(len(centers))]
        centers = np.array([np.average(X[m], axis=0, weights=weights[m]) for m in members])
    return centers


def blobs(n_rows=600, n_features=4, k=5, spread=0.3, seed=0):
    """Shuffled Gaussian clusters of unequal size. Returns the rows and their true labels."""
    rng = np.random.default_rng(seed)
    centers = rng.uniform(-10, 10, (k, n_features))
    labels = rng.choice(k, n_rows, p=np.arange(k, 2 * k) / np.arange(k, 2 * k).sum())
    return centers[labels] + rng.normal(0, spread, (n_rows, n_features)), labels


class Counted:
    """A Dask array over `X` that counts its reads. For local threads."""

    def __init__(self, X, n_chunks=5):
        self.n_rows, self.seen = len(X), []
        source = da.from_array(X, chunks=(-(-len(X) // n_chunks), -1), name=False)
        seen = self.seen

        def count(block):
            seen.append(len(block))
            return block.copy()

        self.array = source.map_blocks(count, meta=X[:0], name=f"counted-{uuid.uuid4().hex}")

    @property
    def reads(self):
        return sum(self.seen) / self.n_rows
