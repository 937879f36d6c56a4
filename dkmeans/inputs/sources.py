"""`read`: any source, with its options, as `Blocks`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs.columns import CsvOptions, Request, match
from dkmeans.inputs.dispatch import as_blocks, is_frame, is_instance, is_paths, is_xarray
from dkmeans.inputs.files.paths import File, Probe, each_file, find


@dataclass(frozen=True, repr=False)
class Source(Blocks):
    """What `read` returns."""

    id_name: Any = None  # the column behind `extras["id"]`
    files: Sequence[File] = ()


class Options(NamedTuple):
    """The arguments of `read`, by the kind of source that they are for."""

    table: Request = Request()
    csv: CsvOptions = CsvOptions()
    feature_dim: Any = None
    nodata: Any = None
    absent_chunks: bool = False
    storage_options: Mapping[str, Any] | None = None

    def refuse_all_but(self, allowed: Sequence[str], source: Any) -> None:
        """An option that would do nothing is a mistake."""
        for group in (self.table, self.csv, self):
            for name, default in group._field_defaults.items():
                value = getattr(group, name)
                if name in ("table", "csv", "columns", "numeric", *allowed):
                    continue
                if value is not default and (default is None or value != default):
                    raise ValueError(f"The option {name} does not apply to {source}. Leave it out.")


_TABLE, _RASTER = ("id", "weight"), ("feature_dim", "nodata")
_OPTIONS_FOR = {
    "parquet": _TABLE,
    "csv": (*_TABLE, *CsvOptions._fields),
    "npy": _RASTER,
    "zarr": (*_RASTER, "absent_chunks"),
}


def read(
    source: Any,
    columns: Sequence[Any] | None = None,
    feature_dim: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    id: Any = None,
    weight: Any = None,
    numeric: bool = True,
    nodata: float | None = None,
    absent_chunks: bool = False,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str = "utf-8",
) -> Source:
    """Describe an input that needs options. Pass the result wherever ``X`` is expected.

    Only metadata is read, except from CSV, which is parsed here, once.

    Parameters
    ----------
    source : path, list of paths, array, frame or xarray object
        A path is a file, folder, glob or fsspec URL of Zarr, .npy, Parquet or CSV data.
    columns : sequence, optional
        The features, in order: by name, or by position if there are no names. By default, the
        numeric columns other than ``id`` and ``weight``.
    feature_dim : str or int, optional
        The dimension of a raster that holds its features. Each cell is a row, cells with no data
        are skipped, and ``predict`` gives the raster's shape and coordinates.
    storage_options : dict, optional
        For fsspec: credentials, an endpoint.
    id : str, optional
        A column that ``write_labels`` copies exactly as it is.
    weight : str, optional
        A column of sample weights.
    numeric : bool, default=True
        False keeps text columns too, for ``KModes`` and ``KPrototypes``.
    nodata : float, optional
        The value that stands for no data in a raster, besides NaN. By default, its attribute
        ``_FillValue``, ``missing_value`` or ``nodata``.
    absent_chunks : bool, default=False
        True reads any Zarr chunk without a file as fill values, even where it looks lost.
    separator, decimal : str, optional
        For CSV: the character between cells, and "." or ",". Found from the file by default.
    header : bool, optional
        For CSV: whether the first row has names. Without, they are "column0", "column1", ...
    skip_rows : int, optional
        For CSV: the number of lines above the table.
    encoding : str, default="utf-8"
        For CSV.

    Returns
    -------
    source : Source
        It has ``n_rows``, ``n_features``, ``names``, and ``left_out`` for the other columns.

    Examples
    --------
    >>> import pandas as pd
    >>> from dkmeans import read
    >>> table = pd.DataFrame({"no": [7, 8], "city": ["Oslo", "Lima"], "spend": [1.5, 2.0]})
    >>> source = read(table, id="no")
    >>> source.names, source.left_out
    (['spend'], ('no', 'city'))
    """
    if columns is not None:
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not columns:
            raise ValueError("columns is empty. Name at least one column, or leave it out.")
    csv = CsvOptions(separator, decimal, header, skip_rows, encoding)
    table = Request(columns, id, weight, numeric)
    options = Options(table, csv, feature_dim, nodata, absent_chunks, storage_options)
    blocks = open_paths(source, options) if is_paths(source) else _open_object(source, options)
    if columns is not None and blocks.names is None:
        blocks = _by_position(blocks, columns)
    if isinstance(blocks, Source) and id is None:
        return blocks
    return Source(**vars(blocks) | {"id_name": id})


def open_paths(source: Any, options: Options) -> Source:
    """As `read`, except that `columns` says nothing about a file without names."""
    paths = [source] if isinstance(source, str | os.PathLike) else source
    kind, files = find(paths, options.storage_options)
    options.refuse_all_but((*_OPTIONS_FOR[kind], "storage_options"), files[0])
    if kind == "csv":
        from dkmeans.inputs.files.csv.parser import open_csv

        blocks = open_csv(files, options.table, options.csv)
    elif kind == "parquet":
        from dkmeans.inputs.files.parquet import open_parquet

        blocks = open_parquet(files, options.table)
    else:
        blocks = (_open_npy if kind == "npy" else _open_zarr)(files, options)
    probe = blocks.probe if kind == "csv" else Probe([files[0], files[-1]])
    return Source(**vars(replace(blocks, probe=probe)), id_name=options.table.id, files=files)


def _open_npy(files: list[File], options: Options) -> Blocks:
    from dkmeans.inputs.files.npy import open_npy

    return _from_arrays(each_file(open_npy, files), options, (), options.nodata)


def _open_zarr(stores: list[File], options: Options) -> Blocks:
    from dkmeans.inputs.files import zarr_stores
    from dkmeans.inputs.rasters import declared_nodata

    group = zarr_stores.open_group(stores[0]) if len(stores) == 1 else None
    if group is not None and any(zarr_stores.dimensions_of(array) for _, array in group.arrays()):
        dataset = zarr_stores.open_dataset(stores[0])
        return _from_xarray(dataset, options)
    arrays = each_file(zarr_stores.open_zarr, stores)
    nodata = declared_nodata(arrays[0].attributes) if options.nodata is None else options.nodata
    blocks = _from_arrays(arrays, options, arrays[0].dimensions, nodata)
    if options.feature_dim is None and not options.absent_chunks:
        for array in arrays:
            array.check_absent_chunks()
    return blocks


def _from_arrays(arrays: list[Any], options: Options, dims: Sequence[Any], nodata: Any) -> Blocks:
    from dkmeans.inputs.files.arrays import raster, stacked_rows

    if options.feature_dim is None:
        options.refuse_all_but(("absent_chunks", "storage_options"), "arrays without feature_dim")
        return stacked_rows(arrays)
    if len(arrays) > 1:
        raise ValueError(
            f"feature_dim is for one raster, and there are {len(arrays)} files. Join them with xarray."
        )
    return raster(arrays[0], options.feature_dim, dims, nodata)


def _open_object(source: Any, options: Options) -> Blocks:
    if is_frame(source):
        from dkmeans.inputs.frames import from_request

        options.refuse_all_but(_TABLE, "a frame")
        return from_request(source, options.table)
    if is_xarray(source):
        options.refuse_all_but(_RASTER, "an xarray object")
        return _from_xarray(source, options)
    if options.feature_dim is None or isinstance(source, Blocks):
        options.refuse_all_but((), "an array without feature_dim")
        return as_blocks(source, None, options.table.columns, options.table.numeric)

    from dkmeans.inputs.rasters import feature_axis, from_raster

    options.refuse_all_but(_RASTER, "an array")
    values = source if is_instance(source, "dask.array", "Array") else np.asanyarray(source)
    return from_raster(values, feature_axis(options.feature_dim, values.ndim, ()), options.nodata)


def _from_xarray(data: Any, options: Options) -> Blocks:
    from dkmeans.inputs.rasters import from_xarray

    return from_xarray(data, options.table.columns, options.feature_dim, options.nodata)


def _by_position(blocks: Blocks, columns: Sequence[Any]) -> Blocks:
    places = list(range(blocks.n_features))
    if not all(isinstance(column, Integral) or str(column).isdecimal() for column in columns):
        raise ValueError(
            f"The columns {list(columns)} are wanted, but the input's columns have no names. "
            f"Give their positions, from 0 to {places[-1]}, with columns (--columns)."
        )
    chosen = match([int(column) for column in columns], places)
    blocks = replace(blocks, recipe=replace(blocks.recipe, names=places)).select(chosen)
    return replace(blocks, recipe=replace(blocks.recipe, names=None))
