"""pandas and Dask frames as `Blocks`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from dkmeans.engine.blocks import Blocks, find_columns
from dkmeans.inputs.arrays import check_matrix
from dkmeans.inputs.columns import check_unique, choose
from dkmeans.inputs.options import Options, Request
from dkmeans.inputs.sources import Source


def open_object(frame: Any, options: Options) -> Blocks:
    request = options.table
    frame = frame.to_pandas() if hasattr(type(frame), "to_pandas") else frame
    if request.whole:
        return from_frame(frame, request.columns, request.numeric)
    return Source.described(from_request(frame, request), id_names=request.id)


def from_frame(frame: Any, columns: Sequence[Any] | None, numeric: bool) -> Blocks:
    """Describe a pandas or Dask frame, or some of its columns."""
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise ValueError(
            f"The columns {list(repeated)} appear twice. Give each column its own name."
        )
    # A frame made from an array has only the numbers 0, 1, ... which are places, not names.
    numbers = list(range(len(frame.columns)))
    if set(frame.columns) == set(numbers) and (columns is None or set(columns) <= set(numbers)):
        order = numbers if columns is None else list(columns)
        frame = frame if list(frame.columns) == order else frame[order]
    named = list(frame.columns) != numbers
    if named and columns is not None and list(columns) != list(frame.columns):
        find_columns(columns, list(frame.columns))
        frame = frame[list(columns)]
    return _as_features(_partitions(frame), frame.dtypes, numeric, named)


def _partitions(frame: Any) -> Blocks:
    if isinstance(frame, pd.DataFrame):
        return replace(Blocks.of(frame), index=frame.index)
    from dkmeans.engine.internals import joint_graph

    graph, (keys,) = joint_graph([frame])
    return Blocks(graph, keys, None, len(frame.columns), np.dtype(object), frame=frame)


def _as_features(blocks: Blocks, dtypes: pd.Series, numeric: bool, named: bool) -> Blocks:
    blocks = blocks.renamed(list(dtypes.index) if named else None)
    if not numeric:
        return blocks
    dtype = common_dtype(dtypes)
    check_matrix((0, len(dtypes)), dtype)
    return blocks.decoded(partial(_values, dtype), dtype)


def from_request(frame: Any, request: Request) -> Blocks:
    """A frame as `read` takes it: like a file, with an id, a weight and columns left out."""
    import pyarrow as pa

    from dkmeans.inputs.written_numbers import refuse_stray_value

    check_unique(list(frame.columns), "The frame")
    if frame.index.name in request.id and frame.index.name not in frame:
        frame = frame.assign(**{frame.index.name: frame.index})

    def usable(names: list[Any]) -> list[Any]:
        if not request.numeric:
            return names
        for name in names if isinstance(frame, pd.DataFrame) else ():
            if pd.api.types.is_string_dtype(frame[name].dtype):
                parts = (frame[name].iloc[row : row + 2**14] for row in range(0, len(frame), 2**14))
                batches = (pa.array(part.astype("string")) for part in parts)
                refuse_stray_value(name, [("The frame", batches)])
        return [name for name in names if frame[name].dtype.kind in "biuf"]

    choice = choose(list(frame.columns), request, usable, "The frame")
    features, numbers = choice.features, list(range(len(choice.features)))
    named = request.columns is not None or set(features) != set(numbers)
    features = features if named else numbers
    # One read of each partition serves the features, the id and the weight.
    blocks = _partitions(frame[choice.used]).renamed(choice.used).select(features)
    blocks = _as_features(blocks, frame.dtypes[features], request.numeric, named)
    if choice.weight is not None:
        common_dtype(frame.dtypes[[choice.weight]])
        blocks = blocks.with_column("weights", itemgetter(choice.weight))
    if choice.id:
        blocks = blocks.with_column("id", itemgetter(choice.id[0]))
    return replace(blocks, left_out=choice.left_out)


def common_dtype(dtypes: pd.Series) -> np.dtype:
    """A dtype for all columns together, with room for NaN if any of them can be missing."""
    if text := [str(name) for name, dtype in dtypes.items() if dtype.kind not in "biuf"]:
        raise ValueError(
            f"The columns {text} hold text or other values that are not numbers. "
            "Drop or encode them, or select the numeric columns."
        )
    plain = [
        getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in set(dtypes)
    ]
    nullable = any(not isinstance(dtype, np.dtype) for dtype in dtypes)
    return np.result_type(*plain, np.float32 if nullable else bool)


def _values(dtype: np.dtype, frame: pd.DataFrame) -> np.ndarray:
    # A partition may not have the types that its frame declares: whole numbers, then a decimal.
    dtypes = frame.dtypes
    own = set(dtypes.tolist())
    if all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in own):
        return frame.to_numpy(np.result_type(dtype, *own))
    return frame.to_numpy(np.result_type(dtype, common_dtype(dtypes)), na_value=np.nan)
