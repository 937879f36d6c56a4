"""pandas and Dask frames as `Blocks`, and per-row results on their index."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from dask.task_spec import DataNode, Task, TaskRef

from dkmeans.engine.block import PIECE_SPAN
from dkmeans.engine.blocks import Blocks, Recipe, find_columns
from dkmeans.engine.outputs import RowFunction, row_array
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
    dtype = common_dtype(frame.dtypes) if numeric else np.dtype(object)
    recipe = Recipe(names=list(frame.columns) if named else None)
    if numeric:
        check_matrix((0, len(frame.columns)), dtype)
        recipe = replace(recipe, decode=partial(_values, dtype))
    if isinstance(frame, pd.DataFrame):
        return replace(
            Blocks.of(frame), dtype=dtype, recipe=recipe, present=partial(_on_index, frame.index)
        )
    optimized = frame.optimize(fuse=False)
    graph, keys = dict(optimized.__dask_graph__()), optimized.__dask_keys__()
    return Blocks(
        graph, keys, None, len(frame.columns), dtype, recipe, present=partial(_on_partitions, frame)
    )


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
    blocks = from_frame(frame[choice.features], None, request.numeric)
    if blocks.names is None and request.columns is not None:
        blocks = replace(blocks, recipe=replace(blocks.recipe, names=choice.features))
    if choice.weight is not None:
        common_dtype(frame.dtypes[[choice.weight]])
    roles = {"id": next(iter(choice.id), None), "weights": choice.weight}
    roles = {role: name for role, name in roles.items() if name is not None}
    if not roles:
        return replace(blocks, left_out=choice.left_out)

    # One read of each partition serves the features, the id and the weight.
    whole = from_frame(frame[choice.used], None, numeric=False)
    token, graph, keys = uuid.uuid4().hex, dict(whole.graph), {}
    for role, name in {"rows": choice.features, **roles}.items():
        keys[role] = [(f"dkmeans-{role}-{token}", number) for number in range(len(whole.keys))]
        for key, source in zip(keys[role], whole.keys, strict=True):
            pick = itemgetter(name)
            graph[key] = (
                DataNode(key, pick(frame)) if whole.in_memory else Task(key, pick, TaskRef(source))
            )
    return replace(
        blocks, graph=graph, keys=keys.pop("rows"), extras=keys, left_out=choice.left_out
    )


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


def _labelled(
    values: np.ndarray, index: pd.Index, function: RowFunction
) -> pd.Series | pd.DataFrame:
    if isinstance(function.name, str):
        return pd.Series(values, index, name=function.name, copy=False)
    return pd.DataFrame(values, index, list(function.name), copy=False)


def _on_index(index: pd.Index, blocks: Blocks, function: RowFunction) -> pd.Series | pd.DataFrame:
    return _labelled(row_array(blocks, function), index, function)


class _OnPartition:
    """A class rather than arguments, which Dask would search for collections and keys."""

    def __init__(self, recipe: Recipe, function: RowFunction) -> None:
        self.recipe, self.function = recipe, function

    def __call__(
        self, partition: pd.DataFrame, partition_info: Any = None
    ) -> pd.Series | pd.DataFrame:
        start = PIECE_SPAN * (partition_info["number"] + 1)
        return _labelled(
            self.function.on_piece(self.recipe, partition, start), partition.index, self.function
        )


def _on_partitions(frame: Any, blocks: Blocks, function: RowFunction) -> Any:
    # Built on the user's own frame, so that assigning the result to it needs no shuffle.
    meta = _labelled(function.blank(0), frame._meta.index, function)
    return frame.map_partitions(
        _OnPartition(blocks.recipe, function), meta=meta, enforce_metadata=False
    )
