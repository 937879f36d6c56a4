"""The compiled loop behind `nearest.Centers`: shortlist, screen, settle and sum each tile of rows."""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe import numbers

from dkmeans.kernels.codegen import bounds, exact
from dkmeans.kernels.codegen.cpu import DOUBLES, LANES, PANEL, TILE, VECTORS
from dkmeans.kernels.codegen.exact import ALIGNMENT, COPIES, TALLIES
from dkmeans.kernels.jit import inner, jit
from dkmeans.kernels.screens import Screen

_lowest_bit: Any = numbers.trailing_zeros
#: Pairs of row and rival centre that are measured together.
_QUEUE = 4 * TILE
_OVERRUN = max(LANES, ALIGNMENT)


class _Scratch(NamedTuple):
    """One thread's working memory. `codegen/bounds.py` gives the layouts."""

    tile: np.ndarray
    words: np.ndarray
    scores: np.ndarray
    stats: np.ndarray
    found: np.ndarray
    distances: np.ndarray
    counting: np.ndarray  # 0, 1, 2, ...
    everyone: np.ndarray  # the shortlist of all centres
    shortlist: np.ndarray
    queue: np.ndarray  # rows, then their rival centres
    rival_distances: np.ndarray
    middle: np.ndarray
    spare: np.ndarray  # a copy of the last rows, with room to read past them
    totals: np.ndarray
    window_labels: np.ndarray  # a window is the rows that are summed together
    window_distances: np.ndarray
    window_weights: np.ndarray
    order: np.ndarray
    tally: np.ndarray


@jit
def aligned(size: int) -> Any:
    """Room for `size` float64 values, starting on a cache line."""
    buffer = np.empty(size + 8)
    skip = -np.int64(buffer.ctypes.data) % 64 // 8
    return buffer[skip : skip + size]


@jit
def _scratch(n_features: int, n_padded: int, n_totals: int, window: int) -> _Scratch:
    tile_size = (n_features + 2 * LANES) * TILE // 2
    return _Scratch(
        aligned(tile_size).view(np.float32),
        aligned(tile_size).view(np.int32),
        aligned((n_padded * TILE + n_features + TILE + LANES) // 2).view(np.float32),
        aligned(bounds.N_STATS // 2).view(np.float32),
        aligned(TILE // 2).view(np.int32),
        aligned(TILE),
        aligned(TILE // 2).view(np.int32),
        aligned(n_padded // 2).view(np.int32),
        aligned(n_padded // 2).view(np.int32),
        aligned(_QUEUE).view(np.int32),
        aligned(_QUEUE),
        aligned(n_features + LANES),
        aligned(TILE * n_features + _OVERRUN),
        aligned(n_totals),
        aligned(window // 2).view(np.int32),
        aligned(window),
        aligned(window),
        aligned(window // 2).view(np.int32),
        aligned(n_padded // 2 + 1).view(np.int32),
    )


@jit
def search_tiles(
    X: Any, offset: int, weights: Any, centers: Any, screen: Screen, allowance: float, out: Any
) -> tuple[int, int]:
    """Search until the rows end, or the screen leaves more than its `allowance` to measure.

    `X` starts at row `offset` of `weights` and `out`. Returns the rows done and the ties met.
    """
    (n_rows, n_features), n_centers = X.shape, len(centers)
    copy_size = len(out.totals) if n_features <= 32 and n_rows > 16 * n_centers else 0
    # Totals too large for the first cache are summed a few megabytes of rows at a time.
    window = TILE * max(2**19 // (TILE * n_features), 1) if n_features >= 128 else TILE
    work = _scratch(n_features, n_centers + -n_centers % PANEL, COPIES * copy_size, window)
    return _sweep(
        X.reshape(X.size), n_features, offset, weights, centers, screen, allowance, out, work
    )


@inner
def _sweep(
    flat: Any, n_features: int, offset: int, weights: Any, centers: Any, screen: Screen,
    allowance: float, out: Any, work: _Scratch,
) -> tuple[int, int]:  # fmt: skip
    n_rows, (n_centers, width), n_padded = (
        len(flat) // n_features,
        centers.shape,
        len(work.everyone),
    )
    copy_size = len(work.totals) // COPIES
    totals = work.totals if copy_size else out.totals
    spare, middle = work.spare.view(flat.dtype), work.middle.view(flat.dtype)
    for i in range(TILE):
        work.order[i] = work.counting[i] = i
    for i in range(len(work.order)):
        work.window_weights[i] = 1.0
    for j in range(n_padded):
        work.everyone[j] = min(j, n_centers)
    for i in range(len(work.totals)):
        work.totals[i] = 0.0

    start = ties = pause = next_pause = 0
    credit = 8 * TILE * allowance
    while start < n_rows and credit >= 0:
        # Vector loads run past the end of a row, so the last rows are read from a longer copy.
        window = flat[start * n_features :]
        length = min(len(work.order), (len(window) - _OVERRUN) // (TILE * n_features) * TILE)
        if length <= 0:
            length = min(TILE, n_rows - start)
            for i in range(TILE * n_features + _OVERRUN):
                spare[i] = window[i] if i < length * n_features else spare[i - length * n_features]
            window = spare
        done = 0
        while done < length and credit >= 0:
            rows, size, first = (
                window[done * n_features :],
                min(TILE, length - done),
                offset + start + done,
            )
            listed = work.everyone
            # Neighbouring rows are often alike. Where they are not, look again less and less often.
            pause -= 1
            if pause < 0 and screen.columns.size and not len(out.second_labels):
                listed = work.shortlist[
                    : _shortlist(rows, n_centers, screen, middle, work.scores, work.shortlist)
                ]
                pause = next_pause if 4 * len(listed) > 3 * n_centers else 0
                next_pause = min(2 * pause + 1, 31) if 4 * len(listed) > 3 * n_centers else 0
            _screen(rows, n_features, screen, listed, work)
            for rank in range(2 if len(out.second_labels) else 1):
                taken = out.labels[first : first + size * rank]
                if rank:
                    for i in range(TILE):
                        work.scores[(i // LANES * n_padded + work.found[i]) * LANES + i % LANES] = (
                            np.inf
                        )
                    bounds.rescan(work.scores, n_padded, work.found, work.stats)
                measured, tied = _settle(
                    rows, size, n_features, centers, screen.scale, listed, work, taken
                )
                credit = min(credit + TILE * allowance - measured, 64 * TILE * allowance)
                ties += tied
                labels, distances = (
                    (out.second_labels, out.second_distances)
                    if rank
                    else (out.labels, out.distances)
                )
                exact.copy_tile(work.found, labels, first, size if len(labels) else 0)
                exact.copy_tile(work.distances, distances, first, size if len(distances) else 0)
            exact.copy_tile(work.found, work.window_labels, done, TILE)
            exact.copy_tile(work.distances, work.window_distances, done, TILE)
            exact.copy_tile(weights[first:], work.window_weights, done, size if len(weights) else 0)
            done += size
        if len(totals):
            padded = done + -done % TILE
            for i in range(done, padded):
                work.window_weights[i] = 0.0
                totals[work.window_labels[i] * (width + TALLIES) + width + 2] -= 1
            if len(work.order) > TILE:
                _order_by_label(work.window_labels[:padded], work.tally, work.order)
            exact.add_rows(
                window, n_features, centers, width, padded, work.order, work.window_labels,
                work.window_distances, work.window_weights, totals, copy_size,
            )  # fmt: skip
        start += done

    for copy in range(COPIES):
        for i in range(copy_size):
            out.totals[i] += totals[copy * copy_size + i]
    return start, ties


@inner
def _order_by_label(labels: Any, tally: Any, order: Any) -> None:
    """A counting sort, so that a wide centre and its totals are loaded once for many rows."""
    for j in range(len(tally)):
        tally[j] = 0
    for i in range(len(labels)):
        tally[labels[i] + 1] += 1
    for j in range(1, len(tally)):
        tally[j] += tally[j - 1]
    for i in range(len(labels)):
        order[tally[labels[i]]] = i
        tally[labels[i]] += 1


@inner(forceinline=True)
def _shortlist(
    rows: Any, n_centers: int, screen: Screen, middle: Any, squares: Any, shortlist: Any
) -> int:
    """List the centres that could be nearest to some row of the tile. Returns the padded length."""
    n_features, n_columns = screen.columns.shape
    reach = bounds.reach_of_tile(
        rows, n_features, screen.origin, screen.origin.dtype.type(screen.scale),
        np.float32(screen.keep), screen.columns, n_columns, middle, squares,
    )  # fmt: skip
    count = 0
    for first in range(0, n_centers, LANES):
        near = bounds.not_above(squares, first, reach) & (1 << min(LANES, n_centers - first)) - 1
        while near:
            shortlist[count] = first + _lowest_bit(near)
            near &= near - 1
            count += 1
    while count % PANEL:
        shortlist[count] = n_centers
        count += 1
    return count


@inner(forceinline=True)
def _screen(rows: Any, n_features: int, screen: Screen, listed: Any, work: _Scratch) -> None:
    """Bound the distance to each listed centre, and find the one with the lowest bound."""
    scale, keep = screen.origin.dtype.type(screen.scale), np.float32(screen.keep)
    error, n_words = np.float32(screen.center_error), screen.centers.shape[1]
    strip_size = (n_words + -n_words % LANES + 1) * LANES
    for v in range(VECTORS):
        # Integer screens need each float strip only briefly, so all share one.
        strip = work.tile[v * strip_size if screen.bits == 32 else 0 :]
        stats, words = work.stats[v * LANES :], work.words[v * strip_size :]
        bounds.pack(
            rows[v * LANES * n_features :], n_features, screen.origin, scale, keep, strip, stats
        )
        if screen.bits == 8:
            bounds.quantize_int8(strip, n_words, error, words, stats)
        elif screen.bits == 16:
            bounds.quantize_int16(strip, n_words, error, words, stats)
    arguments = (
        strip_size, n_words, screen.centers, screen.terms, listed, len(listed), work.scores,
        work.found, work.stats, rows[TILE * n_features :], TILE * n_features,
    )  # fmt: skip
    if screen.bits == 8:
        bounds.scan_int8(work.words, *arguments)
    elif screen.bits == 16:
        bounds.scan_int16(work.words, *arguments)
    else:
        bounds.scan_float(work.tile, *arguments)


@inner(forceinline=True)
def _settle(
    rows: Any, size: int, n_features: int, centers: Any, scale: float, listed: Any, work: _Scratch,
    taken: Any,
) -> tuple[int, int]:  # fmt: skip
    """Measure the centres found, then their rivals. Returns the rivals measured and the ties met.

    Each row's centre in `taken`, unless that is empty, is out of the running.
    """
    n_centers, width = centers.shape
    found, distances, queue = work.found, work.distances, work.queue
    for i in range(len(taken)):
        if found[i] == taken[i]:  # No other score was finite.
            found[i] = (found[i] + 1) % n_centers
    exact.measure(rows, n_features, centers, width, TILE, work.counting, found, distances)
    measured = ties = 0
    for first in range(0, size, LANES):
        unsettled = bounds.open_rows(distances, scale, work.stats, first)
        unsettled &= (1 << min(LANES, size - first)) - 1
        scores, entry = work.scores[len(listed) * first :], 0
        while unsettled and entry < len(listed):
            n_queued = 0
            while entry < len(listed) and n_queued <= _QUEUE - LANES - DOUBLES:
                lanes, center = (
                    bounds.rival_rows(scores, entry, work.stats, first) & unsettled,
                    listed[entry],
                )
                entry += 1
                while lanes:
                    i = first + _lowest_bit(lanes)
                    lanes &= lanes - 1
                    queue[n_queued], queue[_QUEUE + n_queued] = i, center
                    n_queued += (
                        center < n_centers
                        and center != found[i]
                        and not (len(taken) and center == taken[i])
                    )
            for pair in range(n_queued, n_queued + DOUBLES):
                queue[pair], queue[_QUEUE + pair] = first, found[first]
            exact.measure(
                rows,
                n_features,
                centers,
                width,
                n_queued,
                queue,
                queue[_QUEUE:],
                work.rival_distances,
            )
            measured += n_queued
            for pair in range(n_queued):
                i, center, distance = queue[pair], queue[_QUEUE + pair], work.rival_distances[pair]
                ties += distance == distances[i]
                if distance < distances[i] or (distance == distances[i] and center < found[i]):
                    found[i], distances[i] = center, distance
    return measured, ties
