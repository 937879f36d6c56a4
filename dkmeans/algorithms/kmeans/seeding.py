"""Starting centres. Each function makes `n_runs` sets of them in the same reads."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dkmeans.algorithms.iteration import summarize_each
from dkmeans.algorithms.kmeans.lloyd import Fit, Lloyd, block_totals
from dkmeans.algorithms.sampling import Draw, Sample, draw, known_total, new_seed, sample_rows
from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.rows import Rows, dense, take
from dkmeans.engine.runner import Runner
from dkmeans.kernels.nearest.centers import Centers, Totals
from dkmeans.kernels.pairwise import squared_distances
from dkmeans.kernels.steps import pick_greedily

#: k-means|| draws OVERSAMPLING * k rows in each round, as its paper recommends.
ROUNDS, OVERSAMPLING = 5, 2
#: The most distances that greedy k-means++ holds at once.
_BATCH_VALUES = 2**22
_OUTLINE_CLUSTERS = 64


def check_enough_rows(n_rows: int | None, n_clusters: int) -> None:
    """Refuse more clusters than rows. Empty inputs have their own error."""
    if n_rows and n_rows < n_clusters:
        raise ValueError(
            f"n_clusters={n_clusters} is more than the number of rows (n_samples={n_rows}). "
            "Ask for fewer clusters."
        )


def sample_size(blocks: Blocks, n_clusters: int) -> int:
    """How many rows to hold in memory: about a thousand per cluster, within 2**27 values."""
    width = blocks.row_size
    wanted = max(1024 * n_clusters, min(2**17, 2**23 // width))
    return max(min(wanted, 2**27 // (width + 8), max(2**18, 64 * n_clusters)), 8 * n_clusters)


def _fill_up(centers: np.ndarray, n_clusters: int) -> np.ndarray:
    """Repeat centres where too few distinct rows were found. Lloyd refills the repeats."""
    return centers[np.arange(n_clusters) % len(centers)]


def _draw_each(runner: Runner, summarizers: list[Callable[[Block], Draw]]) -> list[np.ndarray]:
    return [
        dense(drawn.sample().rows)
        for drawn in runner.reduce(partial(summarize_each, summarizers), "Seeding")
    ]


def random_rows(
    runner: Runner, n_clusters: int, n_runs: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Rows drawn in proportion to their weights. One read."""
    total = known_total(runner.blocks, n_clusters)
    draws = [partial(draw, seed=new_seed(rng), size=n_clusters, total=total) for _ in range(n_runs)]
    return [_fill_up(rows, n_clusters) for rows in _draw_each(runner, list(draws))]


def _write_reach(points: Rows, reach: np.ndarray, block: Block) -> None:
    squared_distances(block.X, points, reach[:, block.place].T)


def greedy_centers(
    sample: Sample, n_clusters: int, rng: np.random.Generator, n_trials: int | None = None
) -> np.ndarray:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007) on weighted rows in memory.

    Candidates for several steps are drawn and measured together. Rejecting each with the share by
    which its distance has since fallen leaves exactly the distribution of one step at a time.
    """
    rows, weights, n_rows = sample.rows, np.array(sample.weights), len(sample.weights)
    n_trials = n_trials or 2 + int(math.log(n_clusters))

    def draw_by(mass: np.ndarray, size: int) -> np.ndarray:
        edges = np.cumsum(mass)
        return np.minimum(
            edges.searchsorted(rng.random(size) * edges[-1], side="right"), n_rows - 1
        )

    taken = list(draw_by(weights, 1))
    distances = squared_distances(rows, dense(take(rows, np.array(taken))))[:, 0]
    space = np.empty(
        (min(max(_BATCH_VALUES // n_rows, 2 * n_trials), n_clusters * n_trials), n_rows)
    )
    with sample.runner() as runner:
        while len(taken) < n_clusters and 0 < (mass := weights * distances).sum() < math.inf:
            n_wanted = min(n_clusters - len(taken), len(taken) // 4 + 1)
            candidates = draw_by(mass, min(n_wanted * n_trials, len(space)))
            bars, reach = (
                rng.random(len(candidates)) * distances[candidates],
                space[: len(candidates)],
            )
            runner.reduce(partial(_write_reach, take(rows, candidates), reach))
            taken.extend(
                pick_greedily(reach, candidates, bars, weights, distances, n_trials, n_wanted)
            )
    return _fill_up(dense(take(rows, np.array(taken))), n_clusters)


def kmeans_plus_plus(
    runner: Runner, n_clusters: int, n_runs: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Greedy k-means++ on all rows if they are few (one read), or else on a weighted sample (two)."""
    sample = draw_pool(runner, n_clusters, sample_size(runner.blocks, n_clusters), rng).sample
    return [greedy_centers(sample, n_clusters, rng) for _ in range(n_runs)]


class Pool:
    """A sample to search in, and smaller ones that keep its rare, remote rows."""

    def __init__(self, sample: Sample, outline: Fit | None = None) -> None:
        self.sample, self._outline = sample, outline

    def subsample(self, size: int, n_clusters: int, rng: np.random.Generator) -> Sample:
        """About `size` rows, or all if that would save little."""
        if len(self.sample.weights) < 1.5 * size:
            return self.sample
        with self.sample.runner() as runner:
            if self._outline is None:
                self._outline = _outline(
                    sample_rows(runner, _outline_size(n_clusters), rng), n_clusters, rng
                )
            fit = self._outline
            return sample_by_error(runner, fit.centers, fit.weights, fit.inertia, size, rng)[0]


def draw_pool(runner: Runner, n_clusters: int, size: int, rng: np.random.Generator) -> Pool:
    """All rows if there are at most `size` (one read), or else that many, drawn by error (two)."""
    few = _outline_size(n_clusters)
    sample = sample_rows(runner, few if (runner.blocks.n_rows or 0) > size else size, rng)
    check_enough_rows(runner.n_rows, n_clusters)
    if sample.complete:
        return Pool(sample)
    with sample.runner() as rows:
        sample = sample_rows(rows, few, rng)
    fit = _outline(sample, n_clusters, rng)
    sample, totals = sample_by_error(runner, fit.centers, fit.weights, fit.inertia, size, rng)
    return Pool(sample, Fit(fit.centers, totals.weights.copy(), history=np.array([totals.inertia])))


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


def _draw_by_distance(centers: Centers, seed: int, size: int, block: Block) -> Draw:
    return draw(block, seed, size, block.weigh(centers.nearest(block.X).distances))


def kmeans_parallel(
    runner: Runner, n_clusters: int, n_runs: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """k-means|| (Bahmani et al., 2012), in ROUNDS + 2 reads.

    A round takes exactly its quota of rows by priority, so it needs no read to learn the total cost.
    """
    pools = random_rows(runner, 1, n_runs, rng)
    for _ in range(ROUNDS):
        size = OVERSAMPLING * n_clusters
        drawn = _draw_each(
            runner,
            [partial(_draw_by_distance, Centers(pool), new_seed(rng), size) for pool in pools],
        )
        pools = [np.concatenate(pair) for pair in zip(pools, drawn, strict=True)]
    weigh = [partial(block_totals, Centers(pool), None) for pool in pools]
    starts = []
    for pool, totals in zip(
        pools, runner.reduce(partial(summarize_each, weigh), "Seeding"), strict=True
    ):
        candidates = Sample(pool, totals.weights.copy(), np.arange(len(pool)), complete=False)
        with candidates.runner() as rows:
            starts.append(
                Lloyd(min_gain=1e-4)
                .run(rows, [greedy_centers(candidates, n_clusters, rng)])[0]
                .centers
            )
    return starts
