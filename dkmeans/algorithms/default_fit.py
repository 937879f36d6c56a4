"""The default seeding: a search on samples in memory, which leaves little for passes over all rows."""

import numpy as np

from dkmeans.algorithms.seeding import kmeans_plus_plus
from dkmeans.engine.runner import Runner


def search_centers(
    runner: Runner, ks: list[int], n_runs: int, spherical: bool, rng: np.random.Generator
) -> list[np.ndarray]:
    """Good centres for each number of clusters in `ks`, in at most two reads."""
    return [kmeans_plus_plus(runner, k, 1, rng)[0] for k in ks]
