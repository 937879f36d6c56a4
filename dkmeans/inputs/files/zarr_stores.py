"""Zarr arrays, read in runs of whole chunks or shards.

Uncompressed chunks of whole rows go straight from the file into the piece. Other local chunks are
decoded by zarrs, and remote ones by Zarr itself. See docs/performance/reading.md.
"""

import math
import os
import threading
import uuid
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import zarr

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs import objects, rasters
from dkmeans.inputs.files.arrays import open_arrays
from dkmeans.inputs.files.npy import NpyArray
from dkmeans.inputs.files.paths import ZARR_METADATA, Box, File, Probe, each_file, reading
from dkmeans.inputs.options import Options
from dkmeans.inputs.sources import Source

# Two threads inside `catch_warnings` at once could leave all warnings muted for good.
_muting = threading.Lock()


def store_at(file: File, writable: bool = False) -> Any:
    """What Zarr and xarray take for a store. Zarr would cut a plain path short at "#" or "?"."""
    if file.is_local:
        return zarr.storage.LocalStore(file.path, read_only=not writable)
    return file.fs.get_mapper(file.path)


@lru_cache(maxsize=16)
def _opened(file: File) -> Any:
    with reading(file):
        array = zarr.open_array(store_at(file), mode="r")
    if file.is_local and array.dtype.isnative and array.order == "C" and _raw_dtype(array) is None:
        from zarrs import ZarrsCodecPipeline

        # zarrs is otherwise chosen in Zarr's config, which is the user's and shared by all threads.
        with (
            _muting,
            warnings.catch_warnings(action="ignore"),
        ):  # It passes on codecs that it lacks.
            pipeline = ZarrsCodecPipeline.from_array_metadata_and_store(array.metadata, array.store)
        object.__setattr__(array._async_array, "codec_pipeline", pipeline)
    return array


def _raw_dtype(array: Any) -> np.dtype | None:
    """The dtype on disk, if each chunk is nothing but the bytes of some whole rows."""
    if array.ndim != 2 or array.chunks[1] != array.shape[1] or array.dtype.kind not in "biuf":
        return None
    if array.shards or array.filters or array.compressors:
        return None
    if array.metadata.zarr_format == 2:
        return np.dtype(array.dtype) if array.metadata.order == "C" else None
    codec = array.serializer.to_dict()
    big = codec.get("configuration", {}).get("endian") == "big"
    return array.dtype.newbyteorder(">" if big else "<") if codec["name"] == "bytes" else None


class ZarrArray(NamedTuple):
    """An array in a Zarr store. Small, since a copy travels with each piece."""

    file: File
    shape: tuple[int, ...]
    dtype: np.dtype
    absent: frozenset[tuple[int, ...]] | None = None  # chunks that had no file; None if unknown

    def units(self, most_rows: int) -> tuple[int, ...]:
        """The shape of the parts that are best read whole."""
        array = _opened(self.file)
        if _raw_dtype(array) is not None and array.chunks[0] > 2 * most_rows:
            return (1, self.shape[1])
        whole_shards = array.shards and array.shards[0] <= 2 * most_rows
        return tuple(array.shards if whole_shards else array.chunks)

    def read(self, box: Box) -> np.ndarray:
        array = _opened(self.file)
        stored = _raw_dtype(array)
        # Zarr overlaps its requests, which matters more for small remote chunks.
        if stored is not None and (self.file.is_local or math.prod(array.chunks) >= 2**20):
            with suppress(FileNotFoundError):
                return self._read_raw(array, stored, box[0])[:, box[1]]
        try:
            values = array[box].astype(self.dtype, copy=False)
        except Exception:
            for _, file, part in self._chunks(box):
                with reading(file):
                    array[part]
            with reading(self.file):
                raise
        # Zarr takes a lost file for a chunk of fill values.
        corners = values[tuple(slice(None, None, size) for size in array.chunks)]
        if self.absent is not None and _is_fill(corners, array).any():
            for index, file, part in self._chunks(box):
                corner = tuple(a.start - b.start for a, b in zip(part, box, strict=True))
                if index not in self.absent and _is_fill(values[corner], array):
                    with reading(file):
                        file.fs.info(file.path)
        return np.asarray(values)

    def _read_raw(self, array: Any, stored: np.dtype, rows: slice) -> np.ndarray:
        values = np.empty((rows.stop - rows.start, self.shape[1]), stored)
        for _, file, (part, _) in self._chunks((rows, slice(0, self.shape[1]))):
            NpyArray(file, array.chunks, stored).read_into(
                values[part.start - rows.start : part.stop - rows.start],
                [part.start % array.chunks[0], 0],
            )
        return values.astype(self.dtype, copy=False)

    def _chunks(self, box: Box) -> Iterator[tuple[tuple[int, ...], File, Box]]:
        """The index and file of each chunk or shard that meets `box`, and their overlap."""
        array = _opened(self.file)
        axes = [
            [
                (i, slice(max(i * size, part.start), min((i + 1) * size, part.stop)))
                for i in range(part.start // size, -(-part.stop // size))
            ]
            for part, size in zip(box, array.shards or array.chunks, strict=True)
        ]
        for cell in product(*axes):
            index, overlap = zip(*cell, strict=True)
            yield index, self.file.child(array.metadata.encode_chunk_key(index)), overlap

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(_opened(self.file).attrs)

    @property
    def dimensions(self) -> list[Any]:
        return dimensions_of(_opened(self.file))

    def check_absent_chunks(self) -> None:
        """Refuse chunks without a file, unless the store suggests that they were never written.

        Writers leave out a chunk that holds only the fill value, so a lost file looks the same.
        """
        array = _opened(self.file)
        fill, sizes = array.fill_value or 0, array.shards or array.chunks
        if not self.absent or np.isnan(fill):
            return
        n_down = -(-self.shape[0] // sizes[0])
        # Columns that hold one value from top to bottom are common, and are seldom an accident.
        n_absent = Counter(column for _, column in self.absent)
        blank = {column for column, count in n_absent.items() if count == n_down > 1}
        everywhere = len(blank) * sizes[1] >= self.shape[1]
        gaps = sorted(index for index in self.absent if everywhere or index[1] not in blank)
        if not gaps or self._borders_on_fill(*gaps[0]):
            return
        files = [self.file.child(array.metadata.encode_chunk_key(index)) for index in gaps]
        message = (
            f"{files[0]} is missing ({len(files):,} in all). If it was lost, restore it. If absent "
            f"chunks stand for values that are all {fill}, say absent_chunks=True (--absent-chunks)."
        )
        # A write that was cut short lacks the end. A chunk that was removed leaves its folder behind.
        if (
            gaps[-1][0] == n_down - 1
            or not self.file.is_local
            or any(os.path.isdir(os.path.dirname(file.path)) for file in files)
        ):
            raise FileNotFoundError(message)
        warnings.warn(f"Reading absent chunks as {fill}: {message}", stacklevel=2)

    def _borders_on_fill(self, row: int, column: int) -> bool:
        """Whether the stored chunk above or below an absent one has rows of fill values too."""
        array, absent = _opened(self.file), self.absent or ()
        height, width = array.shards or array.chunks
        columns = slice(column * width, min((column + 1) * width, self.shape[1]))
        above = ((i + 1) * height - array.chunks[0] for i in reversed(range(row)))
        below = range((row + 1) * height, self.shape[0], height)
        for starts in (above, below):
            first = next((i for i in starts if (i // height, column) not in absent), None)
            if first is not None:
                rows = slice(first, min(first + array.chunks[0], self.shape[0]))
                if _is_fill(self.read((rows, columns)), array).all(axis=1).any():
                    return True
        return False


def _is_fill(values: Any, array: Any) -> Any:
    fill = array.fill_value or 0
    return np.isnan(values) if np.isnan(fill) else values == fill


def dimensions_of(array: Any) -> list[Any]:
    """The names of an array's axes, or no names."""
    names = getattr(array.metadata, "dimension_names", None)
    return list(names or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def _listed(store: File) -> set[str]:
    try:
        return set(store.fs.find(store.path))
    except PermissionError:
        return set()


def open_group(store: File) -> Any:
    """The group at `store`, or None if that is an array."""
    with reading(store):
        node = zarr.open(store_at(store), mode="r")
    return node if isinstance(node, zarr.Group) else None


def open_dataset(store: File) -> Any:
    """A group with named dimensions, as xarray decodes it."""
    try:
        import xarray
    except ImportError:
        raise ValueError(
            f"{store} is an xarray dataset. Install xarray, or give the path of one of its arrays."
        ) from None
    with reading(store):
        return xarray.open_zarr(store_at(store), consolidated=False)


def open_zarr(store: File) -> ZarrArray:
    """The array at `store`, or the only array of rows in the group there."""
    if (group := open_group(store)) is not None:
        names = sorted(name for name, array in group.arrays() if array.ndim > 1)
        if len(names) != 1:
            raise ValueError(
                f"{store} is a group that holds {sorted(group.keys())}. Give the path of one "
                f"array, as in {store.child(names[0] if names else 'X')}."
            )
        store = store.child(names[0])
    # A store may have been rewritten since it was last opened.
    store, paths = store._replace(node=(uuid.uuid4().int, 0.0)), _listed(store)
    array = _opened(store)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    opened = ZarrArray(store, tuple(array.shape), dtype)
    if not array.ndim or not any(store.child(name).path in paths for name in ZARR_METADATA):
        return opened  # Web servers and some buckets list nothing.
    grid = zip(array.shape, array.shards or array.chunks, strict=True)
    n_stored = sum(not path.endswith((*ZARR_METADATA, ".zattrs")) for path in paths)
    if n_stored == math.prod(-(-size // chunk) for size, chunk in grid):
        return opened._replace(absent=frozenset())
    chunks = opened._chunks(tuple(slice(0, size) for size in array.shape))
    return opened._replace(absent=frozenset(i for i, file, _ in chunks if file.path not in paths))


def open_files(stores: Sequence[File], options: Options) -> Blocks:
    group = open_group(stores[0]) if len(stores) == 1 else None
    if group is not None and any(dimensions_of(array) for _, array in group.arrays()):
        return Source.described(
            rasters.open_object(open_dataset(stores[0]), options), probe=Probe(stores)
        )
    arrays = each_file(open_zarr, stores)
    blocks = open_arrays(
        arrays, options, arrays[0].dimensions, rasters.declared_nodata(arrays[0].attributes)
    )
    if options.feature_dim is None and not options.absent_chunks:
        for array in arrays:
            array.check_absent_chunks()
    return blocks


def open_object(array: Any, options: Options) -> Blocks:
    from dask.array import from_zarr

    return objects.open_object(from_zarr(array, chunks=array.shards or array.chunks), options)
