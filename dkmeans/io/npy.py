""".npy files, read a range of rows at a time, so that no pass holds more than its pieces."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from dkmeans.io.files import File, reading


class NpyArray(NamedTuple):
    """An array in a .npy file."""

    file: File
    shape: tuple[int, ...]
    stored: np.dtype
    fortran: bool
    offset: int

    @property
    def dtype(self) -> np.dtype:
        return self.stored.newbyteorder("=")

    def step(self, _most: int) -> int:
        """Ranges of rows are best cut at multiples of this."""
        return 1

    def read(self, start: int, stop: int, axis: int = 0) -> np.ndarray:
        """A range along one axis."""
        shape = list(self.shape[::-1] if self.fortran else self.shape)
        axis = len(shape) - 1 - axis if self.fortran else axis
        length, shape[axis] = shape[axis], stop - start
        values = np.empty(shape, self.stored)
        step = math.prod(shape[axis + 1 :]) * values.itemsize
        runs = values.reshape(math.prod(shape[:axis]), math.prod(shape[axis:])).view(np.uint8)
        with reading(self.file), self.file.fs.open(self.file.path, cache_type="none") as stream:
            for number, run in enumerate(runs if values.size else ()):
                stream.seek(self.offset + (number * length + start) * step)
                if stream.readinto(run) != len(run):
                    raise EOFError("it ends early")
        values = values.astype(self.dtype, copy=False)
        return values.T if self.fortran else values


def open_npy(file: File) -> NpyArray:
    """Read the header, and check that the file is as long as that says."""
    with reading(file), file.fs.open(file.path, block_size=4096) as stream:
        major, _ = npy_format.read_magic(stream)
        read: Any = (
            npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        )
        shape, fortran, dtype = read(stream)
        offset = stream.tell()
        size = offset + math.prod(shape) * dtype.itemsize
        if file.size < size and not dtype.hasobject:
            raise EOFError(f"it has {file.size:,} of its {size:,} bytes")
    return NpyArray(file, shape, dtype, fortran, offset)
