"""Parquet files, read by row group with pyarrow."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.parquet as pq

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs.files.paths import File, each_file, reading
from dkmeans.inputs.options import Options
from dkmeans.inputs.tables.blocks import open_table
from dkmeans.inputs.tables.table_files import TableFile, arrow_file


def open_files(files: Sequence[File], options: Options) -> Blocks:
    return open_table(each_file(parquet_table, files), options.table)


def parquet_table(file: File) -> TableFile:
    footer = _footer(file)
    group_rows = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
    return TableFile(file, footer.schema.to_arrow_schema(), group_rows, partial(_scan, file))


@lru_cache(maxsize=8)
def _footer(file: File) -> pq.FileMetaData:
    """Kept for the file's next row groups: a footer grows with their number."""
    with reading(file), arrow_file(file) as source:
        return pq.read_metadata(source)


def _scan(
    file: File, groups: range, columns: Sequence[str], n_rows: int | None
) -> Iterator[pa.Table | pa.RecordBatch]:
    footer = _footer(file)
    with reading(file), arrow_file(file) as source:
        if n_rows is None:
            parquet = pq.ParquetFile(source, metadata=footer, pre_buffer=not file.is_local)
            yield parquet.read_row_groups(groups, columns, use_threads=False)
        else:
            buffer = max((2**22 if file.is_local else 2**26) // len(columns), 2**14)
            parquet = pq.ParquetFile(source, metadata=footer, pre_buffer=False, buffer_size=buffer)
            yield from parquet.iter_batches(n_rows, groups, columns, use_threads=False)
