"""Saved models and checkpointed summaries as files, in the format of docs/models.md.

Nothing is ever unpickled. Whatever the format lists must stay readable.
"""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import IO, Any, NamedTuple
from uuid import UUID

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, sparray, spmatrix


class UnknownName(ValueError):
    """A file names something that this release does not have."""


class _Form(NamedTuple):
    """How values of one type are taken apart and put together."""

    kind: type | tuple[type, ...]
    parts: Callable[[Any], list[Any]]
    whole: Callable[..., Any]


_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def named(table: dict[str, Any], name: str) -> Any:
    """A file can name only what a table lists."""
    if name not in table:
        raise UnknownName(f"the type {name!r}")
    return table[name]


def _state(state: Any) -> list[Any]:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise TypeError(f"a file cannot hold a {state['bit_generator']}")
    return [state]


def _generator(state: Any) -> np.random.Generator:
    bits = named(_BIT_GENERATORS, state["bit_generator"])()
    bits.state = state
    return np.random.Generator(bits)


def _random_state(state: Any) -> np.random.RandomState:
    legacy = np.random.RandomState(named(_BIT_GENERATORS, state["bit_generator"])())
    legacy.set_state(state)
    return legacy


def _iso(value: Any) -> list[Any]:
    return [value.isoformat()]


def _columns(table: pd.DataFrame) -> list[Any]:
    return [[column.array for _, column in table.items()], *table.axes]


def _table(columns: list[Any], index: pd.Index, names: pd.Index) -> pd.DataFrame:
    typed = {place: pd.Series(values, dtype=values.dtype) for place, values in enumerate(columns)}
    return pd.DataFrame(typed, pd.RangeIndex(len(index))).set_axis(index).set_axis(names, axis=1)


def _stored_values(rows: Any) -> list[Any]:
    rows = rows.tocsr()
    return [(rows.data, rows.indices, rows.indptr), rows.shape]


#: The first that fits is used, so a subclass comes before its base.
_FORMS = {
    "bytes": _Form(bytes, lambda value: [value.hex()], bytes.fromhex),
    "Decimal": _Form(Decimal, lambda value: [str(value)], Decimal),
    "Timestamp": _Form(pd.Timestamp, _iso, pd.Timestamp),
    "datetime": _Form(datetime, _iso, datetime.fromisoformat),
    "date": _Form(date, _iso, date.fromisoformat),
    "time": _Form(time, _iso, time.fromisoformat),
    "Timedelta": _Form(pd.Timedelta, lambda span: [span.to_timedelta64()], pd.Timedelta),
    "timedelta": _Form(timedelta, lambda t: [t.days, t.seconds, t.microseconds], timedelta),
    "Period": _Form(
        pd.Period,
        lambda period: [period.ordinal, period.freqstr],
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "Interval": _Form(pd.Interval, lambda span: [span.left, span.right, span.closed], pd.Interval),
    "range": _Form(range, lambda span: [span.start, span.stop, span.step], range),
    "dict": _Form(dict, lambda value: [list(value.items())], dict),
    "Path": _Form(os.PathLike, lambda path: [os.fsdecode(path)], Path),
    "UUID": _Form(UUID, lambda value: [str(value)], UUID),
    "Index": _Form(pd.Index, lambda index: [index.to_numpy()], pd.Index),
    "Series": _Form(pd.Series, lambda series: [series.to_numpy(), series.index], pd.Series),
    "Table": _Form(pd.DataFrame, _columns, _table),
    "DataFrame": _Form((), list, pd.DataFrame),  # Read for 0.1.0; no longer written.
    "Categorical": _Form(
        pd.Categorical,
        lambda column: [column.codes, column.categories.to_numpy(object), column.ordered],
        lambda codes, values, ordered: pd.Categorical.from_codes(
            codes, pd.Index(values, object), ordered
        ),
    ),
    "csr_array": _Form((sparray, spmatrix), _stored_values, csr_array),
    "RandomState": _Form(
        np.random.RandomState, lambda rng: _state(rng.get_state(legacy=False)), _random_state
    ),
    "Generator": _Form(
        np.random.Generator, lambda rng: _state(rng.bit_generator.state), _generator
    ),
}


class Fields(dict[str, Any]):
    """Named values that make up a file's own structure, as opposed to a user's dict."""

    def __init__(self, values: Mapping[str, Any], owner: str | None = None) -> None:
        super().__init__(values)
        self.owner = owner  # for the error if a value cannot be saved


def dump(value: Any, file: IO[bytes]) -> None:
    """Write an .npz file: numbered arrays, and a JSON `tree` that says how they fit together."""
    arrays: list[np.ndarray] = []
    tree = json.dumps(_encode(value, arrays))
    np.savez(file, *arrays, tree=np.frombuffer(tree.encode(), np.uint8))


def restore(file: IO[bytes]) -> Any:
    """The value that `dump` wrote. Raises ValueError if its types are not today's."""
    with np.load(file, allow_pickle=False) as arrays:
        return _decode(json.loads(arrays["tree"].tobytes()), arrays)


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """A JSON scalar, or a list that starts with the name of a kind."""

    def each(values: Iterable[Any]) -> list[Any]:
        return [_encode(item, arrays) for item in values]

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if value is pd.NA or value is pd.NaT:
        return ["missing", "NA" if value is pd.NA else "NaT"]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return ["objects", value.shape, each(value.flat)]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        arrays.append(np.asarray(value))
        return ["array" if isinstance(value, np.ndarray) else "scalar", len(arrays) - 1]
    if _is_summary_type(kind):
        return ["summary", kind.__module__, kind.__name__, value._fields, each(value)]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", each(value)]
    if isinstance(value, Fields):
        items = []
        for name, item in value.items():
            try:
                items.append(_encode(item, arrays))
            except TypeError as error:
                if value.owner is None:
                    raise
                raise TypeError(
                    f"Cannot save {name} of {value.owner}: {error}. Use numbers, text, dates or "
                    "arrays of them in its place."
                ) from None
        return ["dict", list(value), items]
    if isinstance(value, Enum) and isinstance(value, str | int):
        return _encode(value.value, arrays)  # As a column's name, it equals its value.
    for name, form in _FORMS.items():
        if isinstance(value, form.kind):
            return ["dict", ["type", "parts"], each([name, form.parts(value)])]
    if hasattr(kind, "__array__") and not isinstance(value, np.ndarray | np.generic):
        return _encode(np.asarray(value), arrays)  # Such as lazy starting centres, or a column.
    raise TypeError(f"a file cannot hold a {kind.__name__}")


def _decode(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    def each(nodes: list[Any]) -> list[Any]:
        return [_decode(item, arrays) for item in nodes]

    match node:
        case float() if math.isnan(node):
            return np.nan  # As a column's name, NaN matches only the same object.
        case None | bool() | int() | float() | str():
            return node
        case ["missing", name]:
            return pd.NA if name == "NA" else pd.NaT
        case ["array", number]:
            return arrays[f"arr_{number}"]
        case ["scalar", number]:
            return arrays[f"arr_{number}"][()]
        case ["objects", shape, items]:
            return np.fromiter(each(items), object, len(items)).reshape(shape)
        case ["tuple", items]:
            return tuple(each(items))
        case ["list", items]:
            return each(items)
        case ["dict", ["type", "parts"], [name, parts]]:
            return named(_FORMS, name).whole(*_decode(parts, arrays))
        case ["dict", keys, items]:
            return dict(zip(each(keys), each(items), strict=True))
        case ["summary", module, name, fields, items]:
            kind: Any = getattr(sys.modules.get(module), name, None)  # A file can import nothing.
            if not _is_summary_type(kind) or list(kind._fields) != fields:
                raise ValueError(f"{module}.{name} is not a summary with the fields {fields}.")
            return kind(*each(items))
    raise ValueError(f"Unknown kind of value: {str(node)[:50]}.")


def _is_summary_type(kind: Any) -> bool:
    return (
        isinstance(kind, type)
        and issubclass(kind, tuple)
        and hasattr(kind, "_fields")
        and kind.__module__.startswith("dkmeans.")
    )
