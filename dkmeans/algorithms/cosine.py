"""Cosine distance, as Euclidean distance between rows of unit length."""

import numpy as np

from dkmeans.engine.block import Block
from dkmeans.kernels.jit import frozen, working_dtype
from dkmeans.kernels.lengths import to_unit_length


def unit_length(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row over its length, and a mask of the rows that have one."""
    return to_unit_length(frozen(rows, working_dtype(rows.dtype)))


def unit_rows(block: Block) -> Block:
    """Scale a block's rows to unit length. A row of zeros has no direction, and is skipped."""
    rows, nonzero = unit_length(block.X)
    block = block._replace(X=rows)
    return block if nonzero.all() else block.take(np.flatnonzero(nonzero))
