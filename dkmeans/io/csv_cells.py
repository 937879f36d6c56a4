"""Values as text, for outputs that have no other type for them, and safe in a spreadsheet."""

import json

import pyarrow as pa
import pyarrow.compute as pc

from dkmeans.inputs.tables.numbers import is_number

#: A spreadsheet runs a cell that starts so, though not a number or a lone sign.
_FORMULA, _HARMLESS = r"^(\s*[-=+@]|[\t\r])", r"^ *[-+]([\d.,]+([eE][-+]?\d+)?%?)? *$"


def as_text(name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Lists and records become JSON, which for a vector is how a CSV input has it."""
    if values.type == pa.uuid():
        spelt = [None if value is None else str(value) for value in values.to_pylist()]
        return pa.chunked_array([spelt], pa.large_string())
    kind = getattr(values.type, "storage_type", values.type)
    try:
        if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and is_number(
            kind.value_type
        ):
            lists = values.cast(kind).cast(pa.large_list(pa.large_string()))
            comma, first, last, nothing = pa.array([",", "[", "]", ""], pa.large_string())
            joined = pc.binary_join(lists, comma)
            if joined.null_count == lists.null_count:  # Or a list has a null.
                return pc.binary_join_element_wise(first, joined, last, nothing)
        if not pa.types.is_nested(kind):
            return values.cast(pa.large_string())
    except pa.ArrowException:
        raise ValueError(
            f"Column {name!r} holds {values.type} values, which are not text. Write to .parquet."
        ) from None
    spelt = [
        None if value is None else json.dumps(value, ensure_ascii=False, default=str)
        for value in values.to_pylist()
    ]
    return pa.chunked_array([spelt], pa.large_string())


def without_formulas(text: pa.ChunkedArray) -> tuple[pa.ChunkedArray, int]:
    """Put an apostrophe before each cell that a spreadsheet would run, and count those."""
    runs = pc.match_substring_regex(text, _FORMULA)
    if pc.any(runs).as_py():
        runs = pc.and_not(runs, pc.match_substring_regex(text, _HARMLESS))
    if count := pc.sum(runs, min_count=0).as_py():
        text = pc.if_else(runs, pc.utf8_replace_slice(text, 0, 0, "'"), text)
    return text, count
