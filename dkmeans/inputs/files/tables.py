"""Arrow tables, from Parquet or CSV, as `Blocks`."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from dask.task_spec import DataNode, Task

from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.inputs.columns import Choice
from dkmeans.inputs.files.paths import rows_per_piece


class Fragment(Protocol):
    """Successive rows of a table."""

    @property
    def n_rows(self) -> int: ...

    @property
    def is_remote(self) -> bool:
        """Whether one large read is much cheaper than many small ones."""

    def read(self, columns: Sequence[str]) -> pa.Table: ...

    def stream(self, columns: Sequence[str], n_rows: int) -> Iterator[pa.Table]: ...


def is_number(kind: pa.DataType) -> bool:
    types = pa.types
    checks = (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal)
    return any(check(kind) for check in checks)


def is_vector(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists) and is_number(kind.value_type)


def float_for(kinds: Sequence[pa.DataType]) -> np.dtype:
    """The narrowest float that suits all of these numbers. Any of them may be null."""
    widths = [
        kind.bit_width * (1 if pa.types.is_floating(kind) else 2)
        for kind in (kind.value_type if is_vector(kind) else kind for kind in kinds)
    ]
    return np.dtype(np.float32 if max(widths, default=0) <= 32 else np.float64)


def _numbers(values: pa.Array, dtype: np.dtype) -> np.ndarray:
    """Arrow's numbers in `dtype`, with NaN for null."""
    if values.type != (kind := pa.from_numpy_dtype(dtype)):
        values = values.cast(kind, safe=False)
    # Arrow's own conversion would import pandas, which takes longer than a small fit.
    if not len(values):
        return np.empty(0, dtype)
    valid, data = values.buffers()
    numbers = np.frombuffer(data, dtype, len(values), values.offset * dtype.itemsize)
    if not values.null_count:
        return numbers
    bits = np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")
    return np.where(bits[values.offset : values.offset + len(values)], numbers, np.nan)


def _vectors(values: pa.Array, width: int, dtype: np.dtype) -> np.ndarray:
    """A column of lists as rows. A null list is a row of NaN."""
    rows = _numbers(values.flatten(), dtype).reshape(-1, width)
    if not values.null_count:
        return rows
    whole = np.full((len(values), width), np.nan, dtype)
    whole[_numbers(values.is_valid(), dtype) > 0] = rows
    return whole


class Layout(NamedTuple):
    """How some columns of a table make a matrix."""

    columns: Sequence[str]
    widths: Sequence[int]
    dtype: np.dtype

    @property
    def piece_rows(self) -> int:
        return rows_per_piece(sum(self.widths), self.dtype.itemsize)

    @property
    def batch_rows(self) -> int:
        """Rows to decode at once: few enough for the CPU's cache, but each column has a fixed cost."""
        return min(max(self.piece_rows // 8, 64 * len(self.columns)), self.piece_rows)

    def matrix(self, table: pa.Table) -> np.ndarray:
        first = table.column(self.columns[0])
        if len(self.columns) == 1 and is_vector(first.type) and first.num_chunks == 1:
            return _vectors(first.chunk(0), self.widths[0], self.dtype)
        return self.fill(self.room(table.num_rows), table)

    def room(self, n_rows: int) -> np.ndarray:
        """An array to `fill`, which lies in memory as most of the table does."""
        order: Any = "C" if max(self.widths) > len(self.widths) else "F"
        return np.empty((n_rows, sum(self.widths)), self.dtype, order)

    def fill(self, rows: np.ndarray, table: pa.Table) -> np.ndarray:
        column = 0
        for name, width in zip(self.columns, self.widths, strict=True):
            row = 0
            for chunk in table.column(name).chunks:
                rows[row : row + len(chunk), column : column + width] = (
                    _vectors(chunk, width, self.dtype)
                    if is_vector(chunk.type)
                    else _numbers(chunk, self.dtype)[:, None]
                )
                row += len(chunk)
            column += width
        return rows


class Stream:
    """The rows of a fragment, decoded as they are asked for. Slices are cheapest in rising order."""

    def __init__(self, fragment: Fragment, layout: Layout) -> None:
        self.fragment, self.layout = fragment, layout
        self.shape = (fragment.n_rows, sum(layout.widths))
        self.size = self.shape[0] * self.shape[1]
        self._cursor = threading.local()

    def __reduce__(self) -> Any:
        return Stream, (self.fragment, self.layout)

    @property
    def batch_rows(self) -> int:
        return self.layout.batch_rows

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        layout = self.layout
        # The cursor is put back only after a success, so that a retry starts afresh.
        tables, table, first = vars(self._cursor).pop("place", (None, None, np.inf))
        if start < first:
            tables, first = self.fragment.stream(layout.columns, layout.batch_rows), 0
            table = pa.table({})
        result = layout.room(max(stop - start, 0))
        row = start
        while row < stop:
            while first + table.num_rows <= row:
                first, table = first + table.num_rows, next(tables)
            part = table.slice(row - first, stop - row)
            layout.fill(result[row - start :], part)
            row += part.num_rows
        if stop < len(self):
            self._cursor.place = tables, table, first
        return result


def _matrix(fragment: Fragment, layout: Layout) -> np.ndarray | Stream:
    if fragment.n_rows > layout.piece_rows * (2 if fragment.is_remote else 1):
        return Stream(fragment, layout)
    return _whole_matrix(fragment, layout)


def _whole_matrix(fragment: Fragment, layout: Layout) -> np.ndarray:
    return layout.matrix(fragment.read(layout.columns))


def _frame(fragment: Fragment, kinds: dict[str, pa.DataType], names: Sequence[Any]) -> Any:
    table = fragment.read(list(kinds))
    columns = [
        table.column(name).cast(kind) if pa.types.is_boolean(kind) else table.column(name)
        for name, kind in kinds.items()
    ]
    return pa.table(columns, list(kinds)).to_pandas().set_axis(names, axis=1)


def _ids(fragment: Fragment, column: str, kind: pa.DataType) -> pa.ChunkedArray:
    return fragment.read([column]).column(column).cast(kind)


def _weights(fragment: Fragment, column: str) -> np.ndarray:
    return _whole_matrix(fragment, Layout([column], [1], np.dtype(np.float64)))[:, 0]


class Table(NamedTuple):
    """The chosen columns of some fragments, under the names that those store them by."""

    fragments: Sequence[Fragment]
    choice: Choice
    kinds: dict[str, pa.DataType]
    widths: Sequence[int]  # of each feature: 1, or the length of its vectors
    in_memory: bool = False

    def blocks(self, names: Sequence[Any], numeric: bool) -> Blocks:
        """One piece for each fragment. `names` has an entry for each feature of the result."""
        choice = self.choice
        readers: dict[str, Any] = {}
        if numeric:
            dtype = float_for([self.kinds[name] for name in choice.features])
            layout = Layout(choice.features, self.widths, dtype)
            readers["rows"] = partial(_whole_matrix if self.in_memory else _matrix, layout=layout)
        else:
            dtype = np.dtype(object)
            kinds = {name: self.kinds[name] for name in choice.features}
            readers["rows"] = partial(_frame, kinds=kinds, names=names)
        if choice.weight is not None:
            readers["weights"] = partial(_weights, column=choice.weight)
        if choice.id is not None:
            readers["id"] = partial(_ids, column=choice.id, kind=self.kinds[choice.id])

        token, numbers = uuid.uuid4().hex, range(len(self.fragments))
        keys = {role: [(f"dkmeans-read-{role}-{token}", i) for i in numbers] for role in readers}
        graph: dict[Any, Any] = {}
        for role, reader in readers.items():
            for key, fragment in zip(keys[role], self.fragments, strict=True):
                graph[key] = (
                    DataNode(key, reader(fragment))
                    if self.in_memory
                    else Task(key, partial(reader, fragment))
                )
        return Blocks(
            graph,
            keys.pop("rows"),
            [fragment.n_rows for fragment in self.fragments],
            len(names),
            dtype,
            Recipe(np.asarray, names) if numeric else Recipe(names=names),
            extras=keys,
            left_out=choice.left_out,
        )
