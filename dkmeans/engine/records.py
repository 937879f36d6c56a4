"""Summaries as files, and requests as digests. Nothing is ever unpickled.

Saved models are records too, so the kinds that docs/models.md lists must stay readable.
"""

from __future__ import annotations

import hashlib
import json
import pickle
import sys
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from dkmeans.engine.rows import is_sparse


def write_record(file: IO[bytes], value: Any) -> None:
    """Write an .npz file: numbered arrays, and a JSON `tree` that says how they fit together."""
    arrays: list[np.ndarray] = []
    tree = json.dumps(_encode(value, arrays))
    np.savez(file, *arrays, tree=np.frombuffer(tree.encode(), np.uint8))


def read_record(file: IO[bytes]) -> Any:
    """The value that `write_record` wrote. Raises ValueError if its types are not today's."""
    with np.load(file, allow_pickle=False) as arrays:
        return _decode(json.loads(arrays["tree"].tobytes()), arrays)


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """A JSON scalar, or a list that starts with the name of a kind."""

    def each(values: Any) -> list[Any]:
        return [_encode(item, arrays) for item in values]

    def stored(array: Any) -> int:
        arrays.append(np.asarray(array))
        return len(arrays) - 1

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype == object:
        return ["objects", value.shape, each(value.flat)]
    if isinstance(value, np.ndarray | np.generic):
        return ["array" if isinstance(value, np.ndarray) else "scalar", stored(value)]
    if kind in (tuple, list):
        return [kind.__name__, each(value)]
    if kind is dict:
        return ["dict", each(value), each(value.values())]
    if _is_summary_type(kind):
        return ["summary", kind.__module__, kind.__name__, value._fields, each(value)]
    if is_sparse(value):
        rows = value.tocsr()
        return ["csr", rows.shape, each([rows.data, rows.indices, rows.indptr])]

    import pandas as pd

    if kind is pd.DataFrame:
        columns = [value.index, *(column for _, column in value.items())]
        plain = [c.to_numpy() if isinstance(c.dtype, np.dtype) else c.array for c in columns]
        return ["frame", each(value.columns), each(plain)]
    if kind is pd.Series:
        return ["series", *each([value.name, value.to_frame(0)])]
    if kind is pd.Categorical:
        return ["categorical", *each([value.codes, value.categories.to_series(), value.ordered])]
    if value is pd.NA or value is pd.NaT:
        return ["missing", "NA" if value is pd.NA else "NaT"]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return ["column", stored(_to_arrow(pd.DataFrame({"values": value})))]
    # Dates, decimals, bytes and whatever else a table's cell may hold.
    return ["cell", stored(_to_arrow(pd.DataFrame({"values": [value]})))]


def _decode(node: Any, arrays: Any) -> Any:
    def each(nodes: list[Any]) -> list[Any]:
        return [_decode(item, arrays) for item in nodes]

    match node:
        case None | bool() | int() | float() | str():
            return node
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
        case ["dict", keys, items]:
            return dict(zip(each(keys), each(items), strict=True))
        case ["summary", module, name, fields, items]:
            kind: Any = getattr(sys.modules.get(module), name, None)  # A file can import nothing.
            if not _is_summary_type(kind) or list(kind._fields) != fields:
                raise ValueError(f"{module}.{name} is not a summary with the fields {fields}.")
            return kind(*each(items))
        case ["csr", shape, items]:
            from scipy.sparse import csr_array

            return csr_array(tuple(each(items)), shape=tuple(shape))

    import pandas as pd

    match node:
        case ["frame", names, items]:
            index, *columns = (pd.Series(values, dtype=values.dtype) for values in each(items))
            frame = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(index)))
            return frame.set_axis(pd.Index(index)).set_axis(each(names), axis=1)
        case ["series", name, frame]:
            series = _decode(frame, arrays)[0]
            series.name = _decode(name, arrays)
            return series
        case ["categorical", *items]:
            codes, categories, ordered = each(items)
            return pd.Categorical.from_codes(codes, pd.Index(categories), ordered)
        case ["missing", name]:
            return pd.NA if name == "NA" else pd.NaT
        case ["column", number]:
            return _from_arrow(arrays[f"arr_{number}"]).array
        case ["cell", number]:
            return _from_arrow(arrays[f"arr_{number}"]).iloc[0]
    raise ValueError(f"Unknown kind of value: {str(node)[:50]}.")


def _is_summary_type(kind: Any) -> bool:
    return (
        isinstance(kind, type)
        and issubclass(kind, tuple)
        and hasattr(kind, "_fields")
        and kind.__module__.startswith("dkmeans.")
    )


def _to_arrow(frame: Any) -> np.ndarray:
    import pyarrow as pa

    return np.frombuffer(pa.ipc.serialize_pandas(frame, nthreads=1), np.uint8)


def _from_arrow(data: np.ndarray) -> Any:
    import pyarrow as pa

    return pa.ipc.deserialize_pandas(pa.py_buffer(data))["values"]


def digest(value: Any) -> str:
    """A hash of a value's contents, the same in every process. Functions count by their names."""
    found = hashlib.sha256()
    hasher = _Hasher(SimpleNamespace(write=found.update), protocol=4)
    hasher.fast = True  # Otherwise the bytes depend on which equal objects are the same object.
    hasher.dump(value)
    return found.hexdigest()[:32]


class _Hasher(pickle.Pickler):
    """Walks a value as pickle would, but ignores how arrays and tables lie in memory."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype == object:
                return value.shape, value.tolist()
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return value.shape, value.dtype.str, hashlib.sha256(content.data).digest()
        if type(value).__module__.startswith(("pandas", "scipy.sparse")) and hasattr(
            value, "shape"
        ):
            if is_sparse(value):
                rows = value.tocsr()
                return rows.shape, rows.data, rows.indices.astype(np.int64), rows.indptr.tolist()
            return np.asarray(value, object), [
                np.asarray(a, object) for a in getattr(value, "axes", ())
            ]
        return None
