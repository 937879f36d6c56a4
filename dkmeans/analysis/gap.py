"""What k-means achieves on data without clusters, for the gap statistic.

As in Tibshirani, Walther and Hastie (2001), the reference sets are uniform in a box along the data's
columns or its principal axes, whichever is tighter. They are kept small, and their inertia is corrected to the data's size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dkmeans.algorithms.lloyd import Lloyd
from dkmeans.algorithms.sampling import Sample
from dkmeans.algorithms.seeding import greedy_centers
from dkmeans.analysis.projection import principal_axes
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.rows import Rows, dense
from dkmeans.engine.runner import Runner
from dkmeans.kernels.nearest import Centers

_N_SETS = 8
_MOST_AXES = 32


class Reference(NamedTuple):
    """For each k, the expected log of the inertia per row, and its standard error."""

    log_inertia: np.ndarray
    error: np.ndarray


class _Box(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    rest: float  # the variance along the lesser axes, which k-means leaves as it is
    pole: np.ndarray | None  # for unit rows: the coordinates of their mean

    def draw(self, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        points = rng.uniform(self.low, self.high, (n_rows, len(self.low)))
        if self.pole is None:
            return points
        points += self.pole
        squares = (points**2).sum(axis=1, keepdims=True)
        return np.asarray(points / np.sqrt(squares + max(1 - squares.mean(), self.rest)))


def _box(rows: Rows, spherical: bool, rng: np.random.Generator) -> _Box:
    axes = principal_axes(rows, None, _MOST_AXES, rng)
    points = axes(rows)
    low, high = points.min(axis=0), points.max(axis=0)
    if (
        rows.shape[1] <= _MOST_AXES
    ):  # Where all directions vary alike, the principal axes are noise.
        plain = dense(rows) - axes.mean
        sides = np.sort(np.ptp(plain, axis=0)), np.sort(high - low)
        if sides[1][0] > 0 and np.prod(sides[0] / sides[1]) <= 1:
            return _Box(plain.min(axis=0), plain.max(axis=0), 0.0, axes.mean if spherical else None)
    rest = max(axes.variance - axes.variances.sum(), 0.0)
    if rest > 1e-9 * axes.variance:  # A box around those axes would be as much wider than the data.
        rest *= np.median((high - low) ** 2 / 12 / axes.variances)
    return _Box(low, high, rest, axes.directions @ axes.mean if spherical else None)


def _fit(points: np.ndarray, ks: Sequence[int], rng: np.random.Generator) -> list[np.ndarray]:
    sample = Sample(points, np.ones(len(points)), np.arange(len(points)), complete=True)
    seeds = greedy_centers(sample, max(ks), rng)
    with Runner(Blocks.of(points)) as runner:
        fits = Lloyd(min_gain=3e-4, momentum=0.7).run(runner, [seeds[:k] for k in ks])
    return [fit.centers for fit in fits]


def reference_inertia(
    rows: Rows, n_rows: int, ks: Sequence[int], spherical: bool, rng: np.random.Generator
) -> Reference:
    """For data of `n_rows` rows, of which `rows` is a sample."""
    box, size = _box(rows, spherical, rng), min(n_rows, max(2000, 40 * max(ks)))
    sets = [box.draw(size, rng) for _ in range(_N_SETS)]
    fitted, held_out = np.empty((2, _N_SETS, len(ks)))
    for number, points in enumerate(sets):
        for place, centers in enumerate(map(Centers, _fit(points, ks, rng))):
            fitted[number, place] = centers.totals(points).inertia
            held_out[number, place] = centers.totals(sets[number - 1]).inertia
    with np.errstate(divide="ignore", invalid="ignore"):
        fitted, held_out = (np.log(inertia / size + box.rest) for inertia in (fitted, held_out))
        # Centres fit their own rows too well by as much as they fit new rows too badly, and both
        # errors fall as one over the number of rows.
        optimism = (held_out - fitted).mean(axis=0) / 2 * (1 - size / n_rows)
        error = fitted.std(axis=0, ddof=1) * np.sqrt(1 + 1 / _N_SETS)
        return Reference(fitted.mean(axis=0) + optimism, error)
