"""Zarr arrays, read in runs of whole chunks or shards."""

from typing import Any, NamedTuple

import numpy as np
import zarr

from dkmeans.io.files import File, reading


class ZarrArray(NamedTuple):
    """An array in a Zarr store."""

    file: File
    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype).newbyteorder("=")

    def step(self, most: int) -> int:
        """Ranges of rows are best cut at multiples of this."""
        shards = self.array.shards
        return int(shards[0] if shards and shards[0] <= 2 * most else self.array.chunks[0])

    def read(self, start: int, stop: int) -> np.ndarray:
        with reading(self.file):
            return self.array[start:stop].astype(self.dtype, copy=False)


def open_zarr(file: File) -> ZarrArray:
    with reading(file):
        return ZarrArray(file, zarr.open_array(file.path, mode="r"))
