"""The search that bounds every centre, for tiles of dense rows.

For each tile: bound every distance from below in low precision, measure the most promising centre
in float64, then measure every other centre whose bound does not exceed that distance.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dkmeans.kernels.arrays import frozen, frozen_weights, padded, slabs, working_dtype
from dkmeans.kernels.codegen.exact import ALIGNMENT
from dkmeans.kernels.nearest.outputs import Outputs
from dkmeans.kernels.nearest.rounded import RoundedRows
from dkmeans.kernels.nearest.screens import Frame, Screen, build_screen, ladder
from dkmeans.kernels.nearest.tiles import measure_all, search_tiles
from dkmeans.kernels.overflow import check_overflow

Form = TypeVar("Form")
_NO_STORE = np.empty((0, 0), np.int32)
#: Centres with more values than this are not copied just to start them on a cache line.
_MOST_COPIED = 2**20


class Forms:
    """Things that are made once, by the first thread that needs them."""

    def __init__(self) -> None:
        self._lock, self._made = threading.RLock(), dict[Hashable, Any]()

    def get(self, key: Hashable, make: Callable[[], Form]) -> Form:
        with self._lock:
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]


class Scanned(NamedTuple):
    ties: int
    n_bounds: int  # pairs of row and centre that no shortlist ruled out


class Scan:
    """Centres and their prices, which may be empty, with the screens made for them so far."""

    def __init__(self, values: np.ndarray, prices: np.ndarray) -> None:
        self.values, self.prices, self._forms = frozen(values, np.float64), prices, Forms()

    @property
    def wide(self) -> np.ndarray:
        """The centres, padded as `codegen/exact.py` needs."""
        (n_centers, n_features), values = self.values.shape, self.values
        if not (padding := -n_features % ALIGNMENT) and values.size > _MOST_COPIED:
            return values
        return self._forms.get(
            "wide", lambda: frozen(padded(values, n_centers, n_features + padding), np.float64)
        )

    def label_few(self, X: np.ndarray) -> np.ndarray:
        """The labels of rows so few that a screen would cost more than measuring every centre."""
        wide = self.wide if X.shape[1] % ALIGNMENT else self.values
        labels, faults = measure_all(frozen(X, np.float64), wide, self.prices)
        check_overflow(faults)
        return labels

    def search(
        self, X: np.ndarray, weights: np.ndarray | None, outputs: Outputs, start: int = 0,
        rounded: RoundedRows | None = None,
    ) -> Scanned:  # fmt: skip
        """Fill `outputs` for the rows from `start` on."""
        dtype, weights, wide = working_dtype(X.dtype), frozen_weights(weights), self.wide
        rungs, ties, n_bounds = iter(ladder(*self.values.shape)), 0, 0
        bits, allowance = next(rungs)
        frame, store, stored = None, _NO_STORE, False
        if rounded is not None and bits == 8:
            frame, store, stored = rounded.lend(X.shape, lambda: self._frame(dtype))
        X = X[start:]
        for slab in slabs(X):
            rows, done = frozen(X[slab], dtype), 0
            while True:
                screen = self._screen(frame or self._frame(dtype), bits)
                advanced, tied, bounded, faults = search_tiles(
                    rows[done:], start + slab.start + done, weights, wide, screen, allowance,
                    outputs, store, stored,
                )  # fmt: skip
                check_overflow(faults)
                done, ties, n_bounds = done + advanced, ties + tied, n_bounds + bounded
                if done == len(rows):
                    break
                (bits, allowance), frame, store, stored = next(rungs), None, _NO_STORE, False
        if rounded is not None and frame is not None:
            rounded.take_back(frame, store)
        return Scanned(ties, n_bounds)

    def _frame(self, dtype: np.dtype) -> Frame:
        return self._forms.get(dtype.char, lambda: Frame(self.values, dtype))

    def _screen(self, frame: Frame, bits: int) -> Screen:
        return self._forms.get(
            (frame, bits), lambda: build_screen(self.values, self.prices, frame, bits)
        )
