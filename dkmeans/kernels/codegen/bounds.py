"""Lower bounds on the distances from a tile of rows to every centre.

Rows lie across the vector lanes, so the two lowest bounds of each row need no reduction across
lanes. `kernels/nearest/screens.py` prepares the centres and proves the bounds.

Layouts
-------
strip      (n_features, LANES) float32, or (n_words, LANES) with 2 or 4 integers in each word
tile       VECTORS strips, `strip_size` apart
centers    (n_centers + 1, n_words) words. The last centre pads shortlists, and never wins.
terms      (n_centers + 1, N_TERMS) float32: SQUARE, STEP, ... of each centre
shortlist  the centres to scan, padded to a multiple of PANEL
stats      TILE float32 values for each of FLOOR, SECOND, ...
scores     (VECTORS, len(shortlist), LANES) float32: the bounds, less the row's own FLOOR
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from numba import types

from dkmeans.kernels.codegen.cpu import INTEGER_BITS, LANES, PANEL, TILE, VECTORS, VNNI
from dkmeans.kernels.codegen.vectors import (
    F32,
    F64,
    I32,
    Code,
    Memory,
    Value,
    Variable,
    lane_sums,
    transpose,
    unreachable,
    vector_code,
)

SQUARE, STEP, LENGTH, ERROR, OFFSET, N_TERMS = range(6)
FLOOR, ROW_SQUARE, ROW_STEP, ROW_ERROR, ROW_SLACK, LOWEST, SECOND, LIMIT, N_STATS = range(
    0, 9 * TILE, TILE
)
#: The stats before LOWEST depend on the rows alone.
N_ROW_STATS = LOWEST

#: The length of a vector in int16 steps. A dot product of two then fits in int32.
INT16_LENGTH = 32_000.0
#: Added to lengths and taken from squares, to cover what underflows in float32.
TINY_LENGTH, TINY_SQUARE = 1e-12, 1e-24
#: Adding this rounds a float32 to a whole number, which is left in the low bits.
_ROUNDER = 1.5 * 2**23


def _moved(row: Memory, feature: Value, n_features: Value, origin: Memory, scale: Value) -> Value:
    """LANES values of `(row - origin) * scale` as float32, with zeros past the end of the row."""
    real = row.code.first_lanes(n_features - feature, LANES)
    return real.where(((row[feature, LANES] - origin[feature, LANES]) * scale).to(F32), 0)


@vector_code()
def pack(
    code: Code, rows: Memory, n_features: Value, origin: Memory, scale: Value, keep: Value,
    strip: Memory, stats: Memory,
) -> None:  # fmt: skip
    """Move and transpose LANES rows into `strip`, and set FLOOR to `keep` times each square."""
    squares = [Variable(code.constant(F32, [0] * LANES)) for _ in range(2)]
    with code.loop(n_features, LANES) as feature:
        moved = [
            _moved(rows + n_features * i, feature, n_features, origin, scale) for i in range(LANES)
        ]
        for t, column in enumerate(transpose(moved)):
            strip[(feature + t) * LANES] = column
            squares[t % 2].value = column.mul_add(column, squares[t % 2].value)
    square = squares[0].value + squares[1].value
    stats[ROW_SQUARE] = square
    stats[FLOOR] = (square < math.inf).where(square * keep - TINY_SQUARE, -math.inf)


def _quantizer(bits: int) -> Any:
    per_word = 32 // bits

    @vector_code()
    def quantize(code: Code, strip: Memory, n_words: Value, words: Memory, stats: Memory) -> None:
        """Round each row of `strip` to whole steps, and record the step and the rounding error."""
        length = stats[ROW_SQUARE, LANES].math("sqrt") + TINY_LENGTH
        if bits == 8:
            peaks = [Variable(length.like(TINY_LENGTH)) for _ in range(per_word)]
            with code.loop(n_words) as word:
                for part, peak in enumerate(peaks):
                    peak.value = (
                        strip[(word * per_word + part) * LANES, LANES].math("fabs").max(peak.value)
                    )
            step = reduce(Value.max, [peak.value for peak in peaks]) / 127
        else:
            step = length / INT16_LENGTH
        inverse = step.like(1) / step
        errors = [Variable(step.like(0)) for _ in range(per_word)]
        with code.loop(n_words) as word:
            packed = code.constant(I32, [0] * LANES)
            for part, error in enumerate(errors):
                value = strip[(word * per_word + part) * LANES, LANES] * inverse
                rounded = value + _ROUNDER
                rest = value - (rounded - _ROUNDER)
                error.value = rest.mul_add(rest, error.value)
                packed |= (rounded.view(I32) & (2**bits - 1)) << (bits * part)
            # The int8 instruction wants one side unsigned: add 128, which OFFSET takes back.
            words[word * LANES] = packed ^ -0x7F7F7F80 if bits == 8 else packed
        stats[ROW_STEP] = step * -2
        stats[ROW_ERROR] = (
            reduce(Value.__add__, [e.value for e in errors]).math("sqrt") * step * -2.02
        )
        stats[ROW_SLACK] = length * -2.02

    return quantize


@vector_code()
def copy_row_stats(code: Code, source: Memory, target: Memory) -> None:
    with code.loop(N_ROW_STATS, LANES) as first:
        target[first] = source[first, LANES]


@vector_code(types.float32)
def reach_of_tile(
    code: Code, rows: Memory, n_features: Value, origin: Memory, scale: Value, keep: Value,
    columns: Memory, n_columns: Value, middle: Memory, squares: Memory,
) -> Value:  # fmt: skip
    """Measure from the middle of a tile to every centre. Returns the square beyond which none can win.

    If all rows are within r of the middle, and some centre within a, then each row has a centre
    within a + r, and no centre beyond a + 2r is as near. `columns` holds the centres, transposed.
    """
    zero = code.constant(F32, [0] * LANES)
    offset, radius, nearest = Variable(zero), Variable(zero), Variable(zero.like(math.inf))
    with code.loop(n_features, LANES) as feature:
        some = [(rows + n_features * i)[feature, LANES] for i in range(1, TILE, 4)]
        middle[feature] = reduce(Value.__add__, some) / len(some)
    with code.loop(TILE, LANES) as first:
        sums = [Variable(zero) for _ in range(LANES)]
        with code.loop(n_features, LANES) as feature:
            for i, total in enumerate(sums):
                apart = _moved(rows + (first + i) * n_features, feature, n_features, middle, scale)
                total.value = apart.mul_add(apart, total.value)
        radius.value = radius.value.max(lane_sums([total.value for total in sums]))
    point = squares + n_columns
    with code.loop(n_features, LANES) as feature:
        point[feature] = moved = _moved(middle, feature, n_features, origin, scale)
        offset.value = moved.mul_add(moved, offset.value)
    with code.loop(n_columns, TILE) as first:
        sums = [Variable(zero) for _ in range(VECTORS)]
        with code.loop(n_features) as feature:
            for v, total in enumerate(sums):
                apart = columns[feature * n_columns + first + v * LANES, LANES] - point[feature]
                total.value = apart.mul_add(apart, total.value)
        for v, total in enumerate(sums):
            squares[first + v * LANES] = total.value
            nearest.value = total.value.min(nearest.value)
    reach = (
        nearest.value.fold(Value.min).math("sqrt") + radius.value.fold(Value.max).math("sqrt") * 2
    )
    rounding = (reach + offset.value.sum().math("sqrt")) * (keep.like(1) - keep)
    reach += rounding + TINY_LENGTH
    return reach * reach


@vector_code(types.int64)
def not_above(code: Code, values: Memory, first: Value, limit: Value) -> Value:
    """The bits of those among LANES values that do not exceed `limit`."""
    some = values[first, LANES]
    return (~(some.like(limit) < some)).bits()


class _TwoLowest:
    """The lowest and second-lowest score in each lane, and the centre with the lowest."""

    def __init__(self, code: Code) -> None:
        self.lowest = Variable(code.constant(F32, [math.inf] * LANES))
        self.second = Variable(self.lowest.value)
        self.center = Variable(code.constant(I32, [0] * LANES))

    def offer(self, score: Value, center: Value) -> None:
        lowest, chosen = self.lowest.value, self.center.value
        self.center.value = (score < lowest).where(chosen.like(center), chosen)
        self.second.value = lowest.max(score).min(self.second.value)
        self.lowest.value = score.min(lowest)

    def store(self, first: int, found: Memory, stats: Memory) -> None:
        found[first] = self.center.value
        stats[LOWEST + first] = self.lowest.value
        stats[SECOND + first] = self.second.value


class _Precision(NamedTuple):
    """How a score starts from a centre's terms, takes in each word, and ends."""

    start: Callable[[Memory], Value]
    multiply: Callable[[Value, Value, Value], Value]
    finish: Callable[[Value, Memory, Memory], Value]
    short: tuple[int, ...] = ()  # lengths of row that get unrolled code of their own


def _scanner(precision: _Precision, by_panel: bool = False) -> Any:
    """A scan that scores each listed centre, or only the lowest of each panel, which is cheaper."""
    start, multiply, finish, short = precision

    @vector_code()
    def scan(
        code: Code, tile: Memory, strip_size: Value, n_words: Value, centers: Memory, terms: Memory,
        shortlist: Memory, n_listed: Value, scores: Memory, found: Memory, stats: Memory,
        upcoming: Memory, n_upcoming: Value,
    ) -> None:  # fmt: skip
        """Fill `scores`, `found`, LOWEST and SECOND. Meanwhile, prefetch `n_upcoming` values."""
        lowest = [_TwoLowest(code) for _ in range(VECTORS)]
        stride = (n_upcoming * PANEL / (n_listed * n_words) + 1).min(16)

        def score_panel(entry: Value, length: Value) -> list[list[Value]]:
            panel = [shortlist[entry + j].widen() for j in range(PANEL)]
            values, own_terms = (
                [centers + c * length for c in panel],
                [terms + c * N_TERMS for c in panel],
            )
            sums = [
                [Variable(start(own).splat(LANES)) for own in own_terms] for _ in range(VECTORS)
            ]
            ahead = upcoming + entry / PANEL * length * stride
            with code.loop(length) as word:
                (ahead + word * stride).prefetch()
                rows = [tile[strip_size * v + word * LANES, LANES] for v in range(VECTORS)]
                for j in range(PANEL):
                    value = values[j][word].splat(LANES)
                    for v in range(VECTORS):
                        sums[v][j].value = multiply(sums[v][j].value, rows[v], value)
            return [
                [finish(sums[v][j].value, own_terms[j], stats + v * LANES) for j in range(PANEL)]
                for v in range(VECTORS)
            ]

        for length in code.cases(n_words, short):
            with code.loop(n_listed, PANEL) as entry:
                for v, panel_scores in enumerate(score_panel(entry, length)):
                    if by_panel:
                        score = reduce(Value.min, panel_scores)
                        scores[(entry / PANEL * VECTORS + v) * LANES] = score
                        lowest[v].lowest.value = score.min(lowest[v].lowest.value)
                        continue
                    for j, score in enumerate(panel_scores):
                        scores[(n_listed * v + entry + j) * LANES] = score
                        lowest[v].offer(score, shortlist[entry + j])
        for v in range(VECTORS):
            lowest[v].store(v * LANES, found, stats)

    return scan


def _integers(bits: int) -> _Precision:
    def multiply(total: Value, row: Value, center: Value) -> Value:
        if not VNNI:
            return total + row.pair_products(center)
        instruction = "vpdpbusd" if bits == 8 else "vpdpwssd"
        return total.call(f"llvm.x86.avx512.{instruction}.{32 * LANES}", row, center)

    def finish(dot: Value, terms: Memory, stats: Memory) -> Value:
        errors = stats[ROW_SLACK, LANES].mul_add(terms[ERROR], terms[SQUARE])
        errors = stats[ROW_ERROR, LANES].mul_add(terms[LENGTH], errors)
        return (dot.to(F32) * stats[ROW_STEP, LANES]).mul_add(terms[STEP], errors)

    return _Precision(lambda terms: terms[OFFSET].view(I32), multiply, finish)


_FLOATS = _Precision(
    lambda terms: terms[SQUARE],
    lambda total, row, center: row.mul_add(center.view(F32), total),
    lambda total, *_: total,
    short=(2, 3),
)
scan_float, scan_panels = _scanner(_FLOATS), _scanner(_FLOATS._replace(short=()), by_panel=True)
# No screen is built in a precision that the CPU lacks, so those calls are never reached.
quantize_int8, scan_int8, quantize_int16, scan_int16 = (
    step if bits in INTEGER_BITS else unreachable
    for bits in (8, 16)
    for step in (_quantizer(bits), _scanner(_integers(bits)))
)


def _float_margin(keep: Value, stats: Memory) -> Value:
    """How far above LOWEST the true score of its centre may be, through float32 rounding."""
    share = keep.like(1) - keep
    share = (share < 1 / 32).where(share * 8, math.inf)
    lowest = stats[LOWEST, LANES]
    squares = (lowest + stats[FLOOR, LANES]).max(0) + stats[ROW_SQUARE, LANES] + TINY_SQUARE * 2**20
    return (lowest.like(-math.inf) < lowest).where(squares * share, math.nan)


@vector_code(types.int64)
def keep_open_panels(
    code: Code, scores: Memory, keep: Value, stats: Memory, listed: Memory, n_listed: Value,
    shortlist: Memory,
) -> Value:  # fmt: skip
    """After `scan_panels`, list the panels that may hold some row's nearest centre. Returns the length."""
    firsts = range(0, TILE, LANES)
    limits = [stats[LOWEST + first, LANES] + _float_margin(keep, stats + first) for first in firsts]
    count = Variable(n_listed.like(0))
    with code.loop(n_listed, PANEL) as entry:
        panel = scores + entry / PANEL * TILE
        ruled_out = [
            limit < panel[first, LANES] for first, limit in zip(firsts, limits, strict=True)
        ]
        with code.builder.if_then((entry.like(0) < (~reduce(Value.__and__, ruled_out)).bits()).raw):
            shortlist[count.value] = listed[entry, PANEL]
            count.value += PANEL
    return count.value


@vector_code()
def rescan(
    code: Code, scores: Memory, n_centers: Value, found: Memory, stats: Memory
) -> None:  # fmt: skip
    """Fill `found`, LOWEST and SECOND again, from the stored scores of every centre."""
    lowest = [_TwoLowest(code) for _ in range(VECTORS)]
    with code.loop(n_centers) as center:
        for v in range(VECTORS):
            lowest[v].offer(scores[(n_centers * v + center) * LANES, LANES], center.to(I32))
    for v in range(VECTORS):
        lowest[v].store(v * LANES, found, stats)


@vector_code(types.int64)
def unsure_rows(
    code: Code, bits: Value, keep: Value, terms: Memory, found: Memory, stats: Memory, first: Value
) -> Value:  # fmt: skip
    """Of LANES rows, the bits of those whose bounds alone do not prove the centre `found` nearest."""
    lowest, second, error, slack = (
        stats[first + stat, LANES] for stat in (LOWEST, SECOND, ROW_ERROR, ROW_SLACK)
    )
    margin = Variable(_float_margin(keep, stats + first))
    with code.builder.if_then((bits < 32).raw):
        errors, lengths = (
            code.vector([terms[found[first + i].widen() * N_TERMS + term] for i in range(LANES)])
            for term in (ERROR, LENGTH)
        )
        margin.value += error.mul_add(lengths, slack * errors) * -2.3
    return (~(lowest + margin.value < second)).bits()


@vector_code(types.int64)
def changed_rows(code: Code, found: Memory, labels: Memory, first: Value) -> Value:
    """Of LANES rows, the bits of those whose centre is not the one in `labels`."""
    new, old = found[first, LANES], labels[first, LANES]
    return ((new < old) | (old < new)).bits()


@vector_code(types.int64)
def open_rows(code: Code, distances: Memory, scale: Value, stats: Memory, first: Value) -> Value:
    """Of LANES rows, the bits of those that a second centre might beat. Sets their LIMIT."""
    limit = (distances[first, LANES] * scale * scale - stats[first + FLOOR, LANES].to(F64)).to(F32)
    stats[first + LIMIT] = limit
    return (~(limit < stats[first + SECOND, LANES])).bits()


@vector_code(types.int64)
def rival_rows(code: Code, scores: Memory, entry: Value, stats: Memory, first: Value) -> Value:
    """Of LANES rows, the bits of those whose LIMIT does not rule out one entry of the shortlist."""
    return (~(stats[first + LIMIT, LANES] < scores[entry * LANES, LANES])).bits()
