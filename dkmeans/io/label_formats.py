"""The formats of a labels table: how a task encodes its part, and how parts become one output."""

import csv
import gzip
import io
import math
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dkmeans.engine.blocks import Blocks
from dkmeans.engine.runner import run_all
from dkmeans.inputs.files.paths import File, even_ranges
from dkmeans.io import geotiff

#: Rows in a Parquet row group, and about as many in a Zarr chunk.
GROUP_ROWS = 2**19


class LabelPart(NamedTuple):
    """Successive rows of the output."""

    n_rows: int
    schema: pa.Schema
    with_nulls: set[str]  # the columns that have any
    content: Any  # what `Format.encode` gave, or the file that holds it

    def load(self) -> Any:
        content = self.content
        return content.fs.cat_file(content.path) if isinstance(content, File) else content

    def table(self, schema: pa.Schema) -> pa.Table:
        return pa.ipc.open_stream(self.load()).read_all().cast(schema)


def _any_input(blocks: Blocks) -> None:
    pass


class Format(NamedTuple):
    encode: Callable[[pa.Table], bytes | pa.Buffer]
    assemble: Callable[[Sequence[LabelPart], File, Blocks], None]
    check: Callable[[Blocks], object] = _any_input  # refuses an input before the long work


def _arrow_bytes(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _common_schema(parts: Sequence[LabelPart]) -> pa.Schema:
    return pa.unify_schemas([part.schema for part in parts], promote_options="permissive")


def _as_text(ids: pa.ChunkedArray) -> Any:
    if ids.type == pa.uuid():
        spelt = [None if value is None else str(value) for value in ids.to_pylist()]
        return pa.chunked_array([spelt], pa.large_string())
    try:
        return ids.cast(pa.large_string())
    except pa.ArrowException:
        raise ValueError(
            f"The ids are {ids.type} values that are not text. Write the labels to .parquet."
        ) from None


@contextmanager
def _durable(file: File) -> Iterator[Any]:
    with file.fs.open(file.path, "wb") as stream:
        yield stream
        if file.is_local:  # A full disk may say so only now.
            stream.flush()
            os.fsync(stream.fileno())


def _write_parquet(parts: Sequence[LabelPart], file: File, _: Blocks) -> None:
    import pyarrow.parquet as pq

    schema, waiting = _common_schema(parts), []
    for name in ("cluster", "distance"):  # They have no nulls, and are quicker to write so.
        schema = schema.set(schema.get_field_index(name), schema.field(name).with_nullable(False))
    others = schema.names[:-1]  # Distances do not compress, and span every row group.
    options = {
        "use_dictionary": ["cluster", "file"],
        "write_statistics": others,
        "compression": dict.fromkeys(others, "snappy") | {"distance": "none"},
    }
    with _durable(file) as stream, pq.ParquetWriter(stream, schema, **options) as writer:
        for part in parts:
            waiting.append(part.table(schema))
            if sum(map(len, waiting)) >= GROUP_ROWS or part is parts[-1]:
                writer.write_table(pa.concat_tables(waiting), 2 * GROUP_ROWS)
                waiting = []


def _csv_bytes(pack: Callable[[bytes], bytes], table: pa.Table) -> bytes:
    import pyarrow.csv

    # A missing distance is an empty cell, which every reader of CSV understands.
    distance = pa.array(table.column("distance").to_numpy(), from_pandas=True)
    table = table.set_column(table.num_columns - 1, "distance", distance)
    for place, field in enumerate(table.schema):
        if not (pa.types.is_primitive(field.type) or pa.types.is_decimal(field.type)):
            table = table.set_column(place, field.name, _as_text(table.column(place)))
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))
    return pack(bytes(sink.getvalue()))


def _write_csv(
    pack: Callable[[bytes], bytes], parts: Sequence[LabelPart], file: File, _: Blocks
) -> None:
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(parts[0].schema.names)
    with _durable(file) as stream:
        stream.write(pack(header.getvalue().encode()))
        for part in parts:
            stream.write(part.load())


def _write_zarr(parts: Sequence[LabelPart], store: File, blocks: Blocks) -> None:
    """A group that xarray opens too. Each task writes whole chunks, so none shares a file."""
    import zarr

    from dkmeans.inputs.files.zarr_arrays import store_at

    edges, schema = [0, *accumulate(part.n_rows for part in parts)], _common_schema(parts)
    shape = getattr(blocks.grid, "shape", (edges[-1],))
    dims = getattr(blocks.grid, "dims", None) or (
        ["row"] if len(shape) == 1 else [f"dim_{axis}" for axis in range(len(shape))]
    )
    # A chunk is a run of cells: a range along one axis, with all of the axes after it.
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= GROUP_ROWS)
    inner = math.prod(shape[axis + 1 :])
    step = min(GROUP_ROWS // inner, shape[axis])
    chunks = (*[1] * axis, step, *shape[axis + 1 :])

    place = store_at(store, writable=True)
    group, arrays = zarr.open_group(place, mode="w"), []
    for field in schema:
        if "/" in field.name or field.name.strip(".") == "":
            raise ValueError(f"Zarr cannot name an array {field.name!r}. Rename the id column.")
        plain = pa.types.is_floating(field.type) or (
            pa.types.is_integer(field.type)
            and not any(field.name in part.with_nulls for part in parts)
        )
        dtype = field.type.to_pandas_dtype() if plain else str
        arrays.append(
            group.create_array(
                field.name, shape=shape, dtype=dtype, chunks=chunks,
                dimension_names=list(map(str, dims)), config={"write_empty_chunks": True},
            )
        )  # fmt: skip
    if blocks.grid and blocks.grid.coords:
        _storable(blocks.grid.coords).to_zarr(place, mode="a", consolidated=False)

    jobs, first = [], 0
    for index in np.ndindex(shape[:axis]):
        for start, stop in even_ranges(shape[axis], step, step):
            last = first + (stop - start) * inner
            low, high = bisect_right(edges, first) - 1, bisect_right(edges, last - 1)
            box = (*index, slice(start, stop))
            rows = slice(first - edges[low], last - edges[low])
            jobs.append(partial(_write_chunk, arrays, box, parts[low:high], schema, rows))
            first = last
    run_all(jobs, here=blocks.in_memory or not isinstance(parts[0].content, File))


def _storable(coords: Any) -> Any:
    """xarray's coordinates as a dataset. Those of a stacked dimension become plain ones."""
    dataset = coords.to_dataset()
    stacked = [dim for dim in dataset.dims if getattr(dataset.indexes.get(dim), "nlevels", 1) > 1]
    dataset = dataset.reset_index(stacked).drop_encoding().compute()
    odd = [
        name
        for name, coord in dataset.coords.items()
        if name in ("cluster", "distance") or coord.dtype.kind not in "biufmMOU"
    ]
    return dataset.drop_vars(odd)


def _write_chunk(
    arrays: Sequence[Any], box: Any, parts: Sequence[LabelPart], schema: pa.Schema, rows: slice
) -> None:
    table = pa.concat_tables([part.table(schema) for part in parts])[rows]
    for array, column in zip(arrays, table.columns, strict=True):
        if array.dtype.kind not in "iuf":
            column = _as_text(column).fill_null("")
        array[box] = column.to_numpy().reshape(-1, *array.shape[len(box) :])


def _write_geotiff(parts: Sequence[LabelPart], file: File, blocks: Blocks) -> None:
    labels = (part.table(part.schema).column("cluster").to_numpy() for part in parts)
    geotiff.write(labels, file, blocks)


def _packed(content: bytes) -> bytes:
    return gzip.compress(content, 4, mtime=0)  # Joined gzip files are a gzip file.


FORMATS = {
    ".parquet": Format(_arrow_bytes, _write_parquet),
    ".csv": Format(partial(_csv_bytes, bytes), partial(_write_csv, bytes)),
    ".csv.gz": Format(partial(_csv_bytes, _packed), partial(_write_csv, _packed)),
    ".zarr": Format(_arrow_bytes, _write_zarr),
    ".tif": Format(_arrow_bytes, _write_geotiff, geotiff.check),
    ".tiff": Format(_arrow_bytes, _write_geotiff, geotiff.check),
}
