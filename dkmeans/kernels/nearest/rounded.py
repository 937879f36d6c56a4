"""A block's rows in int8, kept between passes: a quarter of the memory traffic, and no repacking."""

from collections.abc import Callable

import numpy as np

from dkmeans.kernels.arrays import aligned
from dkmeans.kernels.codegen.bounds import N_ROW_STATS
from dkmeans.kernels.codegen.cpu import TILE, VECTORS
from dkmeans.kernels.nearest.labelling import strip_size_for
from dkmeans.kernels.nearest.screens import Frame


def _store_shape(n_rows: int, n_features: int) -> tuple[int, int]:
    """A row for each tile: its words, then its stats."""
    return -(-n_rows // TILE), VECTORS * strip_size_for.py_func(-(-n_features // 4)) + N_ROW_STATS


class RoundedRows:
    """Holds the rounded tiles of one block, from the first search that int8 carries to the end."""

    def __init__(self) -> None:
        self._kept: tuple[Frame, np.ndarray] | None = None

    @staticmethod
    def size(n_rows: int, n_features: int) -> int:
        """The bytes that the rounded rows take."""
        n_tiles, tile_size = _store_shape(n_rows, n_features)
        return 4 * n_tiles * tile_size

    def lend(
        self, shape: tuple[int, ...], new_frame: Callable[[], Frame]
    ) -> tuple[Frame, np.ndarray, bool]:
        """A frame, a store, and whether the store is filled. It is dropped unless it is taken back."""
        kept, self._kept = self._kept, None
        if kept:
            return *kept, True
        n_tiles, tile_size = _store_shape(*shape)
        return (
            new_frame(),
            aligned(n_tiles * tile_size // 2).view(np.int32).reshape(n_tiles, -1),
            False,
        )

    def take_back(self, frame: Frame, store: np.ndarray) -> None:
        self._kept = frame, store
