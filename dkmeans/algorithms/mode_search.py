"""Good modes and prototypes for weighted rows in memory.

Alternating steps stall early on categories, where most distances tie. So each run goes on to move
a centre that is little needed to a row that is badly served, and keeps the moves that pay.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dkmeans.engine.threads import Threads, thread_count
from dkmeans.kernels.prototypes import Coded, Found, Tally, nearest, recenter, retally

MOVES, GAIN = 8, 3e-4


class _Solution(NamedTuple):
    centers: Coded
    found: Found
    cost: float


@dataclass(frozen=True)
class Search:
    """Distinct rows, and how they are compared."""

    rows: Coded
    weights: np.ndarray
    starts: np.ndarray  # see `Coding.starts`
    gamma: float

    def best(self, n_clusters: int, n_runs: int, rng: np.random.Generator) -> Coded:
        """The centres of the best run, largest cluster first."""
        seeds, threads = rng.integers(2**63, size=n_runs), Threads(thread_count())

        def run(number: int) -> list[tuple[float, Coded]]:
            solution = self._run(n_clusters, np.random.default_rng(seeds[number]))
            return [(solution.cost, solution.centers)]

        try:
            _, centers = min(threads.reduce(run, n_runs), key=lambda result: result[0])
        finally:
            threads.close()
        centers, found, _ = self._descend(centers, 1e-13, 300)
        sizes = np.bincount(found.labels, self.weights, n_clusters)
        return centers.take(np.argsort(-sizes, kind="stable"))

    def _run(self, n_clusters: int, rng: np.random.Generator) -> _Solution:
        best = self._descend(self._seeds(n_clusters, rng))
        n_failures = 0
        for _ in range(4 * (n_clusters + MOVES)):
            if n_failures == MOVES or n_clusters == 1 or not 0 < best.cost < math.inf:
                break
            labels, distances, seconds = best.found
            losses = np.bincount(labels, self.weights * (seconds - distances), n_clusters)
            spare = int(np.argmin(losses * rng.exponential(size=n_clusters)))
            row, _ = self._recruit(np.where(labels == spare, seconds, distances), 3, rng)
            trial = self._descend(best.centers.replacing(spare, self.rows.take([row])))
            n_failures = 0 if trial.cost < best.cost * (1 - GAIN) else n_failures + 1
            best = trial if trial.cost < best.cost else best
        return best

    def _seeds(self, n_clusters: int, rng: np.random.Generator) -> Coded:
        """Greedy k-means++. Rows repeat only once every row is a centre."""
        taken = list(self._draw(self.weights, 1, rng))
        distances = self._distances(taken[0])
        while len(taken) < n_clusters:
            row, distances = self._recruit(distances, 2 + int(math.log(n_clusters)), rng)
            taken.append(row)
        return self.rows.take(taken)

    def _recruit(
        self, distances: np.ndarray, n_trials: int, rng: np.random.Generator
    ) -> tuple[int, np.ndarray]:
        """The best new centre among rows drawn by their cost, and the distances that it leaves."""
        rows = self._draw(self.weights * distances, n_trials, rng)
        trials = ((row, np.minimum(distances, self._distances(row))) for row in rows)
        return min(trials, key=lambda trial: self._cost(trial[1]))

    def _descend(
        self, start: Coded, min_gain: float | None = None, most_steps: int = 30
    ) -> _Solution:
        """Alternate labels and centres until a step gains too little."""
        min_gain = GAIN if min_gain is None else min_gain
        centers = Coded(start.codes.copy(), start.numbers.copy())
        tally, old = Tally.empty(start, self.starts), np.full(self.rows.n_rows, -1, np.int32)
        found, least = nearest(self.rows, centers, self.gamma), self.weights.min() / 2
        enough = min_gain * self._cost(found.distances)
        for _ in range(most_steps):
            retally(*self.rows, self.weights, old, found.labels, self.starts, start.numbers, *tally)
            gain = recenter(*tally, self.starts, start.numbers, self.gamma, least, *centers)
            if gain > 0:
                old, found = found.labels, nearest(self.rows, centers, self.gamma)
            if not gain > enough:
                break
        return _Solution(centers, found, self._cost(found.distances))

    def _distances(self, row: int) -> np.ndarray:
        return nearest(self.rows, self.rows.take([row]), self.gamma).distances

    def _cost(self, distances: np.ndarray) -> float:
        return float((self.weights * distances).sum())

    @staticmethod
    def _draw(mass: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        edges = mass.cumsum()
        return np.minimum(edges.searchsorted(rng.random(size) * edges[-1], "right"), len(mass) - 1)
