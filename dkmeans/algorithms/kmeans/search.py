"""The default seeding: a search on samples in memory, which leaves little for passes over all rows.

Every size and budget here follows from the data's shape, never from a clock or the machine.
"""

from collections.abc import Sequence

import numpy as np

from dkmeans.algorithms.kmeans.greedy import greedy_centers
from dkmeans.algorithms.kmeans.lloyd import Lloyd, best_fit
from dkmeans.algorithms.kmeans.pool import Pool
from dkmeans.algorithms.kmeans.swaps import breathe
from dkmeans.algorithms.narrowing import narrow
from dkmeans.algorithms.sampling import Sample
from dkmeans.engine.rows import is_sparse, n_values, take
from dkmeans.kernels.nearest.centers import Centers
from dkmeans.kernels.nearest.grouping import grouped_order, may_group


def search_centers(
    pool: Pool, n_clusters: int, n_runs: int, spherical: bool, rng: np.random.Generator
) -> np.ndarray:
    """Good centres, from at least `n_runs` searches."""
    narrowed = narrow(pool.sample.rows)
    if is_sparse(narrowed.rows):
        pool = Pool(pool.sample._replace(rows=narrowed.rows))
    most_runs = min(max(len(pool.sample.weights) // 512, 1), 7)
    return narrowed.widen(_search(pool, n_clusters, n_runs, most_runs, 16, spherical, rng))


def search_in_memory(
    sample: Sample, ks: Sequence[int], rng: np.random.Generator, spherical: bool = False
) -> list[np.ndarray]:
    """Centres for each of `ks` on rows in memory, from one search of at most two swap cycles."""
    pool = Pool(sample)
    return [_search(pool, k, 1, 1, 2, spherical, rng) for k in ks]


def _pass_cost(sample: Sample, n_clusters: int) -> float:
    """Roughly the CPU cycles of one pass."""
    n_rows, n_features = sample.rows.shape
    per_center = (
        n_values(sample.rows) / (4 if is_sparse(sample.rows) else 64) + n_rows / 8 + 8 * n_features
    )
    return float(3e5 + 20 * n_rows + 2 * n_values(sample.rows) + n_clusters * per_center)


def _search(
    pool: Pool, k: int, fewest_runs: int, most_runs: int, most_cycles: int, spherical: bool,
    rng: np.random.Generator,
) -> np.ndarray:  # fmt: skip
    """Seed on a few of the pool's rows, swap on more, and polish on all."""
    n_rows = len(pool.sample.weights)
    width = max(n_values(pool.sample.rows) // n_rows, 1)
    fewer = pool.smaller(max(128 * k, min(max(256 * k, 2**12), 3 * 2**14, 2**22 // width)), k, rng)
    # A seeding step measures its rows against several candidates in float64, so it gets few.
    n_seeding = max(min(32 * k, n_rows // 12), 4 * k, min(2048, 2**18 // width))
    swapping, seeding = fewer.sample, fewer.smaller(n_seeding, k, rng).sample
    cost = _pass_cost(swapping, k)
    # The fewer the centres, the more one that is misplaced costs. Sparse rows have far more
    # local optima, whatever k.
    worthwhile = 1e8 / cost if is_sparse(swapping.rows) else min(4e6 / cost, 64 / k)
    n_runs = max(fewest_runs, min(int(worthwhile), most_runs))
    n_cycles = min(max(int(8e9 / cost), 2), most_cycles)
    patience = min(2 + k // 4, max(min(int(8e7 / cost), n_rows // 256), 2), 6)
    # A restart finds more than another try at a swap that failed.
    patience = 1 if n_runs > 2 else patience // n_runs
    starts = []
    for _ in range(n_runs):
        seeds = greedy_centers(seeding, k, rng, n_trials=3 if k > 512 else None)
        swapping = _grouped(swapping, seeds)
        starts.append(breathe(swapping, seeds, n_cycles, patience, spherical, rng).centers)
    with _grouped(pool.sample, starts[0]).runner() as runner:
        if n_runs > 1:
            starts = [best_fit(Lloyd(0, spherical=spherical).run(runner, starts)).centers]
        n_steps = min(max(int(3e9 / _pass_cost(pool.sample, k)), 8), 2 * most_cycles + 8)
        polish = Lloyd(n_steps, min_gain=1e-5, spherical=spherical, momentum=0.8)
        return polish.run(runner, starts)[0].centers


def _grouped(sample: Sample, centers: np.ndarray) -> Sample:
    """The sample in an order that is quicker to search."""
    if not may_group(sample.rows.shape, len(centers)):
        return sample
    order = grouped_order(Centers(centers).labels(sample.rows))
    return Sample(
        take(sample.rows, order), sample.weights[order], sample.positions[order], sample.complete
    )
