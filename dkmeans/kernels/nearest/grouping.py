"""Put like rows side by side, so that the search can shortlist centres for whole tiles."""

import numpy as np

from dkmeans.kernels.pairwise import squared_distances

MOST_GROUPED_FEATURES = 100


def may_group(shape: tuple[int, ...], n_centers: int) -> bool:
    """Whether shortlists could pay for rows of this shape, and each cluster could fill a tile."""
    return shape[1] <= MOST_GROUPED_FEATURES and 32 <= n_centers <= shape[0] // 64


def grouped_order(labels: np.ndarray) -> np.ndarray:
    # As uint16 they are sorted by radix. Labels that wrap around only group less well.
    return np.argsort(labels.astype(np.uint16), kind="stable")


def shortlisted_share(centers: np.ndarray, weights: np.ndarray, costs: np.ndarray) -> float:
    """Roughly the share of the centres that a tile of one cluster's rows would keep."""
    some = np.flatnonzero(weights)
    some = some[:: 1 + len(some) // 64]
    # A tile reaches twice as far as its remotest row, which lies at about 1.5 times the usual.
    near = squared_distances(centers[some], centers) <= 9 * (costs[some] / weights[some])[:, None]
    return float(np.average(near.mean(axis=1), weights=weights[some]))
