"""Find each row's first duplicate among some shards, whose sketches are in memory together."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dkmeans.algorithms.duplicates.bands import Bands
from dkmeans.algorithms.duplicates.shards import Shard, similarities
from dkmeans.kernels.arrays import aligned
from dkmeans.kernels.sketches import WORDS, Queue, band_entries, fill_queue, scan

#: Pairs wait until there are this many, so that the rows are fetched in few sweeps.
_MOST_PAIRS = 2**19
#: A row lists this many pairs, has them measured, and only then lists so many times more. Each of
#: a million equal rows thus looks at a few others, and not at all of them.
_FIRST_CAP = _GROWTH = 8
#: A cosine's rounding error, which must not part a row from a multiple of itself.
_ROUNDING = 1e-13


class Duplicates(NamedTuple):
    """Rows by rising position, each with the first row that is similar enough to it."""

    positions: np.ndarray
    originals: np.ndarray
    similarities: np.ndarray

    @classmethod
    def none(cls) -> Duplicates:
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))

    @classmethod
    def joined(cls, found: Sequence[Duplicates]) -> Duplicates:
        rows, originals, values = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((originals, rows))
        firsts = order[np.diff(rows[order], prepend=-1) > 0]
        return cls(rows[firsts], originals[firsts], values[firsts])


class Join:
    """Rows are numbered through the shards, in order. Row i looks only below `bounds[i]`."""

    def __init__(self, shards: Sequence[Shard], bounds: np.ndarray, min_similarity: float) -> None:
        self.shards, self.bounds, self.min_similarity = shards, bounds, min_similarity
        self.starts = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self.similarities = np.full(len(bounds), np.nan)

    def run(self, bands: Bands) -> tuple[np.ndarray, Duplicates]:
        """The numbers of the rows that have a duplicate, and what was found for them."""
        n_rows, bounds = len(self.bounds), self.bounds
        sketches = aligned(n_rows * WORDS).view(np.int64).reshape(n_rows, WORDS)
        for shard, (first, last) in zip(self.shards, pairwise(self.starts), strict=True):
            sketches[first:last] = shard.array("sketches")
        entries, room = np.empty(n_rows, np.int64), np.empty((2, n_rows), np.int32)
        pairs, urgent = np.empty((_MOST_PAIRS, 2), np.int32), np.empty(_MOST_PAIRS, bool)
        waiting, n_waiting = [pairs[:0]], 0
        for band, mask in enumerate(bands.masks):
            band_entries(sketches, mask, entries)
            entries.sort()
            queue, cap = room[:, : fill_queue(entries, bounds, Queue(*room))], _FIRST_CAP
            while queue.size:
                done = 0
                while done < queue.shape[1]:
                    served, count = scan(
                        sketches, entries, bands.masks[: band + 1], bands.most_bits, bounds,
                        Queue(*queue[:, done:]), cap, pairs, urgent,
                    )  # fmt: skip
                    self._measure(pairs[:count][urgent[:count]])
                    waiting.append(pairs[:count][~urgent[:count]])
                    done, n_waiting = done + served, n_waiting + len(waiting[-1])
                    if n_waiting >= _MOST_PAIRS:
                        self._measure(np.concatenate(waiting))
                        waiting, n_waiting = [pairs[:0]], 0
                queue, cap = queue.compress(queue[1] >= 0, axis=1), min(cap * _GROWTH, _MOST_PAIRS)
        self._measure(np.concatenate(waiting))
        rows = np.flatnonzero(~np.isnan(self.similarities))
        positions = np.concatenate([shard.array("positions") for shard in self.shards], out=entries)
        return rows, Duplicates(positions[rows], positions[bounds[rows]], self.similarities[rows])

    def _measure(self, pairs: np.ndarray) -> None:
        """Lower each row's bound to the first of its partners that is similar enough."""
        if not len(pairs):
            return
        later, earlier = pairs.T.astype(np.int64)
        homes = [self.starts.searchsorted(rows, side="right") - 1 for rows in (earlier, later)]
        # Two shards are open at a time, and the rows of one are read in order.
        tiles = homes[0] * len(self.shards) + homes[1]
        order = np.argsort(tiles * len(self.bounds) + later)
        later, earlier, tiles = later[order], earlier[order], tiles[order]
        edges, opened = np.flatnonzero(np.diff(tiles, prepend=-1, append=-1)), -1
        for first, last in pairwise(edges.tolist()):
            i, j = later[first:last], earlier[first:last]
            if not (open_ := j < self.bounds[i]).all():
                i, j = i[open_], j[open_]
            if not len(i):
                continue
            a, b = divmod(int(tiles[first]), len(self.shards))
            if a != opened:
                A, opened = self.shards[a].rows(), a
            B = A if b == a else self.shards[b].rows()
            found = similarities(B, i - self.starts[b], A, j - self.starts[a])
            if (close := found >= self.min_similarity - _ROUNDING).any():
                i, j, found = i[close], j[close], found[close]
                np.minimum.at(self.bounds, i, j.astype(np.int32))
                firsts = self.bounds[i] == j
                self.similarities[i[firsts]] = found[firsts].clip(self.min_similarity, 1)
