"""Lower bounds on the distances from a tile of rows to every centre.

Rows lie across the vector lanes, so the two lowest bounds of each row need no reduction across
lanes. `kernels/screens.py` prepares the centres and proves the bounds.

Layouts
-------
tile    (n_features, TILE) float32, or (n_words, TILE) with 2 or 4 integers in each word
panels  (n_panels, n_words, PANEL) words: the centres, PANEL at a time
terms   (n_centers, 4) float32 for each centre, named in `CenterTerm`
stats   (n_stats, TILE) float32 for each row, named in `RowStat`
scores  (VECTORS, n_centers, LANES) float32: the bounds, less the row's own FLOOR
"""

import math
from collections.abc import Callable
from typing import Any

from numba import types

from dkmeans.kernels.codegen.cpu import LANES, PANEL, TILE, VECTORS
from dkmeans.kernels.codegen.vectors import (
    F32,
    F64,
    I32,
    Code,
    Memory,
    Value,
    Variable,
    transpose,
    vector_code,
)

# CenterTerm
SQUARE, STEP, LENGTH, OFFSET = range(4)
# RowStat, as offsets into `stats`
FLOOR, SECOND, LIMIT, ROW_SQUARE, ROW_STEP, ROW_ERROR, ROW_SLACK, N_STATS = range(0, 8 * TILE, TILE)

#: The length of a vector in int16 steps. A dot product of two then fits in int32.
INT16_LENGTH = 32_000.0
#: Added to lengths and taken from squares, to cover what underflows in float32.
TINY_LENGTH, TINY_SQUARE = 1e-12, 1e-24
#: Adding this rounds a float32 to a whole number, which is left in the low bits.
_ROUNDER = 1.5 * 2**23


@vector_code()
def pack(
    code: Code, rows: Memory, n_features: Value, origin: Memory, scale: Value, keep: Value,
    tile: Memory, stats: Memory,
) -> None:  # fmt: skip
    """Transpose `(rows - origin) * scale` into `tile`, and set FLOOR to `keep` times each square."""
    with code.loop(TILE, LANES) as first:
        squares = [Variable(code.constant(F32, [0] * LANES)) for _ in range(2)]
        with code.loop(n_features, LANES) as feature:
            real, shift = code.first_lanes(n_features - feature, LANES), origin[feature, LANES]
            moved = [
                ((rows[(first + i) * n_features + feature, LANES] - shift) * scale).to(F32)
                for i in range(LANES)
            ]
            for t, column in enumerate(transpose([real.where(row, 0) for row in moved])):
                tile[(feature + t) * TILE + first] = column
                squares[t % 2].value = column.mul_add(column, squares[t % 2].value)
        square = squares[0].value + squares[1].value
        stats[first + ROW_SQUARE] = square
        stats[first + FLOOR] = (square < math.inf).where(square * keep - TINY_SQUARE, -math.inf)


def _quantizer(bits: int) -> Any:
    per_word = 32 // bits

    @vector_code()
    def quantize(
        code: Code, tile: Memory, n_words: Value, center_error: Value, words: Memory, stats: Memory
    ) -> None:
        """Round each row of `tile` to whole steps, and record the step and the rounding error."""
        firsts = range(0, TILE, LANES)
        lengths = [stats[ROW_SQUARE + first, LANES].math("sqrt") + TINY_LENGTH for first in firsts]
        if bits == 8:
            peaks = [Variable(length.like(TINY_LENGTH)) for length in lengths]
            with code.loop(n_words * (per_word * TILE), TILE) as start:
                for first, peak in zip(firsts, peaks, strict=True):
                    peak.value = tile[start + first, LANES].math("fabs").max(peak.value)
            steps = [peak.value / 127 for peak in peaks]
        else:
            steps = [length / INT16_LENGTH for length in lengths]
        inverses = [step.like(1) / step for step in steps]
        errors = [Variable(step.like(0)) for step in steps]
        with code.loop(n_words) as word:
            for first, inverse, error in zip(firsts, inverses, errors, strict=True):
                packed = code.constant(I32, [0] * LANES)
                for part in range(per_word):
                    value = tile[(word * per_word + part) * TILE + first, LANES] * inverse
                    rounded = value + _ROUNDER
                    rest = value - (rounded - _ROUNDER)
                    error.value = rest.mul_add(rest, error.value)
                    packed |= (rounded.view(I32) & (2**bits - 1)) << (bits * part)
                # The int8 instruction wants one side unsigned: add 128, which OFFSET takes back.
                words[word * TILE + first] = packed ^ -0x7F7F7F80 if bits == 8 else packed
        for first, step, error, length in zip(firsts, steps, errors, lengths, strict=True):
            stats[ROW_STEP + first] = step * -2
            stats[ROW_ERROR + first] = error.value.math("sqrt") * step * -2.02
            stats[ROW_SLACK + first] = length * center_error * -2.02

    return quantize


class _TwoLowest:
    """The lowest and second-lowest score in each lane, and the centre with the lowest."""

    def __init__(self, code: Code) -> None:
        self.lowest, self.second = (
            Variable(code.constant(F32, [math.inf] * LANES)) for _ in range(2)
        )
        self.center = Variable(code.constant(I32, [0] * LANES))

    def offer(self, score: Value, center: Value) -> None:
        lowest, chosen = self.lowest.value, self.center.value
        self.center.value = (score < lowest).where(chosen.like(center.to(I32)), chosen)
        self.second.value = lowest.max(score).min(self.second.value)
        self.lowest.value = score.min(lowest)

    def store(self, first: Value | int, found: Memory, stats: Memory) -> None:
        found[first] = self.center.value
        (stats + SECOND)[first] = self.second.value


def _scanner(
    start: Callable[[Memory], Value],
    multiply: Callable[[Value, Value, Value], Value],
    finish: Callable[[Value, Memory, Memory], Value],
) -> Any:
    @vector_code()
    def scan(
        code: Code, tile: Memory, n_words: Value, panels: Memory, terms: Memory, n_centers: Value,
        scores: Memory, found: Memory, stats: Memory, upcoming: Memory, n_upcoming: Value,
    ) -> None:  # fmt: skip
        """Fill `scores`, `found` and SECOND. Meanwhile, prefetch `n_upcoming` values of the next tile."""
        lowest = [_TwoLowest(code) for _ in range(VECTORS)]
        stride = (n_upcoming * PANEL / (n_centers * n_words) + 1).min(16)
        with code.loop(n_centers, PANEL) as center:
            sums = [
                [Variable(start(terms + (center + j) * 4).splat(LANES)) for j in range(PANEL)]
                for _ in range(VECTORS)
            ]
            panel, ahead = panels + center * n_words, upcoming + center / PANEL * n_words * stride
            with code.loop(n_words) as word:
                (ahead + word * stride).prefetch()
                rows = [tile[word * TILE + v * LANES, LANES] for v in range(VECTORS)]
                for j in range(PANEL):
                    value = panel[word * PANEL + j].splat(LANES)
                    for v in range(VECTORS):
                        sums[v][j].value = multiply(sums[v][j].value, rows[v], value)
            for v in range(VECTORS):
                for j in range(PANEL):
                    score = finish(sums[v][j].value, terms + (center + j) * 4, stats + v * LANES)
                    scores[(n_centers * v + center + j) * LANES] = score
                    lowest[v].offer(score, center + j)
        for v in range(VECTORS):
            lowest[v].store(v * LANES, found, stats)

    return scan


def _integer_scanner(instruction: str) -> Any:
    def finish(dot: Value, terms: Memory, stats: Memory) -> Value:
        steps = dot.to(F32).mul_add(stats[ROW_STEP, LANES], stats[ROW_SLACK, LANES])
        return steps.mul_add(
            terms[STEP], stats[ROW_ERROR, LANES].mul_add(terms[LENGTH], terms[SQUARE])
        )

    name = f"llvm.x86.avx512.{instruction}.{32 * LANES}"
    return _scanner(
        lambda terms: terms[OFFSET].view(I32), lambda s, x, c: s.call(name, x, c), finish
    )


quantize_int8, quantize_int16 = _quantizer(8), _quantizer(16)
scan_int8, scan_int16 = _integer_scanner("vpdpbusd"), _integer_scanner("vpdpwssd")
scan_float = _scanner(
    lambda terms: terms[SQUARE], lambda s, x, c: x.mul_add(c.view(F32), s), lambda s, *_: s
)


@vector_code()
def rescan(
    code: Code, scores: Memory, n_centers: Value, found: Memory, stats: Memory
) -> None:  # fmt: skip
    """Fill `found` and SECOND again, from stored scores."""
    lowest = [_TwoLowest(code) for _ in range(VECTORS)]
    with code.loop(n_centers) as center:
        for v in range(VECTORS):
            lowest[v].offer(scores[(n_centers * v + center) * LANES, LANES], center)
    for v in range(VECTORS):
        lowest[v].store(v * LANES, found, stats)


@vector_code(types.int64)
def open_rows(code: Code, distances: Memory, scale: Value, stats: Memory, first: Value) -> Value:
    """Of LANES rows, the bits of those that a second centre might beat. Sets their LIMIT."""
    limit = (distances[first, LANES] * scale * scale - stats[first + FLOOR, LANES].to(F64)).to(F32)
    stats[first + LIMIT] = limit
    return (~(limit < stats[first + SECOND, LANES])).bits()


@vector_code(types.int64)
def list_rivals(
    code: Code, scores: Memory, n_centers: Value, found: Memory, stats: Memory, first: Value,
    centers: Memory, lanes: Memory,
) -> Value:  # fmt: skip
    """List the centres, beside `found`, that the LIMITs of LANES rows do not rule out.

    Each entry has the centre and the bits of its rows. Returns the number of entries.
    """
    limit, own = stats[first + LIMIT, LANES], found[first, LANES]
    count = Variable(first.like(0))
    with code.loop(n_centers) as center:
        other = own.like(center.to(I32))
        rivals = (~(limit < scores[center * LANES, LANES]) & ((own < other) | (other < own))).bits()
        centers[count.value], lanes[count.value] = center.to(I32), rivals.to(I32)
        count.value += rivals.min(1)
    return count.value
