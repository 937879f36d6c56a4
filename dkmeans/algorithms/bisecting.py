"""Bisecting k-means (Steinbach, Karypis and Kumar, 2000).

Every split is chosen on a weighted sample in memory. One read then sends all rows down the tree,
which gives each node its exact centre, weight and cost.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dkmeans.algorithms.kmeans import check_enough_rows
from dkmeans.algorithms.lloyd import Fit, Lloyd, block_totals
from dkmeans.algorithms.sampling import Sample, sample_rows
from dkmeans.algorithms.seeding import greedy_centers, random_rows, sample_by_error, sample_size
from dkmeans.algorithms.tree import Tree, leaves_of
from dkmeans.engine.rows import dense, take
from dkmeans.engine.runner import Runner
from dkmeans.kernels.descent import Descent
from dkmeans.kernels.nearest import Centers
from dkmeans.kernels.steps import renumber

STRATEGIES = ("biggest_gain", "biggest_inertia", "largest_cluster")
#: The tree that steers the second sample has at most this many leaves, from this many rows each.
_PILOT_LEAVES, _PILOT_ROWS = 256, 64


class _Leaf(NamedTuple):
    """A part of the sample that waits to be split. The lowest rank goes first."""

    rank: float
    node: int
    sample: Sample
    split: Fit | None = None  # once it has been tried


@dataclass(frozen=True)
class Bisecting:
    """How to split a leaf, and which to split next."""

    lloyd: Lloyd
    init: str = "k-means++"
    n_runs: int = 1
    strategy: str = "biggest_gain"

    def fit(
        self, runner: Runner, n_clusters: int, labels: np.ndarray | None, rng: np.random.Generator
    ) -> Tree:
        """Two reads for a small input and three for a large one. Fills `labels`, if given."""
        check_enough_rows(runner.blocks.n_rows, n_clusters)
        size = sample_size(runner.blocks, n_clusters)
        sample = sample_rows(runner, size, rng)
        check_enough_rows(runner.n_rows, n_clusters)
        if not sample.complete:
            # A second draw, by error, holds the rare remote rows that a uniform sample misses.
            n_leaves = min(n_clusters, _PILOT_LEAVES)
            with sample.runner() as rows:
                few = sample_rows(rows, _PILOT_ROWS * n_leaves, rng)
                pilot = self._measure(rows, *self._grow(few, n_leaves, rng), None)
            del sample
            sample = _sample_against(runner, pilot, size, rng)
        n_filled = 0
        while True:
            tree = self._measure(runner, *self._grow(sample, n_clusters, rng), labels)
            n_before, n_filled = n_filled, np.count_nonzero(tree.weights[tree.leaves])
            if sample.complete or not (n_before < n_filled < n_clusters and tree.inertia > 0):
                return tree
            # The sample had too few distinct rows, but the input has more.
            sample = _sample_against(runner, tree, size, rng)

    def _measure(
        self, runner: Runner, splits: np.ndarray, guides: np.ndarray, labels: np.ndarray | None
    ) -> Tree:
        leaves = leaves_of(splits)
        descent: Any = Descent(splits, guides, leaves, guides[leaves])
        totals = runner.reduce(partial(block_totals, descent, labels), "Measuring")
        tree = Tree.measured(splits, guides, totals, self.lloyd.spherical)
        if labels is not None:
            renumber(labels, np.argsort(tree.leaves))
        return tree

    def _grow(
        self, sample: Sample, n_leaves: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Split the sample until it has `n_leaves` parts. Returns the splits and the guides."""
        guides = np.empty((2 * n_leaves - 1, sample.rows.shape[1]))
        guides[0] = dense(take(sample.rows, np.array([0])))[0]
        splits: list[int] = []
        waiting = [_Leaf(0.0, 0, sample)]
        while waiting and len(splits) < n_leaves - 1:
            leaf = heapq.heappop(waiting)
            if (fit := leaf.split or self._split(leaf.sample, rng)) is None:
                continue
            if self.strategy == "biggest_gain" and leaf.split is None:
                # Until now its rank assumed that a split would save all of its cost.
                heapq.heappush(waiting, leaf._replace(rank=leaf.rank + fit.inertia, split=fit))
                continue
            first = 2 * len(splits) + 1
            guides[first : first + 2] = fit.centers
            splits.append(leaf.node)
            sides = Centers(fit.centers).labels(leaf.sample.rows)
            merits = fit.weights if self.strategy == "largest_cluster" else fit.costs
            for side in range(2):
                part = subset(leaf.sample, np.flatnonzero(sides == side))
                heapq.heappush(waiting, _Leaf(-merits[side], first + side, part))
        while len(splits) < n_leaves - 1:  # No leaf has two distinct rows: add empty ones.
            node = 2 * len(splits)
            guides[node + 1 : node + 3] = guides[node]
            splits.append(node)
        return np.array(splits, np.int64), guides

    def _split(self, sample: Sample, rng: np.random.Generator) -> Fit | None:
        """2-means, or None if the rows are all the same."""
        starts = [greedy_centers(sample, 2, rng)]
        if np.array_equal(*starts[0]):
            return None
        with sample.runner() as runner:
            if self.init == "random":
                starts = random_rows(runner, 2, self.n_runs, rng)
            else:
                starts += [greedy_centers(sample, 2, rng) for _ in range(self.n_runs - 1)]
            fit = min(self.lloyd.run(runner, starts), key=lambda fit: fit.inertia)
        return fit if fit.weights.all() else None


def subset(sample: Sample, which: np.ndarray) -> Sample:
    """Some rows of a sample, with their weights."""
    return Sample(take(sample.rows, which), sample.weights[which], sample.positions[which], False)


def _sample_against(runner: Runner, tree: Tree, size: int, rng: np.random.Generator) -> Sample:
    leaves = tree.leaves
    centers, weights = tree.centers[leaves], tree.weights[leaves]
    return sample_by_error(runner, centers, weights, tree.inertia, size, rng)[0]
