"""Centres for a range of k, each search starting where the one before it ended.

A neighbouring k is nearly right already, so a few swaps do what many would from a fresh seeding.
"""

from collections.abc import Sequence

import numpy as np

from dkmeans.algorithms.kmeans.greedy import greedy_centers
from dkmeans.algorithms.kmeans.swaps import breathe
from dkmeans.algorithms.sampling import Sample
from dkmeans.engine.rows import dense, take
from dkmeans.kernels.nearest.centers import Centers

_FRESH_CYCLES, _FRESH_PATIENCE = 16, 3


def climb(
    sample: Sample, ks: Sequence[int], n_cycles: int, spherical: bool, rng: np.random.Generator
) -> list[np.ndarray]:
    """Centres for each of `ks`, which rise. A step of one centre gets `n_cycles` of swaps."""
    found: list[np.ndarray] = []
    for k in ks:
        if found and k == len(found[-1]) + 1 and k > 3:
            start, cycles, patience = _one_more(sample, found[-1], rng), n_cycles, n_cycles
        else:
            start = greedy_centers(sample, k, rng)
            cycles, patience = _FRESH_CYCLES, _FRESH_PATIENCE
        found.append(breathe(sample, start, cycles, patience, spherical, rng).centers)
    return found


def _one_more(sample: Sample, centers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a row drawn as k-means++ would draw it."""
    errors = sample.weights * Centers(centers).nearest(sample.rows).distances
    row = np.argmax(errors / rng.exponential(size=len(errors)), keepdims=True)
    return np.concatenate([centers, dense(take(sample.rows, row))])
