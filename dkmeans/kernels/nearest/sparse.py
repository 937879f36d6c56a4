"""Distances from CSR rows, in time that follows their stored values.

|x|² + |c|² - 2 x.c is computed in float64 for all centres at once. Its error is at most
(n + 4) 2**-52 (|x|² + |c|²) for n stored values (Higham, "Accuracy and Stability of Numerical
Algorithms", section 3.1). Where that could change a label, or where the terms nearly cancel,
`_measure` takes differences instead. A row's indices may be in any order, but none may repeat.
"""

from typing import Any, NamedTuple

import numpy as np

from dkmeans.kernels.arrays import aligned, frozen, frozen_weights, working_dtype
from dkmeans.kernels.codegen.cpu import DOUBLES
from dkmeans.kernels.codegen.exact import TALLIES
from dkmeans.kernels.codegen.vectors import F64, Code, Memory, Value, Variable, vector_code
from dkmeans.kernels.jit import inner, jit
from dkmeans.kernels.lengths import square_length
from dkmeans.kernels.overflow import check_overflow

#: Below this share of |x|² + |c|², the expanded distance has lost too many digits.
_CANCELLED = 2.0**-10
_POINTS_AT_ONCE = 64
_HIGH, _LOW, _COUNT = range(3)


class Csr(NamedTuple):
    """A CSR matrix in the types that kernels compile for."""

    data: np.ndarray  # float32 or float64
    indices: np.ndarray  # uint32, which spares the test for negative indices
    indptr: np.ndarray  # int64

    @classmethod
    def of(cls, X: Any) -> "Csr":
        return cls(
            frozen(X.data, working_dtype(X.dtype)),
            frozen(X.indices, np.int32).view(np.uint32),
            frozen(X.indptr, np.int64),
        )


class Columns(NamedTuple):
    """Points stored feature by feature, less the features that are zero in all of them."""

    n_points: int
    slots: np.ndarray  # each feature's row of `table`. Row 0 is zeros.
    table: np.ndarray  # (n_slots, width)
    squares: np.ndarray  # (3, width): |c|² as a high and a low part, and the count of non-zeros


def _columns(points: Any) -> Columns:
    n_points, n_features = points.shape
    if isinstance(points, np.ndarray):
        points = frozen(points, np.float64)
        slots = _number_slots(points)
        table = _table(slots, n_points)
        _transpose(points, slots, table)
    else:
        used = np.unique(points.indices)
        slots = np.zeros(n_features, np.uint32)
        slots[used] = np.arange(1, len(used) + 1)
        table = _table(slots, n_points)
        table.fill(0)
        owners = np.repeat(np.arange(n_points), np.diff(points.indptr))
        table[slots[points.indices], owners] = points.data
    return Columns(n_points, slots, table, _sum_squares(table))


def _table(slots: np.ndarray, n_points: int) -> np.ndarray:
    """Room for the table, starting on a cache line."""
    width = n_points + -n_points % DOUBLES
    return aligned((int(slots.max()) + 1) * width).reshape(-1, width)


class SparseSearch:
    """The nearest-centre search of `Centers`, for CSR rows."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, self._columns = values, _columns(values)

    def search(
        self,
        X: Any,
        weights: np.ndarray | None,
        outputs: Any,
        given: bool = False,
        prices: np.ndarray | None = None,
    ) -> int:
        """Fill the arrays of `outputs` that are not empty. Returns the number of ties.

        With `given`, the rows go to the centres that `outputs.labels` already names.
        """
        weights = frozen_weights(weights)
        # Only the centres that need their row of this clear it, which is seldom.
        covered = np.empty(self._values.shape if len(outputs.totals) else (0, 0))
        ties, faults = _search(
            Csr.of(X),
            weights,
            self._values,
            frozen_weights(prices),
            self._columns,
            covered,
            outputs,
            given,
        )
        check_overflow(faults)
        return ties


def sparse_pairwise(X: Any, points: Any, out: np.ndarray, root: bool) -> np.ndarray:
    """Write the squared distances, or their roots, from CSR rows to dense or CSR `points`."""
    rows = Csr.of(X)
    for first in range(0, points.shape[0], _POINTS_AT_ONCE):
        some = slice(first, first + _POINTS_AT_ONCE)
        _fill(rows, _columns(points[some]), root, out[:, some])
    return out


@jit
def has_repeats(indices: Any, indptr: Any, n_features: int) -> bool:
    """Whether any row stores a feature twice."""
    last_row, repeats = np.full(n_features, -1), False
    for i in range(len(indptr) - 1):
        for feature in indices[indptr[i] : indptr[i + 1]]:
            if feature >= n_features:
                raise ValueError(
                    "The sparse matrix has a column index outside its shape. Rebuild it."
                )
            repeats |= last_row[feature] == i
            last_row[feature] = i
    return repeats


@jit
def _number_slots(points: Any) -> Any:
    slots = np.zeros(points.shape[1], np.uint32)
    for point in points:
        for t in range(len(point)):
            slots[t] |= np.uint32(point[t] != 0)
    n_used = 0
    for t in range(len(slots)):
        n_used += slots[t]
        slots[t] *= n_used
    return slots


@jit
def _transpose(points: Any, slots: Any, table: Any) -> None:
    """Fill all of `table`, a few cache lines of each point at a time. Unused features write row 0."""
    flat, width = table.reshape(table.size), np.uint64(table.shape[1])
    for first in range(0, len(slots), 64):
        some = slots[first : first + 64]
        for j in range(table.shape[1]):
            values, column = points[min(j, len(points) - 1), first : first + 64], flat[j:]
            for t in range(len(some)):
                column[some[t] * width] = values[t] if j < len(points) else 0.0
    flat[: table.shape[1]] = 0.0


def _two_sum(high: Any, low: Any, term: Any) -> tuple[Any, Any]:
    """Add `term` to `high`, and the rounding error of that sum to `low` (Knuth)."""
    total = high + term
    part = total - high
    return total, low + ((high - (total - part)) + (term - part))


_scalar_two_sum = inner(_two_sum)


@vector_code()
def _add_squares(code: Code, table: Memory, size: Value, width: Value, squares: Memory) -> None:
    highs, lows, counts = (squares + width * row for row in (_HIGH, _LOW, _COUNT))
    zero = code.constant(F64, [0] * DOUBLES)
    with code.loop(size) as slot, code.loop(width, DOUBLES) as j:
        value = table[slot * width + j, DOUBLES]
        highs[j], lows[j] = _two_sum(highs[j, DOUBLES], lows[j, DOUBLES], value * value)
        counts[j] = counts[j, DOUBLES] + (zero < value.math("fabs")).where(zero + 1, 0)


@jit
def _sum_squares(table: Any) -> Any:
    squares = np.zeros((3, table.shape[1]))
    _add_squares(table, len(table), table.shape[1], squares)
    return squares


@vector_code()
def _dots(
    code: Code, data: Memory, indices: Memory, n_stored: Value, slots: Memory, table: Memory,
    width: Value, dots: Memory,
) -> None:  # fmt: skip
    """One row times every point, with the running sums of up to 4 vectors in registers."""
    done = width * 0
    for n_vectors in (4, 3, 2, 1):
        step = n_vectors * DOUBLES
        span = (width - done) / step * step
        with code.loop(span, step) as offset:
            first = done + offset
            sums = [Variable(code.constant(F64, [0] * DOUBLES)) for _ in range(n_vectors)]
            with code.loop(n_stored) as i:
                value = data[i].to(F64)
                column = table + slots[indices[i].widen()].widen() * width + first
                for v, total in enumerate(sums):
                    total.value = column[v * DOUBLES, DOUBLES].mul_add(value, total.value)
            for v, total in enumerate(sums):
                dots[first + v * DOUBLES] = total.value
        done = done + span


@inner(inline="always")
def _expand(data: Any, indices: Any, columns: Columns, expanded: Any) -> float:
    """Write |x|² + |c|² - 2 x.c for every point. Returns |x|²."""
    _dots(data, indices, len(data), columns.slots, columns.table, len(expanded), expanded)
    square, squares = square_length(data), columns.squares
    for j in range(len(expanded)):
        expanded[j] = square + (squares[_HIGH, j] + squares[_LOW, j]) - 2 * expanded[j]
    return square


@inner
def _measure(data: Any, indices: Any, columns: Columns, j: int, marks: Any) -> float:
    """The squared distance to point `j`: differences where the row has values, and the rest of |c|²."""
    high, low, n_left = (
        columns.squares[_HIGH, j],
        columns.squares[_LOW, j],
        columns.squares[_COUNT, j],
    )
    near = 0.0
    for i in range(len(data)):
        value = columns.table[columns.slots[indices[i]], j]
        near += (data[i] - value) ** 2
        high, low = _scalar_two_sum(high, low, -(value * value))
        n_left -= value != 0
    if not n_left:
        return near
    if near + (high + low) > 2.0**-50 * columns.squares[_HIGH, j]:
        return near + (high + low)
    # Even twice the digits have cancelled: add up the rest of the point.
    for feature in indices:
        marks[columns.slots[feature]] = True
    for slot in range(len(marks)):
        near += 0.0 if marks[slot] else columns.table[slot, j] ** 2
        marks[slot] = False
    return near


@inner
def _pick(
    data: Any, indices: Any, columns: Columns, square: float, expanded: Any, prices: Any,
    taken: Any, marks: Any,
) -> tuple[int, float, int]:  # fmt: skip
    """The nearest point that is not `taken`. Returns (point, squared distance, ties)."""
    margin, squares = (len(data) + 8) * 2.0**-51, columns.squares[_HIGH]
    best, lowest, second, unsure = 0, np.inf, np.inf, False
    for j in range(columns.n_points):
        bound = np.inf if taken[j] else expanded[j] - margin * (square + squares[j]) + prices[j]
        unsure |= bound != bound
        second = min(second, max(bound, lowest))
        best = j if bound < lowest else best
        lowest = min(lowest, bound)
    size = square + squares[best]
    ceiling = expanded[best] + margin * size + prices[best] if lowest < np.inf else np.inf
    if second > ceiling and expanded[best] > _CANCELLED * size and not unsure:
        return best, expanded[best], 0
    best, distance, cost, ties = -1, np.inf, np.inf, 0
    for j in range(columns.n_points):
        if not (taken[j] or expanded[j] - margin * (square + squares[j]) + prices[j] > ceiling):
            measured = _measure(data, indices, columns, j, marks)
            ties += measured + prices[j] == cost
            if measured + prices[j] < cost or best < 0:
                best, distance, cost, ties = j, measured, measured + prices[j], 0
    return best, distance, ties


@jit
def _search(
    X: Csr, weights: Any, centers: Any, given_prices: Any, columns: Columns, covered: Any,
    out: Any, given: bool,
) -> tuple[int, float]:  # fmt: skip
    (n_centers, n_features), n_rows = centers.shape, len(X.indptr) - 1
    prices, taken = np.zeros(n_centers), np.zeros(n_centers, np.bool_)
    for j in range(len(given_prices)):
        prices[j] = given_prices[j]
    expanded, marks = np.empty(columns.table.shape[1]), np.zeros(len(columns.table), np.bool_)
    totals = out.totals.reshape(n_centers, len(out.totals) // n_centers)
    tally = totals.shape[1] - TALLIES
    # Most rows are added as they are, and the centre is taken off at the end. A row very near its
    # centre is added as a difference instead, and `covered` has the weight that each feature got so.
    plain_weights, near_weights = np.zeros(n_centers), np.zeros(n_centers)
    is_near, n_ties, faults = np.zeros(n_centers, np.bool_), 0, 0.0
    for i in range(n_rows):
        stored = slice(X.indptr[i], X.indptr[i + 1])
        data, indices = X.data[stored], X.indices[stored]
        if given:
            j, square = out.labels[i], 0.0
            distance = _measure(data, indices, columns, j, marks)
        else:
            square = _expand(data, indices, columns, expanded)
            j, distance, ties = _pick(
                data, indices, columns, square, expanded, prices, taken, marks
            )
            n_ties += ties
        faults += 0 * distance
        if len(out.labels):
            out.labels[i] = j
        if len(out.distances):
            out.distances[i] = distance
        later = range(i + n_rows, out.n_ranks * n_rows, n_rows)
        for place in later:
            taken[out.labels[place - n_rows]] = True
            picked = _pick(data, indices, columns, square, expanded, prices, taken, marks)
            out.labels[place], out.distances[place] = picked[0], picked[1]
        for place in later:
            taken[out.labels[place - n_rows]] = False
        if not len(out.totals):
            continue
        weight, total = weights[i] if len(weights) else 1.0, totals[j]
        total[tally] += weight
        total[tally + 1] += weight * distance
        total[tally + 2] += 1
        if distance >= _CANCELLED * columns.squares[_HIGH, j]:
            plain_weights[j] += weight
            for s in range(len(data)):
                total[indices[s]] += weight * data[s]
        else:
            if not is_near[j]:
                covered[j, :], is_near[j] = 0.0, True
            near_weights[j] += weight
            for s in range(len(data)):
                total[indices[s]] += weight * (data[s] - centers[j, indices[s]])
                covered[j, indices[s]] += weight
    for j in range(n_centers):
        total, center, plain, near = totals[j], centers[j], plain_weights[j], near_weights[j]
        for t in range(n_features if plain else 0):
            total[t] -= plain * center[t]
        for t in range(n_features if near else 0):
            total[t] -= (near - covered[j, t]) * center[t]
    return n_ties, faults


@jit
def _fill(X: Csr, columns: Columns, root: bool, out: Any) -> None:
    expanded, marks = np.empty(columns.table.shape[1]), np.zeros(len(columns.table), np.bool_)
    for i in range(len(out)):
        stored = slice(X.indptr[i], X.indptr[i + 1])
        data, indices = X.data[stored], X.indices[stored]
        square = _expand(data, indices, columns, expanded)
        for j in range(columns.n_points):
            distance = expanded[j]
            if not distance > _CANCELLED * (square + columns.squares[_HIGH, j]):
                distance = _measure(data, indices, columns, j, marks)
            out[i, j] = np.sqrt(distance) if root else distance
