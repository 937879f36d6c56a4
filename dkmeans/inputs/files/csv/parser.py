"""CSV files, parsed once: into memory if they are small, and otherwise into temporary Parquet."""

import io
import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dkmeans.engine.blocks import Blocks
from dkmeans.engine.executors.threads import thread_count
from dkmeans.inputs.columns import Choice, CsvOptions, Request, choose, loose, match
from dkmeans.inputs.files.csv import scratch
from dkmeans.inputs.files.csv.layout import (
    CsvLayout,
    Dialect,
    find_layout,
    not_text,
    open_text,
    squeezed,
)
from dkmeans.inputs.files.paths import PIECE_BYTES, File, Probe, reading, writing
from dkmeans.inputs.files.tables import Fragment, Table
from dkmeans.inputs.written_numbers import NumberColumn

#: Text is parsed this much at a time, so no row may be longer.
BATCH_BYTES = 2**21


class _InMemory(NamedTuple):
    table: pa.Table

    @property
    def n_rows(self) -> int:
        return int(self.table.num_rows)

    def read(self, columns: Sequence[str]) -> pa.Table:
        return self.table

    def stream(self, columns: Sequence[str], n_rows: int) -> Iterator[pa.Table]:
        yield self.table


class _Spool:
    """Collects parsed batches, and writes them out a piece at a time once they outgrow one."""

    def __init__(self) -> None:
        self.waiting: list[pa.Table] = []
        self.n_bytes = 0
        self.written: list[Any] = []
        self.scratch: scratch.Scratch | None = None
        self._writer = ThreadPoolExecutor(1)  # Writes one piece while the next is parsed.

    def add(self, table: pa.Table) -> None:
        if self.waiting and self.n_bytes + table.nbytes > PIECE_BYTES:
            self._write()
        self.waiting.append(table)
        self.n_bytes += table.nbytes

    def finish(self) -> list[Fragment]:
        if not self.written:
            return [_InMemory(pa.concat_tables(self.waiting))]
        self._write()
        self._writer.shutdown()
        return [piece.result() for piece in self.written]

    def discard(self) -> None:
        self._writer.shutdown()
        if self.scratch:
            self.scratch.remove()

    def _write(self) -> None:
        if self.written:
            self.written[-1].result()
        self.scratch = self.scratch or scratch.Scratch()
        table, name = pa.concat_tables(self.waiting), f"{len(self.written)}.parquet"
        self.written.append(self._writer.submit(_store, table, self.scratch, name))
        self.waiting, self.n_bytes = [], 0


def _store(table: pa.Table, place: scratch.Scratch, name: str) -> Fragment:
    import pyarrow.parquet as pq

    from dkmeans.inputs.files.parquet import RowGroups

    file = place.folder.child(name)
    with writing(file), file.fs.open(file.path, "wb") as stream:
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(table, stream, row_group_size=max(table.num_rows, 1), **plain)
    return RowGroups(file, [0], table.num_rows, {}, {}, place)


class _Utf8(io.RawIOBase):
    """A stream of text and one last line, as the bytes that Arrow parses."""

    def __init__(self, text: Any, last_line: str, aligned: bool) -> None:
        self.text, self.rest, self.aligned = text, f"\n{last_line}\n", aligned

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        text = self.text.read(size // 4)
        if self.aligned:
            text = squeezed(text + self.text.readline())
        if not text:
            text, self.rest = self.rest, ""
        return bytes(text.encode())


def _batches(file: File, layout: CsvLayout, encoding: str) -> Generator[pa.RecordBatch, None, None]:
    """The rows of a file as text, with null for an empty cell, less the rows that are empty."""
    dialect, ragged, ended = layout.dialect, [], []
    # Arrow takes all that follows an unclosed quote for one cell. This line shows if it did.
    last_line = "\x03" + dialect.separator * len(layout.names)

    def on_ragged_row(row: Any) -> str:
        if row.text == last_line:
            ended.append(row)
        if ended or not row.text.replace(dialect.separator, "").strip():
            return "skip"
        ragged.append(row)
        return "error"

    parsing = pyarrow.csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char=dialect.quote,
        escape_char=dialect.escape or False,
        newlines_in_values=True,
        invalid_row_handler=on_ragged_row,
    )
    as_text = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(layout.names, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
        check_utf8=False,
    )
    try:
        with reading(file), open_text(file, encoding) as text:
            for _ in range(layout.n_lines):
                text.readline()
            options = pyarrow.csv.ReadOptions(
                use_threads=False, block_size=4 * BATCH_BYTES, column_names=layout.names
            )
            for batch in pyarrow.csv.open_csv(
                _Utf8(text, last_line, dialect.separator == " "), options, parsing, as_text
            ):
                yield _without_empty_rows(batch)
    except OSError as error:
        if isinstance(error.__cause__, UnicodeError):
            raise not_text(file, encoding) from None
        if not ragged:
            raise
        raise ValueError(
            f"{file} has a row of {ragged[0].actual_columns} cells in a table of "
            f"{len(layout.names)} columns: {ragged[0].text[:200]!r}. Correct or remove it. If the "
            "whole table is misread, give separator or skip_rows (--separator, --skip-rows)."
        ) from None
    if not ended:
        raise ValueError(f"{file} has a quote ({dialect.quote}) that is never closed. Correct it.")


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not all(column.null_count for column in batch.columns):
        return batch
    filled = batch.column(0).is_valid()
    for column in batch.columns[1:]:
        filled = pc.or_(filled, column.is_valid())
    return batch.filter(filled)


def _is_total(text: pa.RecordBatch, numbers: pa.Table, sums: dict[str, float]) -> bool:
    """Whether a file's last row is called a total, and has the sum of a column above it."""
    labels = {loose(column[0].as_py()).rstrip(":") for column in text.columns}
    last = {name: numbers.column(name)[0].as_py() for name in sums}
    return bool(labels & {"total", "totals", "grand total", "sum"}) and any(
        last[name] and math.isclose(2 * last[name], total, rel_tol=1e-4)
        for name, total in sums.items()
    )


def _number(name: str) -> str:
    return f"number {name}"


def _text(name: str) -> str:
    return f"text {name}"


class _Parser:
    """Turns the files' text into the columns that a request may need."""

    def __init__(self, request: Request, options: CsvOptions, candidates: Choice) -> None:
        self.request, self.options, self.candidates = request, options, candidates
        roles = [*candidates.features, candidates.weight]
        self.numbers = [name for name in dict.fromkeys(roles) if name is not None]
        self.texts = [
            name
            for name in candidates.used
            if name == candidates.id or (not request.numeric and name in candidates.features)
        ]
        self.with_numbers: set[str] = set()
        self.with_words: set[str] = set()
        self.flags = set(self.numbers)

    def tables(self, file: File, layout: CsvLayout) -> Iterator[pa.Table]:
        """One file's rows, less a row of totals at the end."""
        used = self.candidates.used
        needed = [name for name in used if name in self.texts or name not in self.with_words]
        own = dict(zip(needed, match(needed, layout.names, file), strict=True))
        columns = {
            name: self._column(name, file, layout)
            for name in self.numbers
            if name not in self.with_words
        }
        n_rows, latest, sums = 0, None, dict.fromkeys(map(_number, columns), 0.0)
        batches = _batches(file, layout, self.options.encoding)
        # The next batch is split into cells while the columns of this one become numbers.
        with closing(batches), ThreadPoolExecutor(thread_count() + 1) as pool:
            following = pool.submit(next, batches, None)
            while (batch := following.result()) is not None:
                following = pool.submit(next, batches, None)
                if not batch.num_rows:
                    continue
                pending = {
                    name: pool.submit(column.parse, batch.column(own[name]), n_rows)
                    for name, column in columns.items()
                }
                if latest is not None:
                    yield latest
                parsed = {_text(name): batch.column(own[name]) for name in self.texts}
                blank = pa.nulls(batch.num_rows, pa.float64())
                for name in self.numbers:
                    values = pending[name].result() if name in pending else None
                    parsed[_number(name)] = blank if values is None else values
                for name in sums:
                    sums[name] += pc.sum(parsed[name], min_count=0).as_py()
                latest = pa.Table.from_arrays(list(parsed.values()), list(parsed))
                n_rows, last_row = n_rows + batch.num_rows, batch[-1:]
        if latest is not None:
            yield latest[:-1] if n_rows > 2 and _is_total(last_row, latest[-1:], sums) else latest
        for name, column in columns.items():
            if not column.only_flags:
                self.flags.discard(name)
            if column.is_text:
                self.with_words.add(name)
            elif column.has_numbers:
                self.with_numbers.add(name)

    def _column(self, name: str, file: File, layout: CsvLayout) -> NumberColumn:
        request, is_weight = self.request, name == self.candidates.weight
        asked_for = is_weight or (request.numeric and request.columns is not None)
        return NumberColumn(
            name,
            file,
            self.options.decimal,
            layout.readings,
            required=asked_for or name in self.with_numbers,
            categories=not request.numeric and not is_weight,
        )

    def usable(self, names: list[str]) -> list[str]:
        texts = set() if self.request.numeric else self.with_words
        return [name for name in names if name in self.with_numbers or name in texts]


def open_csv(files: Sequence[File], request: Request, options: CsvOptions) -> Blocks:
    """Parse CSV files that have the same columns, in any order."""
    options.check()
    spool, parser, first, names = _Spool(), None, files[0], []
    dialects: dict[str, Dialect] = {}
    try:
        for file in files:
            if (layout := find_layout(file, options, dialects)) is None:
                continue
            if parser is None:
                first, names = file, layout.names
                parser = _Parser(request, options, choose(names, request, list, file))
            known = set(map(loose, names))
            if request.columns is None and (
                extra := [n for n in layout.names if loose(n) not in known]
            ):
                raise ValueError(
                    f"{file} has the columns {extra}, which {first} lacks. Choose the columns "
                    "that they share with columns (--columns)."
                )
            for table in parser.tables(file, layout):
                spool.add(table)
        if parser is None or not (spool.written or any(map(len, spool.waiting))):
            raise ValueError(f"{first} has no rows of data. Check that it is the right file.")
        choice = choose(names, request, parser.usable, first)
        fragments = spool.finish()
    except BaseException:
        spool.discard()
        raise

    stored = Choice(
        [(_text if name in parser.with_words else _number)(name) for name in choice.features],
        None if choice.id is None else _text(choice.id),
        None if choice.weight is None else _number(choice.weight),
        choice.left_out,
    )
    flags = set() if request.numeric else parser.flags
    kinds = {_number(n): pa.bool_() if n in flags else pa.float64() for n in parser.numbers}
    kinds |= {_text(name): pa.string() for name in parser.texts}
    table = Table(fragments, stored, kinds, [1] * len(choice.features), not spool.written)
    blocks = table.blocks(choice.features, request.numeric)
    if spool.written:
        return replace(blocks, probe=Probe([spool.written[0].result().file], scratch.REMEDY))
    return blocks
