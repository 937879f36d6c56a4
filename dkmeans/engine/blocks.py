"""The description of an input: a task graph with one key for each piece of rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, count
from typing import Any

import numpy as np
from dask.task_spec import DataNode
from dask.typing import Key

from dkmeans.engine.block import PIECE_SPAN, Block, checked, checked_weights
from dkmeans.engine.rows import Rows

_names = count()


def _as_is(piece: Any) -> Rows:
    return piece


def no_columns(piece: Any) -> np.ndarray:
    """Decodes nothing, for a pass that needs only the count of the rows, or their extras."""
    return np.empty((piece.shape[0], 0))


def _pick_columns(decode: Callable[[Any], Rows], columns: list[int], piece: Any) -> Rows:
    rows = decode(piece)
    return rows.iloc[:, columns] if hasattr(rows, "iloc") else rows[:, columns]


def _checked_on_failure(function: Callable[[Block], Any], names: Any, block: Block) -> Any:
    try:
        return function(block)
    except ValueError as error:
        failure = error
    checked(block, names, skip=False)
    raise failure


@dataclass(frozen=True)
class Recipe:
    """How a piece of the input becomes a `Block`. Small, since it travels with every pass."""

    decode: Callable[[Any], Rows] = _as_is
    names: Sequence[Any] | None = None  # of the columns
    skip_missing: bool = False
    steps: tuple[Callable[[Block], Block], ...] = ()  # applied to checked rows; may drop some
    fewest_values: int | None = None  # smaller blocks are joined; `plan.py` has the default
    check: Callable[[Block, Sequence[Any] | None, bool], Block] = checked

    def make(self, piece: Any, start: int, extras: Mapping[str, Any], check: bool = True) -> Block:
        X = self.decode(piece)
        if isinstance(X, np.ma.MaskedArray):
            X = np.ma.filled(X.astype(np.result_type(X.dtype, np.float32)), np.nan)
        extras = dict(extras)
        for name, values in extras.items():
            if len(values) != X.shape[0]:
                raise ValueError(
                    f"A block of X has {X.shape[0]} rows but {len(values)} {name}. "
                    "Give one value for each row, in the same partitions or with known chunk sizes."
                )
            extras[name] = np.asarray(values, np.float64 if name == "weights" else None)
        block = Block(X, start, extras)
        if check:
            block = self.check(block, self.names, self.skip_missing)
        for step in self.steps:
            block = step(block)
        return block


@dataclass(frozen=True, repr=False)
class Blocks:
    """Any input, as pieces of rows that can be read again and again. Nothing is read until a pass."""

    graph: Mapping[Key, Any]
    keys: Sequence[Key]  # one per piece, in row order
    lengths: Sequence[int] | None  # rows in each piece, where known
    n_features: int
    dtype: np.dtype
    recipe: Recipe = Recipe()
    in_memory: bool = False
    sparse: bool = False
    #: For each name in `Block.extras`, one key of `graph` per piece.
    extras: Mapping[str, Sequence[Key]] = field(default_factory=dict)
    #: Makes per-row results in the input's own kind, where that is not an array. See `outputs.py`.
    present: Callable[[Blocks, Any], Any] | None = None
    #: For files: raises a clear error if the process that calls it cannot see them.
    probe: Callable[[], None] | None = None
    #: For tables: the columns that are not among the features.
    left_out: Sequence[Any] = ()

    @classmethod
    def of(cls, rows: Rows, weights: np.ndarray | None = None) -> Blocks:
        """Rows that are in memory, such as a sample."""
        name = f"dkmeans-rows-{next(_names)}"
        values = {name: rows} if weights is None else {name: rows, f"{name}-weights": weights}
        return cls(
            {key: DataNode(key, value) for key, value in values.items()},
            [name],
            [rows.shape[0]],
            rows.shape[1],
            np.dtype(object) if hasattr(rows, "iloc") else rows.dtype,
            in_memory=True,
            sparse=hasattr(type(rows), "tocsr"),
            extras={} if weights is None else {"weights": [f"{name}-weights"]},
        )

    def __repr__(self) -> str:
        rows = "an unknown number of" if self.n_rows is None else f"{self.n_rows:,}"
        return f"<Blocks: {rows} rows of {self.n_features} {self.dtype} features, in {len(self.keys)} pieces>"

    @property
    def names(self) -> Sequence[Any] | None:
        """The column names, if the input has any."""
        return self.recipe.names

    @property
    def n_rows(self) -> int | None:
        """The number of rows, skipped ones included, if it is known without a read."""
        return None if self.lengths is None else sum(self.lengths)

    @property
    def weighted(self) -> bool:
        return "weights" in self.extras

    @property
    def row_size(self) -> int:
        """The values stored in a row: a guess, for sparse rows."""
        return min(self.n_features, 128) if self.sparse else self.n_features

    @property
    def starts(self) -> list[int]:
        """The position of each piece's first row."""
        if self.lengths is None:
            return [PIECE_SPAN * (i + 1) for i in range(len(self.keys))]
        return [0, *accumulate(self.lengths)][:-1]

    def skipping(self, skip: bool = True) -> Blocks:
        """Leave out rows with NaN, or refuse them."""
        if skip == self.recipe.skip_missing:
            return self
        return replace(self, recipe=replace(self.recipe, skip_missing=skip))

    def without_ids(self) -> Blocks:
        """Ids matter only to outputs, so other passes need not read or cache them."""
        if "id" not in self.extras:
            return self
        return replace(self, extras={k: keys for k, keys in self.extras.items() if k != "id"})

    def then(self, step: Callable[[Block], Block]) -> Blocks:
        """Pass every block through `step`, inside the task that reads it."""
        return replace(self, recipe=replace(self.recipe, steps=(*self.recipe.steps, step)))

    def checked_by(self, function: Callable[..., Any]) -> tuple[Blocks, Callable[..., Any]]:
        """Spare a read of each block, for a `function` that raises ValueError on NaN and infinity.

        Returns the blocks and the function to use together. Only a block that fails is searched.
        """
        recipe = self.recipe
        if recipe.skip_missing or recipe.steps or recipe.check is not checked:
            return self, function
        trusting = replace(self, recipe=replace(recipe, check=checked_weights))
        return trusting, partial(_checked_on_failure, function, recipe.names)

    def select(self, names: Sequence[Any]) -> Blocks:
        """The named columns, in that order. Unnamed columns are left as they are."""
        if self.names is None or list(names) == list(self.names):
            return self
        decode = partial(_pick_columns, self.recipe.decode, find_columns(names, self.names))
        return replace(
            self,
            n_features=len(names),
            recipe=replace(self.recipe, decode=decode, names=list(names)),
        )


def find_columns(wanted: Sequence[Any], names: Sequence[Any]) -> list[int]:
    """The place of each wanted column among `names`."""
    places = {name: place for place, name in enumerate(names)}
    if absent := [name for name in wanted if name not in places]:
        raise lacking(absent, names)
    return [places[name] for name in wanted]


def lacking(absent: Sequence[Any], names: Sequence[Any], where: Any = "The input") -> ValueError:
    return ValueError(
        f"{where} lacks the columns {absent}. It has {list(names)[:50]}. Add or rename them."
    )
