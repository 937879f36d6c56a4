"""Zarr and .npy files as `Blocks`."""

import math
import uuid
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
from dask.task_spec import Task

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs.arrays import check_matrix
from dkmeans.inputs.files.paths import Probe, even_ranges, rows_per_piece
from dkmeans.inputs.options import Options
from dkmeans.inputs.rasters import feature_axis, from_raster, piece_chunks
from dkmeans.inputs.sources import Source


def open_arrays(
    arrays: Sequence[Any], options: Options, dims: Sequence[Any] = (), nodata: Any = None
) -> Blocks:
    """Matrices one after another, or one raster. `nodata` is what the file declares."""
    if options.feature_dim is None:
        if options.nodata is not None:
            raise ValueError("nodata does not apply to arrays without feature_dim. Leave it out.")
        blocks = stacked_rows(arrays)
    elif len(arrays) > 1:
        raise ValueError(
            f"feature_dim is for one raster, and there are {len(arrays)} files. Join them with xarray."
        )
    else:
        blocks = raster(
            arrays[0],
            options.feature_dim,
            dims,
            nodata if options.nodata is None else options.nodata,
        )
    file_rows = [] if blocks.grid else [(array.file, array.shape[0]) for array in arrays]
    return Source.described(
        blocks, probe=Probe([arrays[0].file, arrays[-1].file]), file_rows=file_rows
    )


def stacked_rows(arrays: Sequence[Any]) -> Blocks:
    """Matrices, one after another."""
    name, lengths = f"dkmeans-read-{uuid.uuid4().hex}", []
    graph: dict[Any, Task] = {}
    first = arrays[0]
    for array in arrays:
        if len(array.shape) > 2:
            raise ValueError(
                f"{array.file} has shape {array.shape}. Say which axis holds the features: "
                "read(path, feature_dim=...) (--feature-dim)."
            )
        try:
            check_matrix(array.shape, array.dtype)
        except ValueError as error:
            raise ValueError(f"In {array.file}: {error}") from None
        if array.shape[1] != first.shape[1]:
            raise ValueError(
                f"{array.file} has {array.shape[1]} columns, but {first.file} has "
                f"{first.shape[1]}. Give files of one width."
            )
    dtype, width = np.result_type(*{array.dtype for array in arrays}), first.shape[1]
    most = rows_per_piece(width, dtype.itemsize)
    for array in arrays:
        for start, stop in even_ranges(array.shape[0], most, array.units(most)[0]):
            key: Any = (name, len(graph))
            graph[key] = Task(
                key, partial(_read, array, (slice(start, stop), slice(0, width)), dtype)
            )
            lengths.append(stop - start)
    return Blocks(graph, list(graph), lengths, width, dtype)


def _read(array: Any, box: Any, dtype: np.dtype) -> np.ndarray:
    return np.asarray(array.read(box), dtype)


def raster(array: Any, feature_dim: Any, dims: Sequence[Any], nodata: Any) -> Blocks:
    """One N-d array, with its features along one axis."""
    from dask.array import Array

    axis = feature_axis(feature_dim, len(array.shape), dims)
    units = array.units(0)
    if math.prod(units) == 1:
        chunks = piece_chunks([[size] for size in array.shape], axis, array.dtype.itemsize)
    else:
        chunks = _joined_chunks(array.shape, units, axis, array.dtype.itemsize)
    name, graph = f"dkmeans-read-{uuid.uuid4().hex}", {}
    cuts = [[slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))] for sizes in chunks]
    for place in product(*(range(len(sizes)) for sizes in chunks)):
        key: Any = (name, *place)
        box = tuple(along[i] for along, i in zip(cuts, place, strict=True))
        graph[key] = Task(key, partial(array.read, box))
    values = Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), array.dtype))
    return from_raster(values, axis, nodata)


def _joined_chunks(
    shape: Sequence[int], units: Sequence[int], axis: int, itemsize: int
) -> tuple[tuple[int, ...], ...]:
    """Stored chunks, joined along the features and then the last axes up to the size of a piece."""
    sizes = [min(unit, size) or 1 for unit, size in zip(units, shape, strict=True)]
    sizes[axis] = max(shape[axis], 1)
    most = rows_per_piece(sizes[axis], itemsize) * sizes[axis]
    for i in reversed(range(len(shape))):
        sizes[i] = min(sizes[i] * max(most // math.prod(sizes), 1), max(shape[i], 1))
    return tuple(
        tuple(stop - start for start, stop in even_ranges(size, step, step))
        for size, step in zip(shape, sizes, strict=True)
    )
