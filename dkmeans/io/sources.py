"""`read`: any source, with its options, as `Blocks`."""

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import Task

from dkmeans.engine.blocks import Blocks
from dkmeans.io.arrays import check_matrix
from dkmeans.io.columns import Request
from dkmeans.io.files import File, Probe, each_file, even_ranges, find, identity, rows_per_piece
from dkmeans.io.inputs import as_blocks, is_paths


def read(
    source: Any,
    columns: Sequence[Any] | None = None,
    feature_dim: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    id: Any = None,
    weight: Any = None,
    numeric: bool = True,
    **csv: Any,
) -> Blocks:
    """Describe a source that needs options."""
    if not is_paths(source):
        return as_blocks(source, None, columns, numeric)
    return open_paths(source, Request(columns, id, weight, numeric), storage_options, csv)


def open_paths(
    source: Any, request: Request, storage_options: Any = None, csv: Any = None
) -> Blocks:
    kind, files = find(
        [source] if isinstance(source, str | os.PathLike) else source, storage_options
    )
    probe = Probe([files[0], files[-1]])
    if kind == "parquet":
        from dkmeans.io.parquet import open_parquet

        blocks = replace(open_parquet(files, request), probe=probe)
    elif kind == "csv":
        from dkmeans.io.csv_files import open_csv
        from dkmeans.io.csv_layout import CsvOptions

        blocks = open_csv(files, request, CsvOptions(**(csv or {})))
    else:
        blocks = replace(_arrays(kind, files), probe=probe)
    return replace(blocks, identity=identity(files, blocks.names, request.weight, csv or {}))


def _arrays(kind: str, files: Sequence[File]) -> Blocks:
    if kind == "npy":
        from dkmeans.io.npy import open_npy as opener
    else:
        from dkmeans.io.zarr_stores import open_zarr as opener
    arrays = each_file(opener, files)
    name, graph, lengths = f"dkmeans-read-{uuid.uuid4().hex}", {}, []
    for array in arrays:
        check_matrix(array.shape, array.dtype)
        most = rows_per_piece(array.shape[1], array.dtype.itemsize)
        for start, stop in even_ranges(array.shape[0], most, array.step(most)):
            key = (name, len(graph))
            graph[key] = Task(key, partial(array.read, start, stop))
            lengths.append(stop - start)
    return Blocks(
        graph, list(graph), lengths, arrays[0].shape[1], np.result_type(*{a.dtype for a in arrays})
    )
