"""Centres in the low-precision forms that rule most of them out.

A screen gives a lower bound on every squared distance. Rows and centres are first moved to the
centres' median and scaled by a power of two, so that offsets and units cost no precision.

float32: with u = 2**-24, the computed |x|² + |c|² - 2 x.c is within (2d + 6) u (|x|² + |c|²) of
the squared distance (Higham, "Accuracy and Stability of Numerical Algorithms", section 3.1).
Both squares are therefore multiplied by `keep`, a little under 1 - (2d + 32) u.

int8 and int16: x and c are rounded to x' and c', whole multiples of a step of their own, and
x'.c' is exact. By Cauchy-Schwarz, x.c <= x'.c' + |x - x'| |c'| + |x| |c - c'|. The two error terms
get 1% extra, which covers their own rounding up to `_MOST_INTEGER_FEATURES`.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dkmeans.kernels.codegen.bounds import INT16_LENGTH, LENGTH, OFFSET, SQUARE, STEP, TINY_LENGTH
from dkmeans.kernels.codegen.cpu import INTEGER_DOTS, LANES, PANEL
from dkmeans.kernels.jit import REORDER, jit

_MOST_INTEGER_FEATURES = 2**16


class Screen(NamedTuple):
    """Centres laid out for `codegen/bounds.py`, in one precision."""

    bits: int  # 8 or 16 for integers, 32 for floats
    origin: np.ndarray  # in the rows' dtype, padded to whole vectors
    scale: float
    keep: float
    panels: np.ndarray
    terms: np.ndarray
    center_error: float  # the largest |c - c'|, in steps


@lru_cache(maxsize=256)
def ladder(n_centers: int, n_features: int) -> list[tuple[int, float]]:
    """The precisions worth trying, fastest first.

    Each comes with the exact distances per row that it may leave over and still beat the next.
    """
    rungs = [(32, math.inf)]
    if INTEGER_DOTS and n_features <= _MOST_INTEGER_FEATURES:
        # Rough cycles per row. They steer speed only: every rung gives the same labels.
        slower = n_centers * n_features / (2 * LANES)
        for bits in (16, 8):
            cycles = (n_centers * (n_features * bits / 64 + 3) + 3 * n_features) / LANES
            allowance = (slower - cycles) / (n_features / 3 + 40)
            if allowance > 0.2:
                rungs.insert(0, (bits, allowance))
                slower = cycles
    return rungs


def build_screen(centers: np.ndarray, dtype: np.dtype, bits: int) -> Screen:
    """Prepare float64 `centers` for rows of `dtype`."""
    n_centers, n_features = centers.shape
    origin = np.zeros(n_features + LANES, dtype)
    # Any point amid the centres will do, so a few of them give the median.
    few = centers[:: 1 + n_centers // 32]
    origin[:n_features] = np.sort(few, axis=0)[len(few) // 2]
    n_words = -(-n_features * bits // 32)
    n_padded = n_centers + -n_centers % PANEL
    panels, terms = np.zeros(n_padded * n_words, np.int32), np.zeros((n_padded, 4), np.float32)
    keep = 1 - math.expm1((2 * n_features + 32) * 2.0**-24)
    scale, error = _fill(centers, origin.astype(np.float64), keep, bits, n_words, panels, terms)
    return Screen(bits, origin, scale, keep, panels, terms, error)


@jit(fastmath=REORDER - {"reassoc"})
def _fill(
    centers: Any, origin: Any, keep: float, bits: int, n_words: int, panels: Any, terms: Any
) -> tuple[float, float]:
    n_centers, n_features = centers.shape
    spread = 0.0
    for j in range(n_centers):
        for t in range(n_features):
            spread = max(spread, abs(centers[j, t] - origin[t]))
    scale = math.ldexp(1.0, min(max(20 - math.frexp(spread)[1], -120), 120))
    floats, offsets = panels.view(np.float32), terms.view(np.int32)
    moved, worst = np.empty(n_features), 0.0
    for j in range(n_centers):
        square, peak = 0.0, TINY_LENGTH
        for t in range(n_features):
            moved[t] = (centers[j, t] - origin[t]) * scale
            square += moved[t] ** 2
            peak = max(peak, abs(moved[t]))
        first = (j - j % PANEL) * n_words + j % PANEL
        # A centre too remote for float32 is never ruled out.
        terms[j, SQUARE] = square * keep if square < 1e30 else -np.inf
        if square >= 1e30:
            continue
        if bits == 32:
            for t in range(n_features):
                floats[first + t * PANEL] = -2 * moved[t]
            continue
        step = np.float32(
            peak / 127 if bits == 8 else (math.sqrt(square) + TINY_LENGTH) / INT16_LENGTH
        )
        inverse, shift = 1 / np.float64(step), 2 if bits == 8 else 1
        error = length = total = 0.0
        for t in range(n_features):
            whole = np.rint(moved[t] * inverse)
            error += (moved[t] * inverse - whole) ** 2
            length += whole**2
            total += whole
            panels[first + (t >> shift) * PANEL] |= (int(whole) & (1 << bits) - 1) << (
                t * bits & 31
            )
        terms[j, STEP], terms[j, LENGTH] = step, math.sqrt(length) * step
        offsets[j, OFFSET] = -128 * int(total) if bits == 8 else 0
        worst = max(worst, math.sqrt(error))
    for j in range(n_centers, len(terms)):
        terms[j, SQUARE] = np.inf
    return scale, worst
