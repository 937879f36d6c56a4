"""A checksum of an input's rows and weights, the same however the rows are cut into blocks."""

from typing import NamedTuple

import numpy as np

from dkmeans.engine.block import Block
from dkmeans.engine.rows import Rows, is_sparse


class Checksum(NamedTuple):
    """Sums over the rows of a hash of each row's values and position. It detects accidents only."""

    rows: int
    weights: int

    def merge(self, other: "Checksum") -> "Checksum":
        return Checksum(*((a + b) % 2**64 for a, b in zip(self, other, strict=True)))


def checksum(block: Block) -> Checksum:
    places = _mix(block.positions.astype(np.uint64))
    weights = np.ones(block.n_rows) if block.weights is None else block.weights
    return Checksum(
        *(int(_mix(_row_hashes(rows) + places).sum()) for rows in (block.X, weights[:, None]))
    )


def _row_hashes(rows: Rows) -> np.ndarray:
    if hasattr(rows, "iloc"):
        from pandas.util import hash_pandas_object

        return hash_pandas_object(rows, index=False).to_numpy()
    if is_sparse(rows):
        cells = _mix(_row_hashes(rows.data[:, None]) + _mix(rows.indices.astype(np.uint64)))
        return np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(cells)])[rows.indptr])
    dtype = np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64
    # In words of 64 bits, two changes of sign would cancel.
    words = np.ascontiguousarray(rows, dtype).view(np.uint32)
    return np.einsum("ij,j->i", words, _mix(np.arange(words.shape[1], dtype=np.uint64)) | 1)


def _mix(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    values = values + 0x9E3779B97F4A7C15
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values ^= values >> shift
        values *= factor
    return values ^ (values >> 31)
