"""One pass over each format, beside a loop over the batches of its own library."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq
import zarr

import dkmeans
from dkmeans.engine.runner import Runner
from suite.data import PATCHES
from suite.job import READ, US, Job

#: Rows that a peer reads at once, and the size of row groups and chunks.
STEP = 2**16
IMAGE_WIDTH = 1000


class Format(NamedTuple):
    name: str  # of its file
    save: Callable  # (path, X)
    stream: Callable  # (path) -> arrays
    open: Callable = str  # (path) -> what dkmeans is given


def vectors(X):
    return pa.table({"v": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])})


def columns(X):
    return pa.table({f"x{i}": column for i, column in enumerate(X.T)})


def as_arrays(batches):
    for batch in batches:
        for table_part in pa.table(batch).to_batches():
            if table_part.num_columns == 1:
                yield table_part.column(0).flatten().to_numpy()
            else:
                yield table_part.to_tensor(row_major=False).to_numpy()


def in_steps(array):
    return (array[first : first + STEP] for first in range(0, array.shape[0], STEP))


def save_parquet(path, X):
    pq.write_table(columns(X), path, row_group_size=STEP)


def stream_feather(path):
    file = pa.ipc.open_file(pa.OSFile(str(path)))
    return as_arrays(map(file.get_batch, range(file.num_record_batches)))


def save_delta(path, X):
    from deltalake import write_deltalake

    write_deltalake(path, columns(X))


def stream_delta(path):
    from deltalake import DeltaTable

    return as_arrays(DeltaTable(path).to_pyarrow_dataset().to_batches())


def save_lance(path, X):
    import lance

    lance.write_dataset(vectors(X), path)


def stream_lance(path):
    import lance

    return as_arrays(lance.dataset(path).to_batches())


def save_hugging_face(path, X):
    from datasets import Dataset, disable_progress_bars

    disable_progress_bars()
    Dataset(vectors(X)).save_to_disk(path)


def open_hugging_face(path):
    from datasets import load_from_disk

    return load_from_disk(path)


def stream_hugging_face(path):
    for table in open_hugging_face(path).with_format("arrow").iter(STEP):
        yield table.column(0).combine_chunks().flatten().to_numpy()


def open_polars(path):
    import polars

    return polars.scan_parquet(path)


def open_duckdb(path):
    import duckdb

    return duckdb.read_parquet(str(path))


def save_hdf5(**options):
    def save(path, X):
        import h5py

        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=X, **options)

    return save


def stream_hdf5(path):
    import h5py

    with h5py.File(path) as file:
        yield from in_steps(file["x"])


def save_anndata(path, X):
    import anndata
    import pandas
    from scipy.sparse import csr_matrix

    with pandas.option_context("future.infer_string", False):
        anndata.AnnData(csr_matrix(np.maximum(X - X.mean(), 0))).write_h5ad(path)


def stream_anndata(path):
    import h5py
    from scipy.sparse import csr_array

    with h5py.File(path) as file:
        X = file["X"]
        for first in range(0, X.attrs["shape"][0], STEP):
            edges = X["indptr"][first : first + STEP + 1]
            values = (X[name][edges[0] : edges[-1]] for name in ("data", "indices"))
            yield csr_array((*values, edges - edges[0])).data


def as_image(X):
    X = X[: len(X) // IMAGE_WIDTH * IMAGE_WIDTH]
    return np.ascontiguousarray(X.T).reshape(X.shape[1], -1, IMAGE_WIDTH)


def save_netcdf(path, X):
    import xarray

    xarray.DataArray(as_image(X), dims=("band", "y", "x")).to_netcdf(path, engine="h5netcdf")


def stream_netcdf(path):
    import xarray

    with xarray.open_dataarray(path, engine="h5netcdf", cache=False) as image:
        lines = STEP // IMAGE_WIDTH
        yield from (image[:, y : y + lines].values for y in range(0, image.shape[1], lines))


def save_geotiff(**options):
    def save(path, X):
        import rasterio

        image = as_image(X)
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine.scale(10, -10)}
        with rasterio.open(
            path, "w", "GTiff", *image.shape[::-1], dtype=X.dtype, **place, **options
        ) as file:
            file.write(image)

    return save


def stream_geotiff(path):
    import rasterio

    with rasterio.open(path) as file:
        for top in range(0, file.height, 512):
            yield file.read(window=((top, min(top + 512, file.height)), (0, file.width)))


def save_fvecs(path, X):
    np.column_stack([np.full(len(X), X.shape[1], np.int32), X.view(np.int32)]).tofile(path)


def stream_fvecs(path):
    with open(path, "rb") as file:
        width = int(np.fromfile(path, np.int32, 1)[0]) + 1
        while len(values := np.fromfile(file, np.float32, STEP * width)):
            yield values.reshape(-1, width)[:, 1:]


def save_fbin(path, X):
    path.write_bytes(np.uint32(X.shape).tobytes() + X.tobytes())


def stream_fbin(path):
    with open(path, "rb") as file:
        width = int(np.fromfile(file, np.uint32, 2)[1])
        while len(values := np.fromfile(file, np.float32, STEP * width)):
            yield values


def save_json_lines(path, X):
    columns(X).to_pandas().to_json(path, orient="records", lines=True)


def as_zarr(name, rows=STEP, **options):
    def save(path, X):
        zarr.create_array(path, data=X, chunks=(rows, X.shape[1]), **options)

    return Format(name, save, lambda path: in_steps(zarr.open_array(path, mode="r")))


FORMATS = {
    ".npy": Format("f.npy", np.save, lambda path: in_steps(np.load(path, "r"))),
    "Zarr": as_zarr("f.zarr"),
    "Zarr, uncompressed": as_zarr("plain.zarr", compressors=None),
    "Zarr, small chunks": as_zarr("small.zarr", STEP // 32),
    "Zarr, sharded": as_zarr("sharded.zarr", STEP // 32, shards=(STEP, 15)),
    "CSV": Format(
        "f.csv",
        lambda p, X: pa.csv.write_csv(columns(X), p),
        lambda p: as_arrays(pa.csv.open_csv(p)),
    ),
    "JSON lines": Format("f.jsonl", save_json_lines, lambda p: as_arrays(pa.json.open_json(p))),
    "Parquet": Format(
        "f.parquet", save_parquet, lambda p: as_arrays(pq.ParquetFile(p).iter_batches(STEP))
    ),
    "Arrow dataset": Format(
        "f.parquet",
        save_parquet,
        lambda p: as_arrays(pa.dataset.dataset(p).to_batches()),
        pa.dataset.dataset,
    ),
    "Feather": Format(
        "f.feather", lambda p, X: pa.feather.write_feather(columns(X), p), stream_feather
    ),
    "Feather, vectors": Format(
        "v.feather", lambda p, X: pa.feather.write_feather(vectors(X), p), stream_feather
    ),
    "Delta Lake": Format("delta", save_delta, stream_delta),
    "Lance": Format("f.lance", save_lance, stream_lance),
    "Hugging Face": Format(
        "hugging-face", save_hugging_face, stream_hugging_face, open_hugging_face
    ),
    "Polars query": Format(
        "f.parquet",
        save_parquet,
        lambda p: (frame.to_numpy() for frame in open_polars(p).collect_batches()),
        open_polars,
    ),
    "DuckDB query": Format(
        "f.parquet",
        save_parquet,
        lambda p: as_arrays(open_duckdb(p).to_arrow_reader(STEP)),
        open_duckdb,
    ),
    "HDF5": Format("f.h5", save_hdf5(), stream_hdf5),
    "HDF5, chunked": Format("chunked.h5", save_hdf5(chunks=True), stream_hdf5),
    "HDF5, gzip": Format(
        "gzip.h5", save_hdf5(chunks=True, compression=1, shuffle=True), stream_hdf5
    ),
    "AnnData, CSR": Format("f.h5ad", save_anndata, stream_anndata),
    "NetCDF": Format("f.nc", save_netcdf, stream_netcdf),
    "GeoTIFF": Format("f.tif", save_geotiff(), stream_geotiff),
    "GeoTIFF, tiled zstd": Format(
        "tiled.tif", save_geotiff(tiled=True, compress="zstd", zstd_level=1), stream_geotiff
    ),
    ".fvecs": Format("f.fvecs", save_fvecs, stream_fvecs),
    ".fbin": Format("f.fbin", save_fbin, stream_fbin),
}


def n_rows(block):
    return block.n_rows


def one_pass(source):
    """Open, read and check every value, with no cache."""
    with Runner(dkmeans.read(source), keep=False) as runner:
        return runner.reduce(n_rows)


def _entry(form, ours, data):
    path = data.file(form.name, lambda path: form.save(path, PATCHES.rows(data)))
    if ours:
        return lambda: one_pass(form.open(path))
    return lambda: sum(np.einsum(part, range(part.ndim), []) for part in form.stream(path))


JOBS = [
    Job(
        "formats",
        name,
        {US: partial(_entry, form, True), "its library": partial(_entry, form, False)},
        READ,
        most_rows=PATCHES.most_rows,
        quick=name in (".npy", "Zarr", "CSV", "Parquet", "Feather", "HDF5"),
        every_peer=True,
    )
    for name, form in FORMATS.items()
]
