"""A saved model's parameters, column names and categories, as values that every release can read.

Numbers, text, NumPy arrays, lists and tuples stay as they are. Anything else becomes a dict with a
`type`. These dicts are part of the file format in docs/models.md.
"""

import math
import os
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class UnknownName(Exception):
    """A saved model names something that this release does not have."""


class _Form(NamedTuple):
    """How values of one type are taken apart and put together."""

    kind: type
    parts: Callable[[Any], list[Any]]
    whole: Callable[..., Any]


_BIT_GENERATORS = {
    "MT19937": np.random.MT19937,
    "PCG64": np.random.PCG64,
    "PCG64DXSM": np.random.PCG64DXSM,
    "Philox": np.random.Philox,
    "SFC64": np.random.SFC64,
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


def _table(value: Any) -> list[Any]:
    return [value.to_numpy(), *value.axes]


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
    "Index": _Form(pd.Index, lambda index: [index.to_numpy()], pd.Index),
    "Series": _Form(pd.Series, _table, pd.Series),
    "DataFrame": _Form(pd.DataFrame, _table, pd.DataFrame),
    "RandomState": _Form(
        np.random.RandomState, lambda rng: _state(rng.get_state(legacy=False)), _random_state
    ),
    "Generator": _Form(
        np.random.Generator, lambda rng: _state(rng.bit_generator.state), _generator
    ),
}


def plain(value: Any) -> Any:
    """`value` in the form that is saved. Raises TypeError if it has none."""
    kind = type(value)
    if value is None or value is pd.NA or value is pd.NaT or kind in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, np.ndarray | np.generic):
        if not value.dtype.hasobject:
            return value
        if isinstance(value, np.ndarray):
            return _each_cell(plain, value)
    if isinstance(value, Enum) and isinstance(value, str | int):
        return plain(value.value)  # As a column's name, it equals its value.
    for name, form in _FORMS.items():
        if isinstance(value, form.kind):
            return {"type": name, "parts": plain(form.parts(value))}
    if hasattr(kind, "__array__") and not isinstance(value, np.generic):
        return plain(np.asarray(value))  # Such as lazy starting centres: their values, as in a fit.
    raise TypeError(f"a file cannot hold a {kind.__name__}")


def restored(value: Any) -> Any:
    """The value that `plain` was given."""
    if isinstance(value, list | tuple):
        return type(value)(map(restored, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _each_cell(restored, value)
    if isinstance(value, dict):
        return named(_FORMS, value["type"]).whole(*restored(value["parts"]))
    if type(value) is float and math.isnan(value):
        return np.nan  # As a column's name, NaN matches only the same object.
    return value


def _each_cell(function: Callable[[Any], Any], array: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, array.flat), object, array.size).reshape(array.shape)
