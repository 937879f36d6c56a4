"""A block's totals, carried from one pass to the next by touching only the rows that change cluster."""

from typing import Any, NamedTuple

import numpy as np

from dkmeans.kernels.codegen.exact import TALLIES
from dkmeans.kernels.jit import REORDER, jit
from dkmeans.kernels.nearest.centers import Centers, Totals
from dkmeans.kernels.nearest.grouping import grouped_order
from dkmeans.kernels.nearest.rounded import RoundedRows

#: Updating subtracts. Once a weight or a cost falls below this share of its peak, so much
#: may have cancelled that the block is summed afresh.
_LEAST_SHARE = 1e-5


class _Copy(NamedTuple):
    """A block's rows in another order."""

    X: np.ndarray
    weights: np.ndarray | None
    labels: np.ndarray
    order: np.ndarray


class Ledger:
    """The labels and totals of one block, for the latest centres."""

    _totals: Totals
    _centers: np.ndarray
    _peaks: np.ndarray  # each cluster's highest weight and cost since the last fresh sum
    _copy: _Copy | None = None

    def __init__(self, centers: Centers, X: np.ndarray, weights: np.ndarray | None) -> None:
        self.labels = np.empty(len(X), np.int32)
        self._sum(centers, X, weights)

    @staticmethod
    def size(n_rows: int, centers: Centers) -> int:
        """Roughly the bytes that a ledger takes."""
        return 4 * n_rows + centers.values.nbytes + 16 * TALLIES * len(centers.values)

    def group(self, X: np.ndarray, weights: np.ndarray | None) -> None:
        """From now on, search a copy of the block with each cluster's rows together."""
        order = grouped_order(self.labels)
        weights = None if weights is None else weights[order]
        self._copy = _Copy(X.take(order, axis=0), weights, self.labels.take(order), order)

    def totals(self) -> Totals:
        return self._totals._replace(sums=self._totals.sums.copy())

    def update(
        self,
        centers: Centers,
        X: np.ndarray,
        weights: np.ndarray | None,
        rounded: RoundedRows | None = None,
    ) -> None:
        """Follow the centres to new places. `X` and `weights` must be the same as ever."""
        table = self._totals.table
        _follow(table, self._centers, centers.values, self._peaks)
        if (copy := self._copy) is None:
            ties = centers.update(X, weights, self.labels, table, rounded)
        else:
            before = copy.labels.copy()
            ties = centers.update(copy.X, copy.weights, copy.labels, table)
            changed = np.flatnonzero(before != copy.labels)
            self.labels[copy.order[changed]] = copy.labels[changed]
        self._totals, self._centers = self._totals._replace(ties=ties), centers.values
        if not _is_sound(table, self._peaks):
            self._sum(centers, X, weights)

    def _sum(self, centers: Centers, X: np.ndarray, weights: np.ndarray | None) -> None:
        totals, self._centers = centers.totals(X, weights, self.labels), centers.values
        self._totals = totals._replace(sums=totals.table, held=None)
        self._peaks = np.zeros((len(centers.values), 2))


@jit(fastmath=REORDER, _nrt=False)
def _follow(table: Any, old: Any, new: Any, peaks: Any) -> None:
    """Restate each cluster's residuals and cost about its new centre."""
    for j in range(len(old)):
        totals, before, after = table[j], old[j], new[j]
        weight, cost = totals[-TALLIES], totals[1 - TALLIES]
        square = along = 0.0
        for t in range(len(before)):
            step = after[t] - before[t]
            square += step * step
            along += step * totals[t]
            totals[t] -= weight * step
        totals[1 - TALLIES] = cost - 2 * along + weight * square
        peaks[j, 0], peaks[j, 1] = (
            max(peaks[j, 0], weight),
            max(peaks[j, 1], cost + weight * square),
        )


@jit(_nrt=False)
def _is_sound(table: Any, peaks: Any) -> bool:
    """Clear the rounding left in emptied clusters, and check that little has cancelled in the rest."""
    sound = True
    for j in range(len(table)):
        totals = table[j]
        if totals[2 - TALLIES] == 0 and (peaks[j, 0] > 0 or peaks[j, 1] > 0):
            for t in range(len(totals)):
                totals[t] = 0.0
            peaks[j, 0] = peaks[j, 1] = 0.0
        sound &= totals[-TALLIES] >= _LEAST_SHARE * peaks[j, 0]
        sound &= totals[1 - TALLIES] >= _LEAST_SHARE * peaks[j, 1]
    return sound
