"""CSV files as `Blocks`. They are parsed once, and later passes read the parsed copy."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dkmeans.engine.blocks import Blocks
from dkmeans.engine.executors.threads import thread_count
from dkmeans.inputs.columns import Choice, choose, loose, match
from dkmeans.inputs.files.csv.cells import split_cells
from dkmeans.inputs.files.csv.layout import CsvLayout, Dialect, find_layout
from dkmeans.inputs.files.paths import File
from dkmeans.inputs.options import CsvOptions, Options, Request
from dkmeans.inputs.tables.blocks import open_table
from dkmeans.inputs.tables.spool import Spool
from dkmeans.inputs.written_numbers import NumberColumn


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
            if name in candidates.id or (not request.numeric and name in candidates.features)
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
        batches = split_cells(file, layout, self.options.encoding)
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
                for name in self.numbers:
                    values = pending[name].result() if name in pending else None
                    parsed[_number(name)] = pa.nulls(batch.num_rows) if values is None else values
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


def open_files(files: Sequence[File], options: Options) -> Blocks:
    return open_csv(files, options.table, options.csv)


def open_csv(files: Sequence[File], request: Request, options: CsvOptions) -> Blocks:
    """Parse CSV files that have the same columns, in any order."""
    options.check()
    parser, first, names = None, files[0], []
    dialects: dict[str, Dialect] = {}
    with Spool() as spool:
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
            spool.begin(file)
            for table in parser.tables(file, layout):
                spool.add(table)
        if parser is None or not spool.n_rows:
            raise ValueError(f"{first} has no rows of data. Check that it is the right file.")

    flags = set() if request.numeric else parser.flags
    kinds = {n: pa.bool_() if n in flags else pa.float64() for n in parser.usable(parser.numbers)}
    kinds |= {name: pa.string() for name in parser.with_words}
    schema = pa.schema([(name, kinds.get(name, pa.string())) for name in names])
    aside = set(names) - set(parser.usable(parser.numbers))
    parts = spool.parts(schema, aside, {name: _text(name) for name in parser.texts})
    stored = {name: (_text if name in parser.with_words else _number)(name) for name in names}
    return open_table([part._replace(stored_as=stored) for part in parts], request)
