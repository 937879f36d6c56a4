"""Distances and sums in float64, from plain differences.

Loads run up to a vector past the end of a row. Centres are padded with zeros to `width`.
"""

from numba import types

from dkmeans.kernels.codegen.cpu import DOUBLES, PANEL, TILE, VECTORS
from dkmeans.kernels.codegen.vectors import (
    F64,
    Code,
    Memory,
    Value,
    Variable,
    lane_sums,
    vector_code,
)

#: Rows in a tile of `all_distances`.
PAIR_TILE = DOUBLES * VECTORS
#: Columns of `totals` after the residuals. A whole cache line keeps its rows aligned.
TALLIES = 8
#: Centres and totals are padded to a multiple of this many columns, on every CPU.
ALIGNMENT = 8


def _difference(row: Memory, center: Memory, feature: Value, n_features: Value) -> Value:
    real = row.code.first_lanes(n_features - feature, DOUBLES)
    return real.where(row[feature, DOUBLES].to(F64) - center[feature, DOUBLES], 0)


def _squares(code: Code, pairs: list[tuple[Memory, Memory]], n_features: Value) -> list[Value]:
    sums = [Variable(code.constant(F64, [0] * DOUBLES)) for _ in pairs]
    with code.loop(n_features, DOUBLES) as feature:
        for (row, center), total in zip(pairs, sums, strict=True):
            difference = _difference(row, center, feature, n_features)
            total.value = difference.mul_add(difference, total.value)
    return [total.value for total in sums]


@vector_code()
def measure_tile(
    code: Code, rows: Memory, n_features: Value, centers: Memory, width: Value, found: Memory,
    distances: Memory,
) -> None:  # fmt: skip
    """The squared distance of each row in a tile to the centre `found` for it."""
    with code.loop(TILE, DOUBLES) as first:
        pairs = [
            (rows + (first + i) * n_features, centers + found[first + i].widen() * width)
            for i in range(DOUBLES)
        ]
        distances[first] = lane_sums(_squares(code, pairs, n_features))


@vector_code(types.float64)
def measure_row(code: Code, row: Memory, n_features: Value, center: Memory) -> Value:
    """One squared distance, rounded exactly as `measure_tile` rounds it."""
    return _squares(code, [(row, center)], n_features)[0].sum()


@vector_code()
def add_tile(
    code: Code, rows: Memory, n_features: Value, centers: Memory, width: Value, found: Memory,
    distances: Memory, weights: Memory, totals: Memory,
) -> None:  # fmt: skip
    """Add a tile to `totals`, whose rows are weighted residuals and then [weight, cost, rows, 0].

    Rows that only pad the tile have weight 0 and are counted by the caller.
    """
    with code.loop(TILE, PANEL) as first:
        members = []
        for i in range(PANEL):
            label, weight = found[first + i].widen(), weights[first + i]
            total = totals + label * (width + TALLIES)
            members.append(
                (rows + (first + i) * n_features, centers + label * width, weight, total)
            )
            pair = weight.splat(2).shuffle((weight * distances[first + i]).splat(2), [0, 2])
            total[width] = total[width, 4] + pair.shuffle(code.constant(F64, [1, 0]), range(4))
        with code.loop(n_features, DOUBLES) as feature:
            for row, center, weight, total in members:
                difference = _difference(row, center, feature, n_features)
                total[feature] = difference.mul_add(weight, total[feature, DOUBLES])


@vector_code()
def all_distances(
    code: Code, tile: Memory, n_features: Value, points: Memory, n_points: Value, out: Memory
) -> None:
    """Squared distances, (n_points, PAIR_TILE), from a transposed tile to a multiple of PANEL points."""
    with code.loop(n_points, PANEL) as point:
        zero = code.constant(F64, [0] * DOUBLES)
        sums = [[Variable(zero) for _ in range(VECTORS)] for _ in range(PANEL)]
        with code.loop(n_features) as feature:
            rows = [tile[feature * PAIR_TILE + v * DOUBLES, DOUBLES] for v in range(VECTORS)]
            for j in range(PANEL):
                value = points[(point + j) * n_features + feature]
                for row, total in zip(rows, sums[j], strict=True):
                    difference = row - value
                    total.value = difference.mul_add(difference, total.value)
        for j in range(PANEL):
            for v in range(VECTORS):
                out[(point + j) * PAIR_TILE + v * DOUBLES] = sums[j][v].value
