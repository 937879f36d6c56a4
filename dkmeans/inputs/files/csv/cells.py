"""Split a CSV file into batches of cells, as text."""

import io
from collections.abc import Generator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dkmeans.inputs.files.csv.layout import CsvLayout, not_text, open_text, squeezed
from dkmeans.inputs.files.paths import File, reading

#: Text is parsed this much at a time, so no row may be longer.
BATCH_BYTES = 2**21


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


def split_cells(
    file: File, layout: CsvLayout, encoding: str
) -> Generator[pa.RecordBatch, None, None]:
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
