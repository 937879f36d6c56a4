"""FasterPAM on weighted rows in memory, without a matrix of all their distances."""

from functools import partial

import numpy as np

from dkmeans.algorithms.measures import fill_distances, find_middles, most_central
from dkmeans.algorithms.partitions import check_cost
from dkmeans.algorithms.sampling import Sample
from dkmeans.algorithms.seeding import greedy_centers
from dkmeans.engine.block import Block
from dkmeans.engine.runner import Runner
from dkmeans.kernels.swaps import Board, try_swaps

#: The most distances from candidates that are held at once.
_BATCH_VALUES = 2**21
#: Up to this many rows, the search ends only when no swap at all lowers the cost.
EXHAUSTIVE = 2048
_MOST_ROUNDS = 50
CENTRAL, DRAWN, GAIN, FEW = 4, 2, 2e-4, 128


def _write_reach(points: np.ndarray, metric: str, reach: np.ndarray, block: Block) -> None:
    fill_distances(block.X, points, metric, reach[:, block.place].T)


def _write_table(points: np.ndarray, metric: str, table: np.ndarray, block: Block) -> None:
    fill_distances(block.X, points, metric, table[block.place])


class _Search:
    def __init__(self, runner: Runner, sample: Sample, metric: str, start: np.ndarray) -> None:
        self.runner, self.rows, self.metric = runner, sample.rows, metric
        n_rows = len(self.rows)
        self.space = np.empty((min(max(_BATCH_VALUES // n_rows, 128), n_rows), n_rows))
        table = np.empty((n_rows, len(start)))
        runner.reduce(partial(_write_table, start, metric, table))
        self.board = Board.of(table.argmin(axis=0), table, sample.weights)
        check_cost(self.board.ceiling * sample.weights.sum())

    def offer(self, candidates: np.ndarray) -> int:
        """Swap in the candidate rows that lower the cost, and count them."""
        n_swaps = 0
        for first in range(0, len(candidates), len(self.space)):
            batch = candidates[first : first + len(self.space)]
            reach = self.space[: len(batch)]
            self.runner.reduce(partial(_write_reach, self.rows[batch], self.metric, reach))
            n_swaps += try_swaps(self.board, batch, reach)
        return n_swaps

    def central(self, size: int) -> np.ndarray:
        """The rows nearest to the middle of each cluster."""
        board = self.board
        medoids = self.rows[board.medoids]
        _, gaps = find_middles(self.rows, board.weights, board.labels, medoids, self.metric)
        rows = most_central(board.labels, gaps, len(medoids), size).T.ravel()
        return rows[(rows >= 0) & ~np.isin(rows, board.medoids)]

    def drawn(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Rows drawn by their share of the cost."""
        keys = rng.exponential(size=len(self.rows))
        with np.errstate(divide="ignore", over="ignore"):
            keys /= self.board.weights * self.board.first
        return np.argsort(keys)[:size].copy()


def swap_search(sample: Sample, n_clusters: int, metric: str, rng: np.random.Generator) -> Board:
    """Medoids for a sample of distinct, prepared rows.

    FasterPAM offers every row as a candidate in turn. Nearly all of its gain comes from two kinds:
    rows in the middle of a cluster, and rows that are badly served. Each round offers only those.
    """
    start = greedy_centers(sample, n_clusters, rng)
    with sample.runner() as runner:
        search = _Search(runner, sample, metric, start)
        for _ in range(_MOST_ROUNDS):
            before = search.board.cost
            search.offer(search.central(max(CENTRAL, FEW // n_clusters)))
            search.offer(search.drawn(max(DRAWN * n_clusters, FEW), rng))
            if search.board.cost >= before * (1 - GAIN):
                break
        while len(sample.rows) <= EXHAUSTIVE and search.offer(np.arange(len(sample.rows))):
            pass
    return search.board
