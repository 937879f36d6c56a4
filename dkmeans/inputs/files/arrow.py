"""Arrow IPC files and streams, which Feather files are."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs.files.paths import File, each_file, reading
from dkmeans.inputs.options import Options
from dkmeans.inputs.tables.blocks import open_table
from dkmeans.inputs.tables.parts import Part, arrow_file


def open_files(files: Sequence[File], options: Options) -> Blocks:
    return open_table(each_file(arrow_part, files), options.table)


def arrow_part(file: File) -> Part:
    """Only the batches say how many rows they have, so the narrowest column is read to count them."""
    # A map is not read until it is looked at.
    with reading(file), pa.memory_map(file.path) if file.is_local else arrow_file(file) as source:
        indexed = source.read(6) == b"ARROW1"
        schema = _reader(source, indexed, []).schema
        narrowest = min(range(len(schema)), key=lambda place: _cost(schema.field(place).type))
        batches = _reader(source, indexed, [narrowest])
        if indexed:
            group_rows = [batches.get_batch(i).num_rows for i in range(batches.num_record_batches)]
        else:  # A stream can be read only from its start.
            group_rows = [sum(batch.num_rows for batch in batches)]
    return Part(file, schema, group_rows, partial(_scan, file, indexed))


def _cost(kind: pa.DataType) -> int:
    """Numbers before text, and text before lists."""
    return (
        kind.bit_width
        if pa.types.is_primitive(kind) and kind != pa.null()
        else 128 + kind.num_fields
    )


def _reader(
    source: pa.NativeFile, indexed: bool, fields: list[int]
) -> pa.RecordBatchFileReader | pa.RecordBatchStreamReader:
    source.seek(0)
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    return (pa.ipc.open_file if indexed else pa.ipc.open_stream)(source, options=options)


def _scan(
    file: File, indexed: bool, groups: range, columns: Sequence[str], n_rows: int | None
) -> Iterator[pa.RecordBatch]:
    with reading(file), arrow_file(file) as source:
        names, wanted = _reader(source, indexed, []).schema.names, set(columns)
        fields = [place for place, name in enumerate(names) if name in wanted]
        batches = _reader(source, indexed, fields)
        yield from map(batches.get_batch, groups) if indexed else batches
