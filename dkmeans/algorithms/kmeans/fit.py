"""A whole k-means fit: seed, refine, and keep the best run."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import numpy as np

from dkmeans.algorithms.cosine import unit_length
from dkmeans.algorithms.kmeans.lloyd import Fit, Lloyd, best_fit
from dkmeans.algorithms.kmeans.pool import draw_pool, sample_size
from dkmeans.algorithms.kmeans.search import search_centers
from dkmeans.algorithms.kmeans.seeding import SEEDINGS
from dkmeans.algorithms.sampling import check_enough_rows
from dkmeans.engine.runner import Runner


def passes_are_cheap(runner: Runner, n_clusters: int) -> bool:
    """Whether the input is small enough to run to convergence in about the time of its seeding."""
    n_rows = runner.n_rows if runner.n_reads else runner.blocks.n_rows
    return (
        n_rows is not None
        and n_rows <= 2**17
        and n_rows * runner.blocks.row_size * (n_clusters + 32) <= 2**27
    )


def with_tolerance(
    lloyd: Lloyd, tol: float | Literal["auto"], cheap: bool, searched: bool
) -> Lloyd:
    """Add the stopping rule for `tol`."""
    if tol != "auto":
        return replace(lloyd, tol=tol)
    return lloyd if cheap else replace(lloyd, min_gain=2e-4 if searched else 5e-5)


def fit_kmeans(
    runner: Runner,
    n_clusters: int,
    init: str | np.ndarray,
    n_runs: int,
    tol: float | Literal["auto"],
    lloyd: Lloyd,
    rng: np.random.Generator,
) -> Fit:
    """The run with the lowest inertia."""
    check_enough_rows(runner.blocks.n_rows, n_clusters)
    everything = None
    if isinstance(init, np.ndarray):
        starts = [init]
        if runner.blocks.n_rows is None and tol == "auto":
            runner.count()  # Whether passes are cheap depends on the count.
    elif init == "auto":
        pool = draw_pool(runner, n_clusters, sample_size(runner.blocks, n_clusters), rng)
        starts = [search_centers(pool, n_clusters, n_runs, lloyd.spherical, rng)]
        if pool.sample.complete and not runner.blocks.in_memory:
            everything = pool.sample.runner()  # Another read would bring the same rows.
        del pool
    else:
        starts = SEEDINGS[init](runner, n_clusters, n_runs, rng)
    if lloyd.spherical:
        starts = [unit_length(centers)[0] for centers in starts]
    searched = isinstance(init, str) and init == "auto"
    lloyd = with_tolerance(lloyd, tol, passes_are_cheap(runner, n_clusters), searched)
    with everything or nullcontext(runner) as rows:
        fit = best_fit(lloyd.run(rows, starts))
    check_enough_rows(runner.n_rows, n_clusters)
    return fit
