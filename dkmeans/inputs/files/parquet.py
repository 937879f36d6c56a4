"""Parquet files, read by row group with pyarrow."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs.columns import Choice, Request, check_unique, choose, loose, match
from dkmeans.inputs.files.paths import File, each_file, reading, rows_per_piece
from dkmeans.inputs.files.tables import Table, float_for, is_number, is_vector

_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def _source(file: File) -> Any:
    return pa.OSFile(file.path) if file.is_local else file.fs.open(file.path, cache_type="none")


@lru_cache(maxsize=8)
def _footer(file: File) -> pq.FileMetaData:
    """Kept for the file's next row groups: a footer grows with their number."""
    with reading(file), _source(file) as source:
        return pq.read_metadata(source)


@dataclass(frozen=True)
class RowGroups:
    """Successive row groups of one file."""

    file: File
    groups: Sequence[int]
    n_rows: int
    spelling: Mapping[str, str]  # the file's own name for a column, where that differs
    widths: Mapping[str, int]  # the length of the vectors in each list column

    @property
    def is_remote(self) -> bool:
        return not self.file.is_local

    def read(self, columns: Sequence[str]) -> pa.Table:
        with self._open(pre_buffer=not self.file.is_local) as parquet:
            table = parquet.read_row_groups(self.groups, self._own(columns), use_threads=False)
        return self._checked(table, columns)

    def stream(self, columns: Sequence[str], n_rows: int) -> Iterator[pa.Table]:
        for batch in self._batches(columns, n_rows):
            yield self._checked(pa.Table.from_batches([batch]), columns)

    def _batches(self, columns: Sequence[str], n_rows: int) -> Iterator[pa.RecordBatch]:
        buffer = max((2**22 if self.file.is_local else 2**26) // len(columns), 2**14)
        with self._open(pre_buffer=False, buffer_size=buffer) as parquet:
            yield from parquet.iter_batches(n_rows, self.groups, self._own(columns), False)

    @contextmanager
    def _open(self, **options: Any) -> Iterator[pq.ParquetFile]:
        footer = _footer(self.file)
        with reading(self.file), _source(self.file) as source:
            yield pq.ParquetFile(source, metadata=footer, **options)

    def _own(self, columns: Sequence[str]) -> list[str]:
        return [self.spelling.get(name, name) for name in columns]

    def _checked(self, table: pa.Table, columns: Sequence[str]) -> pa.Table:
        table = table.select(self._own(columns)).rename_columns(list(columns))
        for name in set(columns) & set(self.widths):
            if not is_vector(table.column(name).type):  # It holds only nulls.
                nulls = table.column(name).cast(pa.list_(pa.float32()))
                table = table.set_column(columns.index(name), name, nulls)
            if others := _vector_lengths(table.column(name)) - {self.widths[name]}:
                raise ValueError(
                    f"{self.file} has a vector of length {min(others)} in column {name!r}, where "
                    f"the first has length {self.widths[name]}. All must be equally long."
                )
        return table


def _vector_lengths(column: pa.ChunkedArray) -> set[int]:
    import pyarrow.compute as pc

    return set(pc.unique(pc.list_value_length(column)).to_pylist()) - {None}


@dataclass(frozen=True)
class Contents:
    """What a file's footer says."""

    file: File
    schema: pa.Schema
    group_rows: Sequence[int]

    @classmethod
    def of(cls, file: File) -> "Contents":
        footer = _footer(file)
        rows = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
        return cls(file, footer.schema.to_arrow_schema(), rows)

    def fragments(self, most_rows: int, **details: Any) -> Iterator[RowGroups]:
        """Small row groups are joined."""
        groups: list[int] = []
        n_rows = 0
        for number, length in enumerate(self.group_rows):
            if n_rows and n_rows + length > most_rows:
                yield RowGroups(self.file, groups, n_rows, **details)
                groups, n_rows = [], 0
            groups.append(number)
            n_rows += length
        yield RowGroups(self.file, groups, n_rows, **details)

    def stream(self, name: str, n_rows: int) -> Iterator[pa.ChunkedArray]:
        whole = RowGroups(self.file, range(len(self.group_rows)), sum(self.group_rows), {}, {})
        return (table.column(0) for table in whole.stream([name], n_rows))

    def usable(self, numeric: bool, names: list[str]) -> list[str]:
        """The features, where the user named none."""
        index = (self.schema.pandas_metadata or {}).get("index_columns", [])
        kinds = {name: self.schema.field(name).type for name in names if name not in index}
        if not numeric:
            return [name for name, kind in kinds.items() if not pa.types.is_nested(kind)]
        vectors = [name for name, kind in kinds.items() if is_vector(kind)]
        if len(vectors) > 1:
            raise ValueError(
                f"{self.file} has vectors in the columns {vectors}. Choose with columns (--columns)."
            )
        return vectors or [name for name, kind in kinds.items() if is_number(kind)]


def open_parquet(files: Sequence[File], request: Request) -> Blocks:
    """Describe Parquet files that have the same columns, in any order."""
    everything = each_file(Contents.of, files)
    # Writers often give an empty part a schema of their own invention.
    parts = [part for part in everything if sum(part.group_rows)] or everything[:1]
    first, wanted = parts[0], request.columns
    if wanted is not None:
        request = request._replace(columns=_whole_vectors(wanted, first.schema.names))
    choice = _choose(first, request)
    kinds = {name: first.schema.field(name).type for name in choice.used}
    spellings: list[dict[str, str]] = []
    for number, part in enumerate(parts):
        if number and part.schema.equals(parts[number - 1].schema):
            spellings.append(spellings[-1])
            continue
        own = dict(zip(choice.used, match(choice.used, part.schema.names, part.file), strict=True))
        spellings.append({name: spelt for name, spelt in own.items() if name != spelt})
        for name, spelt in own.items():
            kinds[name] = _common_type(
                name, kinds[name], part.schema.field(spelt).type, part, first
            )
        if extra := set(_choose(part, request).features) - set(own.values()):
            for name in sorted(extra):
                _refuse_stray_value(name, parts)
            raise ValueError(
                f"{part.file} has the columns {sorted(extra)}, which {first.file} lacks or does "
                "not hold as numbers. Choose the columns that they share with columns (--columns)."
            )
    _check_types(parts, choice, kinds, request)

    vectors = {
        name: _width(parts, spellings, name) for name in choice.features if is_vector(kinds[name])
    }
    widths = [vectors.get(name, 1) for name in choice.features]
    dtype = float_for([kinds[name] for name in choice.features] if request.numeric else [])
    most_rows = rows_per_piece(sum(widths), dtype.itemsize)
    fragments = [
        fragment
        for part, spelling in zip(parts, spellings, strict=True)
        for fragment in part.fragments(most_rows, spelling=spelling, widths=vectors)
    ]
    names = [
        f"{name}[{place}]" if name in vectors else name
        for name, width in zip(choice.features, widths, strict=True)
        for place in range(width)
    ]
    blocks = Table(fragments, choice, kinds, widths).blocks(names, request.numeric)
    if wanted is not None and request.columns != list(wanted):
        # Elements of vectors were asked for by name, as a fitted model does.
        blocks = blocks.select(match(wanted, names, first.file))
    return blocks


def _whole_vectors(wanted: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """Replace "v[0]", "v[1]", ... with "v"."""
    known = set(names)
    whole = [name if name in known else re.sub(r"\[\d+\]$", "", str(name)) for name in wanted]
    return list(wanted) if whole == [str(name) for name in wanted] else list(dict.fromkeys(whole))


def _choose(part: Contents, request: Request) -> Choice:
    check_unique(part.schema.names, part.file)
    return choose(part.schema.names, request, partial(part.usable, request.numeric), part.file)


def _refuse_stray_value(name: str, parts: Sequence[Contents]) -> None:
    """Search a column in the files that hold it as text."""
    files = (
        (part.file, part.stream(own, 2**14))
        for part in parts
        for own in ([name] if name in part.schema.names else part.schema.names)
        if loose(own) == loose(name) and part.schema.field(own).type in _TEXT
    )
    if first := next(files, None):
        from dkmeans.inputs.written_numbers import refuse_stray_value

        refuse_stray_value(name, chain([first], files))


def _check_types(
    parts: Sequence[Contents], choice: Choice, kinds: dict[str, Any], request: Request
) -> None:
    first = parts[0]
    if request.columns is None and request.numeric and not is_vector(kinds[choice.features[0]]):
        index = (first.schema.pandas_metadata or {}).get("index_columns", [])
        for name in choice.left_out:
            kind = first.schema.field(name).type
            if name != choice.id and name not in index and kind in (*_TEXT, pa.null()):
                _refuse_stray_value(name, parts)
    for name in choice.used:
        kind = kinds[name]
        if name == choice.weight:
            allowed = is_number(kind)
        elif name in choice.features and request.numeric:
            allowed = is_number(kind) or is_vector(kind)
        else:
            allowed = not pa.types.is_nested(kind)
        if not allowed:
            _refuse_stray_value(name, parts)
            raise ValueError(
                f"Column {name!r} of {first.file} holds {kind} values, which are not plain "
                "numbers. Encode it, or leave it out."
            )


def _common_type(name: str, kind: Any, other: Any, part: Contents, first: Contents) -> Any:
    """A type that holds a column's values from both files."""
    kind, other = (t.value_type if pa.types.is_dictionary(t) else t for t in (kind, other))
    if kind == other:
        return kind
    if is_vector(kind) and is_vector(other):
        return pa.list_(pa.from_numpy_dtype(float_for([kind, other])))
    try:
        schemas = [pa.schema([(name, kind)]), pa.schema([(name, other)])]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        if is_number(kind) and is_number(other):
            return pa.float64()
    if is_number(kind) or is_number(other):
        _refuse_stray_value(name, [first, part])
    raise ValueError(
        f"Column {name!r} is {other} in {part.file}, but {kind} in {first.file}. "
        "Give it one type, or leave it out with columns (--columns)."
    )


def _width(parts: Sequence[Contents], spellings: Sequence[dict[str, str]], name: str) -> int:
    """The length of the first vector in a list column."""
    for part, spelling in zip(parts, spellings, strict=True):
        own = spelling.get(name, name)
        for column in part.stream(own, 256) if is_vector(part.schema.field(own).type) else ():
            if width := max(_vector_lengths(column), default=0):
                return width
    raise ValueError(f"Column {name!r} of {parts[0].file} holds no vectors, only empty cells.")
