"""Centres in the low-precision forms that rule most of them out.

A screen gives a lower bound on every squared distance. Rows and centres are first moved to the
centres' median and scaled by a power of two, so that offsets and units cost no precision.

float32: with u = 2**-24, the computed |x|² + |c|² - 2 x.c is within (2d + 6) u (|x|² + |c|²) of
the squared distance (Higham, "Accuracy and Stability of Numerical Algorithms", section 3.1).
Both squares are therefore multiplied by `keep`, a little under 1 - (2d + 32) u.

int8 and int16: x and c are rounded to x' and c', whole multiples of a step of their own, and
x'.c' is exact. By Cauchy-Schwarz, x.c <= x'.c' + |x - x'| |c'| + |x| |c - c'|. The two error terms
get 1% extra, which covers their own rounding up to `_MOST_INTEGER_FEATURES`.

The same terms bound a distance from above. With g = 1 - keep, it exceeds its bound b by at most
2g (|x|² + |c|²), and |c|² <= 2 |x|² + 2 |x - c|², so by under 8g (b + |x|²), plus twice the
integer terms. A row whose second bound lies beyond that needs no measuring.

A price counts as the square of one more coordinate of its centre, which is zero in every row.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dkmeans.kernels.codegen.bounds import (
    ERROR,
    INT16_LENGTH,
    LENGTH,
    N_TERMS,
    SQUARE,
    STEP,
    TINY_LENGTH,
)
from dkmeans.kernels.codegen.cpu import INTEGER_BITS, LANES, TILE, VNNI
from dkmeans.kernels.codegen.products import finest_step, n_offsets, write_offsets
from dkmeans.kernels.jit import REORDER, inner, jit
from dkmeans.kernels.lengths import squared_distance

#: Scaled squares beyond this are too remote for bounds in float32.
REMOTE_SQUARE = 1e30
_MOST_INTEGER_FEATURES = 2**16
_FEWEST_SHORTLISTED_CENTERS, _MOST_SHORTLISTED_FEATURES = 24, 256


class Screen(NamedTuple):
    """Centres laid out for `codegen/bounds.py`, in one precision."""

    bits: int  # 8 or 16 for integers, 32 for floats
    origin: np.ndarray  # in the rows' dtype, padded to whole vectors
    scale: float
    keep: float
    n_words: int
    centers: np.ndarray
    terms: np.ndarray
    columns: np.ndarray  # the moved centres transposed, then their prices; or empty
    prices: np.ndarray  # unscaled, or empty


@lru_cache(maxsize=256)
def ladder(n_centers: int, n_features: int) -> list[tuple[int, float]]:
    """The precisions worth trying, fastest first.

    Each comes with the exact distances per row that it may leave over and still beat the next.
    """
    rungs = [(32, math.inf)]
    if n_features <= _MOST_INTEGER_FEATURES:
        # Rough cycles per row. They steer speed only: every rung gives the same labels.
        slower = n_centers * n_features / (2 * LANES)
        extra = 3 if n_centers < 1024 else 5  # Long float32 scans have less bookkeeping.
        for bits in INTEGER_BITS:
            cycles = (n_centers * (n_features * bits / 64 + extra) + 3 * n_features) / LANES
            allowance = (slower - cycles) / (n_features / 3 + 40)
            if allowance > 0.2:
                rungs.insert(0, (bits, allowance))
                slower = cycles
    return rungs


class Frame:
    """Where rows and centres are moved to, and how they are scaled, before they are rounded."""

    def __init__(self, centers: np.ndarray, dtype: np.dtype) -> None:
        self.origin = np.zeros(centers.shape[1] + LANES, dtype)
        # Any point amid the centres will do, so a few of them give the median.
        few = centers[:: 1 + len(centers) // 16]
        self.origin[: centers.shape[1]] = np.sort(few, axis=0)[len(few) // 2]
        self.scale = frame_scale(centers, self.origin.astype(np.float64))


def build_screen(centers: np.ndarray, prices: np.ndarray, frame: Frame, bits: int) -> Screen:
    """Prepare float64 `centers` for rows of the frame's dtype."""
    n_centers, n_features = centers.shape
    n_words = -(-n_features * bits // 32)
    words = np.zeros((n_centers + 1, n_words + (bits == 8) * n_offsets.py_func(n_words)), np.int32)
    terms = np.zeros((n_centers + 1, N_TERMS), np.float32)
    listed = n_centers >= _FEWEST_SHORTLISTED_CENTERS and n_features <= _MOST_SHORTLISTED_FEATURES
    columns = np.zeros((n_features + 1, n_centers + -n_centers % TILE if listed else 0), np.float32)
    keep = 1 - math.expm1((2 * n_features + 32) * 2.0**-24)
    origin, moved = frame.origin.astype(np.float64), np.zeros(n_features + 8, np.float32)
    _fill(centers, prices, origin, frame.scale, keep, bits, words, terms, columns, moved)
    return Screen(bits, frame.origin, frame.scale, keep, n_words, words, terms, columns, prices)


@jit(_nrt=False)
def frame_scale(centers: Any, origin: Any) -> float:
    """The power of two that brings the remotest centre to about 2**20."""
    square = 0.0
    for j in range(len(centers)):
        square = max(square, squared_distance(centers[j], origin))
    return math.ldexp(1.0, min(max(20 - math.frexp(math.sqrt(square))[1], -120), 120))


@jit(_nrt=False)
def _fill(
    centers: Any, prices: Any, origin: Any, scale: float, keep: float, bits: int, words: Any,
    terms: Any, columns: Any, moved: Any,
) -> None:  # fmt: skip
    n_centers, n_features = centers.shape
    for t in range(n_features):
        for j in range(columns.shape[1]):
            columns[t, j] = (centers[j, t] - origin[t]) * scale if j < n_centers else np.inf
    for j in range(n_centers):
        center = centers[j]
        square = squared_distance(center, origin) * scale**2
        price = prices[j] * scale**2 if len(prices) else 0.0
        terms[j, SQUARE] = (square + price) * keep
        if columns.size:
            columns[n_features, j] = price
        if not square + price < REMOTE_SQUARE:  # Too remote for float32, so never ruled out.
            terms[j, SQUARE] = -np.inf
        elif bits == 32:
            floats = words[j].view(np.float32)
            for t in range(n_features):
                floats[t] = -2 * scale * (center[t] - origin[t])
        elif bits == 16:
            step = (math.sqrt(square) + TINY_LENGTH) / INT16_LENGTH
            _round(center, origin, scale, step, words[j].view(np.int16), terms[j])
        else:
            for t in range(n_features):
                moved[t] = (center[t] - origin[t]) * scale
            step = finest_step(moved, n_features, VNNI) + TINY_LENGTH
            _round(center, origin, scale, step, words[j].view(np.int8), terms[j])
            write_offsets(words[j], (n_features + 3) // 4)
    terms[n_centers, SQUARE] = np.inf


@inner(fastmath=REORDER)
def _round(center: Any, origin: Any, scale: float, step: float, wholes: Any, terms: Any) -> None:
    """Write a centre in whole steps, with the terms that bound its rounding."""
    terms[STEP] = step
    factor = scale / terms[STEP]
    error = square = 0.0
    for t in range(len(center)):
        steps = (center[t] - origin[t]) * factor
        wholes[t] = whole = np.rint(steps)
        error += (steps - whole) ** 2
        square += whole**2
    terms[LENGTH] = math.sqrt(square) * terms[STEP]
    terms[ERROR] = math.sqrt(error) * terms[STEP]
