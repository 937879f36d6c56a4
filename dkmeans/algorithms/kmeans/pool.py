"""The pool: a weighted sample, drawn by error, that keeps rare and remote rows."""

import math
from functools import partial

import numpy as np

from dkmeans.algorithms.kmeans.greedy import greedy_centers
from dkmeans.algorithms.kmeans.lloyd import Fit, Lloyd
from dkmeans.algorithms.sampling import Draw, Sample, check_enough_rows, draw, new_seed, sample_rows
from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.runner import Runner
from dkmeans.kernels.nearest.centers import Centers, Totals

_OUTLINE_CLUSTERS = 64


def sample_size(blocks: Blocks, n_clusters: int) -> int:
    """How many rows to hold in memory: about a thousand per cluster, within 2**27 values."""
    width = blocks.row_size
    wanted = max(1024 * n_clusters, min(2**17, 2**23 // width))
    return max(min(wanted, 2**27 // (width + 8), max(2**18, 64 * n_clusters)), 8 * n_clusters)


class Pool:
    """A sample to search in, and smaller ones that keep its rare, remote rows."""

    def __init__(self, sample: Sample, outline: Fit | None = None) -> None:
        self.sample, self._outline = sample, outline

    def smaller(self, size: int, n_clusters: int, rng: np.random.Generator) -> "Pool":
        """A pool of about `size` of these rows, or of all if that would save little."""
        if len(self.sample.weights) < 1.5 * size:
            return self
        with self.sample.runner() as runner:
            if self._outline is None:
                few = sample_rows(runner, _outline_size(n_clusters), rng)
                return _drawn_pool(runner, _outline(few, n_clusters, rng), size, rng)
            return _drawn_pool(runner, self._outline, size, rng)


def draw_pool(runner: Runner, n_clusters: int, size: int, rng: np.random.Generator) -> Pool:
    """All rows if there are at most `size` (one read), or else that many, drawn by error (two)."""
    few = _outline_size(n_clusters)
    sample = sample_rows(runner, few if (runner.blocks.n_rows or 0) > size else size, rng)
    check_enough_rows(runner.n_rows, n_clusters)
    if sample.complete:
        return Pool(sample)
    with sample.runner() as rows:
        sample = sample_rows(rows, few, rng)
    return _drawn_pool(runner, _outline(sample, n_clusters, rng), size, rng)


def _drawn_pool(runner: Runner, outline: Fit, size: int, rng: np.random.Generator) -> Pool:
    centers = outline.centers
    sample, totals = sample_by_error(runner, centers, outline.weights, outline.inertia, size, rng)
    return Pool(sample, Fit(centers, totals.weights.copy(), history=np.array([totals.inertia])))


def _outline_size(n_clusters: int) -> int:
    return max(32 * min(n_clusters, _OUTLINE_CLUSTERS), 1024)


def _outline(sample: Sample, n_clusters: int, rng: np.random.Generator) -> Fit:
    """A rough clustering, good enough to tell which rows are unusual."""
    with sample.runner() as runner:
        return Lloyd(2).run(
            runner, [greedy_centers(sample, min(n_clusters, _OUTLINE_CLUSTERS), rng, 2)]
        )[0]


def _draw_by_error(
    centers: Centers, floors: np.ndarray, seed: int, size: int, total: float, block: Block
) -> tuple[Draw, Totals]:
    labels, distances = np.empty(block.n_rows, np.int32), np.empty(block.n_rows)
    totals = centers.totals(block.X, block.weights, labels, distances)
    distances += floors.take(labels)
    return draw(block, seed, size, block.weigh(distances), total), totals


def sample_by_error(
    runner: Runner,
    centers: np.ndarray,
    weights: np.ndarray,
    inertia: float,
    size: int,
    rng: np.random.Generator,
) -> tuple[Sample, Totals]:
    """Draw half the rows by squared distance to `centers` and half evenly by cluster. One read.

    `weights` and `inertia` are estimates for the centres. Returns the sample and the exact totals.
    Estimates that prove far too low cost a second read.
    """
    inertia = max(inertia, 1e-200)
    floors = inertia / (np.count_nonzero(weights) * np.maximum(weights, weights[weights > 0].min()))
    summarize = partial(_draw_by_error, Centers(centers), floors, new_seed(rng), size, 2 * inertia)
    drawn, totals = runner.reduce(summarize, "Sampling by error")
    drawn = drawn.trimmed()
    if drawn.cutoff * inertia < size / 8 and 2 * inertia < totals.inertia < math.inf:
        # Remote rows that the estimates missed have crowded out the others.
        return sample_by_error(runner, centers, totals.weights, totals.inertia, size, rng)
    return drawn.sample(), totals
