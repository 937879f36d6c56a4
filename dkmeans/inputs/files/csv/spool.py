"""Where parsed rows wait: in memory if they are few, and otherwise in temporary Arrow files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import pyarrow as pa

from dkmeans.inputs.files.csv.scratch import REMEDY, Scratch
from dkmeans.inputs.files.paths import PIECE_BYTES, File, Probe, reading, writing
from dkmeans.inputs.files.tables import Fragment


class _InMemory(NamedTuple):
    table: pa.Table
    is_remote: bool = False

    @property
    def n_rows(self) -> int:
        return int(self.table.num_rows)

    def read(self, columns: Sequence[str]) -> pa.Table:
        return self.table

    def stream(self, columns: Sequence[str], n_rows: int) -> Iterator[pa.Table]:
        yield self.table


class _Stored(NamedTuple):
    file: File
    names: Sequence[str]
    n_rows: int
    keep_alive: Scratch

    @property
    def is_remote(self) -> bool:
        return not self.file.is_local

    def read(self, columns: Sequence[str]) -> pa.Table:
        return pa.concat_tables(self.stream(columns, self.n_rows))

    def stream(self, columns: Sequence[str], n_rows: int) -> Iterator[pa.Table]:
        """In the batches that were parsed together, whatever `n_rows`."""
        wanted = set(columns)
        fields = [place for place, name in enumerate(self.names) if name in wanted]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with reading(self.file), self._open() as source:
            batches = pa.ipc.open_file(source, options=options)
            for number in range(batches.num_record_batches):
                yield pa.Table.from_batches([batches.get_batch(number)])

    def _open(self) -> Any:
        file = self.file
        return (
            pa.BufferReader(file.fs.cat_file(file.path)) if self.is_remote else pa.OSFile(file.path)
        )


class Spool:
    """Collects parsed tables. Once they outgrow a piece, each goes straight to a file."""

    def __init__(self) -> None:
        self.n_rows = 0
        self._waiting: list[pa.Table] = []
        self._stored: list[_Stored] = []
        self._n_waiting = self._n_written = 0  # bytes: in memory, and in the latest file
        self._schema: pa.Schema | None = None
        self._scratch: Scratch | None = None
        self._open = ExitStack()
        self._writer: Any = None

    @property
    def probe(self) -> Probe | None:
        """Tells whether a process can see the files, if there are any."""
        return Probe([self._stored[0].file], REMEDY) if self._stored else None

    def add(self, table: pa.Table) -> None:
        """A column that has turned out to be of no use may change its type to null."""
        if not table.num_rows:
            return
        self.n_rows += table.num_rows
        self._waiting.append(table)
        self._n_waiting += table.nbytes
        if self._stored or self._n_waiting > PIECE_BYTES:
            while self._waiting:
                self._write(self._waiting.pop(0))

    def finish(self) -> Sequence[Fragment]:
        if not self._stored:
            return [_InMemory(pa.concat_tables(self._waiting, promote_options="default"))]
        self._end_file()
        return self._stored

    def discard(self) -> None:
        with suppress(OSError):
            self._open.close()
        if self._scratch:
            self._scratch.remove()

    def _write(self, table: pa.Table) -> None:
        size = table.nbytes
        if self._n_written + size > PIECE_BYTES or not (
            self._schema and table.schema.equals(self._schema)
        ):
            self._start_file(table.schema)
        latest = self._stored[-1]
        with writing(latest.file):
            self._writer.write_table(table)
        self._stored[-1] = latest._replace(n_rows=latest.n_rows + table.num_rows)
        self._n_written += size

    def _start_file(self, schema: pa.Schema) -> None:
        if self._stored:
            self._end_file()
        self._scratch = scratch = self._scratch or Scratch()
        file = scratch.folder.child(f"{len(self._stored)}.arrow")
        with writing(file):
            stream = self._open.enter_context(file.fs.open(file.path, "wb"))
            self._writer = self._open.enter_context(pa.ipc.new_file(stream, schema))
        self._stored.append(_Stored(file, schema.names, 0, scratch))
        self._schema, self._n_written = schema, 0

    def _end_file(self) -> None:
        with writing(self._stored[-1].file):
            self._open.close()
