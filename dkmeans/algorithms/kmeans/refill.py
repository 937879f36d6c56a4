"""Give clusters that lost their rows a new start, at the worst-served rows."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from dkmeans.algorithms.assignment import Search
from dkmeans.engine.block import Block
from dkmeans.engine.rows import dense, take
from dkmeans.engine.runner import Runner
from dkmeans.kernels.arrays import NO_TABLE
from dkmeans.kernels.nearest.centers import Totals
from dkmeans.kernels.steps import move_centers

#: A float32 row of unit length can be this far, squared, from its own direction in float64.
_SAME_DIRECTION = 1e-13


class _Worst(NamedTuple):
    """The `size` rows farthest from their centres, farthest first. Equal distances count once."""

    size: int
    distances: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def merge(self, other: _Worst) -> _Worst:
        fields = [np.concatenate(pair) for pair in zip(self[1:], other[1:], strict=True)]
        kept = _farthest(fields[0], self.size)
        return _Worst(self.size, *(field[kept] for field in fields))


def _farthest(distances: np.ndarray, size: int) -> np.ndarray:
    """The first row at each of the `size` largest distances above zero."""
    largest = np.unique(distances)[-size:]
    near_top = (
        np.flatnonzero((distances >= largest[0]) & (distances > 0))
        if len(largest)
        else largest.astype(int)
    )
    return near_top[np.unique(-distances[near_top], return_index=True)[1]]


def _worst_rows(search: Search, size: int, floor: float, block: Block) -> _Worst:
    labels, distances = search.nearest(block.X)
    weights = block.weigh(np.ones(block.n_rows))
    kept = _farthest(np.where((weights > 0) & (distances > floor), distances, 0), size)
    return _Worst(size, distances[kept], dense(take(block.X, kept)), labels[kept], weights[kept])


def refill(
    runner: Runner, search: Search, centers: np.ndarray, totals: Totals, spherical: bool, step: bool
) -> np.ndarray | None:
    """Put the centres without weight on the worst-served rows. Costs one read.

    With `step`, the other centres move to the mean of the rows that they keep. Returns None if every
    row is on a centre already.
    """
    empty = np.flatnonzero(totals.weights == 0)
    worst = runner.reduce(
        partial(_worst_rows, search, len(empty), _SAME_DIRECTION if spherical else 0.0),
        "Refilling",
    )
    if not len(worst.rows):
        return None
    if step:
        residuals, weights = totals.residuals.copy(), totals.weights.copy()
        np.subtract.at(
            residuals, worst.labels, (worst.rows - centers[worst.labels]) * worst.weights[:, None]
        )
        np.subtract.at(weights, worst.labels, worst.weights)
        weights[weights < 1e-9 * totals.weights] = 0
        centers = move_centers(
            centers, residuals, weights, totals.costs.copy(), spherical, 0.0, NO_TABLE
        )[0]
    else:
        centers = centers.copy()
    centers[empty[: len(worst.rows)]] = worst.rows
    return centers
