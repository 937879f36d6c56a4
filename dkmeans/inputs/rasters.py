"""N-d arrays and xarray objects as `Blocks`: one row for each cell, in C order."""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from numbers import Integral, Real
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from dask.core import flatten
from dask.task_spec import Task, TaskRef

from dkmeans.engine.blocks import Blocks
from dkmeans.engine.outputs import Grid
from dkmeans.inputs.arrays import check_matrix
from dkmeans.inputs.columns import loose, match
from dkmeans.inputs.files.paths import even_ranges, rows_per_piece
from dkmeans.inputs.options import Options

#: The names of a dimension that holds features without being asked.
_FEATURE_DIMS = ("feature", "features", "band", "bands", "channel", "variable")


def feature_axis(feature_dim: Any, ndim: int, dims: Sequence[Any]) -> int:
    """The number of the axis that the user named or numbered."""
    if feature_dim in dims:
        return list(dims).index(feature_dim)
    if isinstance(feature_dim, Integral) and -ndim <= int(feature_dim) < ndim:
        return int(feature_dim) % ndim
    named = f"one of {list(dims)}, or " if dims else ""
    raise ValueError(f"feature_dim is {feature_dim!r}. Give {named}an axis from 0 to {ndim - 1}.")


def declared_nodata(attributes: Mapping[str, Any]) -> Any:
    """The value that a raster's attributes say stands for no data."""
    values = (attributes.get(name) for name in ("_FillValue", "missing_value", "nodata"))
    return next((value for value in values if isinstance(value, Real)), None)


def piece_chunks(
    chunks: Sequence[Sequence[int]], axis: int, itemsize: int
) -> tuple[tuple[int, ...], ...]:
    """Chunks that each hold all features of successive cells, cut where `chunks` are if possible."""
    shape = [sum(sizes) for sizes in chunks]
    most = rows_per_piece(shape[axis], itemsize)
    result = [(size,) for size in shape]
    for i in (i for i in range(len(shape)) if i != axis):
        inner = math.prod(size for j, size in enumerate(shape) if j > i and j != axis)
        step = max(most // max(inner, 1), 1)
        sizes = (stop - start for size in chunks[i] for start, stop in even_ranges(size, step))
        result[i] = tuple(sizes)  # type: ignore[assignment]
        if inner <= most:
            break
    return tuple(result)


def _rows(axis: int, values: Any) -> Any:
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def _masked(nodata: Any, rows: Any) -> Any:
    return np.ma.masked_where(np.ma.getdata(rows) == nodata, rows, copy=False)


def from_raster(values: Any, axis: int, nodata: Any = None) -> Blocks:
    """A NumPy or Dask array with its features along `axis`. Cells with no data are skipped."""
    if values.ndim < 2:
        raise ValueError(f"The raster has shape {values.shape}. It needs an axis of features too.")
    if np.isnan(values.shape).any():
        raise ValueError("The shape of the raster is unknown. Call compute_chunk_sizes() first.")
    check_matrix((0, values.shape[axis]), values.dtype)
    shape = tuple(size for i, size in enumerate(values.shape) if i != axis)
    chunks: Sequence[Sequence[int]] = ()
    if is_dask_collection(values):
        from dkmeans.engine.internals import array_graph

        values = values.rechunk(piece_chunks(values.chunks, axis, values.dtype.itemsize))
        chunks = [sizes for i, sizes in enumerate(values.chunks) if i != axis]
        sources = list(flatten(values.__dask_keys__()))
        graph = array_graph(values)
        name = f"dkmeans-cells-{uuid.uuid4().hex}"
        keys = [(name, number) for number in range(len(sources))]
        for key, source in zip(keys, sources, strict=True):
            graph[key] = Task(key, _rows, axis, TaskRef(source))
        lengths = [math.prod(sizes) for sizes in product(*chunks)]
        blocks = Blocks(graph, keys, lengths, values.shape[axis], values.dtype)
    else:
        blocks = Blocks.of(_rows(axis, values))
    if nodata is not None and not np.isnan(nodata):
        dtype = np.result_type(blocks.dtype, np.float32)
        # A Python number is compared in the raster's own precision.
        decode = partial(_masked, np.asarray(nodata).item())
        blocks = blocks.decoded(decode, dtype)
    return replace(blocks, grid=Grid(shape, chunks)).skipping()


def from_xarray(
    data: Any, columns: Sequence[Any] | None = None, feature_dim: Any = None, nodata: Any = None
) -> Blocks:
    """A DataArray, or a Dataset whose variables are the features."""
    if hasattr(data, "data_vars"):
        if columns is not None and set(map(loose, columns)) <= set(map(loose, data.data_vars)):
            data, columns = data[match(columns, list(data.data_vars))], None
        data, feature_dim = _stacked(data, feature_dim)
    is_table = feature_dim is None and nodata is None and data.ndim == 2
    if feature_dim is None:
        likely = [dim for dim in data.dims if dim in _FEATURE_DIMS]
        if len(likely) != 1 and data.ndim != 2:
            raise ValueError(
                f"X has the dimensions {list(data.dims)}. Say which holds the features: "
                "read(X, feature_dim=...) (--feature-dim)."
            )
        feature_dim = likely[0] if len(likely) == 1 else 1
    axis = feature_axis(feature_dim, data.ndim, data.dims)
    dim = data.dims[axis]
    nodata = declared_nodata(data.attrs) if nodata is None else nodata
    blocks = from_raster(data.data, axis, nodata).skipping(not is_table or nodata is not None)

    names = None
    if dim in data.indexes and data[dim].dtype.kind not in "mM":
        names = data[dim].values.tolist()
        if names == list(range(len(names))) or len(set(names)) < len(names):
            names = None
    cells = data.drop_vars([name for name, coord in data.coords.items() if dim in coord.dims])
    cells = cells.coords.to_dataset().coords
    assert blocks.grid
    grid = blocks.grid._replace(dims=[d for d in data.dims if d != dim], coords=cells)
    blocks = replace(blocks.renamed(names), grid=grid)
    return blocks if columns is None or names is None else blocks.select(match(columns, names))


def open_object(data: Any, options: Options) -> Blocks:
    return from_xarray(data, options.table.columns, options.feature_dim, options.nodata)


def _stacked(dataset: Any, feature_dim: Any) -> tuple[Any, Any]:
    """One DataArray for a Dataset. Variables of fewer dimensions, such as a CRS, are left out."""
    ndim = max((variable.ndim for variable in dataset.data_vars.values()), default=0)
    variables = {
        name: variable
        for name, variable in dataset.data_vars.items()
        if variable.ndim == ndim and variable.dtype.kind in "biuf"
    }
    if len(variables) == 1 and ndim > 1 and feature_dim != "variable":
        return next(iter(variables.values())), feature_dim
    if len({frozenset(variable.dims) for variable in variables.values()}) != 1 or (
        feature_dim not in (None, "variable")
    ):
        raise ValueError(
            f"The dataset has the variables {list(dataset.data_vars)}. Choose one that holds all "
            "features, or several of one shape without feature_dim, with columns (--columns)."
        )
    for name, variable in variables.items():
        if (nodata := declared_nodata(variable.attrs)) is not None:
            variables[name] = variable.where(variable != nodata)
    stacked = dataset[list(variables)].assign(variables).to_dataarray("variable")
    return stacked.drop_attrs(deep=False), "variable" if ndim > 1 else None
