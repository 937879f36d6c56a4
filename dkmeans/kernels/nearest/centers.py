"""The nearest-centre kernel, which serves fitting, prediction, seeding and scores.

For each tile of rows: bound every distance from below in low precision, measure the most promising
centre in float64, then measure every other centre whose bound does not exceed that distance.
The label is therefore the nearest centre in float64, and the lowest index among equals.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dkmeans.kernels.arrays import (
    NO_LABELS,
    NO_VALUES,
    aligned_zeros,
    frozen,
    frozen_weights,
    padded,
    slabs,
    working_dtype,
)
from dkmeans.kernels.codegen.exact import ALIGNMENT, TALLIES
from dkmeans.kernels.nearest.rounded import RoundedRows
from dkmeans.kernels.nearest.screens import Frame, Screen, build_screen, ladder
from dkmeans.kernels.nearest.tiles import measure_all, search_tiles
from dkmeans.kernels.overflow import check_overflow


class Totals(NamedTuple):
    """What a set of rows contributes to one Lloyd step."""

    table: np.ndarray  # a row per centre, as `exact.add_tile` lays it out
    n_features: int
    ties: int  # how often a row was found equally near to two centres

    @property
    def residuals(self) -> np.ndarray:
        """(n_centers, n_features): the weighted sum of row minus centre."""
        return self.table[:, : self.n_features]

    @property
    def weights(self) -> np.ndarray:
        return self.table[:, -TALLIES]

    @property
    def costs(self) -> np.ndarray:
        """Each cluster's weighted sum of squared distances."""
        return self.table[:, 1 - TALLIES]

    @property
    def counts(self) -> np.ndarray:
        return self.table[:, 2 - TALLIES].astype(np.int64)

    @property
    def inertia(self) -> float:
        return float(self.costs.sum())

    def merge(self, other: "Totals") -> "Totals":
        return Totals(self.table + other.table, self.n_features, self.ties + other.ties)


class Nearest(NamedTuple):
    """For each row, a centre and the squared distance to it."""

    labels: np.ndarray  # int32
    distances: np.ndarray  # float64


class Outputs(NamedTuple):
    """What the kernel writes. It leaves out the work for an empty array."""

    labels: np.ndarray
    distances: np.ndarray
    totals: np.ndarray = NO_VALUES
    update: bool = False  # `labels` and `totals` are filled already, and change with the labels
    n_ranks: int = 1  # `labels` and `distances` hold every row's nearest, then its second, ...


_NO_STORE = np.empty((0, 0), np.int32)


class Centers:
    """Centres, ready to be searched by any number of threads.

    A centre's price, if given, is added to its squared distances wherever centres are compared.
    The distances and costs that are returned leave it out.

    A row with NaN or infinity, or too remote to measure, raises ValueError.
    Only the values are pickled: each process prepares them for its own CPU.
    """

    def __init__(self, values: np.ndarray, prices: np.ndarray | None = None) -> None:
        self.values, self.prices = frozen(values, np.float64), frozen_weights(prices)
        if prices is not None and not (len(prices) == len(values) and self.prices.min() >= 0):
            raise ValueError("Each centre needs one price, which may not be negative.")
        self._width = values.shape[1] + -values.shape[1] % ALIGNMENT
        self._lock = threading.Lock()
        self._forms: dict[tuple[Any, ...], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Centers, (self.values, self.prices if len(self.prices) else None)

    def labels(self, X: np.ndarray) -> np.ndarray:
        """The nearest centre of each row."""
        if isinstance(X, np.ndarray) and len(X) <= 2 and X.shape[1] == self.values.shape[1]:
            # Preparing a screen would cost more than measuring every centre.
            wide = self.values if self._width == X.shape[1] else self._form(_widened, self._width)
            labels, faults = measure_all(
                frozen(X, np.float64), frozen(wide, np.float64), self.prices
            )
            check_overflow(faults)
            return labels
        labels = np.empty(X.shape[0], np.int32)
        self._search(X, None, Outputs(labels, NO_VALUES))
        return labels

    def nearest(self, X: np.ndarray) -> Nearest:
        """The nearest centre of each row, and the squared distance."""
        found = Nearest(np.empty(X.shape[0], np.int32), np.empty(X.shape[0]))
        self._search(X, None, Outputs(*found))
        return found

    def ranked(self, X: np.ndarray, n: int) -> Nearest:
        """The `n` nearest centres of each row, nearest first, as arrays with `n` columns."""
        if not 1 <= n <= len(self.values):
            raise ValueError(f"Cannot rank {n} of {len(self.values)} centres.")
        found = Nearest(np.empty(n * X.shape[0], np.int32), np.empty(n * X.shape[0]))
        self._search(X, None, Outputs(*found, n_ranks=n))
        return Nearest(*(values.reshape(n, -1).T for values in found))

    def two_nearest(self, X: np.ndarray) -> tuple[Nearest, Nearest]:
        """The nearest and second-nearest centre of each row. Needs at least two centres."""
        labels, distances = self.ranked(X, 2)
        return Nearest(labels[:, 0], distances[:, 0]), Nearest(labels[:, 1], distances[:, 1])

    def totals(
        self,
        X: np.ndarray,
        weights: np.ndarray | None = None,
        labels: np.ndarray = NO_LABELS,
        distances: np.ndarray = NO_VALUES,
    ) -> Totals:
        """Sum the rows by nearest centre. Also fills `labels` and squared `distances`, if given."""
        table = aligned_zeros(len(self.values), self._width + TALLIES)
        ties = self._search(X, weights, Outputs(labels, distances, table.ravel()))
        return Totals(table, X.shape[1], ties)

    def update(
        self,
        X: np.ndarray,
        weights: np.ndarray | None,
        labels: np.ndarray,
        table: np.ndarray,
        rounded: RoundedRows | None = None,
    ) -> int:
        """Correct `labels`, moving each changed row within a `Totals.table`. Returns the ties."""
        outputs = Outputs(labels, NO_VALUES, table.ravel(), update=True)
        return self._search(X, weights, outputs, rounded)

    def _form(self, build: Callable[..., Any], *options: Any) -> Any:
        """`build(values, *options)`, made by the first thread that needs it."""
        key = build.__name__, *options  # A bound method would keep this object alive.
        with self._lock:
            if key not in self._forms:
                self._forms[key] = build(self.values, *options)
            return self._forms[key]

    def _screen(self, values: np.ndarray, frame: Frame, bits: int) -> Screen:
        return build_screen(values, self.prices, frame, bits)

    def _search(
        self,
        X: np.ndarray,
        weights: np.ndarray | None,
        outputs: Outputs,
        rounded: RoundedRows | None = None,
    ) -> int:
        if X.shape[1] != self.values.shape[1]:
            raise ValueError(
                f"The rows have {X.shape[1]} features, the centres {self.values.shape[1]}."
            )
        if not isinstance(X, np.ndarray):
            from dkmeans.kernels.nearest.sparse import SparseSearch

            return self._form(SparseSearch).search(X, weights, outputs, prices=self.prices)
        dtype, ties = working_dtype(X.dtype), 0
        weights = frozen_weights(weights)
        wide = self._form(_widened, self._width)
        rungs = iter(ladder(*self.values.shape))
        bits, allowance = next(rungs)
        frame, store, stored = None, _NO_STORE, False
        if rounded is not None and bits == 8:
            frame, store, stored = rounded.lend(X.shape, lambda: self._form(Frame, dtype))
        for slab in slabs(X):
            rows, done = frozen(X[slab], dtype), 0
            while True:
                screen = self._form(self._screen, frame or self._form(Frame, dtype), bits)
                advanced, tied, faults = search_tiles(
                    rows[done:], slab.start + done, weights, wide, screen, allowance, outputs,
                    store, stored,
                )  # fmt: skip
                check_overflow(faults)
                done, ties = done + advanced, ties + tied
                if done == len(rows):
                    break
                (bits, allowance), frame, store, stored = next(rungs), None, _NO_STORE, False
        if rounded is not None and frame is not None:
            rounded.take_back(frame, store)
        return ties


def _widened(values: np.ndarray, width: int) -> np.ndarray:
    return padded(values, len(values), width)
