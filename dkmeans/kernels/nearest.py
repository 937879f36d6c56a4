"""The nearest-centre kernel, which serves fitting, prediction, seeding and scores.

For each tile of rows: bound every distance from below in low precision, measure the most promising
centre in float64, then measure every other centre whose bound does not exceed that distance.
The label is therefore the nearest centre in float64, and the lowest index among equals.
"""

import threading
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from dkmeans.kernels.codegen import bounds, exact
from dkmeans.kernels.codegen.cpu import INTEGER_DOTS, LANES, TILE
from dkmeans.kernels.codegen.exact import ALIGNMENT, TALLIES
from dkmeans.kernels.jit import frozen, inner, jit, slabs, working_dtype
from dkmeans.kernels.screens import Screen, build_screen, ladder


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
    second_labels: np.ndarray
    second_distances: np.ndarray
    totals: np.ndarray


_NO_LABELS, _NO_VALUES = np.empty(0, np.int32), np.empty(0)


class Centers:
    """Centres, ready to be searched by any number of threads.

    Only the values are pickled: each process prepares them for its own CPU.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values = frozen(values, np.float64)
        n_centers, n_features = values.shape
        self._padded = _aligned_zeros(n_centers, n_features + -n_features % ALIGNMENT)
        self._padded[:, :n_features] = values
        self._lock = threading.Lock()
        self._screens: dict[tuple[np.dtype, int], Screen] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Centers, (self.values,)

    def labels(self, X: np.ndarray) -> np.ndarray:
        """The nearest centre of each row."""
        labels = np.empty(X.shape[0], np.int32)
        self._search(X, None, Outputs(labels, _NO_VALUES, _NO_LABELS, _NO_VALUES, _NO_VALUES))
        return labels

    def nearest(self, X: np.ndarray) -> Nearest:
        """The nearest centre of each row, and the squared distance."""
        found = Nearest(np.empty(X.shape[0], np.int32), np.empty(X.shape[0]))
        self._search(X, None, Outputs(*found, _NO_LABELS, _NO_VALUES, _NO_VALUES))
        return found

    def two_nearest(self, X: np.ndarray) -> tuple[Nearest, Nearest]:
        """The nearest and second-nearest centre of each row. Needs at least two centres."""
        first, second = (
            Nearest(np.empty(X.shape[0], np.int32), np.empty(X.shape[0])) for _ in range(2)
        )
        self._search(X, None, Outputs(*first, *second, _NO_VALUES))
        return first, second

    def totals(
        self,
        X: np.ndarray,
        weights: np.ndarray | None = None,
        labels: np.ndarray = _NO_LABELS,
        distances: np.ndarray = _NO_VALUES,
    ) -> Totals:
        """Sum the rows by nearest centre. Also fills `labels` and squared `distances`, if given."""
        n_centers, width = self._padded.shape
        table = _aligned_zeros(n_centers, width + TALLIES)
        ties = self._search(
            X, weights, Outputs(labels, distances, _NO_LABELS, _NO_VALUES, table.ravel())
        )
        return Totals(table, X.shape[1], ties)

    @cached_property
    def _sparse(self) -> Any:
        from dkmeans.kernels.sparse import SparseSearch

        return SparseSearch(self.values)

    def _screen(self, dtype: np.dtype, bits: int) -> Screen:
        with self._lock:
            if (dtype, bits) not in self._screens:
                self._screens[dtype, bits] = build_screen(self.values, dtype, bits)
            return self._screens[dtype, bits]

    def _search(self, X: np.ndarray, weights: np.ndarray | None, outputs: Outputs) -> int:
        if X.shape[1] != self.values.shape[1]:
            raise ValueError(
                f"The rows have {X.shape[1]} features, the centres {self.values.shape[1]}."
            )
        if not isinstance(X, np.ndarray):
            return self._sparse.search(X, weights, outputs)
        dtype, ties = working_dtype(X.dtype), 0
        weights = frozen(_NO_VALUES if weights is None else weights, np.float64)
        rungs = iter(ladder(*self.values.shape))
        bits, allowance = next(rungs)
        for slab in slabs(X):
            rows, done = frozen(X[slab], dtype), 0
            while True:
                screen = self._screen(dtype, bits)
                advanced, tied = _search(
                    rows[done:],
                    slab.start + done,
                    weights,
                    self._padded,
                    screen,
                    allowance,
                    outputs,
                )
                done, ties = done + advanced, ties + tied
                if done == len(rows):
                    break
                bits, allowance = next(rungs)
        return ties


class _Scratch(NamedTuple):
    """One thread's working memory. `codegen/bounds.py` gives the layouts."""

    centers: np.ndarray  # (n_centers, width) float64, padded with zeros
    tile: np.ndarray
    words: np.ndarray
    scores: np.ndarray
    stats: np.ndarray
    found: np.ndarray
    distances: np.ndarray
    rivals: np.ndarray
    rival_lanes: np.ndarray


def _aligned_zeros(n_rows: int, width: int) -> np.ndarray:
    zeros = _aligned(n_rows * width).reshape(n_rows, width)
    zeros.fill(0)
    return zeros


@jit
def _aligned(size: int) -> Any:
    """Room for `size` float64 values, starting on a cache line."""
    buffer = np.empty(size + 8)
    skip = -np.int64(buffer.ctypes.data) % 64 // 8
    return buffer[skip : skip + size]


@jit
def _search(
    X: Any, offset: int, weights: Any, centers: Any, screen: Screen, allowance: float, out: Outputs
) -> tuple[int, int]:
    """Search until the rows end or the screen leaves too much to measure. Returns (rows, ties)."""
    n_rows, n_features = X.shape
    width, n_padded = centers.shape[1], len(screen.terms)
    tile_size = (n_features + LANES) * TILE // 2
    work = _Scratch(
        centers,
        _aligned(tile_size).view(np.float32),
        _aligned(tile_size).view(np.int32),
        _aligned(n_padded * TILE // 2).view(np.float32),
        _aligned(bounds.N_STATS // 2).view(np.float32),
        _aligned(TILE // 2).view(np.int32),
        _aligned(TILE),
        _aligned(n_padded).view(np.int32),
        _aligned(n_padded).view(np.int32),
    )
    totals = out.totals
    flat, spare = X.reshape(X.size), np.empty(TILE * n_features + LANES, X.dtype)
    tile_weights = _aligned(TILE)
    for i in range(TILE):
        tile_weights[i] = 1.0

    start = ties = 0
    credit = 8 * TILE * allowance
    while start < n_rows and credit >= 0:
        size, first = min(TILE, n_rows - start), offset + start
        rows = flat[start * n_features :]
        if len(rows) < len(spare):  # Vector loads would run past the end: pad with the first row.
            for i in range(len(spare)):
                spare[i] = rows[i] if i < size * n_features else spare[i % n_features]
            rows = spare
        _screen_tile(rows, n_features, screen, work)
        measured, tied = _settle(rows, size, n_features, screen.scale, work, -1, out.labels)
        credit = min(credit + TILE * allowance - measured, 64 * TILE * allowance)
        ties += tied
        _copy(work.found, size, out.labels[first:])
        _copy(work.distances, size, out.distances[first:])
        if len(totals):
            _copy(weights[first:], size, tile_weights)
            for i in range(size, TILE):
                tile_weights[i] = 0.0
                totals[work.found[i] * (width + TALLIES) + width + 2] -= 1
            exact.add_tile(
                rows,
                n_features,
                work.centers,
                width,
                work.found,
                work.distances,
                tile_weights,
                totals,
            )
        if len(out.second_labels):
            for i in range(TILE):
                work.scores[(i // LANES * n_padded + work.found[i]) * LANES + i % LANES] = np.inf
            bounds.rescan(work.scores, n_padded, work.found, work.stats)
            credit -= _settle(rows, size, n_features, screen.scale, work, first, out.labels)[0]
            _copy(work.found, size, out.second_labels[first:])
            _copy(work.distances, size, out.second_distances[first:])
        start += size
    return start, ties


@inner(inline="always")
def _copy(source: Any, size: int, target: Any) -> None:
    for i in range(min(size, len(source), len(target))):
        target[i] = source[i]


@inner
def _screen_tile(rows: Any, n_features: int, screen: Screen, work: _Scratch) -> None:
    """Bound every distance, and find the centre with the lowest bound."""
    scale, error = screen.origin.dtype.type(screen.scale), np.float32(screen.center_error)
    bounds.pack(
        rows, n_features, screen.origin, scale, np.float32(screen.keep), work.tile, work.stats
    )
    n_padded = len(screen.terms)
    n_words = len(screen.panels) // n_padded
    centers = (n_words, screen.panels, screen.terms, n_padded)
    results = (work.scores, work.found, work.stats, rows[TILE * n_features :], TILE * n_features)
    if screen.bits == 32:
        bounds.scan_float(work.tile, *centers, *results)
    else:
        _scan_integers(screen.bits, error, work, centers, results)


if INTEGER_DOTS:

    @inner
    def _scan_integers(bits: int, error: float, work: _Scratch, centers: Any, results: Any) -> None:
        if bits == 8:
            bounds.quantize_int8(work.tile, centers[0], error, work.words, work.stats)
            bounds.scan_int8(work.words, *centers, *results)
        else:
            bounds.quantize_int16(work.tile, centers[0], error, work.words, work.stats)
            bounds.scan_int16(work.words, *centers, *results)

else:

    @inner
    def _scan_integers(bits: int, error: float, work: _Scratch, centers: Any, results: Any) -> None:
        raise AssertionError("This CPU has no integer screens.")


@inner
def _settle(
    rows: Any, size: int, n_features: int, scale: float, work: _Scratch, first_row: int, taken: Any
) -> tuple[int, int]:
    """Measure the centres found, then their rivals. Returns (rivals measured, ties).

    From `first_row` 0 up, each row's centre in `taken` is out of the running.
    """
    n_centers, width = work.centers.shape
    found, distances = work.found, work.distances
    if first_row >= 0:
        for i in range(size):
            if found[i] == taken[first_row + i]:  # No score was finite.
                found[i] = (found[i] + 1) % n_centers
    exact.measure_tile(rows, n_features, work.centers, width, found, distances)
    measured = ties = 0
    for first in range(0, size, LANES):
        unsettled = bounds.open_rows(distances, scale, work.stats, first)
        unsettled &= (1 << min(LANES, size - first)) - 1
        if not unsettled:
            continue
        scores = work.scores[len(work.scores) // TILE * first :]
        n_rivals = bounds.list_rivals(
            scores, n_centers, found, work.stats, first, work.rivals, work.rival_lanes
        )
        for entry in range(n_rivals):
            center, lanes = work.rivals[entry], work.rival_lanes[entry] & unsettled
            while lanes:
                i = first + trailing_zeros(lanes)  # type: ignore[call-arg]
                lanes &= lanes - 1
                if first_row >= 0 and center == taken[first_row + i]:
                    continue
                distance = exact.measure_row(
                    rows[i * n_features :], n_features, work.centers[center]
                )
                measured += 1
                ties += distance == distances[i]
                if distance < distances[i] or (distance == distances[i] and center < found[i]):
                    found[i], distances[i] = center, distance
    return measured, ties
