"""The pool: a weighted sample, drawn by error, that keeps rare and remote rows."""

import math
from functools import partial

import numpy as np

from dkmeans.algorithms.kmeans.greedy import greedy_centers
from dkmeans.algorithms.kmeans.lloyd import Fit, Lloyd
from dkmeans.algorithms.sampling import (
    Draw,
    Pack,
    Sample,
    check_enough_rows,
    draw,
    new_seed,
    sample_rows,
)
from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.runner import Runner
from dkmeans.kernels.nearest.centers import Centers, Totals

_OUTLINE_CLUSTERS = 16


def sample_size(blocks: Blocks, n_clusters: int) -> int:
    """How many rows to hold in memory: about a thousand per cluster, within 2**27 values."""
    width = blocks.row_size
    wanted = max(1024 * n_clusters, min(2**17, 2**23 // width))
    return max(min(wanted, 2**27 // (width + 8), max(2**18, 64 * n_clusters)), 8 * n_clusters)


def draw_pool(runner: Runner, n_clusters: int, size: int, rng: np.random.Generator) -> Sample:
    """All rows if there are at most `size` (one read), or else that many, drawn by error (two)."""
    sample = survey(runner, n_clusters, size, rng)
    return sample if sample.complete else draw_more(runner, sample, n_clusters, size, rng)


def survey(runner: Runner, n_clusters: int, size: int, rng: np.random.Generator) -> Sample:
    """All rows if there are at most `size`, or else a few, drawn by weight. One read."""
    few = _outline_size(n_clusters)
    sample = sample_rows(runner, few if (runner.blocks.n_rows or 0) > size else max(size, few), rng)
    check_enough_rows(runner.n_rows, n_clusters)
    if sample.complete or len(sample.weights) <= few:
        return sample
    with sample.runner() as rows:
        return sample_rows(rows, few, rng)._replace(complete=False)


def draw_more(
    runner: Runner, few: Sample, n_clusters: int, size: int, rng: np.random.Generator,
    pack: Pack | None = None,
) -> Sample:  # fmt: skip
    """After a `survey`, all rows or `size` of them, as `pack` makes them. One read."""
    if runner.n_rows <= size:
        return runner.reduce(partial(draw, seed=0, size=size, pack=pack), "Reading").sample()
    outline = _outline(few, n_clusters, rng)
    return sample_by_error(
        runner, outline.centers, outline.weights, outline.inertia, size, rng, pack
    )[0]


def _outline_size(n_clusters: int) -> int:
    return min(max(n_clusters, 1024), 2048)


def _outline(sample: Sample, n_clusters: int, rng: np.random.Generator) -> Fit:
    """A rough clustering, good enough to tell which rows are unusual."""
    with sample.runner() as runner:
        return Lloyd(2).run(
            runner, [greedy_centers(sample, min(n_clusters, _OUTLINE_CLUSTERS), rng, 2)]
        )[0]


def _draw_by_error(
    centers: Centers,
    floors: np.ndarray,
    seed: int,
    size: int,
    total: float,
    pack: Pack | None,
    block: Block,
) -> tuple[Draw, Totals]:
    labels, distances = np.empty(block.n_rows, np.int32), np.empty(block.n_rows)
    totals = centers.totals(block.X, block.weights, labels, distances)
    distances += floors.take(labels)
    return draw(block, seed, size, block.weigh(distances), total, pack), totals


def sample_by_error(
    runner: Runner,
    centers: np.ndarray,
    weights: np.ndarray,
    inertia: float,
    size: int,
    rng: np.random.Generator,
    pack: Pack | None = None,
) -> tuple[Sample, Totals]:
    """Draw half the rows by squared distance to `centers` and half evenly by cluster. One read.

    `weights` and `inertia` are estimates for the centres. Returns the sample and the exact totals.
    Estimates that prove far too low cost a second read.
    """
    inertia = max(inertia, 1e-200)
    floors = inertia / (np.count_nonzero(weights) * np.maximum(weights, weights[weights > 0].min()))
    summarize = partial(
        _draw_by_error, Centers(centers), floors, new_seed(rng), size, 2 * inertia, pack
    )
    drawn, totals = runner.reduce(summarize, "Sampling by error")
    drawn = drawn.trimmed()
    if drawn.cutoff * inertia < size / 8 and 2 * inertia < totals.inertia < math.inf:
        # Remote rows that the estimates missed have crowded out the others.
        return sample_by_error(runner, centers, totals.weights, totals.inertia, size, rng, pack)
    return drawn.sample(), totals
