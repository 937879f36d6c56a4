"""Columns that are kept from a text table. They stay as written, and know which hold numbers.

So a CSV output has the very same cells, and every other use gets numbers.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

#: The key of a schema's metadata that has the type of each such column.
_KEY = b"dkmeans.written"


def patterns(mark: str) -> dict[str, str]:
    """What each type holds without loss, narrowest first. "007" and "1,000.5" are none of them."""
    return {
        "bool": "(?i)^(true|false)$",
        "int64": r"^(0|-?[1-9]\d{0,17}|-?[1-8]\d{18})$",
        "float64": rf"^-?(0|[1-9]\d{{0,14}})([{mark}]\d+)?([eE][+-]?\d+)?$",
    }


def are_short_integers(text: pa.ChunkedArray) -> bool:
    """The usual case of `patterns`, found sooner: they fit 32 bits, and print as they were written."""
    import pyarrow.compute as pc

    with suppress(pa.ArrowInvalid):
        text[:1].cast(pa.int32())  # A failure is slow on many cells.
        return bool(pc.all(pc.equal(text.cast(pa.int32()).cast(text.type), text)).as_py())
    return False


def metadata(kinds: Mapping[str, str]) -> dict[bytes, str]:
    return {_KEY: json.dumps(kinds)}


def metadata_of(schema: pa.Schema) -> dict[bytes, bytes] | None:
    return {_KEY: schema.metadata[_KEY]} if _KEY in (schema.metadata or ()) else None


def typed(table: pa.Table) -> pa.Table:
    """The table with numbers in place of their text. Any other word there is a missing value."""
    if not (found := metadata_of(table.schema)):
        return table
    import pyarrow.compute as pc

    kinds, columns = json.loads(found[_KEY]), table.columns
    for place, name in enumerate(table.column_names):
        if kind := kinds.get(name):
            text = pc.replace_substring(columns[place], ",", ".")
            filled = pc.match_substring_regex(text, patterns(".")[kind])
            columns[place] = pc.if_else(filled, text, pa.nulls(1, text.type)[0]).cast(kind)
    return pa.table(columns, table.column_names)
